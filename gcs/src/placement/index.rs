//! A scheduler's view of its nodes, indexed so that finding one that fits does not mean looking at all of them.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::RangeBounds;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use itertools::Itertools;
use muster_common::resources::{CPU, GPU};
use muster_common::{Labels, NodeId, Quantity, Resources};

use super::{Basis, Capacity, Demand};

/// A label that at most this many nodes have is a better place to start than any resource.
const RARE_LABEL: usize = 64;

static NOTHING: Resources = Resources::NONE;

/// Which nodes come first.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum First {
    Emptiest,
    Fullest,
}

/// For each resource, the nodes that have some, by how much.
#[derive(Clone, Debug, Default, PartialEq)]
struct ByAmount(OrdMap<String, OrdSet<(Quantity, NodeId)>>);

/// The maps share their structure, so a [`CapacityIndex::snapshot`] costs nothing.
#[derive(Default)]
pub struct CapacityIndex {
    nodes: OrdMap<NodeId, Arc<Capacity>>,
    /// Only of nodes that take work.
    by_free: ByAmount,
    /// Likewise, and apart from them, of the nodes that have a GPU free.
    by_free_with_gpu: ByAmount,
    by_total: ByAmount,
    by_label: OrdMap<(String, String), OrdSet<NodeId>>,
    /// Nodes that may fit something that they did not fit before. Only they can unblock waiting work.
    grown: BTreeSet<NodeId>,
    /// Changes whenever what the nodes could ever fit does.
    pub generation: u64,
}

impl CapacityIndex {
    /// For a reader.
    pub fn snapshot(&self) -> Self {
        Self {
            nodes: self.nodes.clone(),
            by_free: self.by_free.clone(),
            by_free_with_gpu: self.by_free_with_gpu.clone(),
            by_total: self.by_total.clone(),
            by_label: self.by_label.clone(),
            grown: BTreeSet::new(),
            generation: self.generation,
        }
    }

    pub fn get(&self, node: &NodeId) -> Option<&Capacity> {
        self.nodes.get(node).map(|capacity| &**capacity)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&NodeId, &Capacity)> {
        self.range(..)
    }

    pub fn range(&self, nodes: impl RangeBounds<NodeId>) -> impl Iterator<Item = (&NodeId, &Capacity)> {
        self.nodes.range(nodes).map(|(node, capacity)| (node, &**capacity))
    }

    pub fn set(&mut self, node: NodeId, new: Capacity) {
        let new = Arc::new(new);
        let old = self.nodes.insert(node, new.clone());
        let is_same_machine = old.as_ref().is_some_and(|old| {
            (&old.total, &old.labels, old.is_set_aside()) == (&new.total, &new.labels, new.is_set_aside())
        });
        let old = old.unwrap_or_default();
        if !is_same_machine {
            self.generation += 1;
        }
        if !is_same_machine || new.free.exceeds(&old.free) {
            self.grown.insert(node);
        }
        self.reindex(node, &old, &new);
    }

    pub fn remove(&mut self, node: &NodeId) {
        if let Some(old) = self.nodes.remove(node) {
            self.reindex(*node, &old, &Capacity::default());
            self.grown.remove(node);
            self.generation += 1;
        }
    }

    pub fn take(&mut self, node: NodeId, demand: &Resources, devices: &[u32]) {
        let Some(capacity) = self.nodes.get_mut(&node).map(Arc::make_mut) else { return };
        let before = offered(capacity).clone();
        capacity.free.take(demand, devices);
        let after = offered(capacity).clone();
        self.reindex_free(node, &before, &after);
    }

    /// For nodes that something other than their capacity was keeping work from.
    pub fn mark_grown(&mut self, nodes: impl IntoIterator<Item = NodeId>) {
        self.grown.extend(nodes.into_iter().filter(|node| self.nodes.contains_key(node)));
    }

    pub fn has_grown(&self) -> bool {
        !self.grown.is_empty()
    }

    pub(super) fn take_grown(&mut self) -> Vec<NodeId> {
        std::mem::take(&mut self.grown).into_iter().collect()
    }

    pub(super) fn pop_grown(&mut self) -> Option<NodeId> {
        self.grown.pop_first()
    }

    /// The most of a resource that any one node has.
    pub fn most(&self, name: &str, basis: Basis) -> Quantity {
        let amounts = self.by_amount(basis, false).filter_map(|index| index.0.get(name)?.get_max());
        amounts.map(|(amount, _)| *amount).max().unwrap_or_default()
    }

    pub fn labelled(&self, key: &str, value: &str) -> impl Iterator<Item = NodeId> + use<'_> {
        self.by_label.get(&(key.into(), value.into())).into_iter().flatten().copied()
    }

    /// The values that nodes have for a label, each with those nodes.
    pub(super) fn values_of(&self, key: &str) -> impl Iterator<Item = (&String, &OrdSet<NodeId>)> {
        let labels = self.by_label.range((key.to_owned(), String::new())..);
        labels.take_while(move |((other, _), _)| other == key).map(|((_, value), nodes)| (value, nodes))
    }

    /// Every node that might fit `demand`, in the `order` of how much it has of the scarcest resource.
    pub(super) fn candidates<'a>(
        &'a self,
        demand: &Demand,
        basis: Basis,
        spares_gpus: bool,
        order: First,
    ) -> Box<dyn Iterator<Item = NodeId> + 'a> {
        if demand.resources.iter().any(|(name, need)| self.most(name, basis) < need) {
            return Box::new(std::iter::empty());
        }
        let having =
            |name: &str| Vec::from_iter(self.by_amount(basis, spares_gpus).filter_map(|index| index.0.get(name)));
        let count = |name| having(name).into_iter().map(OrdSet::len).sum::<usize>();
        // CPUs settle a tie, since every node has them and most work needs them.
        let packs_gpus = |name| order == First::Fullest && name == GPU;
        let scarcest = demand.resources.iter().min_by_key(|(name, _)| (!packs_gpus(*name), count(name), *name != CPU));
        if let Some(mut few) = self.with_rare_label(demand) {
            if let Some((name, _)) = scarcest {
                few.sort_by_key(|node| Reverse((self.nodes[node].available(basis).resources.get(name), *node)));
            }
            if order == First::Fullest {
                few.reverse();
            }
            return Box::new(few.into_iter());
        }
        let Some((name, need)) = scarcest else { return Box::new(self.nodes.keys().copied()) };
        let enough = having(name).into_iter().map(|nodes| nodes.range((need, NodeId::MIN)..));
        match order {
            First::Emptiest => Box::new(enough.map(Iterator::rev).kmerge_by(|a, b| a > b).map(|(_, node)| *node)),
            First::Fullest => Box::new(enough.kmerge().map(|(_, node)| *node)),
        }
    }

    fn with_rare_label(&self, demand: &Demand) -> Option<Vec<NodeId>> {
        demand.selector.0.iter().filter(|term| !term.negated).find_map(|term| {
            let sets = term.values.iter().filter_map(|value| self.by_label.get(&(term.key.clone(), value.clone())));
            let sets = Vec::from_iter(sets);
            let is_rare = sets.iter().map(|nodes| nodes.len()).sum::<usize>() <= RARE_LABEL;
            is_rare.then(|| sets.into_iter().flatten().copied().collect())
        })
    }

    fn by_amount(&self, basis: Basis, spares_gpus: bool) -> impl Iterator<Item = &ByAmount> {
        let (first, second) = match basis {
            Basis::Free => (&self.by_free, (!spares_gpus).then_some(&self.by_free_with_gpu)),
            Basis::Total => (&self.by_total, None),
        };
        std::iter::once(first).chain(second)
    }

    fn reindex_free(&mut self, node: NodeId, old: &Resources, new: &Resources) {
        for (index, with_gpu) in [(&mut self.by_free, false), (&mut self.by_free_with_gpu, true)] {
            let [old, new] =
                [old, new].map(|free| if (free.get(GPU) > Quantity::ZERO) == with_gpu { free } else { &NOTHING });
            index.update(node, old, new);
        }
    }

    fn reindex(&mut self, node: NodeId, old: &Capacity, new: &Capacity) {
        self.reindex_free(node, offered(old), offered(new));
        self.by_total.update(node, &old.total.resources, &new.total.resources);
        if old.labels != new.labels {
            self.relabel(node, &old.labels, &new.labels);
        }
    }

    fn relabel(&mut self, node: NodeId, old: &Labels, new: &Labels) {
        for label in old.clone() {
            let nodes = self.by_label.get_mut(&label).expect("it was indexed");
            nodes.remove(&node);
            if nodes.is_empty() {
                self.by_label.remove(&label);
            }
        }
        for label in new.clone() {
            self.by_label.entry(label).or_default().insert(node);
        }
    }

    pub fn check_invariants(&self) {
        let mut rebuilt = Self::default();
        self.iter().for_each(|(node, capacity)| rebuilt.set(*node, capacity.clone()));
        assert_eq!((rebuilt.by_free, rebuilt.by_total), (self.by_free.clone(), self.by_total.clone()));
        assert_eq!((&rebuilt.by_free_with_gpu, &rebuilt.by_label), (&self.by_free_with_gpu, &self.by_label));
        assert!(self.grown.iter().all(|node| self.nodes.contains_key(node)));
    }
}

fn offered(capacity: &Capacity) -> &Resources {
    if capacity.takes_work() { &capacity.free.resources } else { &NOTHING }
}

impl ByAmount {
    fn update(&mut self, node: NodeId, old: &Resources, new: &Resources) {
        for (name, amount) in new.iter().filter(|(name, amount)| old.get(name) != *amount) {
            match self.0.get_mut(name) {
                Some(nodes) => _ = nodes.insert((amount, node)),
                None => _ = self.0.insert(name.to_owned(), OrdSet::unit((amount, node))),
            }
        }
        for (name, amount) in old.iter().filter(|(name, amount)| new.get(name) != *amount) {
            let nodes = self.0.get_mut(name).expect("it was indexed");
            nodes.remove(&(amount, node));
            if nodes.is_empty() {
                self.0.remove(name);
            }
        }
    }
}
