//! Orders of events that a real cluster seldom reaches.

use muster_proto::ray::actor_death_cause::Context;
use muster_proto::ray::actor_died_error_context::Reason;
use muster_proto::ray::autoscaler::{DrainNodeReason, DrainNodeRequest};

use super::*;

fn is_lease(call: &Call) -> bool {
    matches!(call.ask, Ask::Lease(..))
}

fn is_push(call: &Call) -> bool {
    matches!(call.ask, Ask::Push(..))
}

fn is_prepare(call: &Call) -> bool {
    matches!(call.ask, Ask::Prepare { .. })
}

fn is_commit(call: &Call) -> bool {
    matches!(call.ask, Ask::Commit { .. })
}

fn restartable(max_actor_restarts: i64) -> ActorCreationTaskSpec {
    ActorCreationTaskSpec { max_actor_restarts, ..Default::default() }
}

/// The calls to hold back, to stop an actor at each stage after its creation is asked for.
const STAGES: [fn(&Call) -> bool; 3] = [is_lease, is_push, |_| false];

impl World {
    fn start(&mut self, owner: WorkerId, creation: ActorCreationTaskSpec, is_held: fn(&Call) -> bool) -> ActorId {
        let actor = self.register(owner, creation, None);
        self.create(actor);
        self.settle_except(is_held);
        actor
    }

    fn other_node(&self) -> NodeId {
        *self.raylets.keys().find(|node| **node != self.owners[&self.driver]).unwrap()
    }

    /// Lets the first such call arrive, and keeps its answer from the GCS.
    fn intercept(&mut self, is_it: impl Fn(&Call) -> bool) -> (Call, Option<Answer>) {
        let call = self.calls.extract_if(.., |call| is_it(call)).next().unwrap();
        assert!(self.arrive(call));
        self.answers.pop().unwrap()
    }

    fn reason(&self, actor: ActorId) -> Option<Reason> {
        let Context::ActorDiedErrorContext(died) = self.actor(actor).death_cause?.context? else { return None };
        Some(died.reason())
    }

    /// The status of each answer to the actor's `CreateActor`.
    fn answers_to_create(&self, actor: ActorId) -> Vec<i32> {
        let code = |effect: &Effect| match effect {
            Effect::Created(id, reply) if *id == actor => Some(reply.status.as_ref().map_or(0, |status| status.code)),
            _ => None,
        };
        self.told.iter().filter_map(code).collect()
    }

    fn crash_worker_of(&mut self, actor: ActorId) {
        let Address { node_id, worker_id, .. } = self.actor(actor).address.unwrap();
        self.raylets.get_mut(&NodeId::parse(&node_id).unwrap()).unwrap().exit(WorkerId::parse(&worker_id).unwrap());
        self.settle();
    }

    fn is_empty(&mut self) -> bool {
        self.settle();
        self.check_accounts();
        self.raylets.values().all(|raylet| raylet.free() == raylet::CPUS)
    }
}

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
    let too_early = world.intercept(|call| matches!(call.ask, Ask::CancelLease(_)));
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
fn lineage_revives_an_actor_once_for_each_counter_and_its_name_waits_for_it() {
    let mut world = World::new(0, 1);
    let actor = world.start(world.driver, ActorCreationTaskSpec { name: "a".into(), ..restartable(1) }, STAGES[2]);
    world.gcs.turn(|state, turn| state.on_out_of_scope(actor, 0, turn));
    assert!(world.is_empty() && world.gcs.machine.actors.all_named().count() == 1);
    (0..2).for_each(|_| world.gcs.turn(|state, turn| state.revive_actor(&actor.0, 1, turn)).unwrap());
    world.gcs.turn(|state, turn| state.on_out_of_scope(actor, 0, turn));
    world.settle();
    assert_eq!((world.actor(actor).state(), world.actor(actor).num_restarts), (ActorState::Alive, 1));
    world.gcs.turn(|state, turn| state.on_out_of_scope(actor, 1, turn));
    assert!(world.is_empty() && world.gcs.machine.actors.all_named().count() == 0);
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
        .filter_map(|call| if let Ask::Kill(request, _) = &call.ask { Some(request.force_kill) } else { None });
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
    world.gcs.turn(|state, turn| (state.preempt_actors(spot, turn), state.on_drain_accepted(spot, drain, turn)));
    world.commit(usize::MAX);
    world.crash(0);
    world.kill_node(spot);
    world.settle();
    world.crash_worker_of(actor);
    assert_eq!((world.actor(actor).state(), world.actor(actor).num_restarts), (ActorState::Alive, 2));
    assert_eq!(
        world.gcs.machine.nodes[&spot].info.death_info.as_ref().unwrap().reason(),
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
fn a_group_removed_in_mid_prepare_frees_its_bundles_at_once_and_a_late_success_is_undone() {
    let mut world = World::new(0, 2);
    let group = world.create_group(&[3, 3], PlacementStrategy::Spread);
    let slow = world.other_node();
    let is_slow = |call: &Call| is_prepare(call) && call.node == slow;
    world.settle_except(is_slow);
    world.gcs.turn(|state, turn| state.remove_group(group, turn));
    world.settle_except(is_slow);
    assert!(world.raylets.values().all(|raylet| raylet.bundles.is_empty()));

    let late = world.intercept(is_slow);
    assert_eq!(world.raylets[&slow].bundles.len(), 1);
    world.answer(late);
    for _ in 0..50 {
        world.commit(usize::MAX);
        let removal = world.calls.pop().expect("cleaning up is retried for as long as the node lives");
        world.answer((removal, None));
    }
    assert!(world.is_empty());
}

#[test]
fn a_view_already_on_its_way_does_not_erase_a_reservation() {
    let mut world = World::new(0, 1);
    let node = world.owners[&world.driver];
    let stale = world.raylets.get_mut(&node).unwrap().view();
    let first = world.create_group(&[3], PlacementStrategy::Pack);
    world.gcs.pass(Duration::ZERO);
    world.gcs.turn(|state, turn| state.on_view(node, stale, None, turn));
    world.create_group(&[3], PlacementStrategy::Pack);
    world.gcs.pass(Duration::ZERO);
    world.commit(usize::MAX);
    assert!(matches!(&world.calls[..], [Call { ask: Ask::Prepare { group, .. }, .. }] if *group == first));
}

#[test]
fn a_group_that_cannot_be_placed_or_waits_on_a_hung_node_holds_up_no_other() {
    let mut world = World::new(0, 2);
    let too_large = world.create_group(&[9], PlacementStrategy::Pack);
    let hung = world.create_group(&[3], PlacementStrategy::Pack);
    world.settle_except(is_prepare);
    let next = world.create_group(&[3], PlacementStrategy::Pack);
    world.settle_except(|call| matches!(call.ask, Ask::Prepare { group, .. } if group == hung));
    use PlacementGroupState::*;
    assert_eq!([too_large, hung, next].map(|group| world.group(group).state()), [Pending, Pending, Created]);
}

#[test]
fn an_actor_that_waits_on_a_removed_group_dies_with_a_cause() {
    let mut world = World::new(0, 1);
    let group = world.create_group(&[9], PlacementStrategy::Pack);
    let [waiting, later] = [(); 2].map(|()| world.register(world.driver, restartable(-1), Some(group)));
    world.create(waiting);
    world.settle_except(is_lease);
    world.gcs.turn(|state, turn| state.remove_group(group, turn));
    world.create(later);
    assert!(world.is_empty());
    for actor in [waiting, later] {
        assert!(matches!(world.actor(actor).death_cause.unwrap().context, Some(Context::ActorUnschedulableContext(_))));
        assert_eq!(world.answers_to_create(actor), [19]);
    }
}

#[test]
fn a_group_outlives_a_nodes_death_and_a_restart_in_each_phase() {
    for (phase, restarts) in
        [is_prepare, is_commit, |_: &Call| false].into_iter().flat_map(|phase| [(phase, false), (phase, true)])
    {
        let mut world = World::new(0, 2);
        let group = world.create_group(&[3, 3], PlacementStrategy::StrictSpread);
        let doomed = world.other_node();
        world.settle_except(phase);
        world.kill_node(doomed);
        if restarts {
            world.crash(usize::MAX);
        }
        world.settle();
        assert_ne!(world.group(group).state(), PlacementGroupState::Created);
        world.add_node();
        world.settle();
        world.check_accounts();
        assert_eq!(world.group(group).state(), PlacementGroupState::Created);
    }
}

#[test]
fn bundles_share_one_value_of_the_topology_label_and_fractions_fit_as_in_ray() {
    let mut world = World::new(0, 1);
    let racks = ["a", "b", "b"].map(|rack| {
        let node = NodeId::drawn_from(&mut world.rng);
        let labels = [("rack".into(), rack.into())].into();
        let resources_total = [("GPU".into(), 1.0)].into();
        let info = GcsNodeInfo {
            node_id: node.bytes(),
            node_manager_address: "::1".into(),
            labels,
            resources_total,
            ..Default::default()
        };
        world.gcs.turn(|state, turn| state.register_node(info, turn)).unwrap();
        node
    });
    let id = GroupId::drawn_from(&mut world.rng);
    let spec = PlacementGroupSpec {
        placement_group_id: id.bytes(),
        creator_job_id: JOB.bytes(),
        bundles: vec![Bundle { unit_resources: [("GPU".into(), 1.0 / 6.0)].into(), ..Default::default() }; 12],
        topology_strategy: [("rack".into(), PlacementStrategy::StrictPack.into())].into(),
        ..Default::default()
    };
    world.gcs.turn(|state, turn| state.create_group(spec, turn)).unwrap();
    world.settle_except(is_prepare);
    assert_eq!(BTreeSet::from_iter(world.calls.iter().map(|call| call.node)), [racks[1], racks[2]].into());
    assert_eq!(world.group(id).topology_assignments["rack"], "b");
}
