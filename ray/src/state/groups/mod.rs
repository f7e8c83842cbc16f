//! Placement groups, which the GCS places itself.
//!
//! This file has the table and its indexes. [`lifecycle`] creates and removes groups, [`placing`] chooses nodes for
//! those that wait, [`rounds`] reserves them in two phases, and [`views`] keeps what each node has free.

mod deadlock;
mod domains;
mod group;
mod lifecycle;
mod placing;
mod plan;
mod progress;
mod recovery;
mod rounds;
mod rows;
mod topology;
mod views;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use muster_common::Time;
use muster_gcs::budget::{Budget, MIB};
use muster_gcs::machine::{Alarms, Table, Transition, Writes};
use muster_gcs::nodes::Membership;
use muster_gcs::nodes::reports::Report;
use muster_gcs::placement::Queue;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;

pub use group::{Group, as_ray_counts};
pub use rounds::Prepared;
pub use rows::{GroupObservations, GroupRows};
pub use topology::{Level, infer_gpu_domain};
pub use views::{NodeFlags, NodeResources, View};

use self::plan::GroupShape;
use self::progress::{Progress, Scheduling};
use self::views::{Capacities, Views};
use super::jobs::Jobs;
use super::nodes::Nodes;
use super::step::{self, is_alive, is_rays};
use super::tables::{Ended, GROUPS, QualifiedName, StateCounts};
use crate::ids::{ActorId, GroupId, JobId, NodeId};

#[derive(Clone, Copy)]
pub struct Others<'a> {
    pub nodes: &'a Nodes,
    pub jobs: &'a Jobs,
}

pub type Step<'a, 't> = step::Step<'a, 't, Others<'a>>;

pub struct Groups {
    table: Table<GroupId, Group, Ended>,
    counts: StateCounts,
    names: OrdMap<QualifiedName, GroupId>,
    /// Those that are pending or rescheduling.
    incomplete: OrdSet<GroupId>,
    by_job: BTreeSet<(JobId, GroupId)>,
    by_creator: BTreeSet<(ActorId, GroupId)>,
    /// Where each group has bundles, placed or being prepared.
    by_node: BTreeSet<(NodeId, GroupId)>,

    /// One for each live group.
    scheduling: BTreeMap<GroupId, Scheduling>,
    queue: Queue<GroupId, GroupShape>,
    /// Queued groups whose record may not yet say why they wait.
    unjudged: BTreeSet<GroupId>,
    retries: Alarms<GroupId>,
    /// Those that are in a round.
    reserving: OrdSet<GroupId>,
    /// Calls in flight that would undo or confuse a new reservation of the group on the node.
    open_calls: BTreeMap<(GroupId, NodeId), usize>,
    capacities: Capacities,
    last_arrival: u64,
    last_round: u64,
}

impl Groups {
    pub fn new() -> Self {
        let budget = Budget::new("ray_groups", 1_000_000, 2048 * MIB);
        let history = Budget::new("ray_removed_groups", 100_000, 64 * MIB);
        Self {
            table: Table::new(Some(GROUPS), budget, history),
            counts: StateCounts::default(),
            names: OrdMap::new(),
            incomplete: OrdSet::new(),
            by_job: BTreeSet::new(),
            by_creator: BTreeSet::new(),
            by_node: BTreeSet::new(),
            scheduling: BTreeMap::new(),
            queue: Queue::default(),
            unjudged: BTreeSet::new(),
            retries: Alarms::default(),
            reserving: OrdSet::new(),
            open_calls: BTreeMap::new(),
            capacities: Capacities::default(),
            last_arrival: 0,
            last_round: 0,
        }
    }

    pub fn snapshot(&self) -> GroupRows {
        let (names, incomplete) = (self.names.clone(), self.incomplete.clone());
        GroupRows { rows: self.table.snapshot(), counts: self.counts, names, incomplete }
    }

    pub fn observations(&self) -> GroupObservations {
        GroupObservations { views: self.views().clone(), reserving: self.reserving.clone() }
    }

    pub fn views(&self) -> &Views {
        self.capacities.views()
    }

    pub fn is_live(&self, id: &GroupId) -> bool {
        self.table.get(id).is_some()
    }

    pub fn is_removed(&self, id: &GroupId) -> bool {
        self.table.get_ended(id).is_some()
    }

    /// See [`Group::host_of`].
    pub fn host_of(&self, id: &GroupId, bundle: Option<usize>) -> Option<NodeId> {
        self.table.get(id)?.host_of(bundle)
    }

    /// Whether it is new, and has yet to be found too large for what is free.
    pub fn is_being_placed(&self, id: &GroupId) -> bool {
        let is_new = |group: &Group| matches!(group.record.state(), GroupState::Pending | GroupState::Prepared);
        self.table.get(id).is_some_and(is_new) && (self.reserving.contains(id) || self.unjudged.contains(id))
    }

    pub fn on_node_joined(&mut self, node: NodeId, report: Arc<Report>) {
        self.capacities.add_node(node, report);
    }

    pub fn on_node_changed(&mut self, node: NodeId) {
        self.capacities.mark_stale(node);
    }

    pub fn on_view(&mut self, node: NodeId, report: Arc<Report>) {
        self.capacities.on_view(node, report);
    }

    pub fn next_time(&self) -> Time {
        if self.may_place() { Time::AT_ONCE } else { self.retries.next_time() }
    }

    pub fn on_time(&mut self, step: &mut Step) {
        self.end_backoffs(step.now);
        self.place_queued(step);
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        self.table.flush(writes);
    }

    pub fn check_invariants(&self, membership: &Membership) {
        self.table.check_invariants();
        let live_nodes = membership.all().filter(|entry| is_rays(entry) && entry.death.is_none());
        self.capacities.check_invariants(live_nodes.map(|entry| entry.id));

        let all = || self.table.live(..).map(|(id, group)| (*id, group));
        assert_eq!(self.counts, all().map(|(_, group)| group.record.state()).collect());
        assert!(self.names.iter().all(|(name, id)| self.group(id).qualified_name().as_ref() == Some(name)));
        assert!(all().filter(|(_, group)| group.is_incomplete()).map(|(id, _)| id).eq(self.incomplete.clone()));
        assert_eq!(self.by_job, all().filter_map(|(id, group)| Some((group.job()?, id))).collect());
        assert_eq!(self.by_creator, all().filter_map(|(id, group)| Some((group.creator()?, id))).collect());
        assert!(self.scheduling.keys().copied().eq(all().map(|(id, _)| id)));

        let (mut by_node, mut queued) = (BTreeSet::new(), BTreeMap::new());
        for (id, group) in all() {
            let progress = self.progress(&id);
            let is_ready = group.record.state() == GroupState::Created;
            assert_eq!(is_ready, matches!(progress, Progress::Idle), "group {id}");
            assert!(group.is_whole() || !is_ready, "group {id} is ready without all its bundles");
            assert_eq!(self.reserving.contains(&id), progress.is_in_round());
            by_node.extend(group.placed().into_keys().map(|node| (node, id)));
            match progress {
                Progress::Preparing { bundles, .. } => by_node.extend(bundles.keys().map(|node| (*node, id))),
                Progress::Queued { seq, .. } => _ = queued.insert(*seq, id),
                _ => {}
            }
        }
        assert!(by_node.iter().all(|(node, _)| is_alive(membership, node)), "a group is on a dead node");
        assert_eq!(self.by_node, by_node);
        assert!(self.unjudged.iter().all(|id| matches!(self.progress(id), Progress::Queued { .. })));
        self.queue.check_invariants(queued);
    }

    fn group(&self, id: &GroupId) -> &Group {
        self.table.get(id).expect("the caller has checked that it is live")
    }

    fn group_mut(&mut self, id: &GroupId) -> &mut Group {
        self.table.get_mut(id).expect("the caller has checked that it is live")
    }

    fn scheduling_mut(&mut self, id: &GroupId) -> &mut Scheduling {
        self.scheduling.get_mut(id).expect("the caller has checked that it is live")
    }

    fn progress(&self, id: &GroupId) -> &Progress {
        &self.scheduling[id].progress
    }

    /// Returns the old one, which the caller must wind up.
    fn set_progress(&mut self, id: GroupId, progress: Progress) -> Progress {
        match (self.reserving.contains(&id), progress.is_in_round()) {
            (false, true) => _ = self.reserving.insert(id),
            (true, false) => _ = self.reserving.remove(&id),
            _ => {}
        }
        std::mem::replace(&mut self.scheduling_mut(&id).progress, progress)
    }

    /// Every change of a live group's state goes through here.
    fn set_state(&mut self, id: GroupId, state: GroupState, cause: &str, step: &mut Step) {
        let old = self.group(&id).record.state();
        if old == state {
            return;
        }
        self.counts.remove(old);
        self.counts.add(state);
        self.group_mut(&id).record.set_state(state);
        if self.group(&id).is_incomplete() {
            self.incomplete.insert(id);
        } else {
            self.incomplete.remove(&id);
        }
        log(id, self.group(&id), cause, step);
    }

    /// For a group that is about to go in the table.
    fn index(&mut self, id: GroupId, group: &Group) {
        self.counts.add(group.record.state());
        if let Some(name) = group.qualified_name() {
            self.names.insert(name, id);
        }
        if group.is_incomplete() {
            self.incomplete.insert(id);
        }
        if let Some(job) = group.job() {
            self.by_job.insert((job, id));
        }
        if let Some(creator) = group.creator() {
            self.by_creator.insert((creator, id));
        }
        self.by_node.extend(group.placed().into_keys().map(|node| (node, id)));
        self.capacities.add_implicit(&group.demands);
        self.last_arrival += 1;
        self.scheduling.insert(id, Scheduling::new(self.last_arrival));
    }

    /// For a group that has left the table, with nothing under way.
    fn unindex(&mut self, id: GroupId, group: &Group) {
        self.counts.remove(group.record.state());
        if let Some(name) = group.qualified_name().filter(|name| self.names.get(name) == Some(&id)) {
            self.names.remove(&name);
        }
        self.incomplete.remove(&id);
        if let Some(job) = group.job() {
            self.by_job.remove(&(job, id));
        }
        if let Some(creator) = group.creator() {
            self.by_creator.remove(&(creator, id));
        }
        for node in group.placed().into_keys() {
            self.by_node.remove(&(node, id));
        }
        self.capacities.remove_implicit(&group.demands);
        self.scheduling.remove(&id);
    }
}

fn log(id: GroupId, group: &Group, cause: &str, step: &mut Step) {
    let state = group.record.state();
    step.tell(
        "group",
        Transition {
            id: id.to_string(),
            name: group.record.name.clone(),
            state: state.as_str_name().into(),
            cause: cause.into(),
            owner: None,
            is_failure: state == GroupState::Rescheduling,
        },
    );
}
