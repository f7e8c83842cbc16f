//! Which waiting run goes where.
//!
//! Runs are tried in the [`order`], and one that does not fit lets later ones pass. They cannot have what its
//! [`reservation`] keeps. The [`review`] plans reservations, on the nodes that the [`forecast`] finds. For a run
//! that may stop others, [`preemption`] makes a [`clearing`]. A [`Wait`] explains all that.

mod choice;
mod clearing;
mod forecast;
mod heads;
mod order;
mod preemption;
mod reservation;
mod review;
mod victims;
mod wait;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use muster_common::{NodeId, RunId, Time};

use self::clearing::{Beneficiary, Clearing};
pub use self::heads::Heads;
use self::order::{Order, RunQueue, Waiter};
use self::preemption::Preemption;
pub use self::preemption::Verdict;
use self::reservation::{Contender, Reservations};
use self::review::{Context, Review};
pub use self::wait::Wait;
use super::leases::Leases;
use super::limits::Limits;
use super::run::{Lane, Owner, Run, RunShape};
use crate::budget::{Budget, Full};
use crate::placement::{Assignment, Basis, Candidate, Capacity, CapacityIndex, Pass, Seq};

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
    preemption: Preemption,
    limits: Limits,
    /// The shapes that were last found to be over their owner's limit. No node's growth can help them.
    over_limit: BTreeMap<Owner, BTreeSet<Arc<RunShape>>>,
    /// Likewise, those of admins' tests, whose nodes are offered to nobody.
    tests: BTreeSet<Arc<RunShape>>,
    overtake_for: Duration,
    reordered_at: Time,
}

impl Scheduler {
    pub fn new(overtake_for: Duration) -> Self {
        let (nodes, queue, reservations, preemption, limits, over_limit, tests) = Default::default();
        let (review, reordered_at) = (Review::new(overtake_for), Time::AT_ONCE);
        Self { nodes, queue, reservations, review, preemption, limits, over_limit, tests, overtake_for, reordered_at }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn change_limits<T>(&mut self, change: impl FnOnce(&mut Limits) -> T, leases: &Leases) -> T {
        let outcome = change(&mut self.limits);
        self.queue.reorder(..);
        Vec::from_iter(self.over_limit.keys().cloned()).iter().for_each(|owner| self.on_share_changed(owner, leases));
        outcome
    }

    pub fn set_node(&mut self, node: NodeId, capacity: Capacity) {
        for test in self.tests.extract_if(.., |test| test.demand.selector.matches(&capacity.labels)) {
            self.queue.try_again(&test);
        }
        self.nodes.set(node, capacity);
    }

    /// Whether it would fit the nodes that there are, if they were empty.
    pub fn could_ever_fit(&self, shape: &RunShape) -> bool {
        self.nodes.place(&shape.request(&|_, _| false), Basis::Total).is_some()
    }

    pub fn has_room_for(&self, shape: &RunShape) -> bool {
        self.nodes.place(&shape.request(&|_, _| false), Basis::Free).is_some()
    }

    /// Keeps a gang's sound nodes for its next attempt, which is expected `within` this time.
    pub fn keep_nodes_of(&mut self, run: &Run, nodes: impl Iterator<Item = NodeId>, within: Duration, now: Time) {
        let nodes = nodes.counts().into_iter().map(|(node, replicas)| (node, replicas as u32)).collect();
        // By then it has a reservation, if it still lacks a node.
        let until = now + within + 2 * self.overtake_for;
        let clearing = Clearing { run: run.id, shape: run.shape.clone(), nodes, until };
        self.reservations.clearings.set(Beneficiary::Gang(run.seq), clearing, &mut self.nodes);
    }

    pub fn release_nodes_of(&mut self, run: &Run) {
        self.reservations.clearings.remove(&Beneficiary::Gang(run.seq), &mut self.nodes);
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
    pub fn on_share_changed(&mut self, owner: &Owner, leases: &Leases) {
        self.queue.reorder(Lane::all_of(owner));
        let Some(shapes) = self.over_limit.get_mut(owner) else { return };
        for shape in Vec::from_iter(shapes.extract_if(.., |shape| !self.limits.holds_back(shape, leases.usage()))) {
            self.queue.try_again(&shape);
            self.on_line_changed(&shape, leases);
        }
        if self.over_limit.get(owner).is_some_and(BTreeSet::is_empty) {
            self.over_limit.remove(owner);
        }
    }

    /// `copies` is how many places it could use. Returns the queue's own copy of the shape, for the run to share.
    pub fn enqueue(&mut self, run: &Run, since: Time, copies: u32, leases: &Leases) -> Arc<RunShape> {
        let shape = self.queue.push(run.seq, Waiter { run: run.id, since, copies }, &run.shape);
        self.on_line_changed(&shape, leases);
        self.preemption.consider(&shape, leases, &self.limits);
        shape
    }

    /// For a run that no longer waits, whether or not it has been placed.
    pub fn dequeue(&mut self, run: &Run, leases: &Leases) {
        self.forget(run.seq);
        self.release_nodes_of(run);
        if self.queue.remove(run.seq, &run.shape) {
            self.on_line_changed(&run.shape, leases);
        }
    }

    /// Every run in the queue, in the order in which they are tried.
    pub fn in_order<'a>(&'a self, leases: &'a Leases, now: Time) -> impl Iterator<Item = RunId> {
        let order = Order { usage: leases.usage(), limits: &self.limits, now };
        let planned = self.reservations.planned();
        let planned = planned.map(|(seq, it, plan)| (plan.precedence(&it.shape, order), seq, it.waiter.run)).sorted();
        let lanes = self.queue.lanes().map(move |lane| {
            let precedence = order.precedence(lane);
            let waiting = self.queue.waiting(lane).into_iter().flatten();
            let unplanned = waiting.filter(|(seq, _)| self.reservations.plan(**seq).is_none());
            unplanned.map(move |(seq, waiter)| (precedence, *seq, waiter.run))
        });
        lanes.kmerge().merge(planned).map(|(.., run)| run)
    }

    pub fn heads(&self) -> Heads {
        Heads::of(&self.queue, &self.nodes)
    }

    pub fn next_time(&self) -> Time {
        if self.queue.has_work(&self.nodes) {
            Time::AT_ONCE
        } else if self.queue.is_empty() {
            Time::NEVER
        } else {
            self.review.next_step_at().min(self.preemption.next_time())
        }
    }

    pub fn review(&mut self, leases: &Leases, now: Time) {
        let Self { queue, nodes, reservations, review, limits, .. } = self;
        review.step(&mut Context {
            queue,
            nodes,
            reservations,
            leases,
            order: Order { usage: leases.usage(), limits, now },
        });
    }

    /// For after all that fits has been placed. The caller stops the victims.
    pub fn preempt(&mut self, leases: &Leases, now: Time) -> Vec<Verdict> {
        let Self { queue, nodes, reservations, preemption, limits, .. } = self;
        preemption.step(&mut Context {
            queue,
            nodes,
            reservations,
            leases,
            order: Order { usage: leases.usage(), limits, now },
        })
    }

    /// Takes the next run that fits out of the queue, and its resources out of its nodes.
    ///
    /// Nodes that are planned for a gang stay so until [`Scheduler::dequeue`], since one may yet fail to confirm its lease.
    /// A plan for one command ends here, or every waiting run would be tried against it in vain.
    pub fn place_next(&mut self, pass: &mut Pass, leases: &Leases, now: Time) -> Option<(RunId, Vec<Assignment>)> {
        let limits = self.limits.clone();
        let order = Order { usage: leases.usage(), limits: &limits, now };
        if now >= self.reordered_at + REORDER_PERIOD {
            self.reordered_at = now;
            self.queue.reorder(..);
        }
        loop {
            let candidate = self.queue.next_candidate(&mut self.nodes, pass, |lane| order.precedence(lane))?;
            let Some(assignments) = self.place(&candidate, leases, order) else { continue };
            for Assignment { node, gpus } in &assignments {
                self.nodes.take(*node, &candidate.shape.demand.resources, gpus);
            }
            self.queue.take(&candidate);
            if candidate.shape.replicas == 1 || self.reservations.plan(candidate.seq).is_none() {
                self.forget(candidate.seq);
            }
            self.reservations.clearings.on_placed(&candidate.shape, &assignments, &mut self.nodes);
            self.on_line_changed(&candidate.shape, leases);
            return Some((candidate.id.run, assignments));
        }
    }

    /// For a run that is in the queue.
    pub fn wait_of(&self, run: &Run, leases: &Leases, now: Time) -> Wait {
        let order = Order { usage: leases.usage(), limits: &self.limits, now };
        Wait::of(run, &self.queue, &self.nodes, &self.reservations, self.review.has_let_go(run.seq), leases, order)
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
        assert!(self.over_limit.values().flatten().chain(&self.tests).all(|shape| self.queue.head_of(shape).is_some()));
        self.queue.check_invariants(in_queue);
    }

    fn place(
        &mut self,
        candidate: &Candidate<Waiter, RunShape>,
        leases: &Leases,
        order: Order,
    ) -> Option<Vec<Assignment>> {
        let Candidate { seq, shape, grown, .. } = candidate;
        if order.is_over_limit(shape) {
            self.over_limit.entry(shape.lane.owner.clone()).or_default().insert(shape.clone());
            self.forget(*seq);
            return None;
        }
        if let Some(name) = &shape.on_drained {
            self.tests.insert(shape.clone());
            return choice::choose_on_drained(shape, name, &self.nodes, leases);
        }
        let contender = Contender { seq: *seq, shape, precedence: order.precedence(&shape.lane), order };
        let (assignments, denied) = choice::choose(&contender, *grown, &self.nodes, &self.reservations);
        self.reservations.note_denied(denied);
        assignments
    }

    /// GPU work has a reservation from the moment that it heads its line.
    fn on_line_changed(&mut self, shape: &Arc<RunShape>, leases: &Leases) {
        let Some((seq, waiter)) = self.queue.head_of(shape) else {
            self.tests.remove(shape);
            self.over_limit.get_mut(&shape.lane.owner).map(|shapes| shapes.remove(shape));
            return;
        };
        if reservation::is_gpu_work(shape)
            && !self.review.is_overdue(seq)
            && !self.limits.holds_back(shape, leases.usage())
        {
            self.reservations.open(seq, waiter, shape);
        }
    }

    fn forget(&mut self, seq: Seq) {
        self.review.forget(seq);
        self.reservations.remove(seq, &mut self.nodes);
    }
}
