//! What waits in one lane, where work goes first come, first served: a line for each shape.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::blocked::{Blocked, Needs};
use super::{Seq, Shape};

pub struct Lines<Id, S> {
    pub waiting: BTreeMap<Seq, Id>,
    by_shape: BTreeMap<Arc<S>, BTreeSet<Seq>>,
    /// The first of each shape. Each is either untried or blocked.
    pub heads: BTreeMap<Seq, Arc<S>>,
    pub untried: BTreeSet<Seq>,
    pub blocked: Blocked,
    /// In the sweep of this number, the heads before this place have had their chance.
    pub swept: (u64, Seq),
}

impl<Id, S> Default for Lines<Id, S> {
    fn default() -> Self {
        let (waiting, by_shape, heads, untried, blocked, swept) = Default::default();
        Self { waiting, by_shape, heads, untried, blocked, swept }
    }
}

impl<Id, S: Shape> Lines<Id, S> {
    pub fn push(&mut self, seq: Seq, id: Id, shape: &Arc<S>, needs: &mut Needs) -> Arc<S> {
        self.waiting.insert(seq, id);
        let shape = self.by_shape.get_key_value(shape).map_or(shape, |(shared, _)| shared).clone();
        let equals = self.by_shape.entry(shape.clone()).or_default();
        let old_head = equals.first().copied();
        equals.insert(seq);
        if old_head.is_some_and(|old| old < seq) {
            return shape;
        }
        if let Some(old) = old_head {
            self.heads.remove(&old);
            self.untried.remove(&old);
            self.blocked.remove(old, needs);
        }
        self.heads.insert(seq, shape.clone());
        self.untried.insert(seq);
        shape
    }

    pub fn head_of(&self, shape: &S) -> Option<(Seq, Id)>
    where
        Id: Copy,
    {
        self.by_shape.get(shape)?.first().map(|seq| (*seq, self.waiting[seq]))
    }

    pub fn line(&self, shape: &S) -> impl Iterator<Item = Id>
    where
        Id: Copy,
    {
        self.by_shape.get(shape).into_iter().flatten().map(|seq| self.waiting[seq])
    }

    /// The first untried one, and the first blocked one.
    pub fn first_heads(&self) -> [Option<Seq>; 2] {
        [self.untried.first().copied(), self.blocked.heads().next().copied()]
    }

    /// For one that waits here.
    pub fn remove(&mut self, seq: Seq, shape: &Arc<S>, needs: &mut Needs) {
        self.waiting.remove(&seq);
        let equals = self.by_shape.get_mut(shape).expect("it was waiting");
        equals.remove(&seq);
        let successor = equals.first().copied();
        if successor.is_none() {
            self.by_shape.remove(shape);
        }
        let Some(shape) = self.heads.remove(&seq) else { return };
        let was_untried = self.untried.remove(&seq);
        let blockers = self.blocked.remove(seq, needs);
        let Some(successor) = successor else { return };
        // What was known of the old head is true of its equal.
        self.heads.insert(successor, shape);
        if was_untried {
            self.untried.insert(successor);
        } else {
            self.blocked.insert(successor, blockers, needs);
        }
    }

    pub fn check_invariants(&self) {
        assert!(BTreeSet::from_iter(self.by_shape.values().flatten()).into_iter().eq(self.waiting.keys()));
        let heads = self.by_shape.values().map(|equals| equals.first().expect("no shape is without work"));
        assert!(BTreeSet::from_iter(heads).into_iter().eq(self.heads.keys()));
        let mut untried_or_blocked = Vec::from_iter(self.untried.iter().chain(self.blocked.heads()));
        untried_or_blocked.sort();
        assert!(untried_or_blocked.into_iter().eq(self.heads.keys()));
    }
}
