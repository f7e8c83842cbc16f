//! Taking groups back from the store, and carrying on from whichever phase each was in.

use std::collections::{BTreeMap, BTreeSet};

use muster_gcs::store::Contents;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;
use muster_proto::ray::{Bundle, PlacementGroupTableData};

use super::group::{Group, ended};
use super::{Groups, Step};
use crate::ids::{ActorId, GroupId, NodeId};
use crate::state::tables::{GROUPS, take_records};

impl Groups {
    pub fn load(&mut self, contents: &mut Contents) -> anyhow::Result<()> {
        let mut live = Vec::new();
        for row in take_records(contents, GROUPS) {
            let (id, record): (_, PlacementGroupTableData) = row?;
            if record.state() == GroupState::Removed {
                let created_at = record.placement_group_creation_timestamp_ms as u64;
                self.table.load_ended(id, ended(&record, created_at), created_at);
            } else {
                live.push((id, Group::stored(record)));
            }
        }
        live.sort_by_key(|(_, group)| group.stats().creation_request_received_ns);
        for (id, group) in live {
            self.index(id, &group);
            self.table.load(id, group);
        }
        Ok(())
    }

    pub fn resume(&mut self, step: &mut Step) {
        for id in Vec::from_iter(self.scheduling.keys().copied()) {
            self.catch_up(id, step);
            self.resume_group(id, step);
            self.remove_if_abandoned(id, step);
        }
    }

    /// The actors that have made live groups. Stock does not store that one of them has died.
    pub fn creators(&self) -> BTreeSet<ActorId> {
        self.by_creator.iter().map(|(creator, _)| *creator).collect()
    }

    pub fn bundles_by_node(&self) -> BTreeMap<NodeId, Vec<Bundle>> {
        let mut bundles = BTreeMap::<_, Vec<_>>::new();
        for (_, group) in self.table.live(..) {
            for (node, indexes) in group.placed() {
                bundles.entry(node).or_default().extend(group.bundles(&indexes, node));
            }
        }
        bundles
    }

    /// Stock may not have stored the end of the group's job, or the loss of a node.
    fn catch_up(&mut self, id: GroupId, step: &mut Step) {
        let group = self.group(&id);
        let lost = BTreeSet::from_iter(group.placed().into_keys().filter(|node| !step.is_alive(node)));
        if !group.record.creator_job_dead && group.job().is_some_and(|job| step.others.jobs.has_ended(&job)) {
            self.group_mut(&id).record.creator_job_dead = true;
        }
        if !lost.is_empty() {
            self.group_mut(&id).unplace(|node| lost.contains(&node));
            for node in lost {
                self.by_node.remove(&(node, id));
            }
            self.set_state(id, GroupState::Rescheduling, "one of its nodes was gone when the GCS restarted", step);
        }
    }

    fn resume_group(&mut self, id: GroupId, step: &mut Step) {
        let group = self.group(&id);
        let placed = group.placed();
        match group.record.state() {
            GroupState::Created if group.is_whole() => {}
            GroupState::Pending if placed.is_empty() && !group.is_whole() => self.enqueue(id),
            // The store does not say which of its bundles were committed.
            GroupState::Prepared | GroupState::Rescheduling if !placed.is_empty() => self.commit(id, placed, step),
            _ => self.conclude(id, step),
        }
    }
}
