//! The heads that do not fit, each filed under one thing that a node must have to be of use to it.
//!
//! Any of a demand's needs would be correct. The one that was last found lacking is the likeliest to rule out the next
//! node too.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::Quantity;

use super::Seq;
use super::thresholds::Thresholds;
use crate::placement::{Basis, Capacity, CapacityIndex, Demand};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Blocker {
    Resource(String),
    Label {
        key: String,
        value: String,
    },
    /// Nothing that can be looked up, so every node that grows is worth a look.
    Other,
}

/// A blocker for each of a head's demands, with the least of it that is of use.
pub type Blockers = Vec<(Blocker, Quantity)>;

/// The blockers that a node lifts, each up to an amount.
#[derive(Default)]
pub struct Offers(Vec<(Blocker, Quantity)>);

impl Offers {
    pub fn of(node: &Capacity) -> Self {
        let resources =
            node.free.resources.iter().map(|(name, _)| (Blocker::Resource(name.into()), node.free.largest_grant(name)));
        let labels =
            node.labels.clone().into_iter().map(|(key, value)| (Blocker::Label { key, value }, Quantity::ZERO));
        Self(resources.chain(labels).chain([(Blocker::Other, Quantity::ZERO)]).collect())
    }
}

/// The blockers of every lane's heads, which rule a node out without a look at each lane.
#[derive(Default)]
pub struct Needs(BTreeSet<(Blocker, Quantity, Seq)>);

impl Needs {
    pub fn any_met_by(&self, node: &Offers) -> bool {
        node.0.iter().any(|(blocker, amount)| {
            self.0.range((blocker.clone(), Quantity::ZERO, 0)..=(blocker.clone(), *amount, Seq::MAX)).next().is_some()
        })
    }

    pub fn check_invariants<'a>(&self, lanes: impl Iterator<Item = &'a Blocked>) {
        let heads = lanes.flat_map(|lane| &lane.by_head);
        let all =
            heads.flat_map(|(seq, blockers)| blockers.iter().map(|(blocker, need)| (blocker.clone(), *need, *seq)));
        assert!(self.0 == all.collect());
    }
}

#[derive(Default)]
pub struct Blocked {
    by_head: BTreeMap<Seq, Blockers>,
    by_blocker: BTreeMap<Blocker, Thresholds>,
}

impl Blocked {
    pub fn block_on_fleet<'a>(
        &mut self,
        seq: Seq,
        demands: impl Iterator<Item = &'a Demand>,
        fleet: &CapacityIndex,
        needs: &mut Needs,
    ) {
        let blocker = |demand| scarcest_resource(demand, |name, basis| fleet.most(name, basis));
        self.insert(seq, demands.map(blocker).collect(), needs);
    }

    pub fn block_on_node<'a>(
        &mut self,
        seq: Seq,
        demands: impl Iterator<Item = &'a Demand>,
        node: &Capacity,
        needs: &mut Needs,
    ) {
        let mut blockers = Blockers::new();
        for demand in demands {
            let mut wanted_labels = demand.selector.0.iter().filter(|term| !term.negated);
            match wanted_labels.find(|term| !term.matches(&node.labels)) {
                Some(term) => {
                    let label = |value: &String| Blocker::Label { key: term.key.clone(), value: value.clone() };
                    blockers.extend(term.values.iter().map(|value| (label(value), Quantity::ZERO)));
                }
                None => {
                    blockers.push(scarcest_resource(demand, |name, basis| node.available(basis).largest_grant(name)))
                }
            }
        }
        self.insert(seq, blockers, needs);
    }

    pub fn insert(&mut self, seq: Seq, mut blockers: Blockers, needs: &mut Needs) {
        self.remove(seq, needs);
        // Of several demands with the same blocker, the smallest decides.
        blockers.sort();
        blockers.dedup_by(|(later, _), (earlier, _)| later == earlier);
        for (blocker, need) in &blockers {
            self.by_blocker.entry(blocker.clone()).or_default().set(seq, Some(*need));
        }
        needs.0.extend(blockers.iter().map(|(blocker, need)| (blocker.clone(), *need, seq)));
        self.by_head.insert(seq, blockers);
    }

    pub fn remove(&mut self, seq: Seq, needs: &mut Needs) -> Blockers {
        let blockers = self.by_head.remove(&seq).unwrap_or_default();
        for (blocker, need) in &blockers {
            needs.0.remove(&(blocker.clone(), *need, seq));
            let thresholds = self.by_blocker.get_mut(blocker).expect("it was filed");
            thresholds.set(seq, None);
            if thresholds.is_empty() {
                self.by_blocker.remove(blocker);
            }
        }
        blockers
    }

    /// The oldest head, from `from` on, that has a blocker which the node lifts.
    pub fn first_helped_by(&self, node: &Offers, from: Seq) -> Option<Seq> {
        node.0.iter().filter_map(|(blocker, amount)| self.by_blocker.get(blocker)?.first_within(*amount, from)).min()
    }

    pub fn heads(&self) -> impl Iterator<Item = &Seq> {
        self.by_head.keys()
    }
}

/// One that is lacking for good, or else one that is lacking now, or else any.
fn scarcest_resource(demand: &Demand, offered: impl Fn(&str, Basis) -> Quantity) -> (Blocker, Quantity) {
    let lacking = |basis| demand.resources.iter().find(|(name, need)| offered(name, basis) < *need);
    match lacking(Basis::Total).or_else(|| lacking(Basis::Free)).or_else(|| demand.resources.iter().next()) {
        Some((name, need)) => (Blocker::Resource(name.into()), need),
        None => (Blocker::Other, Quantity::ZERO),
    }
}
