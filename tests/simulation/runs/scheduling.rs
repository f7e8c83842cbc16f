//! The scheduler's promises, on a faultless network. Every `settle` also checks that no node or device is
//! over-granted, and that no gang is partly placed.

use muster_proto::v1::Verdict;

use super::*;
use crate::for_each_seed;

impl World {
    pub(super) fn start(&mut self, spec: RunSpec) -> RunId {
        let run = self.submit(spec);
        self.settle();
        run
    }

    pub(super) fn finish(&mut self, run: RunId) {
        self.end_processes(|process| (process.run == run).then_some(0));
        self.settle();
    }

    fn nodes_of(&self, run: RunId) -> usize {
        BTreeSet::from_iter(&self.told[&run].nodes).len()
    }
}

pub(super) fn single(cpus: f64, gpus: f64) -> RunSpec {
    spec(cpus, gpus, 1, Strategy::Pack)
}

#[test]
fn each_strategy_shares_nodes_as_it_says() {
    use Strategy::*;
    for (strategy, replicas, nodes) in [
        (Pack, 4, 1),
        (Pack, 5, 2),
        (Spread, 5, 3),
        (StrictPack, 4, 1),
        (StrictPack, 5, 0),
        (StrictSpread, 3, 3),
        (StrictSpread, 4, 0),
    ] {
        let mut world = World::new(0);
        for _ in 0..3 {
            world.add_node(4, 0, "a");
        }
        let run = world.start(spec(1.0, 0.0, replicas, strategy));
        assert_eq!(world.nodes_of(run), nodes, "{replicas} replicas, {strategy:?}");
    }
}

#[test]
fn two_gangs_that_each_need_the_whole_cluster_take_turns() {
    let mut world = World::new(0);
    for _ in 0..2 {
        world.add_node(1, 0, "a");
    }
    let [first, second] = [(); 2].map(|()| world.submit(spec(1.0, 0.0, 2, Strategy::Spread)));
    world.settle();
    assert_eq!([first, second].map(|run| world.state_of(run)), [RunState::Running, RunState::Pending]);
    world.finish(first);
    assert_eq!([first, second].map(|run| world.state_of(run)), [RunState::Succeeded, RunState::Running]);
}

#[test]
fn the_loss_of_a_node_outranks_the_failures_that_it_causes() {
    let mut world = World::new(0);
    let doomed = [(); 2].map(|()| world.add_node(1, 0, "a"))[1];
    let run = world.start(RunSpec { retries: 1, ..spec(1.0, 0.0, 2, Strategy::Spread) });
    world.nodes.remove(&doomed);
    world.end_processes(|_| Some(1));
    let survivor = *world.nodes.keys().next().unwrap();
    world.deliver(Message::Report(survivor, world.report_of(survivor)));
    world.gcs.turn(|runs, turn| runs.mark_dead(doomed, v1::Death::default(), turn));
    world.add_node(1, 0, "a");
    world.settle();
    assert_eq!((world.state_of(run), world.told[&run].attempt), (RunState::Running, 1));
}

#[test]
fn why_counts_nodes_by_reason_and_names_the_nearest_miss() {
    let mut world = World::new(0);
    let fragmented = world.add_node(8, 2, "a");
    for _ in 0..2 {
        world.start(single(1.0, 0.6));
    }
    let drained = world.add_node(8, 2, "a");
    world.gcs.turn(|runs, turn| runs.drain(drained, Time::NEVER, "", turn));
    world.add_node(8, 0, "a");
    world.add_node(8, 2, "b");

    let run = world.start(RunSpec { labels: [("zone".into(), "a".into())].into(), ..single(1.0, 0.8) });
    let why = world.why(run);
    let reasons = ["draining", "gpu_fragments", "label", "resource"];
    assert_eq!(
        (why.verdict(), &why.nodes_by_reason),
        (Verdict::Busy, &reasons.map(|reason| (reason.to_owned(), 1)).into())
    );
    let nearest = why.nearest_miss.unwrap();
    assert_eq!((nearest.node_id, nearest.free[GPU]), (fragmented.to_string(), 0.4));
}

#[test]
fn smaller_work_passes_for_a_while_and_the_impossible_holds_up_nothing() {
    let mut world = World::new(0);
    world.add_node(4, 0, "a");
    let [impossible, first, large, passing] = [9.0, 1.0, 4.0, 1.0].map(|cpus| world.start(single(cpus, 0.0)));
    assert_eq!([large, passing].map(|run| world.state_of(run)), [RunState::Pending, RunState::Running]);

    world.gcs.pass(OVERTAKE_FOR);
    let late = world.start(single(1.0, 0.0));
    assert_eq!(world.why(late).nodes_by_reason["held"], 1);
    [first, passing].into_iter().for_each(|run| world.finish(run));
    assert_eq!([large, late].map(|run| world.state_of(run)), [RunState::Running, RunState::Pending]);
    world.finish(large);
    assert_eq!((world.state_of(late), world.why(impossible).verdict()), (RunState::Running, Verdict::Never));
}

#[test]
fn a_large_request_is_placed_under_an_endless_stream_of_small_ones() {
    for_each_seed(|seed| {
        let mut world = World::new(seed);
        let nodes = world.rng.u32(2..=4);
        for _ in 0..nodes {
            world.add_node(4, 2, "a");
        }
        // One node, perhaps the very one that is nearest to fitting, never empties.
        let resident = world.start(single(0.5, 0.0));
        let small = single(1.0, world.rng.choice([0.0, 0.4]).unwrap());
        for _ in 0..4 * nodes {
            world.submit(small.clone());
        }
        let large = spec(4.0, world.rng.choice([0.0, 2.0]).unwrap(), world.rng.u32(1..nodes), Strategy::Spread);
        let large = world.start(large);
        for _ in 0..400 {
            if world.state_of(large) == RunState::Running {
                return;
            }
            world.submit(small.clone());
            let running = world.nodes.values().flat_map(|node| node.processes.values().map(|process| process.run));
            let ending = world.rng.choice(Vec::from_iter(running.filter(|run| *run != resident)));
            world.finish(ending.unwrap_or(large));
            world.gcs.pass(Duration::from_secs(5));
        }
        panic!("it starved: {}", world.why(large).summary);
    });
}

#[test]
fn why_agrees_with_what_the_scheduler_then_does() {
    for_each_seed(|seed| {
        let mut world = World::new(seed);
        for _ in 0..world.rng.u32(1..5) {
            world.add_random_node();
        }
        let mut verdicts = Vec::new();
        for _ in 0..20 {
            let spec = world.random_spec();
            let run = world.submit(spec);
            let verdict = world.why(run).verdict();
            world.settle();
            assert_eq!(world.state_of(run) == RunState::Running, verdict == Verdict::Fits, "{verdict:?}");
            verdicts.push((run, verdict));
        }
        for _ in 0..20 {
            world.end_processes(|_| Some(0));
            world.settle();
        }
        for (run, verdict) in verdicts {
            assert_eq!(
                world.state_of(run),
                if verdict == Verdict::Never { RunState::Pending } else { RunState::Succeeded }
            );
        }
    });
}
