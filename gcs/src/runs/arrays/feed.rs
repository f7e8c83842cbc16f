//! Whether an array wants another lease, and how many tasks that one gets.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::Time;

use super::batch::Stretch;
use super::black_holes::BlackHoles;
use crate::runs::run::{Input, Place, Run, Stage};

/// Long enough to hide a placement, and short enough that other work soon has its chance at the slot.
const BATCH_TIME: Duration = Duration::from_millis(100);
const MAX_BATCH: u32 = 1024;
/// A batch takes no further task once its lines have this much.
const BATCH_LINE_BYTES: usize = 64 << 10;

/// Beyond this many stretches, tasks are tried again without a pause.
const MAX_PAUSED: usize = 1024;

/// None of it is stored.
#[derive(Default)]
pub struct Feed {
    /// By lease.
    pub tentative: BTreeMap<u64, Place>,
    pub is_queued: bool,
    /// How many tasks are in its returned stretches.
    pub returned: u32,
    /// Those of them that pause before their next attempt, by where each starts.
    paused: BTreeMap<u32, Time>,
    paused_tasks: u32,
    pub black_holes: BlackHoles,
    /// How many tasks should fill a batch, by what has been seen of them. 0 is as 1.
    size: u32,
    pub placed_at: Time,
}

impl Feed {
    /// The tasks that are in no batch, and have no result.
    pub fn waiting(&self, run: &Run) -> u32 {
        let progress = run.array().progress;
        progress.total - progress.next + self.returned
    }

    /// Those of them that could start now.
    pub fn due(&self, run: &Run) -> u32 {
        self.waiting(run) - self.paused_tasks
    }

    /// Returns whether it does pause.
    pub fn pause(&mut self, returned: Stretch, until: Time) -> bool {
        let has_room = self.paused.len() < MAX_PAUSED;
        if has_room {
            self.paused.insert(returned.start, until);
            self.paused_tasks += returned.len();
        }
        has_room
    }

    pub fn paused_until(&self, returned: Stretch) -> Option<Time> {
        self.paused.get(&returned.start).copied()
    }

    pub fn resume(&mut self, returned: Stretch) {
        self.paused_tasks -= self.paused.remove(&returned.start).map_or(0, |_| returned.len());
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
        run.array().progress.running + self.tentative.len() as u32
    }

    /// How many more it could use.
    pub fn leases_wanted(&self, run: &Run) -> u32 {
        if !matches!(run.stage, Stage::Waiting | Stage::Running) || !run.is_due() {
            return 0;
        }
        let room = run.max_parallel().map_or(u32::MAX, |most| most.saturating_sub(self.leases(run)));
        self.due(run).saturating_sub(self.tentative.len() as u32).min(room)
    }

    /// Towards the end batches shrink, so that all slots finish together.
    pub fn next_size(&self, run: &Run) -> u32 {
        self.size.min(self.waiting(run) / (2 * self.leases(run).max(1))).max(1)
    }

    pub fn check_invariants(&self, run: &Run, returned: u32) {
        assert_eq!((self.is_queued, self.returned), (self.leases_wanted(run) > 0, returned));
        assert!(self.tentative.is_empty() || run.max_parallel().is_none_or(|most| self.leases(run) <= most));
    }
}

/// How many of the `most` tasks from `position` on have room for their lines in one batch.
pub fn count_that_fit(input: &Input, position: u32, most: u32) -> u32 {
    let mut bytes = 0;
    let fitting = input.indexes_from(position).take(most as usize).take_while(|index| {
        let has_space = bytes < BATCH_LINE_BYTES;
        bytes += input.line(*index).map_or(0, str::len);
        has_space
    });
    fitting.count() as u32
}
