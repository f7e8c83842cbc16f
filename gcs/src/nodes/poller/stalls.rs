//! The GCS doubts itself before it doubts the fleet.

use std::time::Duration;

use muster_common::Time;

use super::detector::{Detector, Rule};

/// Both runtimes show life several times within this. A longer gap is a stall, and counts against no node.
const STALL: Duration = Duration::from_millis(500);

/// When this many nodes, and one in this many, are silent together, the network is the likelier culprit.
const MASS_SILENCE: usize = 3;
const MASS_LENIENCY: u32 = 3;
/// Nodes return one by one when a partition heals, and the last of them must not pay for being last.
const MASS_AFTERGLOW: Duration = Duration::from_secs(10);

pub struct Vigilance {
    /// The time for which the GCS has been fit to judge.
    awake: Duration,
    observed: Time,
    service_beat: Time,
    /// Changes with every stall, so that a poll can tell whether one fell within it.
    pub stalls: u64,
    watched: usize,
    pub silent: usize,
    slowed_until: Duration,
    next_death: Duration,
}

impl Vigilance {
    pub fn new(now: Time) -> Self {
        let zero = Duration::ZERO;
        Self {
            awake: zero,
            observed: now,
            service_beat: now,
            stalls: 0,
            watched: 0,
            silent: 0,
            slowed_until: zero,
            next_death: zero,
        }
    }

    /// Returns the time awake.
    pub fn observe(&mut self, now: Time) -> Duration {
        let gap = now - self.observed;
        self.observed = self.observed.max(now);
        if gap < STALL && now - self.service_beat < STALL {
            self.awake += gap;
        } else {
            self.stalls += 1;
        }
        if self.silent >= MASS_SILENCE && self.silent * MASS_SILENCE >= self.watched {
            self.slowed_until = self.awake + MASS_AFTERGLOW;
        }
        self.awake
    }

    /// The runtime that receives pushed reports is running.
    pub fn on_service_beat(&mut self, now: Time) {
        self.service_beat = now;
    }

    /// Adds a node to the fleet's figures. It must be taken out again before its detector changes.
    pub fn watch(&mut self, detector: &Detector) {
        self.watched += usize::from(detector.rule != Rule::Never);
        self.silent += usize::from(detector.is_silent());
    }

    pub fn unwatch(&mut self, detector: &Detector) {
        self.watched -= usize::from(detector.rule != Rule::Never);
        self.silent -= usize::from(detector.is_silent());
    }

    pub fn is_slowed(&self) -> bool {
        self.awake < self.slowed_until && self.silent > 0
    }

    pub fn leniency(&self) -> u32 {
        if self.is_slowed() { MASS_LENIENCY } else { 1 }
    }

    /// In a mass silence, at most one node or 1% of the fleet dies each second.
    pub fn permit_death(&mut self, detector: &Detector) -> bool {
        if !self.is_slowed() || detector.rule.is_exact() {
            return true;
        }
        let permitted = self.awake >= self.next_death;
        if permitted {
            self.next_death = self.awake + Duration::from_secs(1) / (self.watched / 100).max(1) as u32;
        }
        permitted
    }
}
