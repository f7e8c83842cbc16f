//! The order in which waiting work is tried: first come, first served.
//!
//! Work of one shape waits together, and only its head is ever tried. A new head is tried on the whole fleet. If it does
//! not fit it is *blocked*, and from then on only a node that has grown can help it. Each such node is swept once,
//! from the oldest blocked head to the newest, and [`Blocked`] skips those that lack something that the node lacks too.
//! So the cost of placing depends neither on the fleet's size, nor on the queue's length, nor on its variety.
//!
//! The invariant: a blocked head fits no node, unless that node is marked as grown or its sweep has yet to reach it.

mod blocked;
#[cfg(test)]
mod tests;
mod thresholds;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_common::NodeId;

use self::blocked::Blocked;
use super::{CapacityIndex, Demand};

/// Keeps one turn short.
const ATTEMPTS_PER_PASS: usize = 256;

/// A place in the order. Lower goes first.
pub type Seq = u64;

/// What a piece of work asks for. Pieces of equal shape must fit in exactly the same places.
pub trait Shape: Ord {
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

pub struct Queue<Id, S> {
    by_shape: BTreeMap<Arc<S>, BTreeMap<Seq, Id>>,
    /// Each is either untried or blocked.
    heads: BTreeMap<Seq, Arc<S>>,
    untried: BTreeSet<Seq>,
    blocked: Blocked,
    sweep: Option<Sweep>,
}

#[derive(Clone, Copy)]
struct Sweep {
    node: NodeId,
    /// The heads before this have had their chance at the node.
    next: Seq,
}

impl<Id, S> Default for Queue<Id, S> {
    fn default() -> Self {
        let (by_shape, heads, untried) = Default::default();
        Self { by_shape, heads, untried, blocked: Blocked::default(), sweep: None }
    }
}

impl<Id: Copy, S: Shape> Queue<Id, S> {
    /// Returns the queue's own copy of the shape, for the caller to share.
    pub fn push(&mut self, seq: Seq, id: Id, shape: &Arc<S>) -> Arc<S> {
        let shape = self.by_shape.get_key_value(shape).map_or(shape, |(shared, _)| shared).clone();
        let waiting = self.by_shape.entry(shape.clone()).or_default();
        let old_head = waiting.keys().next().copied();
        waiting.insert(seq, id);
        if old_head.is_some_and(|old| old < seq) {
            return shape;
        }
        if let Some(old) = old_head {
            self.heads.remove(&old);
            self.untried.remove(&old);
            self.blocked.remove(old);
        }
        self.heads.insert(seq, shape.clone());
        self.untried.insert(seq);
        shape
    }

    /// Changes nothing if it is not there.
    pub fn remove(&mut self, seq: Seq, shape: &Arc<S>) {
        let Some(waiting) = self.by_shape.get_mut(shape) else { return };
        waiting.remove(&seq);
        let successor = waiting.keys().next().copied();
        if successor.is_none() {
            self.by_shape.remove(shape);
        }
        let Some(shape) = self.heads.remove(&seq) else { return };
        let was_untried = self.untried.remove(&seq);
        let blockers = self.blocked.remove(seq);
        let Some(successor) = successor else { return };
        // What was known of the old head is true of its equal.
        self.heads.insert(successor, shape);
        if was_untried {
            self.untried.insert(successor);
        } else {
            self.blocked.insert(successor, blockers);
        }
    }

    /// Removes a candidate that has been placed.
    pub fn take(&mut self, candidate: &Candidate<Id, S>) {
        if candidate.grown.is_none() {
            // The fleet had a place for one, and may have more.
            self.blocked.remove(candidate.seq);
            self.untried.insert(candidate.seq);
        }
        self.remove(candidate.seq, &candidate.shape);
    }

    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }

    /// Whether [`Queue::next_candidate`] has anything to do.
    pub fn has_work(&self, nodes: &CapacityIndex) -> bool {
        !self.untried.is_empty() || (!self.is_empty() && (self.sweep.is_some() || nodes.has_grown()))
    }

    /// `None` when there is nothing more to try, or the pass has had its attempts.
    pub fn next_candidate(&mut self, nodes: &mut CapacityIndex, pass: &mut Pass) -> Option<Candidate<Id, S>> {
        while pass.attempts < ATTEMPTS_PER_PASS && self.has_work(nodes) {
            pass.attempts += 1;
            if self.sweep.is_none() {
                self.sweep = self.begin_sweep(nodes);
            }
            let oldest_untried = self.untried.first().copied();
            let Some(Sweep { node, next }) = self.sweep else { return Some(self.first_try(oldest_untried?, nodes)) };
            let capacity = nodes.get(&node).filter(|capacity| capacity.takes_work());
            let Some((capacity, seq)) = capacity.and_then(|it| Some((it, self.blocked.first_helped_by(it, next)?)))
            else {
                self.sweep = None;
                continue;
            };
            if let Some(older) = oldest_untried.filter(|untried| *untried < seq) {
                return Some(self.first_try(older, nodes));
            }
            self.sweep = Some(Sweep { node, next: seq + 1 });
            let shape = &self.heads[&seq];
            if shape.demands().any(|demand| capacity.fits_now(demand)) {
                return Some(self.candidate(seq, Some(node)));
            }
            self.blocked.block_on_node(seq, shape.demands(), capacity);
        }
        None
    }

    /// The first of each shape, in order, from `seq` on.
    pub fn heads(&self, from: Seq) -> impl Iterator<Item = (Seq, Id, &Arc<S>)> {
        self.heads.range(from..).map(|(seq, shape)| (*seq, self.by_shape[shape][seq], shape))
    }

    /// How many of the same shape are ahead, counting no further than `most`.
    pub fn ahead_of(&self, seq: Seq, shape: &Arc<S>, most: usize) -> usize {
        self.by_shape.get(shape).map_or(0, |waiting| waiting.range(..seq).take(most).count())
    }

    fn begin_sweep(&self, nodes: &mut CapacityIndex) -> Option<Sweep> {
        if self.untried.len() == self.heads.len() {
            nodes.take_grown();
        }
        nodes.pop_grown().map(|node| Sweep { node, next: 0 })
    }

    fn first_try(&mut self, seq: Seq, nodes: &CapacityIndex) -> Candidate<Id, S> {
        self.untried.remove(&seq);
        self.blocked.block_on_fleet(seq, self.heads[&seq].demands(), nodes);
        self.candidate(seq, None)
    }

    fn candidate(&self, seq: Seq, grown: Option<NodeId>) -> Candidate<Id, S> {
        let shape = self.heads[&seq].clone();
        Candidate { seq, id: self.by_shape[&shape][&seq], shape, grown }
    }

    /// `expected` is everything that should be waiting.
    pub fn check_invariants(&self, expected: BTreeMap<Seq, Id>)
    where
        Id: PartialEq + std::fmt::Debug,
    {
        assert_eq!(BTreeMap::from_iter(self.by_shape.values().flatten().map(|(seq, id)| (*seq, *id))), expected);
        let heads = self.by_shape.values().map(|waiting| waiting.keys().next().expect("no shape is without work"));
        assert!(BTreeSet::from_iter(heads).into_iter().eq(self.heads.keys()));
        let mut untried_or_blocked = Vec::from_iter(self.untried.iter().chain(self.blocked.heads()));
        untried_or_blocked.sort();
        assert!(untried_or_blocked.into_iter().eq(self.heads.keys()));
    }
}
