//! A run's submission and its end. Every way of ending goes through [`Runs::finish`], so none leaves an entry behind.

use std::time::Duration;

use muster_common::{RunId, Time, rpc, text};
use muster_proto::v1::{self, Goal, ResourceUse, RunState};
use tonic::Status;

use super::dependencies::Dependency;
use super::ending::{Ending, Reason};
use super::run::Stage;
use super::{Alarm, Effect, Run, Runs, Spec, Turn};
use crate::machine::Row;

/// Of how many a run remembers where their output is.
const MAX_EARLIER_ATTEMPTS: u32 = 100;

impl Runs {
    /// A repeat returns the run that the first call made, if that is still in memory.
    pub fn submit(&mut self, id: RunId, spec: Spec, turn: &mut Turn) -> Result<v1::Run, Status> {
        if let Some(known) = self.runs.get_any(&id) {
            return Ok(known.describe());
        }
        let dependencies = spec.dependencies.iter().map(|seen| self.refresh(*seen)).collect::<Result<Vec<_>, _>>()?;
        let waiting_for = dependencies.iter().filter(|it| !it.state.is_final()).map(|it| it.id).collect();
        let lost_after = spec.shown.lost_after_ms.map_or(self.config.lost_after, Duration::from_millis);
        let lost_after =
            lost_after.max(if spec.shown.retries > 0 { self.config.shortest_pause } else { Duration::ZERO });
        let run = Run { version: 1, waiting_for, lost_after, ..Run::new(id, self.last_seq + 1, spec, turn.now) };
        self.runs.budget.check_fits(run.bytes())?;
        self.scheduler.check_has_lane_for(&run.shape)?;
        self.last_seq = run.seq;
        announce(&run, turn);
        let described = run.describe();
        self.dependencies.add(&run);
        if let Some(array) = &run.array {
            self.arrays.add(id, array.input(), &mut turn.writes);
        }
        self.runs.insert(run, &mut turn.writes);
        let Some(failure) = dependencies.into_iter().find_map(Dependency::failure) else {
            self.enqueue(id);
            return Ok(described);
        };
        self.stop(id, failure, turn);
        Ok(self.runs.get_any(&id).map_or(described, Run::describe))
    }

    /// It was looked up off the lock, and may have ended since.
    fn refresh(&self, seen: Dependency) -> Result<Dependency, Status> {
        match self.runs.get_any(&seen.id) {
            Some(run) => Ok(run.as_dependency()),
            None if seen.state.is_final() => Ok(seen),
            None => Err(rpc::unavailable(format!("run {:.8} has only just ended; try again", seen.id))),
        }
    }

    /// Final: once this is stored, the run makes no further attempt. `None` if it is not in memory.
    pub fn cancel(&mut self, id: RunId, turn: &mut Turn) -> Option<v1::Run> {
        if self.runs.get(&id).is_some() {
            self.runs.update(&id, |run| run.is_cancelled = true);
            self.stop(id, Ending::new(Reason::Cancelled, ""), turn);
        }
        self.runs.get_any(&id).map(Run::describe)
    }

    pub(super) fn expire(&mut self, id: RunId, turn: &mut Turn) {
        let deadline = Duration::from_millis(self.runs.unfinished(&id).spec.deadline_ms());
        let message = format!("no place was found within {}", text::span(deadline));
        self.stop(id, Ending::new(Reason::Expired, message), turn);
    }

    /// Ends a run that waits. One that runs is told to stop, and ends once its processes are gone.
    pub(super) fn stop(&mut self, id: RunId, ending: Ending, turn: &mut Turn) {
        if self.runs.unfinished(&id).array.is_some() {
            self.stop_array(id, ending, turn);
        } else {
            self.stop_replicas(id, ending, turn);
        }
        self.hasten(id, turn.now);
    }

    fn stop_replicas(&mut self, id: RunId, Ending { reason, message }: Ending, turn: &mut Turn) {
        self.abandon_reservation(id);
        let run = self.runs.unfinished(&id);
        match run.stage {
            Stage::Waiting | Stage::Held => {
                self.scheduler.dequeue(run.seq, &run.shape);
                self.alarms.cancel(run.expiry(), Alarm::Expire(id));
                self.runs.update(&id, |run| run.message = message);
                return self.finish(id, reason.state(), turn);
            }
            Stage::Running => self.fleet.set_goal(run.replicas(), Goal::Stop),
            Stage::Stopping(first) if reason.overrides(first, run.is_cancelled) => {}
            Stage::Stopping(_) | Stage::Finished(_) => return,
        }
        self.runs.update(&id, |run| {
            run.stage = Stage::Stopping(reason.state());
            run.exit_code = reason.exit_code();
            if !run.is_stuck {
                run.message = message;
            }
            run.free_retries += u32::from(reason == Reason::NeverStarted);
        });
    }

    /// The replica's processes are gone, or beyond reach. `failure` is `None` if it succeeded.
    pub(super) fn on_replica_ended(
        &mut self,
        id: RunId,
        rank: usize,
        failure: Option<Ending>,
        used: Option<ResourceUse>,
        turn: &mut Turn,
    ) {
        let run = self.runs.unfinished(&id);
        let replicas = run.replicas().len();
        self.fleet.release(&run.replicas()[rank]);
        match failure {
            Some(Ending { reason: Reason::NeverStarted, message }) if replicas == 1 && run.stage == Stage::Running => {
                // Nothing has run, so the same attempt is still to come.
                return self.requeue(id, turn, |run| run.message = message);
            }
            Some(failure) => self.stop(id, self.blame_a_dead_node(id, failure, turn), turn),
            None => {}
        }
        let mut ended = self.ended_ranks.remove(&id).unwrap_or_default();
        ended.insert(rank);
        ended.used = ended.used.and(used);
        if ended.len() < replicas {
            self.ended_ranks.insert(id, ended);
        } else {
            self.runs.update(&id, |run| run.used = run.used.and(Some(ended.used)));
            self.on_attempt_ended(id, turn);
        }
    }

    fn on_attempt_ended(&mut self, id: RunId, turn: &mut Turn) {
        let run = self.runs.unfinished(&id);
        match run.stage {
            Stage::Stopping(RunState::Lost) if run.has_retries_left() => {
                let ended = run.placement.clone().map(|placement| (run.attempt, placement));
                self.requeue(id, turn, |run| {
                    run.earlier_attempts.extend(ended);
                    run.earlier_attempts.retain(|(attempt, _)| run.attempt - attempt < MAX_EARLIER_ATTEMPTS);
                    run.attempt += 1;
                });
            }
            Stage::Stopping(state) => self.finish(id, state, turn),
            _ => {
                self.runs.update(&id, |run| run.exit_code = Some(0));
                self.finish(id, RunState::Succeeded, turn);
            }
        }
    }

    fn requeue(&mut self, id: RunId, turn: &mut Turn, change: impl FnOnce(&mut Run)) {
        let now = turn.now;
        let run = self.runs.update(&id, |run| {
            run.stage = Stage::Waiting;
            run.placement = None;
            run.is_stuck = false;
            run.queued_at = now;
            change(run);
        });
        if run.is_unconfirmed {
            return self.hold(id, turn);
        }
        self.change(id, turn, |_, _| ());
        self.enqueue(id);
    }

    pub(super) fn finish(&mut self, id: RunId, state: RunState, turn: &mut Turn) {
        let mut input = None;
        let run = self.runs.finish(&id, &mut turn.writes, |run| {
            run.stage = Stage::Finished(state);
            run.is_stuck = false;
            run.ended_at_ms = turn.now.unix_ms();
            run.version += 1;
            input = run.array.as_mut().and_then(|array| array.input.take());
        });
        if input.is_some() {
            self.arrays.remove(id, &mut turn.writes);
        }
        self.held.remove(&id);
        self.dependencies.on_finished(&run);
        self.history.add(&run, input.as_deref(), &mut turn.writes);
        announce(&run, turn);
    }

    /// A change that the run's followers, watchers and the log are told of.
    pub(super) fn change(&mut self, id: RunId, turn: &mut Turn, change: impl FnOnce(&mut Run, Time)) {
        let run = self.runs.update(&id, |run| {
            change(run, turn.now);
            run.version += 1;
        });
        announce(run, turn);
    }
}

fn announce(run: &Run, turn: &mut Turn) {
    turn.log("run", || run.transition());
    let described = run.describe();
    turn.announce(muster_proto::v1::event::Change::Run(described.clone()));
    turn.emit(Effect::Changed(Box::new(described)));
}
