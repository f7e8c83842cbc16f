//! Owners, priorities, backfill, and nodes with GPUs.

use super::scheduling::single;
use super::*;
use crate::for_each_seed;

pub(super) fn within(limit: Duration, spec: RunSpec) -> RunSpec {
    RunSpec { time_limit_ms: Some(limit.as_millis() as u64), ..spec }
}

impl World {
    pub(super) fn is_running(&self, run: RunId) -> bool {
        self.state_of(run) == RunState::Running
    }

    /// Every command runs for all of its time limit.
    fn pass_with_limits(&mut self, time: Duration) {
        self.gcs.pass(time);
        let now = self.gcs.now().unix_ms();
        let is_due = |run: &v1::Run| run.spec.as_ref()?.time_limit_ms.filter(|limit| run.started_at_ms + limit <= now);
        let told = self.told.clone();
        self.end_processes(|process| is_due(&told[&process.run]).map(|_| 0));
        self.come_to_rest();
    }
}

#[test]
fn the_order_is_priority_then_who_has_had_least_then_arrival() {
    let mut world = World::new(0);
    world.add_node(1, 0, "a");
    let mut running = world.start(of("ann", single(1.0, 0.0)));
    world.gcs.pass(MINUTE);
    let [anns_second, anns_third, bobs, urgent] = [("ann", 0), ("ann", 0), ("bob", 0), ("ann", 1)]
        .map(|(owner, priority)| world.start(RunSpec { priority, ..of(owner, single(1.0, 0.0)) }));
    let order = [urgent, bobs, anns_second, anns_third];
    assert_eq!(order.map(|run| world.why(run).place), [1, 2, 3, 4]);
    assert_eq!(world.why(anns_third).first_in_line, urgent.to_string());
    for next in order {
        world.finish(running);
        assert!(world.is_running(next));
        running = next;
    }
}

#[test]
fn an_owner_with_a_priority_for_each_run_shuts_nobody_else_out() {
    let mut world = World::new(0);
    let mut submit = |owner: &str, priority| {
        let (id, spec) = (RunId::drawn_from(&mut world.rng), RunSpec { priority, ..of(owner, single(1.0, 0.0)) });
        world.gcs.turn(|runs, turn| runs.submit(id, Spec::parse(spec).unwrap(), turn)).is_ok()
    };
    assert_eq!((0..2000).filter(|priority| submit("ann", *priority)).count(), 1000);
    assert!(submit("ann", 0) && submit("bob", 0) && submit("bob", 1));
}

#[test]
fn work_without_gpus_takes_their_nodes_last_and_never_ahead_of_gpu_work() {
    let mut world = World::new(0);
    let [with_gpu, plain] = [(2, 1), (1, 0)].map(|(cpus, gpus)| world.add_node(cpus, gpus, "a").to_string());
    let sweep = [(); 6].map(|()| world.start(single(1.0, 0.0)));
    assert_eq!(Vec::from_iter(sweep[..3].iter().map(|run| &world.told[run].nodes[0])), [&plain, &with_gpu, &with_gpu]);

    let training = world.start(single(2.0, 1.0));
    world.finish(sweep[1]);
    assert!(world.why(sweep[3]).summary.contains("reserved for work that needs that node's GPUs"));
    world.finish(sweep[2]);
    assert!(world.is_running(training) && !world.is_running(sweep[3]));
}

#[test]
fn gpu_work_keeps_a_node_whose_gpus_are_partly_free() {
    let mut world = World::new(0);
    world.add_node(4, 2, "a");
    let [first, large, sweep] =
        [(1.0, 1.0), (4.0, 2.0), (1.0, 0.0)].map(|(cpus, gpus)| world.start(single(cpus, gpus)));
    assert!(!world.is_running(sweep));
    world.finish(first);
    assert!(world.is_running(large));
}

#[test]
fn nodes_are_not_held_idle_behind_a_run_that_may_never_end() {
    let mut world = World::new(0);
    world.add_node(8, 0, "a");
    let service = world.start(single(1.0, 0.0));
    let gang = world.start(spec(1.0, 0.0, 8, Strategy::Pack));
    world.pass_with_limits(OVERTAKE_FOR);
    let [brief, unlimited] = [within(MINUTE / 6, single(1.0, 0.0)), single(1.0, 0.0)].map(|spec| world.start(spec));
    assert!(world.is_running(brief));
    assert_eq!(world.why(unlimited).held_for, gang.to_string());

    world.pass_with_limits(OVERTAKE_FOR);
    assert!(world.is_running(unlimited));
    [service, unlimited].into_iter().for_each(|run| world.finish(run));
    assert!(world.is_running(gang));
}

#[test]
fn a_node_that_cannot_start_commands_is_not_reserved_until_it_can() {
    let mut world = World::new(0);
    let broken = world.add_node(2, 0, "a");
    world.nodes.get_mut(&broken).unwrap().is_broken = true;
    let first = world.start(single(1.0, 0.0));
    world.add_node(2, 0, "a");
    let gang = world.start(spec(2.0, 0.0, 2, Strategy::StrictSpread));
    world.pass_with_limits(OVERTAKE_FOR);
    assert_eq!(world.why(gang).starts_by_at_ms, 0);
    let passing = world.start(single(1.0, 0.0));
    assert!(world.is_running(passing));

    world.nodes.get_mut(&broken).unwrap().mend();
    world.settle();
    world.pass_with_limits(Duration::from_secs(1));
    let late = world.start(single(1.0, 0.0));
    assert_eq!(world.why(late).held_for, gang.to_string());
    [first, passing].into_iter().for_each(|run| world.finish(run));
    assert!(world.is_running(gang));
}

#[test]
fn a_process_that_outlives_its_lease_is_waited_for_only_as_one_without_a_limit_is() {
    let mut world = World::new(0);
    let wedged = world.add_node(2, 0, "a");
    let unkillable = world.start(within(MINUTE, single(1.0, 0.0)));
    world.nodes.get_mut(&wedged).unwrap().is_wedged = true;
    world.cut_off(wedged);
    world.wait(LOST_AFTER);
    assert_eq!(world.state_of(unkillable), RunState::Lost);
    world.come_back(wedged);
    world.add_node(2, 0, "a");
    let gang = world.start(spec(2.0, 0.0, 2, Strategy::StrictSpread));
    world.wait(OVERTAKE_FOR);
    let passing = world.start(single(2.0, 0.0));
    assert_eq!((world.why(gang).starts_by_at_ms, world.why(passing).held_for), (0, gang.to_string()));
    world.wait(OVERTAKE_FOR);
    assert!(world.is_running(passing));
}

#[test]
fn a_reservation_outlasts_a_placement_that_a_node_fails_to_confirm() {
    let mut world = World::new(0);
    let nodes = [(); 2].map(|()| world.add_node(1, 0, "a"));
    let first = world.start(within(10 * MINUTE, single(1.0, 0.0)));
    let gang = world.start(spec(1.0, 0.0, 2, Strategy::StrictSpread));
    world.wait(OVERTAKE_FOR);
    let small = world.start(single(1.0, 0.0));
    world.end_processes(|process| (process.run == first).then_some(0));
    nodes.into_iter().for_each(|node| world.deliver(Message::Report(node, world.report_of(node))));
    world.gcs.pass(Duration::ZERO);
    world.gcs.turn(|runs, turn| runs.on_contact(nodes[0], false, turn));
    world.gcs.pass(Duration::ZERO);
    world.settle();
    assert!(world.is_running(gang) && !world.is_running(small));
}

#[test]
fn backfill_never_delays_the_start_that_why_foresees() {
    let backfilled = std::cell::Cell::new(0);
    for_each_seed(|seed| {
        let mut world = World::new(seed);
        let nodes = world.rng.u32(1..=3);
        for _ in 0..nodes {
            world.add_node(4, 0, "a");
        }
        let small = |rng: &mut fastrand::Rng| within(MINUTE * rng.u32(1..20), single(rng.u8(1..=2).into(), 0.0));
        for _ in 0..2 * nodes {
            let spec = small(&mut world.rng);
            world.submit(spec);
        }
        world.settle();
        let large = world.start(spec(4.0, 0.0, nodes, Strategy::Spread));
        world.pass_with_limits(OVERTAKE_FOR);
        let foreseen = world.why(large).starts_by_at_ms;
        world.pass_with_limits(MINUTE - OVERTAKE_FOR);
        let mut later = Vec::new();
        while !world.is_running(large) {
            assert!(world.gcs.now().unix_ms() < foreseen, "it is late: {}", world.why(large).summary);
            let spec = if world.rng.bool() { small(&mut world.rng) } else { single(1.0, 0.0) };
            let owner = world.rng.choice(["", "bob", "cy"]).unwrap();
            later.push(world.submit(of(owner, spec)));
            world.pass_with_limits(MINUTE);
        }
        backfilled.update(|count| count + later.iter().filter(|run| world.state_of(**run).is_final()).count());
    });
    assert!(backfilled.get() > 0 || std::env::var("SEED").is_ok());
}

#[test]
fn no_owner_starves_however_much_others_submit() {
    for_each_seed(|seed| {
        let mut world = World::new(seed);
        for gpus in [0, world.rng.u64(..2)] {
            world.add_node(4, gpus, "a");
        }
        // She has had the most, and wants the most.
        let earlier = world.start(of("ann", spec(4.0, 0.0, 2, Strategy::Spread)));
        world.gcs.pass(10 * MINUTE);
        let mut ends = BTreeMap::from([(earlier, 0)]);
        let wanted = spec(world.rng.u8(1..=4).into(), 0.0, world.rng.u32(1..=2), Strategy::Spread);
        let hers = world.submit(of("ann", wanted));
        for minute in 0..240 {
            for owner in ["bob", "cy", "di"] {
                let gpus = world.rng.choice([0.0, 0.0, 0.5]).unwrap();
                world.submit(of(owner, single(1.0, gpus)));
            }
            let mut rng = world.rng.fork();
            world.end_processes(|it| (*ends.entry(it.run).or_insert(minute + rng.u32(2..12)) <= minute).then_some(0));
            world.gcs.pass(MINUTE);
            world.come_to_rest();
            if world.is_running(hers) {
                return world.check();
            }
        }
        panic!("she starved: {}", world.why(hers).summary);
    });
}

#[test]
fn the_run_that_why_puts_first_is_the_next_to_start() {
    for_each_seed(|seed| {
        let mut world = World::new(seed);
        let node = world.add_node(1, 0, "a");
        let mut running = world.start(single(1.0, 0.0));
        let mut waiting = Vec::new();
        for _ in 0..12 {
            for _ in 0..world.rng.u8(1..3) {
                let (owner, priority) = (world.rng.choice(["ann", "bob", "cy"]).unwrap(), world.rng.i32(-1..=1));
                waiting.push(world.submit(RunSpec { priority, ..of(owner, single(1.0, 0.0)) }));
            }
            let time = Duration::from_secs(world.rng.u64(1..200));
            world.gcs.pass(time);
            world.come_to_rest();
            // The end of a run changes its owner's share, so the order is read between that and the next start.
            world.gcs.turn(|runs, turn| runs.drain(node, Time::NEVER, "", turn));
            world.finish(running);
            waiting.sort_by_cached_key(|run| world.why(*run).place);
            assert!(waiting.iter().map(|run| world.why(*run).place).eq(1..=waiting.len() as u64));
            world.gcs.turn(|runs, turn| runs.undrain(node, turn));
            world.come_to_rest();
            running = waiting.remove(0);
            assert!(world.is_running(running), "{}", world.why(running).summary);
        }
    });
}
