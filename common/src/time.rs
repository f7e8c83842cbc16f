//! The time that state machines are handed.

use std::ops::{Add, AddAssign, Sub};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

/// How far the wall clock has been set forward since this process first read it, in microseconds.
static WALL_CLOCK_STEP: AtomicI64 = AtomicI64::new(0);

/// A reading of the monotonic clock, in microseconds, which starts out equal to Unix time. It never goes back or jumps.
///
/// Conversions to and from Unix time follow the wall clock, so they can give another answer after
/// [`follow_wall_clock`]. Keep a deadline as a `Time`, and the time of a past event as Unix time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(u64);

/// Notices if the wall clock has been set. Returns a figure that changes each time that it has.
pub fn follow_wall_clock() -> i64 {
    const TOLERANCE_US: u64 = 250_000;
    let (before, wall, after) = (Time::now(), wall_clock_us(), Time::now());
    let step = wall as i64 - before.0 as i64;
    // A pause between the readings is no step.
    if step.abs_diff(WALL_CLOCK_STEP.load(Relaxed)) > TOLERANCE_US + (after.0 - before.0) {
        WALL_CLOCK_STEP.store(step, Relaxed);
    }
    WALL_CLOCK_STEP.load(Relaxed)
}

fn wall_clock_us() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

impl Time {
    /// Earlier than any reading, so what is due then is due now.
    pub const AT_ONCE: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    pub fn now() -> Self {
        static ORIGIN: LazyLock<(Time, Instant)> = LazyLock::new(|| (Time(wall_clock_us()), Instant::now()));
        ORIGIN.0 + ORIGIN.1.elapsed()
    }

    pub fn from_unix_ms(ms: u64) -> Self {
        Self(ms.saturating_mul(1000).saturating_sub_signed(WALL_CLOCK_STEP.load(Relaxed)))
    }

    pub fn unix_ms(self) -> u64 {
        self.unix_us() / 1000
    }

    pub fn unix_us(self) -> u64 {
        self.0.saturating_add_signed(WALL_CLOCK_STEP.load(Relaxed))
    }

    /// Signed, as Ray counts.
    pub fn unix_ns(self) -> i64 {
        (self.unix_us() as i64).saturating_mul(1000)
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
/// It stops at the start of time.
impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self::AT_ONCE + (self - Self::AT_ONCE).saturating_sub(duration)
    }
}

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
