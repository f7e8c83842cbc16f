//! One run of many tasks.
//!
//! An array holds one place in the queue. Each time that it is placed it gets a lease, and with it a [`Batch`] of tasks,
//! so that short tasks share the cost of a placement.
//!
//! The invariant: each task is in exactly one place. It is at or past `progress.next`, or in a stretch that has been
//! `returned`, or `open` in a batch, or it has a result in the history. A batch is stored before its node hears of it,
//! and a task leaves it for the same attempt only on the node's word that it has not started. So no attempt starts twice.

mod batch;
mod black_holes;
mod feed;
mod results;

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::{RunId, Time, rpc};
use muster_proto::store::StretchRecord;
use muster_proto::v1::{Cause, Goal, HeldLease, Lack, Launch, TaskResult};
use prost::Message;
use tonic::Status;

pub use self::batch::{Batch, Stretch};
use self::batch::{BatchKey, StretchKey, batch_key, keys_of, run_of, stretch_key};
use self::black_holes::{BlackHoles, Outcome};
use self::feed::{Feed, count_that_fit};
use self::results::{Retry, Tasks, has_failed_at_once, outcome, record_cancelled};
use super::leases::{Lease, LeaseRef, News};
use super::lifecycle::Lifecycle;
use super::run::{Ending, Place, Reason, Run, Stage};
use super::supervisor::{Step, Supervisor};
use crate::budget::Budget;
use crate::machine::{Alarms, Rows, Table, Writes};
use crate::store::{self, Contents};

const BATCHES: store::Table = "MUSTER_BATCH";
const RETURNED: store::Table = "MUSTER_RETURNED";

pub struct Arrays {
    batches: Table<BatchKey, Batch>,
    returned: Table<StretchKey, Stretch>,
    /// One for each unfinished array.
    feeds: BTreeMap<RunId, Feed>,
    /// When returned stretches may be tried again. One is left to pass if its stretch has gone.
    pauses: Alarms<StretchKey>,
}

/// [`Arrays`], for readers.
pub struct OpenTasks {
    batches: Rows<BatchKey, Batch>,
    returned: Rows<StretchKey, Stretch>,
}

impl OpenTasks {
    pub fn batches_of(&self, run: RunId) -> impl Iterator<Item = &Batch> {
        self.batches.live(keys_of(run)).map(|(_, batch)| batch)
    }

    pub fn returned_of(&self, run: RunId) -> impl Iterator<Item = Stretch> {
        self.returned.live(keys_of(run)).map(|(_, stretch)| *stretch)
    }
}

impl Supervisor for Arrays {
    fn on_ready(&mut self, id: RunId, step: &mut Step) {
        self.update_queue(id, step);
    }

    fn leave_queue(&mut self, id: RunId, step: &mut Step) {
        let feed = self.feed(id);
        std::mem::take(&mut feed.tentative).values().for_each(|place| step.leases.withdraw(place));
        feed.is_queued = false;
        step.dequeue(id);
    }

    fn on_placed(&mut self, id: RunId, places: Vec<Place>, step: &mut Step) {
        step.dequeue(id);
        let feed = self.feed(id);
        (feed.is_queued, feed.placed_at) = (false, step.turn.now);
        feed.tentative.extend(places.into_iter().map(|place| (place.lease, place)));
        self.update_queue(id, step);
    }

    fn on_lease(&mut self, lease: LeaseRef, news: News, step: &mut Step) {
        let (id, key) = (lease.run, batch_key(lease.run, lease.id));
        match news {
            News::Confirmed { .. } => self.start_batch(lease, step),
            News::Withdrawn => _ = self.feed(id).tentative.remove(&lease.id),
            News::Progressed(held) => self.on_progress(id, &held, step),
            News::Ended(held) => return self.on_ended(id, &held, step),
            News::Lost { cause } => {
                let batch = self.batches.remove(&key).expect("it has been started");
                self.try_again(id, Tasks { run: id, batch: &batch, stretch: batch.open }.lost(&cause, step), step);
                // The evidence against other sites may have gone with it.
                if self.batches_of(id).next().is_none() && self.feed(id).black_holes.let_all_off() {
                    self.apply_bars(id, step);
                }
                return self.on_batch_gone(id, step);
            }
            News::Evicted(ending) => {
                if ending.reason.cause() == Cause::Preempted {
                    step.runs.count_preemption(id);
                }
                self.stop_batch(key, ending, step);
            }
            News::Stranded => {}
            News::Moved { node, node_name } => {
                let place = &mut self.batches.get_mut(&key).expect("it has been started").place;
                (place.node, place.node_name) = (node, node_name);
            }
        }
        self.update_queue(id, step);
    }

    fn stop(&mut self, id: RunId, ending: Ending, step: &mut Step) {
        step.runs.stop(id, ending, "");
        self.leave_queue(id, step);
        step.leases.set_goal(self.batches_of(id).map(|batch| &batch.place), Goal::Stop);
        self.finish_if_done(id, step);
    }

    fn interrupt(&mut self, id: RunId, cause: Cause, message: String, step: &mut Step) {
        for key in Vec::from_iter(self.batches.live(keys_of(id)).map(|(key, _)| *key)) {
            self.stop_batch(key, Ending::new(Reason::Interrupted(cause), message.clone()), step);
        }
    }

    fn cancel_task(&mut self, id: RunId, index: u32, step: &mut Step) -> Result<(), Status> {
        let array = step.runs.unfinished(&id).array();
        let (input, next) = (array.input(), array.progress.next);
        if !input.indexes().contains(index) {
            return Err(Status::invalid_argument(format!("run {id:.8} has no task {index}, only {}", input.summary())));
        }
        let position = input.position_of(index);
        let in_batch = self.batches.live(keys_of(id)).find(|(_, batch)| batch.open.contains(position));
        let returned = self.returned.live(keys_of(id)).map(|(_, stretch)| *stretch).find(|it| it.contains(position));
        let mut rest = match (in_batch.map(|(key, batch)| (*key, batch.open.len())), returned) {
            (Some((key, 1)), _) => {
                self.stop_batch(key, Ending::new(Reason::Cancelled, "it was cancelled"), step);
                return Ok(());
            }
            (Some(_), _) => {
                return Err(rpc::unavailable(format!("task {index} is in a batch of short tasks; try again")));
            }
            (_, Some(stretch)) => self.take_returned(id, stretch),
            _ if position < next => return Ok(()),
            _ => {
                step.runs.progress_mut(id).next = position + 1;
                Stretch { start: next, end: position + 1, attempt: 0, free_retries: 0 }
            }
        };
        self.put_back(id, rest.take(position - rest.start));
        record_cancelled(id, index, rest.take(1).attempt, step);
        self.put_back(id, rest);
        self.leave_queue(id, step);
        self.finish_if_done(id, step);
        Ok(())
    }

    fn leases_of<'a>(&'a self, run: &'a Run) -> Vec<(&'a Place, Lease)> {
        let tentative = self.feeds[&run.id].tentative.values();
        let started = self.batches_of(run.id).map(|batch| {
            let goal = if batch.stop.is_some() { Goal::Stop } else { run.goal() };
            let mut lease = Lease::new(run, 0, &batch.place, goal, Time::from_unix_ms(batch.started_at_ms));
            lease.is_warned = run.goal() == Goal::Run && matches!(batch.stop_reason(), Some(Reason::Interrupted(_)));
            (&batch.place, lease)
        });
        tentative
            .map(|place| (place, Lease::new(run, 0, place, Goal::Reserve, Time::default())))
            .chain(started)
            .collect()
    }

    fn is_queued(&self, run: &Run) -> bool {
        self.feeds[&run.id].is_queued
    }

    fn launch(&self, run: &Run, lease: LeaseRef) -> Launch {
        let tasks = self.batches.get(&batch_key(run.id, lease.id)).expect("it has been started").launched;
        let inputs = run.array().input().tasks_from(tasks.start).take(tasks.len() as usize);
        Launch { tasks: inputs.collect(), ..run.launch(0, tasks.attempt) }
    }
}

impl Arrays {
    pub fn new() -> Self {
        // A batch needs a lease, and only what was in a batch can be returned.
        let bounded_by_leases = Budget::new("batches", usize::MAX, usize::MAX);
        Self {
            batches: Table::new(Some(BATCHES), bounded_by_leases, bounded_by_leases),
            returned: Table::new(Some(RETURNED), bounded_by_leases, bounded_by_leases),
            feeds: BTreeMap::new(),
            pauses: Alarms::default(),
        }
    }

    pub fn snapshot(&self) -> OpenTasks {
        OpenTasks { batches: self.batches.snapshot(), returned: self.returned.snapshot() }
    }

    /// Comes before [`Arrays::add`].
    pub fn load(&mut self, contents: &mut Contents) -> anyhow::Result<()> {
        for (key, record) in contents.take(BATCHES) {
            self.batches.load(BatchKey::parse(&key)?, Batch::restore(record)?);
        }
        for (key, record) in contents.take(RETURNED) {
            self.returned.load(StretchKey::parse(&key)?, Stretch::restore(StretchRecord::decode(record)?));
        }
        Ok(())
    }

    /// For an unfinished array, new or stored.
    pub fn add(&mut self, run: &Run) {
        let feed = self.feeds.entry(run.id).or_default();
        feed.returned = self.returned.live(keys_of(run.id)).map(|(_, stretch)| stretch.len()).sum();
        feed.black_holes = BlackHoles::restore(&run.avoided);
    }

    pub fn next_time(&self) -> Time {
        self.pauses.next_time()
    }

    pub fn on_time(&mut self, step: &mut Step) {
        while let Some(key) = self.pauses.pop_due(step.turn.now) {
            let (id, Some(&stretch)) = (run_of(&key), self.returned.get(&key)) else { continue };
            if self.feed(id).paused_until(stretch).is_some_and(|until| until <= step.turn.now) {
                self.feed(id).resume(stretch);
                self.update_queue(id, step);
            }
        }
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        self.batches.flush(writes);
        self.returned.flush(writes);
    }

    pub fn check_invariants(&self, runs: &Lifecycle) {
        let Self { batches, returned, feeds, .. } = self;
        batches.check_invariants();
        returned.check_invariants();
        assert!(runs.live(..).filter(|(_, run)| run.array.is_some()).map(|(id, _)| id).eq(feeds.keys()));
        let mut owners =
            batches.live(..).map(|(key, _)| run_of(key)).chain(returned.live(..).map(|(key, _)| run_of(key)));
        assert!(owners.all(|run| feeds.contains_key(&run)));
        for (id, feed) in feeds {
            let run = runs.unfinished(id);
            let progress = run.array().progress;
            let mut stretches = Vec::from_iter(returned.live(keys_of(*id)).map(|(_, stretch)| *stretch));
            feed.check_invariants(run, stretches.iter().map(|stretch| stretch.len()).sum());
            assert_eq!(progress.running as usize, self.batches_of(*id).count());
            stretches.extend(self.batches_of(*id).map(|batch| batch.open));
            stretches.sort_by_key(|stretch| (stretch.start, stretch.end));
            assert!(stretches.is_sorted_by(|a, b| a.end <= b.start), "a task of {id} is in two places");
            let done = progress.succeeded + progress.failed + progress.lost + progress.cancelled;
            let accounted_for = done + stretches.iter().map(|stretch| stretch.len()).sum::<u32>();
            assert!(accounted_for == progress.next || (run.is_cancelled && accounted_for < progress.next));
        }
    }

    fn feed(&mut self, id: RunId) -> &mut Feed {
        self.feeds.get_mut(&id).expect("an unfinished array has a feed")
    }

    fn batches_of(&self, id: RunId) -> impl Iterator<Item = &Batch> {
        self.batches.live(keys_of(id)).map(|(_, batch)| batch)
    }

    /// Brings the queue and the deadline in line with the array. It follows every change to one.
    fn update_queue(&mut self, id: RunId, step: &mut Step) {
        let feed = self.feed(id);
        if feed.tentative.is_empty() {
            step.runs.resume_deadline(id)
        } else {
            step.runs.pause_deadline(id)
        }
        let run = step.runs.unfinished(&id);
        let was_queued = feed.is_queued;
        let wanted = feed.leases_wanted(run);
        feed.is_queued = wanted > 0;
        match (was_queued, feed.is_queued) {
            (false, true) => step.enqueue(id, run.queued_at.max(feed.placed_at), wanted),
            (true, false) => step.dequeue(id),
            _ => {}
        }
    }

    /// Changes nothing for a lease that has been withdrawn.
    fn start_batch(&mut self, LeaseRef { id: lease, run: id, .. }: LeaseRef, step: &mut Step) {
        let (feed, run) = (self.feed(id), step.runs.unfinished(&id));
        let size = feed.next_size(run);
        let Some(place) = feed.tentative.remove(&lease) else { return };
        let size = if feed.black_holes.trusts(&place) { size } else { 1 };
        let spares_retries = feed.black_holes.suspects(&place);
        if run.stage == Stage::Waiting {
            step.runs.start(id, None, step.turn);
        }
        let tasks = self.take_tasks(id, size, spares_retries, step.runs);
        step.leases.set_goal([&place], Goal::Run);
        let started_at_ms = step.turn.now.unix_ms();
        let batch = Batch { launched: tasks, open: tasks, place, stop: None, started_at_ms };
        self.batches.insert(batch_key(id, lease), batch);
        step.runs.progress_mut(id).running += 1;

        // It may have taken the tasks that another tentative lease was meant for.
        let feed = self.feed(id);
        while feed.tentative.len() as u32 > feed.due(step.runs.unfinished(&id)) {
            step.leases.withdraw(&feed.tentative.pop_last().expect("there is one too many").1);
        }
    }

    /// At least one task must be due. Those that were returned go first, unless the place `spares_retries`.
    fn take_tasks(&mut self, id: RunId, most: u32, spares_retries: bool, runs: &mut Lifecycle) -> Stretch {
        let (array, feed) = (runs.unfinished(&id).array(), &self.feeds[&id]);
        let mut untouched =
            Stretch { start: array.progress.next, end: array.progress.total, attempt: 0, free_retries: 0 };
        let due =
            self.returned.live(keys_of(id)).map(|(_, stretch)| *stretch).find(|it| feed.paused_until(*it).is_none());
        let Some(returned) = due.filter(|due| !spares_retries || due.attempt == 0 || untouched.len() == 0) else {
            let taken = untouched.take(count_that_fit(array.input(), untouched.start, most));
            runs.progress_mut(id).next = taken.end;
            return taken;
        };
        let mut rest = self.take_returned(id, returned);
        let taken = rest.take(count_that_fit(array.input(), rest.start, most));
        self.put_back(id, rest);
        taken
    }

    fn take_returned(&mut self, id: RunId, stretch: Stretch) -> Stretch {
        self.returned.remove(&stretch_key(id, stretch));
        self.feed(id).resume(stretch);
        self.feed(id).returned -= stretch.len();
        stretch
    }

    fn put_back(&mut self, id: RunId, stretch: Stretch) {
        if stretch.len() > 0 {
            self.feed(id).returned += stretch.len();
            self.returned.insert(stretch_key(id, stretch), stretch);
        }
    }

    fn try_again(&mut self, id: RunId, retries: impl IntoIterator<Item = Retry>, step: &Step) {
        for Retry { stretch, pause } in retries {
            self.put_back(id, stretch);
            if let Some(until) =
                pause.map(|pause| step.turn.now + pause).filter(|until| self.feed(id).pause(stretch, *until))
            {
                self.pauses.set(until, stretch_key(id, stretch));
            }
        }
    }

    /// Stops one batch while the rest of its array goes on. Of two endings the first stands, unless the second cancels.
    fn stop_batch(&mut self, key: BatchKey, ending: Ending, step: &mut Step) {
        let is_array_stopping = step.runs.unfinished(&run_of(&key)).goal() == Goal::Stop;
        let batch = self.batches.get_mut(&key).expect("it has been started");
        match ending.reason {
            _ if is_array_stopping || (batch.stop.is_some() && ending.reason != Reason::Cancelled) => return,
            Reason::Interrupted(_) => step.leases.interrupt([&batch.place]),
            _ => step.leases.set_goal([&batch.place], Goal::Stop),
        }
        batch.stop = Some(ending);
    }

    /// Keeps the array off its black holes, and off no others.
    fn apply_bars(&mut self, id: RunId, step: &mut Step) {
        self.leave_queue(id, step);
        let lacking = step.runs.unfinished(&id).avoided.iter().filter(|it| !it.is_black_hole).cloned();
        step.runs.set_avoided(id, lacking.chain(self.feeds[&id].black_holes.describe()).collect(), step.turn);
    }

    fn on_progress(&mut self, id: RunId, held: &HeldLease, step: &mut Step) {
        let key = batch_key(id, held.id);
        let known = self.batches.get(&key).expect("it has been started");
        if known.unrecorded(&held.results).is_empty() && !(held.declines_rest && known.open.len() > 1) {
            return;
        }
        let mut batch = known.clone();
        self.take_results(id, &mut batch, held, step);
        if held.declines_rest {
            let running = batch.open.take(1);
            self.put_back(id, batch.open);
            batch.open = running;
        }
        self.batches.insert(key, batch);
    }

    fn on_ended(&mut self, id: RunId, held: &HeldLease, step: &mut Step) {
        let mut batch = self.batches.remove(&batch_key(id, held.id)).expect("it has been started");
        self.take_results(id, &mut batch, held, step);
        let rest = Tasks { run: id, batch: &batch, stretch: batch.open };
        match Ending::of_lease(held, &batch.place.node_name, None) {
            Some(loss) if held.exit_code.is_none() && !held.never_started => {
                self.try_again(id, rest.lost(&loss.message, step), step)
            }
            _ if batch.stop_reason() == Some(Reason::Cancelled) => self.try_again(id, rest.lost("", step), step),
            _ => self.put_back(id, batch.open),
        }
        self.on_batch_gone(id, step);
        if held.lacks() != Lack::Unspecified && step.runs.get(&id).is_some_and(|run| run.goal() == Goal::Run) {
            self.leave_queue(id, step);
            let works_elsewhere = self.batches_of(id).next().is_some() || self.feed(id).black_holes.has_sound_site();
            match step.pass_over(id, &batch.place.node_name, held, works_elsewhere) {
                Some(ending) => self.stop(id, ending, step),
                None => self.update_queue(id, step),
            }
        }
    }

    /// Takes the tasks that have a new result out of the `batch`.
    fn take_results(&mut self, id: RunId, batch: &mut Batch, held: &HeldLease, step: &mut Step) {
        let owner = step.runs.unfinished(&id).shape.lane.owner.clone();
        for result in batch.unrecorded(&held.results) {
            step.leases.on_command_ended(&owner, result.used, Duration::from_micros(result.run_time_us));
        }
        // A stop ends the batch, so only the last can have met one.
        let (exited, stopped) = match batch.unrecorded(&held.results) {
            [earlier @ .., last] if last.was_stopped => (earlier, Some(last)),
            all => (all, None),
        };
        if !exited.is_empty() {
            let time = exited.iter().map(|result| Duration::from_micros(result.run_time_us)).sum();
            self.feed(id).on_tasks_timed(exited.len() as u32, time);
            let tasks = Tasks { run: id, stretch: batch.open.take(exited.len() as u32), batch };
            self.try_again(id, tasks.exited(exited, step), step);
            self.judge_site(id, batch, exited, step);
        }
        if let Some(result) = stopped {
            let ending = Ending::of_lease(held, &batch.place.node_name, None);
            let task = Tasks { run: id, stretch: batch.open.take(1), batch };
            self.try_again(id, task.stopped(result, ending.as_ref(), step), step);
        }
        if held.declines_rest {
            self.feed(id).on_batch_overran();
        }
    }

    fn judge_site(&mut self, id: RunId, batch: &Batch, results: &[TaskResult], step: &mut Step) {
        let black_holes = &mut self.feeds.get_mut(&id).expect("an unfinished array has a feed").black_holes;
        let outcome = if results.iter().any(|result| result.exit_code == 0) {
            black_holes.on_success(&batch.place, batch.started_at_ms)
        } else if results.iter().all(has_failed_at_once) {
            let others =
                self.batches.live(keys_of(id)).map(|(_, it)| &it.place).filter(|it| it.lease != batch.place.lease);
            black_holes.on_failure(&batch.place, others, step.turn.now.unix_ms())
        } else {
            Outcome::Unchanged
        };
        if outcome != Outcome::Unchanged {
            self.apply_bars(id, step);
        }
        let (feed, run) = (self.feed(id), step.runs.unfinished(&id));
        if outcome == Outcome::Exploring && (feed.waiting(run) == 0 || !step.scheduler.has_room_for(&run.shape)) {
            feed.black_holes.give_up();
            self.apply_bars(id, step);
        }
    }

    fn on_batch_gone(&mut self, id: RunId, step: &mut Step) {
        step.runs.progress_mut(id).running -= 1;
        // If it is another batch that is stuck, its node says so again.
        step.runs.on_unstuck(id, step.turn);
        self.finish_if_done(id, step);
    }

    fn finish_if_done(&mut self, id: RunId, step: &mut Step) {
        self.update_queue(id, step);
        let run = step.runs.unfinished(&id);
        let progress = run.array().progress;
        let state = match run.stage {
            _ if progress.running > 0 => return,
            Stage::Stopping(state) => state,
            _ if self.feed(id).waiting(run) > 0 => return,
            _ => {
                let (state, exit_code, message) = outcome(progress);
                step.runs.set_outcome(id, exit_code, message);
                state
            }
        };
        for key in Vec::from_iter(self.returned.live(keys_of(id)).map(|(key, _)| *key)) {
            self.returned.remove(&key);
        }
        self.feeds.remove(&id);
        step.runs.finish(id, state, step.turn);
    }
}
