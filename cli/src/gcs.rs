//! The `gcs` daemon.

use std::ffi::OsString;
use std::pin::pin;

use muster_common::logging::{self, Logging};
use muster_common::process;
use muster_common::security::Security;
use muster_gcs::store::Fenced;
use muster_gcs::{Departure, Settings, Standalone};
use muster_ray::launch::{Launch, ray_timestamp};

use crate::reload::Successor;
use crate::{Failure, Outcome, block_on, parse, terminal};

pub(crate) const NODE_TOKEN_COMMAND: &str = "muster token create --user NODE --role node";

const EXAMPLES: &str = "\
Examples:
  gcs                                          listen on loopback, with the embedded store
  gcs --listen 0.0.0.0:7379                    take nodes from other machines, over TLS
  gcs --listen 0.0.0.0:7379 --members a,b,c    be one of three, of which any one may be lost
  gcs --store redis://:secret@cache            keep the state in Redis; a second GCS there stands by";

/// Muster's control plane: it polls the nodes, keeps the cluster's state, and places work
#[derive(clap::Parser)]
#[command(name = "gcs", version, after_help = EXAMPLES)]
pub(crate) struct Flags {
    #[command(flatten)]
    pub logging: Logging,

    #[command(flatten)]
    pub settings: Settings,

    #[command(flatten)]
    pub security: Security,
}

pub fn main(arguments: Vec<OsString>) -> Outcome {
    process::raise_descriptor_limit();
    let successor = Successor::of_this_process(arguments.clone())?;
    if let Some(launch) = Launch::recognise(&arguments, std::env::vars_os()) {
        return Ok(follow_if_deposed(under_ray(launch), &successor).map_or_else(report_to_ray, |()| 0));
    }
    let Flags { logging, settings, security } = parse(arguments)?;
    logging.start("info");
    let served = block_on(serving_threads(), async {
        let mut stop = pin!(process::stop_signal());
        let gcs = match Standalone::start(&settings, &security, &mut stop).await {
            Ok(Some(gcs)) => gcs,
            Ok(None) => return Ok(Departure::Stopped),
            Err(error) if error.is::<Fenced>() => return Ok(Departure::Deposed),
            Err(error) => return Err(error),
        };
        tracing::info!(address = %gcs.bound(), store = gcs.describe_store(), "the GCS is serving");
        if let Some(command) = gcs.join_command() {
            tracing::info!("to add a node, give it a token from `{NODE_TOKEN_COMMAND}` and run: {command}");
        }
        gcs.serve(stop).await
    })?;
    follow_if_deposed(served, &successor)?;
    Ok(0)
}

fn follow_if_deposed(served: anyhow::Result<Departure>, successor: &Successor) -> anyhow::Result<()> {
    if served? == Departure::Stopped {
        return Ok(());
    }
    tracing::warn!("another GCS has taken over, so this one starts again, to follow it");
    Err(successor.replace_this_process())
}

fn under_ray(launch: Launch) -> anyhow::Result<Departure> {
    launch.start_log()?;
    let Flags { settings, .. } = muster_common::settings::parse(["gcs".into()], &[])?;
    let is_member = settings.members.is_some();
    match block_on(serving_threads(), async { launch.serve(settings, process::stop_signal()).await })? {
        Err(error) if is_member && error.is::<Fenced>() => Ok(Departure::Deposed),
        served => served,
    }
}

/// When the GCS does not come up, Ray quotes the lines of its stderr that have this form.
fn report_to_ray(error: anyhow::Error) -> u8 {
    let Failure { code, error } = error.into();
    let (now, pid) = (ray_timestamp(), std::process::id());
    logging::finish(move || terminal::note(format_args!("[{now} C {pid} {pid}] (gcs_server) {error:#}")));
    code
}

/// Half of the cores: the poller and the store have threads of their own, and a head node has other work.
pub(crate) fn serving_threads() -> usize {
    (std::thread::available_parallelism().map_or(1, usize::from) / 2).clamp(1, 8)
}
