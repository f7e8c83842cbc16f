//! Runs that wait for others to succeed.
//!
//! One run can have any number waiting for it, so they are told of its end a few in each turn. Its outcome is stored
//! until the last has been, since the history may forget it sooner.

use std::collections::BTreeSet;

use anyhow::Context;
use bytes::Bytes;
use muster_common::RunId;
use muster_proto::Word;
use muster_proto::v1::RunState;

use super::ending::{Ending, Reason};
use super::run::Stage;
use super::{Run, Runs, Turn};
use crate::budget::Budget;
use crate::machine::{Row, Table, Writes};
use crate::store::{self, Contents};

const OUTCOMES: store::Table = "MUSTER_RUN_OUTCOME";
const TOLD_PER_TURN: usize = 256;

/// A run that another must wait for, as it was when that one was submitted.
#[derive(Clone, Copy)]
pub struct Dependency {
    pub id: RunId,
    pub state: RunState,
}

impl Dependency {
    /// How a run that waits for it must end, if it has ended without success.
    pub(super) fn failure(self) -> Option<Ending> {
        let message = format!("it did not start, since run {:.8} ended as {}", self.id, self.state.word());
        (self.state.is_final() && self.state != RunState::Succeeded).then(|| Ending::new(Reason::Cancelled, message))
    }
}

impl Row for RunState {
    fn encode(&self) -> Bytes {
        self.as_str_name().into()
    }

    fn bytes(&self) -> usize {
        size_of::<Self>()
    }
}

pub(super) struct Dependencies {
    /// Each run that is waited for, paired with each that waits for it.
    edges: BTreeSet<(RunId, RunId)>,
    outcomes: Table<RunId, RunState>,
}

impl Dependencies {
    pub fn new() -> Self {
        let bounded_by_runs = Budget::new("outcomes", usize::MAX, usize::MAX);
        Self { edges: BTreeSet::new(), outcomes: Table::new(Some(OUTCOMES), bounded_by_runs, bounded_by_runs) }
    }

    pub fn load(&mut self, contents: &mut Contents) -> anyhow::Result<()> {
        for (id, state) in contents.take(OUTCOMES) {
            let state = str::from_utf8(&state).ok().and_then(RunState::from_str_name);
            self.outcomes.load(RunId::parse(&id)?, state.context("a stored outcome is damaged")?);
        }
        Ok(())
    }

    pub fn add(&mut self, run: &Run) {
        self.edges.extend(run.waiting_for.iter().map(|awaited| (*awaited, run.id)));
    }

    pub fn on_finished(&mut self, run: &Run) {
        for awaited in &run.waiting_for {
            self.edges.remove(&(*awaited, run.id));
        }
        if self.first_waiting_for(run.id).is_some() {
            self.outcomes.insert(run.id, run.state());
        }
    }

    pub fn has_untold(&self) -> bool {
        self.outcomes.budget.entries > 0
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        self.outcomes.flush(writes);
    }

    fn first_waiting_for(&self, id: RunId) -> Option<RunId> {
        self.edges.range((id, RunId::MIN)..=(id, RunId::NIL)).next().map(|(_, waiting)| *waiting)
    }
}

impl Runs {
    pub(super) fn tell_dependents(&mut self, turn: &mut Turn) {
        for _ in 0..TOLD_PER_TURN {
            let Some((&ended, &state)) = self.dependencies.outcomes.live(..).next() else { return };
            let Some(id) = self.dependencies.first_waiting_for(ended) else {
                self.dependencies.outcomes.remove(&ended);
                continue;
            };
            if let Some(failure) = (Dependency { id: ended, state }).failure() {
                self.stop(id, failure, turn);
                continue;
            }
            self.dependencies.edges.remove(&(ended, id));
            let run = self.runs.update(&id, |run| {
                run.waiting_for.retain(|awaited| *awaited != ended);
                run.queued_at = turn.now;
            });
            if run.stage == Stage::Held { self.keep_held(id) } else { self.enqueue(id) }
        }
    }

    pub(super) fn check_dependencies(&self) {
        let Dependencies { edges, outcomes } = &self.dependencies;
        let expected = self.runs.live(..).flat_map(|(id, run)| run.waiting_for.iter().map(|awaited| (*awaited, *id)));
        assert_eq!(*edges, expected.collect());
        assert!(edges.iter().all(|(awaited, _)| self.runs.get(awaited).is_some() || outcomes.knows(awaited)));
    }
}
