//! The `gcs` daemon.

use std::ffi::{CString, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, Shared};
use muster_common::logging::{self, Logging};
use muster_common::process;
use muster_common::security::Security;
use muster_gcs::store::{Fenced, NotUp, is_disk_fault};
use muster_gcs::{Departure, Settings, Standalone};
use muster_ray::launch::{Launch, ray_timestamp};

use crate::{Failure, Outcome, block_on, parse, terminal};

pub(crate) const NODE_TOKEN_COMMAND: &str = "muster token create --user NODE --role node";

/// For a signal that has been handled to reach whoever waits for it.
const SIGNAL_DELIVERY: Duration = Duration::from_millis(5);
const STORE_RETRY: Duration = Duration::from_secs(2);
/// Set for a start in place. At a first start, a Redis that does not answer is more likely mistyped than away.
const STARTED_AGAIN: &str = "_MUSTER_STARTED_AGAIN";

type StopSignal = Shared<BoxFuture<'static, i32>>;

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
    keep_name(&arguments);
    if let Some(launch) = Launch::recognise(&arguments, std::env::vars_os()) {
        return Ok(under_ray(launch, &arguments).map_or_else(report_to_ray, |()| 0));
    }
    let Flags { logging, settings, security } = parse(arguments.clone())?;
    logging.start("info");
    serve_or_follow(&arguments, settings.members.is_some(), async |stop| {
        let gcs = match Standalone::start(&settings, &security, stop.clone()).await {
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
    Ok(0)
}

fn under_ray(launch: Launch, arguments: &[OsString]) -> anyhow::Result<()> {
    launch.start_log()?;
    let Flags { settings, .. } = muster_common::settings::parse(["gcs".into()], &[])?;
    let can_follow = launch.elects_leader();
    serve_or_follow(arguments, settings.members.is_some(), async |stop| match launch.serve(settings, stop).await {
        Err(error) if can_follow && error.is::<Fenced>() => Ok(Departure::Deposed),
        served => served,
    })
}

/// A GCS that is deposed, or that waits for its store, starts again in place, unless it has been told to stop meanwhile.
fn serve_or_follow(
    arguments: &[OsString],
    is_member: bool,
    serve: impl AsyncFnOnce(StopSignal) -> anyhow::Result<Departure>,
) -> anyhow::Result<()> {
    let must_start_again = block_on(serving_threads(), async {
        let stop = process::stop_signal().boxed().shared();
        match serve(stop.clone()).await {
            Ok(Departure::Stopped) => return Ok(false),
            Ok(Departure::Deposed) => {
                tracing::warn!("another GCS has taken over, so this one starts again, to follow it")
            }
            Err(error) if is_member && is_disk_fault(&error) => {
                tracing::error!("this member waits for its disk: {error:#}");
                let _ = tokio::time::timeout(STORE_RETRY, stop.clone()).await;
            }
            Err(error) if error.is::<NotUp>() && std::env::var_os(STARTED_AGAIN).is_some() => {
                tracing::error!("this GCS waits for Redis: {error:#}");
                let _ = tokio::time::timeout(STORE_RETRY, stop.clone()).await;
            }
            Err(error) => return Err(error),
        }
        Ok(!was_told_to_stop(stop).await)
    })??;
    if !must_start_again {
        return Ok(());
    }
    // Not the path that it was started from: by now another release may be there, or nothing.
    let mut same_program = Command::new("/proc/self/exe");
    same_program.arg0(&arguments[0]).args(&arguments[1..]).env(STARTED_AGAIN, "1");
    Err(anyhow::Error::new(process::become_program(same_program)).context("cannot start again"))
}

/// A signal that comes later ends the process, where a handler would take it and forget it in the `exec`.
#[allow(unsafe_code, reason = "tokio cannot remove its handlers")]
async fn was_told_to_stop(stop: StopSignal) -> bool {
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: the default action runs none of this program's code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    tokio::time::timeout(SIGNAL_DELIVERY, stop).await.is_ok()
}

/// Linux names a process after the file that it runs, which after a start in place is `exe`. `ray stop` and `ps` go by
/// that name.
fn keep_name(arguments: &[OsString]) {
    let name = arguments.first().and_then(|program| Path::new(program).file_name());
    if let Some(name) = name.and_then(|name| CString::new(name.as_encoded_bytes()).ok()) {
        let _ = rustix::thread::set_name(&name);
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
