//! The schedule and the failure detector, on a clock that the tests turn.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::id::Id;
use muster_common::{NodeId, Time};
use muster_proto::v1::{Death, DeathCause};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const TICK: Duration = Duration::from_millis(10);

const POLICY: Policy = Policy {
    first_delay: Duration::ZERO,
    period: Duration::from_millis(100),
    idle_period: Duration::from_secs(1),
    deadline: Duration::from_secs(2),
    rule: Rule::Silence(Duration::from_secs(10)),
};

fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

fn target(number: u16) -> Target {
    let mut id: NodeId = Id([0; 28]);
    id.0[..2].copy_from_slice(&number.to_be_bytes());
    (id, Purpose::Liveness)
}

fn failure(is_gone: bool) -> Outcome {
    Outcome::Failed(Failure { is_gone, error: if is_gone { "refused" } else { "timed out" }.into() })
}

#[derive(Clone, Copy, PartialEq)]
enum Node {
    Busy,
    Idle,
    Hung,
    Crashed,
    /// Changes, and takes this long to answer.
    Slow(Duration),
}

/// A fleet under a schedule. Times are in ms from the start.
struct Rig {
    schedule: Schedule,
    now: Time,
    nodes: BTreeMap<Target, Node>,
    /// When each poll ends, and how.
    in_flight: BTreeMap<Attempt, (Time, Target, Outcome)>,
    starts: BTreeMap<Target, Vec<u64>>,
    deaths: BTreeMap<Target, Death>,
}

impl Rig {
    fn new(per_node: usize, fleet: usize, policy: Policy, nodes: impl IntoIterator<Item = Node>) -> Self {
        let mut schedule = Schedule::new(Limits { per_node, fleet, latency_objective: ms(10) }, Time::default(), 1);
        let nodes = BTreeMap::from_iter((0..).map(target).zip(nodes));
        nodes.keys().for_each(|target| assert!(schedule.add(*target, policy, Time::default())));
        Self {
            schedule,
            now: Time::default(),
            nodes,
            in_flight: BTreeMap::new(),
            starts: BTreeMap::new(),
            deaths: BTreeMap::new(),
        }
    }

    fn of(nodes: impl IntoIterator<Item = Node>) -> Self {
        Self::new(1, 100, POLICY, nodes)
    }

    fn run(&mut self, milliseconds: u64) -> &mut Self {
        for _ in 0..milliseconds / 10 {
            self.schedule.on_service_lag(Duration::ZERO, self.now);
            self.start_due();
            while let Some(attempt) =
                self.in_flight.iter().find(|(_, (end, ..))| *end <= self.now).map(|(attempt, _)| *attempt)
            {
                let (_, target, outcome) = self.in_flight.remove(&attempt).unwrap();
                self.deaths.extend(self.schedule.on_outcome(attempt, outcome, self.now).map(|death| (target, death)));
                self.start_due();
            }
            self.now += TICK;
        }
        self.schedule.check_invariants();
        self
    }

    fn start_due(&mut self) {
        while let Some(action) = self.schedule.next_action(self.now) {
            match action {
                Action::Abandon(attempt) => _ = self.in_flight.remove(&attempt).unwrap(),
                Action::Start { attempt, target, deadline } => {
                    let (takes, outcome) = match self.nodes[&target] {
                        Node::Busy => (Duration::ZERO, Outcome::Changed),
                        Node::Idle => (Duration::ZERO, Outcome::Unchanged),
                        Node::Hung => (deadline, failure(false)),
                        Node::Crashed => (Duration::ZERO, failure(true)),
                        Node::Slow(takes) => (takes, Outcome::Changed),
                    };
                    self.in_flight.insert(attempt, (self.now + takes, target, outcome));
                    self.starts.entry(target).or_default().push(self.now.unix_ms());
                }
            }
        }
    }

    fn set(&mut self, numbers: impl IntoIterator<Item = u16>, node: Node) -> &mut Self {
        self.nodes.extend(numbers.into_iter().map(|number| (target(number), node)));
        self
    }

    fn starts(&self, number: u16) -> &[u64] {
        self.starts.get(&target(number)).map_or(&[], |starts| starts)
    }
}

#[test]
fn a_node_is_polled_at_once_and_then_a_period_after_each_poll_ended() {
    assert_eq!(Rig::of([Node::Slow(ms(30))]).run(300).starts(0), [0, 130, 260]);
}

#[test]
fn no_tick_is_skipped_while_a_poll_is_in_flight() {
    let mut rig = Rig::of([Node::Slow(ms(30))]);
    assert_eq!(rig.run(20).schedule.idle_for(Time::from_unix_ms(20)), Duration::ZERO);
    assert_eq!(rig.run(20).schedule.idle_for(Time::from_unix_ms(40)), ms(90));
}

#[test]
fn the_limit_for_one_node_holds_however_slow_it_is() {
    assert_eq!(Rig::new(1, 100, POLICY, [Node::Slow(ms(900))]).run(500).starts(0), [0]);
    assert_eq!(Rig::new(3, 100, POLICY, [Node::Slow(ms(900))]).run(500).starts(0), [0, 100, 200]);
}

#[test]
fn the_limit_for_the_fleet_holds_and_a_freed_slot_is_refilled_at_once() {
    let mut rig = Rig::new(1, 2, POLICY, [Node::Slow(ms(20)); 5]);
    rig.run(50);
    assert_eq!([0, 1, 2, 3, 4].map(|node| rig.starts(node)[0]), [0, 0, 20, 20, 40]);
}

#[test]
fn the_window_falls_by_a_tenth_and_rises_by_one() {
    let Rig { mut schedule, now, .. } = Rig::of([]);
    let mut after = |lag| {
        schedule.on_service_lag(ms(lag), now);
        schedule.window()
    };
    assert_eq!([after(1), after(50), after(50), after(1), after(1)], [100, 90, 81, 82, 83]);
    assert_eq!((0..100).map(|_| after(50)).last(), Some(2));
}

#[test]
fn an_unchanged_node_is_asked_less_often_until_it_is_poked() {
    let mut rig = Rig::of([Node::Idle]);
    assert_eq!(rig.run(3500).starts(0), [0, 200, 600, 1400, 2400, 3400]);
    rig.schedule.poke(target(0), rig.now);
    assert_eq!(rig.run(300).starts(0)[6..], [3500, 3700]);
}

#[test]
fn a_poke_during_a_poll_is_not_lost() {
    let mut rig = Rig::of([Node::Slow(ms(50))]);
    rig.run(20).schedule.poke(target(0), Time::from_unix_ms(20));
    assert_eq!(rig.run(60).starts(0), [0, 50]);
}

#[test]
fn the_tick_retries_failures_with_growing_jittered_pauses() {
    let mut rig = Rig::new(1, 100, Policy { deadline: Duration::ZERO, rule: Rule::Never, ..POLICY }, [Node::Hung; 8]);
    rig.run(4000);
    let pauses = |node| Vec::from_iter(rig.starts(node).windows(2).map(|pair| pair[1] - pair[0]));
    for (pause, nominal) in (0..8).flat_map(|node| pauses(node).into_iter().zip([200, 400, 800, 1000, 1000])) {
        assert!((nominal * 3 / 4..=nominal + 10).contains(&pause), "{pause} ms for {nominal}");
    }
    assert!(pauses(0).len() >= 5 && pauses(0) != pauses(1));
}

#[test]
fn removal_during_a_poll_cancels_it_and_its_late_reply_changes_nothing() {
    let mut rig = Rig::of([Node::Slow(ms(50))]);
    assert_eq!(rig.run(20).schedule.remove(target(0)), [1]);
    assert_eq!(rig.schedule.in_flight(), 0);
    assert_eq!(rig.run(5000).starts(0), [0]);
    assert_eq!(rig.schedule.idle_for(rig.now), Duration::MAX);
}

#[test]
fn a_reply_from_before_a_node_was_added_again_is_ignored() {
    let mut rig = Rig::of([Node::Hung]);
    rig.run(20).schedule.remove(target(0));
    rig.schedule.add(target(0), POLICY, rig.now);
    rig.set([0], Node::Busy).run(3000);
    assert_eq!((rig.schedule.silent(), rig.starts(0).len()), (0, 31));
}

#[test]
fn a_node_added_twice_is_polled_once() {
    let mut rig = Rig::of([Node::Busy]);
    assert!(!rig.run(50).schedule.add(target(0), POLICY, Time::from_unix_ms(50)));
    assert_eq!(rig.run(200).starts(0), [0, 100, 200]);
}

#[test]
fn hung_nodes_hold_only_their_share_of_the_slots() {
    let mut rig = Rig::new(1, 20, POLICY, [Node::Busy; 101]);
    rig.run(200).set(0..100, Node::Hung).run(4000);
    assert_eq!(rig.schedule.in_flight(), 5);
    let longest_wait = rig.starts(100).windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
    assert!(longest_wait < 2000, "the healthy node waited {longest_wait} ms");
    let before = rig.starts(100).len();
    assert_eq!(rig.run(1000).starts(100).len(), before + 10);
}

#[test]
fn a_silent_node_dies_on_time_with_its_evidence() {
    let mut rig = Rig::of([Node::Busy; 2]);
    let death = &rig.run(1010).set([0], Node::Hung).run(20_000).deaths[&target(0)];
    assert!((11_000..=11_500).contains(&death.died_at_ms), "{death:?}");
    assert_eq!(
        (death.cause(), death.evidence[0].failed_at_ms, &*death.evidence[0].error),
        (DeathCause::Silent, 3100, "timed out")
    );
    assert_eq!((rig.deaths.len(), rig.starts(0).last() < Some(&11_500)), (1, true));
}

#[test]
fn a_crash_is_told_from_a_hang_and_found_sooner() {
    for rule in [POLICY.rule, Rule::FailureThreshold(5)] {
        let mut rig = Rig::new(1, 100, Policy { rule, ..POLICY }, [Node::Crashed]);
        let death = &rig.run(10_000).deaths[&target(0)];
        assert!(death.cause() == DeathCause::Crashed && (3000..=3500).contains(&death.died_at_ms), "{death:?}");
    }
}

#[test]
fn exact_settings_are_followed_whatever_the_evidence_and_the_fleet() {
    let policy = Policy {
        first_delay: ms(500),
        period: ms(3000),
        idle_period: ms(3000),
        rule: Rule::ExactFailureThreshold(4),
        ..POLICY
    };
    let mut rig = Rig::new(1, 100, policy, [Node::Crashed; 10]);
    assert_eq!(Vec::from_iter(rig.run(20_000).deaths.values().map(|death| death.died_at_ms)), [9500; 10]);
}

#[test]
fn a_pause_of_the_gcs_counts_against_no_node() {
    let mut rig = Rig::of([Node::Busy]);
    rig.run(100).set([0], Node::Hung).run(3000).now += ms(60_000);
    assert!(rig.run(4000).set([0], Node::Busy).run(20_000).deaths.is_empty());
}

#[test]
fn regular_stalls_of_the_gcs_hide_no_hung_node() {
    for rule in [POLICY.rule, Rule::FailureThreshold(5)] {
        let mut rig = Rig::new(1, 100, Policy { rule, ..POLICY }, [Node::Hung, Node::Slow(ms(300))]);
        for _ in 0..12 {
            rig.run(1200).now += ms(600);
        }
        assert_eq!(Vec::from_iter(rig.deaths.keys()), [&target(0)]);
    }
}

#[test]
fn a_thousand_hung_nodes_keep_no_other_nodes_report_old() {
    let policy = Policy { rule: Rule::Never, ..POLICY };
    let mut rig = Rig::new(1, 100, policy, [Node::Hung; 1000].into_iter().chain([Node::Slow(ms(300)), Node::Busy]));
    rig.run(400_000).starts.clear();
    // One is always slow, and the other misses a poll.
    rig.set([1001], Node::Hung).run(500).set([1001], Node::Busy).run(20_000);
    for node in [1000, 1001] {
        let longest_wait = rig.starts(node).windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
        assert!(longest_wait < 4500 && rig.starts(node).len() > 30, "node {node} waited {longest_wait} ms");
    }
}

#[test]
fn waiting_for_a_slot_counts_against_no_node() {
    // Each round of the fleet takes 20 s, twice the time-out.
    let mut rig = Rig::new(1, 2, POLICY, [Node::Slow(ms(200)); 200]);
    rig.run(10_000).set([199], Node::Hung);
    while rig.starts(199).len() < 2 {
        rig.run(10);
    }
    assert!(rig.set([199], Node::Busy).run(30_000).deaths.is_empty());
}

#[test]
fn a_mass_silence_slows_deaths_and_its_healing_kills_nobody() {
    let mut rig = Rig::of([Node::Busy; 30]);
    assert!(rig.run(100).set(0..20, Node::Hung).run(25_000).deaths.is_empty() && rig.schedule.deaths_are_slowed());
    assert!(rig.set(0..20, Node::Busy).run(15_000).deaths.is_empty() && !rig.schedule.deaths_are_slowed());

    let died = rig.set(0..20, Node::Hung).run(36_000).deaths.len();
    assert!((1..=6).contains(&died), "{died} died in the first six seconds");
    assert_eq!(rig.run(60_000).deaths.len(), 20);
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_order_of_events_keeps_the_limits_and_strands_no_node(
        per_node in 1..4usize,
        fleet in 1..12usize,
        events in prop::collection::vec((0..9, 0..16u16, 0..400u64), 1..120),
    ) {
        let mut rig = Rig::new(per_node, fleet, POLICY, [Node::Busy; 16]);
        for (kind, number, amount) in events {
            let now = rig.now;
            match kind {
                0 => _ = rig.schedule.add(target(number), POLICY, now),
                1 => _ = rig.schedule.remove(target(number)),
                2 => rig.schedule.poke(target(number), now),
                3 => _ = rig.set([number], [Node::Idle, Node::Hung, Node::Crashed, Node::Slow(ms(amount))][amount as usize % 4]),
                4 => rig.schedule.on_service_lag(ms(amount), now),
                5 => rig.now += ms(10 * amount),
                // An outcome for a poll that has ended, or was never started.
                6 if !rig.in_flight.contains_key(&amount) => prop_assert_eq!(rig.schedule.on_outcome(amount, failure(true), now), None),
                _ => _ = rig.run(amount),
            }
            rig.schedule.check_invariants();
        }
        rig.set(0..16, Node::Busy).run(3000).starts.clear();
        rig.run(200);
        for number in (0..16).filter(|number| !rig.schedule.targets_of(target(*number).0).is_empty()) {
            prop_assert!(!rig.starts(number).is_empty(), "node {} is no longer polled", number);
        }
        prop_assert_eq!(rig.schedule.silent(), 0);
    }
}
