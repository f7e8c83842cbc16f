//! `muster up`: a whole cluster in one process.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use futures_util::future::try_join_all;
use muster_common::address::is_loopback;
use muster_common::discovery::{Discovery, LocalCluster};
use muster_common::logging::Logging;
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_common::security::Security;
use muster_common::{Quantity, Resources, process, text};
use muster_gcs::standalone::Standalone;
use muster_proto::v1::{GetStatusRequest, ListNodesRequest, NodeState, cluster};
use muster_raylet::Offer;
use muster_raylet::detect::Machine;
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::terminal::{self, line};

/// Start a GCS and raylets on this machine, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster up\n  muster up --nodes 3 --resource-reporting push")]
pub struct Up {
    /// How many raylets share this machine
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(0..=256))]
    nodes: u32,

    #[command(flatten)]
    logging: Logging,

    #[command(flatten)]
    settings: muster_gcs::Settings,
}

impl Up {
    pub async fn run(self, security: &Security) -> anyhow::Result<()> {
        self.logging.start("warn");
        process::raise_descriptor_limit();
        let interrupted = process::stop_signal();
        let gcs = Standalone::start(&self.settings, security).await?;

        let address = gcs.local_address();
        let needs_tls = !security.plaintext && !address.resolve().await?.iter().all(is_loopback);
        let local =
            LocalCluster { address: address.clone(), token: gcs.token.clone(), pin: gcs.pin.filter(|_| needs_tls) };
        let note = local.announce().context("cannot leave the cluster's address for other commands")?;
        let discovery =
            Discovery { gcs: Some(address.clone()), security: Security { pin: local.pin, ..security.clone() } };
        let advice = Advice {
            flag: if note.is_some() { String::new() } else { format!(" --gcs {address}") },
            link: muster_gcs::sign_in_link(&address, needs_tls, Some(&gcs.token)),
            join: gcs.join_command(),
        };

        let mut defaults = crate::raylet::Flags::parse_from(["raylet"]).settings;
        // The replicas of a gang on other machines must be able to reach the ones on this.
        if gcs.bound().ip().is_unspecified() && tokio::net::lookup_host((process::host_name(), 0)).await.is_ok() {
            defaults.listen = Some(SocketAddr::new(gcs.bound().ip(), 0).into());
            defaults.advertise = Some(process::host_name());
        }
        let whole = defaults.offer(&Machine::detect())?;
        let offers = Vec::from_iter((0..self.nodes).map(|index| share(&whole, index, self.nodes)));
        let stop_raylets = CancellationToken::new();
        let stop_gcs = CancellationToken::new();
        let raylets = offers.iter().map(|offer| async {
            let data_dir = Some(self.settings.store.directory().join(&offer.name));
            muster_raylet::run(
                &muster_raylet::Settings { data_dir, ..defaults.clone() },
                offer.clone(),
                &discovery,
                stop_raylets.cancelled(),
            )
            .await
        });
        // The raylets go first, so that the GCS records how their work ended.
        let nodes = async {
            try_join_all(raylets).await?;
            stop_raylets.cancelled().await;
            stop_gcs.cancel();
            anyhow::Ok(())
        };
        let greet_then_stop = async {
            let greeted = async {
                // A cluster is no less use for its stdout being closed.
                greet(&discovery, &offers, &whole, &advice).await.inspect_err(|error| tracing::warn!("{error:#}")).ok();
                std::future::pending().await
            };
            tokio::select! {
                _ = interrupted => stop_raylets.cancel(),
                () = greeted => {}
            }
            Ok(())
        };
        tokio::try_join!(gcs.serve(stop_gcs.cancelled()), nodes, greet_then_stop).map(drop)
    }
}

/// An even share, but never less than the one CPU that a run asks for by default.
fn share(whole: &Offer, index: u32, nodes: u32) -> Offer {
    let part = |name| whole.total.get(name).as_f64() / f64::from(nodes);
    let cpus = Quantity::nearest((part(CPU) * 100.0).floor() / 100.0).max(Quantity::ONE.min(whole.total.get(CPU)));
    let gpus = Vec::from_iter(whole.gpus.iter().skip(index as usize).step_by(nodes as usize).cloned());
    let total = Resources::from_iter([
        (CPU, cpus),
        (MEMORY, Quantity::nearest(part(MEMORY).floor())),
        (GPU, Quantity::whole(gpus.len() as u64)),
    ]);
    Offer { name: format!("node-{}", index + 1), total, gpus, ..whole.clone() }
}

struct Advice {
    /// What other commands need, to find this cluster.
    flag: String,
    link: String,
    join: Option<String>,
}

async fn greet(
    discovery: &Discovery,
    offers: &[Offer],
    whole: &Offer,
    Advice { flag, link, join }: &Advice,
) -> anyhow::Result<()> {
    let client = Client::new(discovery).await?;
    // Nodes of an earlier `muster up` that was killed count as alive until they have been polled in vain.
    let started_at = client.call(cluster::GET_STATUS, &GetStatusRequest {}).await?.started_at_ms;
    let nodes = loop {
        let mut nodes = client.call(cluster::LIST_NODES, &ListNodesRequest {}).await?.nodes;
        nodes.retain(|node| node.state() != NodeState::Dead && node.joined_at_ms >= started_at);
        if offers.iter().all(|offer| nodes.iter().any(|node| node.name == offer.name)) {
            break nodes;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    line(format_args!("Muster is up at {}, with {}.", client.channel.address(), text::count(nodes.len(), "node")))?;
    line("")?;
    super::nodes::table(&nodes)?;
    if offers.iter().fold(Quantity::ZERO, |sum, offer| sum + offer.total.get(CPU)) > whole.total.get(CPU) {
        line(format_args!("Each node offers 1 CPU, though this machine has only {} in all.", whole.total.get(CPU)))?;
    }
    line("")?;
    let next = [
        ["Run a command".into(), format!("muster{flag} run -- echo hello")],
        ["Look around".into(), format!("muster{flag} status")],
    ];
    let join = join.iter().map(|command| ["Add a machine".into(), format!("MUSTER_TOKEN=… {command}")]);
    terminal::table(
        ["", ""],
        next.into_iter()
            .chain([["Status page".into(), link.clone()]])
            .chain(join)
            .chain([["Stop".into(), "Ctrl-C".into()]]),
    )?;
    Ok(())
}
