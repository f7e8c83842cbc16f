//! Attempts that follow a failure, and nodes that lack what a run needs.

use muster_proto::v1::Cause;

use super::arrays::array;
use super::scheduling::single;
use super::*;

pub(super) fn retried_on_failure(retries: u32, spec: RunSpec) -> RunSpec {
    RunSpec { retries, retry_on: vec![Cause::Failure.into()], ..spec }
}

#[test]
fn the_pause_grows_while_attempts_fail_at_once() {
    for spec in [single(1.0, 0.0), array("1", 0)] {
        let mut world = World::new(0);
        world.add_node(1, 0, "a");
        let run = world.start(retried_on_failure(4, spec));
        let mut starts = Vec::new();
        for second in 0..20 {
            while world.nodes.values().any(|node| !node.processes.is_empty()) {
                starts.push(second);
                world.end_processes(|_| Some(3));
                world.settle();
            }
            world.wait(Duration::from_secs(1));
        }
        assert_eq!((starts, world.show(run).exit_code), (vec![0, 0, 1, 3, 7], Some(3)));
    }
}

#[test]
fn after_any_waits_for_the_last_attempt_and_then_starts() {
    let mut world = World::new(0);
    world.add_node(2, 0, "a");
    let first = world.start(retried_on_failure(1, single(1.0, 0.0)));
    let cleanup = world.start(RunSpec { after_any: vec![first.to_string()], ..single(1.0, 0.0) });
    for state in [RunState::Pending, RunState::Running] {
        world.end_processes(|_| Some(1));
        world.settle();
        assert_eq!(world.state_of(cleanup), state);
    }
}

#[test]
fn a_node_that_lacks_the_directory_is_passed_over_and_a_few_such_end_the_run() {
    for spec in [single(1.0, 0.0), spec(1.0, 0.0, 2, Strategy::Pack), array("1-9", 0)] {
        for (zones, exit_code) in [("bba", 0), ("bb", 126), ("bbbbbbbbb", 126)] {
            let mut world = World::new(0);
            // The fullest is tried first.
            zones
                .split_inclusive(|_| true)
                .for_each(|zone| _ = world.add_node(if zone == "a" { 3 } else { 2 }, 0, zone));
            let run = world.start(RunSpec { cwd: "a".into(), ..spec.clone() });
            (0..9).for_each(|_| world.finish(run));
            let shown = world.show(run);
            assert_eq!(shown.exit_code, Some(exit_code), "{shown:?}");
            assert!(!shown.avoided.is_empty() && (shown.avoided.len() <= 4 || spec.array.is_some()));
        }
    }
}

#[test]
fn a_gang_keeps_its_sound_nodes_from_others_and_replaces_the_suspect() {
    for has_spare in [true, false] {
        let mut world = World::new(0);
        (0..3).for_each(|_| _ = world.add_node(1, 0, "a"));
        let gang = world.start(retried_on_failure(1, spec(1.0, 0.0, 3, Strategy::Spread)));
        let before = world.show(gang).nodes;
        let spare = has_spare.then(|| world.add_node(1, 0, "b").to_string());
        let eager =
            RunSpec { owner: "newcomer".into(), labels: [("zone".into(), "a".into())].into(), ..single(1.0, 0.0) };
        world.start(eager);
        let culprit = world.run(gang).output_of(1, 0).unwrap().lease;
        world.nodes.values_mut().for_each(|node| node.is_wedged = !node.processes.contains_key(&culprit));
        world.end_processes(|_| Some(1));
        world.settle();
        world.nodes.values_mut().for_each(Node::mend);
        world.settle();

        let after = world.show(gang);
        assert_eq!(after.nodes, [before[0].clone(), spare.unwrap_or(before[1].clone()), before[2].clone()]);
        assert_eq!(after.earlier_attempts[0].message, "rank 1 exited with 1");
    }
}

#[test]
fn a_gang_whose_gpu_fails_preempts_for_one_node_and_names_the_device() {
    let mut world = World::new(0);
    (0..4).for_each(|_| _ = world.add_node(1, 1, "a"));
    let gang = world.start(RunSpec { retries: 1, priority: 1, ..spec(1.0, 1.0, 2, Strategy::Spread) });
    let others = [(); 2].map(|()| world.start(preemptible(single(1.0, 1.0))));
    let before = world.show(gang).nodes;
    world.break_gpus(NodeId::from_hex(&before[1]).unwrap(), &[0]);
    (0..2).for_each(|_| world.settle_stops());

    let after = world.show(gang);
    assert_eq!((after.attempt, &after.nodes[0]), (1, &before[0]));
    assert!(
        after.earlier_attempts[0].message.contains("GPU 0") && after.earlier_attempts[0].message.contains("Xid 79")
    );
    assert_eq!(others.map(|run| world.show(run).preemptions).iter().sum::<u32>(), 1);
}

#[test]
fn a_node_that_has_crashed_outranks_the_failure_of_its_neighbour_though_it_is_back_at_once() {
    let mut world = World::new(0);
    let [crashing, other] = [(); 2].map(|()| world.add_node(1, 0, "a"));
    let gang = world.start(RunSpec { retries: 1, ..spec(1.0, 0.0, 2, Strategy::Spread) });
    world.end_processes(|_| Some(1));
    world.deliver(Message::Report(other, world.report_of(other)));
    world.reboot(crashing);
    world.settle_stops();
    assert_eq!((world.state_of(gang), world.show(gang).attempt), (RunState::Running, 1));
}

#[test]
fn a_gang_keeps_no_node_through_a_pause_or_from_a_higher_priority() {
    let mut world = World::new(0);
    let [_, doomed] = [(); 2].map(|()| world.add_node(1, 0, "a"));
    let gang = world.start(retried_on_failure(9, spec(1.0, 0.0, 2, Strategy::Spread)));
    for _ in 0..2 {
        world.end_processes(|_| Some(1));
        world.settle();
    }
    let meanwhile = world.start(single(1.0, 0.0));
    assert!(world.is_running(meanwhile) && !world.is_running(gang));
    world.finish(meanwhile);

    world.wait(Duration::from_secs(1));
    world.gcs.turn(|runs, turn| runs.drain(doomed, turn.now, "", turn));
    world.settle_stops();
    let [equal, urgent] = [0, 1].map(|priority| world.start(RunSpec { priority, ..single(1.0, 0.0) }));
    assert_eq!([equal, urgent].map(|run| world.is_running(run)), [false, true]);
}
