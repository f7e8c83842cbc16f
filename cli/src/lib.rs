//! The programs `muster`, `gcs` and `raylet`, and what `muster-bench` shares with them.

mod client;
pub mod commands;
pub mod gcs;
pub mod raylet;
mod secrets;
mod stdio;
pub mod terminal;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::ExitCode;

use muster_common::{logging, process, settings};
use muster_gcs::store::Fenced;
use muster_ray::launch::Launch;
use muster_raylet::shim;
use tokio::runtime::Builder;

/// The exit code of a GCS whose store another has taken over, and that cannot follow it: one of Ray's, or `muster up`.
const FENCED: u8 = 3;

/// An error, and the code that the program exits with.
pub struct Failure {
    code: u8,
    error: anyhow::Error,
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        Self { code: if error.is::<Fenced>() { FENCED } else { 1 }, error }
    }
}

type Outcome = Result<u8, Failure>;

/// What every `main` does first and last. Any failure becomes one line on stderr.
pub fn start(main: fn(Vec<OsString>) -> Outcome) -> ExitCode {
    const BROKEN_PIPE: u8 = 141;
    process::abort_on_panic();
    let arguments = Vec::from_iter(std::env::args_os());
    let program = arguments.first().and_then(|path| Path::new(path).file_name()).unwrap_or_default().to_owned();
    let outcome = if program == shim::NAME {
        shim::main().map(|()| 0).map_err(Into::into)
    } else {
        hide_secrets(&arguments);
        main(arguments)
    };
    let (code, error) = match outcome {
        Ok(code) => (code, None),
        Err(Failure { error, .. }) if is_broken_pipe(&error) => (BROKEN_PIPE, None),
        Err(Failure { code, error }) => (code, Some(error)),
    };
    logging::finish(move || {
        if let Some(error) = error {
            terminal::note(format_args!("{}: {error:#}", program.display()));
        }
    });
    ExitCode::from(code)
}

/// A GCS that Ray started is left as it is: it is restarted from its `/proc` entry, and Ray's own processes beside it
/// show the same secrets.
#[allow(unsafe_code, reason = "see `secrets`")]
fn hide_secrets(arguments: &[OsString]) {
    if Launch::recognise(arguments, []).is_none() {
        // SAFETY: `main` has started no thread yet.
        unsafe { secrets::hide(arguments) }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn parse<T: clap::Parser>(arguments: Vec<OsString>) -> Result<T, Failure> {
    settings::parse(arguments, &["up"]).map_err(|error| Failure { code: 2, error })
}

/// Runs `work` on `threads` threads, and returns without waiting for blocked reads or writes.
pub fn block_on<T>(threads: usize, work: impl Future<Output = T>) -> io::Result<T> {
    let runtime = match threads {
        1 => Builder::new_current_thread().enable_all().build()?,
        _ => Builder::new_multi_thread().worker_threads(threads).thread_name("serve").enable_all().build()?,
    };
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    Ok(result)
}
