//! Muster's node agent. It measures its machine, reports to the GCS, and runs commands under leases.

mod claims;
pub mod detect;
mod launch;
pub mod ledger;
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
use tokio_util::task::AbortOnDropHandle;

pub use settings::{Offer, Settings};

use launch::Launcher;
use membership::Membership;
use network::{Endpoint, Uplink};
use node::Node;
use output::Outputs;
use service::Service;

/// Runs until `stop` resolves or an operator removes the node. Either way its work is ended first.
pub async fn run(settings: &Settings, offer: Offer, discovery: &Discovery, stop: impl Future) -> anyhow::Result<()> {
    let mut stop = pin!(stop);
    let directory = settings.lock_data_dir()?;
    let outputs = Outputs::open(&directory.path.join("output"), settings.max_run_output, settings.max_output)?;
    let uplink = tokio::select! {
        found = Uplink::find(discovery) => found?,
        _ = &mut stop => return Ok(()),
    };
    let launcher = Launcher::new(outputs, offer.gpus.clone(), settings.stop_grace, uplink.token.clone());
    let _trimmer = AbortOnDropHandle::new(tokio::spawn(launcher.clone().keep_trimming()));
    let new_node = || Node::new(offer.ledger(), Some(launcher.clone()));
    let service = Service::new(new_node(), uplink.token.clone());
    let mut endpoint = Endpoint::open(&uplink, &offer.name, service.clone(), settings, &discovery.security).await?;
    let measured = service.clone();
    let measuring = offer.meter.clone().keep_measuring(move |usage| measured.node().ledger().measure(usage));
    let _meter = AbortOnDropHandle::new(tokio::spawn(measuring));

    let mut membership = Membership::new(uplink.gcs, endpoint.applicant.subscribe());
    loop {
        let node = service.node();
        let shutdown = async {
            (&mut stop).await;
            tracing::info!("ending all work, and leaving");
            node.evict().await;
            launcher.outputs.let_readers_finish().await;
        };
        // The node goes on reporting while its work ends, which can take as long as a node has to live.
        let standing = tokio::select! {
            standing = membership.join_and_stay(&node) => standing?,
            () = shutdown => {
                membership.leave(&node).await;
                return Ok(());
            }
            never = endpoint.keep_current() => never,
        };
        let was_stopping = node.is_closing();
        node.evict().await;
        if standing == State::Removed || was_stopping {
            tracing::info!("this node is no longer a member, and exits");
            return Ok(());
        }
        tracing::warn!(
            "the GCS has declared this node dead, or does not know it; its work is ended, and it joins again under a new id"
        );
        service.replace(new_node());
    }
}
