//! Which node to poll, and when. Time and randomness are handed in, and nothing here waits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_common::time::backoff;
use muster_common::{NodeId, Time};
use muster_proto::v1::{Death, FailedPoll};

use super::detector::{Detector, Failure, Rule};
use super::stalls::Vigilance;

/// A poll that takes longer moves its node to the slow lane.
const SLOW: Duration = Duration::from_millis(250);
/// The slow lane gets one slot in this many.
const SLOW_SHARE: usize = 4;

/// Which of a node's calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Purpose {
    /// The one that shows whether the node lives: a report, or a health check.
    Liveness,
    Load,
}

pub type Target = (NodeId, Purpose);
/// Numbers the polls in the order in which they start.
pub type Attempt = u64;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub per_node: usize,
    pub fleet: usize,
    /// The window shrinks while calls to the GCS wait longer than this.
    pub latency_objective: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub first_delay: Duration,
    pub period: Duration,
    /// The period doubles up to this while the node is unchanged.
    pub idle_period: Duration,
    pub deadline: Duration,
    pub rule: Rule,
}

#[derive(Clone, Debug)]
pub enum Outcome {
    Changed,
    Unchanged,
    /// No poll was needed, since the node spoke of its own accord this long ago.
    Heard {
        ago: Duration,
    },
    Failed(Failure),
    /// The GCS could not send the poll, which says nothing about the node.
    NotSent,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Start {
        attempt: Attempt,
        target: Target,
        deadline: Duration,
    },
    /// Drop this poll; a healthy node needs its slot.
    Abandon(Attempt),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lane {
    Healthy,
    Slow,
}

struct Entry {
    policy: Policy,
    lane: Lane,
    /// Its place in its lane's queue. `None` while it has as many polls in flight as it may.
    due: Option<Time>,
    in_flight: Vec<Attempt>,
    unchanged: u32,
    /// A poke came while a poll was in flight, whose answer may predate the reason for it.
    poked: bool,
    detector: Detector,
}

struct Poll {
    target: Target,
    started: Time,
    stalls_at_start: u64,
}

#[derive(Default)]
struct Queue {
    waiting: BTreeSet<(Time, Target)>,
    in_flight: BTreeMap<Attempt, Poll>,
}

impl Queue {
    fn first_due(&self, now: Time) -> Option<Target> {
        self.waiting.first().filter(|(due, _)| *due <= now).map(|(_, target)| *target)
    }
}

pub struct Schedule {
    limits: Limits,
    window: usize,
    entries: BTreeMap<Target, Entry>,
    /// Indexed by [`Lane`].
    lanes: [Queue; 2],
    attempts: Attempt,
    vigilance: Vigilance,
    rng: fastrand::Rng,
}

impl Schedule {
    pub fn new(limits: Limits, now: Time, seed: u64) -> Self {
        Self {
            limits,
            window: limits.fleet,
            entries: BTreeMap::new(),
            lanes: Default::default(),
            attempts: 0,
            vigilance: Vigilance::new(now),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// Returns false, and changes nothing, if the target is already there.
    pub fn add(&mut self, target: Target, policy: Policy, now: Time) -> bool {
        if self.entries.contains_key(&target) {
            return false;
        }
        let detector = Detector::new(policy.rule, self.vigilance.observe(now));
        self.vigilance.watch(&detector);
        let entry = Entry {
            policy,
            lane: Lane::Healthy,
            due: None,
            in_flight: Vec::new(),
            unchanged: 0,
            poked: false,
            detector,
        };
        self.entries.insert(target, entry);
        self.requeue(target, Lane::Healthy, Some(now + policy.first_delay));
        true
    }

    /// Returns the polls to cancel. Their outcomes, should any still arrive, change nothing.
    pub fn remove(&mut self, target: Target) -> Vec<Attempt> {
        self.requeue(target, Lane::Healthy, None);
        let Some(entry) = self.entries.remove(&target) else { return Vec::new() };
        self.vigilance.unwatch(&entry.detector);
        for attempt in &entry.in_flight {
            self.take_poll(*attempt);
        }
        entry.in_flight
    }

    pub fn poke(&mut self, target: Target, now: Time) {
        let Some(entry) = self.entries.get_mut(&target) else { return };
        entry.unchanged = 0;
        entry.poked = entry.due.is_none();
        let lane = entry.lane;
        let due = entry.due.map(|due| due.min(now));
        self.requeue(target, lane, due);
    }

    /// Up by one while the GCS answers its callers in time, and down by a tenth when it does not.
    pub fn on_service_lag(&mut self, lag: Duration, now: Time) {
        self.vigilance.on_service_beat(now);
        let window = if lag <= self.limits.latency_objective { self.window + 1 } else { self.window * 9 / 10 };
        // Two, so that each lane keeps a slot.
        self.window = window.max(2).min(self.limits.fleet);
    }

    /// Call it until it returns `None`, on each tick and after each outcome.
    pub fn next_action(&mut self, now: Time) -> Option<Action> {
        self.vigilance.observe(now);
        self.demote_slow_polls(now);
        let [healthy, slow] = &self.lanes;
        let share = (self.window / SLOW_SHARE).max(1);
        if self.in_flight() < self.window {
            let slow_turn = slow.first_due(now).filter(|_| slow.in_flight.len() < share);
            return slow_turn.or(healthy.first_due(now)).map(|target| self.start(target, now));
        }
        // Many nodes can hang at once, while their polls still count as healthy.
        healthy.first_due(now).filter(|_| slow.in_flight.len() > share)?;
        let newest = *slow.in_flight.keys().next_back()?;
        self.on_outcome(newest, Outcome::NotSent, now);
        Some(Action::Abandon(newest))
    }

    /// Returns the node's death, if this outcome settles it. The target is then removed.
    pub fn on_outcome(&mut self, attempt: Attempt, outcome: Outcome, now: Time) -> Option<Death> {
        let awake = self.vigilance.observe(now);
        let Poll { target, started, stalls_at_start } = self.take_poll(attempt)?;
        let entry = self.entries.get_mut(&target).expect("a poll in flight has an entry");
        entry.in_flight.retain(|other| *other != attempt);
        let Policy { period, idle_period, .. } = entry.policy;
        let by_speed = if now - started < SLOW { Lane::Healthy } else { Lane::Slow };

        self.vigilance.unwatch(&entry.detector);
        let (lane, delay, verdict) = match outcome {
            Outcome::Failed(failure) if stalls_at_start == self.vigilance.stalls => {
                entry.detector.on_failure(failure, awake, now);
                let verdict = entry.detector.verdict(awake, now, self.vigilance.leniency());
                (Lane::Slow, entry.detector.retry_delay(&entry.policy, awake, &mut self.rng), verdict)
            }
            Outcome::Failed(_) | Outcome::NotSent => (by_speed, period, None),
            Outcome::Heard { ago } => {
                entry.detector.on_heard(awake.saturating_sub(ago));
                (by_speed, idle_period, None)
            }
            Outcome::Changed | Outcome::Unchanged => {
                entry.detector.on_heard(awake);
                entry.unchanged =
                    if matches!(outcome, Outcome::Changed) { 0 } else { entry.unchanged.saturating_add(1) };
                (by_speed, backoff(period, entry.unchanged, idle_period), None)
            }
        };
        self.vigilance.watch(&entry.detector);

        let due = if std::mem::take(&mut entry.poked) { now } else { now + delay };
        if verdict.is_some() && self.vigilance.permit_death(&entry.detector) {
            self.remove(target);
            return verdict;
        }
        self.requeue(target, lane, Some(due));
        None
    }

    /// How long ticks may be skipped. Not at all with a poll in flight, whose end can make its node due at any time.
    pub fn idle_for(&self, now: Time) -> Duration {
        if self.in_flight() > 0 {
            return Duration::ZERO;
        }
        let dues = self.lanes.iter().filter_map(|lane| lane.waiting.first()).map(|(due, _)| *due);
        dues.min().map_or(Duration::MAX, |due| due - now)
    }

    pub fn targets_of(&self, node: NodeId) -> Vec<Target> {
        self.entries.range((node, Purpose::Liveness)..=(node, Purpose::Load)).map(|(target, _)| *target).collect()
    }

    pub fn window(&self) -> usize {
        self.window
    }

    pub fn in_flight(&self) -> usize {
        self.lanes.iter().map(|lane| lane.in_flight.len()).sum()
    }

    pub fn silent(&self) -> usize {
        self.vigilance.silent
    }

    /// The nodes whose latest poll failed, with the evidence so far.
    pub fn silences(&self) -> impl Iterator<Item = (NodeId, &[FailedPoll])> {
        let silent = self.entries.iter().filter(|(_, entry)| entry.detector.is_silent());
        silent.map(|((node, _), entry)| (*node, entry.detector.evidence()))
    }

    /// Empty unless the node is among the [`Schedule::silences`].
    pub fn failed_polls(&self, node: NodeId) -> &[FailedPoll] {
        let silent = self.entries.get(&(node, Purpose::Liveness)).filter(|entry| entry.detector.is_silent());
        silent.map_or(&[], |entry| entry.detector.evidence())
    }

    pub fn deaths_are_slowed(&self) -> bool {
        self.vigilance.is_slowed()
    }

    fn start(&mut self, target: Target, now: Time) -> Action {
        self.attempts += 1;
        let attempt = self.attempts;
        let awake = self.vigilance.observe(now);
        let entry = self.entries.get_mut(&target).expect("a queued target has an entry");
        entry.detector.excuse(now - entry.due.unwrap_or(now), awake);
        entry.in_flight.push(attempt);
        let lane = entry.lane;
        let deadline = entry.detector.deadline(entry.policy.deadline, awake);
        let overlap = (entry.in_flight.len() < self.limits.per_node).then_some(now + entry.policy.period);
        let poll = Poll { target, started: now, stalls_at_start: self.vigilance.stalls };
        self.lanes[lane as usize].in_flight.insert(attempt, poll);
        self.requeue(target, lane, overlap);
        Action::Start { attempt, target, deadline }
    }

    fn demote_slow_polls(&mut self, now: Time) {
        let [healthy, slow] = &mut self.lanes;
        while let Some(oldest) = healthy.in_flight.first_entry().filter(|poll| now - poll.get().started >= SLOW) {
            let (attempt, poll) = oldest.remove_entry();
            slow.in_flight.insert(attempt, poll);
        }
    }

    fn take_poll(&mut self, attempt: Attempt) -> Option<Poll> {
        self.lanes.iter_mut().find_map(|lane| lane.in_flight.remove(&attempt))
    }

    fn requeue(&mut self, target: Target, lane: Lane, due: Option<Time>) {
        let Some(entry) = self.entries.get_mut(&target) else { return };
        if let Some(old) = entry.due {
            self.lanes[entry.lane as usize].waiting.remove(&(old, target));
        }
        entry.lane = lane;
        entry.due = due;
        self.lanes[lane as usize].waiting.extend(due.map(|due| (due, target)));
    }

    pub fn check_invariants(&self) {
        assert!(self.in_flight() <= self.limits.fleet && self.window <= self.limits.fleet);
        for (target, entry) in &self.entries {
            assert!(entry.in_flight.len() <= self.limits.per_node);
            assert_eq!(entry.due.is_some(), entry.in_flight.len() < self.limits.per_node, "{target:?} is stranded");
            assert!(entry.due.is_none_or(|due| self.lanes[entry.lane as usize].waiting.contains(&(due, *target))));
        }
        let entries = || self.entries.values();
        assert_eq!(self.in_flight(), entries().map(|entry| entry.in_flight.len()).sum::<usize>());
        let queued = self.lanes.iter().map(|lane| lane.waiting.len()).sum::<usize>();
        assert_eq!(queued, entries().filter(|entry| entry.due.is_some()).count());
        assert_eq!(self.silent(), self.silences().count());
    }
}
