//! The four strategies.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use muster_common::NodeId;
use muster_common::resources::{CPU, GPU, MEMORY};

use super::{Basis, Demand, Pool, Request, Room, Spot, Strategy};

impl Pool {
    /// A spot for each demand, in the request's order, or nothing. The pool is not changed.
    pub fn place(&self, request: &Request, basis: Basis) -> Option<Vec<Spot>> {
        match request.strategy {
            _ if request.demands.len() == 1 && request.occupied.is_empty() => self.place_together(request, basis),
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

    fn place_together(&self, request: &Request, basis: Basis) -> Option<Vec<Spot>> {
        let whole = request.as_one_demand();
        let known = request.occupied.first().into_iter().chain(&request.preferred).copied();
        let others = request.occupied.is_empty().then(|| self.candidates(&whole.resources, basis));
        known.chain(others.into_iter().flatten()).find_map(|node| {
            self.get(&node).filter(|capacity| capacity.room(basis).resources.covers(&whole.resources))?;
            let mut draft = Draft::new(self, request, basis);
            request.demands.iter().map(|demand| draft.fits(node, demand).then(|| draft.take(node, demand))).collect()
        })
    }

    fn place_in_turn(&self, request: &Request, basis: Basis) -> Option<Vec<Spot>> {
        let mut draft = Draft::new(self, request, basis);
        let mut order = Vec::from_iter(0..request.demands.len());
        order.sort_by_key(|index| hardest_first(request.demands[*index]));
        let mut spots = BTreeMap::new();
        // A node that fails one of several equal demands fails the rest, so each is looked at once.
        for equals in order.chunk_by(|a, b| request.demands[*a] == request.demands[*b]) {
            let demand = request.demands[equals[0]];
            let mut candidates = self.candidates(&demand.resources, basis);
            let mut used = VecDeque::from_iter(draft.rooms.keys().copied());
            for index in equals {
                let mut unused =
                    || candidates.find(|node| !draft.rooms.contains_key(node) && draft.fits(*node, demand));
                let mut reused = || std::iter::from_fn(|| used.pop_front()).find(|node| draft.fits(*node, demand));
                let node = match request.strategy {
                    Strategy::StrictSpread => unused()?,
                    Strategy::Spread => unused().or_else(reused).inspect(|node| used.push_back(*node))?,
                    _ => reused().or_else(unused).inspect(|node| used.push_front(*node))?,
                };
                spots.insert(*index, draft.take(node, demand));
            }
        }
        Some(spots.into_values().collect())
    }
}

impl Request<'_> {
    /// What a node needs to hold the whole request.
    pub(super) fn as_one_demand(&self) -> Demand {
        let mut whole = Demand::default();
        self.demands.iter().for_each(|demand| whole.resources.add(&demand.resources));
        let terms = std::collections::BTreeSet::from_iter(self.demands.iter().flat_map(|demand| &demand.selector.0));
        whole.selector.0 = terms.into_iter().cloned().collect();
        whole
    }
}

/// The demands with the fewest possible homes choose first.
pub(super) fn hardest_first(demand: &Demand) -> impl Ord {
    let resources = &demand.resources;
    let special =
        resources.iter().filter(|(name, _)| ![CPU, GPU, MEMORY].contains(name)).map(|(_, amount)| amount).max();
    Reverse((demand.selector.0.len(), resources.get(GPU), special, resources.get(MEMORY), resources.get(CPU), demand))
}

/// A placement in the making: what is left on the nodes that it uses.
struct Draft<'a> {
    pool: &'a Pool,
    request: &'a Request<'a>,
    basis: Basis,
    rooms: BTreeMap<NodeId, Room>,
}

impl<'a> Draft<'a> {
    fn new(pool: &'a Pool, request: &'a Request<'a>, basis: Basis) -> Self {
        let occupied = request.occupied.iter().filter_map(|node| Some((*node, pool.get(node)?.room(basis).clone())));
        Self { pool, request, basis, rooms: occupied.collect() }
    }

    fn fits(&self, node: NodeId, demand: &Demand) -> bool {
        self.pool.get(&node).is_some_and(|capacity| {
            let room = self.rooms.get(&node).unwrap_or(capacity.room(self.basis));
            let is_open = || !capacity.draining && !(self.request.hold)(&node, room, &demand.resources);
            room.fits(&demand.resources)
                && demand.selector.matches(&capacity.labels)
                && (self.basis == Basis::Total || is_open())
        })
    }

    fn take(&mut self, node: NodeId, demand: &Demand) -> Spot {
        let untouched = || self.pool.get(&node).expect("it fits").room(self.basis).clone();
        let room = self.rooms.entry(node).or_insert_with(untouched);
        let gpus = room.choose_devices(&demand.resources);
        room.take(&demand.resources, &gpus);
        Spot { node, gpus }
    }
}
