//! `muster up`: a whole cluster in one process.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use muster_common::address::is_loopback;
use muster_common::discovery::{Discovery, LocalCluster};
use muster_common::logging::Logging;
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_common::security::Security;
use muster_common::settings::SELECTORS;
use muster_common::{Quantity, Resources, process, text};
use muster_gcs::Standalone;
use muster_proto::v1::{GetStatusRequest, NodeState, cluster};
use muster_raylet::detect::{Device, Hardware};
use muster_raylet::{Ending, Offer};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::terminal::{self, line};

/// Start a GCS and raylets on this machine, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster up\n  muster up --nodes 3 --cpus 8 --gpus 4")]
#[command(mut_args(hide_if_for_a_group))]
pub struct Up {
    /// How many raylets share this machine
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(0..=256))]
    nodes: u32,

    /// CPUs that each node offers, to try things with [default: its share of the machine's]
    #[arg(long, value_name = "N", help_heading = SELECTORS)]
    cpus: Option<Quantity>,

    /// Likewise, GPUs; the machine need not have them
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=64), help_heading = SELECTORS)]
    gpus: Option<u32>,

    /// Run every owner's commands as this one account; if it is yours, they can read the cluster's token
    #[arg(long, value_name = "ACCOUNT")]
    run_as: Option<String>,

    #[command(flatten)]
    logging: Logging,

    #[command(flatten)]
    settings: muster_gcs::Settings,
}

/// One machine has no use for those.
fn hide_if_for_a_group(flag: clap::Arg) -> clap::Arg {
    if ["members", "leader_lease"].contains(&flag.get_id().as_str()) { flag.hide(true) } else { flag }
}

impl Up {
    /// `given` is how other commands, with the same flags and variables, would look for the GCS.
    pub async fn run(self, given: &Discovery) -> anyhow::Result<()> {
        self.logging.start("warn");
        process::raise_descriptor_limit();
        ensure!(self.settings.members.is_none(), "`muster up` is a cluster on one machine; for --members, run `gcs`");
        let mut interrupted = pin!(process::stop_signal());
        let Some(gcs) = Standalone::start(&self.settings, &given.security, &mut interrupted).await? else {
            return Ok(());
        };

        let address = gcs.local_address();
        let needs_tls = !given.security.plaintext && !address.resolve().await?.iter().all(is_loopback);
        let local = LocalCluster {
            address: address.clone(),
            token: gcs.token.clone(),
            pin: if needs_tls { gcs.pin } else { None },
        };
        let note = local.announce().context("cannot leave the cluster's address for other commands")?;
        let elsewhere = given.gcs.as_ref().filter(|named| **named != address.clone().into());
        if let Some(named) = elsewhere {
            tracing::warn!("--gcs or MUSTER_GCS names {named}, but this GCS is at {address}, which --listen sets");
        }
        let advice = Advice {
            flag: if note.is_some() && elsewhere.is_none() { String::new() } else { format!(" --gcs {address}") },
            join: gcs.join_command(),
        };
        let discovery =
            Discovery { gcs: Some(address.into()), security: Security { pin: local.pin, ..given.security.clone() } };

        let settings = muster_raylet::Settings { run_as: self.run_as.clone(), ..raylet_settings(gcs.bound()).await };
        let whole = settings.offer(&Hardware::detect())?;
        let offers = Vec::from_iter((0..self.nodes).map(|index| self.share(&whole, index)));
        let stop_raylets = CancellationToken::new();
        let raylets = try_join_all(offers.iter().map(|offer| async {
            let data_dir = Some(self.settings.store.directory().join(&offer.name));
            let settings = muster_raylet::Settings { data_dir, ..settings.clone() };
            let stop = stop_raylets.cancelled().map(|()| Ending::Leave);
            muster_raylet::run(&settings, offer.clone(), &discovery, stop, None).await
        }));
        // The raylets go first, so that the GCS records how their work ended.
        let stop_gcs = CancellationToken::new();
        let nodes = async {
            raylets.await?;
            stop_raylets.cancelled().await;
            stop_gcs.cancel();
            anyhow::Ok(())
        };
        let greeting = async {
            // A cluster is no less use for its stdout being closed.
            if let Err(error) = greet(&discovery, &offers, &whole, &advice).await {
                tracing::warn!("{error:#}");
            }
            std::future::pending().await
        };
        let interrupted_twice = async {
            tokio::select! {
                _ = interrupted => stop_raylets.cancel(),
                () = greeting => {}
            }
            // One action can send two signals, as `timeout` does.
            tokio::time::sleep(Duration::from_millis(300)).await;
            let mut again = signal(SignalKind::interrupt()).expect("SIGINT can be handled");
            let grace = text::span(settings.stop_grace);
            terminal::note(format_args!("Stopping. Commands have {grace} to end; Ctrl-C again kills them now."));
            again.recv().await
        };
        let serve = async { Ok(gcs.serve(stop_gcs.cancelled()).await?.or_fenced()?) };
        tokio::select! {
            result = async { tokio::try_join!(serve, nodes) } => result.map(drop),
            _ = interrupted_twice => anyhow::bail!("stopped at once; the next start records the commands as lost"),
        }
    }

    /// Without flags an even share, but never less than the one CPU that a run asks for by default.
    fn share(&self, whole: &Offer, index: u32) -> Offer {
        let part = |name| whole.total.get(name).as_f64() / f64::from(self.nodes);
        let cpus = Quantity::nearest((part(CPU) * 100.0).floor() / 100.0).max(Quantity::ONE.min(whole.total.get(CPU)));
        let mut gpus = Vec::from_iter(whole.gpus.iter().skip(index as usize).step_by(self.nodes as usize).cloned());
        if let Some(count) = self.gpus {
            // Their numbers name no real device, which may be another node's.
            let mut declared = (whole.gpus.len()..).map(|number| Device::declared(number.to_string()));
            gpus.resize_with(count as usize, || declared.next().expect("the numbers do not end"));
        }
        let total = Resources::from_iter([
            (CPU, self.cpus.unwrap_or(cpus)),
            (MEMORY, Quantity::nearest(part(MEMORY).floor())),
            (GPU, Quantity::whole(gpus.len() as u64)),
        ]);
        Offer { name: format!("node-{}", index + 1), total, gpus, ..whole.clone() }
    }
}

/// The defaults, except that the replicas of a gang on other machines must be able to reach the ones on this.
async fn raylet_settings(gcs: SocketAddr) -> muster_raylet::Settings {
    let mut settings = crate::raylet::Flags::parse_from(["raylet"]).settings;
    if gcs.ip().is_unspecified() && tokio::net::lookup_host((process::host_name(), 0)).await.is_ok() {
        settings.listen = Some(SocketAddr::new(gcs.ip(), 0).into());
        settings.advertise = Some(process::host_name());
    }
    settings
}

struct Advice {
    /// What other commands need, to find this cluster.
    flag: String,
    join: Option<String>,
}

async fn greet(
    discovery: &Discovery,
    offers: &[Offer],
    whole: &Offer,
    Advice { flag, join }: &Advice,
) -> anyhow::Result<()> {
    let client = Client::new(discovery).await?;
    // Nodes of an earlier `muster up` that was killed count as alive until they have been polled in vain.
    let started_at = client.call(cluster::GET_STATUS, &GetStatusRequest {}).await?.started_at_ms;
    let nodes = loop {
        let mut nodes = super::nodes::all(&client).await?;
        nodes.retain(|node| node.state() != NodeState::Dead && node.joined_at_ms >= started_at);
        if offers.iter().all(|offer| nodes.iter().any(|node| node.name == offer.name)) {
            break nodes;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    line(format_args!("Muster is up at {}, with {}.", client.channel.address(), text::count(nodes.len(), "node")))?;
    line("")?;
    super::nodes::table(&nodes)?;
    let (offered, found) =
        (offers.iter().fold(Quantity::ZERO, |sum, it| sum + it.total.get(CPU)), whole.total.get(CPU));
    if offered > found {
        line(format_args!("The nodes offer {offered} CPUs, though this machine has only {found}."))?;
    }
    line("")?;
    let mut next = vec![
        ("Run a command", format!("muster{flag} run -- echo hello")),
        ("Look around", format!("muster{flag} status")),
        ("Console", super::ui::link(&client, None, None).await?),
    ];
    if let Some(command) = join {
        next.push((
            "Make a node's token",
            crate::gcs::NODE_TOKEN_COMMAND.replacen("muster", &format!("muster{flag}"), 1),
        ));
        next.push(("Add a machine", format!("MUSTER_TOKEN=… {command}")));
    }
    next.push(("Stop", "Ctrl-C".into()));
    Ok(terminal::pairs(next)?)
}
