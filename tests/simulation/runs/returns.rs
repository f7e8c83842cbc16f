//! Nodes that are found dead and come back, and raylets that restart under their commands.

use muster_gcs::nodes::death;
use muster_proto::v1::DeathCause;

use super::scheduling::single;
use super::*;

impl World {
    /// As a node does that learns of its death.
    pub(super) fn come_back(&mut self, id: NodeId) -> NodeId {
        let node = self.nodes.remove(&id).unwrap();
        self.join(node)
    }

    /// The ledger is lost, and made anew from what the shims hold. They kill what they were stopping.
    pub(super) fn restart_raylet(&mut self, id: NodeId) -> NodeId {
        let node = self.nodes.get_mut(&id).unwrap();
        node.ledger = Ledger::new(node.total.clone(), node.labels.clone());
        node.processes.retain(|_, process| !process.is_stopping);
        for (lease, process) in node.processes.iter().chain(node.ended.iter().map(|(lease, (it, _))| (lease, it))) {
            node.ledger.adopt(*lease, process.grant.clone(), process.task.map(|_| process.results.clone()));
        }
        for (&lease, &(ref process, exit_code)) in &node.ended {
            match process.task {
                Some(_) => _ = node.ledger.on_task_ended(lease, v1::TaskResult { exit_code, ..Default::default() }),
                None => node.ledger.on_exit(lease, exit_code, ""),
            }
        }
        self.come_back(id)
    }

    pub(super) fn reboot(&mut self, id: NodeId) -> NodeId {
        let node = self.nodes.get_mut(&id).unwrap();
        (node.processes, node.ended, node.started.has_rebooted) = (BTreeMap::new(), BTreeMap::new(), true);
        self.restart_raylet(id)
    }

    pub(super) fn cut_off(&mut self, node: NodeId) {
        self.gcs.turn(|runs, turn| runs.mark_dead(node, death(DeathCause::Silent, "silent", turn.now), turn));
        self.settle();
    }

    pub(super) fn wait(&mut self, time: Duration) {
        self.gcs.pass(time);
        self.settle();
    }
}

#[test]
fn a_node_that_comes_back_in_time_keeps_its_runs_and_brings_their_results() {
    let mut world = World::new(0);
    let node = world.add_node(2, 0, "a");
    let [brief, long] = [(); 2].map(|()| world.start(single(1.0, 0.0)));
    world.cut_off(node);
    assert!(world.why(long).summary.ends_with("is out of touch, and has up to 3s to come back"));
    world.end_processes(|process| (process.run == brief).then_some(7));
    world.wait(LOST_AFTER / 2);
    world.crash();
    world.wait(LOST_AFTER / 2);

    let node = world.come_back(node);
    world.wait(10 * LOST_AFTER);
    assert_eq!(world.run(brief).describe().exit_code, Some(7));
    let long = world.run(long).describe();
    assert_eq!((long.state(), long.nodes, &*long.out_of_touch), (RunState::Running, vec![node.to_string()], ""));
}

#[test]
fn a_run_that_only_a_dead_node_could_hold_is_told_so() {
    let mut world = World::new(0);
    world.add_node(1, 0, "a");
    let large = world.add_node(4, 0, "a");
    world.cut_off(large);
    let [suited, too_large] = [4.0, 5.0].map(|cpus| world.start(single(cpus, 0.0)));
    assert!(world.why(suited).summary.ends_with("would suit it, but is dead"));
    assert!(!world.why(too_large).summary.contains("dead"));
}

#[test]
fn a_reboot_a_removal_and_a_cancel_each_end_the_wait_at_once() {
    let settlers: [fn(&mut World, NodeId, RunId); 3] = [
        |world, node, _| _ = world.reboot(node),
        |world, node, _| assert!(world.gcs.turn(|runs, turn| runs.give_up_on(node, turn))),
        |world, _, run| world.cancel(run),
    ];
    for (settle, state) in settlers.into_iter().zip([RunState::Lost, RunState::Lost, RunState::Cancelled]) {
        let mut world = World::new(0);
        let node = world.add_node(1, 0, "a");
        let run = world.start(single(1.0, 0.0));
        world.cut_off(node);
        settle(&mut world, node, run);
        world.settle();
        assert_eq!(world.state_of(run), state);
    }
}

#[test]
fn a_retry_waits_until_the_first_attempt_is_paused_and_that_one_never_resumes() {
    let mut world = World::new(0);
    let node = world.add_node(1, 0, "a");
    let run = world.start(RunSpec { retries: 1, ..single(1.0, 0.0) });
    world.add_node(1, 0, "a");
    world.cut_off(node);
    world.wait(LOST_AFTER - Duration::from_millis(1));
    assert_eq!(world.starts_of(run), 1);
    world.wait(Duration::from_millis(1));
    assert_eq!(world.starts_of(run), 2);

    let node = world.come_back(node);
    world.settle();
    assert!(world.nodes[&node].processes.values().all(|process| process.is_killed));
    assert_eq!(world.run(run).output_of(0, 0).map(|first| first.node), world.nodes[&node].lineage.first().copied());
}

#[test]
fn a_raylet_that_restarts_between_reserving_and_starting_costs_no_run() {
    let mut world = World::new(0);
    let node = world.add_node(1, 0, "a");
    let run = world.submit(single(1.0, 0.0));
    while world.state_of(run) != RunState::Running {
        world.gcs.pass(Duration::ZERO);
        world.commit(usize::MAX);
        std::mem::take(&mut world.network).into_iter().for_each(|message| world.deliver(message));
    }
    world.restart_raylet(node);
    world.settle();
    world.finish(run);
    assert_eq!((world.state_of(run), world.starts_of(run)), (RunState::Succeeded, 1));
}
