//! Who is stopped for whom.

use super::arrays::array;
use super::scheduling::single;
use super::*;

impl World {
    pub(super) fn stopping(&self) -> Vec<RunId> {
        let processes = self.nodes.values().flat_map(|node| node.processes.values());
        Vec::from_iter(BTreeSet::from_iter(processes.filter(|it| it.is_stopping).map(|it| it.run)))
    }

    fn start_a_minute_apart<const N: usize>(&mut self, specs: [RunSpec; N]) -> [RunId; N] {
        specs.map(|spec| {
            let run = self.start(spec);
            self.wait(MINUTE);
            run
        })
    }
}

pub(super) fn urgent(spec: RunSpec) -> RunSpec {
    RunSpec { priority: 10, ..spec }
}

#[test]
fn the_fewest_are_stopped_and_of_those_the_ones_that_have_done_least() {
    for (cpus, victims) in [(1.0, &[3][..]), (2.0, &[1]), (4.0, &[0]), (5.0, &[0, 3])] {
        let mut world = World::new(0);
        world.add_node(8, 0, "a");
        let runs = world.start_a_minute_apart([4.0, 2.0, 1.0, 1.0].map(|cpus| preemptible(single(cpus, 0.0))));
        let run = world.start(urgent(single(cpus, 0.0)));
        assert_eq!(BTreeSet::from_iter(world.stopping()), victims.iter().map(|victim| runs[*victim]).collect());
        world.settle();
        assert!(world.is_running(run));
    }
}

#[test]
fn nothing_is_stopped_without_consent_for_an_equal_or_in_vain() {
    let mut world = World::new(0);
    world.add_node(4, 0, "a");
    world.start_a_minute_apart([single(2.0, 0.0), preemptible(single(2.0, 0.0))]);
    world.start_a_minute_apart([
        urgent(single(3.0, 0.0)),
        single(1.0, 0.0),
        urgent(spec(1.0, 0.0, 2, Strategy::StrictSpread)),
    ]);
    assert!(world.stopping().is_empty() && world.told.values().all(|run| run.preemptions == 0));
}

#[test]
fn a_victim_is_warned_and_keeps_its_id_its_place_and_its_retries() {
    let mut world = World::new(0);
    world.add_node(1, 0, "a");
    let [victim, later] = world.start_a_minute_apart([(); 2].map(|()| preemptible(single(1.0, 0.0))));
    let run = world.start(urgent(single(1.0, 0.0)));
    assert!(world.nodes.values().flat_map(|node| node.processes.values()).all(|process| process.is_warned));
    // It has saved, and says that all is well.
    world.finish(victim);
    assert!(world.is_running(run));
    world.finish(run);
    let shown = world.show(victim);
    assert_eq!((shown.state(), shown.attempt, shown.preemptions), (RunState::Running, 1, 1));
    assert_eq!((shown.earlier_attempts[0].cause(), world.state_of(later)), (v1::Cause::Preempted, RunState::Pending));
}

#[test]
fn what_is_freed_is_kept_until_the_last_victim_has_gone_even_across_a_restart() {
    for crashes in [false, true] {
        let mut world = World::new(0);
        for _ in 0..2 {
            world.add_node(1, 0, "a");
        }
        let [quick, slow] = world.start_a_minute_apart([(); 2].map(|()| preemptible(single(1.0, 0.0))));
        let gang = world.start(urgent(spec(1.0, 0.0, 2, Strategy::StrictSpread)));
        if crashes {
            world.nodes.values_mut().for_each(|node| node.is_wedged = true);
            world.crash();
            (0..2).for_each(|_| world.wait(Duration::from_secs(1)));
        }
        world.nodes.values_mut().for_each(|node| node.is_wedged = node.processes.values().any(|it| it.run == slow));
        world.settle_stops();
        world.wait(Duration::from_secs(2));
        assert_eq!(world.why(quick).held_for, gang.to_string());
        world.nodes.values_mut().for_each(Node::mend);
        world.settle_stops();
        assert!(world.is_running(gang));
    }
}

#[test]
fn an_array_loses_only_the_tasks_that_are_stopped_and_one_that_is_urgent_gets_all_its_places_at_once() {
    let mut world = World::new(0);
    world.add_node(4, 0, "a");
    let sweep = world.start(preemptible(array("1-6", 0)));
    world.start(urgent(array("11-13", 0)));
    world.settle();
    assert_eq!(world.running_tasks().iter().filter(|task| **task > 10).count(), 3);
    world.work(|_| Some(0));
    assert_eq!((world.state_of(sweep), world.show(sweep).preemptions), (RunState::Succeeded, 3));
    assert_eq!(world.tasks(sweep).iter().map(|task| task.attempt).sum::<u32>(), 3);
}

#[test]
fn one_gang_is_stopped_where_one_will_do() {
    let mut world = World::new(0);
    for _ in 0..4 {
        world.add_node(1, 0, "a");
    }
    let [_, younger] = world.start_a_minute_apart([(); 2].map(|()| preemptible(spec(1.0, 0.0, 2, Strategy::Spread))));
    world.start(urgent(spec(1.0, 0.0, 2, Strategy::Spread)));
    assert_eq!(world.stopping(), [younger]);
}

#[test]
fn a_drain_warns_ahead_and_costs_preemptible_work_no_retry() {
    let mut world = World::new(0);
    let node = world.add_node(3, 0, "a");
    let warned = RunSpec { warning: Some(v1::Warning { signal: 10, before_ms: 60_000 }), ..single(1.0, 0.0) };
    let [patient, saving, lent] =
        [warned.clone(), RunSpec { retries: 1, ..warned.clone() }, preemptible(warned)].map(|spec| world.start(spec));
    world.gcs.turn(|runs, turn| runs.drain(node, turn.now + 5 * MINUTE, "", turn));
    world.wait(3 * MINUTE);
    assert!(world.nodes[&node].processes.values().all(|process| !process.is_warned));
    world.wait(MINUTE);
    assert!(world.nodes[&node].processes.values().all(|process| process.is_warned));
    assert_eq!(world.stopping(), [lent]);
    world.end_processes(|process| (process.run == saving).then_some(1));
    world.wait(MINUTE);
    world.settle();
    assert_eq!(
        [patient, saving, lent].map(|run| world.state_of(run)),
        [RunState::Lost, RunState::Pending, RunState::Pending]
    );
}

#[test]
fn one_large_victim_makes_room_for_a_gang_and_does_not_then_expire() {
    let mut world = World::new(0);
    world.add_node(8, 0, "a");
    let impatient = |cpus| RunSpec { deadline_ms: Some(1000), ..preemptible(single(cpus, 0.0)) };
    let [large, ..] = world.start_a_minute_apart([4.0, 1.0, 1.0, 1.0, 1.0].map(impatient));
    world.start(urgent(spec(1.0, 0.0, 4, Strategy::Pack)));
    assert_eq!(world.stopping(), [large]);
    world.settle();
    world.wait(MINUTE);
    assert_eq!(world.state_of(large), RunState::Pending);
}
