//! Starting again in place: the raylet becomes whatever binary is now installed where it was started from.
//!
//! That cannot be undone, so the installed binary first rehearses its start beside the running raylet. What the
//! successor must know goes in its environment, since the disk may be full, or the data directory gone.

mod rehearsal;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use muster_common::{process, text};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub use self::rehearsal::rehearse;
use crate::lineage::Lineage;

const HANDOVER_VARIABLE: &str = "MUSTER_HANDOVER";
const LONGEST_REHEARSAL: Duration = Duration::from_secs(60);

/// What a raylet tells its successor, which may be of a later release.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Handover {
    /// Absolute.
    pub data_dir: OsString,
    pub lineage: Lineage,
    /// The port of `--listen`.
    pub port: Option<u16>,
    /// As `--gcs` gave it.
    pub gcs: Option<String>,
}

impl Handover {
    /// `None` unless this process was a raylet before, or is a raylet's rehearsal.
    pub fn received() -> anyhow::Result<Option<Self>> {
        let Ok(text) = std::env::var(HANDOVER_VARIABLE) else { return Ok(None) };
        serde_json::from_str(&text).context("cannot read what the running raylet hands over")
    }
}

pub struct Reloader {
    program: PathBuf,
    arguments: Vec<OsString>,
    requests: Signal,
}

impl Reloader {
    /// It keeps the path as it was typed, since an upgrade may point a symbolic link elsewhere.
    pub fn listen(mut arguments: Vec<OsString>) -> io::Result<Self> {
        let typed = PathBuf::from(arguments.remove(0));
        let is_a_path = typed.components().count() > 1;
        let program = if is_a_path { std::path::absolute(typed)? } else { typed };
        Ok(Self { program, arguments, requests: signal(SignalKind::user_defined2())? })
    }

    /// Resolves at the first SIGUSR2 at which the installed binary could start.
    pub(crate) async fn until_requested(&mut self, handover: &Handover) {
        loop {
            self.requests.recv().await;
            let Err(error) = self.run_rehearsal(handover).await else { return };
            tracing::error!(program = ?self.program, "cannot reload, so this raylet goes on: {error:#}");
        }
    }

    /// Returns only if it fails.
    pub(crate) fn replace_this_process(&self, handover: &Handover) -> anyhow::Error {
        tracing::info!(program = ?self.program, "starting again, and leaving commands running");
        ignore_requests();
        let error = process::become_program(self.command(handover));
        anyhow::Error::new(error).context(format!("cannot start {}", self.program.display()))
    }

    async fn run_rehearsal(&self, handover: &Handover) -> anyhow::Result<()> {
        let mut rehearsal = tokio::process::Command::from(self.command(handover));
        let outcome = rehearsal.arg("--rehearse").stdin(Stdio::null()).kill_on_drop(true).output();
        let outcome = tokio::time::timeout(LONGEST_REHEARSAL, outcome).await;
        let outcome = outcome.with_context(|| format!("it is not ready after {}", text::span(LONGEST_REHEARSAL)))??;
        let complaint = String::from_utf8_lossy(&outcome.stderr);
        ensure!(outcome.status.success(), "{}", complaint.lines().last().unwrap_or("it fails without a word"));
        Ok(())
    }

    fn command(&self, handover: &Handover) -> Command {
        let handover = serde_json::to_string(handover).expect("it has no map");
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env(HANDOVER_VARIABLE, handover);
        command
    }
}

/// Until the successor has its own handler, another SIGUSR2 would end it. Only being ignored outlasts an exec.
#[allow(unsafe_code, reason = "the standard library cannot ignore a signal")]
fn ignore_requests() {
    // SAFETY: no handler is installed, and the one that is replaced is needed no more.
    unsafe { libc::signal(libc::SIGUSR2, libc::SIG_IGN) };
}
