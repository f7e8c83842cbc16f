//! Orders of events that a real cluster seldom reaches.

mod actors;
mod groups;
mod nodes;
mod stores;

use muster_gcs::store::{Contents, Write};
use muster_proto::ray::actor_death_cause::Context;
use muster_proto::ray::actor_died_error_context::Reason;
use muster_proto::ray::autoscaler::{DrainNodeReason, DrainNodeRequest};
use muster_proto::ray::placement_group_stats::SchedulingState;
use muster_ray::ids::SubscriberId;
use muster_ray::state::{Drainer, Explainer};

use super::*;

fn is_lease(call: &Call) -> bool {
    matches!(call.rpc, Rpc::Lease(..))
}

fn is_push(call: &Call) -> bool {
    matches!(call.rpc, Rpc::Push(..))
}

fn is_prepare(call: &Call) -> bool {
    matches!(call.rpc, Rpc::Prepare { .. })
}

fn is_commit(call: &Call) -> bool {
    matches!(call.rpc, Rpc::Commit { .. })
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

    fn why(&self, id: impl ToString) -> String {
        let (stored, seen) = (self.gcs.driver.stored(), self.gcs.machine().observations());
        let explainer =
            Explainer { stored: &stored, seen: &seen, node_list: &self.gcs.host.nodes(), demand: &Vec::new };
        explainer.explain(&id.to_string()).remove(0).summary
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
