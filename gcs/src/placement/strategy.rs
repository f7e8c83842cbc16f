//! The four strategies.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use itertools::Itertools;
use muster_common::NodeId;
use muster_common::labels::Term;
use muster_common::resources::{CPU, GPU, MEMORY};

use super::index::First;
use super::{Assignment, Available, Basis, Capacity, CapacityIndex, Demand, Request, Strategy};

/// Of this many nodes that fit, a request that packs takes the first on which it strands no GPU.
const CHOICES: usize = 16;

impl CapacityIndex {
    /// An assignment for each demand, in the request's order, or nothing. The index is not changed.
    pub fn place(&self, request: &Request, basis: Basis) -> Option<Vec<Assignment>> {
        if let Some(key) = request.same {
            return self.place_within_one(key, request, basis);
        }
        if request.demands.len() == 1 && request.occupied.is_empty() {
            return self.place_together(request, basis);
        }
        match request.strategy {
            Strategy::StrictPack => self.place_together(request, basis),
            _ if !request.homes.is_empty() => self.place_in_turn(request, basis),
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

    /// Where the request has homes comes first, and then the fullest, so that whole racks stay free.
    fn place_within_one(&self, key: &str, request: &Request, basis: Basis) -> Option<Vec<Assignment>> {
        let value_on = |node: NodeId| self.get(&node)?.labels.get(key);
        let (grown, home) =
            (request.preferred.map(value_on), request.homes.iter().flatten().find_map(|it| value_on(*it)));
        let need = &request.demands.first()?.resources;
        let values = self.values_of(key).filter(|(value, _)| grown.is_none_or(|grown| grown == Some(value)));
        let with_room = values.filter_map(|(value, nodes)| {
            let room = nodes.iter().filter_map(|node| self.get(node)).map(|it| it.available(basis).copies(need));
            let room = room.fold(0, u64::saturating_add);
            (room >= request.demands.len() as u64).then_some((home != Some(value), room, value))
        });
        with_room.sorted().find_map(|(.., value)| {
            let mut demands = Vec::from_iter(request.demands.iter().copied().cloned());
            demands.iter_mut().for_each(|it| it.selector.0.push(Term::equal(key.into(), value.clone())));
            self.place(&Request { demands: demands.iter().collect(), same: None, ..request.clone() }, basis)
        })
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
        let home = request.homes.iter().flatten().next();
        let mut favourites = request.occupied.first().into_iter().chain(home).chain(&request.preferred).copied();
        let favourite = favourites.find_map(place_on);
        if favourite.is_some() || !request.occupied.is_empty() {
            return favourite;
        }
        if !request.packs {
            return self.candidates(&whole, basis, request.spares_gpus, First::Emptiest).find_map(place_on);
        }
        let strands = |placed: &Vec<Assignment>| {
            self.get(&placed[0].node).is_some_and(|it| it.available(basis).would_strand_gpus(&whole.resources))
        };
        let fitting = self.candidates(&whole, basis, request.spares_gpus, First::Fullest).filter_map(place_on);
        fitting.take(CHOICES).find_or_first(|placed| !strands(placed))
    }

    fn place_in_turn(&self, request: &Request, basis: Basis) -> Option<Vec<Assignment>> {
        let mut draft = Draft::new(self, request, basis);
        let mut assignments = BTreeMap::new();
        for (index, (home, demand)) in request.homes.iter().zip(&request.demands).enumerate() {
            let is_open = |node: &NodeId| request.strategy != Strategy::StrictSpread || !draft.left.contains_key(node);
            if let Some(node) = home.filter(|node| is_open(node) && draft.fits(*node, demand)) {
                assignments.insert(index, draft.take(node, demand));
            }
        }
        // Parts that may share nodes start on the emptiest, so as to need the fewest.
        let first =
            if request.packs && request.strategy == Strategy::StrictSpread { First::Fullest } else { First::Emptiest };
        let mut order = Vec::from_iter((0..request.demands.len()).filter(|index| !assignments.contains_key(index)));
        order.sort_by_key(|index| hardest_first(request.demands[*index]));
        for equals in order.chunk_by(|a, b| request.demands[*a] == request.demands[*b]) {
            let demand = request.demands[equals[0]];
            let mut choice = Choice {
                demand,
                unused: self.candidates(demand, basis, request.spares_gpus, first),
                used: draft.left.keys().copied().collect(),
            };
            // In either order, rank 0, which often does more than the others, gets the node with the most room.
            let mut equals = equals.to_vec();
            if first == First::Fullest {
                equals.reverse();
            }
            for index in &equals {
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
    /// What the request may have of a node.
    pub(super) fn share_of<'c>(&self, node: &'c Capacity, basis: Basis) -> Cow<'c, Available> {
        let mut available = Cow::Borrowed(node.available(basis));
        for (_, devices) in self.barred_gpus.iter().filter(|(term, _)| term.matches(&node.labels)) {
            available.to_mut().set_aside(devices);
        }
        available
    }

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
        let available =
            &*self.left.get(&node).map_or_else(|| self.request.share_of(capacity, self.basis), Cow::Borrowed);
        let is_spared = self.request.spares_gpus && capacity.has_free_gpu();
        let is_open = || !capacity.draining && !is_spared && !(self.request.veto)(&node, available);
        available.fits(&demand.resources)
            && demand.selector.matches(&capacity.labels)
            && (self.basis == Basis::Total || is_open())
    }

    fn take(&mut self, node: NodeId, demand: &Demand) -> Assignment {
        let untouched = || self.request.share_of(self.nodes.get(&node).expect("it fits"), self.basis).into_owned();
        let available = self.left.entry(node).or_insert_with(untouched);
        let used = self.devices.entry(node).or_default();
        let gpus = available.choose_devices(&demand.resources, used);
        used.extend(&gpus);
        available.take(&demand.resources, &gpus);
        Assignment { node, gpus }
    }
}
