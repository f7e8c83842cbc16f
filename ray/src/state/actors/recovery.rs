//! Taking actors back from the store, and carrying on from wherever each had got to.

use std::collections::BTreeMap;

use anyhow::Context;
use bytes::Bytes;
use muster_gcs::store::Contents;
use muster_proto::ray::ActorTableData;
use muster_proto::ray::actor_table_data::ActorState;
use prost::Message;

use super::actor::{Actor, CreationTask, Lease, LeaseStage, Placement};
use super::causes::{self, OwnerLoss};
use super::killing::Kill;
use super::record::{self, Creation};
use super::unwatched::Unwatched;
use super::{Actors, Step};
use crate::ids::{ActorId, LeaseId, NodeId, WorkerId, job_of};
use crate::state::calls::{Rpc, WorkerAddress};
use crate::state::tables::{ACTOR_TASKS, ACTORS, LEASES, UNCONFIRMED_ACTORS, stored_id, take_records};
use crate::wire::decoded;

/// One field of a `TaskSpec`. Decoding the rest again would take a fifth of a new leader's start.
#[derive(Message)]
struct TaskRoot {
    #[prost(bytes = "bytes", tag = 40)]
    root_detached_actor_id: Bytes,
}

impl Actors {
    pub fn load(&mut self, contents: &mut Contents, step: &mut Step) -> anyhow::Result<()> {
        let mut tasks = contents.take(ACTOR_TASKS);
        for row in take_records(contents, ACTORS) {
            let (id, record): (ActorId, ActorTableData) = row?;
            let (is_dead, died_at) = (record.state() == ActorState::Dead, record.timestamp as u64);
            // An actor is registered for as long as it has a task. But no owner would ever let go of this one.
            let is_over = is_dead && record.is_detached && !record::may_restart_for_lineage(&record);
            if !is_over && let Some(task) = tasks.remove(id.as_ref()) {
                self.load_registered(id, record, task, step)?;
            } else if is_dead {
                self.classes.count(&record, None);
                self.table.load_ended(id, record::ended(&record), died_at);
            } else {
                let record = ActorTableData { state: ActorState::Dead.into(), ..record };
                self.classes.count(&record, None);
                self.table.archive(id, record::ended(&record), died_at);
            }
        }
        for unclaimed in tasks.into_keys() {
            step.delete(ACTOR_TASKS, unclaimed);
        }
        for (key, lease) in contents.take(LEASES) {
            self.leases.load(stored_id(LEASES, &key)?, Lease::decode(&lease).context("a stored lease is damaged")?);
        }
        for (key, empty) in contents.take(UNCONFIRMED_ACTORS) {
            let id = stored_id(UNCONFIRMED_ACTORS, &key)?;
            self.unconfirmed.load(id, empty);
            // Stock's GCS may have had the store since, and does not know this table.
            if !matches!(self.placement(&id), Some(Placement::Running { .. })) {
                self.unconfirmed.remove(&id);
            }
        }
        Ok(())
    }

    pub fn is_unconfirmed(&self, worker: &WorkerId) -> bool {
        self.by_worker.get(worker).is_some_and(|id| self.unconfirmed.get(id).is_some())
    }

    /// Its raylet says that it lives.
    pub fn on_worker_confirmed(&mut self, worker: &WorkerId) {
        if let Some(id) = self.by_worker.get(worker) {
            self.unconfirmed.remove(id);
        }
    }

    pub fn resume(&mut self, is_from_backup: bool, step: &mut Step) {
        for id in Vec::from_iter(self.leases.live(..).map(|(id, _)| *id)) {
            self.resume_lease(id, is_from_backup, step);
        }
        if is_from_backup {
            self.doubt_backup(step);
        }
        for id in self.registered_ids() {
            // It may have gone with an owner that came before it.
            if self.is_registered(&id) {
                self.resume_actor(id, step);
            }
        }
        self.unwatched = Unwatched::new(self.registered_ids());
        self.watch_restored(step);
    }

    pub(super) fn watch_restored(&mut self, step: &mut Step) {
        for id in self.unwatched.take_due(step.now) {
            if self.is_registered(&id) {
                self.watch_references(id, step);
            }
        }
    }

    pub fn workers_by_node(&self) -> BTreeMap<NodeId, Vec<WorkerId>> {
        let mut workers = BTreeMap::<_, Vec<_>>::new();
        for worker in self.table.live(..).filter_map(|(_, actor)| actor.placement.worker()) {
            workers.entry(worker.node).or_default().push(worker.id);
        }
        workers
    }

    fn registered_ids(&self) -> Vec<ActorId> {
        self.table.live(..).map(|(id, _)| *id).collect()
    }

    fn load_registered(
        &mut self,
        id: ActorId,
        record: ActorTableData,
        spec: Bytes,
        step: &mut Step,
    ) -> anyhow::Result<()> {
        let creation =
            Creation::stored(id, spec.clone()).with_context(|| format!("the stored task of actor {id} is damaged"))?;
        let attempt = Some(record.num_restarts).filter(|restarts| *restarts != creation.attempt());
        let placement = stored_placement(&record);
        let actor = Actor { record, ..creation.into_actor(step.now) };
        self.index(id, &actor, step);
        self.table.load(id, actor);
        self.tasks.load(id, CreationTask { spec, attempt });
        self.move_to(id, placement);
        Ok(())
    }

    /// The store is a backup, and does not know what became of each actor, so none may start on its word. One that was
    /// about to start may have run and finished. One that was running goes on only if its raylet still has it.
    fn doubt_backup(&mut self, step: &mut Step) {
        for id in self.registered_ids() {
            match self.actor(&id).record.state() {
                ActorState::Alive => self.unconfirmed.insert(id, Bytes::new()),
                ActorState::PendingCreation | ActorState::Restarting => {
                    self.destroy(id, causes::unknown_since_backup(), true, step);
                }
                ActorState::DependenciesUnready | ActorState::Dead => {}
            }
        }
    }

    fn resume_lease(&mut self, id: LeaseId, is_from_backup: bool, step: &mut Step) {
        let Lease { node, stage } = *self.leases.get(&id).expect("it was just listed");
        match stage {
            LeaseStage::Requested if !is_from_backup => self.return_lease(id, node, false, step),
            LeaseStage::Requested | LeaseStage::Unknown => {
                self.leases.insert(id, Lease { node, stage: LeaseStage::Unknown });
                self.return_lease(id, node, true, step);
            }
            LeaseStage::Granted { worker, actor } => self.resume_grant(id, node, worker, actor, step),
        }
    }

    fn resume_grant(&mut self, id: LeaseId, node: NodeId, worker: WorkerId, actor: ActorId, step: &mut Step) {
        let Some(&host) = self.by_worker.get(&worker) else {
            return self.kill_worker(Kill { actor, node, worker, lease: Some(id), cause: None, force: true }, step);
        };
        match self.actor(&host).placement.clone() {
            Placement::Constructing { worker, .. } => {
                self.move_to(host, Placement::Constructing { worker, lease: Some(id) });
            }
            _ => self.forget_lease(id),
        }
    }

    fn resume_actor(&mut self, id: ActorId, step: &mut Step) {
        if self.has_lost_owner(id, step) {
            return self.on_owner_died(id, OwnerLoss::BeforeRestart, step);
        }
        let actor = self.actor(&id);
        let Some(worker) = actor.placement.worker().cloned() else {
            if actor.is_waiting() {
                self.find_worker(id, step);
            }
            return;
        };
        if !step.is_alive(&worker.node) {
            let cause = causes::node_died(actor, worker.node, &step.others.nodes.cause_of_death(&worker.node));
            self.restart_or_die(id, cause, true, step);
        } else if step.others.workers.is_dead(&worker.id) {
            self.on_worker_exited(worker.id, &step.others.workers.get(&worker.id).unwrap_or_default(), step);
        } else if self.is_constructing(&id, &worker.id) {
            self.push_constructor(id, worker, step);
        } else if self.is_unconfirmed(&worker.id) {
            step.call(worker.node, Rpc::IsWorkerDead(worker.id));
        }
    }

    /// Its own owner, or the driver or detached actor from which its line of owners starts.
    fn has_lost_owner(&self, id: ActorId, step: &Step) -> bool {
        let actor = self.actor(&id);
        let is_owner_dead = !step.is_alive(&actor.owner.node) || step.others.workers.is_dead(&actor.owner.id);
        let is_root_dead = || match ActorId::parse(&decoded::<TaskRoot>(&self.task(&id).spec).root_detached_actor_id) {
            Ok(root) => !self.is_registered(&root),
            Err(_) => !step.others.jobs.is_running(&job_of(&id)),
        };
        (actor.depends_on_owner() && is_owner_dead) || (!actor.record.is_detached && is_root_dead())
    }
}

fn stored_placement(record: &ActorTableData) -> Placement {
    let worker = WorkerAddress::stored(record.address.as_ref());
    match record.state() {
        ActorState::Alive => Placement::Running { worker },
        ActorState::PendingCreation | ActorState::Restarting if worker.id != WorkerId::NIL => {
            Placement::Constructing { worker, lease: None }
        }
        _ => Placement::Nowhere,
    }
}
