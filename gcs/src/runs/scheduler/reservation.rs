//! Resources that are free, and are kept for a run that waits. A run has at most one [`Reservation`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use imbl::OrdMap;
use muster_common::resources::GPU;
use muster_common::{NodeId, Quantity, Resources, RunId, Time};

use super::clearing::{Beneficiary, Clearing, Clearings};
use super::forecast::Start;
use super::order::{Order, Waiter};
use crate::placement::{Available, Capacity, CapacityIndex, Seq};
use crate::runs::run::{Precedence, RunShape};

/// A plan for work that needs no GPU gives way to GPU work for this long, and then has its turn.
const GPU_WORK_FIRST_FOR: Duration = Duration::from_mins(15);
/// Every placement looks at them all. The review has a lower limit of its own for those with a plan.
const MAX_UNPLANNED: usize = 64;

pub struct Reservation {
    pub waiter: Waiter,
    pub shape: Arc<RunShape>,
    pub extent: Extent,
}

/// Where a reservation holds. GPU work keeps the CPUs and memory that it needs beside free GPUs, from work that needs
/// no GPU. Once it is overdue it asks less of the fleet at large, since it has had its chance of a plan.
pub enum Extent {
    /// For GPU work that is not overdue.
    WhereAnyGpuIsFree,
    /// For overdue GPU work that has no plan.
    WhereItsGpusAreFree,
    /// On the plan's nodes, and for GPU work also where its GPUs are free.
    Planned(Plan),
}

/// The nodes that an overdue run is to start on. It binds the runs behind it, unless they will end in time.
#[derive(Clone)]
pub struct Plan {
    /// How many replicas each is kept for.
    pub nodes: BTreeMap<NodeId, u32>,
    pub start: Start,
    /// Since when the run has had a plan without a break.
    pub since: Time,
    /// Its precedence when it first had a plan, and that time. What its owner has got since does not set it back.
    pub first_planned: (Precedence, Time),
    /// It needs more than any one run on its nodes will give back, so resources stand idle for it.
    pub is_large: bool,
    /// While the start is unknown: the longest time limit of a run that may use the nodes.
    pub longest_loan: Duration,
}

/// A run that wants a place now.
pub struct Contender<'a> {
    pub seq: Seq,
    pub shape: &'a RunShape,
    pub precedence: Precedence,
    pub order: Order<'a>,
}

/// Whose reservation keeps a node from a contender.
#[derive(Clone, Copy)]
pub struct Claim {
    pub run: RunId,
    pub ground: Ground,
}

#[derive(Clone, Copy)]
pub enum Ground {
    Plan(Seq),
    /// For the sake of the node's GPUs.
    Gpus(Seq),
    Clearing,
}

#[derive(Default)]
pub struct Reservations {
    by_seq: OrdMap<Seq, Arc<Reservation>>,
    /// The nodes that each has kept from some run. They are offered again when it changes.
    denied: BTreeMap<Seq, BTreeSet<NodeId>>,
    pub clearings: Clearings,
}

impl Reservations {
    /// For a reader. It takes constant time.
    pub fn snapshot(&self) -> Self {
        Self { by_seq: self.by_seq.clone(), denied: BTreeMap::new(), clearings: self.clearings.clone() }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Seq, &Reservation)> {
        self.by_seq.iter().map(|(seq, reservation)| (*seq, &**reservation))
    }

    pub fn get(&self, seq: Seq) -> Option<&Reservation> {
        self.by_seq.get(&seq).map(|reservation| &**reservation)
    }

    pub fn plan(&self, seq: Seq) -> Option<&Plan> {
        self.get(seq)?.plan()
    }

    pub fn planned(&self) -> impl Iterator<Item = (Seq, &Reservation, &Plan)> {
        self.iter().filter_map(|(seq, reservation)| Some((seq, reservation, reservation.plan()?)))
    }

    /// For GPU work that is not overdue. Changes nothing if it has one.
    pub fn open(&mut self, seq: Seq, waiter: Waiter, shape: &Arc<RunShape>) {
        if !self.by_seq.contains_key(&seq) {
            self.insert(seq, Reservation { waiter, shape: shape.clone(), extent: Extent::WhereAnyGpuIsFree });
        }
    }

    pub fn replace(&mut self, seq: Seq, reservation: Reservation, nodes: &mut CapacityIndex) {
        self.remove(seq, nodes);
        self.insert(seq, reservation);
    }

    /// The nodes that it concerned are swept again, since who may use them has changed.
    pub fn remove(&mut self, seq: Seq, nodes: &mut CapacityIndex) {
        if let Some(reservation) = self.by_seq.remove(&seq) {
            nodes.mark_grown(self.denied.remove(&seq).unwrap_or_default());
            nodes.mark_grown(reservation.plan().into_iter().flat_map(|plan| plan.nodes.keys().copied()));
        }
    }

    pub fn note_denied(&mut self, denied: Vec<(Ground, NodeId)>) {
        for (ground, node) in denied {
            if let Ground::Plan(seq) | Ground::Gpus(seq) = ground {
                self.denied.entry(seq).or_default().insert(node);
            }
        }
    }

    pub fn on_node_left(&mut self, node: &NodeId) {
        self.denied.values_mut().for_each(|nodes| _ = nodes.remove(node));
    }

    /// `None` if the contender may have what is `available` on the node.
    pub fn claim(&self, it: &Contender, node: &NodeId, capacity: &Capacity, available: &Available) -> Option<Claim> {
        let (own, order, demand) = (self.plan(it.seq), it.order, &it.shape.demand.resources);
        if self.clearings.on(node).any(|(beneficiary, _)| beneficiary.is(it.seq, it.shape)) {
            return None;
        }
        let is_in_the_way = |(_, clearing): &(&Beneficiary, &Clearing)| {
            eats_into(&clearing.shape, clearing.nodes[node], available, demand) && !it.outranks(clearing)
        };
        if let Some((_, clearing)) = self.clearings.on(node).find(is_in_the_way) {
            return Some(Claim { run: clearing.run, ground: Ground::Clearing });
        }
        let yields_to_gpu_work = !it.shape.needs_gpus()
            && available.resources.get(GPU) > Quantity::ZERO
            && own.is_none_or(|own| own.gives_way_to_gpu_work(order.now));
        let is_bound_by = |seq: Seq, shape: &RunShape, plan: &Plan| match (shape.needs_gpus(), own) {
            (true, _) if yields_to_gpu_work => true,
            (false, _) if it.shape.needs_gpus() && plan.gives_way_to_gpu_work(order.now) => false,
            (_, Some(own)) => (plan.precedence(shape, order), seq) < (own.precedence(it.shape, order), it.seq),
            (_, None) if shape.lane == it.shape.lane => seq < it.seq,
            (_, None) => (plan.precedence(shape, order), seq) < (it.precedence, it.seq),
        };
        let planned = self.planned().find(|(seq, Reservation { shape, .. }, plan)| {
            plan.nodes.get(node).is_some_and(|replicas| eats_into(shape, *replicas, available, demand))
                && is_bound_by(*seq, shape, plan)
                && !plan.lends_to(it)
        });
        if let Some((seq, other, _)) = planned {
            return Some(Claim { run: other.waiter.run, ground: Ground::Plan(seq) });
        }
        if !yields_to_gpu_work {
            return None;
        }
        let (seq, other) = self.iter().find(|(_, other)| {
            other.could_use_gpus_of(capacity, available) && eats_into(&other.shape, 1, available, demand)
        })?;
        Some(Claim { run: other.waiter.run, ground: Ground::Gpus(seq) })
    }

    pub fn check_invariants(&self, waits: impl Fn(Seq, RunId) -> bool) {
        assert!(
            self.iter().all(|(seq, it)| waits(seq, it.waiter.run) && (it.plan().is_some() || is_gpu_work(&it.shape)))
        );
        assert!(self.denied.keys().all(|seq| self.by_seq.contains_key(seq)));
        assert!(self.unplanned() <= MAX_UNPLANNED);
    }

    fn unplanned(&self) -> usize {
        self.by_seq.len() - self.planned().count()
    }

    fn insert(&mut self, seq: Seq, reservation: Reservation) {
        if reservation.plan().is_some() || self.unplanned() < MAX_UNPLANNED {
            self.by_seq.insert(seq, Arc::new(reservation));
        }
    }
}

impl Contender<'_> {
    fn outranks(&self, clearing: &Clearing) -> bool {
        self.shape.lane.priority > clearing.shape.lane.priority && self.order.room_for(self.shape) > 0
    }
}

impl Reservation {
    pub fn plan(&self) -> Option<&Plan> {
        if let Extent::Planned(plan) = &self.extent { Some(plan) } else { None }
    }

    fn could_use_gpus_of(&self, capacity: &Capacity, available: &Available) -> bool {
        let demand = &self.shape.demand;
        let are_free = matches!(self.extent, Extent::WhereAnyGpuIsFree)
            || available.largest_grant(GPU) >= demand.resources.get(GPU);
        is_gpu_work(&self.shape)
            && are_free
            && capacity.total.fits(&demand.resources)
            && demand.selector.matches(&capacity.labels)
    }
}

impl Plan {
    /// What its owner's other runs are given meanwhile does not count against it, or it might never start. And
    /// once resources stand idle for a start that is foreseen, a smaller run of another owner must not undo that.
    pub fn precedence(&self, shape: &RunShape, order: Order) -> Precedence {
        let (first, then) = self.first_planned;
        if self.is_large && self.start != Start::Unknown {
            return first.foremost();
        }
        first.aged(then, order.now).min(order.precedence(&shape.lane))
    }

    fn gives_way_to_gpu_work(&self, now: Time) -> bool {
        now < self.first_planned.1 + GPU_WORK_FIRST_FOR
    }

    fn lends_to(&self, it: &Contender) -> bool {
        let longest = self.start.time(it.order.now).map_or(self.longest_loan, |start| start - it.order.now);
        it.shape.time_limit.is_some_and(|limit| limit <= longest)
    }
}

/// Whether it needs GPUs on one node. A gang cannot use one node's free GPUs alone, so it has only its plan.
pub fn is_gpu_work(shape: &RunShape) -> bool {
    shape.needs_gpus() && shape.replicas == 1 && shape.on_drained.is_none()
}

/// Whether granting `demand` would leave less than `replicas` of `kept_for` need.
fn eats_into(kept_for: &RunShape, replicas: u32, available: &Available, demand: &Resources) -> bool {
    kept_for.demand.resources.iter().any(|(name, each)| {
        let taken = demand.get(name);
        // Free GPU shares may lie on the wrong devices, so their sum promises nothing.
        taken > Quantity::ZERO && (name == GPU || available.resources.get(name) - taken < each * replicas)
    })
}
