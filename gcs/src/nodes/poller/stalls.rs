//! A clock that stops whenever the GCS itself is stalled, so that its own pauses count against no node.

use std::time::Duration;

use muster_common::Time;

/// Both runtimes show life several times within this. A longer gap is a stall.
const STALL: Duration = Duration::from_millis(500);

pub struct StallClock {
    /// The time for which the GCS has been fit to judge.
    active: Duration,
    observed_at: Time,
    service_beat_at: Time,
}

impl StallClock {
    pub fn new(now: Time) -> Self {
        Self { active: Duration::ZERO, observed_at: now, service_beat_at: now }
    }

    /// Returns the active time.
    pub fn observe(&mut self, now: Time) -> Duration {
        let gap = now - self.observed_at;
        self.observed_at = self.observed_at.max(now);
        if gap < STALL && now - self.service_beat_at < STALL {
            self.active += gap;
        }
        self.active
    }

    /// The runtime that receives pushed reports is running.
    pub fn on_service_beat(&mut self, now: Time) {
        self.service_beat_at = now;
    }
}
