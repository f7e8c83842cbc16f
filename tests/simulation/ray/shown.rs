//! What clients can read: it is what a restart would find, and none of it is later undone.

use std::sync::Arc;

use muster_gcs::nodes::{Drain, NodeList};
use muster_ray::state::Snapshot;

use super::*;

/// Everything that listings show.
#[derive(Debug, Default, PartialEq)]
pub struct Listings {
    nodes: BTreeMap<NodeId, GcsNodeInfo>,
    drains: BTreeMap<NodeId, Drain>,
    deaths: BTreeMap<NodeId, muster_proto::v1::Death>,
    jobs: BTreeMap<Bytes, JobTableData>,
    live_workers: BTreeSet<Bytes>,
    dead_workers: BTreeSet<Bytes>,
    actors: BTreeMap<ActorId, ActorTableData>,
    tasks: BTreeMap<ActorId, TaskSpec>,
    groups: BTreeMap<Bytes, PlacementGroupTableData>,
}

impl Listings {
    pub fn of(Snapshot { nodes, workers, jobs, groups, actors, .. }: &Snapshot, node_list: &NodeList) -> Self {
        let removed = groups.removed().map(|record| PlacementGroupTableData::decode(record.clone()).unwrap());
        let groups = groups.live().map(|(_, group)| group.record.clone()).chain(removed);
        let task = |id| TaskSpec::decode(actors.task(id).unwrap()).unwrap();
        Self {
            nodes: nodes.all().map(|(id, node)| (*id, node.info.clone())).collect(),
            drains: nodes.live().filter_map(|(id, _)| Some((*id, node_list.live(id)?.drain?))).collect(),
            deaths: node_list.all().filter_map(|entry| Some((entry.id, entry.death.clone()?))).collect(),
            jobs: jobs.all().map(|job| (job.job_id.clone(), job)).collect(),
            live_workers: workers.living().cloned().collect(),
            dead_workers: workers.dead().cloned().collect(),
            actors: actors
                .states(ActorId::MIN..=ActorId::NIL)
                .map(|(id, _)| (*id, actors.record(id).unwrap()))
                .collect(),
            tasks: actors.registered().map(|(id, _)| (*id, task(id))).collect(),
            groups: groups.map(|group| (group.placement_group_id.clone(), group)).collect(),
        }
    }

    /// No history fills up in a simulation, so nothing may be forgotten either.
    fn check_follows(&self, earlier: &Self) {
        for (id, old) in earlier.nodes.iter().filter(|(_, old)| old.death_info.is_some()) {
            assert_eq!(&self.nodes[id], old, "a node's death was undone");
        }
        assert!(earlier.nodes.keys().all(|id| self.nodes.contains_key(id)), "a node's joining was undone");
        for id in earlier.drains.keys() {
            assert!(self.drains.contains_key(id) || self.nodes[id].death_info.is_some(), "a drain was undone");
        }
        assert!(earlier.jobs.iter().all(|(id, old)| self.jobs[id].is_dead >= old.is_dead), "a job's end was undone");
        for (id, old) in &earlier.actors {
            assert!(progress(&self.actors[id]) >= progress(old), "actor {id} went back");
        }
        for (id, old) in &earlier.groups {
            use PlacementGroupState::{Pending, Removed};
            let (old, new) = (old.state(), self.groups[id].state());
            assert!(old != Removed || new == Removed, "a group's removal was undone");
            assert!(new != Pending || old == Pending, "a group's placing was undone");
        }
    }
}

/// Rises through an actor's life.
fn progress(actor: &ActorTableData) -> (i64, u8) {
    let stage = match actor.state() {
        ActorState::DependenciesUnready => 0,
        ActorState::PendingCreation | ActorState::Restarting => 1,
        ActorState::Alive => 2,
        ActorState::Dead => 3,
    };
    (actor.num_restarts, stage)
}

/// A client that reads everything after every step.
#[derive(Default)]
pub struct Reader {
    snapshot: Option<Arc<Snapshot>>,
    listings: Listings,
}

impl Reader {
    pub fn check(&mut self, gcs: &Gcs<RayState>) {
        if !gcs.is_serving() {
            return;
        }
        let stored = gcs.driver.stored();
        if self.snapshot.as_ref().is_none_or(|last| !Arc::ptr_eq(last, &stored)) {
            let shown = Listings::of(&stored, &gcs.host.nodes());
            let successor = gcs.successor(machine(0), RayState::load);
            let restored = Listings::of(&successor.machine().snapshot(), &successor.nodes());
            assert_eq!(shown, restored, "what is shown is not what is stored");
            shown.check_follows(&self.listings);
            (self.snapshot, self.listings) = (Some(stored), shown);
        }
        if gcs.has_stored_everything() {
            assert_eq!(Listings::of(&gcs.machine().snapshot(), &gcs.nodes()), self.listings, "a change was not stored");
        }
    }
}
