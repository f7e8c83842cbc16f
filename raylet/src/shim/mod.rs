//! The small process between the raylet and a command, which sees to it that nothing is orphaned or lost.
//!
//! A shim is a subreaper, so every descendant stays below it, even one that forks twice into a session of its own. It
//! reports the exit only when it has no child left. It keeps that, and the command's pipes, until the GCS has them, so
//! a raylet can die and be replaced at any moment. Only then is it given another lease, of the same owner.

pub(crate) mod account;
mod account_limits;
pub(crate) mod input;
mod meter;
mod output_file;
mod permit;
mod processes;
pub(crate) mod protocol;
mod signalling;
mod spawn;
mod surroundings;
mod terminal;
#[cfg(test)]
pub(crate) mod tests;
mod timetable;
mod tree;
mod uplink;

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Context;
use muster_proto::v1::Lack;
use rustix::process::{self as sys};

use self::account::Accounts;
use self::meter::Meter;
use self::permit::Permit;
use self::processes::Processes;
use self::protocol::{ExecSpec, Exit, NAME_VARIABLE, News, Order, Pipes, Ready};
use self::spawn::Started;
use self::tree::{ProcessTree, Signals};
use self::uplink::{Event, Uplink};
use crate::cgroups::{Cgroup, Limits, Parent};

/// The name under which a binary acts as a shim.
pub const NAME: &str = "muster-shim";

const SHORTEST_WAIT_FOR_INPUT: Duration = Duration::from_secs(60);
const LONGEST_WAIT_FOR_A_READER: Duration = Duration::from_secs(10);

/// Its stdin is the socket to the raylet, and its stdout the one over which each command's pipes come. Its one
/// argument says where its cgroup goes.
pub fn main() -> anyhow::Result<()> {
    spawn::shed_inherited_state()?;
    surroundings::leave_raylets_directory()?;
    // Out of the raylet's session, so that Ctrl-C at its terminal reaches commands only as an orderly stop.
    sys::setsid()?;
    sys::set_child_subreaper(Some(sys::getpid()))?;

    let name = std::env::var(NAME_VARIABLE).context("only a raylet starts this")?;
    let cgroups: Option<Parent> = serde_json::from_str(&std::env::args().nth(1).unwrap_or_default())?;
    let mut cgroup = cgroups.map(|parent| parent.child(&name));
    let why_no_cgroup = cgroup.as_ref().and_then(|cgroup| cgroup.enter().err()).map(|error| format!("{error:#}"));
    if why_no_cgroup.is_some() {
        cgroup.take().iter().for_each(Cgroup::leave);
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let raylet = protocol::asynchronous(std::io::stdin().as_fd().try_clone_to_owned()?.into())?;
        let pipes = std::io::stdout().as_fd().try_clone_to_owned()?;
        let mut shim = Shim::new(Uplink::open(&name, raylet)?, pipes, cgroup)?;
        shim.uplink.tell(News::Ready(Ready { why_no_cgroup }));
        let served = shim.serve().await;
        shim.cgroup.iter().for_each(Cgroup::leave);
        served
    })
}

struct Shim {
    uplink: Uplink,
    /// The socket over which each command's pipes come.
    pipes: OwnedFd,
    signals: Signals,
    cgroup: Option<Cgroup>,
    processes: Processes,
    accounts: Accounts,
}

impl Shim {
    fn new(uplink: Uplink, pipes: OwnedFd, cgroup: Option<Cgroup>) -> std::io::Result<Self> {
        let processes = Processes::new(cgroup.as_ref().and_then(Cgroup::freezer));
        Ok(Self { uplink, pipes, signals: Signals::listen()?, cgroup, processes, accounts: Accounts::default() })
    }

    async fn serve(&mut self) -> anyhow::Result<()> {
        while self.uplink.has_a_purpose() {
            let event = tokio::select! {
                event = self.uplink.next() => event,
                _ = self.signals.terminated.recv() => break,
            };
            match event {
                Event::Order(Order::Run(spec)) => {
                    let [stdout, stderr, read_ends @ ..] = protocol::receive_pipes::<4>(&self.pipes)?;
                    self.uplink.hold(&spec, read_ends);
                    let outcome = self.run(&spec, [stdout, stderr]).await;
                    self.uplink.conclude(outcome);
                }
                Event::Order(Order::Release(())) => self.uplink.release(),
                // What these were meant for ended a moment before.
                Event::Order(_) | Event::RayletGone | Event::Abandoned => {}
            }
        }
        Ok(())
    }

    async fn run(&mut self, spec: &ExecSpec, pipes: Pipes) -> News {
        if let Some(record) = &spec.start_record {
            record.write();
        }
        let account = match self.accounts.choose(&spec.identity).await {
            Ok(account) => account,
            Err(why) => return News::lacking(Lack::Account, &why),
        };
        let mut permit = Permit::new(spec);
        while permit.has_lapsed() {
            match self.uplink.next().await {
                Event::Order(Order::Renew(at)) => permit.renew(at),
                Event::Order(order) if !order.is_a_stop() => {}
                Event::RayletGone => {}
                Event::Order(_) | Event::Abandoned => {
                    return News::Exited(Exit { was_stopped: true, ..Exit::killed("it was stopped before it began") });
                }
            }
        }
        let left_behind = self.cgroup.as_ref().map_or(0, Cgroup::memory_left_behind);
        let limits = Limits { left_behind, ..Limits::of(&spec.info.resources) };
        if let Err(error) = self.prepare_cgroup(limits) {
            return News::NeverStarted(format!("{error:#}"));
        }
        let meter = Meter::start(self.cgroup.as_ref().map(Cgroup::directory), limits);
        let Started { command, to_file, feed, from_terminal } = match spawn::spawn(spec, &pipes, account.as_ref()) {
            Ok(started) => started,
            Err(news) => return news,
        };
        let tree = ProcessTree::new(command, spec, pipes, permit, meter, &mut self.processes);
        let deserted = async {
            match feed {
                Some(feed) => feed.serve_until_deserted(spec.lost_after().max(SHORTEST_WAIT_FOR_INPUT)).await,
                None => std::future::pending().await,
            }
        };
        let exit = tree.supervise(&mut self.uplink, &mut self.signals, deserted).await;
        if let Some(copying) = from_terminal {
            let _ = tokio::time::timeout(LONGEST_WAIT_FOR_A_READER, copying).await;
        }
        News::Exited(match to_file {
            Some(copying) => copying.finish(exit).await,
            None => exit,
        })
    }

    fn prepare_cgroup(&mut self, limits: Limits) -> anyhow::Result<()> {
        self.processes.prepare().context("cannot enter its cgroup")?;
        let set = self.cgroup.as_mut().map_or(Ok(()), |cgroup| cgroup.set_limits(limits));
        set.context("cannot set the limits of its cgroup")
    }
}
