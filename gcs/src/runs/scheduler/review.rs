//! Planning reservations, so that a stream of small runs cannot starve a large one.
//!
//! Later runs may pass one that does not fit for `overtake_for`. It is then overdue, and gets a [`Plan`] on the nodes that
//! will fit it soonest. If time limits say when that is, it keeps them until then.
//!
//! If they do not, it keeps them for as long again as it has already waited. What is still in the way then is taken to be
//! long-lived, and is not waited for with idle nodes: the run plans on others, or on none until that work has ended. Each
//! plan lasts longer than the one before, so one of them outlasts whatever ends at all.
//!
//! A review visits the runs that have a reservation, and then the heads of the queue in order, a little in each turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_common::resources::GPU;
use muster_common::{NodeId, RunId, Time};

use super::forecast::{Forecaster, Search, Start};
use super::order::{Order, RunQueue, Waiter};
use super::reservation::{Extent, Plan, Reservation, Reservations, is_gpu_work};
use crate::placement::{Basis, CapacityIndex, Seq};
use crate::runs::leases::Leases;
use crate::runs::run::{Lane, Precedence, RunShape};

const MAX_PLANS: usize = 32;
const MAX_PLANS_OF_A_LANE: usize = 16;
const REVIEW_PERIOD: Duration = Duration::from_secs(1);
/// A review looks at this many runs, nodes and leases in a turn, and then pauses.
const LOOKS_PER_STEP: usize = 1024;
const STEP_PAUSE: Duration = Duration::from_millis(5);

/// What a review reads and changes.
pub struct Context<'a> {
    pub queue: &'a RunQueue,
    pub nodes: &'a mut CapacityIndex,
    pub reservations: &'a mut Reservations,
    pub leases: &'a Leases,
    pub order: Order<'a>,
}

/// A run that has waited too long.
struct Overdue {
    waiter: Waiter,
    shape: Arc<RunShape>,
    first_planned: Option<(Precedence, Time)>,
    /// When the last plan that came to nothing began.
    lasting_since: Option<Time>,
    next_search: NextSearch,
}

#[derive(Clone, Copy)]
enum NextSearch {
    At(Time),
    /// It fits no set of the nodes that the fleet had at this generation.
    AfterChange(u64),
}

/// What a review has yet to visit.
enum Item {
    Reservation(Seq),
    /// The heads of a lane, from this one on.
    Heads(Lane, Seq),
}

pub struct Review {
    overtake_for: Duration,
    overdue: BTreeMap<Seq, Overdue>,
    next_step_at: Time,
    /// The next one last.
    agenda: Vec<Item>,
    search: Option<(Seq, Search)>,
}

impl Review {
    pub fn new(overtake_for: Duration) -> Self {
        Self { overtake_for, overdue: BTreeMap::new(), next_step_at: Time::AT_ONCE, agenda: Vec::new(), search: None }
    }

    pub fn next_step_at(&self) -> Time {
        self.next_step_at
    }

    pub fn is_overdue(&self, seq: Seq) -> bool {
        self.overdue.contains_key(&seq)
    }

    /// Whether it has given up a plan, because something with no time limit was in its way.
    pub fn has_let_go(&self, seq: Seq) -> bool {
        self.overdue.get(&seq).is_some_and(|overdue| overdue.lasting_since.is_some())
    }

    pub fn forget(&mut self, seq: Seq) {
        self.overdue.remove(&seq);
        self.search.take_if(|(searching, _)| *searching == seq);
    }

    /// Does nothing before [`Review::next_step_at`].
    pub fn step(&mut self, context: &mut Context) {
        let now = context.order.now;
        if now < self.next_step_at {
            return;
        }
        if self.agenda.is_empty() && self.search.is_none() {
            self.agenda = context.agenda();
        }
        let mut looks = LOOKS_PER_STEP;
        while looks > 0 {
            looks -= 1;
            if let Some((seq, mut search)) = self.search.take() {
                if search.advance(context.forecaster(&self.overdue[&seq]), &mut looks) {
                    self.conclude(seq, &search, context);
                } else {
                    self.search = Some((seq, search));
                }
            } else if let Some(item) = self.agenda.pop() {
                if let Some((seq, waiter, shape)) = self.next_of(item, context) {
                    self.visit(seq, waiter, shape, context, &mut looks);
                }
            } else {
                self.next_step_at = now + REVIEW_PERIOD.min(self.overtake_for).max(STEP_PAUSE);
                return;
            }
        }
        self.next_step_at = now + STEP_PAUSE;
    }

    pub fn check_invariants(&self, reservations: &Reservations, waits: impl Fn(Seq, RunId) -> bool) {
        assert!(self.overdue.iter().all(|(seq, overdue)| waits(*seq, overdue.waiter.run)));
        assert!(reservations.planned().all(|(seq, ..)| self.is_overdue(seq)));
        assert!(reservations.planned().count() <= MAX_PLANS);
    }

    /// The run to visit for an item, if any. What is left of the item goes back on the agenda.
    fn next_of(&mut self, item: Item, context: &Context) -> Option<(Seq, Waiter, Arc<RunShape>)> {
        match item {
            Item::Reservation(seq) => {
                let Reservation { waiter, shape, extent } = context.reservations.get(seq)?;
                let may_have_plan = matches!(extent, Extent::Planned(_)) || context.has_room_for_plan(seq, &shape.lane);
                (may_have_plan || context.order.is_over_limit(shape)).then(|| (seq, *waiter, shape.clone()))
            }
            Item::Heads(lane, from) => {
                let (seq, waiter, shape) = context.queue.heads(&lane, from).next()?;
                // Later heads of the lane would find no room either.
                if !context.has_room_for_plan(seq, &lane) {
                    return None;
                }
                self.agenda.push(Item::Heads(lane, seq + 1));
                context.reservations.get(seq).is_none().then(|| (seq, waiter, shape.clone()))
            }
        }
    }

    /// Brings an overdue run's plan up to date, and begins a search for other nodes if one is due.
    fn visit(&mut self, seq: Seq, waiter: Waiter, shape: Arc<RunShape>, context: &mut Context, looks: &mut usize) {
        let now = context.order.now;
        if context.order.is_over_limit(&shape) || shape.on_drained.is_some() {
            // What it waits for is nothing that others could take.
            self.forget(seq);
            return context.release(seq);
        }
        if now - waiter.since < self.overtake_for {
            return;
        }
        let next_search = NextSearch::At(now);
        let overdue = Overdue { waiter, shape, first_planned: None, lasting_since: None, next_search };
        let overdue = self.overdue.entry(seq).or_insert(overdue);
        if let Some(plan) = context.reservations.plan(seq) {
            *looks = looks.saturating_sub(plan.nodes.len());
            match context.forecaster(overdue).start(&overdue.shape, &plan.nodes) {
                Some(Start::Unknown) if now - plan.since >= plan.since - waiter.since => {
                    (overdue.lasting_since, overdue.next_search) = (Some(plan.since), next_search);
                    context.drop_plan(seq, overdue);
                }
                Some(start) if start != plan.start => {
                    context.reserve(seq, overdue, Extent::Planned(Plan { start, ..plan.clone() }));
                }
                Some(_) => {}
                None => overdue.next_search = next_search,
            }
        }
        let is_due = match overdue.next_search {
            NextSearch::At(time) => time <= now,
            NextSearch::AfterChange(generation) => generation != context.nodes.generation,
        };
        // A reservation must be settled even if no node could take the run any longer.
        if is_due && (context.reservations.get(seq).is_some() || context.has_enough_for(&overdue.shape)) {
            self.search = Some((seq, Search::new(overdue.shape.clone())));
        }
    }

    fn conclude(&mut self, seq: Seq, search: &Search, context: &mut Context) {
        let (overdue, now) = (self.overdue.get_mut(&seq).expect("a search ends with its run"), context.order.now);
        let shape = overdue.shape.clone();
        let a_while = self.overtake_for.max((now - overdue.waiter.since) / 10);
        let old = context.reservations.plan(seq);
        let with_start = |nodes| Some((context.forecaster(overdue).start(&shape, &nodes)?, nodes));
        // Others have been lent its nodes until the start that was foreseen, so it moves only for an earlier one.
        let best = match (old.and_then(|old| with_start(old.nodes.clone())), search.choose().and_then(with_start)) {
            (Some(kept), Some(found)) if kept.0 != Start::Unknown && kept.0 <= found.0 => Some(kept),
            (kept, found) => found.or(kept),
        };
        overdue.next_search = match (&best, overdue.lasting_since) {
            (None, None) => NextSearch::AfterChange(context.nodes.generation),
            _ => NextSearch::At(now + a_while),
        };
        let Some((start, nodes)) = best else {
            // If its GPUs are free and it still has no prospect, nothing is gained by keeping CPUs beside them.
            let is_stalled = shape.demand.resources.get(GPU) <= context.nodes.most(GPU, Basis::Free);
            return if is_stalled { context.release(seq) } else { context.drop_plan(seq, overdue) };
        };
        let plan = Plan {
            since: old.map_or(now, |old| old.since),
            first_planned: *overdue.first_planned.get_or_insert((context.order.precedence(&shape.lane), now)),
            is_large: old.is_some_and(|old| old.is_large)
                || (Start::At(now) < start && !context.has_run_as_large_as(&shape, &nodes)),
            longest_loan: a_while,
            nodes,
            start,
        };
        context.reserve(seq, overdue, Extent::Planned(plan));
        if let Some(last) = context.plan_beyond_the_limit() {
            context.drop_plan(last, &self.overdue[&last]);
            self.forget(last);
        }
    }
}

impl<'a> Context<'a> {
    pub fn fleet(&self) -> (&CapacityIndex, &'a Leases, &Reservations) {
        (self.nodes, self.leases, self.reservations)
    }

    fn agenda(&self) -> Vec<Item> {
        let mut lanes = Vec::from_iter(self.queue.lanes());
        lanes.sort_by_cached_key(|lane| std::cmp::Reverse(self.order.precedence(lane)));
        let heads = lanes.into_iter().map(|lane| Item::Heads(lane.clone(), 0));
        heads.chain(self.reservations.iter().map(|(seq, _)| Item::Reservation(seq))).collect()
    }

    fn forecaster(&self, overdue: &Overdue) -> Forecaster<'_> {
        Forecaster { leases: self.leases, nodes: self.nodes, lasting_since: overdue.lasting_since, now: self.order.now }
    }

    /// Whether some node has enough of each resource, which is quicker to tell than whether one has enough of all.
    fn has_enough_for(&self, shape: &RunShape) -> bool {
        shape.demand.resources.iter().all(|(name, need)| need <= self.nodes.most(name, Basis::Total))
    }

    fn has_run_as_large_as(&self, shape: &RunShape, nodes: &BTreeMap<NodeId, u32>) -> bool {
        let mut leases =
            nodes.keys().take(1).filter_map(|node| self.leases.on(node)).flat_map(|it| it.wanted().values());
        leases
            .any(|it| it.shape.replicas >= shape.replicas && it.shape.demand.resources.covers(&shape.demand.resources))
    }

    /// Whether a new plan would be within its lane's limit, and among the first of all.
    fn has_room_for_plan(&self, seq: Seq, lane: &Lane) -> bool {
        let place = (self.order.precedence(lane), seq);
        self.reservations.planned().filter(|(_, it, _)| it.shape.lane == *lane).count() < MAX_PLANS_OF_A_LANE
            && self.places_of_plans().filter(|other| *other < place).count() < MAX_PLANS
    }

    fn plan_beyond_the_limit(&self) -> Option<Seq> {
        let (_, last) = self.places_of_plans().max()?;
        (self.reservations.planned().count() > MAX_PLANS).then_some(last)
    }

    /// In the order.
    fn places_of_plans(&self) -> impl Iterator<Item = (Precedence, Seq)> {
        self.reservations.planned().map(|(seq, it, plan)| (plan.precedence(&it.shape, self.order), seq))
    }

    fn reserve(&mut self, seq: Seq, Overdue { waiter, shape, .. }: &Overdue, extent: Extent) {
        self.reservations.replace(seq, Reservation { waiter: *waiter, shape: shape.clone(), extent }, self.nodes);
    }

    fn drop_plan(&mut self, seq: Seq, overdue: &Overdue) {
        if is_gpu_work(&overdue.shape) {
            self.reserve(seq, overdue, Extent::WhereItsGpusAreFree);
        } else {
            self.release(seq);
        }
    }

    fn release(&mut self, seq: Seq) {
        self.reservations.remove(seq, self.nodes);
    }
}
