//! Actors that have been restored, and whose owners have yet to be asked again when nothing refers to them.
//!
//! That takes a call for each actor, and nothing waits for it. Made all at once, the calls would keep a new leader from
//! its clients for nearly as long as loading does.

use std::time::Duration;

use muster_common::Time;

use crate::ids::ActorId;

const BATCH: usize = 500;
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Unwatched {
    ids: Vec<ActorId>,
    resumes_at: Time,
}

impl Unwatched {
    pub fn new(ids: Vec<ActorId>) -> Self {
        Self { ids, resumes_at: Time::AT_ONCE }
    }

    pub fn next_time(&self) -> Time {
        if self.ids.is_empty() { Time::NEVER } else { self.resumes_at }
    }

    /// Some of them may have been destroyed meanwhile.
    pub fn take_due(&mut self, now: Time) -> Vec<ActorId> {
        if now < self.next_time() {
            return Vec::new();
        }
        self.resumes_at = now + PAUSE;
        self.ids.split_off(self.ids.len().saturating_sub(BATCH))
    }
}
