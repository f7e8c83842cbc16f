//! Taking over what an earlier raylet in the same data directory left running.
//!
//! Shims' names start alike, and so do those of their sockets and cgroups. Whatever bears such a name and has no shim
//! that answers is killed, so that nothing runs uncounted.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use muster_common::process;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use super::{Shim, Shims, receivers};
use crate::cgroups::{Cgroup, Limits};
use crate::shim::protocol::{self, Connection, Exit, Memo, NAME_VARIABLE, News};

const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// A shim that goes on to report the exit of its command, even if that is past.
pub struct Adopted {
    pub shim: Shim,
    pub memo: Memo,
    /// Of the lease's earlier tasks.
    pub earlier: Vec<Exit>,
    pub pipes: [pipe::Receiver; 2],
}

impl Shims {
    pub async fn adopt(&self) -> Vec<Adopted> {
        let sockets = String::from_utf8_lossy(&std::fs::read("/proc/net/unix").unwrap_or_default()).into_owned();
        let names = sockets.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1));
        let names = BTreeSet::from_iter(names.filter(|name| name.starts_with(&self.prefix)));
        let greetings = names.iter().map(|name| tokio::time::timeout(GREETING_TIMEOUT, self.greet(name)));
        let adopted = Vec::from_iter(join_all(greetings).await.into_iter().flatten().flatten());
        let is_stray = |name: &str| name.starts_with(&self.prefix) && adopted.iter().all(|it| it.shim.name != name);
        let names = self.cgroups.iter().flat_map(|parent| parent.names_of_children());
        let cgroups = Vec::from_iter(names.filter(|name| is_stray(name)).filter_map(|name| self.cgroup_of(&name)));
        kill_strays(is_stray, &cgroups);
        cgroups.iter().for_each(Cgroup::remove);
        adopted
    }

    async fn greet(&self, name: &str) -> io::Result<Adopted> {
        let socket = UnixStream::connect(protocol::socket_path(name)).await?;
        let (true, Some(pid)) = (protocol::is_our_user(&socket), socket.peer_cred()?.pid()) else {
            return Err(io::ErrorKind::PermissionDenied.into());
        };
        let pipes = receivers(socket.async_io(Interest::READABLE, || protocol::receive_pipes(&socket)).await?)?;
        let mut connection = Connection::new(socket);
        let Some(News::Holding(memo, earlier)) = connection.receive().await else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        if let Some(mut cgroup) = self.cgroup_of(name) {
            // To start this raylet, its supervisor may have had to take the controllers away, and the limits with them.
            let _ = cgroup.set_limits(Limits::of(&memo.resources));
        }
        Ok(Adopted { shim: self.adopted(name, pid as u32, connection), memo: *memo, earlier, pipes })
    }
}

/// Kills what is in the `cgroups`, and what bears the name of a shim that `is_stray`. It blocks until they are gone.
pub(super) fn kill_strays(is_stray: impl Fn(&str) -> bool, cgroups: &[Cgroup]) {
    for _ in 0..100 {
        let marked = process::all().filter(|pid| shim_of(*pid).is_some_and(|name| is_stray(&name)));
        let strays = marked.chain(cgroups.iter().flat_map(Cgroup::processes));
        let killed = strays.filter_map(|pid| kill_process(Pid::from_raw(pid as i32)?, Signal::KILL).ok());
        if killed.count() == 0 {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The name of the shim that a process is, or was started below.
fn shim_of(pid: u32) -> Option<String> {
    let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    let mut variables = environment.split(|byte| *byte == 0).filter_map(|entry| str::from_utf8(entry).ok());
    variables.find_map(|entry| Some(entry.strip_prefix(NAME_VARIABLE)?.strip_prefix('=')?.to_owned()))
}
