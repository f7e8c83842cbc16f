//! The runs, and every change of their stage. All ways of ending go through [`Lifecycle::finish`], so none leaves an
//! entry behind.
//!
//! A cluster goes on after its backup is made, so any run in a backup may have run since. Those that wait are held until
//! an operator releases them, and so is any retry of one that its node no longer knows, and whatever an array has not
//! handed out.

mod table;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, RunId, Time, text};
use muster_proto::store::ProgressRecord;
use muster_proto::v1::event::Change;
use muster_proto::v1::{self, Avoided, Cause, ResourceUse, RunSpec, RunState};

use self::table::RunTable;
pub use self::table::{RunList, restore};
use super::effect::{Effect, Turn};
use super::run::{Attempt, Ending, Placement, Reason, Run, RunShape, Stage};
use crate::machine::Alarms;
use crate::placement::Seq;
use crate::store::Format;

const MAX_TROUBLE_BYTES: usize = 512;
/// Keeps one turn short.
const RUNS_PER_TURN: usize = 256;
const RESTORED: &str = "it may have run since the backup that it was restored from; `muster release` lets it start";

pub enum Event {
    /// Nothing but the lack of a place keeps it from starting.
    Ready(RunId),
    /// It has found no place by its deadline, and must be stopped.
    Expired(RunId, Ending),
    Stopping(RunId),
    /// As it ended. Unlike the copy that stays in memory, an array still has its input.
    Finished(Box<Run>),
}

/// It reads as its table.
pub struct Lifecycle {
    table: RunTable,
    held: BTreeSet<RunId>,
    deadlines: Alarms<RunId>,
    /// The ends of pauses between attempts. One is left to pass if its run has moved on.
    pauses: Alarms<RunId>,
    last_seq: Seq,
    events: VecDeque<Event>,
}

impl Deref for Lifecycle {
    type Target = RunTable;

    fn deref(&self) -> &RunTable {
        &self.table
    }
}

impl Lifecycle {
    pub fn new(max_unfinished: usize, max_finished: usize) -> Self {
        Self {
            table: RunTable::new(max_unfinished, max_finished),
            held: BTreeSet::new(),
            deadlines: Alarms::default(),
            pauses: Alarms::default(),
            last_seq: 0,
            events: VecDeque::new(),
        }
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn next_seq(&self) -> Seq {
        self.last_seq + 1
    }

    /// `last_seq` is the highest of any run in the history.
    pub fn load(&mut self, runs: Vec<Run>, last_seq: Seq) {
        self.last_seq = runs.iter().map(|run| run.seq).fold(last_seq, Seq::max);
        runs.into_iter().for_each(|run| self.table.load(run));
    }

    /// Takes up an unfinished run that has been loaded.
    pub fn resume(&mut self, id: RunId, is_from_backup: bool, turn: &mut Turn) {
        let run = self.unfinished(&id);
        let wants_a_place = run.stage == Stage::Waiting || (run.stage == Stage::Running && run.array.is_some());
        match run.stage {
            Stage::Held => self.begin_wait(id),
            _ if wants_a_place && is_from_backup => self.hold(id, RESTORED.into(), turn),
            _ if wants_a_place => self.begin_wait(id),
            _ if is_from_backup => _ = self.table.update(&id, |run| run.is_unconfirmed = true),
            _ => {}
        }
    }

    pub fn admit(&mut self, run: Run, turn: &mut Turn) {
        let id = run.id;
        self.last_seq = run.seq;
        announce(&run, turn);
        self.table.insert(run, &mut turn.writes);
        self.begin_wait(id);
    }

    /// Changes nothing if the run has ended.
    pub fn on_dependency_met(&mut self, id: RunId, dependency: RunId, turn: &Turn) {
        let Some(run) = self.get(&id) else { return };
        // A run's record lists all of its dependencies, so to store it for each would cost their square. Those that were
        // met are found again at a restart, which 0.2.0 does not do.
        if run.waiting_for.len() > 1 && turn.format >= Format::V3 {
            return self.table.unstored(&id).waiting_for.retain(|awaited| *awaited != dependency);
        }
        self.table.update(&id, |run| {
            run.waiting_for.retain(|awaited| *awaited != dependency);
            run.queued_at = turn.now;
        });
        self.begin_wait(id);
    }

    /// A run that has found a place does not expire while its nodes confirm that.
    pub fn pause_deadline(&mut self, id: RunId) {
        self.deadlines.cancel(self.table.unfinished(&id).expiry(), id);
    }

    pub fn resume_deadline(&mut self, id: RunId) {
        self.deadlines.set(self.table.unfinished(&id).expiry(), id);
    }

    /// An array has no `placement`, and starts with its first task.
    pub fn start(&mut self, id: RunId, placement: Option<Placement>, turn: &mut Turn) {
        let now = turn.now;
        turn.emit(Effect::Waited(now - self.unfinished(&id).queued_at));
        self.change(id, turn, |run| {
            run.stage = Stage::Running;
            run.placement = placement.map(Arc::new);
            run.started_at_ms = now.unix_ms();
            run.message.clear();
        });
    }

    /// Once this is stored, the run makes no further attempt.
    pub fn mark_cancelled(&mut self, id: RunId, by: &str) {
        if !self.unfinished(&id).is_cancelled {
            self.table.update(&id, |run| (run.is_cancelled, run.cancelled_by) = (true, by.into()));
        }
    }

    pub fn mark_changed_by(&mut self, id: RunId, by: &str) {
        self.table.update(&id, |run| run.changed_by = by.into());
    }

    /// For a run that is not in the queue. It is [`Event::Ready`] again if it wants a place.
    pub fn respecify(&mut self, id: RunId, spec: RunSpec, lost_after: Duration, turn: &mut Turn) {
        self.pause_deadline(id);
        self.change(id, turn, |run| {
            if (&spec.cwd, &spec.node) != (&run.spec.cwd, &run.spec.node) {
                run.avoided = Arc::default();
            }
            (run.spec, run.lost_after) = (Arc::new(spec), lost_after);
            run.reshape();
        });
        if self.unfinished(&id).placement.is_none() {
            self.begin_wait(id);
        }
    }

    /// For a run that is not in the queue.
    pub fn set_avoided(&mut self, id: RunId, avoided: Vec<Avoided>, turn: &mut Turn) {
        self.change(id, turn, |run| {
            run.avoided = avoided.into();
            run.reshape();
        });
    }

    pub fn count_preemption(&mut self, id: RunId) {
        self.table.update(&id, |run| run.attempts.preemptions += 1);
    }

    /// Says how the run is to end. Of two endings the first stands, unless the second overrides it.
    /// `suspect` names the node that is to blame, or is empty.
    pub fn stop(&mut self, id: RunId, Ending { reason, message }: Ending, suspect: &str) {
        self.events.push_back(Event::Stopping(id));
        let run = self.unfinished(&id);
        if matches!(run.stage, Stage::Stopping(first) if !reason.overrides(first, run.is_cancelled)) {
            return;
        }
        self.pause_deadline(id);
        self.held.remove(&id);
        self.table.update(&id, |run| {
            run.stage = Stage::Stopping(reason.state());
            (run.stop_cause, run.exit_code) = (reason.cause(), reason.exit_code());
            (run.attempts.suspect, run.attempts.resumes_at) = (suspect.into(), None);
            if !run.is_stuck {
                run.message = message;
            }
            run.attempts.free += u32::from(reason.is_free());
        });
    }

    /// Nothing of the attempt has run, so the same one is still to come.
    pub fn take_back(&mut self, id: RunId, why: String, turn: &mut Turn) {
        self.table.update(&id, |run| run.message = why);
        self.requeue(id, turn);
    }

    /// Every replica's processes are gone, or beyond reach. The run ends, or waits for another attempt.
    /// `printed` is by rank.
    pub fn end_attempt(&mut self, id: RunId, used: ResourceUse, printed: &BTreeMap<u32, u64>, turn: &mut Turn) {
        let run = self.table.update(&id, |run| {
            run.used = ResourceUse { run_time_ms: used.run_time_ms, ..run.used.and(Some(used)) };
            let places = run.placement.iter_mut().flat_map(|placement| &mut Arc::make_mut(placement).replicas);
            places.zip(0..).for_each(|(place, rank)| place.printed = printed.get(&rank).copied().unwrap_or(0));
        });
        match run.stage {
            _ if run.will_retry() => {
                self.table.update(&id, |run| begin_next_attempt(run, turn.now));
                self.requeue(id, turn);
            }
            Stage::Stopping(state) => self.finish(id, state, turn),
            _ => {
                self.table.update(&id, |run| run.exit_code = Some(0));
                self.finish(id, RunState::Succeeded, turn);
            }
        }
    }

    /// For an array, whose outcome follows from those of its tasks.
    pub fn set_outcome(&mut self, id: RunId, exit_code: Option<i32>, message: String) {
        self.table.update(&id, |run| (run.exit_code, run.message) = (exit_code, message));
    }

    /// For a run that has no lease left.
    pub fn finish(&mut self, id: RunId, state: RunState, turn: &mut Turn) {
        self.held.remove(&id);
        let run = self.table.finish(&id, &mut turn.writes, |run| {
            run.stage = Stage::Finished(state);
            (run.is_stuck, run.out_of_touch) = (false, None);
            run.ended_at_ms = turn.now.unix_ms();
            run.version += 1;
        });
        announce(&run, turn);
        self.events.push_back(Event::Finished(Box::new(run)));
    }

    /// Takes a finished run out of memory.
    pub fn forget(&mut self, id: &RunId) {
        self.table.forget(id);
    }

    /// For a run that is not in the queue, and waits or is an array.
    pub fn hold(&mut self, id: RunId, why: String, turn: &mut Turn) {
        self.change(id, turn, |run| (run.stage, run.message) = (Stage::Held, why));
        self.begin_wait(id);
    }

    pub fn mark_held_by_admin(&mut self, id: RunId) {
        self.table.update(&id, |run| run.is_held_by_admin = true);
    }

    pub fn release(&mut self, id: RunId, turn: &mut Turn) {
        self.table.update(&id, |run| run.is_held_by_admin = false);
        if !self.held.remove(&id) {
            return;
        }
        self.change(id, turn, |run| {
            run.stage = if run.state() == RunState::Running { Stage::Running } else { Stage::Waiting };
            run.is_unconfirmed = false;
            run.message.clear();
        });
        self.begin_wait(id);
    }

    /// Returns how many: 0 once none is held.
    pub fn release_some(&mut self, by: &str, turn: &mut Turn) -> usize {
        let some = Vec::from_iter(self.held.iter().take(RUNS_PER_TURN).copied());
        for id in &some {
            self.mark_changed_by(*id, by);
            self.release(*id, turn);
        }
        some.len()
    }

    /// A node has shown that it runs the command. `trouble` is empty, or says why the node cannot stop it.
    pub fn on_seen_running(&mut self, id: RunId, trouble: &str, turn: &mut Turn) {
        if self.unfinished(&id).is_unconfirmed {
            self.table.update(&id, |run| run.is_unconfirmed = false);
        }
        if !trouble.is_empty() && !self.unfinished(&id).is_stuck {
            let trouble = text::clipped(trouble, MAX_TROUBLE_BYTES);
            self.change(id, turn, |run| (run.is_stuck, run.message) = (true, trouble.into()));
        }
    }

    pub fn on_unstuck(&mut self, id: RunId, turn: &mut Turn) {
        if self.unfinished(&id).is_stuck {
            self.change(id, turn, |run| (run.is_stuck, run.message) = (false, String::new()));
        }
    }

    pub fn on_out_of_touch(&mut self, id: RunId, node_name: &str, turn: &mut Turn) {
        let run = self.unfinished(&id);
        if run.out_of_touch.is_none() {
            let wait = text::span(run.lost_after);
            let sentence = format!("node {node_name} is out of touch, and has up to {wait} to come back");
            self.change(id, turn, |run| run.out_of_touch = Some(sentence));
        }
    }

    /// Changes nothing if the run has ended.
    pub fn on_back_in_touch(&mut self, id: RunId, turn: &mut Turn) {
        if self.get(&id).is_some_and(|run| run.out_of_touch.is_some()) {
            self.change(id, turn, |run| run.out_of_touch = None);
        }
    }

    /// The run no longer waits for a dead node, where its command may still be running.
    pub fn on_given_up(&mut self, id: RunId, node_name: &str) {
        self.table.update(&id, |run| {
            if run.is_cancelled || (run.is_interrupted() && !run.is_pausable()) {
                run.message = format!("node {node_name} is out of touch, and ends its processes if it comes back");
            }
            if !run.is_pausable() {
                // So not even a retry that another replica has earned can follow.
                run.attempts.free = 0;
            }
        });
    }

    pub fn move_replica(&mut self, id: RunId, rank: usize, node: NodeId, node_name: String) {
        self.table.update(&id, |run| {
            let place = &mut Arc::make_mut(run.placement.as_mut().expect("it has been started")).replicas[rank];
            (place.node, place.node_name) = (node, node_name);
        });
    }

    /// Only the array's followers are told, once for each turn.
    pub fn progress_mut(&mut self, id: RunId) -> &mut ProgressRecord {
        self.table.progress_mut(id)
    }

    /// Lets a run share its equals' copy of its shape.
    pub fn share_shape(&mut self, id: &RunId, shape: Arc<RunShape>) {
        if !Arc::ptr_eq(&self.unfinished(id).shape, &shape) {
            self.table.unstored(id).shape = shape;
        }
    }

    pub fn next_time(&self) -> Time {
        self.deadlines.next_time().min(self.pauses.next_time())
    }

    pub fn on_time(&mut self, now: Time) {
        for id in Vec::from_iter(std::iter::from_fn(|| self.pauses.pop_due(now)).take(RUNS_PER_TURN)) {
            if self.get(&id).is_some_and(|run| run.attempts.resumes_at.is_some_and(|at| at <= now)) {
                self.table.update(&id, |run| (run.attempts.resumes_at, run.queued_at) = (None, now));
                self.begin_wait(id);
            }
        }
        for id in std::iter::from_fn(|| self.deadlines.pop_due(now)).take(RUNS_PER_TURN) {
            let deadline = Duration::from_millis(self.table.unfinished(&id).spec.deadline_ms());
            let message = format!("no place was found within {}", text::span(deadline));
            self.events.push_back(Event::Expired(id, Ending::new(Reason::Expired, message)));
        }
    }

    pub fn on_clock_step(&mut self) {
        self.deadlines.iter().for_each(|(_, id)| _ = self.table.update(id, |_| ()));
    }

    pub fn settle(&mut self, turn: &mut Turn) {
        for id in self.table.flush(&mut turn.writes) {
            turn.emit(Effect::Progressed(Box::new(self.unfinished(&id).clone())));
        }
    }

    /// `placed` are the runs that have a tentative lease.
    pub fn check_invariants(&self, placed: &BTreeSet<RunId>) {
        self.table.check_invariants();
        assert!(self.events.is_empty());
        let unfinished = || self.live(..).map(|(_, run)| run);
        assert_eq!(self.held, unfinished().filter(|run| run.stage == Stage::Held).map(|run| run.id).collect());
        let may_expire = unfinished().filter(|run| run.expiry() != Time::NEVER && !placed.contains(&run.id));
        assert!(self.deadlines.iter().copied().eq(BTreeSet::from_iter(may_expire.map(|run| (run.expiry(), run.id)))));
    }

    fn requeue(&mut self, id: RunId, turn: &mut Turn) {
        let run = self.table.update(&id, |run| {
            (run.stage, run.stop_cause, run.exit_code) = (Stage::Waiting, Cause::Unspecified, None);
            (run.placement, run.is_stuck, run.out_of_touch) = (None, false, None);
            (run.queued_at, run.used.run_time_ms) = (turn.now, 0);
        });
        match (run.is_unconfirmed, run.is_held_by_admin) {
            (true, _) => self.hold(id, RESTORED.into(), turn),
            (_, true) => self.hold(id, "an admin has held its owner's runs".into(), turn),
            _ => {
                self.change(id, turn, |_| ());
                self.begin_wait(id);
            }
        }
    }

    /// For a release, for other runs, for the end of a pause, or for a place.
    fn begin_wait(&mut self, id: RunId) {
        self.resume_deadline(id);
        let run = self.table.unfinished(&id);
        self.pauses.set(run.attempts.resumes_at.unwrap_or(Time::NEVER), id);
        if run.stage == Stage::Held {
            self.held.insert(id);
        } else if run.is_due() {
            self.events.push_back(Event::Ready(id));
        }
    }

    /// A change that the run's followers, watchers and the log are told of.
    fn change(&mut self, id: RunId, turn: &mut Turn, change: impl FnOnce(&mut Run)) {
        let run = self.table.update(&id, |run| {
            change(run);
            run.version += 1;
        });
        announce(run, turn);
    }
}

fn begin_next_attempt(run: &mut Run, now: Time) {
    let details = v1::Attempt {
        number: run.attempt,
        node_names: Vec::new(),
        started_at_ms: run.started_at_ms,
        ended_at_ms: now.unix_ms(),
        cause: run.stop_cause.into(),
        exit_code: run.exit_code,
        message: run.message.clone(),
    };
    run.attempts.add(Attempt { details, placement: run.placement.take().unwrap_or_default() }, now);
    run.attempt += 1;
    run.reshape();
}

fn announce(run: &Run, turn: &mut Turn) {
    turn.log("run", || run.transition());
    let described = run.describe();
    turn.announce(Change::Run(described.clone()));
    turn.emit(Effect::Changed(Box::new(described)));
}
