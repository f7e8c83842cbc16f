//! The order in which waiting work is tried: by the precedence of its lane, which may change at any time, and then by arrival.
//!
//! Work of one shape waits together, and only its head is ever tried. A new head is tried on the whole fleet. If it does
//! not fit it is *blocked*, and from then on only a node that has grown can help it. Each such node is swept once,
//! through the blocked heads in order, skipping those that lack something that the node lacks too. Lanes are kept in
//! order too. So the cost of placing depends neither on the fleet's size, nor on the queue's length, nor on its variety.
//!
//! The invariant: a blocked head fits no node, unless that node is marked as grown or its sweep has yet to reach it.

mod blocked;
mod lines;
#[cfg(test)]
mod tests;
mod thresholds;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;
use std::sync::Arc;

use muster_common::NodeId;

use self::blocked::{Needs, Offers};
use self::lines::Lines;
use super::{CapacityIndex, Demand};

/// Keeps one turn short.
const ATTEMPTS_PER_PASS: usize = 256;

/// A place in the order of arrival. Lower is earlier.
pub type Seq = u64;

/// What a piece of work asks for. Pieces of equal shape must fit in exactly the same places, and be in the same lane.
pub trait Shape: Ord {
    type Lane: Ord + Clone;
    /// Of a lane. Lower goes first.
    type Precedence: Ord + Copy;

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

/// Of a head, in the order.
type Position<S> = (<S as Shape>::Precedence, Seq);

/// Lanes, each at the position of the first of some of its heads.
type Order<S> = BTreeSet<(Position<S>, <S as Shape>::Lane)>;

pub struct Queue<Id, S: Shape> {
    /// None is empty.
    lanes: BTreeMap<S::Lane, Lines<Id, S>>,
    /// Each lane that is not `unsorted`, with the precedence by which it is in the two orders.
    sorted: BTreeMap<S::Lane, S::Precedence>,
    untried: Order<S>,
    blocked: Order<S>,
    /// The lanes that have changed since the last attempt.
    unsorted: BTreeSet<S::Lane>,
    needs: Needs,
    /// The node that is being swept.
    sweep: Option<NodeId>,
    sweeps: u64,
}

impl<Id, S: Shape> Default for Queue<Id, S> {
    fn default() -> Self {
        let (lanes, sorted, untried, blocked, unsorted, needs) = Default::default();
        Self { lanes, sorted, untried, blocked, unsorted, needs, sweep: None, sweeps: 0 }
    }
}

impl<Id: Copy, S: Shape> Queue<Id, S> {
    /// Returns the queue's own copy of the shape, for the caller to share.
    pub fn push(&mut self, seq: Seq, id: Id, shape: &Arc<S>) -> Arc<S> {
        self.lanes.entry(shape.lane().clone()).or_default();
        let (lane, needs) = self.change(shape.lane());
        lane.push(seq, id, shape, needs)
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, seq: Seq, shape: &Arc<S>) -> bool {
        if self.waiting(shape.lane()).is_none_or(|waiting| !waiting.contains_key(&seq)) {
            return false;
        }
        let (lane, needs) = self.change(shape.lane());
        lane.remove(seq, shape, needs);
        if lane.waiting.is_empty() {
            self.lanes.remove(shape.lane());
            self.unsorted.remove(shape.lane());
        }
        true
    }

    /// Removes a candidate that has been placed.
    pub fn take(&mut self, candidate: &Candidate<Id, S>) {
        if candidate.grown.is_none() {
            // The fleet had a place for one, and may have more.
            let (lane, needs) = self.change(candidate.shape.lane());
            lane.blocked.remove(candidate.seq, needs);
            lane.untried.insert(candidate.seq);
        }
        self.remove(candidate.seq, &candidate.shape);
    }

    /// For work that something other than the nodes has kept waiting. Its head is tried on the whole fleet again.
    pub fn try_again(&mut self, shape: &S) {
        let Some((seq, _)) = self.head_of(shape) else { return };
        let (lane, needs) = self.change(shape.lane());
        lane.blocked.remove(seq, needs);
        lane.untried.insert(seq);
    }

    /// The precedence of these lanes has changed, so the next attempt asks for it again.
    pub fn reorder(&mut self, lanes: impl RangeBounds<S::Lane>) {
        for key in Vec::from_iter(self.sorted.range(lanes).map(|(key, _)| key.clone())) {
            self.change(&key);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    /// Whether [`Queue::next_candidate`] has anything to do.
    pub fn has_work(&self, nodes: &CapacityIndex) -> bool {
        let has_node_to_sweep = self.sweep.is_some() || nodes.has_grown();
        !self.is_empty() && (has_node_to_sweep || !self.untried.is_empty() || !self.unsorted.is_empty())
    }

    /// `None` when there is nothing more to try, or the pass has had its attempts.
    pub fn next_candidate(
        &mut self,
        nodes: &mut CapacityIndex,
        pass: &mut Pass,
        precedence: impl Fn(&S::Lane) -> S::Precedence,
    ) -> Option<Candidate<Id, S>> {
        while pass.attempts < ATTEMPTS_PER_PASS && self.has_work(nodes) {
            pass.attempts += 1;
            self.sort(&precedence);
            if self.sweep.is_none() {
                self.begin_sweep(nodes);
            }
            let untried = self.untried.first().cloned();
            let Some(node) = self.sweep else {
                let ((_, seq), key) = untried?;
                return Some(self.first_try(&key, seq, nodes));
            };
            let capacity = nodes.get(&node).filter(|capacity| capacity.takes_work());
            let helped = capacity.and_then(|capacity| Some((capacity, self.first_helped_by(&Offers::of(capacity))?)));
            let Some((capacity, (position @ (_, seq), key))) = helped else {
                self.sweep = None;
                continue;
            };
            if let Some(((_, earlier), key)) = untried.filter(|(other, _)| *other < position) {
                return Some(self.first_try(&key, earlier, nodes));
            }
            let lane = self.lanes.get_mut(&key).expect("something waits in it");
            lane.swept = (self.sweeps, seq + 1);
            let shape = lane.heads[&seq].clone();
            if shape.demands().any(|demand| capacity.fits_now(demand)) {
                return Some(Candidate { seq, id: lane.waiting[&seq], shape, grown: Some(node) });
            }
            // It stays blocked, so its lane keeps its position.
            lane.blocked.block_on_node(seq, shape.demands(), capacity, &mut self.needs);
        }
        None
    }

    pub fn lanes(&self) -> impl ExactSizeIterator<Item = &S::Lane> {
        self.lanes.keys()
    }

    pub fn lanes_in(&self, lanes: impl RangeBounds<S::Lane>) -> impl Iterator<Item = &S::Lane> {
        self.lanes.range(lanes).map(|(key, _)| key)
    }

    /// All that waits in a lane, in order.
    pub fn waiting(&self, lane: &S::Lane) -> Option<&BTreeMap<Seq, Id>> {
        self.lanes.get(lane).map(|lane| &lane.waiting)
    }

    pub fn head_of(&self, shape: &S) -> Option<(Seq, Id)> {
        self.lanes.get(shape.lane())?.head_of(shape)
    }

    /// All that waits with this shape, in order.
    pub fn line(&self, shape: &S) -> impl Iterator<Item = Id> {
        self.lanes.get(shape.lane()).into_iter().flat_map(move |lane| lane.line(shape))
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

    /// The first blocked head that the node of this sweep may help, and has not yet been offered to.
    fn first_helped_by(&self, offers: &Offers) -> Option<(Position<S>, S::Lane)> {
        if !self.needs.any_met_by(offers) {
            return None;
        }
        let mut first: Option<(Position<S>, &S::Lane)> = None;
        for (earliest @ (precedence, _), key) in &self.blocked {
            if first.is_some_and(|(position, _)| position < *earliest) {
                break;
            }
            let lane = &self.lanes[key];
            let from = if lane.swept.0 == self.sweeps { lane.swept.1 } else { 0 };
            let helped = lane.blocked.first_helped_by(offers, from).map(|seq| ((*precedence, seq), key));
            first = first.into_iter().chain(helped).min();
        }
        first.map(|(position, key)| (position, key.clone()))
    }

    /// Takes the lane out of the orders, until the next [`Queue::sort`].
    fn change(&mut self, key: &S::Lane) -> (&mut Lines<Id, S>, &mut Needs) {
        let lane = self.lanes.get_mut(key).expect("something waits in it");
        if let Some(precedence) = self.sorted.remove(key) {
            for (order, first) in [&mut self.untried, &mut self.blocked].into_iter().zip(lane.first_heads()) {
                if let Some(seq) = first {
                    order.remove(&((precedence, seq), key.clone()));
                }
            }
        }
        self.unsorted.insert(key.clone());
        (lane, &mut self.needs)
    }

    fn sort(&mut self, precedence: impl Fn(&S::Lane) -> S::Precedence) {
        while let Some(key) = self.unsorted.pop_first() {
            let precedence = precedence(&key);
            for (order, first) in [&mut self.untried, &mut self.blocked].into_iter().zip(self.lanes[&key].first_heads())
            {
                order.extend(first.map(|seq| ((precedence, seq), key.clone())));
            }
            self.sorted.insert(key, precedence);
        }
    }

    fn begin_sweep(&mut self, nodes: &mut CapacityIndex) {
        if self.blocked.is_empty() {
            nodes.take_grown();
        }
        self.sweep = nodes.pop_grown();
        self.sweeps += 1;
    }

    fn first_try(&mut self, key: &S::Lane, seq: Seq, nodes: &CapacityIndex) -> Candidate<Id, S> {
        let (lane, needs) = self.change(key);
        let shape = lane.heads[&seq].clone();
        lane.untried.remove(&seq);
        lane.blocked.block_on_fleet(seq, shape.demands(), nodes, needs);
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
            assert_ne!(self.sorted.contains_key(key), self.unsorted.contains(key));
        }
        assert_eq!(self.sorted.len() + self.unsorted.len(), self.lanes.len());
        for (index, order) in [&self.untried, &self.blocked].into_iter().enumerate() {
            let entry = |(key, precedence): (&S::Lane, &S::Precedence)| {
                Some(((*precedence, self.lanes[key].first_heads()[index]?), key.clone()))
            };
            assert!(*order == self.sorted.iter().filter_map(entry).collect());
        }
        self.needs.check_invariants(self.lanes.values().map(|lane| &lane.blocked));
    }
}
