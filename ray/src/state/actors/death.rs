//! What happens to an actor when its worker, its node or its owner goes, or when it is no longer wanted.
//!
//! An actor is restarted only once its worker has been reported gone. As in stock, the old one may then still run on a
//! node that is only cut off, or while it exits after going out of scope.

use muster_proto::ray::actor_death_cause::Context;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::*;

use super::actor::Placement;
use super::causes::{self, OwnerLoss};
use super::creation::answer_cancelled;
use super::killing::Kill;
use super::{Actors, Step, publish, record};
use crate::error::{Code, Error};
use crate::ids::{ActorId, GroupId, NodeId, WorkerId, under};
use crate::state::calls::WorkerAddress;
use crate::state::step::Event;

const REMEMBERED_INCARNATIONS: usize = 10;

impl Actors {
    pub fn kill(&mut self, id: &[u8], force: bool, no_restart: bool, step: &mut Step) -> Result<(), Error> {
        let id = ActorId::parse(id).ok().filter(|id| self.is_registered(id));
        let id = id.ok_or_else(|| Code::NotFound.error("The actor was not found; it may already be dead."))?;
        let actor = self.actor(&id);
        let cause = causes::killed(actor);
        if no_restart {
            self.destroy(id, cause, true, step);
        } else if let Some(&WorkerAddress { id: worker, node, .. }) = actor.placement.worker() {
            // It is the worker's exit that restarts the actor.
            self.kill_worker(Kill { actor: id, node, worker, lease: None, cause: Some(cause), force }, step);
        } else if actor.is_waiting() {
            self.restart_or_die(id, cause, true, step);
        }
        Ok(())
    }

    /// A report from before the actor's last restart for its lineage is ignored.
    pub fn on_out_of_scope(&mut self, id: ActorId, lineage_restarts: u64, step: &mut Step) {
        if let Some(actor) = self.table.get(&id)
            && actor.record.num_restarts_due_to_lineage_reconstruction <= lineage_restarts
        {
            self.destroy(id, causes::out_of_scope(actor), false, step);
        }
    }

    /// `lineage_restarts` counts this one, so a repeat changes nothing.
    pub fn restart_for_lineage(&mut self, id: &[u8], lineage_restarts: u64, step: &mut Step) -> Result<(), Error> {
        let id = ActorId::parse(id).ok().filter(|id| self.is_registered(id));
        let id = id.ok_or_else(|| Code::Invalid.error("Actor is permanently dead."))?;
        let record = &self.actor(&id).record;
        if lineage_restarts <= record.num_restarts_due_to_lineage_reconstruction {
            return Ok(());
        }
        if !record::may_restart_for_lineage(record) {
            return Err(Code::Invalid.error("The actor is not out of scope with a restart left."));
        }
        let record = &mut self.actor_mut(&id).record;
        record.num_restarts_due_to_lineage_reconstruction = lineage_restarts;
        record.death_cause = None;
        record.end_time = 0;
        self.restart(id, "a lost object needs it again".into(), step);
        Ok(())
    }

    /// Each actor that runs there restarts for free, until it is next alive.
    pub fn preempt(&mut self, node: NodeId, step: &mut Step) {
        for id in under(&self.by_node, node) {
            let record = &self.actor(&id).record;
            if record.state() == ActorState::Alive && !record.preempted {
                let record = &mut self.actor_mut(&id).record;
                record.preempted = true;
                publish(id, record, step);
            }
        }
    }

    pub fn on_ref_deleted(&mut self, id: ActorId, step: &mut Step) {
        if let Some(actor) = self.table.get(&id) {
            self.destroy(id, causes::ref_deleted(actor), false, step);
        }
    }

    pub fn on_worker_exited(&mut self, worker: WorkerId, exit: &WorkerTableData, step: &mut Step) {
        self.cancel_force_kill(worker);
        self.orphan(under(&self.by_owner, worker), OwnerLoss::Exited(exit.exit_type()), step);
        if let Some(&id) = self.by_worker.get(&worker) {
            let may_restart = !matches!(exit.exit_type(), WorkerExitType::UserError | WorkerExitType::IntendedUserExit);
            self.restart_or_die(id, causes::worker_died(self.actor(&id), exit), may_restart, step);
        }
    }

    pub fn on_node_died(&mut self, node: NodeId, cause: &NodeDeathInfo, step: &mut Step) {
        self.orphan(under(&self.by_owner_node, node), OwnerLoss::WithItsNode, step);
        // Those that had no worker there ask elsewhere, which leaves those that had one.
        self.on_node_changed(node, step);
        for id in under(&self.by_node, node) {
            self.restart_or_die(id, causes::node_died(self.actor(&id), node, cause), true, step);
        }
    }

    /// Raylets end the actors that run in the group. Those that still wait for it would wait for ever.
    pub fn on_group_removed(&mut self, group: GroupId, step: &mut Step) {
        for id in under(&self.by_group, group) {
            if self.actor(&id).is_waiting() {
                self.destroy(id, causes::group_removed(""), true, step);
            }
        }
    }

    pub(super) fn on_owner_died(&mut self, id: ActorId, loss: OwnerLoss, step: &mut Step) {
        self.destroy(id, causes::owner_died(self.actor(&id), loss), true, step);
    }

    /// For an actor whose worker is gone, or that has none yet.
    pub(super) fn restart_or_die(&mut self, id: ActorId, cause: Context, may_restart: bool, step: &mut Step) {
        // One that only a backup knew to be running may have been ended on purpose since.
        let is_fate_known = self.unconfirmed.get(&id).is_none();
        match self.move_to(id, Placement::Nowhere) {
            Placement::Leasing { node, lease } => self.abandon_lease(lease, node, step),
            Placement::Constructing { lease: Some(lease), .. } => self.forget_lease(lease),
            _ => {}
        }
        step.raise(Event::ActorStopped(id));
        let record = &self.actor(&id).record;
        if may_restart && is_fate_known && record::has_restarts_left(record) {
            self.restart(id, causes::describe(&cause), step);
        } else if record.is_detached {
            self.destroy(id, cause, true, step);
        } else {
            self.mark_dead(id, cause, step);
        }
    }

    /// Ends the actor wherever it is. It stays registered only if its lineage may still restart it.
    pub(super) fn destroy(&mut self, id: ActorId, cause: Context, force: bool, step: &mut Step) {
        let kill = |WorkerAddress { id: worker, node, .. }, lease| Kill {
            actor: id,
            node,
            worker,
            lease,
            cause: Some(cause.clone()),
            force,
        };
        match self.move_to(id, Placement::Nowhere) {
            Placement::Nowhere | Placement::AwaitingNode(_) | Placement::Paused(_) => {}
            Placement::Leasing { node, lease } => self.abandon_lease(lease, node, step),
            Placement::Constructing { worker, lease } => self.kill_worker(kill(worker, lease), step),
            Placement::Running { worker } => self.kill_worker(kill(worker, None), step),
        }
        // The first cause of death stands, unless it would let the actor come back and this one does not.
        let record = &self.actor(&id).record;
        let is_first_cause = record.state() != ActorState::Dead;
        let rules_out_return = record::may_restart_for_lineage(record) && !causes::is_out_of_scope(&cause);
        if is_first_cause || rules_out_return {
            self.mark_dead(id, cause, step);
        }
        step.raise(Event::ActorStopped(id));
        if !record::may_restart_for_lineage(&self.actor(&id).record) {
            self.archive(id, step);
        }
    }

    fn orphan(&mut self, children: Vec<ActorId>, loss: OwnerLoss, step: &mut Step) {
        for id in children {
            if self.actor(&id).depends_on_owner() {
                self.on_owner_died(id, loss, step);
            }
        }
    }

    fn restart(&mut self, id: ActorId, cause: String, step: &mut Step) {
        let record = &mut self.actor_mut(&id).record;
        let old_address = record.address.replace(Address::default());
        if let Some(Address { worker_id, node_id, .. }) =
            old_address.filter(|it| WorkerAddress::parse(Some(it)).is_ok())
        {
            let surplus = (record.previous_incarnations.len() + 1).saturating_sub(REMEMBERED_INCARNATIONS);
            record.previous_incarnations.drain(..surplus);
            record.previous_incarnations.push(PreviousActorIncarnation { worker_id, node_id });
        }
        record.num_restarts += 1;
        record.num_restarts_due_to_node_preemption += u64::from(record.preempted);
        record.resource_mapping.clear();
        let attempt = record.num_restarts;
        self.tasks.get_mut(&id).expect("a registered actor has a task").attempt = Some(attempt);
        self.set_state(id, ActorState::Restarting, cause, step);
        self.find_worker(id, step);
    }

    fn mark_dead(&mut self, id: ActorId, cause: Context, step: &mut Step) {
        let record = &mut self.actor_mut(&id).record;
        if record.state() != ActorState::Dead {
            record.end_time = step.now.unix_ms();
        }
        record.timestamp = step.now.unix_ms() as f64;
        record.death_cause = Some(ActorDeathCause { context: Some(cause.clone()) });
        self.set_state(id, ActorState::Dead, causes::describe(&cause), step);
        answer_cancelled(id, &self.actor(&id).record, step);
    }
}
