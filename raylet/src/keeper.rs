//! The small process between the raylet and each command, which sees to it that nothing is orphaned.
//!
//! The keeper is a subreaper, so every descendant stays below it, even one that forks twice into a session of its
//! own. Its stdin is a socket to the raylet: a byte there asks for a stop, and the socket's end means that the raylet
//! is dead. It reports the exit only when it has no child left.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use muster_common::process::{family_tree, stop_signal};
use muster_common::text;
use rustix::process::{self as sys, Pid, Signal, WaitOptions, WaitStatus};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

/// The name under which a binary acts as a keeper.
pub const NAME: &str = "muster-keeper";

const TIME_LIMIT_CODE: i32 = 124;
pub(crate) const CANNOT_START_CODE: i32 = 126;
const NOT_FOUND_CODE: i32 = 127;

/// Sent over the socket, after its length: in the keeper's own environment, the command's would act on the keeper.
#[derive(Serialize, Deserialize)]
pub(crate) struct Orders {
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    pub cwd: String,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
}

/// Sent back, as the last thing that the keeper does.
#[derive(Serialize, Deserialize)]
pub(crate) struct Exit {
    pub code: i32,
    pub message: String,
}

#[tokio::main(flavor = "current_thread")]
pub async fn main() -> anyhow::Result<()> {
    // Out of the raylet's session, so that Ctrl-C at its terminal reaches commands only as an orderly stop.
    sys::setsid()?;
    sys::set_child_subreaper(Some(sys::getpid()))?;
    let mut raylet = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut length = [0; 8];
    raylet.read_exact(&mut length)?;
    let orders: Orders = serde_json::from_reader(std::io::BufReader::new((&raylet).take(u64::from_le_bytes(length))))?;

    let mut child_ended = signal(SignalKind::child())?;
    let terminated = stop_signal();
    let exit = match spawn(&orders) {
        Ok(command) => {
            let control = raylet.try_clone()?;
            control.set_nonblocking(true)?;
            let control = tokio::net::UnixStream::from_std(control)?;
            let family = Family { command, exit: None, kill_at: None, grace: orders.grace };
            family.watch(control, &mut child_ended, terminated, orders.time_limit).await
        }
        Err(exit) => exit,
    };
    // A raylet that is dead needs no news.
    let _ = raylet.write_all(&serde_json::to_vec(&exit)?);
    Ok(())
}

fn spawn(Orders { command, env, cwd, .. }: &Orders) -> Result<Pid, Exit> {
    let fail = |code, message| Exit { code, message };
    let (program, arguments) =
        command.split_first().ok_or_else(|| fail(NOT_FOUND_CODE, "the command is empty".into()))?;
    if !cwd.is_empty() {
        let unusable = |error| {
            fail(CANNOT_START_CODE, format!("cannot use the working directory {}: {error}", text::clipped(cwd, 128)))
        };
        std::env::set_current_dir(cwd).map_err(unusable)?;
    }
    // In a group of its own, so that a script's `kill 0` spares the keeper.
    let child =
        Command::new(program).args(arguments).envs(env.iter().cloned()).stdin(Stdio::null()).process_group(0).spawn();
    let exists = || program.contains('/') && Path::new(program).exists();
    let program = text::clipped(program, 128);
    child.map(|child| Pid::from_child(&child)).map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound if exists() => {
            let advice = "check its first line, and that its lines do not end in CRLF";
            fail(CANNOT_START_CODE, format!("cannot start {program}: its interpreter is not on the node; {advice}"))
        }
        std::io::ErrorKind::NotFound => {
            fail(NOT_FOUND_CODE, format!("{program}: command not found on the node; check its path there"))
        }
        _ => fail(CANNOT_START_CODE, format!("cannot start {program}: {error}")),
    })
}

/// The command and all of its descendants.
struct Family {
    command: Pid,
    exit: Option<Exit>,
    /// Set once they have been sent SIGTERM.
    kill_at: Option<Instant>,
    grace: Duration,
}

impl Family {
    async fn watch(
        mut self,
        mut raylet: tokio::net::UnixStream,
        child_ended: &mut tokio::signal::unix::Signal,
        terminated: impl Future,
        time_limit: Option<Duration>,
    ) -> Exit {
        let mut terminated = std::pin::pin!(terminated);
        let mut overtime = std::pin::pin!(tokio::time::sleep(time_limit.unwrap_or(Duration::MAX)));
        let mut raylet_lives = true;
        while self.reap() {
            let is_running = self.kill_at.is_none();
            tokio::select! {
                // What the command leaves running in the background ends with it.
                () = async {}, if is_running && self.exit.is_some() => self.terminate(),
                _ = child_ended.recv() => {}
                _ = &mut terminated, if is_running => self.terminate(),
                () = &mut overtime, if is_running => {
                    let message = format!("it reached its time limit of {}", text::span(time_limit.unwrap_or_default()));
                    self.exit.get_or_insert(Exit { code: TIME_LIMIT_CODE, message });
                    self.terminate();
                }
                order = raylet.read_u8(), if raylet_lives => match order {
                    Ok(_) => self.terminate(),
                    // Its resources may be granted again as soon as a new raylet starts, so there is no grace.
                    Err(_) => {
                        raylet_lives = false;
                        self.kill_at = Some(Instant::now());
                    }
                },
                () = sleep_until(self.kill_at.unwrap_or_else(Instant::now)), if !is_running => {
                    signal_descendants(&[Signal::KILL]);
                    // Again, for any that were forked while the list was being made.
                    self.kill_at = Some(Instant::now() + Duration::from_millis(50));
                }
            }
        }
        self.exit.expect("the command was among the children")
    }

    /// Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match sys::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.command => _ = self.exit.get_or_insert_with(|| describe(status)),
                Ok(Some(_)) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    fn terminate(&mut self) {
        if self.kill_at.is_none() {
            self.kill_at = Some(Instant::now() + self.grace);
            signal_descendants(&[Signal::TERM, Signal::CONT]);
        }
    }
}

fn describe(status: WaitStatus) -> Exit {
    match status.terminating_signal() {
        Some(signal) => Exit { code: 128 + signal, message: format!("it was ended by signal {signal}") },
        None => Exit { code: status.exit_status().unwrap_or(1), message: String::new() },
    }
}

fn signal_descendants(signals: &[Signal]) {
    let mut children = family_tree();
    let mut unvisited = children.remove(&std::process::id()).unwrap_or_default();
    while let Some(pid) = unvisited.pop() {
        unvisited.extend(children.remove(&pid).unwrap_or_default());
        let Some(pid) = Pid::from_raw(pid as i32) else { continue };
        for signal in signals {
            // It may have ended since the list was made.
            let _ = sys::kill_process(pid, *signal);
        }
    }
}
