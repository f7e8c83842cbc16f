//! Which waiting run goes where.
//!
//! Runs are tried in the [`order`], and one that does not fit lets later ones pass. They cannot have what its
//! [`reservation`] keeps. The [`review`] plans reservations, on the nodes that the [`forecast`] finds. A [`Wait`]
//! explains all that.

mod forecast;
mod order;
mod reservation;
mod review;
mod wait;

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_common::resources::GPU;
use muster_common::{NodeId, Quantity, RunId, Time};

use self::order::{Order, RunQueue, Waiter};
use self::reservation::{Contender, Reservations};
use self::review::{Context, Review};
pub use self::wait::Wait;
use super::leases::{Leases, Usage};
use super::run::{Lane, Owner, Run, RunShape};
use crate::budget::{Budget, Full};
use crate::placement::{Assignment, Available, Basis, Candidate, Capacity, CapacityIndex, Pass, Request, Seq};

/// A review looks at every lane. An owner's first is exempt, so that no others can shut that owner out.
const MAX_LANES: usize = 10_000;
const MAX_LANES_OF_AN_OWNER: usize = 1000;
/// Shares change slowly, but for those of owners who gain or lose a lease.
const REORDER_PERIOD: Duration = Duration::from_secs(1);

pub struct Scheduler {
    nodes: CapacityIndex,
    queue: RunQueue,
    reservations: Reservations,
    review: Review,
    reordered_at: Time,
}

impl Scheduler {
    pub fn new(overtake_for: Duration) -> Self {
        let (nodes, queue, reservations) = Default::default();
        Self { nodes, queue, reservations, review: Review::new(overtake_for), reordered_at: Time::AT_ONCE }
    }

    pub fn set_node(&mut self, node: NodeId, capacity: Capacity) {
        self.nodes.set(node, capacity);
    }

    pub fn remove_node(&mut self, node: &NodeId) {
        self.nodes.remove(node);
        self.reservations.on_node_left(node);
    }

    pub fn check_has_lane_for(&self, shape: &RunShape) -> Result<(), Full> {
        if self.queue.waiting(&shape.lane).is_some() {
            return Ok(());
        }
        let check = |name, entries, most| Budget { entries, ..Budget::new(name, most, usize::MAX) }.check_fits(0);
        match self.queue.lanes_in(Lane::all_of(&shape.lane.owner)).count() {
            0 => Ok(()),
            own => check("priorities_of_an_owner", own, MAX_LANES_OF_AN_OWNER)
                .and_then(|()| check("owners_and_priorities", self.queue.lanes().len(), MAX_LANES)),
        }
    }

    /// The owner has gained or lost a lease.
    pub fn on_share_changed(&mut self, owner: &Owner) {
        self.queue.reorder(Lane::all_of(owner));
    }

    /// Returns the queue's own copy of the shape, for the run to share.
    pub fn enqueue(&mut self, run: &Run, since: Time) -> Arc<RunShape> {
        let shape = self.queue.push(run.seq, Waiter { run: run.id, since }, &run.shape);
        self.on_line_changed(&shape);
        shape
    }

    /// For a run that no longer waits, whether or not it has been placed.
    pub fn dequeue(&mut self, run: &Run) {
        self.forget(run.seq);
        if self.queue.remove(run.seq, &run.shape) {
            self.on_line_changed(&run.shape);
        }
    }

    /// The first of each shape, by priority.
    pub fn heads(&self) -> impl Iterator<Item = RunId> {
        let mut lanes = Vec::from_iter(self.queue.lanes());
        lanes.sort_by_key(|lane| Reverse(lane.priority));
        lanes.into_iter().flat_map(|lane| self.queue.heads(lane, 0)).map(|(_, waiter, _)| waiter.run)
    }

    pub fn next_time(&self) -> Time {
        if self.queue.has_work(&self.nodes) {
            Time::AT_ONCE
        } else if self.queue.is_empty() {
            Time::NEVER
        } else {
            self.review.next_step_at()
        }
    }

    pub fn review(&mut self, leases: &Leases, now: Time) {
        let Self { queue, nodes, reservations, review, .. } = self;
        review.step(&mut Context { queue, nodes, reservations, leases, order: Order { usage: leases.usage(), now } });
    }

    /// Takes the next run that fits out of the queue, and its resources out of its nodes.
    ///
    /// Nodes that are planned for it stay so until [`Scheduler::dequeue`], since one may yet fail to confirm its lease.
    pub fn place_next(&mut self, pass: &mut Pass, usage: &Usage, now: Time) -> Option<(RunId, Vec<Assignment>)> {
        let order = Order { usage, now };
        if now >= self.reordered_at + REORDER_PERIOD {
            self.reordered_at = now;
            self.queue.reorder(..);
        }
        loop {
            let candidate = self.queue.next_candidate(&mut self.nodes, pass, |lane| order.precedence(lane))?;
            let Some(assignments) = self.place(&candidate, order) else { continue };
            for Assignment { node, gpus } in &assignments {
                self.nodes.take(*node, &candidate.shape.demand.resources, gpus);
            }
            self.queue.take(&candidate);
            if self.reservations.plan(candidate.seq).is_none() {
                self.forget(candidate.seq);
            }
            self.on_line_changed(&candidate.shape);
            return Some((candidate.id.run, assignments));
        }
    }

    /// For a run that is in the queue.
    pub fn wait_of(&self, run: &Run, leases: &Leases, now: Time) -> Wait {
        Wait::of(run, &self.queue, &self.nodes, &self.reservations, self.review.has_let_go(run.seq), leases, now)
    }

    /// `placed` are the runs that have a tentative lease.
    pub fn check_invariants<'a>(
        &self,
        queued: impl Iterator<Item = &'a Run>,
        placed: &BTreeSet<RunId>,
        leases: &Leases,
    ) {
        self.nodes.check_invariants();
        assert!(self.nodes.iter().map(|(node, _)| node).eq(leases.nodes()));
        let in_queue = self.queue.lanes().flat_map(|lane| self.queue.waiting(lane)).flatten();
        let in_queue = BTreeMap::from_iter(in_queue.map(|(seq, waiter)| (*seq, *waiter)));
        let expected = BTreeSet::from_iter(queued.map(|run| (run.seq, run.id)));
        assert!(in_queue.iter().map(|(seq, waiter)| (*seq, waiter.run)).eq(expected));
        let waits = |seq: Seq, run: RunId| in_queue.contains_key(&seq) || placed.contains(&run);
        self.reservations.check_invariants(waits);
        self.review.check_invariants(&self.reservations, waits);
        self.queue.check_invariants(in_queue);
    }

    fn place(&mut self, candidate: &Candidate<Waiter, RunShape>, order: Order) -> Option<Vec<Assignment>> {
        let Self { nodes, reservations, .. } = self;
        let (shape, denied) = (&*candidate.shape, RefCell::new(Vec::new()));
        let contender = Contender { seq: candidate.seq, shape, precedence: order.precedence(&shape.lane), order };
        let veto = |node: &NodeId, available: &Available| {
            let claim = nodes.get(node).and_then(|it| reservations.claim(&contender, node, it, available));
            denied.borrow_mut().extend(claim.map(|claim| (claim.seq, *node)));
            claim.is_some()
        };
        let request = Request { preferred: candidate.grown, ..shape.request(&veto) };
        let could_spare_gpus = !shape.needs_gpus() && nodes.most(GPU, Basis::Free) > Quantity::ZERO;
        let assignments = match candidate.grown {
            Some(node) if !nodes.admits(node, &shape.demand, &request) => None,
            _ if could_spare_gpus => nodes
                .place(&Request { spares_gpus: true, ..request.clone() }, Basis::Free)
                .or_else(|| nodes.place(&request, Basis::Free)),
            _ => nodes.place(&request, Basis::Free),
        };
        reservations.note_denied(denied.into_inner());
        assignments
    }

    /// GPU work has a reservation from the moment that it heads its line.
    fn on_line_changed(&mut self, shape: &Arc<RunShape>) {
        if reservation::is_gpu_work(shape)
            && let Some((seq, waiter)) = self.queue.head_of(shape)
            && !self.review.is_overdue(seq)
        {
            self.reservations.open(seq, waiter, shape);
        }
    }

    fn forget(&mut self, seq: Seq) {
        self.review.forget(seq);
        self.reservations.remove(seq, &mut self.nodes);
    }
}
