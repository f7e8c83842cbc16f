//! Muster's node agent. It measures its machine, reports to the GCS, and runs commands under leases.

mod cgroups;
mod claims;
mod commands;
pub mod detect;
mod launch;
pub mod ledger;
pub mod lineage;
pub mod membership;
mod network;
pub mod node;
mod output;
pub mod service;
mod settings;
pub mod shim;

use std::pin::pin;

use muster_common::discovery::Discovery;
use muster_proto::v1::standing::State;
use tokio::task::JoinSet;

pub use settings::{Offer, Settings};

use cgroups::Parent;
use commands::Commands;
use launch::{Launcher, Shims};
use lineage::Lineage;
use membership::Membership;
use network::{Endpoint, Uplink};
use node::Node;
use output::Outputs;
use service::{Service, WholeService};

/// Why a raylet returns.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// Its work has been ended, and it has left the cluster.
    Leave,
    /// Its commands go on, for the raylet that is about to take its place.
    Reload,
}

/// Runs until `stop` resolves, or an operator removes the node.
pub async fn run(
    settings: &Settings,
    offer: Offer,
    discovery: &Discovery,
    stop: impl Future<Output = Ending>,
) -> anyhow::Result<Ending> {
    let mut stop = pin!(stop);
    let directory = settings.lock_data_dir()?;
    let outputs = Outputs::open(&directory.path.join("output"), settings.max_run_output, settings.max_output)?;
    let uplink = tokio::select! {
        found = Uplink::find(discovery) => found?,
        ending = &mut stop => return Ok(ending),
    };
    let shims = Shims::new(uplink.token.clone(), &directory.path, settings.cgroups(Parent::prepared))?;
    let commands = Commands::new(Launcher { outputs, shims, gpus: offer.gpus.clone(), grace: settings.stop_grace });
    let launcher = &commands.launcher;
    let node = Node::new(offer.ledger(), Lineage::load(&directory.path), commands.clone());
    commands::take_over(&commands, &node).await?;
    let service = WholeService::new(Service::new(node.clone(), uplink.token.clone()), launcher.outputs.clone());
    let mut endpoint = Endpoint::open(&uplink, &offer.name, service, settings, &discovery.security).await?;

    let mut chores = JoinSet::new();
    chores.spawn(launcher.shims.clone().keep_one_spare());
    chores.spawn(launcher.outputs.clone().keep_closing());
    let measured = node.clone();
    chores.spawn(offer.meter.clone().keep_measuring(move |usage| measured.ledger().measure(usage)));

    let mut membership = Membership::new(uplink.gcs, uplink.token, endpoint.registration.subscribe());
    let stay = async {
        while membership.join_and_stay(&node).await? == State::Dead && !node.is_closing() {
            tracing::warn!("the GCS has declared this node dead, or does not know it; it joins again under a new id");
            node.take_new_id();
        }
        anyhow::Ok(())
    };
    let shutdown = async {
        let ending = stop.await;
        if ending == Ending::Leave {
            tracing::info!("ending all work, and leaving");
            node.evict().await;
            launcher.outputs.let_readers_finish().await;
        }
        ending
    };
    // The node goes on reporting while its work ends, which can take as long as a node has to live.
    let ending = tokio::select! {
        dismissed = stay => dismissed.map(|()| None)?,
        ending = shutdown => Some(ending),
        never = endpoint.keep_current() => never,
    };
    match ending {
        Some(Ending::Reload) => {
            node.lineage.lock().before_reloading();
            return Ok(Ending::Reload);
        }
        Some(Ending::Leave) if membership.leave(&node).await => {}
        // The shims keep their results for a while, in case another raylet can deliver them.
        Some(Ending::Leave) => return Ok(Ending::Leave),
        None => {
            tracing::info!("this node is no longer a member, so it ends its work and exits");
            node.evict().await;
        }
    }
    node.forget_leases();
    commands.until_all_released().await;
    Ok(Ending::Leave)
}
