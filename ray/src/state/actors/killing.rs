//! Ending the process that an actor runs in: by asking, and after a while by force.

use muster_common::Time;
use muster_proto::ray::actor_death_cause::Context;
use muster_proto::ray::{ActorDeathCause, KillLocalActorRequest};

use super::{Actors, Step};
use crate::ids::{ActorId, LeaseId, NodeId, WorkerId};
use crate::state::calls::Rpc;
use crate::state::step::ITEMS_PER_TURN;

pub(super) struct Kill {
    pub actor: ActorId,
    pub node: NodeId,
    pub worker: WorkerId,
    /// The lease that the worker was granted under, if that is to end with it.
    pub lease: Option<LeaseId>,
    pub cause: Option<Context>,
    pub force: bool,
}

/// A worker that was asked to exit, with when and how to force it.
pub(super) struct Exiting {
    node: NodeId,
    force_at: Time,
    request: Box<KillLocalActorRequest>,
}

impl Actors {
    pub(super) fn kill_worker(&mut self, Kill { actor, node, worker, lease, cause, force }: Kill, step: &mut Step) {
        if !step.is_alive(&node) || step.others.workers.is_dead(&worker) {
            if let Some(lease) = lease {
                self.forget_lease(lease);
            }
            return;
        }
        let request = KillLocalActorRequest {
            intended_actor_id: actor.bytes(),
            worker_id: worker.bytes(),
            force_kill: force,
            death_cause: Some(ActorDeathCause { context: cause }),
        };
        if let Some(grace) = self.graceful_shutdown
            && !force
            && !self.exiting.contains_key(&worker)
        {
            let force_at = step.now + grace;
            let request = Box::new(KillLocalActorRequest { force_kill: true, ..request.clone() });
            self.exiting.insert(worker, Exiting { node, force_at, request });
            self.force_kills.set(force_at, worker);
        }
        step.call(node, Rpc::Kill(Box::new(request), lease));
    }

    pub(super) fn cancel_force_kill(&mut self, worker: WorkerId) {
        if let Some(exiting) = self.exiting.remove(&worker) {
            self.force_kills.cancel(exiting.force_at, worker);
        }
    }

    pub(super) fn force_overdue_kills(&mut self, step: &mut Step) {
        for _ in 0..ITEMS_PER_TURN {
            let Some(worker) = self.force_kills.pop_due(step.now) else { break };
            let Exiting { node, request, .. } = self.exiting.remove(&worker).expect("it has an alarm");
            if step.is_alive(&node) {
                step.call(node, Rpc::Kill(request, None));
            }
        }
    }
}
