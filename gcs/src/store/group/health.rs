//! What a member knows of its own health, and has heard of the others'.

use std::collections::BTreeMap;
use std::ops::Range;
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
/// A link is slow once no round trip has been quick for this long.
const LINK_PATIENCE: Duration = Duration::from_secs(5);
/// An election, and a new leader's first heartbeat, must each connect and be answered within a lease.
const ROUND_TRIPS_PER_LEASE: u32 = 4;
/// For this long, a member's word that its log is stuck keeps entries from it.
const STUCK_LOG_TRUST: Duration = Duration::from_secs(10);

/// Why a member should not lead while another can.
#[derive(Debug, PartialEq)]
pub enum Ailment {
    DiskHangs(Duration),
    DiskFails(String),
    DiskIsFull,
    ClockDiffers(Duration),
    /// With the round trip.
    LinksAreSlow(Duration),
}

impl std::fmt::Display for Ailment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::DiskHangs(time) => write!(f, "its disk has not answered for {}", text::span(*time)),
            Self::DiskFails(cause) => write!(f, "its disk is failing: {cause}"),
            Self::DiskIsFull => f.write_str("its disk is nearly full"),
            Self::ClockDiffers(time) => write!(f, "its clock differs from the others' by {}", text::span(*time)),
            Self::LinksAreSlow(time) => write!(
                f,
                "a round trip to the others takes {}; if that is usual, give every member a --leader-lease of \
                 {ROUND_TRIPS_PER_LEASE} times as much",
                text::span(*time)
            ),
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

    /// For work that takes long on a healthy disk too. It counts until the next that is [`DiskWatch::run`].
    pub fn note_failure(&self, error: &anyhow::Error) {
        self.0.lock().failure = Some(format!("{error:#}"));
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
    /// Also of those that have yet to join.
    distances: BTreeMap<MemberId, Distance>,
    /// As in [`Introduction::acknowledged`].
    pub acknowledged: BTreeMap<MemberId, u64>,
}

struct Condition {
    /// By how much its clock is ahead of this process's monotonic one, which nobody sets. `None` for 0.2.0.
    clock_ahead_ms: Option<i64>,
    ailment: Option<String>,
    is_disk_full: bool,
    /// When it said so.
    log_stuck_at: Option<Time>,
}

#[derive(Default)]
struct Distance {
    round_trip: Duration,
    /// The first and the last of an unbroken run of round trips that were too long for the lease.
    slow: Option<Range<Time>>,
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
                log_stuck_at: introduction.is_log_stuck.then_some(now),
            },
        );
        self.note_acknowledged(introduction.acknowledged.clone());
    }

    /// One heartbeat's lease must last until the next is answered, which is two round trips.
    pub fn note_round_trip(&mut self, member: MemberId, call: Range<Time>, lease: Duration) {
        let distance = self.distances.entry(member).or_default();
        distance.round_trip = call.end - call.start;
        let since = distance.slow.as_ref().map_or(call.end, |slow| slow.start);
        distance.slow = (2 * distance.round_trip > lease).then_some(since..call.end);
    }

    pub fn round_trip(&self, member: MemberId) -> Duration {
        self.distances.get(&member).map_or(Duration::ZERO, |distance| distance.round_trip)
    }

    pub fn is_log_stuck(&self, member: MemberId, now: Time) -> bool {
        self.members.get(&member).and_then(|it| it.log_stuck_at).is_some_and(|at| now < at + STUCK_LOG_TRUST)
    }

    pub fn note_acknowledged(&mut self, counts: impl IntoIterator<Item = (MemberId, u64)>) {
        for (member, entries) in counts {
            let most = self.acknowledged.entry(member).or_default();
            *most = entries.max(*most);
        }
    }

    pub fn keep_only(&mut self, is_member: impl Fn(&MemberId) -> bool) {
        self.members.retain(|id, _| is_member(id));
        self.distances.retain(|id, _| is_member(id));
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

    /// If so many of the `group_size` members are far away that the rest are no majority.
    pub fn own_link_ailment(&self, group_size: usize) -> Option<Ailment> {
        let is_far = |it: &&Distance| it.slow.as_ref().is_some_and(|slow| slow.end - slow.start >= LINK_PATIENCE);
        let far = Vec::from_iter(self.distances.values().filter(is_far).map(|distance| distance.round_trip));
        let least = far.iter().min()?;
        (2 * far.len() >= group_size).then_some(Ailment::LinksAreSlow(*least))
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

    #[test]
    fn links_are_slow_only_if_no_majority_has_been_near_for_a_while() {
        let (start, ms) = (Time::now(), Duration::from_millis);
        let mut heard = Heard::default();
        let mut ailment_after = |member, at, round_trip| {
            heard.note_round_trip(member, start + ms(at)..start + ms(at + round_trip), ms(450));
            heard.own_link_ailment(3)
        };
        for (member, at) in [(1, 0), (2, 0), (1, 6000), (2, 1000)] {
            assert_eq!(ailment_after(member, at, 400), None);
        }
        assert_eq!(ailment_after(2, 6000, 300), Some(Ailment::LinksAreSlow(ms(300))));
        assert_eq!(ailment_after(2, 7000, 200), None);
        assert_eq!(ailment_after(2, 8000, 300), None);
    }
}
