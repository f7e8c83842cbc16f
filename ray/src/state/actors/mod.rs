//! Actors. The GCS keeps their records, names and owners, and asks raylets to place them.
//!
//! This file has the tables and their indexes. [`creation`] takes an actor from registration to life, by way of
//! [`leasing`], and [`death`] from there to a restart or to its end.

mod actor;
mod causes;
mod choosing;
mod classes;
mod creation;
mod death;
mod killing;
mod leasing;
mod record;
mod recovery;
mod routing;
mod rows;
mod unwatched;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use imbl::{OrdMap, OrdSet};
use muster_common::Time;
use muster_gcs::budget::{Budget, MIB};
use muster_gcs::machine::{Alarms, Table, Transition, Writes};
use muster_gcs::nodes::Membership;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{ActorTableData, ChannelType};

pub use actor::Actor;
pub use causes::describe;
pub use record::{Creation, display_name, terms};
pub use rows::ActorRows;

use self::actor::{CreationTask, Lease, Placement};
use self::choosing::Ceilings;
use self::classes::ClassCounts;
use self::killing::Exiting;
use self::unwatched::Unwatched;
use super::groups::Groups;
use super::jobs::Jobs;
use super::nodes::{Nodes, Readiness};
use super::step::{self, Event, is_alive};
use super::tables::{
    ACTOR_TASKS, ACTORS, Ended, LEASES, QualifiedName, StateCounts, UNCONFIRMED_ACTORS, dependent_table,
};
use super::workers::Workers;
use crate::config::Config;
use crate::events::Record;
use crate::ids::{ActorId, GroupId, LeaseId, NodeId, WorkerId};
use crate::wire::encoded;

#[derive(Clone, Copy)]
pub struct Others<'a> {
    pub nodes: &'a Nodes,
    pub workers: &'a Workers,
    pub jobs: &'a Jobs,
    pub groups: &'a Groups,
}

pub type Step<'a, 't> = step::Step<'a, 't, Others<'a>>;

pub struct Actors {
    /// Its live rows are the *registered* actors. A dead one stays among them, with its name, until its owner lets go.
    table: Table<ActorId, Actor, Ended>,
    /// Of each registered actor.
    tasks: Table<ActorId, CreationTask>,
    leases: Table<LeaseId, Lease>,
    /// Actors that a backup shows as running, and whose raylets have yet to say that they still are. The rows are empty.
    unconfirmed: Table<ActorId, Bytes>,

    counts: StateCounts,
    classes: ClassCounts,
    names: OrdMap<QualifiedName, ActorId>,
    /// Those that have been created and have no worker.
    waiting: OrdSet<ActorId>,
    by_owner: BTreeSet<(WorkerId, ActorId)>,
    by_owner_node: BTreeSet<(NodeId, ActorId)>,
    by_group: BTreeSet<(GroupId, ActorId)>,
    /// Where each has its worker, or has asked for one.
    by_node: BTreeSet<(NodeId, ActorId)>,
    by_worker: BTreeMap<WorkerId, ActorId>,
    /// The node that each is to ask once that is ready, which is nil if any will do.
    awaiting_node: BTreeSet<(NodeId, ActorId)>,
    /// Keys of `awaiting_node` whose wait may be over.
    woken: BTreeSet<NodeId>,
    pauses: Alarms<ActorId>,
    ceilings: Ceilings,
    /// Leases that are no longer wanted, but whose requests are still open.
    abandoned: BTreeSet<LeaseId>,
    exiting: BTreeMap<WorkerId, Exiting>,
    force_kills: Alarms<WorkerId>,
    unwatched: Unwatched,

    lease_retry: Duration,
    graceful_shutdown: Option<Duration>,
    /// By default nothing reads them, and each is a copy of a large record.
    records_events: bool,
    rng: fastrand::Rng,
}

impl Actors {
    pub fn new(config: &Config, seed: u64) -> Self {
        let budget = Budget::new("ray_actors", 2_000_000, 8192 * MIB);
        let history = Budget::new("ray_dead_actors", config.max_dead_actors, 128 * MIB);
        Self {
            table: Table::new(Some(ACTORS), budget, history),
            tasks: dependent_table(ACTOR_TASKS),
            leases: dependent_table(LEASES),
            unconfirmed: dependent_table(UNCONFIRMED_ACTORS),
            counts: StateCounts::default(),
            classes: ClassCounts::default(),
            names: OrdMap::new(),
            waiting: OrdSet::new(),
            by_owner: BTreeSet::new(),
            by_owner_node: BTreeSet::new(),
            by_group: BTreeSet::new(),
            by_node: BTreeSet::new(),
            by_worker: BTreeMap::new(),
            awaiting_node: BTreeSet::new(),
            woken: BTreeSet::new(),
            pauses: Alarms::default(),
            ceilings: Ceilings::default(),
            abandoned: BTreeSet::new(),
            exiting: BTreeMap::new(),
            force_kills: Alarms::default(),
            unwatched: Unwatched::default(),
            lease_retry: config.lease_retry,
            graceful_shutdown: config.graceful_shutdown,
            records_events: config.events.has_actors(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn snapshot(&self) -> ActorRows {
        let (names, waiting, classes) = (self.names.clone(), self.waiting.clone(), self.classes.clone());
        ActorRows {
            rows: self.table.snapshot(),
            tasks: self.tasks.snapshot(),
            counts: self.counts,
            classes,
            names,
            waiting,
        }
    }

    pub fn is_registered(&self, id: &ActorId) -> bool {
        self.table.get(id).is_some()
    }

    pub fn is_destroyed(&self, id: &ActorId) -> bool {
        self.table.get_ended(id).is_some()
    }

    pub fn is_living(&self, id: &ActorId) -> bool {
        self.table.get(id).is_some_and(|actor| actor.record.state() != ActorState::Dead)
    }

    pub fn is_leasing(&self, id: &ActorId, wanted: &LeaseId) -> bool {
        matches!(self.placement(id), Some(Placement::Leasing { lease, .. }) if lease == wanted)
    }

    pub fn is_constructing(&self, id: &ActorId, on: &WorkerId) -> bool {
        matches!(self.placement(id), Some(Placement::Constructing { worker, .. }) if worker.id == *on)
    }

    pub fn next_time(&self) -> Time {
        if !self.woken.is_empty() {
            return Time::AT_ONCE;
        }
        self.force_kills.next_time().min(self.pauses.next_time()).min(self.unwatched.next_time())
    }

    pub fn on_time(&mut self, step: &mut Step) {
        self.force_overdue_kills(step);
        self.lease_for_woken(step);
        self.end_pauses(step);
        self.watch_restored(step);
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        self.table.flush(writes);
        self.tasks.flush(writes);
        self.leases.flush(writes);
        self.unconfirmed.flush(writes);
    }

    pub fn check_invariants(&self, nodes: &Nodes, membership: &Membership) {
        self.table.check_invariants();
        let all = || self.table.live(..).map(|(id, actor)| (*id, actor));
        assert!(self.tasks.live(..).map(|(id, _)| *id).eq(all().map(|(id, _)| id)));
        assert!(self.unconfirmed.live(..).all(|(id, _)| matches!(self.placement(id), Some(Placement::Running { .. }))));
        assert_eq!(self.counts, all().map(|(_, actor)| actor.record.state()).collect());
        assert_eq!(self.names, all().filter_map(|(id, actor)| Some((actor.qualified_name()?, id))).collect());
        assert!(all().filter(|(_, actor)| actor.is_waiting()).map(|(id, _)| id).eq(self.waiting.clone()));
        assert_eq!(self.by_owner, all().map(|(id, actor)| (actor.owner.id, id)).collect());
        assert_eq!(self.by_owner_node, all().map(|(id, actor)| (actor.owner.node, id)).collect());
        assert_eq!(self.by_group, all().filter_map(|(id, actor)| Some((actor.group()?, id))).collect());
        assert_eq!(self.by_node, all().filter_map(|(id, actor)| Some((actor.placement.node()?, id))).collect());
        assert_eq!(self.by_worker, all().filter_map(|(id, it)| Some((it.placement.worker()?.id, id))).collect());
        assert_eq!(self.awaiting_node, all().filter_map(|(id, it)| Some((it.placement.awaited()?, id))).collect());
        let paused = BTreeSet::from_iter(all().filter_map(|(id, it)| Some((it.placement.paused_until()?, id))));
        assert!(self.pauses.iter().eq(&paused));
        assert!(self.by_node.iter().all(|(node, _)| is_alive(membership, node)), "an actor is on a dead node");
        for (node, id) in &self.awaiting_node {
            let is_worth_waiting = match *node {
                NodeId::NIL => nodes.choose(&mut fastrand::Rng::with_seed(0)).is_none(),
                _ => nodes.readiness(node) == Readiness::Recovering,
            };
            assert!(is_worth_waiting || self.woken.contains(node), "actor {id} waits in vain");
        }
        for (id, actor) in all() {
            assert_eq!(actor.record.state() == ActorState::Alive, matches!(actor.placement, Placement::Running { .. }));
            assert!(!actor.is_waiting() || actor.placement != Placement::Nowhere, "actor {id} is stranded");
        }
    }

    fn actor(&self, id: &ActorId) -> &Actor {
        self.table.get(id).expect("the caller has checked that it is registered")
    }

    fn actor_mut(&mut self, id: &ActorId) -> &mut Actor {
        self.table.get_mut(id).expect("the caller has checked that it is registered")
    }

    fn task(&self, id: &ActorId) -> &CreationTask {
        self.tasks.get(id).expect("a registered actor has a task")
    }

    fn placement(&self, id: &ActorId) -> Option<&Placement> {
        self.table.get(id).map(|actor| &actor.placement)
    }

    /// Every change of a registered actor's state goes through here, after those to the rest of its record.
    fn set_state(&mut self, id: ActorId, state: ActorState, cause: String, step: &mut Step) {
        let record = &mut self.table.get_mut(&id).expect("the caller has checked that it is registered").record;
        let old = record.state();
        record.set_state(state);
        publish(id, record, step);
        tell(id, record, cause, step);
        if self.records_events {
            step.record(Record::Actor { record: record.clone().into(), was: Some(old) });
        }
        self.classes.count(record, Some(old));
        self.counts.remove(old);
        self.counts.add(state);
        self.index_waiting(id);
    }

    /// Returns where it was.
    fn move_to(&mut self, id: ActorId, new: Placement) -> Placement {
        let actor = self.table.get_mut_unstored(&id).expect("the caller has checked that it is registered");
        let old = std::mem::replace(&mut actor.placement, new);
        if let Some(node) = old.node() {
            self.by_node.remove(&(node, id));
        }
        if let Some(worker) = old.worker() {
            self.by_worker.remove(&worker.id);
            self.unconfirmed.remove(&id);
        }
        if let Some(node) = old.awaited() {
            self.awaiting_node.remove(&(node, id));
        }
        if let Some(until) = old.paused_until() {
            self.pauses.cancel(until, id);
        }
        if let Some(until) = actor.placement.paused_until() {
            self.pauses.set(until, id);
        }
        if let Some(node) = actor.placement.node() {
            self.by_node.insert((node, id));
        }
        if let Some(worker) = actor.placement.worker() {
            self.by_worker.insert(worker.id, id);
        }
        if let Some(node) = actor.placement.awaited() {
            self.awaiting_node.insert((node, id));
        }
        self.index_waiting(id);
        old
    }

    fn index_waiting(&mut self, id: ActorId) {
        match (self.waiting.contains(&id), self.actor(&id).is_waiting()) {
            (false, true) => _ = self.waiting.insert(id),
            (true, false) => _ = self.waiting.remove(&id),
            _ => {}
        }
    }

    /// For an actor that is about to go in the table, and is nowhere.
    fn index(&mut self, id: ActorId, actor: &Actor, step: &mut Step) {
        self.counts.add(actor.record.state());
        self.classes.count(&actor.record, None);
        if let Some(name) = actor.qualified_name() {
            self.names.insert(name, id);
        }
        self.by_owner.insert((actor.owner.id, id));
        self.by_owner_node.insert((actor.owner.node, id));
        if let Some(group) = actor.group() {
            self.by_group.insert((group, id));
        }
        step.raise(Event::ActorRegistered(id));
        step.raise(Event::PackagesHeld(actor.packages.clone()));
    }

    /// Moves an actor that is dead for good, and nowhere, to history.
    fn archive(&mut self, id: ActorId, step: &mut Step) {
        let actor = self.table.remove(&id).expect("the caller has checked that it is registered");
        self.tasks.remove(&id);
        self.counts.remove(actor.record.state());
        if let Some(name) = actor.qualified_name().filter(|name| self.names.get(name) == Some(&id)) {
            self.names.remove(&name);
        }
        self.by_owner.remove(&(actor.owner.id, id));
        self.by_owner_node.remove(&(actor.owner.node, id));
        if let Some(group) = actor.group() {
            self.by_group.remove(&(group, id));
        }
        let ended = record::ended(&actor.record);
        let died_at = ended.at_ms;
        self.table.archive(id, ended, died_at);
        step.raise(Event::PackagesReleased(actor.packages));
        step.raise(Event::ActorDestroyed(id));
    }
}

/// The whole record until the actor first runs, and then only what can change.
fn publish(id: ActorId, record: &ActorTableData, step: &mut Step) {
    let is_early = matches!(record.state(), ActorState::DependenciesUnready | ActorState::PendingCreation);
    let message = if is_early { encoded(record) } else { encoded(&record::changing_part(record)) };
    step.publish(ChannelType::GcsActorChannel, id.bytes(), InnerMessage::ActorMessage(message));
}

fn tell(id: ActorId, record: &ActorTableData, cause: String, step: &mut Step) {
    let death = record.death_cause.as_ref().and_then(|cause| cause.context.as_ref());
    step.tell(
        "actor",
        Transition {
            id: id.to_string(),
            name: record::display_name(record).into(),
            state: record.state().as_str_name().into(),
            cause,
            owner: None,
            is_failure: record.state() == ActorState::Restarting
                || death.is_some_and(|death| !causes::is_intended(death)),
        },
    );
}
