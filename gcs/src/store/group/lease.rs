//! The leader lease, where members may have been given different lengths for it.
//!
//! Each answer to a leader is a promise to vote for no other, and says for how long. The leader counts on the shortest.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::text::{self, parse_period};
use muster_common::{Invalid, Time};
use openraft::Instant;
use parking_lot::Mutex;

use super::types::{MemberId, Metrics};
use crate::store::journal::LONGEST_LEADER_LEASE;

/// Release 0.2.0 promises this without saying so, and as a leader counts on it.
pub const SHORTEST_LEASE: Duration = Duration::from_millis(450);
/// The leader leaves one part in this many unused, since clocks run at slightly different rates.
const CLOCK_MARGIN_PARTS: u32 = 15;

pub struct Lease {
    /// What this member promises.
    pub length: Duration,
    /// What each of the others last promised to this one.
    promised: Mutex<BTreeMap<MemberId, Duration>>,
}

pub fn parse_leader_lease(text: &str) -> Result<Duration, Invalid> {
    let length = parse_period(text)?;
    if (SHORTEST_LEASE..=LONGEST_LEADER_LEASE).contains(&length) {
        return Ok(length);
    }
    Err(Invalid(format!("it must be from {} to {}", text::span(SHORTEST_LEASE), text::span(LONGEST_LEADER_LEASE))))
}

impl Lease {
    pub fn new(length: Duration) -> Self {
        Self { length, promised: Mutex::default() }
    }

    /// Must come before Raft is given the answer.
    pub fn note_promise(&self, member: MemberId, length_ms: Option<u64>) {
        self.promised.lock().insert(member, length_ms.map_or(SHORTEST_LEASE, Duration::from_millis));
    }

    pub fn keep_only(&self, is_member: impl Fn(&MemberId) -> bool) {
        self.promised.lock().retain(|id, _| is_member(id));
    }

    /// Until when this member is the only leader. In the past, if it is none.
    pub fn end(&self, metrics: &Metrics) -> Time {
        let now = Time::now();
        let is_alone = metrics.membership_config.voter_ids().eq([metrics.id]);
        let age =
            if is_alone { Some(Duration::ZERO) } else { metrics.last_quorum_acked.map(|asked_at| asked_at.elapsed()) };
        match age.and_then(|age| self.usable().checked_sub(age)) {
            Some(left) if metrics.state.is_leader() => now + left,
            _ => Time::default(),
        }
    }

    fn usable(&self) -> Duration {
        let shortest = self.promised.lock().values().copied().fold(self.length, Duration::min);
        shortest - shortest / CLOCK_MARGIN_PARTS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leader_counts_on_the_shortest_promise() {
        let lease = Lease::new(Duration::from_secs(3));
        let usable_after = |member, length_ms| {
            lease.note_promise(member, length_ms);
            lease.usable().as_millis()
        };
        assert_eq!(usable_after(1, Some(4500)), 2800, "its own");
        assert_eq!(usable_after(2, None), 420, "release 0.2.0's");
        assert_eq!(usable_after(2, Some(1500)), 1400);
        lease.keep_only(|id| *id != 2);
        assert_eq!(lease.usable().as_millis(), 2800);
    }
}
