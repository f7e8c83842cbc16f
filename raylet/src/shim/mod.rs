//! The small process between the raylet and a command, which sees to it that nothing is orphaned or lost.
//!
//! A shim is a subreaper, so every descendant stays below it, even one that forks twice into a session of its own. It
//! reports the exit only when it has no child left. It keeps that, and the command's pipes, until the GCS has them, so
//! a raylet can die and be replaced at any moment. Only then is it given another lease.

pub(crate) mod input;
mod meter;
mod output_file;
mod permit;
pub(crate) mod protocol;
mod spawn;
mod terminal;
mod tree;
mod uplink;

use std::time::Duration;

use anyhow::Context;
use rustix::process::{self as sys};

use self::meter::Meter;
use self::permit::Permit;
use self::protocol::{ExecSpec, Exit, NAME_VARIABLE, News, Order, Pipes, Setup};
use self::spawn::Started;
use self::tree::{ProcessTree, Signals};
use self::uplink::{Event, Uplink};
use crate::cgroups::Cgroup;

/// The name under which a binary acts as a shim.
pub const NAME: &str = "muster-shim";

const SHORTEST_WAIT_FOR_INPUT: Duration = Duration::from_secs(60);
const LONGEST_WAIT_FOR_A_READER: Duration = Duration::from_secs(10);

/// Its stdin is the socket to the raylet, and its stdout the one over which each command's pipes come.
pub fn main() -> anyhow::Result<()> {
    spawn::shed_inherited_state()?;
    // Out of the raylet's session, so that Ctrl-C at its terminal reaches commands only as an orderly stop.
    sys::setsid()?;
    sys::set_child_subreaper(Some(sys::getpid()))?;

    let name = std::env::var(NAME_VARIABLE).context("only a raylet starts this")?;
    let Setup { cgroups } = serde_json::from_str(&std::env::args().nth(1).unwrap_or_default())?;
    let cgroup = cgroups.map(|parent| parent.child(&name));
    let entered = cgroup.as_ref().map_or(Ok(()), Cgroup::enter).map_err(|error| format!("{error:#}"));
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut shim = Shim { uplink: Uplink::open(&name)?, signals: Signals::listen()?, cgroup };
        if entered.is_err() {
            shim.leave_cgroup();
        }
        shim.uplink.tell(News::Ready(entered));
        let served = shim.serve().await;
        shim.leave_cgroup();
        served
    })
}

struct Shim {
    uplink: Uplink,
    signals: Signals,
    cgroup: Option<Cgroup>,
}

impl Shim {
    fn leave_cgroup(&mut self) {
        if let Some(cgroup) = self.cgroup.take() {
            cgroup.leave();
        }
    }

    async fn serve(&mut self) -> anyhow::Result<()> {
        while self.uplink.has_a_purpose() {
            let event = tokio::select! {
                event = self.uplink.next() => event,
                _ = self.signals.terminated.recv() => break,
            };
            match event {
                Event::Order(Order::Run(spec)) => {
                    let [stdout, stderr, read_ends @ ..] = protocol::receive_pipes::<4>(std::io::stdout())?;
                    self.uplink.hold(&spec, read_ends);
                    let outcome = self.run(&spec, [stdout, stderr]).await;
                    self.uplink.conclude(outcome);
                }
                Event::Order(Order::Release) => self.uplink.release(),
                // What these were meant for ended a moment before.
                Event::Order(Order::Stop | Order::Vouch(_)) | Event::RayletGone | Event::Abandoned => {}
            }
        }
        Ok(())
    }

    async fn run(&mut self, spec: &ExecSpec, pipes: Pipes) -> News {
        if let Some(record) = &spec.start_record {
            record.write();
        }
        let mut permit = Permit::new(spec);
        while permit.has_lapsed() {
            match self.uplink.next().await {
                Event::Order(Order::Vouch(at)) => permit.renew(at),
                Event::Order(Order::Stop) | Event::Abandoned => {
                    return News::Exited(Exit { was_stopped: true, ..Exit::killed("it was stopped before it began") });
                }
                Event::Order(_) | Event::RayletGone => {}
            }
        }
        if let Some(Err(error)) = self.cgroup.as_mut().map(|cgroup| cgroup.set_limits(spec.limits)) {
            return News::NeverStarted(format!("cannot set the limits of its cgroup: {error:#}"));
        }
        let meter = Meter::start(self.cgroup.as_ref().map(Cgroup::group), spec.limits.memory);
        let Started { command, to_file, feed, from_terminal } = match spawn::spawn(spec, &pipes) {
            Ok(started) => started,
            Err(news) => return news,
        };
        let tree = ProcessTree::new(command, spec, pipes, permit, meter);
        let deserted = async {
            match feed {
                Some(feed) => feed.serve_until_deserted(spec.lost_after.max(SHORTEST_WAIT_FOR_INPUT)).await,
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
}
