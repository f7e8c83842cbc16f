//! Runs that wait for others to end.
//!
//! One run can have any number waiting for it, so they are told of its end a few in each turn. Its outcome is stored
//! until the last has been, since the history may forget it sooner.

use std::collections::{BTreeSet, VecDeque};

use anyhow::Context;
use bytes::Bytes;
use muster_common::{RunId, Time};
use muster_proto::v1::RunState;

use super::lifecycle::Lifecycle;
use super::run::{Dependency, Run};
use crate::budget::Budget;
use crate::machine::{Row, Table, Writes};
use crate::store::{self, Contents};

const OUTCOMES: store::Table = "MUSTER_RUN_OUTCOME";
const TOLD_PER_TURN: usize = 256;

/// A run that `dependent` waited for has ended.
pub struct Event {
    pub dependent: RunId,
    pub ended: Dependency,
}

impl Row for RunState {
    fn encode(&self) -> Bytes {
        self.as_str_name().into()
    }

    fn bytes(&self) -> usize {
        size_of::<Self>()
    }
}

pub struct Dependencies {
    /// Each run that is waited for, paired with each that waits for it.
    edges: BTreeSet<(RunId, RunId)>,
    outcomes: Table<RunId, RunState>,
    events: VecDeque<Event>,
}

impl Dependencies {
    pub fn new() -> Self {
        let bounded_by_runs = Budget::new("outcomes", usize::MAX, usize::MAX);
        let outcomes = Table::new(Some(OUTCOMES), bounded_by_runs, bounded_by_runs);
        Self { edges: BTreeSet::new(), outcomes, events: VecDeque::new() }
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn load(&mut self, contents: &mut Contents) -> anyhow::Result<()> {
        for (id, state) in contents.take(OUTCOMES) {
            let state = str::from_utf8(&state).ok().and_then(RunState::from_str_name);
            self.outcomes.load(RunId::parse(&id)?, state.context("a stored outcome is damaged")?);
        }
        Ok(())
    }

    /// A stored run may still list dependencies that have succeeded. One that did not would have ended the run by now, or
    /// would still have its outcome here.
    pub fn drop_those_met(&self, runs: &mut [Run]) {
        let unfinished = BTreeSet::from_iter(runs.iter().filter(|run| !run.state().is_final()).map(|run| run.id));
        for run in runs.iter_mut().filter(|run| unfinished.contains(&run.id)) {
            run.waiting_for.retain(|awaited| unfinished.contains(awaited) || self.outcomes.knows(awaited));
        }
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

    pub fn next_time(&self) -> Time {
        if self.outcomes.budget.entries > 0 { Time::AT_ONCE } else { Time::NEVER }
    }

    pub fn on_time(&mut self) {
        for _ in 0..TOLD_PER_TURN {
            let Some((&id, &state)) = self.outcomes.live(..).next() else { return };
            match self.first_waiting_for(id) {
                Some(dependent) => {
                    self.edges.remove(&(id, dependent));
                    self.events.push_back(Event { dependent, ended: Dependency { id, state } });
                }
                None => _ = self.outcomes.remove(&id),
            }
        }
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        self.outcomes.flush(writes);
    }

    pub fn check_invariants(&self, runs: &Lifecycle) {
        let expected = runs.live(..).flat_map(|(id, run)| run.waiting_for.iter().map(|awaited| (*awaited, *id)));
        assert_eq!(self.edges, expected.collect());
        assert!(self.edges.iter().all(|(awaited, _)| runs.get(awaited).is_some() || self.outcomes.knows(awaited)));
        assert!(self.events.is_empty());
    }

    fn first_waiting_for(&self, id: RunId) -> Option<RunId> {
        self.edges.range((id, RunId::MIN)..=(id, RunId::NIL)).next().map(|(_, waiting)| *waiting)
    }
}
