//! Taking actors back from the store, and carrying on from wherever each had got to.

use anyhow::Context;
use muster_common::id::Id;
use muster_gcs::store::Contents;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::{ActorTableData, TaskSpec};

use super::causes::OwnerLoss;
use super::{Actor, Creation, Site, record};
use crate::ids::{ActorId, LeaseId, job_of};
use crate::state::calls::Peer;
use crate::state::{ACTOR_TASKS, ACTORS, LEASES, State, Turn};
use crate::wire::decoded;

impl State {
    pub(in crate::state) fn restore_actors(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        let mut tasks = contents.take(ACTOR_TASKS);
        for record in contents.take_records::<ActorTableData>(ACTORS)? {
            let id = ActorId::parse(&record.actor_id)?;
            let is_over = record.state() == ActorState::Dead && !record::is_revivable(&record);
            let task = if is_over { None } else { tasks.remove(&record.actor_id) };
            let Some(task) = task else {
                self.archive_actor(id, &ActorTableData { state: ActorState::Dead.into(), ..record }, turn);
                continue;
            };
            let creation =
                Creation::parse(task).with_context(|| format!("the stored task of actor {id} is damaged"))?;
            let site = stored_site(&record);
            self.enrol(id, Actor { record, ..creation.into_actor(turn.now) }, turn);
            self.actors.move_to(id, site);
        }
        for unclaimed in tasks.into_keys() {
            turn.delete(ACTOR_TASKS, unclaimed);
        }
        for (lease, record) in contents.take(LEASES) {
            self.restore_lease(LeaseId::parse(&lease)?, &record, turn).context("a stored lease is damaged")?;
        }
        for id in Vec::from_iter(self.actors.registered.keys().copied()) {
            self.resume_actor(id, turn);
        }
        Ok(())
    }

    /// The record is the node's id and, once the lease is granted, the worker's and the actor's.
    fn restore_lease(&mut self, lease: LeaseId, record: &[u8], turn: &mut Turn) -> Option<()> {
        let (node, grant) = record.split_first_chunk().map(|(node, grant)| (Id(*node), grant))?;
        let Some((worker, actor)) = grant.split_first_chunk() else {
            self.on_lease_in_doubt(lease, node, turn);
            return Some(());
        };
        let worker = Id(*worker);
        let actor = ActorId::parse(actor).ok()?;
        match self.actors.by_worker.get(&worker).copied().map(|id| &mut self.actors.get_mut(&id).site) {
            Some(Site::Constructing { lease: slot, .. }) => *slot = Some(lease),
            Some(_) => turn.delete(LEASES, lease),
            None => self.kill_worker(actor, (node, worker), Some(lease), None, true, turn),
        }
        Some(())
    }

    /// Stock stores a death and its consequences one by one, so a store that it wrote may lack some of them.
    fn resume_actor(&mut self, id: ActorId, turn: &mut Turn) {
        let Some(actor) = self.actors.registered.get(&id) else { return };
        let root = ActorId::parse(&decoded::<TaskSpec>(&actor.task).root_detached_actor_id).ok();
        let is_rootless = match root {
            _ if actor.record.is_detached => false,
            Some(root) => !self.actors.is_registered(&root),
            None => !self.jobs.is_running(&job_of(&id)),
        };
        let is_orphan =
            actor.depends_on_owner() && (!self.is_alive(&actor.owner.node) || self.workers.is_dead(&actor.owner.id));
        match actor.site.clone() {
            _ if is_rootless || is_orphan => self.on_owner_died(id, OwnerLoss::BeforeRestart, turn),
            Site::Constructing { worker, .. } | Site::Running { worker } if !self.is_alive(&worker.node) => {
                let cause = self.nodes.get(&worker.node).and_then(|node| node.info.death_info.clone());
                self.on_host_died(id, worker.node, &cause.unwrap_or_default(), turn);
            }
            Site::Constructing { worker, .. } | Site::Running { worker } if self.workers.is_dead(&worker.id) => {
                self.actors_lose_worker(worker.id, &self.workers.get(&worker.id).unwrap_or_default(), turn);
            }
            Site::Constructing { worker, .. } => self.push_constructor(id, worker, turn),
            _ if actor.is_waiting() => self.find_worker(id, turn),
            _ => {}
        }
    }
}

fn stored_site(record: &ActorTableData) -> Site {
    match (record.state(), Peer::parse(record.address.as_ref())) {
        (ActorState::Alive, Ok(worker)) => Site::Running { worker },
        (ActorState::PendingCreation | ActorState::Restarting, Ok(worker)) => {
            Site::Constructing { worker, lease: None }
        }
        _ => Site::Nowhere,
    }
}
