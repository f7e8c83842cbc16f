//! The `gcs` daemon.

use std::ffi::OsString;

use muster_common::logging::{self, Logging};
use muster_common::security::Security;
use muster_common::{Time, process};
use muster_gcs::Settings;
use muster_gcs::Standalone;
use muster_ray::launch::Launch;

use crate::{Failure, Outcome, block_on, parse, terminal};

const EXAMPLES: &str = "\
Examples:
  gcs                                   listen on loopback, with the embedded store
  gcs --listen 0.0.0.0:7379             take nodes from other machines, over TLS
  gcs --store redis://:secret@cache     keep the state in Redis";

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
    if let Some(launch) = Launch::recognise(&arguments) {
        return Ok(under_ray(launch).map_or_else(report_to_ray, |()| 0));
    }
    let Flags { logging, settings, security } = parse(arguments)?;
    logging.start("info");
    block_on(serving_threads(), async {
        let stop = process::stop_signal();
        let gcs = Standalone::start(&settings, &security).await?;
        tracing::info!(address = %gcs.bound(), store = gcs.describe_store(), "the GCS is serving");
        if let Some(command) = gcs.join_command() {
            tracing::info!("to add a node, give it the token and run: {command}");
        }
        gcs.serve(stop).await?;
        Ok(0)
    })?
}

fn under_ray(launch: Launch) -> anyhow::Result<()> {
    launch.redirect_output()?;
    let Flags { settings, .. } = muster_common::settings::parse(["gcs".into()], &[])?;
    block_on(serving_threads(), async { launch.serve(settings, process::stop_signal()).await })?
}

/// When the GCS does not come up, Ray quotes the lines of its stderr that have this form.
fn report_to_ray(error: anyhow::Error) -> u8 {
    let Failure { code, error } = error.into();
    let now = terminal::timestamp(Time::now().unix_ms());
    let pid = std::process::id();
    let now = now.trim_end_matches('Z').replace('T', " ").replace('.', ",");
    logging::finish(move || terminal::note(format_args!("[{now} C {pid} {pid}] (gcs_server) {error:#}")));
    code
}

/// Half of the cores: the poller and the store have threads of their own, and a head node has other work.
pub(crate) fn serving_threads() -> usize {
    (std::thread::available_parallelism().map_or(1, usize::from) / 2).clamp(1, 8)
}
