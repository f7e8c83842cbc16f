//! Who goes first: whoever is not borrowing, then the higher priority, then the owner who has lately had less, then the earlier run.

use std::cmp::Reverse;
use std::time::Duration;

use muster_common::{RunId, Time};

use crate::placement::Queue;
use crate::runs::leases::{Usage, decay};
use crate::runs::limits::Limits;
use crate::runs::run::{Lane, Precedence, RunShape};

/// How long it takes for the past to count half as much against a run that has a plan.
const PLAN_HALF_LIFE: Duration = Duration::from_mins(15);

pub type RunQueue = Queue<Waiter, RunShape>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Waiter {
    pub run: RunId,
    /// When its present wait began.
    pub since: Time,
    /// How many places it could use. Only an array has more than one.
    pub copies: u32,
}

impl Precedence {
    /// Before all others of its priority.
    pub fn foremost(self) -> Self {
        Self { share: 0, ..self }
    }

    /// Of a run that has had a plan since `then`. It comes forward, so that it does not starve.
    pub fn aged(self, then: Time, now: Time) -> Self {
        Self { share: ((self.share as f64 * decay(now - then, PLAN_HALF_LIFE)) as u64).max(1), ..self }
    }
}

/// The order at one moment.
#[derive(Clone, Copy)]
pub struct Order<'a> {
    pub usage: &'a Usage,
    pub limits: &'a Limits,
    pub now: Time,
}

impl Order<'_> {
    pub fn precedence(&self, lane: &Lane) -> Precedence {
        Precedence {
            is_borrowing: self.limits.is_used_up(lane, self.usage),
            priority: Reverse(lane.priority),
            share: (self.usage.share(&lane.owner, self.now) * 1e9).max(1.0) as u64,
        }
    }

    pub fn is_over_limit(&self, shape: &RunShape) -> bool {
        self.limits.holds_back(shape, self.usage)
    }

    /// How many more runs of this shape its owner can have without borrowing.
    pub fn room_for(&self, shape: &RunShape) -> u32 {
        self.limits.room_for(shape, self.usage)
    }
}
