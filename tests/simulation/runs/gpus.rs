//! Packing GPUs, setting them aside, and black holes.

use super::arrays::array;
use super::retries::retried_on_failure;
use super::scheduling::single;
use super::*;
use crate::for_each_seed;

impl World {
    fn devices_of(&self, run: RunId) -> Vec<u32> {
        self.show(run).gpu_devices.iter().map(|gpu| gpu.index).collect()
    }

    /// A task that `fails`, given its node and its process, does so at once. Others take a second.
    fn sweep(&mut self, run: RunId, fails: impl Fn(&NodeId, &node::Process) -> bool) -> v1::Run {
        for _ in 0..10_000 {
            let all =
                self.nodes.iter().flat_map(|(id, node)| node.processes.values().map(move |process| (id, process)));
            let failing =
                BTreeSet::from_iter(all.filter(|(id, process)| fails(id, process)).map(|(_, process)| process.task));
            if failing.is_empty() {
                self.gcs.pass(Duration::from_secs(1));
            }
            self.end_processes(|process| {
                failing.contains(&process.task).then_some(1).or(failing.is_empty().then_some(0))
            });
            self.come_to_rest();
            if self.state_of(run).is_final() {
                self.check();
                return self.show(run);
            }
        }
        panic!("it does not end: {}", self.why(run).summary);
    }
}

fn on_a_gpu(tasks: &str) -> RunSpec {
    RunSpec { resources: single(1.0, 1.0).resources, ..array(tasks, 0) }
}

#[test]
fn small_jobs_fill_one_node_before_the_next_unless_they_would_strand_its_gpus() {
    let mut world = World::new(0);
    (0..3).for_each(|_| _ = world.add_node(16, 4, "a"));
    let nodes = [(); 5].map(|()| world.start(single(1.0, 1.0))).map(|run| world.show(run).nodes);
    assert_eq!(BTreeSet::from_iter(&nodes).len(), 2);
    let whole = world.start(single(1.0, 4.0));
    assert!(world.is_running(whole));

    let roomy = world.add_node(64, 4, "a");
    let hungry = world.start(single(15.0, 1.0));
    assert_eq!(world.show(hungry).nodes, [roomy.to_string()]);
}

#[test]
fn a_gang_keeps_to_one_rack_and_its_reservation_does_too() {
    let mut world = World::new(0);
    for rack in ["a", "a", "b", "b", "b", "c"] {
        world.add_node(1, 0, rack);
    }
    let in_one_rack = |replicas| RunSpec { same: "zone".into(), ..spec(1.0, 0.0, replicas, Strategy::Spread) };
    let [two, three, late, never] = [2, 3, 2, 4].map(|replicas| world.start(in_one_rack(replicas)));
    assert_eq!([two, three, late].map(|run| world.is_running(run)), [true, true, false]);
    assert!(world.why(never).summary.contains("no node could ever fit this"));
    world.wait(OVERTAKE_FOR);
    let small = world.start(single(1.0, 0.0));
    assert!(world.is_running(small));
    world.finish(three);
    assert!(world.is_running(late));
}

#[test]
fn a_drained_or_faulty_gpu_takes_no_work_but_an_admins_test_and_its_neighbours_go_on() {
    let mut world = World::new(0);
    let node = world.add_node(8, 3, "a");
    world.gcs.turn(|runs, turn| runs.drain_gpu(node, 0, Some("hot".into()), turn)).unwrap();
    assert!(world.gcs.turn(|runs, turn| runs.drain_gpu(node, 3, Some(String::new()), turn)).is_err());
    world.break_gpus(node, &[1]);
    world.settle();
    world.crash();
    world.settle();
    let [first, second, third] = [(); 3].map(|()| world.start(single(1.0, 1.0)));
    assert_eq!([first, second].map(|run| world.devices_of(run)), [vec![2], vec![]]);

    world.gcs.turn(|runs, turn| runs.drain(node, Time::NEVER, "", turn));
    let name = world.gcs.nodes().live(&node).unwrap().name.clone();
    let tests = [(); 2].map(|()| world.start(RunSpec { node: name.clone(), on_drained: true, ..single(1.0, 1.0) }));
    for test in tests {
        assert_eq!(world.devices_of(test), [0]);
        world.finish(test);
    }
    world.gcs.turn(|runs, turn| runs.undrain(node, turn));
    world.break_gpus(node, &[]);
    world.settle();
    assert_eq!([second, third].map(|run| world.devices_of(run)), [vec![1], vec![]]);
}

#[test]
fn one_bad_gpu_of_32_fails_five_tasks_at_most_and_none_that_is_retried() {
    for (retries, most) in [(0, 5), (1, 0)] {
        let mut world = World::new(0);
        let bad = [(); 4].map(|()| world.add_node(8, 8, "a"))[2];
        let run =
            world.start(if retries > 0 { retried_on_failure(retries, on_a_gpu("1-1000")) } else { on_a_gpu("1-1000") });
        let ended = world.sweep(run, |node, process| *node == bad && process.grant.gpus == [5]);
        assert!(ended.tasks["failed"] <= most, "{:?}", ended.tasks);
        assert_eq!(Vec::from_iter(ended.avoided.iter().map(|it| &it.gpus)), [&[5]]);
        let another = world.start(spec(1.0, 8.0, 4, Strategy::Spread));
        assert!(world.is_running(another));
    }
}

#[test]
fn tasks_that_fail_wherever_they_run_cost_the_array_no_device() {
    let mut world = World::new(0);
    (0..2).for_each(|_| _ = world.add_node(4, 4, "a"));
    for (bad, failed) in [(1..=300, 300), (50..=149, 100)] {
        let run = world.start(on_a_gpu("1-300"));
        let ended = world.sweep(run, |_, process| bad.contains(&process.task.unwrap()));
        assert_eq!((ended.tasks["failed"], ended.avoided), (failed, vec![]));
    }
}

#[test]
fn failures_that_are_scattered_seldom_bar_a_device() {
    let barred = std::cell::Cell::new(0);
    let sweeps = std::cell::Cell::new(0);
    for_each_seed(|seed| {
        if seed % 10 == 0 {
            let mut world = World::new(seed);
            world.add_node(8, 8, "a");
            let bad = BTreeSet::from_iter((1..=200).filter(|_| world.rng.u8(..10) < 3));
            let run = world.start(on_a_gpu("1-200"));
            barred.update(|count| {
                count + world.sweep(run, |_, process| bad.contains(&process.task.unwrap())).avoided.len()
            });
            sweeps.update(|count| count + 1);
        }
    });
    assert!(barred.get() <= sweeps.get() / 4, "{} in {} sweeps", barred.get(), sweeps.get());
}

#[test]
fn what_runs_one_at_a_time_moves_off_a_bad_gpu_too() {
    let serial = RunSpec { resources: single(1.0, 1.0).resources, ..array("1-60", 1) };
    let retried =
        [single(1.0, 1.0), spec(1.0, 1.0, 2, Strategy::Pack), on_a_gpu("1")].map(|it| retried_on_failure(1, it));
    for spec in retried.into_iter().chain([serial]) {
        let mut world = World::new(0);
        world.add_node(8, 8, "a");
        let run = world.start(spec);
        let ended = world.sweep(run, |_, process| process.grant.gpus == [0]);
        assert!(ended.state() == RunState::Succeeded || ended.tasks.get("succeeded") >= Some(&55), "{ended:?}");
    }
}
