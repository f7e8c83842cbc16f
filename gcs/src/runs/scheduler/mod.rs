//! Which waiting run goes where.
//!
//! Runs are tried in the [`order`], and one that does not fit lets later ones pass. What [`holds`] keep for it they cannot
//! have. The [`review`] makes reservations, on the nodes that the [`forecast`] finds. A [`wait::Wait`] explains all that.

mod forecast;
mod holds;
mod order;
mod review;
mod wait;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_common::resources::GPU;
use muster_common::{NodeId, Quantity, RunId, Time};

pub use order::Lane;

use self::holds::{Contender, Holder, Holds};
use self::order::Order;
use self::review::{Review, Scene};
use super::fleet::Fleet;
use super::spec::RunShape;
use crate::budget::{Budget, Full};
use crate::placement::{Assignment, Available, Basis, Candidate, CapacityIndex, Pass, Queue, Request, Seq};

/// Each placement looks at every lane.
const MAX_LANES: usize = 10_000;

pub struct Scheduler {
    pub nodes: CapacityIndex,
    queue: Queue<RunId, RunShape>,
    holds: Holds,
    review: Review,
    /// The nodes that have been refused to a run for the sake of GPU work, and are offered again when that changes.
    kept_for_gpu_work: BTreeSet<NodeId>,
}

impl Scheduler {
    pub fn new(overtake_for: Duration) -> Self {
        let (nodes, queue, holds, kept_for_gpu_work) = Default::default();
        Self { nodes, queue, holds, review: Review::new(overtake_for), kept_for_gpu_work }
    }

    pub fn check_has_lane_for(&self, shape: &RunShape) -> Result<(), Full> {
        let lanes =
            Budget { entries: self.queue.lanes().len(), ..Budget::new("owners_and_priorities", MAX_LANES, usize::MAX) };
        if self.queue.waiting(&shape.lane).is_some() { Ok(()) } else { lanes.check_fits(0) }
    }

    /// Returns the queue's own copy of the shape, for the run to share.
    pub fn enqueue(&mut self, seq: Seq, run: RunId, shape: &Arc<RunShape>) -> Arc<RunShape> {
        if is_gpu_work(shape) {
            *self.holds.gpu_work.entry(shape.clone()).or_default() += 1;
        }
        self.queue.push(seq, run, shape)
    }

    /// Changes nothing if it is not there.
    pub fn dequeue(&mut self, seq: Seq, shape: &Arc<RunShape>) {
        if self.queue.remove(seq, shape) {
            self.on_dequeued(seq, shape);
        }
    }

    /// The first of each shape, by priority.
    pub fn heads(&self) -> impl Iterator<Item = RunId> {
        let lanes = Vec::from_iter(self.queue.lanes()).into_iter().rev();
        lanes.flat_map(|lane| self.queue.heads(lane, 0)).map(|(_, run, _)| run)
    }

    pub fn next_time(&self) -> Time {
        if self.queue.has_work(&self.nodes) {
            Time::default()
        } else if self.queue.is_empty() {
            Time::NEVER
        } else {
            self.review.next_step_at
        }
    }

    pub fn review_reservations(&mut self, fleet: &Fleet, waiting_since: impl Fn(&RunId) -> Time, now: Time) {
        if now < self.review.next_step_at {
            return;
        }
        let order = self.order(fleet, now);
        let mut scene = Scene { queue: &self.queue, nodes: &mut self.nodes, holds: &mut self.holds, fleet, order };
        self.review.step(&mut scene, waiting_since);
        self.offer_kept_nodes_again();
    }

    /// Takes the next run that fits out of the queue, and its resources out of its nodes.
    pub fn place_next(&mut self, pass: &mut Pass, fleet: &Fleet, now: Time) -> Option<(RunId, Vec<Assignment>)> {
        let order = self.order(fleet, now);
        loop {
            let candidate = self.queue.next_candidate(&mut self.nodes, pass, |lane| order.rank(lane))?;
            let Some(assignments) = self.place(&candidate, order) else { continue };
            for Assignment { node, gpus } in &assignments {
                self.nodes.take(*node, &candidate.shape.demand.resources, gpus);
            }
            self.queue.take(&candidate);
            self.on_dequeued(candidate.seq, &candidate.shape);
            return Some((candidate.id, assignments));
        }
    }

    pub fn check_invariants(&self, queued: BTreeMap<Seq, (RunId, &Arc<RunShape>)>) {
        self.nodes.check_invariants();
        self.review.check_invariants(&self.holds, |seq| queued.contains_key(seq));
        let gpu_work = queued.values().filter(|(_, shape)| is_gpu_work(shape)).count();
        assert_eq!(self.holds.gpu_work.values().sum::<usize>(), gpu_work);
        self.queue.check_invariants(queued.into_iter().map(|(seq, (run, _))| (seq, run)).collect());
    }

    fn order<'a>(&self, fleet: &'a Fleet, now: Time) -> Order<'a> {
        Order { usage: &fleet.accounts.usage, fleet: fleet.total, now }
    }

    fn place(&mut self, candidate: &Candidate<RunId, RunShape>, order: Order) -> Option<Vec<Assignment>> {
        let Self { nodes, holds, kept_for_gpu_work, .. } = self;
        let (shape, kept) = (&*candidate.shape, RefCell::new(kept_for_gpu_work));
        let contender = Contender { seq: candidate.seq, shape, rank: order.rank(&shape.lane), order };
        let veto = |node: &NodeId, available: &Available| {
            let holder = nodes.get(node).and_then(|capacity| holds.holder(&contender, node, capacity, available));
            if let Some(Holder::GpuWork) = holder {
                kept.borrow_mut().insert(*node);
            }
            holder.is_some()
        };
        let request = Request { preferred: candidate.grown, ..shape.request(&veto) };
        if candidate.grown.is_some_and(|node| !nodes.admits(node, &shape.demand, &request)) {
            return None;
        }
        let could_spare_gpus = !shape.needs_gpus() && nodes.most(GPU, Basis::Free) > Quantity::ZERO;
        let elsewhere = || nodes.place(&Request { spares_gpus: true, ..request.clone() }, Basis::Free);
        could_spare_gpus.then(elsewhere).flatten().or_else(|| nodes.place(&request, Basis::Free))
    }

    fn on_dequeued(&mut self, seq: Seq, shape: &Arc<RunShape>) {
        self.review.forget(seq, &mut self.holds, &mut self.nodes);
        let Some(count) = self.holds.gpu_work.get_mut(shape) else { return };
        *count -= 1;
        if *count == 0 {
            self.holds.gpu_work.remove(shape);
        }
        self.offer_kept_nodes_again();
    }

    fn offer_kept_nodes_again(&mut self) {
        self.nodes.mark_grown(std::mem::take(&mut self.kept_for_gpu_work));
    }
}

/// A gang's claim on a node is its reservation.
fn is_gpu_work(shape: &RunShape) -> bool {
    shape.needs_gpus() && shape.replicas == 1
}
