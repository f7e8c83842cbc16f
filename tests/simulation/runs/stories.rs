//! Orders of events that once lost work, or gave a wrong result.

use muster_gcs::store::{META, RESTORED_KEY, RUN_ENV, RUNS, Write};
use muster_proto::store::RunRecord;
use prost::Message as _;

use super::scheduling::single;
use super::*;

impl World {
    /// Starts a GCS on `backup`, as `muster store import` leaves it.
    pub(super) fn restore(&mut self, backup: Contents) {
        self.gcs.disk = backup;
        self.gcs.disk.apply(Write::put(META, RESTORED_KEY, ""));
        (self.told, self.shown, self.shown_tasks) = Default::default();
        self.crash();
        self.settle();
    }

    pub(super) fn starts_of(&self, run: RunId) -> usize {
        self.ever_started.iter().filter(|(started, ..)| *started == run).count()
    }
}

#[test]
fn a_cancel_stands_though_a_nodes_death_then_turns_out_to_be_the_cause_of_the_failure() {
    let mut world = World::new(0);
    let hung = [(); 2].map(|()| world.add_node(1, 0, "a"))[1];
    let run = world.start(RunSpec { retries: 1, ..spec(1.0, 0.0, 2, Strategy::Spread) });
    world.nodes.remove(&hung);
    world.end_processes(|_| Some(1));
    let survivor = *world.nodes.keys().next().unwrap();
    world.deliver(Message::Report(survivor, world.report_of(survivor)));
    world.cancel(run);
    world.commit(usize::MAX);
    world.crash();
    world.gcs.turn(|runs, turn| runs.mark_dead(hung, v1::Death::default(), turn));
    world.add_node(1, 0, "a");
    world.settle();
    assert_eq!((world.state_of(run), world.starts_of(run)), (RunState::Failed, 2));
}

#[test]
fn a_stored_run_that_would_not_be_admitted_today_is_restored() {
    let mut world = World::new(0);
    let id = world.start(single(1.0, 0.0));
    let mut record = RunRecord::decode(world.gcs.disk.clone().take(RUNS)[id.as_ref()].clone()).unwrap();
    let spec = record.run.as_mut().unwrap().spec.as_mut().unwrap();
    spec.command.push("x".repeat(300 << 10));
    spec.name = "\n".repeat(600);
    spec.labels.insert("zone".into(), "in(a,,b".into());
    world.gcs.disk.apply(Write::put(RUNS, id.bytes(), record.encode_to_vec()));
    world.crash();
    assert_eq!(world.run(id).spec.command[1].len(), 300 << 10);
}

#[test]
fn an_environment_outlasts_a_restart_and_goes_with_its_run() {
    let mut world = World::new(0);
    let run = world.start(RunSpec { env: [("RANK".into(), "77".into())].into(), ..single(1.0, 0.0) });
    world.crash();
    world.add_node(1, 0, "a");
    world.settle();
    assert!(world.ever_started.contains(&(run, 0, 77)));
    world.finish(run);
    assert!(world.gcs.disk.take(RUN_ENV).is_empty());
}

#[test]
fn after_a_restore_nothing_whose_fate_is_unknown_starts_until_it_is_released() {
    let mut world = World::new(0);
    world.add_node(2, 0, "a");
    let [ended, ongoing, queued] = [(); 3].map(|()| world.start(RunSpec { retries: 3, ..single(1.0, 0.0) }));
    let backup = world.gcs.disk.clone();
    world.finish(ended);
    world.finish(queued);

    world.restore(backup);
    world.crash();
    world.settle();
    use RunState::*;
    assert_eq!([ended, ongoing, queued].map(|run| world.state_of(run)), [Pending, Running, Pending]);
    assert!(world.why(queued).summary.contains("muster release"));
    assert!(world.control(ongoing, Control::Release).is_err());
    world.cancel(queued);
    assert_eq!(world.gcs.turn(|runs, turn| runs.release_some("", turn)), 1);
    world.settle();
    assert_eq!([ended, ongoing, queued].map(|run| world.starts_of(run)), [2, 1, 1]);
}

#[test]
fn what_a_broken_node_fails_to_start_goes_elsewhere_and_uses_no_retry() {
    for replicas in [1, 2] {
        let mut world = World::new(0);
        let broken = world.add_node(8, 0, "a");
        world.nodes.get_mut(&broken).unwrap().is_broken = true;
        world.add_node(2, 0, "a");
        let run = world.start(spec(1.0, 0.0, replicas, Strategy::Spread));
        world.settle();
        world.finish(run);
        assert_eq!((world.state_of(run), world.run(run).attempt), (RunState::Succeeded, replicas - 1));

        let large = world.start(single(8.0, 0.0));
        assert!(world.why(large).summary.contains("it cannot start commands: it is broken"));
    }
}

#[test]
fn impossible_runs_and_passing_nodes_cost_a_large_run_no_reservation() {
    let mut world = World::new(0);
    world.add_node(2, 0, "a");
    for kind in 0..40 {
        world.submit(RunSpec { labels: [("zone".into(), format!("nowhere-{kind}"))].into(), ..single(1.0, 0.0) });
    }
    let [_resident, _large] = [1.0, 2.0].map(|cpus| world.start(single(cpus, 0.0)));
    world.gcs.pass(OVERTAKE_FOR);
    let small = world.start(single(1.0, 0.0));
    for _ in 0..10 {
        let visitor = world.add_node(0, 0, "a");
        world.gcs.pass(Duration::from_secs(1));
        world.settle();
        world.gcs.turn(|runs, turn| runs.mark_dead(visitor, v1::Death::default(), turn));
        world.gcs.pass(Duration::from_secs(1));
        world.settle();
        assert_eq!(world.state_of(small), RunState::Pending);
    }
}

#[test]
fn launches_go_out_a_few_at_a_time_and_a_gangs_end_is_stored_in_little() {
    let mut world = World::new(0);
    let node = world.add_node(8, 0, "a");
    let env = [("A".into(), "x".repeat(100_000))].into();
    let run = world.submit(RunSpec { env, ..spec(0.01, 0.0, 200, Strategy::Pack) });
    while world.starts_of(run) < 200 {
        world.gcs.pass(Duration::ZERO);
        world.commit(usize::MAX);
        assert!(world.outboxes.values().all(|list| list.encoded_len() < 400_000));
        std::mem::take(&mut world.network).into_iter().for_each(|message| world.deliver(message));
    }
    for _ in 0..199 {
        let mut is_first = true;
        world.end_processes(|_| std::mem::take(&mut is_first).then_some(0));
        world.deliver(Message::Report(node, world.report_of(node)));
    }
    let [unstored, _] = world.gcs.host.journal.budgets();
    assert!(unstored.bytes < 200 * 50, "{} bytes", unstored.bytes);
}

#[test]
fn why_says_that_nodes_are_draining_and_how_a_run_ended() {
    let mut world = World::new(0);
    let node = world.add_node(1, 0, "a");
    let failed = world.start(single(1.0, 0.0));
    world.end_processes(|_| Some(3));
    world.gcs.turn(|runs, turn| runs.drain(node, Time::NEVER, "", turn));
    let waiting = world.start(single(1.0, 0.0));
    assert_eq!(world.why(failed).summary, "it has ended: failed; rank 0 exited with 3");
    assert!(world.why(waiting).summary.starts_with("the nodes that it needs are draining"));
}
