//! The order in which waiting work is tried: by the precedence of its lane, which may change at any time, and then by arrival.
//!
//! Work of one shape waits together, and only its head is ever tried. A new head is tried on the whole fleet. If it does
//! not fit it is *blocked*, and from then on only a node that has grown can help it. Each such node is swept once,
//! through the blocked heads in order, skipping those that lack something that the node lacks too. So the cost of
//! placing depends on the number of lanes, and neither on the fleet's size, nor on the queue's length, nor on its variety.
//!
//! The invariant: a blocked head fits no node, unless that node is marked as grown or its sweep has yet to reach it.

mod blocked;
mod lines;
#[cfg(test)]
mod tests;
mod thresholds;

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_common::NodeId;

use self::blocked::Offers;
use self::lines::Lines;
use super::{CapacityIndex, Demand};

/// Keeps one turn short.
const ATTEMPTS_PER_PASS: usize = 256;

/// A place in the order of arrival. Lower is earlier.
pub type Seq = u64;

/// What a piece of work asks for. Pieces of equal shape must fit in exactly the same places, and be in the same lane.
pub trait Shape: Ord {
    type Lane: Ord + Clone;

    fn lane(&self) -> &Self::Lane;

    /// Each different demand in it. A node that can take none of them cannot help it.
    fn demands(&self) -> impl Iterator<Item = &Demand>;
}

/// Work that is worth a try. It stays in the queue, blocked, unless it is passed to [`Queue::take`].
pub struct Candidate<Id, S> {
    pub seq: Seq,
    pub id: Id,
    pub shape: Arc<S>,
    /// The node that has grown, and can take one of its demands. `None` for a first try.
    pub grown: Option<NodeId>,
}

/// Counts the attempts of one turn.
#[derive(Default)]
pub struct Pass {
    attempts: usize,
}

pub struct Queue<Id, S: Shape> {
    /// None is empty.
    lanes: BTreeMap<S::Lane, Lines<Id, S>>,
    /// The node that is being swept.
    sweep: Option<NodeId>,
    sweeps: u64,
}

impl<Id, S: Shape> Default for Queue<Id, S> {
    fn default() -> Self {
        Self { lanes: BTreeMap::new(), sweep: None, sweeps: 0 }
    }
}

impl<Id: Copy, S: Shape> Queue<Id, S> {
    /// Returns the queue's own copy of the shape, for the caller to share.
    pub fn push(&mut self, seq: Seq, id: Id, shape: &Arc<S>) -> Arc<S> {
        self.lanes.entry(shape.lane().clone()).or_default().push(seq, id, shape)
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, seq: Seq, shape: &Arc<S>) -> bool {
        let Some(lane) = self.lanes.get_mut(shape.lane()) else { return false };
        let was_there = lane.remove(seq, shape);
        if lane.waiting.is_empty() {
            self.lanes.remove(shape.lane());
        }
        was_there
    }

    /// Removes a candidate that has been placed.
    pub fn take(&mut self, candidate: &Candidate<Id, S>) {
        if candidate.grown.is_none() {
            // The fleet had a place for one, and may have more.
            let lane = self.lane_mut(candidate.shape.lane());
            lane.blocked.remove(candidate.seq);
            lane.untried.insert(candidate.seq);
        }
        self.remove(candidate.seq, &candidate.shape);
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    /// Whether [`Queue::next_candidate`] has anything to do.
    pub fn has_work(&self, nodes: &CapacityIndex) -> bool {
        let has_node_to_sweep = self.sweep.is_some() || nodes.has_grown();
        self.lanes.values().any(|lane| has_node_to_sweep || !lane.untried.is_empty())
    }

    /// Lanes of lower `precedence` go first. `None` when there is nothing more to try, or the pass has had its attempts.
    pub fn next_candidate<R: Ord + Copy>(
        &mut self,
        nodes: &mut CapacityIndex,
        pass: &mut Pass,
        precedence: impl Fn(&S::Lane) -> R,
    ) -> Option<Candidate<Id, S>> {
        while pass.attempts < ATTEMPTS_PER_PASS && self.has_work(nodes) {
            pass.attempts += 1;
            if self.sweep.is_none() {
                self.begin_sweep(nodes);
            }
            let untried = self.first(&precedence, |lane| lane.untried.first().copied());
            let Some(node) = self.sweep else {
                let ((_, seq), key) = untried?;
                return Some(self.first_try(&key, seq, nodes));
            };
            let capacity = nodes.get(&node).filter(|capacity| capacity.takes_work());
            let offers = capacity.map(Offers::of).unwrap_or_default();
            let from = |lane: &Lines<Id, S>| if lane.swept.0 == self.sweeps { lane.swept.1 } else { 0 };
            let helped = self.first(&precedence, |lane| lane.blocked.first_helped_by(&offers, from(lane)));
            let Some((capacity, (place @ (_, seq), key))) = capacity.zip(helped) else {
                self.sweep = None;
                continue;
            };
            if let Some(((_, earlier), key)) = untried.filter(|(other, _)| *other < place) {
                return Some(self.first_try(&key, earlier, nodes));
            }
            let swept = (self.sweeps, seq + 1);
            let lane = self.lane_mut(&key);
            lane.swept = swept;
            let shape = lane.heads[&seq].clone();
            if shape.demands().any(|demand| capacity.fits_now(demand)) {
                return Some(Candidate { seq, id: lane.waiting[&seq], shape, grown: Some(node) });
            }
            lane.blocked.block_on_node(seq, shape.demands(), capacity);
        }
        None
    }

    pub fn lanes(&self) -> impl ExactSizeIterator<Item = &S::Lane> {
        self.lanes.keys()
    }

    /// All that waits in a lane, in order.
    pub fn waiting(&self, lane: &S::Lane) -> Option<&BTreeMap<Seq, Id>> {
        self.lanes.get(lane).map(|lane| &lane.waiting)
    }

    pub fn head_of(&self, shape: &S) -> Option<(Seq, Id)> {
        self.lanes.get(shape.lane())?.head_of(shape)
    }

    /// The first of each shape in a lane, in order, from `seq` on.
    pub fn heads<'a>(
        &'a self,
        lane: &S::Lane,
        from: Seq,
    ) -> impl Iterator<Item = (Seq, Id, &'a Arc<S>)> + use<'a, Id, S> {
        let heads =
            move |lane: &'a Lines<Id, S>| lane.heads.range(from..).map(|(seq, shape)| (*seq, lane.waiting[seq], shape));
        self.lanes.get(lane).into_iter().flat_map(heads)
    }

    /// Of the heads that `pick` finds, one in each lane at most, the first in the order.
    fn first<R: Ord + Copy>(
        &self,
        precedence: impl Fn(&S::Lane) -> R,
        pick: impl Fn(&Lines<Id, S>) -> Option<Seq>,
    ) -> Option<((R, Seq), S::Lane)> {
        let picked = self.lanes.iter().filter_map(|(key, lane)| pick(lane).map(|seq| ((precedence(key), seq), key)));
        picked.min_by_key(|(place, _)| *place).map(|(place, key)| (place, key.clone()))
    }

    fn lane_mut(&mut self, key: &S::Lane) -> &mut Lines<Id, S> {
        self.lanes.get_mut(key).expect("something waits in it")
    }

    fn begin_sweep(&mut self, nodes: &mut CapacityIndex) {
        if self.lanes.values().all(|lane| lane.untried.len() == lane.heads.len()) {
            nodes.take_grown();
        }
        self.sweep = nodes.pop_grown();
        self.sweeps += 1;
    }

    fn first_try(&mut self, key: &S::Lane, seq: Seq, nodes: &CapacityIndex) -> Candidate<Id, S> {
        let lane = self.lane_mut(key);
        let shape = lane.heads[&seq].clone();
        lane.untried.remove(&seq);
        lane.blocked.block_on_fleet(seq, shape.demands(), nodes);
        Candidate { seq, id: lane.waiting[&seq], shape, grown: None }
    }

    /// `expected` is everything that should be waiting.
    pub fn check_invariants(&self, expected: BTreeMap<Seq, Id>)
    where
        Id: PartialEq + std::fmt::Debug,
    {
        assert_eq!(BTreeMap::from_iter(self.lanes.values().flat_map(|lane| lane.waiting.clone())), expected);
        for (key, lane) in &self.lanes {
            lane.check_invariants();
            assert!(!lane.heads.is_empty() && lane.heads.values().all(|shape| shape.lane() == key));
        }
    }
}
