//! One log line for each change of state of a node, a run, a job, an actor or a group.

use std::collections::BTreeMap;

use muster_common::rate::RateLimit;
use muster_common::{Time, text};

const LINES_PER_SECOND: u32 = 200;
const BURST: u32 = 5000;
const MAX_CAUSE_BYTES: usize = 1000;

#[derive(Debug, Default)]
pub struct Transition {
    pub id: String,
    /// May be empty.
    pub name: String,
    /// Only a run has one.
    pub owner: Option<String>,
    /// The state that it has entered, as its listing shows it.
    pub state: String,
    pub cause: String,
    /// Whether something went wrong, which makes the line a warning.
    pub is_failure: bool,
}

#[derive(Default)]
pub(super) struct TransitionLog {
    limits: BTreeMap<&'static str, RateLimit>,
    /// Of the turn under way.
    lines: Vec<(&'static str, Transition)>,
}

impl TransitionLog {
    pub fn add(&mut self, kind: &'static str, now: Time, transition: impl FnOnce() -> Transition) {
        if self.limits.entry(kind).or_insert_with(|| RateLimit::new(LINES_PER_SECOND, BURST)).allows(now) {
            self.lines.push((kind, transition()));
        }
    }

    pub fn take_lines(&mut self) -> Vec<(&'static str, Transition)> {
        std::mem::take(&mut self.lines)
    }

    pub fn report_dropped(&mut self) {
        for (kind, limit) in &mut self.limits {
            if let dropped @ 1.. = limit.take_dropped() {
                tracing::warn!(kind, dropped, "transitions came faster than they are logged");
            }
        }
    }
}

impl Transition {
    pub(super) fn write(&self, kind: &str) {
        let Self { id, name, owner, state, cause, is_failure } = self;
        let cause = text::clipped(cause, MAX_CAUSE_BYTES);
        if *is_failure {
            tracing::warn!(kind, id, name, owner, state, cause, "{kind} is {state}");
        } else {
            tracing::info!(kind, id, name, owner, state, cause, "{kind} is {state}");
        }
    }
}
