//! The time that state machines are handed.

use std::ops::{Add, AddAssign, Sub};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// Microseconds since the Unix epoch. Within one process it never goes back or jumps: the wall clock is read once,
/// and the monotonic clock from then on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(u64);

impl Time {
    pub const NEVER: Self = Self(u64::MAX);

    pub fn now() -> Self {
        static ORIGIN: LazyLock<(Time, Instant)> =
            LazyLock::new(|| (Time(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()));
        ORIGIN.0 + ORIGIN.1.elapsed()
    }

    pub fn from_unix_ms(ms: u64) -> Self {
        Self(ms.saturating_mul(1000))
    }

    pub fn unix_ms(self) -> u64 {
        self.0 / 1000
    }

    pub fn unix_us(self) -> u64 {
        self.0
    }

    /// Signed, as Ray counts.
    pub fn unix_ns(self) -> i64 {
        (self.0 as i64).saturating_mul(1000)
    }

    /// On the wire, 0 stands for no deadline.
    pub fn from_deadline_ms(ms: u64) -> Self {
        if ms == 0 { Self::NEVER } else { Self::from_unix_ms(ms) }
    }

    /// The inverse of [`Time::from_deadline_ms`].
    pub fn deadline_ms(self) -> u64 {
        if self == Self::NEVER { 0 } else { self.unix_ms() }
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros().try_into().unwrap_or(u64::MAX)))
    }
}

impl AddAssign<Duration> for Time {
    fn add_assign(&mut self, duration: Duration) {
        *self = *self + duration;
    }
}

/// Zero if `earlier` is in fact later.
impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// `first`, doubled `doublings` times, and no more than `most`.
pub fn backoff(first: Duration, doublings: u32, most: Duration) -> Duration {
    first.saturating_mul(1 << doublings.min(20)).min(most)
}
