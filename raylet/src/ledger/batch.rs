//! A lease that runs several of an array's tasks, one after another. The tasks that it does not start go back.

use std::collections::VecDeque;

use muster_proto::v1::held_lease::State;
use muster_proto::v1::{TaskInput, TaskResult};
use prost::Message;

use super::Ledger;

/// Of all leases together. Past it, batches end early, so that a report stays within what the GCS takes.
const MAX_RESULT_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Batch {
    /// Not started.
    pub remaining: VecDeque<TaskInput>,
    /// Held back until the batch ends or is cut, so that reports meanwhile stay small.
    pub unreported: Vec<TaskResult>,
    result_bytes: usize,
}

impl Ledger {
    /// Returns the task to start next. If there is none, the lease has ended.
    pub fn on_task_ended(&mut self, id: u64, mut result: TaskResult) -> Option<TaskInput> {
        let is_crowded = self.leases.values().map(|lease| lease.batch.result_bytes).sum::<usize>() >= MAX_RESULT_BYTES;
        let lease = self.leases.get_mut(&id)?;
        result.was_stopped = lease.is_stopping;
        lease.complete(&mut result);
        lease.batch.result_bytes += result.encoded_len() + 3;
        lease.batch.unreported.push(result);
        lease.held.message.clear();
        lease.using = None;
        let must_end = lease.is_stopping || lease.held.declines_rest || is_crowded;
        let next = if must_end { None } else { lease.batch.remaining.pop_front() };
        if next.is_none() {
            self.on_exit(id, 0, "");
        }
        next
    }

    /// The batch is taking too long. Its results so far are reported, and the task that runs now is its last.
    /// Returns whether that is news.
    pub fn cut(&mut self, id: u64) -> bool {
        let Some(lease) = self.leases.get_mut(&id).filter(|lease| lease.held.state() == State::Running) else {
            return false;
        };
        let is_news = !lease.batch.remaining.is_empty() || !lease.batch.unreported.is_empty();
        if is_news {
            lease.held.declines_rest = true;
            lease.held.results.append(&mut lease.batch.unreported);
            self.version += 1;
        }
        is_news
    }

    pub fn has_not_started(&self, id: u64, task: u32) -> bool {
        self.leases.get(&id).is_some_and(|lease| {
            lease.held.state() == State::Reserved || lease.batch.remaining.iter().any(|input| input.index == task)
        })
    }
}
