//! Stories of what a store holds when the GCS starts.

use muster_gcs::store::{KV, META, RESTORED_KEY};

use super::*;

impl World {
    /// Rewrites the record, as an older or a laxer GCS might have stored it.
    fn rewrite<M: Message + Default>(&mut self, table: &'static str, key: Bytes, change: impl FnOnce(&mut M)) {
        let mut record = M::decode(self.gcs.disk.clone().take(table)[&key].clone()).unwrap();
        change(&mut record);
        self.gcs.disk.apply(Write::put(table, key, record.encode_to_vec()));
    }

    fn restore_backup(&mut self, backup: Contents) {
        self.gcs.disk = backup;
        self.gcs.disk.apply(Write::put(META, RESTORED_KEY, ""));
        self.reader = Reader::default();
        self.crash(0);
        self.commit(usize::MAX);
        self.gcs.disk.apply(Write::delete(META, RESTORED_KEY));
    }
}

#[test]
fn a_store_opens_with_records_that_would_be_refused_today() {
    let mut world = World::new(0, 2);
    let node = world.other_node();
    let actor = world.register(world.driver, ActorCreationTaskSpec { is_detached: true, ..restartable(0) }, None);
    world.create(actor);
    let [odd, empty] = [(); 2].map(|()| world.create_group(&[9], PlacementStrategy::Pack));
    world.settle();

    world.rewrite("NODE", node.bytes(), |info: &mut GcsNodeInfo| info.node_manager_port = 70_000);
    world.rewrite("ACTOR_TASK_SPEC", actor.bytes(), |task: &mut TaskSpec| {
        task.required_resources.insert("debt".into(), -1.0);
        task.caller_address = None;
    });
    world.rewrite("PLACEMENT_GROUP", odd.bytes(), |group: &mut PlacementGroupTableData| {
        group.bundles[0].unit_resources = (0..300).map(|kind| (format!("kind {kind}"), 1.0)).collect();
        group.bundles[0].label_selector = [("zone".into(), "in(a".into())].into();
    });
    world.rewrite("PLACEMENT_GROUP", empty.bytes(), |group: &mut PlacementGroupTableData| group.bundles.clear());
    world.crash(0);
    world.settle();
    assert!(world.gcs.nodes().live(&node).is_some());
    assert_eq!(world.actor(actor).state(), ActorState::Alive);
    assert_eq!(
        [odd, empty].map(|id| world.group(id).state()),
        [PlacementGroupState::Pending, PlacementGroupState::Created]
    );
}

#[test]
fn stored_pins_outlast_their_limit_and_a_package_leaves_the_store_with_its_last_pin() {
    let mut world = World::new(0, 1);
    let expiry = (world.gcs.now() + Duration::from_secs(60)).unix_ms().to_string();
    let uris = Vec::from_iter((0..40).map(|number| format!("gcs://{number}{}", "x".repeat(1 << 20))));
    for uri in &uris {
        world.gcs.disk.apply(Write::put("MUSTER_RAY_PIN", uri.clone(), expiry.clone()));
        world.gcs.disk.apply(Write::put(KV, uri.clone(), "package"));
    }
    world.crash(0);
    let packages = [59, 2].map(|seconds| {
        world.gcs.pass(Duration::from_secs(seconds));
        // No effect goes out, so only the batch itself can delete a package.
        world.crash(usize::MAX);
        ["MUSTER_RAY_PIN", KV].map(|table| world.gcs.disk.clone().take(table).len())
    });
    assert_eq!(packages, [[40, 40], [0, 0]]);
}

#[test]
fn after_a_backup_is_restored_no_actor_starts_on_its_word_and_those_still_running_go_on() {
    let mut world = World::new(0, 1);
    let detached = || ActorCreationTaskSpec { is_detached: true, ..restartable(-1) };
    let [kept, killed_since] = [(); 2].map(|()| world.start(world.driver, detached(), STAGES[2]));
    let constructed_since = world.start(world.driver, detached(), is_push);
    let leased_since = world.register(world.driver, detached(), None);
    world.create(leased_since);
    world.commit(usize::MAX);
    let backup = world.gcs.disk.clone();

    world.settle();
    let job_since = world.gcs.turn(|state, turn| state.next_job_id(turn)).unwrap();
    world.gcs.turn(|state, turn| state.kill_actor(&killed_since.0, true, true, turn)).unwrap();
    world.settle();
    let constructed = world.constructed.len();

    world.restore_backup(backup);
    // The doubt outlasts another restart.
    world.crash(0);
    world.settle();
    world.check_accounts();
    assert_eq!(world.constructed.len(), constructed);
    let states = [kept, killed_since, constructed_since, leased_since].map(|actor| world.actor(actor).state());
    assert_eq!(states, [ActorState::Alive, ActorState::Dead, ActorState::Dead, ActorState::Dead]);
    assert!(world.gcs.turn(|state, turn| state.next_job_id(turn)).unwrap() > job_since);

    world.crash_worker_of(kept);
    assert_eq!((world.actor(kept).state(), world.actor(kept).num_restarts), (ActorState::Alive, 1));
}
