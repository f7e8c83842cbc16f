//! Taking batches back: the results of their tasks, what is to be tried again, and the end of the array.

use std::time::Duration;

use muster_common::{RunId, text};
use muster_proto::store::{ProgressRecord, ResultsRecord, TaskRecord};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{Goal, HeldLease, RunState, TaskResult};

use super::batch::{Batch, Stretch, batch_key};
use crate::runs::ending::{Ending, Reason};
use crate::runs::run::Stage;
use crate::runs::{Run, Runs, Turn, history};

const MAX_MESSAGE_BYTES: usize = 256;

impl Runs {
    /// For a lease that has been given its tasks.
    pub(in crate::runs) fn on_batch_seen(&mut self, id: RunId, held: &HeldLease, turn: &mut Turn) {
        let Some(batch) = self.arrays.batch(id, held.id) else { return };
        let known = (batch.open.start - batch.launched.start) as usize;
        let results = held.results.get(known..).unwrap_or_default();
        let results = &results[..results.len().min(batch.open.len() as usize)];
        let has_ended = held.state() == State::Ended;
        let gives_back = held.declines_rest && batch.open.len() as usize > results.len() + 1;
        if results.is_empty() && !has_ended && !gives_back {
            return;
        }

        let mut batch = batch.clone();
        let ending = Ending::of_lease(held, &batch.place.node_name, None);
        self.take_results(id, &mut batch, results, ending.as_ref(), turn);
        if held.declines_rest {
            self.arrays.feed(id).on_batch_overran();
        }
        match (has_ended, ending) {
            (false, _) => {
                if gives_back {
                    let running = batch.open.take(1);
                    self.arrays.put_back(id, std::mem::replace(&mut batch.open, running));
                }
                self.arrays.batches.insert(batch_key(id, held.id), batch);
                return self.update_feed(id);
            }
            (true, Some(loss)) if held.exit_code.is_none() && !held.never_started => {
                self.lose_tasks(id, &batch, batch.open, &loss.message, turn);
            }
            (true, _) => self.arrays.put_back(id, batch.open),
        }
        self.end_batch(id, &batch, turn);
    }

    /// Its node is beyond reach, so any of its open tasks may have started.
    pub(in crate::runs) fn on_batch_lost(&mut self, id: RunId, lease: u64, cause: &str, turn: &mut Turn) {
        let Some(batch) = self.arrays.batch(id, lease).cloned() else { return };
        self.lose_tasks(id, &batch, batch.open, cause, turn);
        self.end_batch(id, &batch, turn);
    }

    /// The rest of the array goes on.
    pub(in crate::runs) fn stop_batch(&mut self, id: RunId, lease: u64, cause: &str) {
        if let Some(batch) = self.arrays.batches.get_mut(&batch_key(id, lease)) {
            batch.stop_cause = cause.into();
            self.fleet.set_goal([&batch.place], Goal::Stop);
        }
    }

    /// It ends once its batches have.
    pub(in crate::runs) fn stop_array(&mut self, id: RunId, Ending { reason, message }: Ending, turn: &mut Turn) {
        if matches!(self.runs.unfinished(&id).stage, Stage::Stopping(_)) {
            return;
        }
        self.held.remove(&id);
        self.runs.update(&id, |run| {
            run.stage = Stage::Stopping(reason.state());
            if !run.is_stuck {
                run.message = message;
            }
        });
        for lease in Vec::from_iter(self.arrays.reserving(&id).map(|place| place.lease)) {
            self.abandon_batch_reservation(id, lease);
        }
        self.fleet.set_goal(self.arrays.batches_of(id).map(|batch| &batch.place), Goal::Stop);
        self.finish_if_done(id, turn);
    }

    /// `ending` is that of the lease, which explains a task that was stopped.
    fn take_results(
        &mut self,
        id: RunId,
        batch: &mut Batch,
        results: &[TaskResult],
        ending: Option<&Ending>,
        turn: &mut Turn,
    ) {
        // A stop ends the batch, so only the last can have met one.
        let (results, stopped) = match results {
            [earlier @ .., last] if last.was_stopped => (earlier, Some(last)),
            _ => (results, None),
        };
        if !results.is_empty() {
            let time = results.iter().map(|result| Duration::from_micros(result.run_time_us)).sum();
            self.arrays.feed(id).on_tasks_timed(results.len() as u32, time);
            let tasks = batch.open.take(results.len() as u32);
            self.record(id, batch, tasks, results.iter().map(record_of), turn);
        }
        let Some(stopped) = stopped else { return };
        let task = batch.open.take(1);
        let (state, message) = match ending {
            _ if self.runs.unfinished(&id).is_cancelled => (RunState::Cancelled, String::new()),
            _ if self.retry(id, batch, task, turn) => return,
            Some(Ending { reason: Reason::NodeGone, message }) => (RunState::Lost, message.clone()),
            _ => (RunState::Lost, batch.stop_cause.clone()),
        };
        let record = TaskRecord { state: state.into(), exit_code: 0, message, ..record_of(stopped) };
        self.record(id, batch, task, std::iter::once(record), turn);
    }

    fn lose_tasks(&mut self, id: RunId, batch: &Batch, tasks: Stretch, cause: &str, turn: &mut Turn) {
        if tasks.len() > 0 && !self.runs.unfinished(&id).is_cancelled && !self.retry(id, batch, tasks, turn) {
            let message = text::clipped(cause, MAX_MESSAGE_BYTES).into();
            let loss = TaskRecord { state: RunState::Lost.into(), message, has_output: true, ..TaskRecord::default() };
            self.record(id, batch, tasks, std::iter::repeat(loss), turn);
        }
    }

    /// Returns whether they had a retry left.
    fn retry(&mut self, id: RunId, batch: &Batch, tasks: Stretch, turn: &mut Turn) -> bool {
        let run = self.runs.unfinished(&id);
        if tasks.attempt >= run.spec.retries {
            return false;
        }
        // For the sake of what they printed.
        let attempt =
            row_of(run, batch, tasks, std::iter::repeat(TaskRecord { has_output: true, ..Default::default() }));
        let bytes = history::put_results(run.seq, Some(tasks.attempt), &attempt, &mut turn.writes);
        self.progress_mut(id).result_bytes += bytes;
        self.arrays.put_back(id, Stretch { attempt: tasks.attempt + 1, ..tasks });
        true
    }

    /// Stores final results.
    fn record(
        &mut self,
        id: RunId,
        batch: &Batch,
        tasks: Stretch,
        results: impl Iterator<Item = TaskRecord>,
        turn: &mut Turn,
    ) {
        let run = self.runs.unfinished(&id);
        let record = row_of(run, batch, tasks, results);
        let bytes = history::put_results(run.seq, None, &record, &mut turn.writes);
        let progress = self.progress_mut(id);
        progress.result_bytes += bytes;
        record.tasks.iter().for_each(|task| count(task, progress));
    }

    fn end_batch(&mut self, id: RunId, batch: &Batch, turn: &mut Turn) {
        self.arrays.batches.remove(&batch_key(id, batch.place.lease));
        self.fleet.release(&batch.place);
        self.progress_mut(id).running -= 1;
        if self.runs.unfinished(&id).is_stuck {
            // If it is another batch that is stuck, its node says so again.
            self.change(id, turn, |run, _| (run.is_stuck, run.message) = (false, String::new()));
        }
        self.finish_if_done(id, turn);
    }

    fn finish_if_done(&mut self, id: RunId, turn: &mut Turn) {
        self.update_feed(id);
        let run = self.runs.unfinished(&id);
        let progress = run.array().progress;
        match run.stage {
            _ if progress.running > 0 => {}
            Stage::Stopping(state) => self.finish(id, state, turn),
            _ if self.arrays.feed(id).waiting(run) > 0 => {}
            _ => {
                let (state, exit_code, message) = outcome(progress);
                self.runs.update(&id, |run| (run.exit_code, run.message) = (exit_code, message));
                self.finish(id, state, turn);
            }
        }
    }
}

/// Gives the results their indexes.
fn row_of(run: &Run, batch: &Batch, tasks: Stretch, results: impl Iterator<Item = TaskRecord>) -> ResultsRecord {
    let indexes = run.array().input().indexes_from(tasks.start).take(tasks.len() as usize);
    ResultsRecord {
        node_id: batch.node().bytes(),
        node_name: batch.place.node_name.clone(),
        lease_id: batch.place.lease,
        attempt: tasks.attempt,
        tasks: indexes.zip(results).map(|(index, result)| TaskRecord { index, ..result }).collect(),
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
fn outcome(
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
