//! One lease, and what can become of it.
//!
//! A lease is *tentative* while its goal is [`Goal::Reserve`]: its node sets the resources aside, and starts nothing.
//! Such a lease is not stored, and is withdrawn freely.

use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, RunId, Time};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{Goal, Grant, HeldLease};

use crate::runs::run::{Ending, Place, Run, RunShape};

/// A lease that is still there this long after it should have ended is paused or stuck.
pub const OVERRUN: Duration = Duration::from_mins(1);

/// A lease that the GCS wants.
pub struct Lease {
    pub id: u64,
    pub run: RunId,
    /// 0 for a batch of tasks.
    pub rank: usize,
    pub shape: Arc<RunShape>,
    pub gpus: Vec<u32>,
    needs_port: bool,
    /// How long it is waited for if its node dies.
    pub lost_after: Duration,
    pub began: Time,
    pub goal: Goal,
    /// Its command is to have its warning. With [`Goal::Stop`], it then has the `notice` before SIGTERM.
    pub is_warned: bool,
    /// How long before the end its warning comes. `None` if it asks for none.
    pub notice: Option<Duration>,
    grace: Duration,
    /// From the end of the turn in which its goal became [`Goal::Stop`].
    pub(super) stopping_since: Option<Time>,
    /// It has passed to a node that has had no list since.
    pub(super) is_inherited: bool,
    /// The furthest state that the node has reported to this start of the GCS.
    pub seen: State,
}

/// Which lease, and whose.
#[derive(Clone, Copy)]
pub struct LeaseRef {
    pub id: u64,
    pub run: RunId,
    pub rank: usize,
}

/// What has become of a lease. After `Withdrawn`, `Ended` and `Lost` it has been released.
pub enum News {
    /// Its node has granted it, while it is tentative.
    Confirmed {
        port: u32,
    },
    /// Its node refused it or can no longer take it, while it was tentative.
    Withdrawn,
    /// It is running a batch, and has results or gives tasks back.
    Progressed(Box<HeldLease>),
    Ended(Box<HeldLease>),
    /// It is running, and must make way: for other work, or because its node is to be emptied.
    Evicted(Ending),
    /// Its node is dead, and is waited for.
    Stranded,
    /// Its node is dead, and is not waited for.
    Lost {
        cause: String,
    },
    /// Its node has come back under another id.
    Moved {
        node: NodeId,
        node_name: String,
    },
}

impl Lease {
    pub fn new(run: &Run, rank: usize, place: &Place, goal: Goal, began: Time) -> Self {
        Self {
            id: place.lease,
            run: run.id,
            rank,
            shape: run.shape.clone(),
            gpus: place.gpus.clone(),
            needs_port: rank == 0 && run.spec.replicas.is_some(),
            lost_after: run.lost_after,
            began,
            goal,
            is_warned: run.is_interrupted(),
            notice: run.spec.warning.map(|warning| Duration::from_millis(warning.before_ms)),
            grace: Duration::from_millis(run.spec.grace_ms()),
            stopping_since: None,
            is_inherited: false,
            seen: State::Unspecified,
        }
    }

    pub fn reference(&self) -> LeaseRef {
        LeaseRef { id: self.id, run: self.run, rank: self.rank }
    }

    pub fn is_tentative(&self) -> bool {
        self.goal == Goal::Reserve
    }

    /// By its time limit, if it has one.
    pub fn ends_by(&self) -> Option<Time> {
        self.shape.time_limit.map(|limit| self.began + limit)
    }

    /// Whether it is being stopped, and has not outstayed the time that this takes.
    pub fn is_leaving(&self, now: Time) -> bool {
        let takes = self.notice.unwrap_or_default() + self.grace + OVERRUN;
        self.goal == Goal::Stop && self.stopping_since.is_none_or(|since| now < since + takes)
    }

    pub(super) fn grant(&self) -> Grant {
        Grant {
            run_id: self.run.to_string(),
            resources: self.shape.demand.resources.to_map(),
            gpus: self.gpus.clone(),
            needs_port: self.needs_port,
        }
    }
}
