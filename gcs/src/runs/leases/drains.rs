//! What the deadline of a drain does to a node's leases, and when.

use std::collections::BTreeMap;

use muster_common::{NodeId, Time};
use muster_proto::v1::{Cause, Goal, HeldLease};

use super::lease::Lease;
use crate::machine::Alarms;
use crate::runs::run::{Ending, MAX_NOTICE, Reason};

/// When each node that has a deadline is next looked at.
#[derive(Default)]
pub struct Drains {
    by_node: BTreeMap<NodeId, Time>,
    alarms: Alarms<NodeId>,
}

pub enum Due {
    Warning,
    Eviction(Ending),
}

impl Drains {
    /// The first look is as early as any lease could need it. [`Time::NEVER`] ends the looking.
    pub fn set_deadline(&mut self, node: NodeId, deadline: Time) {
        self.look_at(node, if deadline == Time::NEVER { deadline } else { deadline - MAX_NOTICE });
    }

    pub fn look_at(&mut self, node: NodeId, time: Time) {
        if let Some(before) = self.by_node.remove(&node) {
            self.alarms.cancel(before, node);
        }
        self.by_node.extend((time != Time::NEVER).then_some((node, time)));
        self.alarms.set(time, node);
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeId> {
        self.by_node.keys()
    }

    pub fn next_time(&self) -> Time {
        self.alarms.next_time()
    }

    pub fn pop_due(&mut self, now: Time) -> Option<NodeId> {
        self.alarms.pop_due(now).inspect(|node| _ = self.by_node.remove(node))
    }
}

/// What is next to be done to a lease, and when. Preemptible work is interrupted, which brings its warning with it.
pub fn next_step(lease: &Lease, deadline: Time, node_name: &str) -> Option<(Time, Due)> {
    if lease.goal != Goal::Run || lease.shape.on_drained.is_some() {
        return None;
    }
    let eviction =
        |reason| Due::Eviction(Ending::new(reason, format!("node {node_name} reached the deadline of its drain")));
    Some(match lease.notice {
        notice if lease.shape.lane.is_preemptible => {
            (deadline - notice.unwrap_or_default(), eviction(Reason::Interrupted(Cause::Preempted)))
        }
        Some(notice) if !lease.is_warned => (deadline - notice, Due::Warning),
        _ => (deadline, eviction(Reason::Lost)),
    })
}

/// A command that has been warned of a drain, and gives up, is lost to that drain, and has not failed.
pub fn blame_the_drain(held: &mut HeldLease) {
    const MESSAGE: &str = "it stopped at the warning of a drain";
    match held.results.last_mut() {
        Some(task) if task.exit_code != 0 => (task.cause, task.message) = (Cause::Lost.into(), MESSAGE.into()),
        None if held.exit_code.is_some_and(|code| code != 0) => {
            (held.cause, held.message) = (Cause::Lost.into(), MESSAGE.into())
        }
        _ => {}
    }
}
