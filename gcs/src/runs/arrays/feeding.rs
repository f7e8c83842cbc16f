//! Handing an array's tasks out: whether it wants another lease, and how many tasks that one gets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{RunId, Time};
use muster_proto::v1::Goal;

use super::batch::{Batch, Stretch, batch_key, keys_of, stretch_key};
use super::{Arrays, Input};
use crate::runs::leases::Part;
use crate::runs::run::{Replica, Stage};
use crate::runs::{Alarm, Effect, Run, Runs, Turn};

/// Long enough to hide a placement, and short enough that other work soon has its chance at the slot.
const BATCH_TIME: Duration = Duration::from_millis(100);
const MAX_BATCH: u32 = 1024;
/// A batch takes no further task once its lines have this much.
const BATCH_LINE_BYTES: usize = 64 << 10;

/// None of it is stored.
#[derive(Default)]
pub(super) struct Feed {
    /// By lease.
    reserving: BTreeMap<u64, Replica>,
    is_queued: bool,
    /// How many tasks are in its returned stretches.
    returned: u32,
    /// How many tasks should fill a batch, by what has been seen of them. 0 is as 1.
    size: u32,
    placed_at: Time,
}

impl Feed {
    pub fn with_returned(returned: u32) -> Self {
        Self { returned, ..Self::default() }
    }

    /// The tasks that are in no batch, and have no result.
    pub fn waiting(&self, run: &Run) -> u32 {
        let progress = run.array().progress;
        progress.total - progress.next + self.returned
    }

    /// It grows by steps, since a few short tasks say little of the rest.
    pub fn on_tasks_timed(&mut self, count: u32, time: Duration) {
        let filling = (BATCH_TIME * count).div_duration_f64(time.max(Duration::from_micros(1))) as u32;
        self.size = filling.min(self.size.max(4 * count)).min(MAX_BATCH);
    }

    pub fn on_batch_overran(&mut self) {
        self.size = 1;
    }

    fn leases(&self, run: &Run) -> u32 {
        run.array().progress.running + self.reserving.len() as u32
    }

    fn wants_a_lease(&self, run: &Run) -> bool {
        matches!(run.stage, Stage::Waiting | Stage::Running)
            && run.waiting_for.is_empty()
            && self.waiting(run) > self.reserving.len() as u32
            && run.max_parallel().is_none_or(|most| self.leases(run) < most)
    }

    /// Towards the end batches shrink, so that all slots finish together.
    fn next_size(&self, run: &Run) -> u32 {
        self.size.min(self.waiting(run) / (2 * self.leases(run).max(1))).max(1)
    }

    pub fn check_invariants(&self, run: &Run, returned: u32) {
        assert_eq!((self.is_queued, self.returned), (self.wants_a_lease(run), returned));
        assert!(run.max_parallel().is_none_or(|most| self.leases(run) <= most));
    }
}

impl Arrays {
    pub fn is_queued(&self, id: &RunId) -> bool {
        self.feeds.get(id).is_some_and(|feed| feed.is_queued)
    }

    pub fn reserving(&self, id: &RunId) -> impl Iterator<Item = &Replica> {
        self.feeds.get(id).into_iter().flat_map(|feed| feed.reserving.values())
    }

    pub fn last_placed(&self, id: &RunId) -> Time {
        self.feeds.get(id).map(|feed| feed.placed_at).unwrap_or_default()
    }

    pub(super) fn feed(&mut self, id: RunId) -> &mut Feed {
        self.feeds.get_mut(&id).expect("an unfinished array has a feed")
    }

    /// They go before the tasks that have never been in a batch.
    pub(super) fn put_back(&mut self, id: RunId, stretch: Stretch) {
        if stretch.len() > 0 {
            self.feed(id).returned += stretch.len();
            self.returned.insert(stretch_key(id, stretch), stretch);
        }
    }
}

impl Runs {
    /// Brings the queue, and the deadline's alarm, in line with the array. It follows every change to one.
    pub(in crate::runs) fn update_feed(&mut self, id: RunId) {
        let run = self.runs.unfinished(&id);
        let feed = self.arrays.feed(id);
        if feed.reserving.is_empty() && !matches!(run.stage, Stage::Stopping(_)) {
            self.alarms.set(run.expiry(), Alarm::Expire(id));
        } else {
            self.alarms.cancel(run.expiry(), Alarm::Expire(id));
        }
        let wants_a_lease = feed.wants_a_lease(run);
        match (std::mem::replace(&mut feed.is_queued, wants_a_lease), wants_a_lease) {
            (false, true) => drop(self.scheduler.enqueue(run.seq, id, &run.shape)),
            (true, false) => self.scheduler.dequeue(run.seq, &run.shape),
            _ => {}
        }
    }

    /// The scheduler has taken the array out of the queue, and found it this place.
    pub(in crate::runs) fn reserve_batch(&mut self, id: RunId, place: Replica, now: Time) {
        self.want_lease(id, Part::Batch, &place, Goal::Reserve, now);
        let feed = self.arrays.feed(id);
        feed.is_queued = false;
        feed.placed_at = now;
        feed.reserving.insert(place.lease, place);
        self.update_feed(id);
    }

    /// Changes nothing unless the lease is being reserved.
    pub(in crate::runs) fn abandon_batch_reservation(&mut self, id: RunId, lease: u64) {
        if let Some(place) = self.arrays.feed(id).reserving.remove(&lease) {
            self.fleet.release(&place);
            self.update_feed(id);
        }
    }

    pub(in crate::runs) fn on_batch_reserved(&mut self, id: RunId, lease: u64, turn: &mut Turn) {
        let run = self.runs.unfinished(&id);
        let feed = self.arrays.feed(id);
        let size = feed.next_size(run);
        let Some(place) = feed.reserving.remove(&lease) else { return };
        if run.stage == Stage::Waiting {
            turn.emit(Effect::Waited(turn.now - run.queued_at));
            self.change(id, turn, |run, now| (run.stage, run.started_at_ms) = (Stage::Running, now.unix_ms()));
        }
        let tasks = self.take_tasks(id, size);
        self.fleet.set_goal([&place], Goal::Run);
        let batch =
            Batch { launched: tasks, open: tasks, place, stop_cause: String::new(), started_at_ms: turn.now.unix_ms() };
        self.arrays.batches.insert(batch_key(id, lease), batch);
        self.progress_mut(id).running += 1;
        // It may have taken the tasks that another reservation was made for.
        let waiting = self.arrays.feed(id).waiting(self.runs.unfinished(&id));
        while self.arrays.feed(id).reserving.len() as u32 > waiting {
            let (_, spare) = self.arrays.feed(id).reserving.pop_last().expect("there is one too many");
            self.fleet.release(&spare);
        }
        self.update_feed(id);
    }

    /// At least one task must be waiting.
    fn take_tasks(&mut self, id: RunId, most: u32) -> Stretch {
        let array = self.runs.unfinished(&id).array();
        let input = Arc::clone(array.input.as_ref().expect("it is unfinished"));
        let Some((&key, &(mut rest))) = self.arrays.returned.live(keys_of(id)).next() else {
            let mut untouched = Stretch { start: array.progress.next, end: array.progress.total, attempt: 0 };
            let taken = untouched.take(count_that_fit(&input, untouched.start, most));
            self.progress_mut(id).next = taken.end;
            return taken;
        };
        self.arrays.returned.remove(&key);
        self.arrays.feed(id).returned -= rest.len();
        let taken = rest.take(count_that_fit(&input, rest.start, most));
        self.arrays.put_back(id, rest);
        taken
    }
}

fn count_that_fit(input: &Input, position: u32, most: u32) -> u32 {
    let mut bytes = 0;
    let fitting = input.indexes_from(position).take(most as usize).take_while(|index| {
        let has_space = bytes < BATCH_LINE_BYTES;
        bytes += input.line(*index).map_or(0, str::len);
        has_space
    });
    fitting.count() as u32
}
