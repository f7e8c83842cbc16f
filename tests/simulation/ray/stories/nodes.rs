//! Stories of nodes that drain, or that live and do not do their part.

use super::*;

fn is_shutdown(call: &Call) -> bool {
    matches!(call.rpc, Rpc::Shutdown)
}

#[test]
fn a_node_that_sits_on_a_prepare_takes_no_work_until_it_answers_and_its_group_goes_elsewhere() {
    let mut world = World::new(0, 2);
    let group = world.create_group(&[3], PlacementStrategy::Pack);
    world.settle_except(is_prepare);
    let stuck = world.calls[0].node;
    world.find_overdue(is_prepare);
    let is_stuck = |call: &Call| call.node == stuck;
    world.settle_except(is_stuck);
    assert_eq!(world.group(group).state(), PlacementGroupState::Created);

    let next = world.create_group(&[3], PlacementStrategy::Pack);
    let owner = world.add_owner(stuck);
    let actor = world.register(owner, ActorCreationTaskSpec { is_detached: true, ..restartable(0) }, None);
    world.create(actor);
    world.settle_except(is_stuck);
    assert_eq!(
        (world.group(next).state(), world.actor(actor).state()),
        (PlacementGroupState::Pending, ActorState::Alive)
    );
    assert!(world.why(next).contains("has not answered a request to prepare bundles"), "{}", world.why(next));

    world.settle();
    world.check_accounts();
    assert_eq!(world.group(next).bundles[0].node_id, stuck.bytes());
}

#[test]
fn a_node_that_fails_every_prepare_is_left_alone_until_one_succeeds() {
    let mut world = World::new(0, 2);
    let group = world.create_group(&[3], PlacementStrategy::Pack);
    world.settle_except(is_prepare);
    let faulty = world.calls[0].node;
    let fails = |call: &Call| is_prepare(call) && call.node == faulty;
    for _ in 0..10 {
        let call = world.calls.extract_if(.., |call| fails(call)).next().unwrap();
        world.answer((call, None));
        world.settle_except(fails);
    }
    assert_eq!(world.group(group).state(), PlacementGroupState::Created);
    let next = world.create_group(&[3], PlacementStrategy::Pack);
    world.settle();
    world.check_accounts();
    assert_eq!(world.group(next).state(), PlacementGroupState::Created);
}

#[test]
fn a_group_gives_slow_nodes_longer_each_time() {
    let mut world = World::new(0, 1);
    world.create_group(&[3], PlacementStrategy::Pack);
    let timeouts = [(); 3].map(|()| {
        world.settle_except(is_prepare);
        let timeout = world.calls[0].overdue_after().unwrap();
        world.find_overdue(is_prepare);
        let late = world.intercept(is_prepare);
        world.answer(late);
        timeout.as_secs()
    });
    assert_eq!(timeouts, [5, 10, 20]);
}

#[test]
fn only_an_operators_drain_is_enforced_whatever_it_says_and_whatever_views_and_restarts_follow() {
    for (by, reason_message) in [(Drainer::Operator, "any words"), (Drainer::Ray, "drained by an operator")] {
        let mut world = World::new(0, 2);
        let node = world.other_node();
        let deadline_timestamp_ms = (world.gcs.now() + Duration::from_secs(60)).unix_ms() as i64;
        let request =
            DrainNodeRequest { reason_message: reason_message.into(), deadline_timestamp_ms, ..Default::default() };
        let view = world.raylets.get_mut(&node).unwrap().view();
        world.gcs.turn(|state, turn| state.on_drain_accepted(node, request, by, turn));
        world.gcs.turn(|state, turn| state.on_view(node, view, Some(deadline_timestamp_ms), turn));
        world.crash(usize::MAX);
        let shut_down = [59, 2].map(|seconds| {
            world.gcs.pass(Duration::from_secs(seconds));
            world.settle_except(is_shutdown);
            world.calls.iter().any(is_shutdown)
        });
        assert_eq!(shut_down, [false, by == Drainer::Operator]);
    }
}

#[test]
fn an_operators_drain_in_a_store_of_format_1_is_still_enforced() {
    for (reason_message, is_enforced) in [("drained by an operator", true), ("idle", false)] {
        let mut world = World::new(0, 2);
        let node_id = world.other_node().bytes();
        let record = DrainNodeRequest {
            node_id: node_id.clone(),
            reason: DrainNodeReason::Preemption.into(),
            reason_message: reason_message.into(),
            deadline_timestamp_ms: 1,
        };
        world.gcs.disk.apply(Write::put("MUSTER_RAY_DRAIN", node_id, record.encode_to_vec()));
        world.crash(0);
        world.settle_except(is_shutdown);
        assert_eq!(world.calls.iter().any(is_shutdown), is_enforced);
    }
}

#[test]
fn a_drain_that_only_a_view_tells_of_survives_a_restart() {
    let mut world = World::new(0, 2);
    let node = world.other_node();
    let view = world.raylets.get_mut(&node).unwrap().view();
    world.gcs.turn(|state, turn| state.on_view(node, view, Some(0), turn));
    world.crash(usize::MAX);
    assert!(world.gcs.nodes().is_draining(&node));
}

#[test]
fn a_gap_in_what_a_stranger_was_told_reaches_every_raylet_a_batch_at_a_time() {
    let mut world = World::new(0, 600);
    world.gcs.turn(|state, turn| state.resubscribe(SubscriberId::MIN, turn));
    let told = [(); 4].map(|()| {
        world.gcs.pass(Duration::ZERO);
        world.commit(usize::MAX);
        world.calls.len()
    });
    assert_eq!(told, [256, 512, 600, 600]);
}
