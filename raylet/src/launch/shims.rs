//! The raylet's shims. One that is idle is kept for a while, since starting one costs more than most short commands.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use muster_common::Token;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, getpid, kill_process, set_child_subreaper};
use tokio::process::{Child, Command};
use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;

use super::strays::{self, SHIMS};
use crate::cgroups::{Cgroup, Parent};
use crate::shim;
use crate::shim::protocol::{self, NAME_VARIABLE, News, Order, Received, ToShim};

/// With more of earlier commands' pages in its cgroup, lowering the limit for another lease could fail.
const MOST_MEMORY_LEFT: u64 = 4 << 20;
const MAX_IDLE: usize = 1024;
const KEPT_IDLE_FOR: Duration = Duration::from_secs(10);
/// Few at a time, so that a large gang leaves the raylet the CPU to answer its polls.
static STARTING: Semaphore = Semaphore::const_new(2);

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

/// Dropping it is to the shim as the raylet's death: it exits, unless it has something to keep for another raylet.
pub struct Shim {
    pub process: ShimProcess,
    pub connection: ToShim,
    /// `None` if it was adopted.
    pub(super) pipes: Option<UnixDatagram>,
    /// `None` until it has had a command. It then serves no other owner, and so nor does its cgroup.
    pub(super) owner: Option<String>,
}

pub struct ShimProcess {
    pub name: String,
    pub pid: u32,
    /// `None` if an earlier raylet started it.
    child: Option<Child>,
    pub(super) cgroup: Option<Cgroup>,
}

pub struct Shims {
    token: Token,
    /// What the names of this node's shims start with, and no others on the machine.
    pub(super) prefix: String,
    pub(super) cgroups: Option<Parent>,
    /// Empty if the latest shim has a cgroup.
    why_no_cgroups: Mutex<String>,
    /// The longest idle first, each with when it became so.
    idle: Mutex<Vec<(Shim, Instant)>>,
    spare_taken: Notify,
}

impl Shims {
    pub fn new(token: Token, prefix: String, cgroups: Result<Parent, String>) -> Arc<Self> {
        Arc::new(Self {
            token,
            prefix,
            why_no_cgroups: Mutex::new(cgroups.as_ref().err().cloned().unwrap_or_default()),
            cgroups: cgroups.ok(),
            idle: Mutex::default(),
            spare_taken: Notify::new(),
        })
    }

    pub fn why_no_cgroups(&self) -> String {
        self.why_no_cgroups.lock().clone()
    }

    pub async fn take(self: &Arc<Self>, owner: &str) -> io::Result<Shim> {
        while let Some(mut shim) = self.take_idle(owner) {
            if shim.process.child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None))) {
                return Ok(Shim { owner: Some(owner.into()), ..shim });
            }
            shim.process.end().await;
        }
        Ok(Shim { owner: Some(owner.into()), ..self.start().await? })
    }

    fn take_idle(&self, owner: &str) -> Option<Shim> {
        let mut idle = self.idle.lock();
        let latest = |owner: Option<&str>| idle.iter().rposition(|(shim, _)| shim.owner.as_deref() == owner);
        let position = latest(Some(owner)).or_else(|| latest(None).inspect(|_| self.spare_taken.notify_one()))?;
        Some(idle.remove(position).0)
    }

    /// For a shim whose lease the GCS is done with.
    pub async fn release(&self, mut shim: Shim) {
        let memory_left = shim.process.cgroup.as_ref().and_then(|cgroup| cgroup.directory().memory_charged());
        shim.connection.queue(Order::Release(()));
        if shim.pipes.is_none() || shim.connection.flush().await.is_err() {
            return shim.process.end().await;
        }
        if memory_left > Some(MOST_MEMORY_LEFT) || shim.process.has_run_out_of_memory() {
            return shim.process.retire().await;
        }
        self.keep(shim);
        let longest_idle = {
            let mut idle = self.idle.lock();
            (idle.len() > MAX_IDLE).then(|| idle.remove(0))
        };
        if let Some((shim, _)) = longest_idle {
            shim.process.retire().await;
        }
    }

    pub(super) fn keep(&self, shim: Shim) {
        self.idle.lock().push((shim, Instant::now()));
    }

    /// Ends those that have been idle for long, but has one ready for any owner's next command.
    pub async fn keep_one_spare(self: Arc<Self>) {
        loop {
            let has_spare = self.idle.lock().iter().any(|(shim, _)| shim.owner.is_none());
            if !has_spare && let Ok(spare) = self.start().await {
                self.keep(spare);
            }
            let _ = tokio::time::timeout(KEPT_IDLE_FOR, self.spare_taken.notified()).await;
            let mut is_first_spare = true;
            let has_expired = |(shim, since): &mut (Shim, Instant)| {
                !(shim.owner.is_none() && std::mem::take(&mut is_first_spare)) && since.elapsed() >= KEPT_IDLE_FOR
            };
            let expired = Vec::from_iter(self.idle.lock().extract_if(.., has_expired));
            for (shim, _) in expired {
                shim.process.retire().await;
            }
        }
    }

    pub async fn start(self: &Arc<Self>) -> io::Result<Shim> {
        let _turn = STARTING.acquire().await;
        let shims = self.clone();
        let mut shim = tokio::task::spawn_blocking(move || shims.spawn()).await??;
        let Received::Message(News::Ready(ready)) = shim.connection.receive().await else {
            shim.process.end().await;
            return Err(io::Error::other("the process that would supervise it failed to start; see the raylet's log"));
        };
        if self.cgroups.is_some() {
            *self.why_no_cgroups.lock() = ready.why_no_cgroup.unwrap_or_default();
        }
        Ok(shim)
    }

    /// One that an earlier raylet started.
    pub(super) fn found(&self, name: &str, pid: u32) -> ShimProcess {
        // After an upgrade in place it is still this process's child.
        SHIMS.lock().push(pid);
        ShimProcess { name: name.into(), pid, child: None, cgroup: self.cgroup_of(name) }
    }

    pub(super) fn cgroup_of(&self, name: &str) -> Option<Cgroup> {
        self.cgroups.as_ref().map(|parent| parent.child(name))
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
        let name = format!("{}{:08x}", self.prefix, fastrand::u32(..));
        command.env(NAME_VARIABLE, &name).arg(serde_json::to_string(&self.cgroups)?);
        let connection = ToShim::new(protocol::asynchronous(connection)?);
        set_child_subreaper(Some(getpid()))?;
        let mut shims = SHIMS.lock();
        let child = command.spawn()?;
        let pid = child.id().expect("it has not been waited for");
        shims.push(pid);
        let process = ShimProcess { cgroup: self.cgroup_of(&name), name, pid, child: Some(child) };
        Ok(Shim { process, connection, pipes: Some(pipes), owner: None })
    }
}

impl ShimProcess {
    pub fn has_run_out_of_memory(&self) -> bool {
        self.cgroup.as_ref().and_then(|cgroup| cgroup.directory().oom_kills()) > Some(0)
    }

    /// Stops its command without a message. The shim must be known to live.
    pub fn terminate(&self) {
        if let Some(pid) = Pid::from_raw(self.pid as i32) {
            let _ = kill_process(pid, Signal::TERM);
        }
    }

    /// For one that is gone.
    pub(super) fn forget(&self) {
        SHIMS.lock().retain(|shim| *shim != self.pid);
    }

    /// For one that this raylet started, and that has no command. So no search for orphans is needed, which takes the
    /// longer the more shims there are.
    async fn retire(mut self) {
        self.kill().await;
        if let Some(cgroup) = self.cgroup {
            let _ = tokio::task::spawn_blocking(move || cgroup.remove()).await;
        }
    }

    async fn kill(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.start_kill();
            let _ = child.wait().await;
        }
        self.forget();
    }

    /// Returns once the shim is gone, and whatever it left behind if it was killed.
    pub async fn end(mut self) {
        self.kill().await;
        let Self { name, pid, child, cgroup } = self;
        let clear_up = move || {
            strays::kill_orphans(pid, &name, cgroup.as_ref());
            if child.is_none() {
                // It may not be below this process, and its id may be another's by now.
                strays::kill_by_name(|stray| stray == name, cgroup.as_slice());
            }
            cgroup.iter().for_each(Cgroup::remove);
        };
        let _ = tokio::task::spawn_blocking(clear_up).await;
    }
}
