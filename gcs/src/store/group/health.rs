//! What a member knows of its own health, and has heard of the others'.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use muster_common::{Time, text, time};
use muster_proto::store::Introduction;
use parking_lot::Mutex;

use super::types::MemberId;

/// Before what the disk has failed to do is tried again.
pub const DISK_RETRY: Duration = Duration::from_millis(250);
const DISK_PATIENCE: Duration = Duration::from_secs(4);
/// Deadlines are stored as Unix times, so a new leader moves each by as much as its clock differs from the last one's.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(10);

/// Why a member should not lead while another can.
#[derive(Debug, PartialEq)]
pub enum Ailment {
    DiskHangs(Duration),
    DiskFails(String),
    DiskIsFull,
    ClockDiffers(Duration),
}

impl std::fmt::Display for Ailment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::DiskHangs(time) => write!(f, "its disk has not answered for {}", text::span(*time)),
            Self::DiskFails(cause) => write!(f, "its disk is failing: {cause}"),
            Self::DiskIsFull => f.write_str("its disk is nearly full"),
            Self::ClockDiffers(time) => write!(f, "its clock differs from the others' by {}", text::span(*time)),
        }
    }
}

/// Follows what one thread asks of the disk.
#[derive(Clone, Default)]
pub struct DiskWatch(Arc<Mutex<DiskState>>);

#[derive(Default)]
struct DiskState {
    busy_since: Option<Time>,
    /// Of the last piece of work, if it failed.
    failure: Option<String>,
}

impl DiskWatch {
    pub fn run<T>(&self, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        self.0.lock().busy_since = Some(Time::now());
        let outcome = work();
        *self.0.lock() =
            DiskState { busy_since: None, failure: outcome.as_ref().err().map(|error| format!("{error:#}")) };
        outcome
    }

    pub fn ailment(&self) -> Option<Ailment> {
        let state = self.0.lock();
        match state.busy_since.map(|since| Time::now() - since) {
            Some(silence) if silence >= DISK_PATIENCE => Some(Ailment::DiskHangs(silence)),
            _ => state.failure.clone().map(Ailment::DiskFails),
        }
    }
}

/// The last that was heard from each member, which still counts while it is away.
#[derive(Default)]
pub struct Heard {
    members: BTreeMap<MemberId, Condition>,
    /// As in [`Introduction::acknowledged`].
    pub acknowledged: BTreeMap<MemberId, u64>,
}

struct Condition {
    /// By how much its clock is ahead of this process's monotonic one, which nobody sets. `None` for 0.2.0.
    clock_ahead_ms: Option<i64>,
    ailment: Option<String>,
    is_disk_full: bool,
}

/// Read anew each time: only a leader follows the setting of the clock.
pub fn wall_clock_ms() -> u64 {
    time::millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn ahead_of_monotonic(unix_ms: u64, now: Time) -> i64 {
    (unix_ms as i64).saturating_sub_unsigned(time::millis(now - Time::AT_ONCE))
}

impl Heard {
    pub fn note(&mut self, introduction: &Introduction, now: Time) {
        let Some(member) = &introduction.member else { return };
        let clock_ahead_ms = introduction.unix_ms.map(|unix_ms| ahead_of_monotonic(unix_ms, now));
        self.members.insert(
            member.id,
            Condition {
                clock_ahead_ms,
                ailment: introduction.ailment.clone(),
                is_disk_full: introduction.is_disk_full,
            },
        );
        self.note_acknowledged(introduction.acknowledged.clone());
    }

    pub fn note_acknowledged(&mut self, counts: impl IntoIterator<Item = (MemberId, u64)>) {
        for (member, entries) in counts {
            let most = self.acknowledged.entry(member).or_default();
            *most = entries.max(*most);
        }
    }

    pub fn keep_only(&mut self, is_member: impl Fn(&MemberId) -> bool) {
        self.members.retain(|id, _| is_member(id));
        self.acknowledged.retain(|id, _| is_member(id));
    }

    pub fn full_disks(&self) -> usize {
        self.members.values().filter(|member| member.is_disk_full).count()
    }

    pub fn ailment_of(&self, member: MemberId) -> Option<&str> {
        self.members.get(&member)?.ailment.as_deref()
    }

    /// Of two that disagree neither can know which is wrong, so it takes most of the `group_size` members.
    pub fn own_clock_ailment(&self, group_size: usize, unix_ms: u64, now: Time) -> Option<Ailment> {
        let own = ahead_of_monotonic(unix_ms, now);
        let differences = self.members.values().filter_map(|other| Some(other.clock_ahead_ms?.abs_diff(own)));
        let too_large = Vec::from_iter(differences.map(Duration::from_millis).filter(|by| *by > CLOCK_TOLERANCE));
        let least = too_large.iter().min()?;
        (too_large.len() > group_size / 2).then_some(Ailment::ClockDiffers(*least))
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::store::MemberRecord;

    use super::*;

    #[test]
    fn a_clock_is_wrong_only_if_most_members_disagree_with_it() {
        const NOON: u64 = 1_800_000_000_000;
        let (start, hour) = (Time::now(), Duration::from_secs(3600));
        let mut heard = Heard::default();
        let note = |heard: &mut Heard, id, unix_ms| {
            let member = Some(MemberRecord { id, ..MemberRecord::default() });
            heard.note(&Introduction { member, unix_ms: Some(unix_ms), ..Introduction::default() }, start);
        };
        note(&mut heard, 1, NOON);
        assert_eq!(heard.own_clock_ailment(3, NOON + 3_600_000, start), None);
        note(&mut heard, 2, NOON - 1000);
        assert_eq!(heard.own_clock_ailment(3, NOON + 3_600_000, start), Some(Ailment::ClockDiffers(hour)));
        assert_eq!(heard.own_clock_ailment(5, NOON + 3_600_000, start), None);
        assert_eq!(heard.own_clock_ailment(3, NOON + 3_600_000, start + hour), None, "what was heard an hour ago");
    }
}
