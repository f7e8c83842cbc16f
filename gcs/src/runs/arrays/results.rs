//! What becomes of tasks that have left their batch: a result in the history, or another attempt.

use muster_common::{RunId, text};
use muster_proto::store::{ProgressRecord, ResultsRecord, TaskRecord};
use muster_proto::v1::{RunState, TaskResult};

use super::batch::{Batch, Stretch};
use crate::runs::history::put_results;
use crate::runs::run::{Ending, Reason, Run};
use crate::runs::supervisor::Step;

const MAX_MESSAGE_BYTES: usize = 256;

/// Tasks of one array that have left one batch. What its methods return is to be tried again.
pub struct Tasks<'a> {
    pub run: RunId,
    pub batch: &'a Batch,
    pub stretch: Stretch,
}

impl Tasks<'_> {
    /// Each has ended by itself.
    pub fn exited(&self, results: &[TaskResult], step: &mut Step) {
        self.record(results.iter().map(record_of), step);
    }

    /// For one task, which its node has stopped. `ending` is that of the lease.
    #[must_use]
    pub fn stopped(&self, result: &TaskResult, ending: Option<&Ending>, step: &mut Step) -> Option<Stretch> {
        let run = step.runs.unfinished(&self.run);
        let (state, message) = match ending {
            _ if run.may_retry(self.stretch.attempt) => return Some(self.retry(step)),
            _ if run.is_cancelled => (RunState::Cancelled, String::new()),
            Some(Ending { reason: Reason::NodeGone, message }) => (RunState::Lost, message.clone()),
            _ => (RunState::Lost, self.batch.stop_cause.clone().unwrap_or_default()),
        };
        let record = TaskRecord { state: state.into(), exit_code: 0, message, ..record_of(result) };
        self.record(std::iter::once(record), step);
        None
    }

    /// Any of them may have started, and no node will say how it ended.
    #[must_use]
    pub fn lost(&self, cause: &str, step: &mut Step) -> Option<Stretch> {
        let run = step.runs.unfinished(&self.run);
        if self.stretch.len() == 0 || run.is_cancelled {
            return None;
        }
        if run.may_retry(self.stretch.attempt) {
            return Some(self.retry(step));
        }
        let message = text::clipped(cause, MAX_MESSAGE_BYTES).into();
        let loss = TaskRecord { state: RunState::Lost.into(), message, has_output: true, ..TaskRecord::default() };
        self.record(std::iter::repeat(loss), step);
        None
    }

    /// The attempt is recorded for the sake of what it printed.
    fn retry(&self, step: &mut Step) -> Stretch {
        let (run, attempt) = (step.runs.unfinished(&self.run), self.stretch.attempt);
        let row = self.row(run, std::iter::repeat(TaskRecord { has_output: true, ..TaskRecord::default() }));
        let bytes = put_results(run.seq, Some(attempt), &row, &mut step.turn.writes);
        step.runs.progress_mut(self.run).result_bytes += bytes;
        Stretch { attempt: attempt + 1, ..self.stretch }
    }

    /// Stores final results.
    fn record(&self, results: impl Iterator<Item = TaskRecord>, step: &mut Step) {
        let run = step.runs.unfinished(&self.run);
        let row = self.row(run, results);
        let bytes = put_results(run.seq, None, &row, &mut step.turn.writes);
        let progress = step.runs.progress_mut(self.run);
        progress.result_bytes += bytes;
        row.tasks.iter().for_each(|task| count(task, progress));
    }

    /// Gives the results their indexes.
    fn row(&self, run: &Run, results: impl Iterator<Item = TaskRecord>) -> ResultsRecord {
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

fn record_of(result: &TaskResult) -> TaskRecord {
    TaskRecord {
        index: 0,
        state: if result.exit_code == 0 { RunState::Succeeded } else { RunState::Failed }.into(),
        exit_code: result.exit_code,
        message: text::clipped(&result.message, MAX_MESSAGE_BYTES).into(),
        run_time_ms: result.run_time_us / 1000,
        has_output: result.has_output,
        used: result.used,
    }
}

/// A cancelled task is counted with those that never start.
fn count(task: &TaskRecord, progress: &mut ProgressRecord) {
    progress.used = Some(progress.used.unwrap_or_default().and(task.used));
    match task.state() {
        RunState::Succeeded => progress.succeeded += 1,
        RunState::Lost => progress.lost += 1,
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
    ProgressRecord { total, failed, lost, first_exit_code, .. }: ProgressRecord,
) -> (RunState, Option<i32>, String) {
    let tasks = text::count(total as usize, "task");
    match (failed, lost) {
        (0, 0) => (RunState::Succeeded, Some(0), String::new()),
        (0, _) => (RunState::Lost, None, format!("it lost {lost} of {tasks}")),
        (_, 0) => (RunState::Failed, Some(first_exit_code), format!("{failed} of {tasks} failed")),
        _ => (RunState::Failed, Some(first_exit_code), format!("{failed} of {tasks} failed, and it lost {lost}")),
    }
}
