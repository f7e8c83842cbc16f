//! A scheduler's view of its nodes, indexed so that finding room does not mean looking at all of them.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::resources::{CPU, GPU};
use muster_common::{Gpus, Labels, NodeId, Quantity, Resources};

use super::Basis;

/// What a node can still take.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Room {
    pub resources: Resources,
    /// `None` where the node picks devices itself.
    pub gpus: Option<Gpus>,
    /// How many more leases it accepts: none, while it is not answering.
    pub slots: usize,
}

impl Room {
    pub fn fits(&self, demand: &Resources) -> bool {
        self.slots > 0 && self.resources.covers(demand) && self.has_devices_for(demand)
    }

    pub fn has_devices_for(&self, demand: &Resources) -> bool {
        self.gpus.as_ref().is_none_or(|gpus| gpus.room_for(demand.get(GPU)) > 0)
    }

    /// How many times `demand` fits.
    pub fn copies(&self, demand: &Resources) -> u64 {
        let devices = self.gpus.iter().map(|gpus| gpus.room_for(demand.get(GPU)));
        let amounts = demand.iter().map(|(name, quantity)| self.resources.get(name).copies_of(quantity));
        amounts.chain(devices).fold(self.slots as u64, u64::min)
    }

    pub fn choose_devices(&self, demand: &Resources) -> Vec<u32> {
        let mut devices = self.gpus.as_ref().and_then(|gpus| gpus.choose(demand.get(GPU))).unwrap_or_default();
        devices.sort_unstable();
        devices
    }

    pub fn take(&mut self, demand: &Resources, devices: &[u32]) {
        self.resources.subtract(demand);
        self.slots = self.slots.saturating_sub(1);
        if let Some(gpus) = &mut self.gpus {
            gpus.take(demand.get(GPU), devices);
        }
    }

    fn exceeds(&self, old: &Self) -> bool {
        let free_before = |device: usize| old.devices().get(device).copied().unwrap_or_default();
        !old.resources.covers(&self.resources)
            || self.slots > old.slots
            || self.devices().iter().enumerate().any(|(device, free)| *free > free_before(device))
    }

    fn devices(&self) -> &[Quantity] {
        self.gpus.as_ref().map_or(&[], |gpus| &gpus.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Capacity {
    pub total: Room,
    pub free: Room,
    pub labels: Labels,
    pub draining: bool,
}

impl Capacity {
    pub fn room(&self, basis: Basis) -> &Room {
        if basis == Basis::Free { &self.free } else { &self.total }
    }
}

#[derive(Default)]
pub struct Pool {
    nodes: BTreeMap<NodeId, Capacity>,
    /// For each resource, the nodes that have some of it free, by how much.
    by_free: BTreeMap<String, BTreeSet<(Quantity, NodeId)>>,
    /// Nodes that may fit something that they did not fit before. Only they can unblock waiting work.
    grown: BTreeSet<NodeId>,
    /// Changes whenever what the nodes could ever fit does.
    pub generation: u64,
}

impl Pool {
    pub fn get(&self, node: &NodeId) -> Option<&Capacity> {
        self.nodes.get(node)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&NodeId, &Capacity)> {
        self.nodes.iter()
    }

    pub fn set(&mut self, node: NodeId, new: Capacity) {
        let old = self.nodes.remove(&node);
        let is_same_machine =
            |old: &&Capacity| (&old.total, &old.labels, old.draining) == (&new.total, &new.labels, new.draining);
        let same = old.as_ref().filter(is_same_machine);
        self.generation += u64::from(same.is_none());
        if same.is_none_or(|old| new.free.exceeds(&old.free)) {
            self.grown.insert(node);
        }
        self.reindex(node, &old.unwrap_or_default().free.resources, &new.free.resources);
        self.nodes.insert(node, new);
    }

    pub fn remove(&mut self, node: &NodeId) {
        if let Some(old) = self.nodes.remove(node) {
            self.reindex(*node, &old.free.resources, &Resources::default());
            self.grown.remove(node);
            self.generation += 1;
        }
    }

    pub fn take(&mut self, node: NodeId, demand: &Resources, devices: &[u32]) {
        let Some(capacity) = self.nodes.get_mut(&node) else { return };
        let before = capacity.free.resources.clone();
        capacity.free.take(demand, devices);
        let after = capacity.free.resources.clone();
        self.reindex(node, &before, &after);
    }

    pub fn mark_grown(&mut self, nodes: impl Iterator<Item = NodeId>) {
        self.grown.extend(nodes.filter(|node| self.nodes.contains_key(node)));
    }

    pub fn has_grown(&self) -> bool {
        !self.grown.is_empty()
    }

    pub fn take_grown(&mut self) -> Vec<NodeId> {
        std::mem::take(&mut self.grown).into_iter().collect()
    }

    /// Every node that might fit `demand`, those with the most of its scarcest resource first.
    pub(super) fn candidates<'a>(&'a self, demand: &Resources, basis: Basis) -> Box<dyn Iterator<Item = NodeId> + 'a> {
        let indexes = demand.iter().map(|(name, quantity)| (self.by_free.get(name), name != CPU, quantity));
        match indexes.min_by_key(|(index, not_cpu, _)| (index.map_or(0, BTreeSet::len), *not_cpu)) {
            Some((index, _, need)) if basis == Basis::Free => {
                let most_first = index.into_iter().flatten().rev();
                Box::new(most_first.take_while(move |(free, _)| *free >= need).map(|(_, node)| *node))
            }
            _ => Box::new(self.nodes.keys().copied()),
        }
    }

    fn reindex(&mut self, node: NodeId, old: &Resources, new: &Resources) {
        for (name, quantity) in new.iter().filter(|(name, quantity)| old.get(name) != *quantity) {
            self.by_free.entry(name.to_owned()).or_default().insert((quantity, node));
        }
        for (name, quantity) in old.iter().filter(|(name, quantity)| new.get(name) != *quantity) {
            if self.by_free.get_mut(name).is_some_and(|index| index.remove(&(quantity, node)) && index.is_empty()) {
                self.by_free.remove(name);
            }
        }
    }

    pub fn check_invariants(&self) {
        let mut rebuilt = Self::default();
        self.nodes.iter().for_each(|(node, capacity)| rebuilt.set(*node, capacity.clone()));
        assert_eq!(rebuilt.by_free, self.by_free);
        assert!(self.grown.iter().all(|node| self.nodes.contains_key(node)));
    }
}
