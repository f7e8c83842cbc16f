//! The raylet's shims. One that is idle is kept for a while, since starting one costs more than most short commands.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use muster_common::{Token, process};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid};
use tokio::process::{Child, Command};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::shim;
use crate::shim::protocol::{self, Connection, ExecSpec, News, Order, Pipes};

const KEPT_IDLE_FOR: Duration = Duration::from_secs(10);
/// Few at a time, so that a large gang leaves the raylet the CPU to answer its polls.
static STARTING: Semaphore = Semaphore::const_new(2);
/// The children of this process that are shims. `muster up` shares it among several raylets.
static SHIMS: Mutex<Vec<u32>> = Mutex::new(Vec::new());

/// Set by whatever started the raylet, about the raylet's own process.
const NOT_PASSED_ON: [&str; 11] = [
    "PWD",
    "OLDPWD",
    "SHLVL",
    "_",
    "INVOCATION_ID",
    "JOURNAL_STREAM",
    "NOTIFY_SOCKET",
    "LISTEN_FDS",
    "LISTEN_PID",
    "LISTEN_FDNAMES",
    "SYSTEMD_EXEC_PID",
];

/// Dropping it makes it kill what it has, and exit.
pub struct Shim {
    process: Child,
    pid: u32,
    pub connection: Connection,
    pipes: UnixDatagram,
}

pub struct Shims {
    token: Token,
    /// The longest idle first, each with when it became so.
    idle: Mutex<Vec<(Shim, Instant)>>,
}

impl Shims {
    pub fn new(token: Token) -> Arc<Self> {
        Arc::new(Self { token, idle: Mutex::default() })
    }

    pub async fn take(self: &Arc<Self>) -> io::Result<Shim> {
        loop {
            let Some((mut shim, _)) = self.idle.lock().pop() else { break };
            if shim.process.try_wait()?.is_none() {
                return Ok(shim);
            }
        }
        self.start().await
    }

    pub fn give_back(&self, shim: Shim) {
        self.idle.lock().push((shim, Instant::now()));
    }

    pub async fn keep_trimming(&self) {
        loop {
            tokio::time::sleep(KEPT_IDLE_FOR).await;
            let expired =
                Vec::from_iter(self.idle.lock().extract_if(.., |(_, since)| since.elapsed() >= KEPT_IDLE_FOR));
            for (shim, _) in expired {
                shim.end().await;
            }
        }
    }

    pub async fn start(self: &Arc<Self>) -> io::Result<Shim> {
        let _turn = STARTING.acquire().await;
        let shims = self.clone();
        let mut shim = tokio::task::spawn_blocking(move || shims.spawn()).await??;
        match shim.connection.receive().await {
            Some(News::Ready) => Ok(shim),
            _ => {
                shim.end().await;
                Err(io::Error::other("the process that would supervise it failed to start; see the raylet's log"))
            }
        }
    }

    fn spawn(&self) -> io::Result<Shim> {
        let (connection, their_connection) = UnixStream::pair()?;
        let (pipes, their_pipes) = UnixDatagram::pair()?;
        // This path goes on working after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(shim::NAME).stdin(OwnedFd::from(their_connection)).stdout(OwnedFd::from(their_pipes));
        // Also the token under any name, and the raylet's settings, among which a store's password may be.
        for (name, value) in std::env::vars_os() {
            let is_ours =
                name.as_encoded_bytes().starts_with(b"MUSTER_") || NOT_PASSED_ON.iter().any(|own| name == *own);
            if is_ours || self.token.leaks_in(&value.to_string_lossy()) {
                command.env_remove(name);
            }
        }
        let connection = Connection::new(connection)?;
        set_child_subreaper(Some(getpid()))?;
        let mut shims = SHIMS.lock();
        let process = command.spawn()?;
        let pid = process.id().expect("it has not been waited for");
        shims.push(pid);
        Ok(Shim { process, pid, connection, pipes })
    }
}

impl Shim {
    /// If this fails, the shim is dead and has started nothing.
    pub async fn run(&mut self, spec: ExecSpec, pipes: Pipes) -> io::Result<()> {
        protocol::send_pipes(&self.pipes, pipes)?;
        self.connection.send(&Order::Run(spec)).await
    }

    /// Returns once the shim is gone, and whatever it left behind if it was killed.
    pub async fn end(mut self) {
        let _ = self.process.start_kill();
        let _ = self.process.wait().await;
        drop(self);
        let _ = tokio::task::spawn_blocking(kill_orphans).await;
    }
}

impl Drop for Shim {
    fn drop(&mut self) {
        if self.process.id().is_none() {
            SHIMS.lock().retain(|shim| *shim != self.pid);
        }
    }
}

/// The processes of a shim that was killed become this process's children, a generation at a time.
fn kill_orphans() {
    loop {
        let shims = SHIMS.lock();
        let orphans = process::children_of(std::process::id()).into_iter().filter(|pid| !shims.contains(pid));
        let orphans = orphans.filter_map(|pid| Pid::from_raw(pid as i32));
        let killed = Vec::from_iter(orphans.filter(|pid| kill_process(*pid, Signal::KILL).is_ok()));
        drop(shims);
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
