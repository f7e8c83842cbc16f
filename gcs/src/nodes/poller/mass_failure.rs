//! When much of the fleet is silent at once, the network is the likelier culprit, and deaths are slowed.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Target;
use super::detector::{Detector, Rule};

/// This many nodes, and one in this many, must be silent together.
const MASS_SILENCE: usize = 3;
const MASS_LENIENCY: u32 = 3;
/// Nodes return one by one when a partition heals, and the last of them must not pay for being last.
const RECOVERY_PERIOD: Duration = Duration::from_secs(10);

/// Its times are readings of the [`super::stalls::StallClock`].
#[derive(Default)]
pub struct MassFailureGuard {
    watched: usize,
    pub silent: BTreeSet<Target>,
    active: Duration,
    slowed_until: Duration,
    next_death: Duration,
}

impl MassFailureGuard {
    pub fn observe(&mut self, active: Duration) {
        self.active = active;
        if self.silent.len() >= MASS_SILENCE && self.silent.len() * MASS_SILENCE >= self.watched {
            self.slowed_until = active + RECOVERY_PERIOD;
        }
    }

    /// Adds a node to the fleet's figures. It must be taken out again before its detector changes.
    pub fn watch(&mut self, target: Target, detector: &Detector) {
        self.watched += usize::from(detector.rule != Rule::Never);
        if detector.is_silent() {
            self.silent.insert(target);
        }
    }

    pub fn unwatch(&mut self, target: Target, detector: &Detector) {
        self.watched -= usize::from(detector.rule != Rule::Never);
        self.silent.remove(&target);
    }

    pub fn is_slowed(&self) -> bool {
        self.active < self.slowed_until && !self.silent.is_empty()
    }

    /// What every threshold is multiplied by.
    pub fn leniency(&self) -> u32 {
        if self.is_slowed() { MASS_LENIENCY } else { 1 }
    }

    /// In a mass silence, at most one node or 1% of the fleet dies each second.
    pub fn permit_death(&mut self, detector: &Detector) -> bool {
        if !self.is_slowed() || detector.rule.is_exact() {
            return true;
        }
        let is_permitted = self.active >= self.next_death;
        if is_permitted {
            self.next_death = self.active + Duration::from_secs(1) / (self.watched / 100).max(1) as u32;
        }
        is_permitted
    }
}
