//! A limit on how often something is logged.

use std::time::Duration;

use crate::Time;

/// Lets a burst through, and then one event in each `interval`. It counts what it turns away.
#[derive(Clone, Debug)]
pub struct RateLimit {
    interval: Duration,
    burst: u32,
    /// When the whole burst will be allowed again.
    rested_at: Time,
    dropped: u64,
}

impl RateLimit {
    pub fn new(per_second: u32, burst: u32) -> Self {
        Self { interval: Duration::from_secs(1) / per_second, burst, rested_at: Time::default(), dropped: 0 }
    }

    pub fn every(interval: Duration) -> Self {
        Self { interval, burst: 1, rested_at: Time::default(), dropped: 0 }
    }

    pub fn allows(&mut self, now: Time) -> bool {
        let rested_at = self.rested_at.max(now) + self.interval;
        if rested_at - now > self.interval * self.burst {
            self.dropped += 1;
            return false;
        }
        self.rested_at = rested_at;
        true
    }

    /// How many were turned away since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_then_the_rate_holds_and_the_rest_is_counted() {
        let mut limit = RateLimit::new(10, 5);
        let mut allowed = |ms| (0..20).filter(|_| limit.allows(Time::from_unix_ms(ms))).count();
        assert_eq!([allowed(1000), allowed(1050), allowed(1300), allowed(9000)], [5, 0, 3, 5]);
        assert_eq!([limit.take_dropped(), limit.take_dropped()], [80 - 13, 0]);
    }
}
