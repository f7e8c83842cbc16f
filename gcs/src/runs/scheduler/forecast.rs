//! Where and when a waiting run will fit, going by the time limits of what is running.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use muster_common::{NodeId, Time};

use crate::placement::CapacityIndex;
use crate::runs::leases::{Lease, Leases, OVERRUN};
use crate::runs::run::RunShape;

/// When a run can start. Sooner is less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Start {
    /// What it needs is free.
    Now,
    /// Time limits will have freed what it needs.
    At(Time),
    /// Something is in its way that has no time limit, or has passed it.
    Unknown,
}

impl Start {
    /// Not before `now`. `None` if it is unknown.
    pub fn time(self, now: Time) -> Option<Time> {
        match self {
            Self::Now => Some(now),
            Self::At(time) => Some(time.max(now)),
            Self::Unknown => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Forecaster<'a> {
    pub leases: &'a Leases,
    pub nodes: &'a CapacityIndex,
    /// What has no time limit and began before this has outlasted a plan, and is not waited for again.
    pub lasting_since: Option<Time>,
    pub now: Time,
}

/// In the order of preference.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Prospect {
    start: Start,
    shortfall: u64,
    node: NodeId,
    replicas: u32,
}

impl Forecaster<'_> {
    /// When all of `nodes` will have room for their replicas. `None` if one is not going to.
    pub fn start(&self, shape: &RunShape, nodes: &BTreeMap<NodeId, u32>) -> Option<Start> {
        let start =
            |(node, replicas): (&NodeId, &u32)| Some(self.prospect(shape, *node, (*replicas, *replicas))?.start);
        nodes.iter().map(start).try_fold(Start::Now, |latest, start| Some(latest.max(start?)))
    }

    /// For as many replicas as the node can come to hold, within these bounds.
    fn prospect(&self, shape: &RunShape, node: NodeId, (fewest, most): (u32, u32)) -> Option<Prospect> {
        let (capacity, leases, need) = (self.nodes.get(&node)?, self.leases.on(&node)?, &shape.demand.resources);
        shape.group_of(capacity)?;
        let unusable = Vec::from_iter(shape.gpus_barred_on(capacity).chain(leases.gpus_set_aside()));
        let is_lasting = |lease: &&Lease| self.end_of(lease) == Start::Unknown && self.has_lasted(lease.began);
        let (lasting, mut passing): (Vec<_>, Vec<_>) = leases.wanted().values().partition(is_lasting);
        let mut room = capacity.total.clone();
        lasting.iter().for_each(|lease| room.take(&lease.shape.demand.resources, &lease.gpus));
        room.set_aside(&unusable);
        let replicas = room.copies(need).min(most.into()) as u32;
        if replicas < fewest {
            return None;
        }

        // It counts up from what the node says is free, since a node can be full of what the GCS has not granted.
        passing.sort_by_key(|lease| self.end_of(lease));
        let (mut free, mut start) = (capacity.free.clone(), Start::Now);
        free.set_aside(&unusable);
        for lease in passing {
            if free.copies(need) < replicas.into() {
                free.give_back(&lease.shape.demand.resources, &lease.gpus);
                free.set_aside(&unusable);
                start = self.end_of(lease);
            }
        }
        if free.copies(need) < replicas.into() || !leases.takes_work() {
            if self.has_lasted(leases.obstructed_since().unwrap_or(Time::AT_ONCE)) {
                return None;
            }
            start = Start::Unknown;
        }
        Some(Prospect { start, shortfall: capacity.free.shortfall(&shape.demand), node, replicas })
    }

    /// When what the lease holds can be had.
    fn end_of(&self, lease: &Lease) -> Start {
        lease.ends_by().filter(|end| self.now < *end + OVERRUN).map_or(Start::Unknown, Start::At)
    }

    fn has_lasted(&self, began: Time) -> bool {
        self.lasting_since.is_some_and(|since| began < since)
    }
}

/// A walk through the fleet, over as many turns as it takes, for the nodes that will fit one run soonest.
pub struct Search {
    shape: Arc<RunShape>,
    from: Bound<NodeId>,
    /// For each [group](RunShape::group_of) of nodes.
    best: BTreeMap<String, BTreeSet<Prospect>>,
}

impl Search {
    pub fn new(shape: Arc<RunShape>) -> Self {
        Self { shape, from: Bound::Unbounded, best: BTreeMap::new() }
    }

    /// Returns whether it has seen the whole fleet. Each node and each lease costs one of the `looks`.
    pub fn advance(&mut self, forecaster: Forecaster, looks: &mut usize) -> bool {
        for (node, capacity) in forecaster.nodes.range((self.from, Bound::Unbounded)) {
            if *looks == 0 {
                return false;
            }
            *looks = looks.saturating_sub(1 + forecaster.leases.on(node).map_or(0, |leases| leases.wanted().len()));
            self.from = Bound::Excluded(*node);
            let Some(prospect) = forecaster.prospect(&self.shape, *node, self.shape.replicas_per_node()) else {
                continue;
            };
            let best = self.best.entry(self.shape.group_of(capacity).unwrap_or_default().into()).or_default();
            best.insert(prospect);
            if best.len() > self.shape.replicas {
                best.pop_last();
            }
        }
        true
    }

    /// How many replicas go on each node. `None` if all that it has seen could not hold the run.
    pub fn choose(&self) -> Option<BTreeMap<NodeId, u32>> {
        let choose_among = |prospects: &BTreeSet<Prospect>| {
            let (mut left, mut chosen) = (self.shape.replicas as u32, BTreeMap::new());
            let last = prospects.iter().find(|prospect| {
                chosen.insert(prospect.node, prospect.replicas.min(left));
                left = left.saturating_sub(prospect.replicas);
                left == 0
            });
            last.map(|last| ((last.start, last.shortfall), chosen))
        };
        self.best.values().filter_map(choose_among).min().map(|(_, chosen)| chosen)
    }
}
