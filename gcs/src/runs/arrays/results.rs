//! What becomes of tasks that have left their batch: a result in the history, or another attempt.

use std::time::Duration;

use muster_common::{RunId, text};
use muster_proto::store::{ProgressRecord, ResultsRecord, TaskRecord};
use muster_proto::v1::{Cause, RunState, TaskResult};

use super::batch::{Batch, Stretch};
use crate::runs::history::put_results;
use crate::runs::run::{AT_ONCE, Ending, Reason, Run, pause_after};
use crate::runs::supervisor::Step;

const MAX_MESSAGE_BYTES: usize = 256;

/// Tasks of one array that have left one batch. What its methods return is to be tried again.
pub struct Tasks<'a> {
    pub run: RunId,
    pub batch: &'a Batch,
    pub stretch: Stretch,
}

/// Tasks that are to be tried again.
pub struct Retry {
    pub stretch: Stretch,
    pub pause: Option<Duration>,
}

impl Tasks<'_> {
    /// Each has ended by itself.
    #[must_use]
    pub fn exited(&self, results: &[TaskResult], step: &mut Step) -> Vec<Retry> {
        let run = step.runs.unfinished(&self.run);
        let is_retried =
            |result: &TaskResult| cause_of(result).is_some_and(|cause| run.retries_after(cause, self.stretch.paid()));
        let chunks = results.chunk_by(|a, b| is_retried(a) == is_retried(b));
        let (mut rest, mut retries) = (self.stretch, Vec::new());
        for (alike, is_retried) in Vec::from_iter(chunks.map(|alike| (alike, is_retried(&alike[0])))) {
            let (tasks, records) =
                (Tasks { stretch: rest.take(alike.len() as u32), ..*self }, alike.iter().map(record_of));
            if is_retried {
                let pause = pause_after(self.stretch.paid() + 1).filter(|_| alike.iter().all(has_failed_at_once));
                retries.push(Retry { pause, ..tasks.retry(records, step) });
            } else {
                tasks.record(records, step);
            }
        }
        retries
    }

    /// For one task, which its node has stopped. `ending` is that of the lease.
    #[must_use]
    pub fn stopped(&self, result: &TaskResult, ending: Option<&Ending>, step: &mut Step) -> Option<Retry> {
        let (run, record) = (step.runs.unfinished(&self.run), record_of(result));
        let (state, message) = match (self.batch.stop_reason(), ending) {
            (own, _) if run.is_cancelled || own == Some(Reason::Cancelled) => (RunState::Cancelled, String::new()),
            (Some(Reason::Interrupted(_)), _) => {
                let Retry { stretch, pause } = self.retry([record], step);
                return Some(Retry { stretch: Stretch { free_retries: stretch.free_retries + 1, ..stretch }, pause });
            }
            _ if run.retries_after(Cause::Lost, self.stretch.paid()) => return Some(self.retry([record], step)),
            (_, Some(Ending { reason: Reason::NodeGone, message })) => (RunState::Lost, message.clone()),
            _ => (RunState::Lost, self.batch.stop.as_ref().map_or(record.message.clone(), |stop| stop.message.clone())),
        };
        self.record([TaskRecord { state: state.into(), exit_code: 0, message, ..record }], step);
        None
    }

    /// Any of them may have started, and no node will say how it ended.
    #[must_use]
    pub fn lost(&self, cause: &str, step: &mut Step) -> Option<Retry> {
        let run = step.runs.unfinished(&self.run);
        if self.stretch.len() == 0 || run.is_cancelled {
            return None;
        }
        let message = text::clipped(cause, MAX_MESSAGE_BYTES).into();
        let loss = TaskRecord { state: RunState::Lost.into(), message, has_output: true, ..TaskRecord::default() };
        if self.batch.stop_reason() == Some(Reason::Cancelled) {
            self.record(std::iter::repeat(TaskRecord { state: RunState::Cancelled.into(), ..loss }), step);
        } else if run.retries_after(Cause::Lost, self.stretch.paid()) {
            return Some(self.retry(std::iter::repeat(loss), step));
        } else {
            self.record(std::iter::repeat(loss), step);
        }
        None
    }

    /// The attempt is recorded for the sake of what it printed.
    fn retry(&self, results: impl IntoIterator<Item = TaskRecord>, step: &mut Step) -> Retry {
        let (run, attempt) = (step.runs.unfinished(&self.run), self.stretch.attempt);
        let row = self.row(run, results);
        let bytes = put_results(run.seq, Some(attempt), &row, &mut step.turn.writes);
        let progress = step.runs.progress_mut(self.run);
        progress.result_bytes += bytes;
        progress.used = Some(row.tasks.iter().fold(progress.used.unwrap_or_default(), |sum, task| sum.and(task.used)));
        Retry { stretch: Stretch { attempt: attempt + 1, ..self.stretch }, pause: None }
    }

    /// Stores final results.
    fn record(&self, results: impl IntoIterator<Item = TaskRecord>, step: &mut Step) {
        store(self.run, &self.row(step.runs.unfinished(&self.run), results), step);
    }

    /// Gives the results their indexes.
    fn row(&self, run: &Run, results: impl IntoIterator<Item = TaskRecord>) -> ResultsRecord {
        let indexes = run.array().input().indexes_from(self.stretch.start).take(self.stretch.len() as usize);
        let place = &self.batch.place;
        ResultsRecord {
            node_id: place.node.bytes(),
            node_name: place.node_name.clone(),
            lease_id: place.lease,
            attempt: self.stretch.attempt,
            tasks: indexes.zip(results).map(|(index, result)| TaskRecord { index, ..result }).collect(),
        }
    }
}

/// For a task that is on no node.
pub fn record_cancelled(id: RunId, index: u32, attempt: u32, step: &mut Step) {
    let task = TaskRecord { index, state: RunState::Cancelled.into(), ..TaskRecord::default() };
    store(id, &ResultsRecord { attempt, tasks: vec![task], ..ResultsRecord::default() }, step);
}

pub fn has_failed_at_once(result: &TaskResult) -> bool {
    cause_of(result) == Some(Cause::Failure) && Duration::from_micros(result.run_time_us) < AT_ONCE
}

fn store(id: RunId, row: &ResultsRecord, step: &mut Step) {
    let bytes = put_results(step.runs.unfinished(&id).seq, None, row, &mut step.turn.writes);
    let progress = step.runs.progress_mut(id);
    progress.result_bytes += bytes;
    row.tasks.iter().for_each(|task| count(task, progress));
}

/// `None` for a success.
fn cause_of(result: &TaskResult) -> Option<Cause> {
    match result.cause() {
        Cause::Lost => Some(Cause::Lost),
        _ if result.exit_code == 0 => None,
        Cause::TimeLimit => Some(Cause::TimeLimit),
        _ => Some(Cause::Failure),
    }
}

fn record_of(result: &TaskResult) -> TaskRecord {
    let state = match cause_of(result) {
        None => RunState::Succeeded,
        Some(Cause::Lost) => RunState::Lost,
        Some(_) => RunState::Failed,
    };
    TaskRecord {
        index: 0,
        state: state.into(),
        exit_code: result.exit_code,
        message: text::clipped(&result.message, MAX_MESSAGE_BYTES).into(),
        run_time_ms: result.run_time_us / 1000,
        has_output: result.has_output,
        printed: result.printed,
        used: result.used,
    }
}

fn count(task: &TaskRecord, progress: &mut ProgressRecord) {
    progress.used = Some(progress.used.unwrap_or_default().and(task.used));
    match task.state() {
        RunState::Succeeded => progress.succeeded += 1,
        RunState::Lost => progress.lost += 1,
        RunState::Cancelled => progress.cancelled += 1,
        RunState::Failed => {
            progress.failed += 1;
            if progress.first_failed.is_none_or(|first| task.index < first) {
                (progress.first_failed, progress.first_exit_code) = (Some(task.index), task.exit_code);
            }
        }
        _ => {}
    }
}

/// The state, exit code and message of an array whose tasks all have results.
pub fn outcome(
    ProgressRecord { total, failed, lost, cancelled, first_exit_code, .. }: ProgressRecord,
) -> (RunState, Option<i32>, String) {
    let tasks = text::count(total as usize, "task");
    match (failed, lost) {
        (0, 0) if cancelled > 0 => (RunState::Cancelled, None, format!("{cancelled} of {tasks} had been cancelled")),
        (0, 0) => (RunState::Succeeded, Some(0), String::new()),
        (0, _) => (RunState::Lost, None, format!("it lost {lost} of {tasks}")),
        (_, 0) => (RunState::Failed, Some(first_exit_code), format!("{failed} of {tasks} failed")),
        _ => (RunState::Failed, Some(first_exit_code), format!("{failed} of {tasks} failed, and it lost {lost}")),
    }
}
