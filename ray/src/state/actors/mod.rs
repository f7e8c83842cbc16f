//! Actors. The GCS keeps their records, names and owners, and asks raylets to place them.
//!
//! This file has the table and its indexes. [`creation`] takes an actor from registration to life, and [`death`]
//! from there to a restart or to its end.

mod creation;
mod death;
mod record;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use bytes::Bytes;
use muster_common::id::Id;
use muster_gcs::budget::{Archive, Budget, MIB};
use muster_gcs::store::Contents;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::{self, ActorTableData, TaskSpec};
use prost::Message;

pub use record::Creation;
pub(super) use record::terms;

use super::calls::{Ask, Peer, call};
use super::{ACTOR_TASKS, ACTORS, Effect, LEASES, State, Turn, decoded, encoded};
use crate::ids::{ActorId, GroupId, JobId, LeaseId, NodeId, WorkerId, job_of, under};

/// Where an actor is, which is finer than the state that Ray's clients see.
#[derive(Clone, Debug, PartialEq)]
enum Site {
    /// Its arguments are unresolved, it is dead, or there is no node to ask.
    Nowhere,
    Leasing {
        node: NodeId,
        lease: LeaseId,
    },
    /// The lease is `None` if stock's GCS obtained it.
    Constructing {
        worker: Peer,
        lease: Option<LeaseId>,
    },
    Running {
        worker: Peer,
    },
}

impl Site {
    fn worker(&self) -> Option<&Peer> {
        if let Self::Constructing { worker, .. } | Self::Running { worker } = self { Some(worker) } else { None }
    }

    fn node(&self) -> Option<NodeId> {
        if let Self::Leasing { node, .. } = self { Some(*node) } else { self.worker().map(|worker| worker.node) }
    }
}

pub struct Actor {
    pub record: ActorTableData,
    /// The creation task, as it arrived.
    pub task: Bytes,
    owner: Peer,
    site: Site,
    /// What the constructor still borrows, for the owner.
    borrowed_refs: Vec<Bytes>,
    /// Held by a detached actor.
    packages: Vec<String>,
    bytes: usize,
}

impl Actor {
    pub(super) fn group(&self) -> Option<GroupId> {
        GroupId::parse(self.record.placement_group_id.as_ref()?).ok()
    }

    /// Whether it waits for a raylet to find it a worker.
    pub(super) fn is_waiting(&self) -> bool {
        self.site.worker().is_none()
            && matches!(self.record.state(), ActorState::PendingCreation | ActorState::Restarting)
    }

    fn name(&self) -> Option<(String, String)> {
        (!self.record.name.is_empty()).then(|| (self.record.ray_namespace.clone(), self.record.name.clone()))
    }

    /// A detached actor needs its owner only to resolve its arguments.
    fn depends_on_owner(&self) -> bool {
        !self.record.is_detached || self.record.state() == ActorState::DependenciesUnready
    }
}

pub struct Actors {
    /// A dead actor stays here, with its name, until its owner lets go.
    registered: BTreeMap<ActorId, Box<Actor>>,
    budget: Budget,
    destroyed: Archive<ActorId, Bytes>,
    /// By namespace and name.
    names: BTreeMap<(String, String), ActorId>,
    by_owner: BTreeSet<(WorkerId, ActorId)>,
    by_owner_node: BTreeSet<(NodeId, ActorId)>,
    by_group: BTreeSet<(GroupId, ActorId)>,
    by_node: BTreeSet<(NodeId, ActorId)>,
    by_worker: BTreeMap<WorkerId, ActorId>,
    /// Waiting for any node to be ready.
    homeless: BTreeSet<ActorId>,
    /// Leases that are no longer wanted, but whose requests are still open.
    abandoned: BTreeSet<LeaseId>,
    /// Workers that were asked to exit, with when and how to force them.
    exiting: BTreeMap<WorkerId, (muster_common::Time, (NodeId, Box<ray::KillLocalActorRequest>))>,
}

impl Actors {
    pub(super) fn new(max_dead: usize) -> Self {
        let (registered, names, by_owner, by_owner_node, by_group, by_node, by_worker, homeless, abandoned, exiting) =
            Default::default();
        let (budget, destroyed) = (
            Budget::new("ray_actors", 2_000_000, 8192 * MIB),
            Archive::new(Budget::new("ray_dead_actors", max_dead, 128 * MIB)),
        );
        Self {
            registered,
            budget,
            destroyed,
            names,
            by_owner,
            by_owner_node,
            by_group,
            by_node,
            by_worker,
            homeless,
            abandoned,
            exiting,
        }
    }

    pub fn record(&self, id: &ActorId) -> Option<ActorTableData> {
        self.registered.get(id).map(|actor| actor.record.clone()).or_else(|| self.destroyed.get(id).map(decoded))
    }

    pub fn named(&self, namespace: String, name: String) -> Option<&Actor> {
        self.names.get(&(namespace, name)).map(|id| &*self.registered[id])
    }

    pub fn all_named(&self) -> impl Iterator<Item = &ActorTableData> {
        self.names.values().map(|id| &self.registered[id].record)
    }

    pub fn registered(&self, ids: impl std::ops::RangeBounds<ActorId>) -> impl Iterator<Item = (&ActorId, &Actor)> {
        self.registered.range(ids).map(|(id, actor)| (id, &**actor))
    }

    pub fn destroyed(&self, ids: impl std::ops::RangeBounds<ActorId>) -> impl Iterator<Item = (&ActorId, &Bytes)> {
        self.destroyed.range(ids)
    }

    pub fn budgets(&self) -> [Budget; 2] {
        [self.budget, self.destroyed.budget]
    }

    pub(super) fn is_registered(&self, id: &ActorId) -> bool {
        self.registered.contains_key(id)
    }

    pub(super) fn is_destroyed(&self, id: &ActorId) -> bool {
        self.destroyed.get(id).is_some()
    }

    pub(super) fn is_living(&self, id: &ActorId) -> bool {
        self.registered.get(id).is_some_and(|actor| actor.record.state() != ActorState::Dead)
    }

    pub(super) fn is_leasing(&self, id: &ActorId, wanted: &LeaseId) -> bool {
        matches!(self.site(id), Some(Site::Leasing { lease, .. }) if lease == wanted)
    }

    pub(super) fn is_constructing(&self, id: &ActorId, on: &WorkerId) -> bool {
        matches!(self.site(id), Some(Site::Constructing { worker, .. }) if worker.id == *on)
    }

    pub(super) fn workers_on(&self, node: NodeId) -> Vec<WorkerId> {
        under(&self.by_node, node).iter().filter_map(|id| Some(self.site(id)?.worker()?.id)).collect()
    }

    fn site(&self, id: &ActorId) -> Option<&Site> {
        self.registered.get(id).map(|actor| &actor.site)
    }

    fn get_mut(&mut self, id: &ActorId) -> &mut Actor {
        self.registered.get_mut(id).expect("the caller has checked that it is registered")
    }

    /// Returns where it was.
    fn move_to(&mut self, id: ActorId, site: Site) -> Site {
        let old = std::mem::replace(&mut self.get_mut(&id).site, site.clone());
        old.node().map(|node| self.by_node.remove(&(node, id)));
        old.worker().map(|worker| self.by_worker.remove(&worker.id));
        self.by_node.extend(site.node().map(|node| (node, id)));
        self.by_worker.extend(site.worker().map(|worker| (worker.id, id)));
        self.homeless.remove(&id);
        old
    }
}

impl State {
    fn enrol(&mut self, id: ActorId, actor: Actor, turn: &mut Turn) {
        let actors = &mut self.actors;
        actors.budget.add(actor.bytes);
        actors.names.extend(actor.name().map(|name| (name, id)));
        actors.by_owner.insert((actor.owner.id, id));
        actors.by_owner_node.insert((actor.owner.node, id));
        actors.by_group.extend(actor.group().map(|group| (group, id)));
        self.jobs.on_actor_registered(job_of(&id));
        self.packages.hold(&actor.packages);
        if !actor.record.is_detached {
            call(actor.owner.node, Ask::AwaitRefDeleted(actor.owner.clone(), id), turn);
        }
        actors.registered.insert(id, Box::new(actor));
    }

    /// The inverse of [`State::enrol`], for an actor that is dead for good.
    fn unenrol(&mut self, id: ActorId, turn: &mut Turn) {
        let actors = &mut self.actors;
        let actor = actors.registered.remove(&id).expect("the caller has checked that it is registered");
        actors.budget.remove(actor.bytes);
        actor.name().filter(|name| actors.names.get(name) == Some(&id)).map(|name| actors.names.remove(&name));
        actors.by_owner.remove(&(actor.owner.id, id));
        actors.by_owner_node.remove(&(actor.owner.node, id));
        actor.group().map(|group| actors.by_group.remove(&(group, id)));
        self.packages.release(&actor.packages, turn);
        self.on_actor_unregistered(job_of(&id), turn);
        turn.delete(ACTOR_TASKS, id);
        self.archive_actor(id, &actor.record, turn);
    }

    fn archive_actor(&mut self, id: ActorId, record: &ActorTableData, turn: &mut Turn) {
        for (forgotten, _) in
            self.actors.destroyed.insert(id, encoded(record), record.timestamp as u64, record.encoded_len())
        {
            turn.delete(ACTORS, forgotten);
        }
    }

    pub(super) fn restore_actors(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        let mut tasks = contents.take(ACTOR_TASKS);
        for record in contents.take_records::<ActorTableData>(ACTORS)? {
            let id = ActorId::parse(&record.actor_id)?;
            let is_over = record.state() == ActorState::Dead && !record::is_revivable(&record);
            match tasks.remove(&record.actor_id) {
                Some(task) if !is_over => {
                    let creation =
                        Creation::parse(task).with_context(|| format!("the stored task of actor {id} is damaged"))?;
                    let worker = Peer::parse(record.address.as_ref()).ok();
                    let site = match (record.state(), worker) {
                        (ActorState::Alive, Some(worker)) => Site::Running { worker },
                        (ActorState::PendingCreation | ActorState::Restarting, Some(worker)) => {
                            Site::Constructing { worker, lease: None }
                        }
                        _ => Site::Nowhere,
                    };
                    self.enrol(id, Actor { record, ..creation.into_actor(turn.now) }, turn);
                    self.actors.move_to(id, site);
                }
                task => {
                    task.inspect(|_| turn.delete(ACTOR_TASKS, id));
                    self.archive_actor(id, &ActorTableData { state: ActorState::Dead.into(), ..record }, turn);
                }
            }
        }
        tasks.into_keys().for_each(|unclaimed| turn.delete(ACTOR_TASKS, unclaimed));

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
        let (worker, actor) = (Id(*worker), ActorId::parse(actor).ok()?);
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
            _ if is_rootless || is_orphan => self.on_owner_died(id, "It was gone when the GCS restarted.", turn),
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

    pub(super) fn check_actors(&self) {
        let actors = &self.actors;
        let all = || actors.registered.iter().map(|(id, actor)| (*id, actor));
        assert_eq!(actors.by_node, all().filter_map(|(id, actor)| Some((actor.site.node()?, id))).collect());
        assert_eq!(actors.by_worker, all().filter_map(|(id, actor)| Some((actor.site.worker()?.id, id))).collect());
        assert_eq!(actors.by_owner, all().map(|(id, actor)| (actor.owner.id, id)).collect());
        assert_eq!(actors.by_owner_node, all().map(|(id, actor)| (actor.owner.node, id)).collect());
        assert_eq!(actors.by_group, all().filter_map(|(id, actor)| Some((actor.group()?, id))).collect());
        assert_eq!(actors.names, all().filter_map(|(id, actor)| Some((actor.name()?, id))).collect());
        assert_eq!(
            (actors.budget.entries, actors.budget.bytes),
            (all().count(), all().map(|(_, actor)| actor.bytes).sum())
        );
        for (id, actor) in all() {
            assert!(actor.site.node().is_none_or(|node| self.is_alive(&node)), "actor {id} is on a dead node");
            assert_eq!(actor.record.state() == ActorState::Alive, matches!(actor.site, Site::Running { .. }));
            assert_eq!(
                actors.homeless.contains(&id),
                actor.is_waiting() && actor.site == Site::Nowhere,
                "actor {id} is stranded"
            );
            assert!(actors.destroyed.get(&id).is_none());
        }
    }
}

/// Stores the record, and publishes it: whole until the actor first runs, and then only what can change.
fn announce(id: ActorId, record: &ActorTableData, turn: &mut Turn) {
    turn.put(ACTORS, id, || encoded(record));
    let is_early = matches!(record.state(), ActorState::DependenciesUnready | ActorState::PendingCreation);
    let message = if is_early { encoded(record) } else { encoded(&record::changing_part(record)) };
    super::publish(
        ray::ChannelType::GcsActorChannel,
        id.bytes(),
        ray::pub_message::InnerMessage::ActorMessage(message),
        turn,
    );
}

fn warn_driver(job: JobId, kind: &str, text: String, turn: &mut Turn) {
    turn.then(Effect::Publish(super::warning(job.to_string(), job, kind, text, turn.now)));
}
