//! One run of many tasks.
//!
//! An array holds one place in the queue. Each time that it is placed it gets a lease, and with it a [`Batch`] of tasks,
//! so that short tasks share the cost of a placement.
//!
//! The invariant: each task is in exactly one place. It is at or past `progress.next`, or in a stretch that has been
//! `returned`, or `open` in a batch, or it has a result in the history. A batch is stored before its node hears of it,
//! and a task leaves it for the same attempt only on the node's word that it has not started. So no attempt starts twice.

mod batch;
mod feed;
mod results;

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::{RunId, Time};
use muster_proto::store::StretchRecord;
use muster_proto::v1::{Goal, HeldLease, Launch};
use prost::Message;

pub use self::batch::{Batch, Stretch};
use self::batch::{BatchKey, StretchKey, batch_key, keys_of, run_of, stretch_key};
use self::feed::{Feed, count_that_fit};
use self::results::{Tasks, outcome};
use super::leases::{Lease, LeaseRef, News};
use super::lifecycle::Lifecycle;
use super::run::{Ending, Place, Run, Stage};
use super::supervisor::{Step, Supervisor};
use crate::budget::Budget;
use crate::machine::{Rows, Table, Writes};
use crate::store::{self, Contents};

const BATCHES: store::Table = "MUSTER_BATCH";
const RETURNED: store::Table = "MUSTER_RETURNED";

pub struct Arrays {
    batches: Table<BatchKey, Batch>,
    returned: Table<StretchKey, Stretch>,
    /// One for each unfinished array.
    feeds: BTreeMap<RunId, Feed>,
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
                self.put_back(id, Tasks { run: id, batch: &batch, stretch: batch.open }.lost(&cause, step));
                return self.on_batch_gone(id, step);
            }
            News::Evicted { cause } => {
                let batch = self.batches.get_mut(&key).expect("a draining node has no tentative lease");
                batch.stop_cause = Some(cause);
                step.leases.set_goal([&batch.place], Goal::Stop);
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
        step.runs.stop(id, ending);
        std::mem::take(&mut self.feed(id).tentative).values().for_each(|place| step.leases.withdraw(place));
        step.leases.set_goal(self.batches_of(id).map(|batch| &batch.place), Goal::Stop);
        self.finish_if_done(id, step);
    }

    fn leases_of<'a>(&'a self, run: &'a Run) -> Vec<(&'a Place, Lease)> {
        let tentative = self.feeds[&run.id].tentative.values().map(|place| (place, Goal::Reserve, 0));
        let started = self.batches_of(run.id).map(|batch| {
            (&batch.place, if batch.stop_cause.is_some() { Goal::Stop } else { run.goal() }, batch.started_at_ms)
        });
        let lease = |(place, goal, began_ms)| (place, Lease::new(run, 0, place, goal, Time::from_unix_ms(began_ms)));
        tentative.chain(started).map(lease).collect()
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
    pub fn add(&mut self, id: RunId) {
        let returned = self.returned.live(keys_of(id)).map(|(_, stretch)| stretch.len()).sum();
        self.feeds.entry(id).or_default().returned = returned;
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        self.batches.flush(writes);
        self.returned.flush(writes);
    }

    pub fn check_invariants(&self, runs: &Lifecycle) {
        let Self { batches, returned, feeds } = self;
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
            let done = progress.succeeded + progress.failed + progress.lost;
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
        feed.is_queued = feed.wants_a_lease(run);
        match (was_queued, feed.is_queued) {
            (false, true) => step.enqueue(id, run.queued_at.max(feed.placed_at)),
            (true, false) => step.dequeue(id),
            _ => {}
        }
    }

    /// Changes nothing for a lease that has been withdrawn.
    fn start_batch(&mut self, LeaseRef { id: lease, run: id, .. }: LeaseRef, step: &mut Step) {
        let (feed, run) = (self.feed(id), step.runs.unfinished(&id));
        let size = feed.next_size(run);
        let Some(place) = feed.tentative.remove(&lease) else { return };
        if run.stage == Stage::Waiting {
            step.runs.start(id, None, step.turn);
        }
        let tasks = self.take_tasks(id, size, step.runs);
        step.leases.set_goal([&place], Goal::Run);
        let started_at_ms = step.turn.now.unix_ms();
        let batch = Batch { launched: tasks, open: tasks, place, stop_cause: None, started_at_ms };
        self.batches.insert(batch_key(id, lease), batch);
        step.runs.progress_mut(id).running += 1;

        // It may have taken the tasks that another tentative lease was meant for.
        let feed = self.feed(id);
        while feed.tentative.len() as u32 > feed.waiting(step.runs.unfinished(&id)) {
            step.leases.withdraw(&feed.tentative.pop_last().expect("there is one too many").1);
        }
    }

    /// At least one task must be waiting. Those that were returned go first.
    fn take_tasks(&mut self, id: RunId, most: u32, runs: &mut Lifecycle) -> Stretch {
        let array = runs.unfinished(&id).array();
        let Some((&key, &(mut rest))) = self.returned.live(keys_of(id)).next() else {
            let mut untouched = Stretch { start: array.progress.next, end: array.progress.total, attempt: 0 };
            let taken = untouched.take(count_that_fit(array.input(), untouched.start, most));
            runs.progress_mut(id).next = taken.end;
            return taken;
        };
        self.returned.remove(&key);
        self.feed(id).returned -= rest.len();
        let taken = rest.take(count_that_fit(array.input(), rest.start, most));
        self.put_back(id, Some(rest));
        taken
    }

    fn put_back(&mut self, id: RunId, stretch: Option<Stretch>) {
        if let Some(stretch) = stretch.filter(|stretch| stretch.len() > 0) {
            self.feed(id).returned += stretch.len();
            self.returned.insert(stretch_key(id, stretch), stretch);
        }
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
            self.put_back(id, Some(batch.open));
            batch.open = running;
        }
        self.batches.insert(key, batch);
    }

    fn on_ended(&mut self, id: RunId, held: &HeldLease, step: &mut Step) {
        let mut batch = self.batches.remove(&batch_key(id, held.id)).expect("it has been started");
        self.take_results(id, &mut batch, held, step);
        let rest = match Ending::of_lease(held, &batch.place.node_name, None) {
            Some(loss) if held.exit_code.is_none() && !held.never_started => {
                Tasks { run: id, batch: &batch, stretch: batch.open }.lost(&loss.message, step)
            }
            _ => Some(batch.open),
        };
        self.put_back(id, rest);
        self.on_batch_gone(id, step);
    }

    /// Takes the tasks that have a new result out of the `batch`.
    fn take_results(&mut self, id: RunId, batch: &mut Batch, held: &HeldLease, step: &mut Step) {
        // A stop ends the batch, so only the last can have met one.
        let (exited, stopped) = match batch.unrecorded(&held.results) {
            [earlier @ .., last] if last.was_stopped => (earlier, Some(last)),
            all => (all, None),
        };
        if !exited.is_empty() {
            let time = exited.iter().map(|result| Duration::from_micros(result.run_time_us)).sum();
            self.feed(id).on_tasks_timed(exited.len() as u32, time);
            Tasks { run: id, stretch: batch.open.take(exited.len() as u32), batch }.exited(exited, step);
        }
        if let Some(result) = stopped {
            let ending = Ending::of_lease(held, &batch.place.node_name, None);
            let task = Tasks { run: id, stretch: batch.open.take(1), batch };
            self.put_back(id, task.stopped(result, ending.as_ref(), step));
        }
        if held.declines_rest {
            self.feed(id).on_batch_overran();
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
