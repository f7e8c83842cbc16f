//! Arrays, dependencies and the history.

use muster_gcs::runs::Retention;

use super::scheduling::single;
use super::*;

impl World {
    pub(super) fn tasks(&self, run: RunId) -> Vec<v1::Task> {
        let mut request = v1::ListTasksRequest { id: run.to_string(), page_size: 17, ..Default::default() };
        let mut tasks = Vec::new();
        loop {
            let page = self.catalog().list_tasks(&request).unwrap();
            tasks.extend(page.tasks);
            let Some(next) = page.next else { return tasks };
            request.first = next;
        }
    }

    pub(super) fn running_tasks(&self) -> Vec<u32> {
        let processes = self.nodes.values().flat_map(|node| node.processes.values());
        BTreeSet::from_iter(processes.filter_map(|process| process.task)).into_iter().collect()
    }

    /// Ends each task as it starts, for as long as `exit_code` gives any a code.
    pub(super) fn work(&mut self, exit_code: impl Fn(u32) -> Option<i32>) {
        while self.running_tasks().into_iter().any(|task| exit_code(task).is_some()) {
            self.end_processes(|process| exit_code(process.task?));
            self.settle();
        }
    }
}

pub(super) fn array(indexes: &str, max_parallel: u32) -> RunSpec {
    let array = Some(v1::Array { indexes: indexes.into(), max_parallel, ..Default::default() });
    RunSpec { array, replicas: None, ..single(1.0, 0.0) }
}

fn after(runs: &[RunId]) -> RunSpec {
    RunSpec { after: runs.iter().map(RunId::to_string).collect(), ..single(1.0, 0.0) }
}

#[test]
fn short_tasks_share_leases_and_one_failure_ends_no_other() {
    let mut world = World::new(0);
    world.add_node(8, 0, "a");
    let run = world.start(array("1-600", 3));
    assert_eq!(world.running_tasks(), [1, 2, 3]);
    world.work(|task| Some(if task % 250 == 0 { task as i32 / 250 } else { 0 }));
    let ended = world.run(run).describe();
    assert_eq!((ended.state(), ended.exit_code, &*ended.message), (RunState::Failed, Some(1), "2 of 600 tasks failed"));
    assert_eq!(world.starts_of(run), 600);
    assert!(world.ever_reserved.len() < 60, "{} leases", world.ever_reserved.len());
}

#[test]
fn tasks_that_wait_behind_a_slow_one_go_elsewhere() {
    let mut world = World::new(0);
    let node = world.add_node(2, 0, "a");
    let run = world.start(array("1-300", 0));
    world.work(|task| (task != 100).then_some(0));
    assert!(world.starts_of(run) < 300);
    let Node { ledger, processes, .. } = world.nodes.get_mut(&node).unwrap();
    assert!(processes.keys().all(|lease| ledger.cut(*lease)));
    world.settle();
    world.work(|task| (task != 100).then_some(0));
    assert_eq!(world.run(run).describe().tasks["succeeded"], 299);
}

#[test]
fn a_nodes_death_costs_only_its_own_tasks_a_retry() {
    for retries in [0, 1] {
        let mut world = World::new(0);
        let doomed = world.add_node(1, 0, "a");
        let run = world.start(RunSpec { retries, ..array("1-3", 0) });
        world.add_node(1, 0, "a");
        world.settle();
        world.nodes.remove(&doomed);
        world.gcs.turn(|runs, turn| runs.mark_dead(doomed, v1::Death::default(), turn));
        world.work(|_| Some(0));
        let state = if retries == 0 { RunState::Lost } else { RunState::Succeeded };
        let ends = Vec::from_iter(world.tasks(run).iter().map(|task| (task.state(), task.attempt)));
        assert_eq!(ends, [(state, retries), (RunState::Succeeded, 0), (RunState::Succeeded, 0)]);
        assert_eq!(world.state_of(run), state);
    }
}

#[test]
fn an_array_from_a_backup_starts_no_further_task_until_it_is_released() {
    let mut world = World::new(0);
    world.add_node(1, 0, "a");
    let run = world.start(array("1-3", 0));
    world.restore(world.gcs.disk.clone());
    world.work(|_| Some(0));
    assert_eq!(world.starts_of(run), 1);
    world.control(run, Control::Release).unwrap();
    world.settle();
    world.work(|_| Some(0));
    assert_eq!(world.state_of(run), RunState::Succeeded);
}

#[test]
fn a_failure_ends_all_that_comes_after_it_and_a_deadline_counts_from_the_last_success() {
    let mut world = World::new(0);
    world.add_node(2, 0, "a");
    let [good, bad] = [(); 2].map(|()| world.start(single(1.0, 0.0)));
    let patient = world.start(RunSpec { deadline_ms: Some(1000), ..after(&[good]) });
    let doomed = Vec::from_iter((0..300).map(|_| world.submit(after(&[good, bad]))));
    let last = world.start(after(&doomed[299..]));
    assert_eq!(world.why(patient).summary, format!("it comes after run {good:.8}, which has not ended"));
    world.gcs.pass(Duration::from_secs(60));
    world.finish(good);
    assert_eq!((world.state_of(patient), world.state_of(doomed[0])), (RunState::Running, RunState::Pending));

    world.end_processes(|process| (process.run == bad).then_some(1));
    world.settle();
    assert!(doomed.iter().all(|run| world.state_of(*run) == RunState::Cancelled && world.starts_of(*run) == 0));
    assert_eq!(
        world.run(doomed[0]).describe().message,
        format!("it did not start, since run {bad:.8} ended as failed")
    );
    assert_eq!(world.state_of(last), RunState::Cancelled);
}

#[test]
fn a_run_that_is_forgotten_leaves_no_row_behind() {
    let mut world = World::new(0);
    world.add_node(2, 0, "a");
    world.start(single(1.0, 0.0));
    world.end_processes(|_| Some(0));
    world.settle();
    let forget_all = |world: &mut World| {
        let retention = Retention { keep_for: Duration::from_secs(9), min_runs: 0, max_runs: 9, max_bytes: u64::MAX };
        assert!(world.catalog().expired(retention, world.gcs.now()).unwrap().is_none());
        while let Some(expired) = world.catalog().expired(retention, Time::NEVER).unwrap() {
            world.gcs.turn(|runs, turn| runs.forget(expired, turn));
            world.commit(usize::MAX);
        }
        (world.told, world.shown) = Default::default();
        world.gcs.disk.rows()
    };
    let empty = forget_all(&mut world);
    let run = world.start(RunSpec { name: "sweep".into(), ..array("1-50", 0) });
    world.work(|_| Some(0));
    assert_eq!(forget_all(&mut world), empty);
    assert!(world.catalog().get(run).unwrap().is_none() && world.gcs.driver.stored().history.bytes == 0);
}

#[test]
fn a_run_is_not_stored_again_for_each_dependency_that_succeeds() {
    let mut world = World::new(0);
    world.add_node(3, 0, "a");
    let earlier = [(); 3].map(|()| world.start(single(1.0, 0.0)));
    let last = world.start(after(&earlier));
    let stored = |world: &World| world.gcs.disk.get(muster_gcs::store::RUNS, last).cloned();
    let as_submitted = stored(&world);
    earlier[..2].iter().for_each(|run| world.finish(*run));
    assert_eq!(stored(&world), as_submitted);
    world.crash();
    assert_eq!(world.why(last).summary, format!("it comes after run {:.8}, which has not ended", earlier[2]));
    world.finish(earlier[2]);
    assert_eq!(world.state_of(last), RunState::Running);
}
