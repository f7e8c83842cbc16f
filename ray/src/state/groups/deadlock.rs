//! Finding groups that wait for each other.
//!
//! A group that loses a node keeps its other bundles, so two such groups can each hold what the other lacks. The GCS
//! does not break the cycle, since taking a bundle back kills the workers in it. It names the groups instead.

use std::collections::BTreeMap;

use muster_gcs::placement::{Basis, Capacity, CapacityIndex};

use super::group::Group;
use super::rows::GroupRows;
use crate::ids::GroupId;

/// Bounds the search, whose cost is the square of this at worst.
const MOST_GROUPS: usize = 100;

impl GroupRows {
    /// The groups that hold what this one lacks, if it would stay incomplete even once all other work had finished.
    pub fn deadlocked_with(&self, id: &GroupId, nodes: &CapacityIndex) -> Vec<(GroupId, &Group)> {
        let is_partial = |group: &Group| !group.is_whole() && !group.placed().is_empty();
        let Some(group) = self.get(id).filter(|group| is_partial(group)) else { return Vec::new() };
        let partial = self.incomplete().filter(|(_, other)| is_partial(other)).take(MOST_GROUPS);
        let mut stuck = BTreeMap::from_iter(partial.map(|(id, other)| (*id, other)).chain([(*id, group)]));

        let mut empty = CapacityIndex::default();
        for (node, capacity) in nodes.iter() {
            empty.set(*node, Capacity { free: capacity.total.clone(), draining: false, ..capacity.clone() });
        }
        // A group that can be completed beside the others will some day finish, and free what it holds.
        loop {
            let (left, before) = (holding(&empty, stuck.values().copied()), stuck.len());
            stuck.retain(|_, other| !other.fits(&left, Basis::Free));
            if !stuck.contains_key(id) {
                return Vec::new();
            } else if stuck.len() == before {
                break;
            }
        }
        stuck.into_iter().filter(|(other_id, other)| other_id != id && is_in_the_way(other, group, &empty)).collect()
    }
}

/// What is left of `empty` once these groups have their placed bundles.
fn holding<'a>(empty: &CapacityIndex, groups: impl Iterator<Item = &'a Group>) -> CapacityIndex {
    let mut left = empty.snapshot();
    for group in groups {
        for (node, indexes) in group.placed() {
            indexes.iter().for_each(|index| left.take(node, &group.demands[*index].resources, &[]));
        }
    }
    left
}

/// Whether `holder` is on a node that could take a bundle which `waiter` lacks.
fn is_in_the_way(holder: &Group, waiter: &Group, empty: &CapacityIndex) -> bool {
    let mut hosts = holder.placed().into_keys().filter_map(|node| empty.get(&node));
    hosts.any(|host| waiter.unplaced().any(|index| host.fits_now(&waiter.demands[index])))
}
