//! What owners may hold, what they borrow, and what they have had.

use muster_common::resources::MEMORY;
use muster_proto::v1::{GetUsageRequest, Submitter};

use super::preemption::urgent;
use super::scheduling::single;
use super::sharing::within;
use super::*;

const DAY: Duration = Duration::from_hours(24);

#[test]
fn work_over_a_limit_waits_and_holds_up_nobody() {
    let mut world = World::new(0);
    world.add_node(4, 4, "a");
    world.limit("", GPU, 2.0);
    let [first, second] = [(); 2].map(|()| world.start(of("ann", single(2.0, 2.0))));
    world.wait(MINUTE);
    assert!(world.why(second).summary.contains("ann past their limit of 2 GPU"), "{}", world.why(second).summary);
    let bobs = world.start(of("bob", single(2.0, 0.0)));
    assert!(world.is_running(bobs));
    assert!(world.try_submit(of("ann", single(1.0, 3.0))).is_err());

    world.limit("", GPU, 1.0);
    world.finish(bobs);
    assert!(world.is_running(first) && !world.is_running(second));
    world.limit("ann", GPU, 4.0);
    world.settle();
    assert!(world.is_running(second));
}

#[test]
fn a_borrower_gives_way_whatever_its_priority_and_only_what_it_has_borrowed() {
    let mut world = World::new(0);
    world.add_node(4, 0, "a");
    world.limit("", CPU, 2.0);
    let hers = [(); 4].map(|()| world.start(urgent(preemptible(of("ann", single(1.0, 0.0))))));
    assert!(hers.iter().all(|run| world.is_running(*run)));
    let others = ["bob", "bob", "cy"].map(|owner| world.start(preemptible(of(owner, single(1.0, 0.0)))));
    (0..10).for_each(|_| world.wait(MINUTE));
    assert_eq!(others.iter().filter(|run| world.is_running(**run)).count(), 2);
    assert_eq!(world.told.values().map(|run| run.preemptions).sum::<u32>(), 2);
}

#[test]
fn priority_and_time_are_limited_at_submission_and_at_each_change() {
    let mut world = World::new(0);
    world.add_node(1, 0, "a");
    let limit = v1::Limit {
        max_priority: Some(5),
        max_time_ms: Some(600_000),
        default_time_ms: Some(60_000),
        ..Default::default()
    };
    world.gcs.turn(|runs, turn| runs.set_limit(limit, turn)).unwrap();
    let by = |submitter: Submitter| RunSpec { submitter: submitter.into(), ..single(1.0, 0.0) };
    assert!(
        world.try_submit(urgent(by(Submitter::User))).is_err()
            && world.try_submit(within(DAY, by(Submitter::User))).is_err()
    );
    let run = world.start(by(Submitter::User));
    assert_eq!(world.run(run).spec.time_limit_ms, Some(60_000));

    let before = world.show(run);
    assert!(world.control(run, update("time_limit_ms", within(DAY, RunSpec::default()))).is_err());
    assert!(world.control(run, update("priority", urgent(RunSpec::default()))).is_err());
    assert!(world.control(run, update("retries", RunSpec { retries: 1, ..RunSpec::default() })).is_err());
    assert_eq!(world.show(run), before);
    world.control(run, update("time_limit_ms", within(10 * MINUTE, RunSpec::default()))).unwrap();
    world.start(RunSpec { priority: 2_000_000, ..by(Submitter::Admin) });
}

#[test]
fn usage_is_kept_by_day_through_a_restart_and_for_thirteen_months() {
    let mut world = World::new(0);
    world.add_node(2, 0, "a");
    world.gcs.pass(Time::AT_ONCE + DAY - world.gcs.now());
    let run = world.start(of("ann", single(2.0, 0.0)));
    let cpu_days = |world: &World, first: u32, last: u32| {
        let [since_at_ms, until_at_ms] = [first, last + 1].map(|day| (DAY * day).as_millis() as u64);
        let owners = world.catalog().usage(GetUsageRequest { since_at_ms, until_at_ms }, world.gcs.now()).unwrap();
        owners.iter().map(|usage| usage.cpu_seconds / DAY.as_secs_f64()).sum::<f64>()
    };
    world.wait(Duration::from_secs(1));
    world.wait(DAY * 5 / 2 - Duration::from_secs(1));
    let expected = [2.0, 3.0, 0.0];
    assert_eq!([(1, 1), (2, 9), (4, 9)].map(|(first, last)| cpu_days(&world, first, last)), expected);
    world.finish(run);
    world.crash();
    world.wait(DAY * 390);
    assert_eq!([(1, 1), (2, 9), (4, 9)].map(|(first, last)| cpu_days(&world, first, last)), expected);

    assert!(world.catalog().expired_usage(world.gcs.now()).unwrap().is_none());
    world.wait(DAY * 10);
    let expired = world.catalog().expired_usage(world.gcs.now()).unwrap().unwrap();
    world.gcs.turn(|runs, turn| runs.forget(expired, turn));
    world.settle();
    assert_eq!(cpu_days(&world, 1, 9), 0.0);
}

#[test]
fn fair_share_remembers_the_morning() {
    let mut world = World::new(0);
    world.add_node(1, 0, "a");
    for (owner, time) in [("ann", 60 * MINUTE), ("cy", 480 * MINUTE), ("bob", 10 * MINUTE)] {
        let run = world.start(of(owner, single(1.0, 0.0)));
        world.gcs.pass(time);
        world.finish(run);
    }
    world.start(single(1.0, 0.0));
    let waiting = ["ann", "bob"].map(|owner| world.start(of(owner, single(1.0, 0.0))));
    assert_eq!(waiting.map(|run| world.why(run).place), [2, 1]);
}

#[test]
fn asking_for_no_memory_is_no_way_round_its_limit() {
    let mut world = World::new(0);
    world.limit("", MEMORY, 1e9);
    let none = RunSpec { resources: [(MEMORY.into(), 0.0)].into(), ..single(1.0, 0.0) };
    assert!(world.try_submit(none.clone()).is_err() && world.try_submit(single(1.0, 0.0)).is_err());
    let default = |bytes| v1::Limit { default_memory: Some(bytes), ..Default::default() };
    assert!(world.gcs.turn(|runs, turn| runs.set_limit(default(2_000_000_000), turn)).is_err());
    world.gcs.turn(|runs, turn| runs.set_limit(default(500), turn)).unwrap();
    let run = world.submit(none);
    assert_eq!(world.run(run).spec.resources[MEMORY], 500.0);
}
