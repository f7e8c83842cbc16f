//! Which node to poll, and when. Time and randomness are handed in, and nothing here waits.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::time::backoff;
use muster_common::{NodeId, Time};
use muster_proto::v1::{Death, FailedPoll};

use super::detector::{Detector, Failure, Rule};
use super::mass_failure::MassFailureGuard;
use super::slots::{Health, Next, Poll, Slots};
use super::stalls::StallClock;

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

struct Entry {
    policy: Policy,
    health: Health,
    /// Its place in the queue for its health. `None` while it has as many polls in flight as it may.
    due: Option<Time>,
    in_flight: Vec<Attempt>,
    unchanged: u32,
    /// A poke came while a poll was in flight, whose answer may predate the reason for it.
    poked: bool,
    detector: Detector,
}

pub struct Schedule {
    limits: Limits,
    window: usize,
    entries: BTreeMap<Target, Entry>,
    slots: Slots,
    attempts: Attempt,
    clock: StallClock,
    mass_failure: MassFailureGuard,
    rng: fastrand::Rng,
}

impl Schedule {
    pub fn new(limits: Limits, now: Time, seed: u64) -> Self {
        Self {
            limits,
            window: limits.fleet,
            entries: BTreeMap::new(),
            slots: Slots::default(),
            attempts: 0,
            clock: StallClock::new(now),
            mass_failure: MassFailureGuard::default(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// Returns false, and changes nothing, if the target is already there.
    pub fn add(&mut self, target: Target, policy: Policy, now: Time) -> bool {
        if self.entries.contains_key(&target) {
            return false;
        }
        let detector = Detector::new(policy.rule, self.observe(now));
        self.mass_failure.watch(target, &detector);
        let entry = Entry {
            policy,
            health: Health::Answering,
            due: None,
            in_flight: Vec::new(),
            unchanged: 0,
            poked: false,
            detector,
        };
        self.entries.insert(target, entry);
        self.requeue(target, Health::Answering, Some(now + policy.first_delay));
        true
    }

    /// Returns the polls to cancel. Their outcomes, should any still arrive, change nothing.
    pub fn remove(&mut self, target: Target) -> Vec<Attempt> {
        self.requeue(target, Health::Answering, None);
        let Some(entry) = self.entries.remove(&target) else { return Vec::new() };
        self.mass_failure.unwatch(target, &entry.detector);
        for attempt in &entry.in_flight {
            self.slots.end(*attempt);
        }
        entry.in_flight
    }

    pub fn poke(&mut self, target: Target, now: Time) {
        let Some(entry) = self.entries.get_mut(&target) else { return };
        entry.unchanged = 0;
        entry.poked = entry.due.is_none();
        let health = if entry.health == Health::Failing { Health::Doubtful } else { entry.health };
        let due = entry.due.map(|due| due.min(now));
        self.requeue(target, health, due);
    }

    /// Lets a failing node go before the others that are. Changes nothing for any other.
    pub fn favour(&mut self, target: Target) {
        if let Some(&Entry { health: Health::Failing, due, .. }) = self.entries.get(&target) {
            self.requeue(target, Health::Doubtful, due);
        }
    }

    /// Up by one while the GCS answers its callers in time, and down by a tenth when it does not.
    pub fn on_service_lag(&mut self, lag: Duration, now: Time) {
        self.clock.on_service_beat(now);
        let window = if lag <= self.limits.latency_objective { self.window + 1 } else { self.window * 9 / 10 };
        // Two, so that slow polls leave a slot to the others.
        self.window = window.max(2).min(self.limits.fleet);
    }

    /// Call it until it returns `None`, on each tick and after each outcome.
    pub fn next_action(&mut self, now: Time) -> Option<Action> {
        self.observe(now);
        Some(match self.slots.next(self.window, now)? {
            Next::Start(target) => self.start(target, now),
            Next::Abandon(attempt) => {
                self.on_outcome(attempt, Outcome::NotSent, now);
                Action::Abandon(attempt)
            }
        })
    }

    /// Returns the node's death, if this outcome settles it. The target is then removed.
    pub fn on_outcome(&mut self, attempt: Attempt, outcome: Outcome, now: Time) -> Option<Death> {
        let active = self.observe(now);
        let Poll { target, started_at, active_at_start, deadline, .. } = self.slots.end(attempt)?;
        let entry = self.entries.get_mut(&target).expect("a poll in flight has an entry");
        entry.in_flight.retain(|other| *other != attempt);
        let Policy { period, idle_period, .. } = entry.policy;
        // A poll that fell mostly within a stall of the GCS may have been answered unheard.
        let had_a_fair_chance =
            active - active_at_start >= deadline / 4 || now - started_at == active - active_at_start;

        self.mass_failure.unwatch(target, &entry.detector);
        let (health, delay, verdict) = match outcome {
            Outcome::Failed(failure) if had_a_fair_chance => {
                entry.detector.on_failure(failure, active, now);
                let verdict = entry.detector.verdict(active, now, self.mass_failure.leniency());
                let health = if entry.detector.failures() > 1 { Health::Failing } else { Health::Doubtful };
                (health, entry.detector.retry_delay(&entry.policy, active, &mut self.rng), verdict)
            }
            Outcome::Failed(_) | Outcome::NotSent if entry.health == Health::Failing => (Health::Failing, period, None),
            Outcome::Failed(_) | Outcome::NotSent => (Health::Doubtful, period, None),
            Outcome::Heard { ago } => {
                entry.detector.on_heard(active.saturating_sub(ago));
                (Health::Answering, idle_period, None)
            }
            Outcome::Changed | Outcome::Unchanged => {
                entry.detector.on_heard(active);
                entry.unchanged =
                    if matches!(outcome, Outcome::Changed) { 0 } else { entry.unchanged.saturating_add(1) };
                (Health::Answering, backoff(period, entry.unchanged, idle_period), None)
            }
        };
        self.mass_failure.watch(target, &entry.detector);

        let due = if std::mem::take(&mut entry.poked) { now } else { now + delay };
        if verdict.is_some() && self.mass_failure.permit_death(&entry.detector) {
            self.remove(target);
            return verdict;
        }
        self.requeue(target, health, Some(due));
        None
    }

    /// How long ticks may be skipped. Not at all with a poll in flight, whose end can make its node due at any time.
    pub fn idle_for(&self, now: Time) -> Duration {
        if self.in_flight() > 0 {
            return Duration::ZERO;
        }
        self.slots.next_due().map_or(Duration::MAX, |due| due - now)
    }

    pub fn targets_of(&self, node: NodeId) -> Vec<Target> {
        self.entries.range((node, Purpose::Liveness)..=(node, Purpose::Load)).map(|(target, _)| *target).collect()
    }

    pub fn window(&self) -> usize {
        self.window
    }

    pub fn in_flight(&self) -> usize {
        self.slots.in_flight()
    }

    pub fn silent(&self) -> usize {
        self.mass_failure.silent.len()
    }

    /// The nodes whose latest poll failed, with the evidence so far.
    pub fn silences(&self) -> impl Iterator<Item = (NodeId, &[FailedPoll])> {
        self.mass_failure.silent.iter().map(|target| (target.0, self.entries[target].detector.evidence()))
    }

    /// Empty unless the node is among the [`Schedule::silences`].
    pub fn failed_polls(&self, node: NodeId) -> &[FailedPoll] {
        let silent = self.entries.get(&(node, Purpose::Liveness)).filter(|entry| entry.detector.is_silent());
        silent.map_or(&[], |entry| entry.detector.evidence())
    }

    pub fn unexcused_silence(&mut self, node: NodeId, now: Time) -> Duration {
        let active = self.observe(now);
        match self.entries.get(&(node, Purpose::Liveness)) {
            Some(entry) if !self.deaths_are_slowed() => entry.detector.silence(active),
            _ => Duration::ZERO,
        }
    }

    pub fn deaths_are_slowed(&self) -> bool {
        self.mass_failure.is_slowed()
    }

    fn start(&mut self, target: Target, now: Time) -> Action {
        self.attempts += 1;
        let attempt = self.attempts;
        let active = self.observe(now);
        let entry = self.entries.get_mut(&target).expect("a queued target has an entry");
        entry.detector.excuse(now - entry.due.unwrap_or(now), active);
        entry.in_flight.push(attempt);
        let health = entry.health;
        let deadline = entry.detector.deadline(entry.policy.deadline, active);
        let overlap = (entry.in_flight.len() < self.limits.per_node).then_some(now + entry.policy.period);
        self.slots.begin(attempt, Poll { target, health, started_at: now, active_at_start: active, deadline });
        self.requeue(target, health, overlap);
        Action::Start { attempt, target, deadline }
    }

    /// Returns the active time.
    fn observe(&mut self, now: Time) -> Duration {
        let active = self.clock.observe(now);
        self.mass_failure.observe(active);
        active
    }

    fn requeue(&mut self, target: Target, health: Health, due: Option<Time>) {
        let Some(entry) = self.entries.get_mut(&target) else { return };
        if let Some(old) = entry.due {
            self.slots.waiting(entry.health).remove(&(old, target));
        }
        entry.health = health;
        entry.due = due;
        if let Some(due) = due {
            self.slots.waiting(health).insert((due, target));
        }
    }

    pub fn check_invariants(&self) {
        assert!(self.in_flight() <= self.limits.fleet && self.window <= self.limits.fleet);
        for (target, entry) in &self.entries {
            assert!(entry.in_flight.len() <= self.limits.per_node);
            assert_eq!(entry.due.is_some(), entry.in_flight.len() < self.limits.per_node, "{target:?} is stranded");
            assert!(entry.due.is_none_or(|due| self.slots.is_waiting(entry.health, due, *target)));
        }
        let entries = || self.entries.values();
        assert_eq!(self.in_flight(), entries().map(|entry| entry.in_flight.len()).sum::<usize>());
        assert_eq!(self.slots.count_waiting(), entries().filter(|entry| entry.due.is_some()).count());
        assert_eq!(self.silent(), entries().filter(|entry| entry.detector.is_silent()).count());
    }
}
