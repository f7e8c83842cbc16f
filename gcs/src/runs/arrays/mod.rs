//! One run of many tasks.
//!
//! An array holds one place in the queue. Each time that it is placed it gets a lease, and with it a [`Batch`] of tasks,
//! so that short tasks share the cost of a placement. `feeding` hands batches out, and `results` takes them back.
//!
//! The invariant: each task is in exactly one place. It is at or past `progress.next`, or in a stretch that has been
//! `returned`, or `open` in a batch, or it has a result in the history. A batch is stored before its node hears of it,
//! and a task leaves it for the same attempt only on the node's word that it has not started. So no attempt starts twice.

mod batch;
mod feeding;
mod input;
mod results;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Context;
use muster_common::RunId;
use muster_proto::Word;
use muster_proto::store::{ProgressRecord, StretchRecord};
use muster_proto::v1::RunState;
use prost::Message;

pub(super) use self::batch::{Batch, Stretch, batch_key, keys_of};
use self::batch::{BatchKey, StretchKey, run_of};
use self::feeding::Feed;
pub(super) use self::input::{Input, shortened};
use super::run::Replica;
use super::{Effect, Run, Runs, Turn};
use crate::budget::Budget;
use crate::machine::{Rows, Table, Writes};
use crate::store::{self, Contents};

const INPUTS: store::Table = "MUSTER_ARRAY";
const PROGRESS: store::Table = "MUSTER_PROGRESS";
const BATCHES: store::Table = "MUSTER_BATCH";
const RETURNED: store::Table = "MUSTER_RETURNED";

/// The part of a [`Run`] that only an array has.
#[derive(Clone)]
pub(super) struct Array {
    /// `None` once it has ended, when the history has it.
    pub input: Option<Arc<Input>>,
    pub progress: ProgressRecord,
}

impl Array {
    pub fn new(input: Arc<Input>) -> Self {
        Self { progress: ProgressRecord { total: input.len(), ..ProgressRecord::default() }, input: Some(input) }
    }

    pub fn input(&self) -> &Input {
        self.input.as_ref().expect("an unfinished array has its input")
    }

    /// Tasks that have no result take the `state` of a run that has ended.
    pub fn counts(&self, state: RunState) -> BTreeMap<String, u64> {
        let ProgressRecord { total, running, succeeded, failed, lost, .. } = self.progress;
        let rest = total.saturating_sub(running + succeeded + failed + lost);
        let counts = [
            (RunState::Pending, 0),
            (RunState::Running, running),
            (RunState::Succeeded, succeeded),
            (RunState::Failed, failed),
            (RunState::Lost, lost),
            (if state.is_final() { state } else { RunState::Pending }, rest),
        ];
        let mut by_word = BTreeMap::new();
        counts.into_iter().for_each(|(state, count)| *by_word.entry(state.word()).or_default() += u64::from(count));
        by_word
    }
}

/// What the unfinished arrays have beside their runs.
pub(super) struct Arrays {
    batches: Table<BatchKey, Batch>,
    returned: Table<StretchKey, Stretch>,
    feeds: BTreeMap<RunId, Feed>,
    /// Those whose progress has changed in this turn.
    progressed: BTreeSet<RunId>,
}

/// [`Arrays`], for readers.
#[derive(Clone)]
pub(super) struct OpenTasks {
    pub batches: Rows<BatchKey, Batch>,
    pub returned: Rows<StretchKey, Stretch>,
}

impl Arrays {
    pub fn new() -> Self {
        // A batch needs a lease, and only what was in a batch can be returned.
        let bounded_by_leases = Budget::new("batches", usize::MAX, usize::MAX);
        Self {
            batches: Table::new(Some(BATCHES), bounded_by_leases, bounded_by_leases),
            returned: Table::new(Some(RETURNED), bounded_by_leases, bounded_by_leases),
            feeds: BTreeMap::new(),
            progressed: BTreeSet::new(),
        }
    }

    pub fn snapshot(&self) -> OpenTasks {
        OpenTasks { batches: self.batches.snapshot(), returned: self.returned.snapshot() }
    }

    pub fn batch(&self, run: RunId, lease: u64) -> Option<&Batch> {
        self.batches.get(&batch_key(run, lease))
    }

    pub fn place_mut(&mut self, run: RunId, lease: u64) -> &mut Replica {
        &mut self.batches.get_mut(&batch_key(run, lease)).expect("it has been started").place
    }

    pub fn batches_of(&self, run: RunId) -> impl Iterator<Item = &Batch> {
        self.batches.live(keys_of(run)).map(|(_, batch)| batch)
    }

    pub fn add(&mut self, id: RunId, input: &Input, writes: &mut Writes) {
        writes.put(INPUTS, id, || input.encoded());
        self.feeds.insert(id, Feed::default());
    }

    /// For an array that has no batch left.
    pub fn remove(&mut self, id: RunId, writes: &mut Writes) {
        for key in Vec::from_iter(self.returned.live(keys_of(id)).map(|(key, _)| *key)) {
            self.returned.remove(&key);
        }
        writes.delete(INPUTS, id);
        writes.delete(PROGRESS, id);
        self.feeds.remove(&id);
        self.progressed.remove(&id);
    }

    /// Comes before [`Arrays::complete`].
    pub fn load(&mut self, contents: &mut Contents) -> anyhow::Result<()> {
        for (key, record) in contents.take(BATCHES) {
            self.batches.load(BatchKey::parse(&key)?, Batch::restore(record)?);
        }
        for (key, record) in contents.take(RETURNED) {
            self.returned.load(StretchKey::parse(&key)?, Stretch::restore(StretchRecord::decode(record)?));
        }
        Ok(())
    }

    /// Gives an unfinished array that comes from the store what its own record lacks.
    pub fn complete(&mut self, run: &mut Run, contents: &Contents) -> anyhow::Result<()> {
        let Some(array) = &mut run.array else { return Ok(()) };
        let input = contents.get(INPUTS, run.id).context("the store is damaged: an array lacks its tasks")?;
        array.input = Some(Arc::new(Input::decode(input.clone())?));
        if let Some(progress) = contents.get(PROGRESS, run.id) {
            array.progress = ProgressRecord::decode(progress.clone())?;
        }
        run.version = run.version.max(array.progress.version);
        let returned = self.returned.live(keys_of(run.id)).map(|(_, stretch)| stretch.len()).sum();
        self.feeds.insert(run.id, Feed::with_returned(returned));
        Ok(())
    }
}

impl Runs {
    /// It is stored apart from the run, which is large, and once for each turn.
    fn progress_mut(&mut self, id: RunId) -> &mut ProgressRecord {
        self.arrays.progressed.insert(id);
        &mut self.runs.unstored(&id).array.as_mut().expect("it is an array").progress
    }

    pub(super) fn flush_arrays(&mut self, turn: &mut Turn) {
        for id in std::mem::take(&mut self.arrays.progressed) {
            let run = self.runs.unstored(&id);
            run.version += 1;
            let progress = &mut run.array.as_mut().expect("it is an array").progress;
            progress.version = run.version;
            turn.put(PROGRESS, id, || progress.encode_to_vec());
            turn.emit(Effect::Progressed(Box::new(run.clone())));
        }
        self.arrays.batches.flush(&mut turn.writes);
        self.arrays.returned.flush(&mut turn.writes);
    }

    pub(super) fn check_arrays(&self) {
        let Arrays { batches, returned, feeds, .. } = &self.arrays;
        batches.check_invariants();
        returned.check_invariants();
        assert!(self.runs.live(..).filter(|(_, run)| run.array.is_some()).map(|(id, _)| id).eq(feeds.keys()));
        let mut owners =
            batches.live(..).map(|(key, _)| run_of(key)).chain(returned.live(..).map(|(key, _)| run_of(key)));
        assert!(owners.all(|run| feeds.contains_key(&run)));
        for (id, feed) in feeds {
            let run = self.runs.unfinished(id);
            let progress = run.array().progress;
            let mut stretches = Vec::from_iter(returned.live(keys_of(*id)).map(|(_, stretch)| *stretch));
            feed.check_invariants(run, stretches.iter().map(|stretch| stretch.len()).sum());
            assert_eq!(progress.running as usize, self.arrays.batches_of(*id).count());
            stretches.extend(self.arrays.batches_of(*id).map(|batch| batch.open));
            stretches.sort_by_key(|stretch| (stretch.start, stretch.end));
            assert!(stretches.is_sorted_by(|a, b| a.end <= b.start), "a task of {id} is in two places");
            let done = progress.succeeded + progress.failed + progress.lost;
            let accounted_for = done + stretches.iter().map(|stretch| stretch.len()).sum::<u32>();
            assert!(accounted_for == progress.next || (run.is_cancelled && accounted_for < progress.next));
        }
    }
}
