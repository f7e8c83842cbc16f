//! A run's earlier attempts, and what they mean for the next.

use std::sync::Arc;
use std::time::Duration;

use muster_common::Time;
use muster_common::time::backoff;
use muster_proto::v1::{self, Cause};

use super::place::Placement;
use super::shape::Restart;

/// Of how many a run remembers what happened, and where their output is.
const MAX_KEPT: usize = 100;
/// What fails sooner has failed at once.
pub const AT_ONCE: Duration = Duration::from_secs(30);
pub const LONGEST_PAUSE: Duration = Duration::from_mins(5);

/// One that was followed by another.
pub struct Attempt {
    /// Without the names of its nodes.
    pub details: v1::Attempt,
    pub placement: Arc<Placement>,
}

#[derive(Clone, Default)]
pub struct Attempts {
    /// Oldest first.
    pub earlier: Vec<Arc<Attempt>>,
    /// Those that were interrupted, or that a node's fault kept from starting whole. They use up no retry.
    pub free: u32,
    /// How many in a row have failed at once.
    pub quick_failures: u32,
    /// While it pauses before the next.
    pub resumes_at: Option<Time>,
    /// The name of the node to blame for the latest ending. Empty if there is none.
    pub suspect: String,
    pub preemptions: u32,
}

impl Attempts {
    pub fn add(&mut self, attempt: Attempt, now: Time) {
        let v1::Attempt { started_at_ms, ended_at_ms, .. } = attempt.details;
        let is_quick = Duration::from_millis(ended_at_ms.saturating_sub(started_at_ms)) < AT_ONCE;
        self.quick_failures =
            if is_quick && attempt.details.cause() == Cause::Failure { self.quick_failures + 1 } else { 0 };
        self.resumes_at = pause_after(self.quick_failures).map(|pause| now + pause);
        self.earlier.drain(..self.earlier.len().saturating_sub(MAX_KEPT - 1));
        self.earlier.push(Arc::new(attempt));
    }

    pub fn placement_of(&self, number: u32) -> Option<&Placement> {
        self.earlier.iter().find(|attempt| attempt.details.number == number).map(|attempt| &*attempt.placement)
    }

    pub fn was_interrupted(&self) -> bool {
        self.earlier.last().is_some_and(|last| last.details.cause().is_interruption())
    }

    /// For a run that now has this many `replicas`. `None` unless its last attempt has gone wrong.
    pub fn restart(&self, replicas: usize) -> Option<Restart> {
        let last = &self.earlier.last().filter(|_| !self.was_interrupted())?.placement;
        let on_suspect = last.replicas.iter().filter(|place| place.node_name == self.suspect);
        Some(Restart {
            homes: if replicas > 1 && last.replicas.len() == replicas { last.node_names() } else { Vec::new() },
            suspect: self.suspect.clone(),
            suspect_gpus: on_suspect.flat_map(|place| place.gpus.clone()).collect(),
        })
    }

    pub fn describe(&self) -> Vec<v1::Attempt> {
        self.earlier
            .iter()
            .map(|it| v1::Attempt { node_names: it.placement.node_names(), ..it.details.clone() })
            .collect()
    }
}

/// After this many failures at once in a row. One alone may be bad luck, and is not paid for.
pub fn pause_after(quick_failures: u32) -> Option<Duration> {
    Some(backoff(Duration::from_secs(1), quick_failures.checked_sub(2)?, LONGEST_PAUSE))
}
