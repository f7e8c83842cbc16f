//! Stories of placement groups.

use super::*;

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
    assert!(matches!(&world.calls[..], [Call { rpc: Rpc::Prepare { group, .. }, .. }] if *group == first));
}

#[test]
fn a_group_that_cannot_be_placed_or_waits_on_a_hung_node_holds_up_no_other() {
    let mut world = World::new(0, 2);
    let too_large = world.create_group(&[9], PlacementStrategy::Pack);
    let hung = world.create_group(&[3], PlacementStrategy::Pack);
    world.settle_except(is_prepare);
    let next = world.create_group(&[3], PlacementStrategy::Pack);
    world.settle_except(|call| matches!(call.rpc, Rpc::Prepare { group, .. } if group == hung));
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
    let by_rack = muster_ray::state::Level { label: "rack".into(), strategy: PlacementStrategy::StrictPack.into() };
    let spec = PlacementGroupSpec {
        placement_group_id: id.bytes(),
        creator_job_id: JOB.bytes(),
        bundles: vec![Bundle { unit_resources: [("GPU".into(), 1.0 / 6.0)].into(), ..Default::default() }; 12],
        topology_strategy: vec![prost::Message::encode_to_vec(&by_rack).into()],
        ..Default::default()
    };
    world.gcs.turn(|state, turn| state.create_group(spec, turn)).unwrap();
    world.settle_except(is_prepare);
    assert_eq!(BTreeSet::from_iter(world.calls.iter().map(|call| call.node)), [racks[1], racks[2]].into());
    assert_eq!(world.group(id).topology_assignments["rack"], "b");
}

#[test]
fn a_freed_node_goes_to_a_group_that_lost_bundles_and_then_to_the_oldest_without_trying_the_rest() {
    let mut world = World::new(0, 2);
    let [first, second] = [(); 2].map(|()| world.create_group(&[4], PlacementStrategy::Pack));
    let waiting = [(); 20].map(|()| world.create_group(&[4], PlacementStrategy::Pack));
    let impossible = world.create_group(&[1, 1, 1], PlacementStrategy::StrictSpread);
    world.settle();
    let why = |world: &World, id| world.group(id).stats.unwrap().scheduling_state();
    assert_eq!(
        [waiting[19], impossible].map(|id| why(&world, id)),
        [SchedulingState::NoResources, SchedulingState::Infeasible]
    );

    let is_on_head = world.group(first).bundles[0].node_id == world.owners[&world.driver].bytes();
    let (holder, bereft) = if is_on_head { (first, second) } else { (second, first) };
    world.kill_node(world.other_node());
    for (leaves, successor) in [(holder, bereft), (bereft, waiting[0]), (waiting[0], waiting[1])] {
        world.gcs.turn(|state, turn| state.remove_group(leaves, turn));
        world.settle();
        assert_eq!(world.group(successor).state(), PlacementGroupState::Created);
    }
    world.gcs.turn(|state, turn| state.remove_group(waiting[19], turn));
    assert_eq!(world.group(waiting[19]).stats.unwrap().scheduling_attempt, 0);
}

#[test]
fn groups_that_each_hold_what_the_other_lacks_are_in_a_deadlock_unless_other_work_could_free_them() {
    let mut world = World::new(0, 1);
    let bystander = world.create_group(&[4], PlacementStrategy::Pack);
    world.settle();
    let [(first, first_loss), (second, second_loss)] = [(); 2].map(|()| {
        let [node, _] = [(); 2].map(|()| world.add_node());
        let group = world.create_group(&[4, 4], PlacementStrategy::Spread);
        world.settle();
        (group, node)
    });
    [first_loss, second_loss].into_iter().for_each(|node| world.kill_node(node));
    world.settle();
    assert!(world.why(second).contains("busy now"), "{}", world.why(second));

    world.kill_node(NodeId::parse(&world.group(bystander).bundles[0].node_id).unwrap());
    world.settle();
    for (group, other) in [(first, second), (second, first)] {
        let why = world.why(group);
        assert!(why.contains("deadlock") && why.contains(&format!("{other:.8}")), "{why}");
    }
}

#[test]
fn a_packed_group_keeps_to_the_closest_domain_with_the_least_to_spare_and_spills_only_if_none_has_room() {
    let mut world = World::new(0, 1);
    let mut places = BTreeMap::new();
    for place in ["a1", "a1", "a1", "a2", "a2", "b3", "b4", "b5", "b6", "c7", "d8", "e9"] {
        let node = NodeId::drawn_from(&mut world.rng);
        let info = GcsNodeInfo {
            node_id: node.bytes(),
            node_manager_address: "::1".into(),
            labels: [("rack".into(), place[..1].into()), ("ray.io/gpu-domain".into(), place[1..].into())].into(),
            resources_total: [("GPU".into(), 1.0)].into(),
            ..Default::default()
        };
        world.gcs.turn(|state, turn| state.register_node(info, turn)).unwrap();
        places.insert(node, place);
    }
    let chosen = [2, 4, 3, 3].map(|size| {
        let spec = PlacementGroupSpec {
            placement_group_id: GroupId::drawn_from(&mut world.rng).bytes(),
            creator_job_id: JOB.bytes(),
            bundles: vec![Bundle { unit_resources: [("GPU".into(), 1.0)].into(), ..Default::default() }; size],
            ..Default::default()
        };
        let earlier = world.calls.len();
        world.gcs.turn(|state, turn| state.create_group(spec, turn)).unwrap();
        world.settle_except(is_prepare);
        Vec::from_iter(BTreeSet::from_iter(world.calls[earlier..].iter().map(|call| places[&call.node]))).join(" ")
    });
    assert_eq!(chosen, ["a2", "b3 b4 b5 b6", "a1", "c7 d8 e9"]);
}

#[test]
fn an_actor_is_kept_from_its_owners_raylet_while_its_group_is_placed_and_then_goes_to_its_bundle() {
    let mut world = World::new(0, 1);
    let head = world.owners[&world.driver];
    world.create_group(&[4], PlacementStrategy::Pack);
    world.settle();
    let other = world.add_node();
    let group = world.create_group(&[1], PlacementStrategy::Pack);
    let actor = world.register(world.driver, restartable(0), Some(group));
    world.create(actor);
    world.settle_except(is_prepare);
    assert!(!world.calls.iter().any(is_lease) && world.raylets[&head].queued.is_empty());
    world.settle_except(is_lease);
    assert_eq!(Vec::from_iter(world.calls.iter().filter(|call| is_lease(call)).map(|call| call.node)), [other]);
}
