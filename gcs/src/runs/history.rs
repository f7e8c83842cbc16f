//! Finished runs, and the results of tasks, in the store's cold tables. Memory has only the latest runs.
//!
//! The machine writes here and never reads. The catalog reads, and finds what is to go.

use bytes::Bytes;
use muster_common::RunId;
use muster_proto::store::{HistoryRecord, ResultsRecord};
use prost::Message;

use super::run::Run;
use crate::machine::{Row, Writes};
use crate::placement::Seq;
use crate::store::{Contents, META, Table};

/// By [`seq_key`].
pub const RUNS: Table = "MUSTER_HISTORY_RUN";
/// From an id to a [`seq_key`].
pub const IDS: Table = "MUSTER_HISTORY_ID";
/// From a [`name_key`] to a [`seq_key`].
pub const NAMES: Table = "MUSTER_HISTORY_NAME";
/// From the time of a run's end, and its [`seq_key`], to the size of all of its rows.
pub const AGES: Table = "MUSTER_HISTORY_AGE";
/// By [`seq_key`].
pub const INPUTS: Table = "MUSTER_HISTORY_ARRAY";
/// By [`results_key`].
pub const RESULTS: Table = "MUSTER_HISTORY_TASK";
/// In [`META`].
const TOTALS_KEY: &str = "history";
/// About what a row costs a store beside its value.
const ROW_OVERHEAD: u64 = 48;

#[derive(Default)]
pub struct History {
    totals: HistoryRecord,
    has_changed: bool,
}

/// One round's deletions.
#[derive(Default)]
pub struct Expired {
    pub(super) ids: Vec<RunId>,
    pub(super) rows: Vec<(Table, Bytes)>,
    /// Of the runs whose last rows these are.
    pub(super) runs: u64,
    pub(super) bytes: u64,
}

impl History {
    /// `runs` are all that memory holds.
    pub fn load(&mut self, contents: &Contents, runs: &[Run], writes: &mut Writes) -> anyhow::Result<()> {
        match contents.get(META, TOTALS_KEY) {
            Some(totals) => self.totals = HistoryRecord::decode(totals.clone())?,
            // Format 1 had no history.
            None => runs.iter().filter(|run| run.state().is_final()).for_each(|run| self.add(run, writes)),
        }
        Ok(())
    }

    pub fn totals(&self) -> HistoryRecord {
        self.totals
    }

    pub fn add(&mut self, run: &Run, writes: &mut Writes) {
        let seq = seq_key(run.seq);
        let mut bytes = run.array.as_ref().map_or(0, |array| array.progress.result_bytes) + ROW_OVERHEAD;
        let mut put = |table, key: &[u8], value: Bytes| {
            bytes += value.len() as u64 + ROW_OVERHEAD;
            writes.put(table, key, || value);
        };
        put(RUNS, &seq, run.encode());
        put(IDS, run.id.as_ref(), seq.clone());
        if !run.spec.name.is_empty() {
            put(NAMES, &name_key(&run.spec.name, run.seq), seq.clone());
        }
        if let Some(input) = run.array.as_ref().and_then(|array| array.input.as_ref()) {
            put(INPUTS, &seq, input.encoded());
        }
        writes.put(AGES, [run.ended_at_ms.to_be_bytes(), run.seq.to_be_bytes()].concat(), || seq_key(bytes));
        let HistoryRecord { runs, bytes: before, last_seq } = self.totals;
        self.totals = HistoryRecord { runs: runs + 1, bytes: before + bytes, last_seq: last_seq.max(run.seq) };
        self.has_changed = true;
    }

    pub fn forget(&mut self, expired: Expired, writes: &mut Writes) {
        expired.rows.into_iter().for_each(|(table, key)| writes.delete(table, key));
        self.totals.runs = self.totals.runs.saturating_sub(expired.runs);
        self.totals.bytes = self.totals.bytes.saturating_sub(expired.bytes);
        self.has_changed = true;
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        if std::mem::take(&mut self.has_changed) {
            writes.put(META, TOTALS_KEY, || self.totals.encode_to_vec());
        }
    }
}

/// Returns the size of the row. `record` must have a task. Its results are final unless they were `retried`.
pub fn put_results(seq: Seq, retried: Option<u32>, record: &ResultsRecord, writes: &mut Writes) -> u64 {
    writes.put(RESULTS, results_key(seq, retried, record.tasks[0].index), || record.encode_to_vec());
    record.encoded_len() as u64 + ROW_OVERHEAD
}

/// Numbers are big-endian, so that keys sort as they do.
pub fn seq_key(seq: Seq) -> Bytes {
    Bytes::copy_from_slice(&seq.to_be_bytes())
}

pub fn name_key(name: &str, seq: Seq) -> Bytes {
    [name.as_bytes(), b"\0", &seq.to_be_bytes()].concat().into()
}

/// `retried` is the attempt, for results that are not final.
pub fn results_key(seq: Seq, retried: Option<u32>, first_index: u32) -> Bytes {
    let slot = retried.map_or(0, |attempt| attempt.saturating_add(1));
    [&seq.to_be_bytes()[..], &slot.to_be_bytes(), &first_index.to_be_bytes()].concat().into()
}
