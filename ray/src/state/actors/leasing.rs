//! Getting a worker for an actor from Ray's raylets.
//!
//! Every lease is stored before it is asked for, and until its actor runs or its worker is dealt with. So whatever
//! the last GCS left queued or granted at a raylet, the next one can cancel.

use std::time::Duration;

use muster_proto::ray::request_worker_lease_reply::SchedulingFailureType as Failure;
use muster_proto::ray::*;

use super::Site;
use super::causes;
use super::record::{self};
use crate::ids::{ActorId, LeaseId, NodeId, WorkerId};
use crate::state::calls::{Ask, Peer, call, call_after};
use crate::state::{ACTORS, LEASES, State, Turn};
use crate::wire::{decoded, encoded};

const CANCEL_AGAIN: Duration = Duration::from_millis(500);

impl State {
    pub(super) fn find_worker(&mut self, id: ActorId, turn: &mut Turn) {
        self.find_worker_after(Duration::ZERO, id, turn);
    }

    /// The owner's raylet is asked if the actor needs resources, since it knows of the owner's other requests.
    fn find_worker_after(&mut self, pause: Duration, id: ActorId, turn: &mut Turn) {
        self.actors.move_to(id, Site::Nowhere);
        let actor = &self.actors.registered[&id];
        if actor.group().is_some_and(|group| self.groups.is_removed(&group)) {
            return self.destroy(id, causes::group_removed(""), true, turn);
        }
        let home =
            Some(actor.owner.node).filter(|node| !actor.record.required_resources.is_empty() && self.is_ready(node));
        match home.or_else(|| self.rng.choice(&self.ready_nodes).copied()) {
            Some(node) => self.request_lease(pause, id, node, false, turn),
            None => _ = self.actors.homeless.insert(id),
        }
    }

    pub(in crate::state) fn lease_homeless_actors(&mut self, turn: &mut Turn) {
        for id in self.actors.homeless.clone() {
            self.find_worker(id, turn);
        }
    }

    fn request_lease(&mut self, pause: Duration, id: ActorId, node: NodeId, grant_or_reject: bool, turn: &mut Turn) {
        let lease = LeaseId::drawn_from(&mut self.rng);
        let actor = &self.actors.registered[&id];
        let lease_spec = Some(record::lease_spec(lease, decoded(&actor.task), actor.record.num_restarts));
        let request = RequestWorkerLeaseRequest { lease_spec, grant_or_reject, ..Default::default() };
        self.actors.move_to(id, Site::Leasing { node, lease });
        turn.put(LEASES, lease, || node.bytes());
        call_after(pause, node, Ask::Lease(id, lease, Box::new(request)), turn);
    }

    pub(in crate::state) fn on_lease_reply(
        &mut self,
        id: ActorId,
        lease: LeaseId,
        node: NodeId,
        reply: RequestWorkerLeaseReply,
        turn: &mut Turn,
    ) {
        let granted = Peer::parse(reply.worker_address.as_ref()).ok().filter(|worker| worker.node == node);
        let is_usable =
            |worker: &WorkerId| !self.workers.is_dead(worker) && !self.actors.by_worker.contains_key(worker);
        match (self.actors.is_leasing(&id, &lease), granted) {
            (true, Some(worker)) if is_usable(&worker.id) => self.on_lease_granted(id, lease, worker, reply, turn),
            (true, _) => {
                turn.delete(LEASES, lease);
                self.on_lease_denied(id, &reply, turn);
            }
            (false, Some(_)) => self.on_lease_in_doubt(lease, node, turn),
            (false, None) => {
                self.actors.abandoned.remove(&lease);
                turn.delete(LEASES, lease);
            }
        }
    }

    fn on_lease_granted(
        &mut self,
        id: ActorId,
        lease: LeaseId,
        worker: Peer,
        reply: RequestWorkerLeaseReply,
        turn: &mut Turn,
    ) {
        let record = &mut self.actors.get_mut(&id).record;
        record.address = reply.worker_address;
        record.pid = reply.worker_pid;
        record.resource_mapping = reply.resource_mapping;
        turn.put(ACTORS, id, || encoded(record));
        turn.put(LEASES, lease, || [&worker.node.0[..], &worker.id.0, &id.0].concat());
        self.actors.move_to(id, Site::Constructing { worker: worker.clone(), lease: Some(lease) });
        self.push_constructor(id, worker, turn);
    }

    /// The raylet has given up on the actor, named a better node, or simply has no worker for it.
    fn on_lease_denied(&mut self, id: ActorId, reply: &RequestWorkerLeaseReply, turn: &mut Turn) {
        self.actors.move_to(id, Site::Nowhere);
        let group_lives = self.actors.registered[&id].group().is_some_and(|group| self.groups.get(&group).is_some());
        let referral = reply.retry_at_raylet_address.as_ref().and_then(|raylet| NodeId::parse(&raylet.node_id).ok());
        if reply.canceled {
            // A group that lives has only lost the bundle, and will get it back.
            let is_passing = group_lives && reply.failure_type() == Failure::SchedulingCancelledPlacementGroupRemoved;
            match causes::lease_cancelled(reply.failure_type(), &reply.scheduling_failure_message) {
                Some(cause) if !is_passing => self.destroy(id, cause, true, turn),
                _ => self.find_worker_after(self.config.lease_retry, id, turn),
            }
        } else if let Some(other) = referral.filter(|other| self.is_ready(other)) {
            self.request_lease(Duration::ZERO, id, other, true, turn);
        } else if reply.rejected && referral.is_none() {
            self.find_worker(id, turn);
        } else {
            self.find_worker_after(self.config.lease_retry, id, turn);
        }
    }

    /// The request is still open, and its reply will say whether there is a worker to give back.
    pub(super) fn abandon_lease(&mut self, lease: LeaseId, node: NodeId, turn: &mut Turn) {
        if self.is_alive(&node) {
            self.actors.abandoned.insert(lease);
            call(node, Ask::CancelLease(lease), turn);
        }
    }

    /// The raylet may have queued the lease or granted it, and no constructor was sent.
    pub(in crate::state) fn on_lease_in_doubt(&mut self, lease: LeaseId, node: NodeId, turn: &mut Turn) {
        self.actors.abandoned.remove(&lease);
        if self.is_alive(&node) {
            call(node, Ask::ReturnLease { lease, spoiled: false }, turn)
        } else {
            turn.delete(LEASES, lease)
        }
    }

    /// A cancellation can overtake its request, so it is repeated until the request has ended.
    pub(in crate::state) fn on_lease_cancelled(&mut self, lease: LeaseId, node: NodeId, turn: &mut Turn) {
        if self.actors.abandoned.contains(&lease) && self.is_alive(&node) {
            call_after(CANCEL_AGAIN, node, Ask::CancelLease(lease), turn);
        }
    }
}
