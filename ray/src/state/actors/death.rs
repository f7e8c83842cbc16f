//! What happens to an actor when its worker, its node or its owner goes, or when it is no longer wanted.

use muster_proto::ray::actor_death_cause::Context;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::*;

use super::causes::{self, OwnerLoss};
use super::creation::answer_cancelled;
use super::{Exiting, Site, announce, record};
use crate::ids::{ActorId, GroupId, LeaseId, NodeId, WorkerId, under};
use crate::refusal::{Code, Refusal};
use crate::state::calls::{Ask, Peer, call};
use crate::state::{ACTOR_TASKS, Alarm, LEASES, State, Turn};

const REMEMBERED_INCARNATIONS: usize = 10;

impl State {
    pub fn kill_actor(&mut self, id: &[u8], force: bool, no_restart: bool, turn: &mut Turn) -> Result<(), Refusal> {
        let id = ActorId::parse(id).ok().filter(|id| self.actors.is_registered(id));
        let id = id.ok_or_else(|| Code::NotFound.refuse("The actor was not found; it may already be dead."))?;
        let actor = &self.actors.registered[&id];
        let cause = causes::killed(actor);
        match actor.site.clone() {
            _ if no_restart => self.destroy(id, cause, true, turn),
            // The worker's exit restarts the actor, so two never run at once.
            Site::Running { worker } | Site::Constructing { worker, .. } => {
                self.kill_worker(id, (worker.node, worker.id), None, Some(cause), force, turn)
            }
            _ if actor.is_waiting() => self.restart_or_die(id, cause, true, turn),
            _ => {}
        }
        Ok(())
    }

    /// A report from before the actor was last revived is ignored.
    pub fn on_out_of_scope(&mut self, id: ActorId, revivals: u64, turn: &mut Turn) {
        if let Some(actor) = self.actors.registered.get(&id)
            && actor.record.num_restarts_due_to_lineage_reconstruction <= revivals
        {
            self.destroy(id, causes::out_of_scope(actor), false, turn);
        }
    }

    pub fn revive_actor(&mut self, id: &[u8], revivals: u64, turn: &mut Turn) -> Result<(), Refusal> {
        let id = ActorId::parse(id).ok().filter(|id| self.actors.is_registered(id));
        let id = id.ok_or_else(|| Code::Invalid.refuse("Actor is permanently dead."))?;
        let record = &mut self.actors.get_mut(&id).record;
        if revivals > record.num_restarts_due_to_lineage_reconstruction {
            if !record::is_revivable(record) {
                return Err(Code::Invalid.refuse("The actor is not out of scope with a restart left."));
            }
            record.num_restarts_due_to_lineage_reconstruction = revivals;
            record.death_cause = None;
            record.end_time = 0;
            self.restart(id, turn);
        }
        Ok(())
    }

    /// Their next restart is free.
    pub fn preempt_actors(&mut self, node: NodeId, turn: &mut Turn) {
        for id in under(&self.actors.by_node, node) {
            let record = &mut self.actors.get_mut(&id).record;
            if record.state() == ActorState::Alive && !std::mem::replace(&mut record.preempted, true) {
                announce(id, record, turn);
            }
        }
    }

    pub(in crate::state) fn on_ref_deleted(&mut self, id: ActorId, turn: &mut Turn) {
        if let Some(actor) = self.actors.registered.get(&id) {
            self.destroy(id, causes::ref_deleted(actor), false, turn);
        }
    }

    pub(in crate::state) fn actors_lose_worker(&mut self, worker: WorkerId, exit: &WorkerTableData, turn: &mut Turn) {
        if let Some(exiting) = self.actors.exiting.remove(&worker) {
            self.alarms.cancel(exiting.force_at, Alarm::ForceKill(worker));
        }
        self.orphan(under(&self.actors.by_owner, worker), OwnerLoss::Exited(exit.exit_type()), turn);
        if let Some(&id) = self.actors.by_worker.get(&worker) {
            let may_restart = !matches!(exit.exit_type(), WorkerExitType::UserError | WorkerExitType::IntendedUserExit);
            self.restart_or_die(id, causes::worker_died(&self.actors.registered[&id], exit), may_restart, turn);
        }
    }

    pub(in crate::state) fn actors_lose_node(&mut self, node: NodeId, cause: &NodeDeathInfo, turn: &mut Turn) {
        self.orphan(under(&self.actors.by_owner_node, node), OwnerLoss::WithItsNode, turn);
        for id in under(&self.actors.by_node, node) {
            self.on_host_died(id, node, cause, turn);
        }
    }

    /// Raylets end the actors that run in the group. Those that still wait for it would wait for ever.
    pub(in crate::state) fn actors_lose_group(&mut self, group: GroupId, turn: &mut Turn) {
        for id in under(&self.actors.by_group, group) {
            if self.actors.registered.get(&id).is_some_and(|actor| actor.is_waiting()) {
                self.destroy(id, causes::group_removed(""), true, turn);
            }
        }
    }

    fn orphan(&mut self, children: Vec<ActorId>, loss: OwnerLoss, turn: &mut Turn) {
        for id in children {
            if self.actors.registered.get(&id).is_some_and(|actor| actor.depends_on_owner()) {
                self.on_owner_died(id, loss, turn);
            }
        }
    }

    pub(super) fn on_owner_died(&mut self, id: ActorId, loss: OwnerLoss, turn: &mut Turn) {
        self.destroy(id, causes::owner_died(&self.actors.registered[&id], loss), true, turn);
    }

    pub(super) fn on_host_died(&mut self, id: ActorId, node: NodeId, cause: &NodeDeathInfo, turn: &mut Turn) {
        if self.actors.site(&id).and_then(Site::node) == Some(node) {
            self.restart_or_die(id, causes::node_died(&self.actors.registered[&id], node, cause), true, turn);
        }
    }

    /// For an actor whose worker is gone, or that has none yet.
    fn restart_or_die(&mut self, id: ActorId, cause: Context, may_restart: bool, turn: &mut Turn) {
        match self.actors.move_to(id, Site::Nowhere) {
            Site::Leasing { node, lease } => self.abandon_lease(lease, node, turn),
            Site::Constructing { lease: Some(lease), .. } => turn.delete(LEASES, lease),
            _ => {}
        }
        let record = &self.actors.registered[&id].record;
        if may_restart && record::has_restarts_left(record) {
            self.restart(id, turn);
        } else if record.is_detached {
            return self.destroy(id, cause, true, turn);
        } else {
            self.mark_dead(id, cause, turn);
        }
        self.groups_lose_actor(id, turn);
    }

    fn restart(&mut self, id: ActorId, turn: &mut Turn) {
        let actor = self.actors.get_mut(&id);
        let record = &mut actor.record;
        let old_address = record.address.replace(Address::default());
        if let Some(Address { worker_id, node_id, .. }) = old_address.filter(|old| Peer::parse(Some(old)).is_ok()) {
            let surplus = (record.previous_incarnations.len() + 1).saturating_sub(REMEMBERED_INCARNATIONS);
            record.previous_incarnations.drain(..surplus);
            record.previous_incarnations.push(PreviousActorIncarnation { worker_id, node_id });
        }
        record.num_restarts += 1;
        record.num_restarts_due_to_node_preemption += u64::from(record.preempted);
        record.set_state(ActorState::Restarting);
        record.resource_mapping.clear();
        // For stock's sake, which reads the attempt from the stored task.
        turn.put(ACTOR_TASKS, id, || record::with_attempt(&actor.task, record.num_restarts));
        announce(id, record, turn);
        self.find_worker(id, turn);
    }

    /// Ends the actor wherever it is. It stays registered only if its lineage may still revive it.
    pub(super) fn destroy(&mut self, id: ActorId, cause: Context, force: bool, turn: &mut Turn) {
        match self.actors.move_to(id, Site::Nowhere) {
            Site::Nowhere => {}
            Site::Leasing { node, lease } => self.abandon_lease(lease, node, turn),
            Site::Constructing { worker, lease } => {
                self.kill_worker(id, (worker.node, worker.id), lease, Some(cause.clone()), force, turn)
            }
            Site::Running { worker } => {
                self.kill_worker(id, (worker.node, worker.id), None, Some(cause.clone()), force, turn)
            }
        }
        let record = &self.actors.registered[&id].record;
        // The first cause stands, unless it is one that lets the actor come back.
        if record.state() != ActorState::Dead || (record::is_revivable(record) && !causes::is_out_of_scope(&cause)) {
            self.mark_dead(id, cause, turn);
        }
        if !record::is_revivable(&self.actors.registered[&id].record) {
            self.unenrol(id, turn);
        }
        self.groups_lose_actor(id, turn);
    }

    fn mark_dead(&mut self, id: ActorId, cause: Context, turn: &mut Turn) {
        let record = &mut self.actors.get_mut(&id).record;
        if record.state() != ActorState::Dead {
            record.end_time = turn.now.unix_ms();
        }
        record.set_state(ActorState::Dead);
        record.timestamp = turn.now.unix_ms() as f64;
        record.death_cause = Some(ActorDeathCause { context: Some(cause) });
        announce(id, record, turn);
        answer_cancelled(id, record, turn);
    }

    pub(super) fn kill_worker(
        &mut self,
        id: ActorId,
        (node, worker): (NodeId, WorkerId),
        lease: Option<LeaseId>,
        cause: Option<Context>,
        force: bool,
        turn: &mut Turn,
    ) {
        if !self.is_alive(&node) || self.workers.is_dead(&worker) {
            if let Some(lease) = lease {
                turn.delete(LEASES, lease);
            }
            return;
        }
        let request = KillLocalActorRequest {
            intended_actor_id: id.bytes(),
            worker_id: worker.bytes(),
            force_kill: force,
            death_cause: Some(ActorDeathCause { context: cause }),
        };
        if let Some(patience) = self.config.graceful_shutdown
            && !force
            && !self.actors.exiting.contains_key(&worker)
        {
            let force_at = turn.now + patience;
            let kill = Box::new(KillLocalActorRequest { force_kill: true, ..request.clone() });
            self.actors.exiting.insert(worker, Exiting { node, force_at, kill });
            self.alarms.set(force_at, Alarm::ForceKill(worker));
        }
        call(node, Ask::Kill(Box::new(request), lease), turn);
    }

    pub(in crate::state) fn force_kill(&mut self, worker: WorkerId, turn: &mut Turn) {
        if let Some(Exiting { node, kill, .. }) = self.actors.exiting.remove(&worker)
            && self.is_alive(&node)
        {
            call(node, Ask::Kill(kill, None), turn);
        }
    }
}
