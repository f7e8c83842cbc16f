//! Who goes first: the higher priority, then the owner who has lately had less, then the earlier run.

use std::cmp::Reverse;

use muster_common::{RunId, Time};

use crate::placement::Queue;
use crate::runs::leases::{Usage, decay};
use crate::runs::run::{Lane, Precedence, RunShape};

pub type RunQueue = Queue<Waiter, RunShape>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Waiter {
    pub run: RunId,
    /// When its present wait began.
    pub since: Time,
}

impl Precedence {
    /// Before all others of its priority.
    pub fn foremost(self) -> Self {
        Self { share: 0, ..self }
    }

    /// As it would be now, had its owner been given nothing since `then`.
    pub fn aged(self, then: Time, now: Time) -> Self {
        Self { share: ((self.share as f64 * decay(then, now)) as u64).max(1), ..self }
    }
}

/// The order at one moment.
#[derive(Clone, Copy)]
pub struct Order<'a> {
    pub usage: &'a Usage,
    pub now: Time,
}

impl Order<'_> {
    pub fn precedence(&self, lane: &Lane) -> Precedence {
        Precedence {
            priority: Reverse(lane.priority),
            share: (self.usage.share(&lane.owner, self.now) * 1e9).max(1.0) as u64,
        }
    }
}
