//! Starting a daemon again in place: it becomes whatever binary is now installed where it was started from.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::ensure;
use muster_common::{logging, process};
use tokio::signal::unix::{SignalKind, signal};

pub struct Successor {
    program: PathBuf,
    arguments: Vec<OsString>,
}

impl Successor {
    /// It keeps the path as it was typed, since an upgrade may point a symbolic link elsewhere.
    pub fn of_this_process(mut arguments: Vec<OsString>) -> io::Result<Self> {
        let typed = PathBuf::from(arguments.remove(0));
        let is_a_path = typed.components().count() > 1;
        Ok(Self { program: if is_a_path { std::path::absolute(typed)? } else { typed }, arguments })
    }

    /// Resolves at the first SIGUSR2 at which the installed binary accepts this process's settings.
    pub fn requested(&self) -> io::Result<impl Future<Output = ()>> {
        let mut requests = signal(SignalKind::user_defined2())?;
        Ok(async move {
            loop {
                requests.recv().await;
                match self.rehearse().await {
                    Ok(()) => {
                        return tracing::info!(program = ?self.program, "starting again, and leaving commands running");
                    }
                    Err(error) => {
                        tracing::error!(program = ?self.program, "cannot reload, so this raylet goes on: {error:#}")
                    }
                }
            }
        })
    }

    async fn rehearse(&self) -> anyhow::Result<()> {
        let mut trial = tokio::process::Command::from(self.command());
        let outcome = trial.arg("--detect").stdin(Stdio::null()).output().await?;
        let complaint = String::from_utf8_lossy(&outcome.stderr);
        ensure!(outcome.status.success(), "{}", complaint.lines().last().unwrap_or("it fails without a word"));
        Ok(())
    }

    /// Returns only if it fails.
    pub fn replace_this_process(&self) -> anyhow::Error {
        anyhow::Error::new(become_program(self.command())).context(format!("cannot start {}", self.program.display()))
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments);
        command
    }
}

/// Returns only if it fails.
pub fn become_program(mut command: Command) -> io::Error {
    logging::finish(|| ());
    process::set_descriptor_limit(process::original_descriptor_limit());
    command.exec()
}
