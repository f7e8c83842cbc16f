//! Stories of actors.

use super::*;

#[test]
fn a_worker_granted_after_a_kill_goes_back() {
    let mut world = World::new(0, 1);
    let actor = world.start(world.driver, restartable(0), is_lease);
    let grant = world.intercept(is_lease);
    world.gcs.turn(|state, turn| state.kill_actor(&actor.0, true, true, turn)).unwrap();
    world.answer(grant);
    assert!(world.is_empty());
    assert_eq!((world.reason(actor), world.answers_to_create(actor)), (Some(Reason::RayKill), vec![19]));
}

#[test]
fn a_cancellation_that_overtakes_its_lease_is_repeated() {
    let mut world = World::new(0, 1);
    world.create_group(&[raylet::CPUS], PlacementStrategy::Pack);
    let actor = world.start(world.driver, restartable(0), is_lease);
    world.gcs.turn(|state, turn| state.kill_actor(&actor.0, true, true, turn)).unwrap();
    world.commit(usize::MAX);
    let too_early = world.intercept(|call| matches!(call.rpc, Rpc::CancelLease(_)));
    world.answer(too_early);
    world.settle();
    assert!(world.raylets.values().all(|raylet| raylet.queued.is_empty()) && !world.calls.iter().any(is_lease));
}

#[test]
fn an_owners_death_ends_its_actors_at_every_stage_but_spares_detached_ones() {
    for (stage, by_node) in STAGES.into_iter().flat_map(|stage| [(stage, false), (stage, true)]) {
        let mut world = World::new(0, 2);
        let home = world.other_node();
        let owner = world.add_owner(home);
        let detached = ActorCreationTaskSpec { is_detached: true, ..restartable(-1) };
        let unresolved = [restartable(-1), detached.clone()].map(|creation| world.register(owner, creation, None));
        let [owned, free] = [restartable(-1), detached].map(|creation| world.start(owner, creation, stage));
        world.owners.remove(&owner);
        if by_node {
            world.kill_node(home)
        } else {
            world.report_exit(home, owner)
        }
        world.settle();
        world.check_accounts();
        assert_eq!(
            [owned, unresolved[0], unresolved[1]].map(|actor| world.reason(actor)),
            [Some(Reason::OwnerDied); 3]
        );
        assert_eq!(world.actor(free).state(), ActorState::Alive);
    }
}

#[test]
fn an_owner_is_believed_alive_through_failed_calls_until_its_raylet_says_otherwise() {
    let mut world = World::new(0, 1);
    let owner = world.add_owner(world.owners[&world.driver]);
    let actor = world.start(owner, restartable(0), STAGES[2]);
    for _ in 0..10 {
        let watch = world.calls.pop().unwrap();
        world.answer((watch, None));
        world.settle();
    }
    assert_eq!(world.actor(actor).state(), ActorState::Alive);
    world.owners.remove(&owner);
    assert!(world.is_empty() && world.reason(actor) == Some(Reason::OwnerDied));
}

#[test]
fn repeated_requests_and_replies_make_one_actor() {
    let mut world = World::new(0, 1);
    let actor = world.start(world.driver, restartable(0), is_push);
    let again = world.creation(actor);
    world.gcs.turn(|state, turn| state.register_actor(again, turn)).unwrap();
    world.create(actor);
    let pushed = world.intercept(is_push);
    [pushed.clone(), pushed].into_iter().for_each(|answer| world.answer(answer));
    world.create(actor);
    world.settle();
    world.check_accounts();
    assert_eq!((world.constructed.len(), world.answers_to_create(actor)), (1, vec![0, 0]));
}

#[test]
fn a_late_reply_from_a_dead_worker_does_not_bring_the_actor_to_life() {
    let mut world = World::new(0, 1);
    let actor = world.start(world.driver, restartable(0), is_push);
    let late = world.intercept(is_push);
    world.crash_worker_of(actor);
    world.answer(late);
    assert!(world.is_empty() && world.reason(actor) == Some(Reason::WorkerDied));
}

#[test]
fn lineage_restarts_an_actor_once_for_each_counter_and_its_name_waits_for_it() {
    let mut world = World::new(0, 1);
    let actor = world.start(world.driver, ActorCreationTaskSpec { name: "a".into(), ..restartable(1) }, STAGES[2]);
    world.gcs.turn(|state, turn| state.on_out_of_scope(actor, 0, turn));
    assert!(world.is_empty() && world.latest().actors.all_named().count() == 1);
    (0..2).for_each(|_| world.gcs.turn(|state, turn| state.restart_for_lineage(&actor.0, 1, turn)).unwrap());
    world.gcs.turn(|state, turn| state.on_out_of_scope(actor, 0, turn));
    world.settle();
    assert_eq!((world.actor(actor).state(), world.actor(actor).num_restarts), (ActorState::Alive, 1));
    world.gcs.turn(|state, turn| state.on_out_of_scope(actor, 1, turn));
    assert!(world.is_empty() && world.latest().actors.all_named().count() == 0);
}

#[test]
fn a_graceful_kill_is_forced_after_its_time() {
    let mut world = World::new(0, 1);
    let actor = world.start(world.driver, restartable(0), STAGES[2]);
    world.gcs.turn(|state, turn| state.on_out_of_scope(actor, 0, turn));
    world.gcs.pass(Duration::from_secs(30));
    world.commit(usize::MAX);
    let forced = world
        .calls
        .iter()
        .filter_map(|call| if let Rpc::Kill(request, _) = &call.rpc { Some(request.force_kill) } else { None });
    assert_eq!(Vec::from_iter(forced), [false, true]);
}

#[test]
fn a_preemption_costs_no_restart() {
    let mut world = World::new(0, 2);
    let spot = world.other_node();
    let owner = world.add_owner(spot);
    let actor = world.start(owner, ActorCreationTaskSpec { is_detached: true, ..restartable(1) }, STAGES[2]);
    let drain = DrainNodeRequest {
        node_id: spot.bytes(),
        reason: DrainNodeReason::Preemption.into(),
        deadline_timestamp_ms: 1,
        ..Default::default()
    };
    world.gcs.turn(|state, turn| {
        (state.preempt_actors(spot, turn), state.on_drain_accepted(spot, drain, Drainer::Ray, turn))
    });
    world.commit(usize::MAX);
    world.crash(0);
    world.kill_node(spot);
    world.settle();
    world.crash_worker_of(actor);
    assert_eq!((world.actor(actor).state(), world.actor(actor).num_restarts), (ActorState::Alive, 2));
    assert_eq!(
        world.latest().nodes.get(&spot).unwrap().info.death_info.as_ref().unwrap().reason(),
        node_death_info::Reason::AutoscalerDrainPreempted
    );
}

#[test]
fn at_every_stage_an_actor_survives_a_restart_of_the_gcs_and_can_be_killed_after_it() {
    for stage in STAGES {
        let mut world = World::new(0, 1);
        let actor = world.start(world.driver, restartable(0), stage);
        // The call that was held back takes effect, and its reply is lost.
        Vec::from_iter(world.calls.extract_if(.., |call| stage(call)))
            .into_iter()
            .for_each(|call| _ = world.arrive(call));
        world.crash(0);
        world.settle();
        world.check_accounts();
        assert_eq!((world.actor(actor).state(), world.constructed.len()), (ActorState::Alive, 1));
        world.gcs.turn(|state, turn| state.kill_actor(&actor.0, true, true, turn)).unwrap();
        assert!(world.is_empty());
    }
}

#[test]
fn an_actor_that_only_waits_at_a_node_loses_nothing_with_it() {
    let mut world = World::new(0, 2);
    let doomed = world.other_node();
    let owner = world.add_owner(doomed);
    let actor = world.start(owner, ActorCreationTaskSpec { is_detached: true, ..restartable(0) }, is_lease);
    world.kill_node(doomed);
    world.settle();
    world.check_accounts();
    assert_eq!((world.actor(actor).state(), world.actor(actor).num_restarts), (ActorState::Alive, 0));
}

#[test]
fn after_a_restart_an_actor_waits_for_its_owners_raylet_unless_that_does_not_answer() {
    for home_answers in [true, false] {
        let mut world = World::new(0, 2);
        let (home, other) = (world.owners[&world.driver], world.other_node());
        world.start(world.driver, restartable(0), is_lease);
        world.crash(0);
        world.settle_except(|call| call.node == home);
        assert!(!world.calls.iter().any(is_lease) && world.raylets[&other].workers.is_empty());

        if !home_answers {
            world.find_overdue(|call| matches!(call.rpc, Rpc::KeepOnlyWorkers(_)));
        }
        world.settle_except(|call| is_lease(call) || (call.node == home && !home_answers));
        let asked = Vec::from_iter(world.calls.iter().filter(|call| is_lease(call)).map(|call| call.node));
        assert_eq!(asked, [if home_answers { home } else { other }]);
    }
}

#[test]
fn a_node_that_recovers_is_given_its_waiting_actors_a_batch_at_a_time() {
    let mut world = World::new(0, 1);
    for _ in 0..300 {
        let actor = world.register(world.driver, restartable(0), None);
        world.create(actor);
    }
    world.crash(usize::MAX);
    world.commit(usize::MAX);
    for _ in 0..2 {
        let done = world.intercept(|call| matches!(call.rpc, Rpc::KeepOnlyWorkers(_) | Rpc::KeepOnlyBundles(_)));
        world.answer(done);
    }
    let asked = [(); 2].map(|()| {
        world.gcs.pass(Duration::ZERO);
        world.commit(usize::MAX);
        world.calls.iter().filter(|call| is_lease(call)).count()
    });
    assert_eq!(asked, [256, 300]);
}

#[test]
fn a_pinned_actor_waits_for_its_node_to_answer_and_is_left_to_its_owners_raylet_once_that_node_is_dead() {
    let mut world = World::new(0, 2);
    let node = world.other_node();
    let affinity = NodeAffinitySchedulingStrategy { node_id: node.bytes(), ..Default::default() };
    let actor = world.register_with(world.driver, restartable(0), |task| {
        let scheduling_strategy = Some(Scheduling::NodeAffinitySchedulingStrategy(affinity));
        task.scheduling_strategy = Some(SchedulingStrategy { scheduling_strategy });
    });
    let asked = |world: &mut World| {
        world.gcs.pass(Duration::from_secs(1));
        world.settle_except(|call| is_lease(call) || matches!(call.rpc, Rpc::CancelLease(_)));
        Vec::from_iter(world.calls.iter().filter(|call| is_lease(call)).map(|call| call.node))
    };
    world.gcs.turn(|state, turn| state.on_node_unanswered(node, "a request", turn));
    world.create(actor);
    assert_eq!(asked(&mut world), []);
    world.gcs.turn(|state, turn| state.on_node_answered(node, turn));
    assert_eq!(asked(&mut world), [node]);
    world.kill_node(node);
    assert_eq!(asked(&mut world), [node, world.owners[&world.driver]]);
}

#[test]
fn a_new_leader_asks_after_many_actors_in_steps_and_misses_none() {
    let mut world = World::new(0, 1);
    let mut actors = BTreeSet::from_iter((0..1200).map(|_| world.register(world.driver, restartable(0), None)));
    world.commit(usize::MAX);
    world.crash(0);
    let watched = |world: &mut World| {
        world.commit(usize::MAX);
        let actor_of = |call: &Call| if let Rpc::AwaitRefDeleted(_, actor) = call.rpc { Some(actor) } else { None };
        world.calls.iter().filter_map(actor_of).collect::<Vec<_>>()
    };
    let first = watched(&mut world);
    let killed = *actors.iter().find(|actor| !first.contains(actor)).expect("some are left for later");
    world.gcs.turn(|state, turn| state.kill_actor(&killed.0, true, true, turn)).unwrap();
    actors.remove(&killed);
    (0..10).for_each(|_| world.gcs.pass(Duration::from_millis(100)));
    let mut all = watched(&mut world);
    all.sort();
    assert_eq!(all, Vec::from_iter(actors));
}
