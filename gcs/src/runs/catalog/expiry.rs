//! Forgetting the oldest runs.
//!
//! Rows are found off the lock, and deleted in a turn. A large array takes several rounds. Its row of [`AGES`] goes
//! last, so that a restart in between leaves nothing behind.

use std::time::Duration;

use bytes::Buf;
use itertools::Itertools;
use muster_common::Time;
use muster_proto::store::HistoryRecord;
use tonic::Status;

use super::lookup::{Catalog, unreadable};
use crate::budget::Budget;
use crate::runs::history::{AGES, Expired, IDS, INPUTS, NAMES, RESULTS, RUNS, name_key, seq_key};
use crate::store::cold::Direction;

const ROWS_PER_ROUND: usize = 1024;
/// However large a run's results are, those who wait for it have this long to read them.
const SHORTEST_STAY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Retention {
    pub keep_for: Duration,
    /// This many are kept, however old.
    pub min_runs: u64,
    pub max_runs: u64,
    pub max_bytes: u64,
}

impl Retention {
    pub fn budget(&self, totals: HistoryRecord) -> Budget {
        let limits = Budget::new("run_history", self.max_runs as usize, self.max_bytes as usize);
        Budget { entries: totals.runs as usize, bytes: totals.bytes as usize, ..limits }
    }

    fn lets_go(&self, totals: HistoryRecord, age: Duration) -> bool {
        totals.runs > self.max_runs
            || (totals.runs > self.min_runs && age > self.keep_for)
            || (totals.bytes > self.max_bytes && age > SHORTEST_STAY)
    }
}

impl Catalog {
    /// It does not wait for the disk.
    pub fn may_have_expired(&self, retention: Retention) -> bool {
        retention.lets_go(self.hot.history, Duration::MAX)
    }

    /// What it returns must be stored as forgotten before it is called again.
    pub fn expired(&self, retention: Retention, now: Time) -> Result<Option<Expired>, Status> {
        let mut expired = Expired::default();
        let mut totals = self.hot.history;
        for row in self.cold.scan(AGES, .., Direction::Ascending).map_err(unreadable)? {
            let (key, mut size) = row.map_err(unreadable)?;
            let mut numbers = key.clone();
            let (Ok(ended_at_ms), Ok(seq), Ok(bytes)) =
                (numbers.try_get_u64(), numbers.try_get_u64(), size.try_get_u64())
            else {
                return Err(unreadable(anyhow::anyhow!("a row of {AGES} is damaged")));
            };
            if !retention.lets_go(totals, now - Time::from_unix_ms(ended_at_ms)) || !self.add_rows(seq, &mut expired)? {
                break;
            }
            expired.rows.push((AGES, key));
            (expired.runs, expired.bytes) = (expired.runs + 1, expired.bytes + bytes);
            (totals.runs, totals.bytes) = (totals.runs.saturating_sub(1), totals.bytes.saturating_sub(bytes));
        }
        Ok((!expired.rows.is_empty()).then_some(expired))
    }

    /// Returns whether the round had space for them all.
    fn add_rows(&self, seq: u64, expired: &mut Expired) -> Result<bool, Status> {
        if let Some(run) = self.stored_run(seq_key(seq))? {
            expired.ids.push(run.id);
            expired.rows.extend([(RUNS, seq_key(seq)), (IDS, run.id.bytes())]);
            expired.rows.extend((!run.spec.name.is_empty()).then(|| (NAMES, name_key(&run.spec.name, seq))));
            expired.rows.extend(run.array.is_some().then(|| (INPUTS, seq_key(seq))));
        }
        let results = self.cold.scan(RESULTS, seq_key(seq)..seq_key(seq + 1), Direction::Ascending);
        let space = ROWS_PER_ROUND.saturating_sub(expired.rows.len());
        let keys = results.map_err(unreadable)?.take(space).map_ok(|(key, _)| (RESULTS, key));
        keys.process_results(|keys| expired.rows.extend(keys)).map_err(unreadable)?;
        Ok(expired.rows.len() < ROWS_PER_ROUND)
    }
}
