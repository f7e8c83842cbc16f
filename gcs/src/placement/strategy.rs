//! The four strategies.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use muster_common::NodeId;
use muster_common::resources::{CPU, GPU, MEMORY};

use super::{Assignment, Available, Basis, CapacityIndex, Demand, Request, Strategy};

impl CapacityIndex {
    /// An assignment for each demand, in the request's order, or nothing. The index is not changed.
    pub fn place(&self, request: &Request, basis: Basis) -> Option<Vec<Assignment>> {
        if request.demands.len() == 1 && request.occupied.is_empty() {
            return self.place_together(request, basis);
        }
        match request.strategy {
            Strategy::StrictPack => self.place_together(request, basis),
            Strategy::Unspecified | Strategy::Pack => {
                self.place_together(request, basis).or_else(|| self.place_in_turn(request, basis))
            }
            Strategy::Spread | Strategy::StrictSpread => self.place_in_turn(request, basis),
        }
    }

    /// Whether the node could take this one demand of the request now.
    pub fn admits(&self, node: NodeId, demand: &Demand, request: &Request) -> bool {
        Draft::new(self, request, Basis::Free).fits(node, demand)
    }

    fn place_together(&self, request: &Request, basis: Basis) -> Option<Vec<Assignment>> {
        let whole = request.as_one_demand();
        let place_on = |node: NodeId| {
            if !self.get(&node)?.available(basis).resources.covers(&whole.resources) {
                return None;
            }
            let mut draft = Draft::new(self, request, basis);
            request.demands.iter().map(|demand| draft.fits(node, demand).then(|| draft.take(node, demand))).collect()
        };
        let mut favourites = request.occupied.first().into_iter().chain(&request.preferred).copied();
        match favourites.find_map(place_on) {
            None if request.occupied.is_empty() => {
                self.candidates(&whole, basis, request.spares_gpus).find_map(place_on)
            }
            outcome => outcome,
        }
    }

    fn place_in_turn(&self, request: &Request, basis: Basis) -> Option<Vec<Assignment>> {
        let mut draft = Draft::new(self, request, basis);
        let mut order = Vec::from_iter(0..request.demands.len());
        order.sort_by_key(|index| hardest_first(request.demands[*index]));
        let mut assignments = BTreeMap::new();
        for equals in order.chunk_by(|a, b| request.demands[*a] == request.demands[*b]) {
            let demand = request.demands[equals[0]];
            let mut choice = Choice {
                demand,
                unused: self.candidates(demand, basis, request.spares_gpus),
                used: draft.left.keys().copied().collect(),
            };
            for index in equals {
                let node = choice.next(request.strategy, &draft)?;
                assignments.insert(*index, draft.take(node, demand));
            }
        }
        Some(assignments.into_values().collect())
    }
}

/// The nodes left for several equal demands. A node that fails one of them fails the rest, so it is dropped.
struct Choice<'a> {
    demand: &'a Demand,
    unused: Box<dyn Iterator<Item = NodeId> + 'a>,
    /// The nodes that the request is already on, the next to try first.
    used: VecDeque<NodeId>,
}

impl Choice<'_> {
    fn next(&mut self, strategy: Strategy, draft: &Draft) -> Option<NodeId> {
        match strategy {
            Strategy::StrictSpread => self.next_unused(draft),
            Strategy::Spread => {
                let node = self.next_unused(draft).or_else(|| self.next_used(draft))?;
                self.used.push_back(node);
                Some(node)
            }
            Strategy::Unspecified | Strategy::Pack | Strategy::StrictPack => {
                let node = self.next_used(draft).or_else(|| self.next_unused(draft))?;
                self.used.push_front(node);
                Some(node)
            }
        }
    }

    fn next_unused(&mut self, draft: &Draft) -> Option<NodeId> {
        self.unused.find(|node| !draft.left.contains_key(node) && draft.fits(*node, self.demand))
    }

    fn next_used(&mut self, draft: &Draft) -> Option<NodeId> {
        std::iter::from_fn(|| self.used.pop_front()).find(|node| draft.fits(*node, self.demand))
    }
}

impl Request<'_> {
    /// What a node needs to hold the whole request.
    pub(super) fn as_one_demand(&self) -> Demand {
        let mut whole = Demand::default();
        self.demands.iter().for_each(|demand| whole.resources.add(&demand.resources));
        let terms = BTreeSet::from_iter(self.demands.iter().flat_map(|demand| &demand.selector.0));
        whole.selector.0 = terms.into_iter().cloned().collect();
        whole
    }
}

/// The demands that the fewest nodes can take choose first.
pub(super) fn hardest_first(demand: &Demand) -> impl Ord {
    let resources = &demand.resources;
    let special =
        resources.iter().filter(|(name, _)| ![CPU, GPU, MEMORY].contains(name)).map(|(_, amount)| amount).max();
    Reverse((demand.selector.0.len(), resources.get(GPU), special, resources.get(MEMORY), resources.get(CPU), demand))
}

/// A placement in the making.
struct Draft<'a> {
    nodes: &'a CapacityIndex,
    request: &'a Request<'a>,
    basis: Basis,
    /// What is left on each node that it uses.
    left: BTreeMap<NodeId, Available>,
    /// The GPUs that it uses. NCCL refuses two ranks on one, so they share one only if no other has room.
    devices: BTreeMap<NodeId, Vec<u32>>,
}

impl<'a> Draft<'a> {
    fn new(nodes: &'a CapacityIndex, request: &'a Request<'a>, basis: Basis) -> Self {
        let occupied =
            request.occupied.iter().filter_map(|node| Some((*node, nodes.get(node)?.available(basis).clone())));
        Self { nodes, request, basis, left: occupied.collect(), devices: BTreeMap::new() }
    }

    fn fits(&self, node: NodeId, demand: &Demand) -> bool {
        let Some(capacity) = self.nodes.get(&node) else { return false };
        let available = self.left.get(&node).unwrap_or(capacity.available(self.basis));
        let is_spared = self.request.spares_gpus && capacity.has_free_gpu();
        let is_open = || !capacity.draining && !is_spared && !(self.request.veto)(&node, available);
        available.fits(&demand.resources)
            && demand.selector.matches(&capacity.labels)
            && (self.basis == Basis::Total || is_open())
    }

    fn take(&mut self, node: NodeId, demand: &Demand) -> Assignment {
        let untouched = || self.nodes.get(&node).expect("it fits").available(self.basis).clone();
        let available = self.left.entry(node).or_insert_with(untouched);
        let used = self.devices.entry(node).or_default();
        let gpus = available.choose_devices(&demand.resources, used);
        used.extend(&gpus);
        available.take(&demand.resources, &gpus);
        Assignment { node, gpus }
    }
}
