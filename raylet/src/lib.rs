//! Muster's node agent. It measures its machine, reports to the GCS, and runs commands under leases.

mod cgroups;
mod claims;
mod commands;
pub mod detect;
mod health;
mod launch;
pub mod ledger;
pub mod lineage;
pub mod membership;
mod network;
pub mod node;
mod output;
pub mod reload;
pub mod service;
mod settings;
pub mod shim;

use std::path::Path;
use std::pin::pin;

use muster_common::Address;
use muster_common::discovery::Discovery;
use muster_common::files::DataDir;
use muster_proto::v1::standing::State;
use tokio::task::JoinSet;

pub use settings::{Offer, Settings};

use cgroups::Parent;
use commands::Commands;
use health::GpuWatch;
use launch::{Launcher, Shims};
use lineage::Lineage;
use membership::Membership;
use network::{Endpoint, Uplink};
use node::Node;
use output::Outputs;
use reload::{Handover, Reloader};
use service::{Service, WholeService};

/// How a raylet ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// Its work has been ended, and it has left the cluster.
    Leave,
    /// Its commands go on, for a raylet that another program is about to start.
    Exit,
    /// Its commands go on, and this process becomes the next raylet.
    Reload,
}

/// Runs until `stop` resolves, or an operator removes the node.
pub async fn run(
    settings: &Settings,
    offer: Offer,
    discovery: &Discovery,
    stop: impl Future<Output = Ending>,
    mut reloader: Option<Reloader>,
) -> anyhow::Result<()> {
    let received = Handover::received()?;
    let directory = match &received {
        Some(handover) => DataDir::lock(Path::new(&handover.data_dir))?,
        None => settings.lock_data_dir()?,
    };
    let is_reloaded = received.is_some();
    let (lineage, _shims_claim) = Lineage::open(&directory.path, received.map(|handover| handover.lineage)).await?;
    // Shims have another working directory.
    let path = std::path::absolute(&directory.path)?;
    let mut handover = Handover {
        data_dir: path.clone().into(),
        lineage: lineage.clone(),
        port: settings.listen.as_ref().map(Address::port),
        gcs: discovery.gcs.as_ref().map(ToString::to_string),
    };
    let stop = async {
        let Some(reloader) = &mut reloader else { return stop.await };
        tokio::select! {
            ending = stop => ending,
            () = reloader.until_requested(&handover) => Ending::Reload,
        }
    };
    let start = Start { directory: &path, lineage, is_reloaded };
    let (ending, lineage) = serve(settings, offer, discovery, start, stop).await?;
    handover.lineage = lineage;
    match reloader {
        Some(reloader) if ending == Ending::Reload => Err(reloader.replace_this_process(&handover)),
        _ => Ok(()),
    }
}

struct Start<'a> {
    directory: &'a Path,
    lineage: Lineage,
    is_reloaded: bool,
}

/// Also returns the lineage for the next raylet.
async fn serve(
    settings: &Settings,
    offer: Offer,
    discovery: &Discovery,
    Start { directory, lineage, is_reloaded }: Start<'_>,
    stop: impl Future<Output = Ending>,
) -> anyhow::Result<(Ending, Lineage)> {
    let mut stop = pin!(stop);
    let outputs = Outputs::open(&directory.join("output"), settings.max_run_output, settings.max_output)?;
    let uplink = tokio::select! {
        found = Uplink::find(discovery) => found?,
        ending = &mut stop => return Ok((ending, lineage)),
    };
    let shims = Shims::new(uplink.token.clone(), lineage.shim_prefix.clone(), settings.cgroups(Parent::prepared));
    let commands = Commands::new(Launcher {
        outputs,
        shims,
        gpus: offer.gpus.clone(),
        gpu_watch: GpuWatch::start(&offer.gpus)?,
        grace: settings.stop_grace,
        run_as: settings.run_as.clone(),
        gcs_variables: discovery.variables(uplink.gcs.addresses()),
    });
    let launcher = &commands.launcher;
    let node = Node::new(offer.ledger(), lineage, commands.clone());
    commands::take_over(&commands, &node).await?;
    let service = WholeService::new(Service::new(node.clone(), uplink.token.clone()), commands.clone());
    let mut endpoint = Endpoint::open(&uplink, &offer.name, service, settings, &discovery.security).await?;

    let mut chores = JoinSet::new();
    chores.spawn(launcher.shims.clone().keep_one_spare());
    chores.spawn(launcher.outputs.clone().keep_closing());
    chores.spawn(launcher.gpu_watch.clone().keep_looking(node.clone()));
    if let Some(script) = settings.health_check.clone() {
        node.ledger().set_health(Some("its health check has not passed yet".into()));
        chores.spawn(health::keep_checking(script, settings.health_check_period, node.clone()));
    }
    let measured = node.clone();
    chores.spawn(offer.meter.clone().keep_measuring(move |usage| measured.ledger().measure(usage)));

    let mut membership = Membership::new(uplink.gcs, uplink.token, endpoint.registration.subscribe());
    membership.outlasts_refusals = is_reloaded;
    let stay = async {
        while membership.join_and_stay(&node).await? == State::Dead && !node.is_closing() {
            tracing::warn!(
                "the GCS has declared this node dead, or does not know it; it joins again under a new id. If this \
                 repeats, the GCS cannot reach this raylet's port: see `muster doctor`"
            );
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
        Some(Ending::Reload | Ending::Exit) => node.lineage.lock().before_reloading(),
        Some(Ending::Leave) => {
            // If the GCS is away, the shims keep their results for a while, in case another raylet can deliver them.
            if membership.leave(&node).await {
                commands.release_all(&node).await;
            }
        }
        None => {
            tracing::info!("this node is no longer a member, so it ends its work and exits");
            node.evict().await;
            commands.release_all(&node).await;
        }
    }
    let lineage = node.lineage.lock().clone();
    Ok((ending.unwrap_or(Ending::Leave), lineage))
}
