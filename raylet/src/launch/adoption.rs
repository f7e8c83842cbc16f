//! Taking over what an earlier raylet in the same data directory left running.
//!
//! Shims' names start alike, and so do those of their sockets and cgroups. Whatever bears such a name and has no living
//! shim is killed, so that nothing runs uncounted. A shim that is silent, or cannot be understood, is still a living one.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use super::shims::ShimProcess;
use super::{Shim, Shims, receivers, strays};
use crate::cgroups::{Cgroup, Limits};
use crate::shim::protocol::{self, Greeting, News, Received, ToShim};

const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// A shim that goes on to report the exit of its command, even if that is past.
pub struct Adopted {
    pub shim: Shim,
    pub greeting: Greeting,
    pub pipes: [pipe::Receiver; 2],
}

/// A living shim that has not said which lease it holds, in a way that this raylet can read.
pub struct Unidentified {
    pub process: ShimProcess,
    /// Resolves when it has said so after all, or with `None` when it is gone.
    pub introduction: BoxFuture<'static, Option<Introduction>>,
}

pub struct Introduction {
    connection: ToShim,
    greeting: Greeting,
    pipes: [pipe::Receiver; 2],
}

impl Shims {
    /// If it fails, nothing has been killed.
    pub async fn adopt(&self) -> anyhow::Result<(Vec<Adopted>, Vec<Unidentified>)> {
        let mut found = Vec::new();
        for name in self.names_of_sockets()? {
            found.extend(self.connect(&name).await.with_context(|| format!("cannot reach the shim {name}"))?);
        }
        let introductions = found.iter_mut().map(|it| tokio::time::timeout(GREETING_TIMEOUT, &mut it.introduction));
        let introductions = join_all(introductions).await;
        let (mut adopted, mut unidentified, mut living) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (shim, introduction) in found.into_iter().zip(introductions) {
            let name = shim.process.name.clone();
            match introduction {
                Ok(Some(introduction)) => adopted.push(introduction.adopt(shim.process)),
                Ok(None) => {
                    shim.process.forget();
                    continue;
                }
                Err(_) => unidentified.push(shim),
            }
            living.insert(name);
        }
        self.kill_strays(|name| name.starts_with(&self.prefix) && !living.contains(name));
        Ok((adopted, unidentified))
    }

    fn names_of_sockets(&self) -> anyhow::Result<BTreeSet<String>> {
        let sockets = std::fs::read("/proc/self/net/unix").context("cannot look for shims in /proc/self/net/unix")?;
        let sockets = String::from_utf8_lossy(&sockets);
        let names = sockets.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1));
        Ok(names.filter(|name| name.starts_with(&self.prefix)).map(String::from).collect())
    }

    /// `None` if no shim listens there.
    async fn connect(&self, name: &str) -> io::Result<Option<Unidentified>> {
        let socket = match UnixStream::connect(protocol::socket_path(name)).await {
            Ok(socket) => socket,
            // Anyone can bind such a name, and then refuse, or fill its own backlog.
            Err(error) if is_the_listeners_doing(&error) => return Ok(None),
            Err(error) => return Err(error),
        };
        let (true, Some(pid)) = (protocol::is_our_user(&socket), socket.peer_cred()?.pid()) else { return Ok(None) };
        let introduction = hear_introduction(socket, name.into()).boxed();
        Ok(Some(Unidentified { process: self.found(name, pid as u32), introduction }))
    }

    fn kill_strays(&self, is_stray: impl Fn(&str) -> bool) {
        let names = BTreeSet::from_iter(self.cgroups.iter().flat_map(|parent| parent.names_of_children()));
        let cgroups = Vec::from_iter(names.iter().filter(|name| is_stray(name)).flat_map(|name| self.cgroup_of(name)));
        strays::kill_by_name(is_stray, &cgroups);
        cgroups.iter().for_each(Cgroup::remove);
    }
}

fn is_the_listeners_doing(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, WouldBlock};
    matches!(error.kind(), ConnectionRefused | ConnectionReset | WouldBlock)
}

/// A shim that cannot be understood stays connected, since without a raylet it would end its command.
async fn hear_introduction(socket: UnixStream, name: String) -> Option<Introduction> {
    let pipes = socket.async_io(Interest::READABLE, || protocol::receive_pipes(&socket)).await.and_then(receivers);
    let mut connection = ToShim::new(socket);
    let cause = match (connection.receive().await, pipes) {
        (Received::Closed, _) => return None,
        (Received::Message(News::Greeting(greeting)), Ok(pipes)) => {
            return Some(Introduction { connection, greeting: *greeting, pipes });
        }
        (Received::Unreadable(cause), _) => cause,
        (Received::Message(_), Err(error)) => error.to_string(),
        (Received::Message(_), Ok(_)) => "it is not a greeting".into(),
    };
    tracing::error!(shim = name, cause, "cannot read a shim's first message");
    while connection.receive().await != Received::Closed {}
    None
}

impl Introduction {
    pub fn adopt(self, mut process: ShimProcess) -> Adopted {
        let Self { connection, greeting, pipes } = self;
        if let Some(cgroup) = process.cgroup.as_mut().filter(|cgroup| cgroup.may_have_lost_limits()) {
            let _ = cgroup.set_limits(Limits::of(&greeting.info.resources));
        }
        Adopted { shim: Shim { process, connection, pipes: None, owner: None }, greeting, pipes }
    }
}
