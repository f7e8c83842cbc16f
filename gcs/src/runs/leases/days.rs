//! What owners had on each day. A day that is over goes to a cold table.

use std::time::Duration;

use bytes::Bytes;
use muster_common::Time;
use muster_proto::store::DayRecord;
use muster_proto::v1::OwnerUsage;

use super::amounts::Amounts;
use crate::store::Table;

/// By [`Day::key`].
pub const DAYS: Table = "MUSTER_HISTORY_USAGE";
/// 13 months, of the longest kind.
const DAYS_KEPT: u32 = 397;
const DAY_MS: u64 = 24 * 60 * 60 * 1000;

/// Since 1970, in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Day(pub u32);

impl Day {
    pub fn at_ms(unix_ms: u64) -> Self {
        Self(u32::try_from(unix_ms / DAY_MS).unwrap_or(u32::MAX))
    }

    pub fn of(time: Time) -> Self {
        Self::at_ms(time.unix_ms())
    }

    pub fn oldest_kept(now: Time) -> Self {
        Self(Self::of(now).0.saturating_sub(DAYS_KEPT))
    }

    /// How much of it lies between two times.
    pub fn overlap(self, from: Time, to: Time) -> Duration {
        let start = u64::from(self.0) * DAY_MS;
        Duration::from_millis(to.unix_ms().min(start + DAY_MS).saturating_sub(from.unix_ms().max(start)))
    }

    pub fn key(self, owner: &str) -> Bytes {
        [&self.0.to_be_bytes(), owner.as_bytes()].concat().into()
    }

    /// The inverse of [`Day::key`].
    pub fn of_key(key: &[u8]) -> Option<(Self, &str)> {
        let (number, owner) = key.split_first_chunk()?;
        Some((Self(u32::from_be_bytes(*number)), str::from_utf8(owner).ok()?))
    }
}

/// Amounts times seconds.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Tally {
    pub granted: Amounts,
    pub used: Amounts,
}

impl Tally {
    pub fn restore(DayRecord { granted, used }: DayRecord) -> Self {
        Self { granted: Amounts::restore(granted), used: Amounts::restore(used) }
    }

    pub fn record(self) -> DayRecord {
        DayRecord { granted: self.granted.0.into(), used: self.used.0.into() }
    }

    pub fn add(&mut self, other: Self) {
        self.granted += other.granted;
        self.used += other.used;
    }

    pub fn describe(self, owner: &str) -> OwnerUsage {
        let [cpu_seconds, memory_byte_seconds, gpu_seconds] = self.granted.0;
        let [used_cpu_seconds, used_memory_byte_seconds, used_gpu_seconds] = self.used.0;
        OwnerUsage {
            owner: owner.into(),
            cpu_seconds,
            memory_byte_seconds,
            gpu_seconds,
            used_cpu_seconds,
            used_memory_byte_seconds,
            used_gpu_seconds,
            ..OwnerUsage::default()
        }
    }
}
