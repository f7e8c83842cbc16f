//! Actors. The GCS keeps their records, names and owners, and asks raylets to place them.
//!
//! This file has the table and its indexes. [`creation`] takes an actor from registration to life, by way of
//! [`leasing`], and [`death`] from there to a restart or to its end.

mod actor;
mod causes;
mod creation;
mod death;
mod leasing;
mod record;
mod recovery;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{RangeBounds, RangeInclusive};

use bytes::Bytes;
use muster_common::Time;
use muster_gcs::machine::Archive;
use muster_gcs::machine::{Budget, MIB};
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{ActorTableData, ChannelType, KillLocalActorRequest};
use prost::Message;

pub use actor::Actor;
pub use record::Creation;
pub(super) use record::terms;

use self::actor::Site;
use crate::ids::{ActorId, GroupId, LeaseId, NodeId, WorkerId, job_of, under};
use crate::state::calls::{Ask, call};
use crate::state::{ACTOR_TASKS, ACTORS, State, Turn, publish};
use crate::wire::{decoded, encoded};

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
    exiting: BTreeMap<WorkerId, Exiting>,
}

/// A worker that was asked to exit, with when and how to force it.
struct Exiting {
    node: NodeId,
    force_at: Time,
    kill: Box<KillLocalActorRequest>,
}

impl Actors {
    pub(super) fn new(max_dead: usize) -> Self {
        Self {
            registered: BTreeMap::new(),
            budget: Budget::new("ray_actors", 2_000_000, 8192 * MIB),
            destroyed: Archive::new(Budget::new("ray_dead_actors", max_dead, 128 * MIB)),
            names: BTreeMap::new(),
            by_owner: BTreeSet::new(),
            by_owner_node: BTreeSet::new(),
            by_group: BTreeSet::new(),
            by_node: BTreeSet::new(),
            by_worker: BTreeMap::new(),
            homeless: BTreeSet::new(),
            abandoned: BTreeSet::new(),
            exiting: BTreeMap::new(),
        }
    }

    pub fn record(&self, id: &ActorId) -> Option<ActorTableData> {
        self.registered.get(id).map(|actor| actor.record.clone()).or_else(|| self.destroyed.get(id).map(decoded))
    }

    pub fn encoded_record(&self, id: &ActorId) -> Option<Bytes> {
        self.registered.get(id).map(|actor| encoded(&actor.record)).or_else(|| self.destroyed.get(id).cloned())
    }

    /// The registered actors, and then the destroyed ones.
    pub fn states(&self, ids: RangeInclusive<ActorId>) -> impl Iterator<Item = (&ActorId, ActorState)> {
        let registered = self.registered(ids.clone()).map(|(id, actor)| (id, actor.record.state()));
        registered.chain(self.destroyed(ids).map(|(id, _)| (id, ActorState::Dead)))
    }

    pub fn remembered(&self) -> usize {
        self.budget.entries + self.destroyed.budget.entries
    }

    /// Counts that add up to the number in each state.
    pub fn tally(&self) -> impl Iterator<Item = (ActorState, usize)> {
        let registered = self.registered.values().map(|actor| (actor.record.state(), 1));
        registered.chain([(ActorState::Dead, self.destroyed.budget.entries)])
    }

    pub fn named(&self, namespace: String, name: String) -> Option<&Actor> {
        self.names.get(&(namespace, name)).map(|id| &*self.registered[id])
    }

    pub fn all_named(&self) -> impl Iterator<Item = &ActorTableData> {
        self.names.values().map(|id| &self.registered[id].record)
    }

    pub fn registered(&self, ids: impl RangeBounds<ActorId>) -> impl Iterator<Item = (&ActorId, &Actor)> {
        self.registered.range(ids).map(|(id, actor)| (id, &**actor))
    }

    pub(super) fn destroyed(&self, ids: impl RangeBounds<ActorId>) -> impl Iterator<Item = (&ActorId, &Bytes)> {
        self.destroyed.range(ids)
    }

    pub(super) fn budgets(&self) -> [Budget; 2] {
        [self.budget, self.destroyed.budget]
    }

    pub(super) fn is_registered(&self, id: &ActorId) -> bool {
        self.registered.contains_key(id)
    }

    pub(super) fn is_destroyed(&self, id: &ActorId) -> bool {
        self.destroyed.contains(id)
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
        if let Some(node) = old.node() {
            self.by_node.remove(&(node, id));
        }
        if let Some(worker) = old.worker() {
            self.by_worker.remove(&worker.id);
        }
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
        if let Some(name) = actor.name().filter(|name| actors.names.get(name) == Some(&id)) {
            actors.names.remove(&name);
        }
        actors.by_owner.remove(&(actor.owner.id, id));
        actors.by_owner_node.remove(&(actor.owner.node, id));
        if let Some(group) = actor.group() {
            actors.by_group.remove(&(group, id));
        }
        self.packages.release(&actor.packages, turn);
        self.on_actor_unregistered(job_of(&id), turn);
        turn.delete(ACTOR_TASKS, id);
        self.archive_actor(id, &actor.record, turn);
    }

    fn archive_actor(&mut self, id: ActorId, record: &ActorTableData, turn: &mut Turn) {
        let died_at = record.timestamp as u64;
        for (forgotten, _) in self.actors.destroyed.insert(id, encoded(record), died_at, record.encoded_len()) {
            turn.delete(ACTORS, forgotten);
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
    publish(ChannelType::GcsActorChannel, id.bytes(), InnerMessage::ActorMessage(message), turn);
}
