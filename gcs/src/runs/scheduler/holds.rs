//! Resources that are free, and are kept for a run that waits.
//!
//! - A run that has waited too long has a [`Reservation`], which binds the runs behind it. One of those may still use the
//!   resources if its time limit ends before they are needed.
//! - Where GPUs are free, the CPUs and memory that waiting GPU work needs beside them are kept from work that needs none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet};
use muster_common::resources::GPU;
use muster_common::{NodeId, Quantity, Resources, RunId, Time};

use super::order::{Order, Rank};
use crate::placement::{Available, Capacity, Seq};
use crate::runs::accounts::HALF_LIFE;
use crate::runs::spec::RunShape;

/// A reservation for work that needs no GPU gives way to GPU work for this long, and then has its turn.
const GPU_WORK_FIRST_FOR: Duration = HALF_LIFE;
/// How many shapes of GPU work a placement looks at.
const MOST_GPU_SHAPES: usize = 64;

#[derive(Clone)]
pub struct Reservation {
    pub run: RunId,
    pub shape: Arc<RunShape>,
    /// Its rank when it first had a reservation, and that time. What its owner has got since does not set it back.
    pub first_held: (Rank, Time),
    /// How many replicas each node is kept for.
    pub nodes: BTreeMap<NodeId, u32>,
    /// When time limits will have freed the nodes. [`Time::NEVER`] if something in the way has none.
    pub start: Time,
    /// It needs more than any one run on its nodes will give back, so resources stand idle for it.
    pub is_large: bool,
    /// While the start cannot be foreseen: the longest time limit of a run that may use the nodes.
    pub longest_loan: Duration,
}

/// A copy takes constant time.
#[derive(Clone, Default)]
pub struct Holds {
    pub reservations: OrdMap<Seq, Arc<Reservation>>,
    /// How many runs of each shape wait that need GPUs on one node.
    pub gpu_work: OrdMap<Arc<RunShape>, usize>,
    /// Those shapes that have had their chance of a reservation. Others keep nodes whose GPUs are only partly free, too.
    pub overdue_gpu_work: OrdSet<Arc<RunShape>>,
    /// Those shapes that cannot start though their GPUs are free, until something with no time limit ends.
    pub stalled_gpu_work: OrdSet<Arc<RunShape>>,
}

/// A run that wants a place now.
pub struct Contender<'a> {
    pub seq: Seq,
    pub shape: &'a RunShape,
    pub rank: Rank,
    pub order: Order<'a>,
}

pub enum Holder {
    Run(RunId),
    GpuWork,
}

impl Holds {
    /// For whom the node is kept, if the contender must not have what is `available` there.
    pub fn holder(&self, it: &Contender, node: &NodeId, capacity: &Capacity, available: &Available) -> Option<Holder> {
        let own = self.reservations.get(&it.seq);
        let yields_to_gpu_work = !it.shape.needs_gpus()
            && available.resources.get(GPU) > Quantity::ZERO
            && own.is_none_or(|own| own.gives_way_to_gpu_work(it.order.now));
        let is_bound_by = |seq: Seq, other: &Reservation| match (other.shape.needs_gpus(), own) {
            (true, _) if yields_to_gpu_work => true,
            (false, _) if it.shape.needs_gpus() && other.gives_way_to_gpu_work(it.order.now) => false,
            (_, Some(own)) => (other.rank(it.order), seq) < (own.rank(it.order), it.seq),
            (_, None) if other.shape.lane == it.shape.lane => seq < it.seq,
            (_, None) => (other.rank(it.order), seq) < (it.rank, it.seq),
        };
        let demand = &it.shape.demand.resources;
        let reserved = self.reservations.iter().find(|(seq, other)| {
            other.nodes.get(node).is_some_and(|replicas| eats_into(&other.shape, *replicas, available, demand))
                && is_bound_by(**seq, other)
                && !other.lends_to(it)
        });
        if let Some((_, other)) = reserved {
            return Some(Holder::Run(other.run));
        }
        let could_use_the_gpus = |shape: &&Arc<RunShape>| {
            (available.largest_grant(GPU) >= shape.demand.resources.get(GPU) || !self.overdue_gpu_work.contains(*shape))
                && capacity.total.fits(&shape.demand.resources)
                && shape.demand.selector.matches(&capacity.labels)
                && !self.stalled_gpu_work.contains(*shape)
        };
        let mut waiting = self.gpu_work.keys().take(MOST_GPU_SHAPES).filter(could_use_the_gpus);
        (yields_to_gpu_work && waiting.any(|shape| eats_into(shape, 1, available, demand))).then_some(Holder::GpuWork)
    }
}

impl Reservation {
    /// What its owner's other runs are given meanwhile does not count against it, or it might never start. And
    /// once resources are held idle for a start that is foreseen, a smaller run of another owner must not undo that.
    pub fn rank(&self, order: Order) -> Rank {
        if self.is_large && self.start != Time::NEVER {
            return self.first_held.0.foremost();
        }
        self.first_held.0.aged(self.first_held.1, order.now).min(order.rank(&self.shape.lane))
    }

    fn gives_way_to_gpu_work(&self, now: Time) -> bool {
        now < self.first_held.1 + GPU_WORK_FIRST_FOR
    }

    fn lends_to(&self, it: &Contender) -> bool {
        let longest = if self.start == Time::NEVER { self.longest_loan } else { self.start - it.order.now };
        it.shape.time_limit.is_some_and(|limit| limit <= longest)
    }
}

/// Whether granting `demand` would leave less than `replicas` of `kept_for` need.
fn eats_into(kept_for: &RunShape, replicas: u32, available: &Available, demand: &Resources) -> bool {
    kept_for.demand.resources.iter().any(|(name, each)| {
        let taken = demand.get(name);
        // Free GPU shares may lie on the wrong devices, so their sum promises nothing.
        taken > Quantity::ZERO && (name == GPU || available.resources.get(name) - taken < each * replicas)
    })
}
