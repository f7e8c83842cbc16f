//! What a state machine has to do later, in order of time.

use std::collections::BTreeSet;

use muster_common::Time;

/// An alarm is known by its time too, so whoever sets one must be able to work that time out again.
pub struct Alarms<A>(BTreeSet<(Time, A)>);

impl<A> Default for Alarms<A> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<A: Ord> Alarms<A> {
    /// [`Time::NEVER`] sets nothing.
    pub fn set(&mut self, at: Time, alarm: A) {
        if at != Time::NEVER {
            self.0.insert((at, alarm));
        }
    }

    pub fn cancel(&mut self, at: Time, alarm: A) {
        self.0.remove(&(at, alarm));
    }

    pub fn next_time(&self) -> Time {
        self.0.first().map_or(Time::NEVER, |(at, _)| *at)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<A> {
        if self.next_time() > now {
            return None;
        }
        self.0.pop_first().map(|(_, alarm)| alarm)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Time, A)> {
        self.0.iter()
    }
}
