//! The table of runs, with the order and the counts that readers need.
//!
//! A run's environment and an array's input are large, and an array's progress changes often, so each has a row apart
//! from the run's own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

use anyhow::Context;
use imbl::OrdMap;
use muster_common::{RunId, Time};
use muster_proto::store::{ProgressRecord, RunEnvironment, RunRecord};
use muster_proto::v1::RunState;
use prost::Message;

use crate::budget::{Budget, MIB};
use crate::machine::{Rows, Table, Writes};
use crate::placement::Seq;
use crate::runs::run::{Input, Run};
use crate::store::{self, Contents, RUN_ENV, RUNS};

const INPUTS: store::Table = "MUSTER_ARRAY";
const PROGRESS: store::Table = "MUSTER_PROGRESS";

/// The runs at one moment.
#[derive(Clone)]
pub struct RunList {
    pub rows: Rows<RunId, Run>,
    order: Order,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Order {
    all: OrdMap<Seq, RunId>,
    unfinished: OrdMap<Seq, RunId>,
    /// By [`RunState`].
    counts: [u64; 8],
}

/// It reads as its [`Rows`].
pub struct RunTable {
    table: Table<RunId, Run>,
    order: Order,
    /// The arrays whose progress has changed in this turn.
    progressed: BTreeSet<RunId>,
}

impl Deref for RunTable {
    type Target = Rows<RunId, Run>;

    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

impl RunTable {
    pub fn new(max_unfinished: usize, max_finished: usize) -> Self {
        // Enough for small runs to reach the limit on their number first.
        let max_bytes = max_unfinished.saturating_mul(2 << 10).max(512 * MIB);
        let unfinished = Budget::new("unfinished_runs", max_unfinished, max_bytes);
        let finished = Budget::new("finished_runs", max_finished, 64 * MIB);
        Self {
            table: Table::new(Some(RUNS), unfinished, finished),
            order: Order::default(),
            progressed: BTreeSet::new(),
        }
    }

    pub fn snapshot(&self) -> RunList {
        RunList { rows: self.table.snapshot(), order: self.order.clone() }
    }

    /// For a run that the caller knows to be unfinished.
    pub fn unfinished(&self, id: &RunId) -> &Run {
        self.get(id).expect("the run is unfinished")
    }

    pub(super) fn insert(&mut self, run: Run, writes: &mut Writes) {
        if let Some(env) = &run.env {
            writes.put(RUN_ENV, run.id, || RunEnvironment { env: (**env).clone() }.encode_to_vec());
        }
        if let Some(array) = &run.array {
            writes.put(INPUTS, run.id, || array.input().encoded());
        }
        self.order.add(&run);
        self.table.insert(run.id, run);
    }

    pub(super) fn load(&mut self, run: Run) {
        self.order.add(&run);
        let (id, ended_at) = (run.id, run.ended_at_ms);
        if run.state().is_final() {
            self.table.load_ended(id, run, ended_at).iter().for_each(|(_, forgotten)| self.order.remove(forgotten));
        } else {
            self.table.load(id, run);
        }
    }

    /// Changes an unfinished run, which must stay so.
    pub(super) fn update(&mut self, id: &RunId, change: impl FnOnce(&mut Run)) -> &Run {
        let run = self.table.get_mut(id).expect("the run is unfinished");
        self.order.counts[run.state() as usize] -= 1;
        change(run);
        self.order.counts[run.state() as usize] += 1;
        run
    }

    pub(super) fn progress_mut(&mut self, id: RunId) -> &mut ProgressRecord {
        self.progressed.insert(id);
        &mut self.unstored(&id).array.as_mut().expect("it is an array").progress
    }

    /// For changing what is stored by other means, or not at all.
    pub(super) fn unstored(&mut self, id: &RunId) -> &mut Run {
        self.table.get_mut_unstored(id).expect("the run is unfinished")
    }

    /// Moves a run to the finished, after a `change` that ends it. Returns it as it is then, with an array's input.
    pub(super) fn finish(&mut self, id: &RunId, writes: &mut Writes, change: impl FnOnce(&mut Run)) -> Run {
        let mut run = self.table.remove(id).expect("the run is unfinished");
        self.order.unfinished.remove(&run.seq);
        self.order.counts[run.state() as usize] -= 1;
        change(&mut run);
        self.order.counts[run.state() as usize] += 1;
        if run.env.take().is_some() {
            writes.delete(RUN_ENV, id);
        }
        let mut kept = run.clone();
        if let Some(array) = &mut kept.array {
            array.input = None;
            writes.delete(INPUTS, id);
            writes.delete(PROGRESS, id);
            self.progressed.remove(id);
        }
        for (_, forgotten) in self.table.archive(*id, kept, run.ended_at_ms) {
            self.order.remove(&forgotten);
        }
        run
    }

    /// Changes nothing unless the run is among the finished.
    pub(super) fn forget(&mut self, id: &RunId) {
        if let Some(run) = self.table.forget(id) {
            self.order.remove(&run);
        }
    }

    /// Returns the arrays that have progressed in this turn.
    pub(super) fn flush(&mut self, writes: &mut Writes) -> BTreeSet<RunId> {
        let progressed = std::mem::take(&mut self.progressed);
        for id in &progressed {
            let run = self.unstored(id);
            run.version += 1;
            let progress = &mut run.array.as_mut().expect("it is an array").progress;
            progress.version = run.version;
            writes.put(PROGRESS, id, || progress.encode_to_vec());
        }
        self.table.flush(writes);
        progressed
    }

    pub(super) fn check_invariants(&self) {
        self.table.check_invariants();
        let mut order = Order::default();
        self.all().for_each(|run| order.add(run));
        assert_eq!(order, self.order);
        assert!(self.live(..).all(|(_, run)| !run.state().is_final()));
        assert!(self.ended(..).all(|(_, run)| run.state().is_final() && run.env.is_none()));
    }
}

/// The stored runs, each with the rows that it has apart.
pub fn restore(
    records: Vec<RunRecord>,
    contents: &mut Contents,
    now: Time,
    writes: &mut Writes,
) -> anyhow::Result<Vec<Run>> {
    let mut environments = contents.take(RUN_ENV);
    let mut runs = Vec::with_capacity(records.len());
    for record in records {
        let shown = record.run.as_ref().context("a stored run is empty")?;
        let id = RunId::from_hex(&shown.id)?;
        let env = if shown.state().is_final() { None } else { environments.remove(id.as_ref()) };
        let env = RunEnvironment::decode(env.unwrap_or_default()).context("a stored environment is damaged")?.env;
        let mut run = Run::restore(record, env, now)?;
        if !run.state().is_final()
            && let Some(array) = &mut run.array
        {
            let input = contents.get(INPUTS, id).context("the store is damaged: an array lacks its tasks")?;
            array.input = Some(Arc::new(Input::decode(input.clone())?));
            if let Some(progress) = contents.get(PROGRESS, id) {
                array.progress = ProgressRecord::decode(progress.clone())?;
            }
            run.version = run.version.max(array.progress.version);
        }
        runs.push(run);
    }
    environments.keys().for_each(|orphan| writes.delete(RUN_ENV, orphan));
    Ok(runs)
}

impl Order {
    fn add(&mut self, run: &Run) {
        self.all.insert(run.seq, run.id);
        if !run.state().is_final() {
            self.unfinished.insert(run.seq, run.id);
        }
        self.counts[run.state() as usize] += 1;
    }

    /// For a finished run.
    fn remove(&mut self, run: &Run) {
        self.all.remove(&run.seq);
        self.counts[run.state() as usize] -= 1;
    }
}

impl RunList {
    /// Oldest first.
    pub fn in_order(&self, seqs: impl RangeBounds<Seq>, with_finished: bool) -> impl DoubleEndedIterator<Item = &Run> {
        let order = if with_finished { &self.order.all } else { &self.order.unfinished };
        order.range(seqs).map(|(_, id)| self.rows.get_any(id).expect("the order lists only runs"))
    }

    pub fn counts(&self) -> BTreeMap<RunState, u64> {
        let states = (1..).map_while(|number| RunState::try_from(number).ok());
        states.map(|state| (state, self.order.counts[state as usize])).collect()
    }
}
