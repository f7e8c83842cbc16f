//! Where and when a waiting run will fit, going by the time limits of what is running.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, Time};

use crate::placement::{CapacityIndex, Strategy};
use crate::runs::fleet::Fleet;
use crate::runs::leases::Lease;
use crate::runs::spec::RunShape;

/// A lease that is still there this long after its limit is paused or stuck, and its limit no longer says anything.
const OVERRUN: Duration = Duration::from_mins(1);

#[derive(Clone, Copy)]
pub struct Forecaster<'a> {
    pub fleet: &'a Fleet,
    pub nodes: &'a CapacityIndex,
    /// Leases with no limit that began before this have outlasted a hold, and are not waited for again.
    pub lasting_since: Option<Time>,
    pub now: Time,
}

/// In the order of preference.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Prospect {
    /// [`Time::NEVER`] if that cannot be foreseen.
    ready_at: Time,
    shortfall: u64,
    node: NodeId,
    replicas: u32,
}

impl Forecaster<'_> {
    /// When all of `nodes` will have room for their replicas. `None` if one is not going to.
    pub fn start(&self, shape: &RunShape, nodes: &BTreeMap<NodeId, u32>) -> Option<Time> {
        let ready_at =
            |(node, replicas): (&NodeId, &u32)| Some(self.prospect(shape, *node, (*replicas, *replicas))?.ready_at);
        nodes.iter().map(ready_at).try_fold(Time::default(), |latest, ready_at| Some(latest.max(ready_at?)))
    }

    /// For as many replicas as the node can come to hold, within these bounds.
    fn prospect(&self, shape: &RunShape, node: NodeId, (fewest, most): (u32, u32)) -> Option<Prospect> {
        let (capacity, need) = (self.nodes.get(&node)?, &shape.demand.resources);
        if capacity.draining || !capacity.total.fits(need) || !shape.demand.selector.matches(&capacity.labels) {
            return None;
        }
        let end = |lease: &Lease| Some(lease.ends_by()).filter(|end| self.now < *end + OVERRUN).unwrap_or(Time::NEVER);
        let is_lasting = |lease: &&Lease| end(lease) == Time::NEVER && Some(lease.began) < self.lasting_since;
        let (lasting, mut passing): (Vec<_>, Vec<_>) = self.fleet.get(&node)?.wanted().values().partition(is_lasting);
        let mut room = capacity.total.clone();
        lasting.iter().for_each(|lease| room.take(&lease.shape.demand.resources, &lease.gpus));
        let replicas = room.copies(need).min(most.into()) as u32;
        if replicas < fewest {
            return None;
        }
        passing.sort_by_key(|lease| Reverse(end(lease)));
        let last_in_the_way = passing.into_iter().find(|lease| {
            room.take(&lease.shape.demand.resources, &lease.gpus);
            room.copies(need) < replicas.into()
        });
        let ready_at = last_in_the_way.map_or(Time::default(), end);
        Some(Prospect { ready_at, shortfall: capacity.free.shortfall(&shape.demand), node, replicas })
    }
}

/// A walk through the fleet, over as many turns as it takes, for the nodes that will fit one run soonest.
pub struct Search {
    shape: Arc<RunShape>,
    from: Bound<NodeId>,
    best: BTreeSet<Prospect>,
}

impl Search {
    pub fn new(shape: Arc<RunShape>) -> Self {
        Self { shape, from: Bound::Unbounded, best: BTreeSet::new() }
    }

    /// Returns whether it has seen the whole fleet. Each node and each lease costs one of the `looks`.
    pub fn advance(&mut self, forecaster: Forecaster, looks: &mut usize) -> bool {
        let replicas = self.shape.replicas as u32;
        let bounds = match self.shape.strategy {
            Strategy::StrictPack => (replicas, replicas),
            Strategy::StrictSpread => (1, 1),
            _ => (1, replicas),
        };
        for (node, _) in forecaster.nodes.range((self.from, Bound::Unbounded)) {
            if *looks == 0 {
                return false;
            }
            *looks = looks.saturating_sub(1 + forecaster.fleet.get(node).map_or(0, |leases| leases.wanted().len()));
            self.from = Bound::Excluded(*node);
            self.best.extend(forecaster.prospect(&self.shape, *node, bounds));
            if self.best.len() > self.shape.replicas {
                self.best.pop_last();
            }
        }
        true
    }

    /// How many replicas go on each node. `None` if all that it has seen could not hold the run.
    pub fn choose(&self) -> Option<BTreeMap<NodeId, u32>> {
        let (mut left, mut chosen) = (self.shape.replicas as u32, BTreeMap::new());
        for prospect in &self.best {
            chosen.insert(prospect.node, prospect.replicas.min(left));
            left = left.saturating_sub(prospect.replicas);
            if left == 0 {
                return Some(chosen);
            }
        }
        None
    }
}
