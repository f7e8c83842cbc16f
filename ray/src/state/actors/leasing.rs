//! Getting a worker for an actor from Ray's raylets.
//!
//! The invariant: every lease is stored before it is asked for, and until its actor runs or its worker is dealt with.
//! So whatever the last GCS left queued or granted at a raylet, the next one can cancel.
//!
//! The raylet that is asked only holds the actor's place in a queue. If it dies or stops answering, another is asked,
//! and the actor is none the worse.

use std::time::Duration;

use muster_common::time::backoff;
use muster_proto::ray::request_worker_lease_reply::SchedulingFailureType as Failure;
use muster_proto::ray::*;

use super::actor::{Lease, LeaseStage, Placement};
use super::choosing::Needs;
use super::routing::{Route, route};
use super::{Actors, Step, causes, record};
use crate::ids::{ActorId, GroupId, LeaseId, NodeId, WorkerId, under};
use crate::state::calls::{Call, Rpc, WorkerAddress};
use crate::state::nodes::Readiness;
use crate::state::step::{Effect, ITEMS_PER_TURN};
use crate::wire::decoded;

const CANCEL_AGAIN: Duration = Duration::from_millis(500);
/// After an actor's second refusal. It doubles with each further one.
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// Whether a raylet that has no worker for the actor may queue the request or name another node.
#[derive(Clone, Copy, PartialEq)]
enum Terms {
    Open,
    /// As `Open`, but the raylet is to prefer its own node.
    Straight,
    GrantOrReject,
}

impl Actors {
    /// For an actor that holds no lease.
    pub(super) fn find_worker(&mut self, id: ActorId, step: &mut Step) {
        self.find_worker_after(Duration::ZERO, id, step);
    }

    pub fn on_node_changed(&mut self, node: NodeId, step: &mut Step) {
        for awaited in [node, NodeId::NIL] {
            if self.first_awaiting(awaited).is_some() {
                self.woken.insert(awaited);
            }
        }
        if step.others.nodes.readiness(&node) != Readiness::Unavailable {
            return;
        }
        self.ceilings.forget(&node);
        for id in under(&self.by_node, node) {
            if let Placement::Leasing { lease, .. } = self.actor(&id).placement {
                self.abandon_lease(lease, node, step);
                self.find_worker(id, step);
            }
        }
    }

    pub(super) fn lease_for_woken(&mut self, step: &mut Step) {
        let nodes = step.others.nodes;
        for _ in 0..ITEMS_PER_TURN {
            let Some(&node) = self.woken.first() else { break };
            let is_wait_over = match node {
                NodeId::NIL => nodes.choose(&mut self.rng).is_some(),
                _ => nodes.readiness(&node) != Readiness::Recovering,
            };
            match self.first_awaiting(node) {
                Some(id) if nodes.readiness(&node) == Readiness::Ready && self.route(&id, step) == Route::Indirect => {
                    self.request_lease(Duration::ZERO, id, node, Terms::Open, step);
                }
                Some(id) if is_wait_over => self.find_worker(id, step),
                _ => _ = self.woken.remove(&node),
            }
        }
    }

    pub(super) fn end_pauses(&mut self, step: &mut Step) {
        for _ in 0..ITEMS_PER_TURN {
            let Some(id) = self.pauses.pop_due(step.now) else { break };
            self.find_worker(id, step);
        }
    }

    /// Its actors go to their bundles, even those that were left with their owner's raylet while it did not fit.
    pub fn on_group_ready(&mut self, group: GroupId, step: &mut Step) {
        for id in under(&self.by_group, group) {
            match self.actor(&id).placement {
                Placement::Paused(_) => {}
                Placement::Leasing { node, lease } if self.belongs_elsewhere(&id, node, step) => {
                    self.abandon_lease(lease, node, step);
                }
                _ => continue,
            }
            self.move_to(id, Placement::Paused(step.now));
        }
    }

    pub fn on_lease_reply(
        &mut self,
        id: ActorId,
        lease: LeaseId,
        node: NodeId,
        reply: RequestWorkerLeaseReply,
        step: &mut Step,
    ) {
        let granted = WorkerAddress::parse(reply.worker_address.as_ref()).ok().filter(|worker| worker.node == node);
        let is_usable =
            |worker: &WorkerId| !step.others.workers.is_dead(worker) && !self.by_worker.contains_key(worker);
        let is_wanted = self.is_leasing(&id, &lease);
        match granted {
            Some(worker) if is_wanted && is_usable(&worker.id) => self.on_lease_granted(id, lease, worker, reply, step),
            Some(_) if !is_wanted => self.return_lease(lease, node, false, step),
            _ => {
                self.forget_lease(lease);
                if is_wanted {
                    self.on_lease_denied(id, node, &reply, step);
                }
            }
        }
    }

    /// A cancellation can overtake its request, so it is repeated until the request has ended.
    pub fn on_lease_cancelled(&self, lease: LeaseId, node: NodeId, step: &mut Step) {
        if self.abandoned.contains(&lease) && step.is_alive(&node) {
            step.emit(Effect::Call(Call::new(node, Rpc::CancelLease(lease)).after(CANCEL_AGAIN)));
        }
    }

    /// For a lease whose request has ended, and that the raylet may have queued or granted.
    pub fn return_lease(&mut self, lease: LeaseId, node: NodeId, spoiled: bool, step: &mut Step) {
        if step.is_alive(&node) {
            self.abandoned.remove(&lease);
            step.call(node, Rpc::ReturnLease { lease, spoiled });
        } else {
            self.forget_lease(lease);
        }
    }

    /// Nothing is left of it that would need cancelling.
    pub fn forget_lease(&mut self, lease: LeaseId) {
        self.abandoned.remove(&lease);
        self.leases.remove(&lease);
    }

    /// The request is still open, and its reply will say whether there is a worker to give back.
    pub(super) fn abandon_lease(&mut self, lease: LeaseId, node: NodeId, step: &mut Step) {
        if step.is_alive(&node) {
            self.abandoned.insert(lease);
            step.call(node, Rpc::CancelLease(lease));
        }
    }

    /// Unless its node is known, the owner's raylet is asked if the actor needs resources, since it knows of the
    /// owner's other requests. A node that is recovering is chosen like any other and waited for, or the first to
    /// recover would get every actor.
    fn find_worker_after(&mut self, delay: Duration, id: ActorId, step: &mut Step) {
        self.move_to(id, Placement::Nowhere);
        let (actor, nodes) = (self.actor(&id), step.others.nodes);
        if actor.group().is_some_and(|group| step.others.groups.is_removed(&group)) {
            return self.destroy(id, causes::group_removed(""), true, step);
        }
        let needs_resources = !actor.record.required_resources.is_empty();
        let (node, terms) = match self.route(&id, step) {
            Route::Straight(node) => (node, Terms::Straight),
            Route::Later => {
                self.move_to(id, Placement::Paused(step.now + LOOK_AGAIN));
                return;
            }
            Route::Indirect if needs_resources && nodes.readiness(&actor.owner.node) != Readiness::Unavailable => {
                (actor.owner.node, Terms::Open)
            }
            Route::Indirect => (nodes.choose(&mut self.rng).unwrap_or(NodeId::NIL), Terms::Open),
        };
        if nodes.readiness(&node) == Readiness::Ready {
            self.request_lease(delay, id, node, terms, step);
        } else {
            self.move_to(id, Placement::AwaitingNode(node));
        }
    }

    fn route(&self, id: &ActorId, step: &Step) -> Route {
        route(&decoded(&self.task(id).spec), step)
    }

    fn belongs_elsewhere(&self, id: &ActorId, asked: NodeId, step: &Step) -> bool {
        matches!(self.route(id, step), Route::Straight(node) if node != asked)
    }

    fn first_awaiting(&self, node: NodeId) -> Option<ActorId> {
        self.awaiting_node.range((node, ActorId::MIN)..=(node, ActorId::NIL)).next().map(|(_, id)| *id)
    }

    fn request_lease(&mut self, delay: Duration, id: ActorId, node: NodeId, terms: Terms, step: &mut Step) {
        let lease = LeaseId::drawn_from(&mut self.rng);
        let attempt = self.actor(&id).record.num_restarts;
        let request = RequestWorkerLeaseRequest {
            lease_spec: Some(record::lease_spec(lease, decoded(&self.task(&id).spec), attempt)),
            grant_or_reject: terms == Terms::GrantOrReject,
            is_selected_based_on_locality: terms == Terms::Straight,
            ..Default::default()
        };
        self.move_to(id, Placement::Leasing { node, lease });
        self.leases.insert(lease, Lease { node, stage: LeaseStage::Requested });
        step.emit(Effect::Call(Call::new(node, Rpc::Lease(id, lease, Box::new(request))).after(delay)));
    }

    fn on_lease_granted(
        &mut self,
        id: ActorId,
        lease: LeaseId,
        worker: WorkerAddress,
        reply: RequestWorkerLeaseReply,
        step: &mut Step,
    ) {
        let actor = self.actor_mut(&id);
        actor.refusals = 0;
        let record = &mut actor.record;
        record.address = reply.worker_address;
        record.pid = reply.worker_pid;
        record.resource_mapping = reply.resource_mapping;
        self.leases
            .insert(lease, Lease { node: worker.node, stage: LeaseStage::Granted { worker: worker.id, actor: id } });
        self.move_to(id, Placement::Constructing { worker: worker.clone(), lease: Some(lease) });
        self.push_constructor(id, worker, step);
    }

    /// The raylet has given up on the actor, named a better node, or simply has no worker for it.
    fn on_lease_denied(&mut self, id: ActorId, node: NodeId, reply: &RequestWorkerLeaseReply, step: &mut Step) {
        self.move_to(id, Placement::Nowhere);
        if reply.canceled {
            // A group that lives has only lost the bundle, and will get it back.
            let is_group_rescheduling = reply.failure_type() == Failure::SchedulingCancelledPlacementGroupRemoved
                && self.actor(&id).group().is_some_and(|group| step.others.groups.is_live(&group));
            return match causes::lease_cancelled(reply.failure_type(), &reply.scheduling_failure_message) {
                Some(cause) if !is_group_rescheduling => self.destroy(id, cause, true, step),
                _ => self.find_worker_after(self.lease_retry, id, step),
            };
        }
        match reply.retry_at_raylet_address.as_ref().and_then(|raylet| NodeId::parse(&raylet.node_id).ok()) {
            Some(other) if step.others.nodes.readiness(&other) == Readiness::Ready => {
                self.follow_referral(id, other, step)
            }
            None if reply.rejected => self.on_refused(id, node, step),
            _ => self.find_worker_after(self.lease_retry, id, step),
        }
    }

    /// A node that is known to be full is spared the refusal. If all are, the actor waits at the one that was named.
    fn follow_referral(&mut self, id: ActorId, named: NodeId, step: &mut Step) {
        let roomy = self.needs(&id).and_then(|needs| {
            let named = self.ceilings.has_room(&named, &needs, step).then_some(named);
            let node = named.or_else(|| self.ceilings.choose(&needs, &mut self.rng, step))?;
            self.ceilings.lower(node, &needs, step);
            Some(node)
        });
        self.request_lease(Duration::ZERO, id, roomy.unwrap_or(named), Terms::GrantOrReject, step);
    }

    /// If it fits nowhere it starts again, to wait at a raylet, where the autoscaler sees it.
    fn on_refused(&mut self, id: ActorId, by: NodeId, step: &mut Step) {
        let refusals = &mut self.table.get_mut_unstored(&id).expect("it was leasing").refusals;
        let delay =
            refusals.checked_sub(1).map_or(Duration::ZERO, |more| backoff(FIRST_BACKOFF, more, LONGEST_BACKOFF));
        *refusals = refusals.saturating_add(1);
        let roomy = self.needs(&id).and_then(|needs| {
            self.ceilings.on_refused(by, &needs, step.now);
            let node = self.ceilings.choose(&needs, &mut self.rng, step)?;
            self.ceilings.lower(node, &needs, step);
            Some(node)
        });
        match roomy {
            Some(node) => self.request_lease(delay, id, node, Terms::GrantOrReject, step),
            None => self.find_worker_after(delay, id, step),
        }
    }

    fn needs(&self, id: &ActorId) -> Option<Needs> {
        Needs::of(&decoded(&self.task(id).spec))
    }
}
