//! Lost, late and repeated messages, deaths of workers, owners and nodes, pauses and crashes of the GCS; then healing.

use muster_ray::state::Drainer;

use super::*;
use crate::{for_each_seed, pluck};

/// What a client has been told is stored.
#[derive(Clone, Copy)]
enum Promise {
    Registered(ActorId),
    Killed(ActorId),
    Made(GroupId),
    Removed(GroupId),
}

struct Storm {
    world: World,
    groups: Vec<GroupId>,
    unacknowledged: Vec<(crate::gcs::Receipt, Promise)>,
    acknowledged: Vec<Promise>,
}

impl Storm {
    fn step(&mut self) {
        let world = &mut self.world;
        let rng = &mut world.rng.fork();
        let actor = rng.choice(world.tasks.keys().copied().collect::<Vec<_>>());
        let group = rng.choice(&self.groups).copied();
        let node = *rng.choice(world.raylets.keys()).unwrap();
        let owner = *rng.choice(world.owners.keys()).unwrap();
        let mut promise = None;
        match (rng.u32(..306), actor, group) {
            (..8, ..) => {
                let creation = ActorCreationTaskSpec {
                    max_actor_restarts: rng.i64(-1..3),
                    is_detached: rng.u8(..4) == 0,
                    ..Default::default()
                };
                let group = if rng.u8(..4) == 0 { group } else { None };
                promise = Some(Promise::Registered(world.register(owner, creation, group)));
            }
            (8..24, Some(actor), _) => world.create(actor),
            (24..28, Some(actor), _) => {
                let no_restart = rng.bool();
                let killed = world.gcs.turn(|state, turn| state.kill_actor(&actor.0, true, no_restart, turn));
                promise = (no_restart && killed.is_ok()).then_some(Promise::Killed(actor));
            }
            (28..31, Some(actor), _) => world.gcs.turn(|state, turn| state.on_out_of_scope(actor, rng.u64(..2), turn)),
            (31..35, Some(actor), _) => {
                _ = world.gcs.turn(|state, turn| state.restart_for_lineage(&actor.0, rng.u64(..3), turn))
            }
            (35..40, ..) => {
                let sizes = Vec::from_iter((0..rng.usize(1..4)).map(|_| rng.u64(1..3)));
                let strategy = rng.i32(0..4);
                self.groups.push(world.create_group(&sizes, strategy.try_into().unwrap()));
                promise = self.groups.last().copied().map(Promise::Made);
            }
            (40..45, _, Some(group)) => {
                promise = world.latest().groups.record(&group).map(|_| Promise::Removed(group));
                world.gcs.turn(|state, turn| state.remove_group(group, turn));
            }
            (45..95, ..) => world.commit(rng.usize(1..8)),
            (95..175, ..) => _ = pluck(&mut world.calls, rng).map(|call| world.arrive(call)),
            (175..235, ..) => _ = pluck(&mut world.answers, rng).map(|answer| world.answer(answer)),
            // The request is lost, or the reply is. Either way the call is repeated.
            (235..241, ..) => world.answers.extend(pluck(&mut world.calls, rng).map(|call| (call, None))),
            (241..247, ..) => _ = rng.choice(&mut world.answers).map(|(_, answer)| *answer = None),
            (247..260, ..) => world.send_view(node),
            (260..263, ..) => {
                let raylet = world.raylets.get_mut(&node).unwrap();
                if let Some(worker) = rng.choice(raylet.workers.keys().copied().collect::<Vec<_>>()) {
                    raylet.exit(worker);
                }
            }
            // The report stays with the raylet, which so repeats it.
            (263..270, ..) => {
                _ = rng.choice(world.raylets[&node].exited.clone()).map(|worker| world.report_exit(node, worker))
            }
            (270..288, ..) => world.gcs.pass(Duration::from_millis(rng.u64(..400))),
            (288, ..) => world.gcs.pass(Duration::from_secs(60)),
            (289 | 290, ..) => _ = world.add_owner(node),
            // The raylet's report of this death is lost, or it is not.
            (291, ..) if owner != world.driver => {
                let home = world.owners.remove(&owner).unwrap();
                if rng.bool() {
                    world.report_exit(home, owner);
                }
            }
            (292 | 293, ..) if node != world.owners[&world.driver] => world.kill_node(node),
            (294..297, ..) if world.raylets.len() < 5 => {
                world.add_node();
                world.commit(usize::MAX);
            }
            (297 | 298, ..) => self.crash(),
            (299..304, ..) => world.find_overdue(|call| call.node == node),
            (304, ..) if node != world.owners[&world.driver] => {
                world.gcs.turn(|state, turn| state.on_drain_accepted(node, Default::default(), Drainer::Ray, turn))
            }
            _ => {}
        }
        if let Some(promise) = promise {
            self.unacknowledged.push((self.world.gcs.receipt(), promise));
        }
        let stored = self.unacknowledged.extract_if(.., |(receipt, _)| receipt.is_acknowledged());
        self.acknowledged.extend(stored.map(|(_, promise)| promise));
    }

    fn crash(&mut self) {
        let silently = self.world.rng.usize(..3);
        self.world.crash(silently);
        let state = &self.world.latest();
        for promise in &self.acknowledged {
            let is_kept = match promise {
                Promise::Registered(actor) => state.actors.record(actor).is_some(),
                Promise::Killed(actor) => {
                    state.actors.record(actor).is_some_and(|record| record.state() == ActorState::Dead)
                }
                Promise::Made(group) => state.groups.record(group).is_some(),
                Promise::Removed(group) => {
                    state.groups.record(group).is_some_and(|record| record.state() == PlacementGroupState::Removed)
                }
            };
            assert!(is_kept, "an acknowledged write was lost");
        }
    }
}

#[test]
fn faults_lose_nothing_and_healing_accounts_for_everything() {
    for_each_seed(|seed| {
        let mut storm = Storm {
            world: World::new(seed, 3),
            groups: Vec::new(),
            unacknowledged: Vec::new(),
            acknowledged: Vec::new(),
        };
        for _ in 0..800 {
            storm.step();
            storm.world.check();
        }
        let world = &mut storm.world;
        // Deaths whose verdict was lost in a crash are found again.
        let lost = Vec::from_iter(
            world.latest().nodes.live().map(|(node, _)| *node).filter(|node| !world.raylets.contains_key(node)),
        );
        lost.into_iter().for_each(|node| world.kill_node(node));
        for _ in 0..5 {
            world.gcs.pass(Duration::from_secs(2));
            world.settle();
        }
        world.check_accounts();
        world.check_nothing_fits();

        world
            .tasks
            .keys()
            .for_each(|actor| _ = world.gcs.turn(|state, turn| state.kill_actor(&actor.0, true, true, turn)));
        storm.groups.iter().for_each(|group| world.gcs.turn(|state, turn| state.remove_group(*group, turn)));
        world.settle();
        world.check_accounts();
        assert!(world.raylets.values().all(|raylet| raylet.free() == raylet::CPUS && raylet.queued.is_empty()));
    });
}
