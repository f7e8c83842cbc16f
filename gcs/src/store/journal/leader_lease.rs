//! Until when no other GCS can serve from this one's store.

use std::time::Duration;

use muster_common::Time;

/// No store grants a longer one.
pub const LONGEST_LEADER_LEASE: Duration = Duration::from_secs(5);
/// Two clocks cannot be read at one instant.
const SHORTEST_SUSPEND: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub enum LeaderLease {
    /// No other GCS can have the store.
    Needless,
    Granted(Grant),
    /// This GCS has given the store up for good.
    Over,
}

/// [`Time`] stands still while the machine is suspended, and the others' clocks do not.
#[derive(Clone, Copy)]
pub struct Grant {
    ends: Time,
    /// The total at the last look.
    suspended_for: Duration,
    /// Until then, a grant may be one that was asked for before the last suspend.
    doubtful_until: Time,
}

impl LeaderLease {
    pub fn not_yet_granted(suspended_for: Duration) -> Self {
        Self::Granted(Grant { ends: Time::AT_ONCE, suspended_for, doubtful_until: Time::AT_ONCE })
    }

    /// `suspended_for` is how long this machine has been suspended since it booted, read after `now`.
    pub fn holds(&mut self, now: Time, suspended_for: Duration) -> bool {
        match self {
            Self::Needless => true,
            Self::Over => false,
            Self::Granted(grant) => {
                if suspended_for > grant.suspended_for + SHORTEST_SUSPEND {
                    *grant =
                        Grant { ends: now.min(grant.ends), suspended_for, doubtful_until: now + LONGEST_LEADER_LEASE };
                }
                grant.doubtful_until <= now && now < grant.ends
            }
        }
    }

    /// `None` if it is over.
    pub fn ends(&self) -> Option<Time> {
        match self {
            Self::Needless => Some(Time::NEVER),
            Self::Granted(grant) => Some(grant.ends.max(grant.doubtful_until)),
            Self::Over => None,
        }
    }

    pub fn extend(&mut self, until: Time) {
        if let Self::Granted(grant) = self {
            grant.ends = until.max(grant.ends);
        }
    }

    pub fn cut_short(&mut self, now: Time) {
        if let Self::Granted(grant) = self {
            grant.ends = now.min(grant.ends);
        }
    }
}

/// How long this machine has been suspended since it booted. It may be understated, and is never overstated.
pub fn time_suspended() -> Duration {
    let since_boot = muster_common::process::time_since_boot();
    let awake = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default();
    since_boot.saturating_sub(awake)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_grant_that_may_date_from_before_a_suspend_holds_after_it() {
        let (start, ms) = (Time::now(), Duration::from_millis);
        let mut lease = LeaderLease::not_yet_granted(ms(0));
        lease.extend(start + ms(500));
        assert!(lease.holds(start + ms(100), ms(1)));
        assert!(!lease.holds(start + ms(101), ms(60_000)));

        lease.extend(start + ms(100) + LONGEST_LEADER_LEASE);
        assert!([102, 5000, 5200].iter().all(|at| !lease.holds(start + ms(*at), ms(60_000))));
        lease.extend(start + ms(6000));
        assert!(lease.holds(start + ms(5201), ms(60_000)));
    }
}
