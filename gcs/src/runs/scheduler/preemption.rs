//! Finding the nodes on which waiting work can start at the least cost in [victims](super::victims).
//!
//! Work is looked at when it joins the queue, and again in each round. A search walks the fleet over as many turns as it
//! takes, and works its choice out afresh before anything is stopped. Leases that are leaving cost nothing, so a second
//! search for the same work stops nothing more, unless the first has come to nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, RunId, Time};

use super::clearing::{Beneficiary, Clearing};
use super::reservation::Contender;
use super::review::Context;
use super::victims::{Chosen, Cost, Room};
use crate::placement::Seq;
use crate::runs::leases::{LeaseRef, Leases};
use crate::runs::limits::Limits;
use crate::runs::run::{Precedence, RunShape};

const ROUND_PERIOD: Duration = Duration::from_secs(1);
/// A round looks at this many shapes from the head of the queue.
const MAX_SHAPES: usize = 256;
/// One search makes room for at most this many runs or tasks.
const MAX_COPIES: u32 = 256;
/// Each node, lease and replica costs one.
const LOOKS_PER_TURN: usize = 2048;
/// After a search that was in vain, for each turn that it filled. That bounds the share of time which such searches take.
const REST_PER_TURN: Duration = Duration::from_millis(10);

/// Leases to stop for the sake of a run.
pub struct Verdict {
    pub for_run: RunId,
    pub victims: Vec<LeaseRef>,
}

#[derive(Default)]
pub struct Preemption {
    /// The highest priority first.
    agenda: BTreeSet<(Reverse<i32>, Arc<RunShape>)>,
    search: Option<Search>,
    next_round_at: Time,
    rests_until: Time,
}

struct Search {
    shape: Arc<RunShape>,
    from: Bound<NodeId>,
    turns: u32,
    /// For each [group](RunShape::group_of) of nodes, the cheapest steps. A step makes room for the fewest replicas that
    /// a node takes, and is known by its node and its number there.
    best: BTreeMap<String, BTreeSet<(Cost, NodeId, u32)>>,
}

/// The first that waits with a shape, and how many places its whole line wants.
struct Line {
    seq: Seq,
    run: RunId,
    precedence: Precedence,
    copies: u32,
}

impl Preemption {
    pub fn next_time(&self) -> Time {
        if self.search.is_some() || !self.agenda.is_empty() { self.rests_until } else { Time::NEVER }
    }

    pub fn consider(&mut self, shape: &Arc<RunShape>, leases: &Leases, limits: &Limits) {
        if may_have_victims(shape, leases, limits) {
            self.add(shape);
        }
    }

    pub fn step(&mut self, context: &mut Context) -> Vec<Verdict> {
        let (now, mut looks, mut verdicts) = (context.order.now, LOOKS_PER_TURN, Vec::new());
        let is_over = |beneficiary: &Beneficiary, clearing: &Clearing| match beneficiary {
            Beneficiary::Line(shape) => context.queue.head_of(shape).is_none(),
            Beneficiary::Gang(_) => clearing.until <= now,
        };
        context.reservations.clearings.remove_where(is_over, context.nodes);
        if now >= self.next_round_at && self.next_time() == Time::NEVER {
            self.next_round_at = now + ROUND_PERIOD;
            self.begin_round(context);
        }
        // A verdict changes the leases, so nothing else is judged in its turn.
        while looks > 0 && now >= self.rests_until && verdicts.is_empty() {
            let Some(mut search) = self.search.take().or_else(|| Some(Search::new(self.agenda.pop_first()?.1))) else {
                break;
            };
            let beneficiary = Beneficiary::Line(search.shape.clone());
            let line =
                Line::of(&search.shape, context).filter(|_| context.reservations.clearings.has_room_for(&beneficiary));
            if let Some(line) = &line
                && !search.advance(line, context, &mut looks)
            {
                self.search = Some(search);
                break;
            }
            let outcome = line.and_then(|line| Some((line.run, search.conclude(&line, context)?)));
            match outcome.filter(|(_, (nodes, victims))| !victims.is_empty() || has_leaving_victim(nodes, context)) {
                Some((run, (nodes, victims))) => {
                    let clearing = Clearing { run, shape: search.shape, nodes, until: Time::NEVER };
                    context.reservations.clearings.set(beneficiary, clearing, context.nodes);
                    verdicts.extend((!victims.is_empty()).then_some(Verdict { for_run: run, victims }));
                }
                None => {
                    context.reservations.clearings.remove(&beneficiary, context.nodes);
                    self.rests_until = now + REST_PER_TURN * search.turns;
                }
            }
        }
        verdicts
    }

    fn add(&mut self, shape: &Arc<RunShape>) {
        self.agenda.insert((Reverse(shape.lane.priority), shape.clone()));
        if self.agenda.len() > MAX_SHAPES {
            self.agenda.pop_last();
        }
    }

    fn begin_round(&mut self, context: &Context) {
        let Context { queue, leases, order, reservations, .. } = context;
        if leases.lowest_preemptible_priority().is_some() {
            let mut lanes = Vec::from_iter(queue.lanes());
            lanes.sort_by_cached_key(|lane| order.precedence(lane));
            let heads = lanes.into_iter().flat_map(|lane| queue.heads(lane, 0).take(MAX_SHAPES / 8));
            heads.take(MAX_SHAPES).for_each(|(.., shape)| self.consider(shape, leases, order.limits));
        }
        for (beneficiary, _) in reservations.clearings.iter() {
            if let Beneficiary::Line(shape) = beneficiary {
                self.agenda.insert((Reverse(shape.lane.priority), shape.clone()));
            }
        }
    }
}

impl Line {
    /// `None` if nothing waits that may stop others.
    fn of(shape: &Arc<RunShape>, Context { queue, order, .. }: &Context) -> Option<Self> {
        let (seq, head) = queue.head_of(shape)?;
        let wanted = queue.line(shape).take(MAX_COPIES as usize).fold(0, |sum: u32, it| sum.saturating_add(it.copies));
        let copies = wanted.min(order.room_for(shape)).min(if shape.replicas > 1 { 1 } else { MAX_COPIES });
        (copies > 0).then(|| Self { seq, run: head.run, precedence: order.precedence(&shape.lane), copies })
    }

    fn contender<'a>(&self, shape: &'a RunShape, context: &Context<'a>) -> Contender<'a> {
        Contender { seq: self.seq, shape, precedence: self.precedence, order: context.order }
    }
}

impl Search {
    fn new(shape: Arc<RunShape>) -> Self {
        Self { shape, from: Bound::Unbounded, turns: 0, best: BTreeMap::new() }
    }

    /// How many steps one run needs.
    fn steps_per_copy(&self) -> usize {
        self.shape.replicas / self.shape.replicas_per_node().0 as usize
    }

    /// Returns whether it has seen the whole fleet.
    fn advance(&mut self, line: &Line, context: &Context, looks: &mut usize) -> bool {
        let (it, (fewest, most)) = (line.contender(&self.shape, context), self.shape.replicas_per_node());
        let wanted = self.steps_per_copy() * line.copies as usize;
        for (node, capacity) in context.nodes.range((self.from, Bound::Unbounded)) {
            if *looks == 0 {
                self.turns += 1;
                return false;
            }
            *looks = looks.saturating_sub(1 + context.leases.on(node).map_or(0, |leases| leases.wanted().len()));
            self.from = Bound::Excluded(*node);
            let mut chosen = Chosen::default();
            let Some(mut room) = Room::new(&it, node, context.fleet(), &chosen) else { continue };
            let best = self.best.entry(self.shape.group_of(capacity).unwrap_or_default().into()).or_default();
            let strands_gpus = !self.shape.needs_gpus() && capacity.has_free_gpu();
            let mut dearest = Cost::default();
            while room.replicas < most * line.copies
                && let Some(cost) = room.extend(fewest, &mut chosen)
            {
                *looks = looks.saturating_sub(1);
                // A step cannot be had without those before it.
                dearest = dearest.max(Cost { strands_gpus, ..cost });
                let step = (dearest, *node, room.replicas);
                best.insert(step);
                if best.len() > wanted && best.pop_last() == Some(step) {
                    break;
                }
            }
        }
        true
    }

    /// How many replicas go on each node, and the victims. `None` unless at least one run would then fit.
    fn conclude(&self, line: &Line, context: &Context) -> Option<(BTreeMap<NodeId, u32>, Vec<LeaseRef>)> {
        let enough = self.best.values().filter(|steps| steps.len() >= self.steps_per_copy());
        let steps = enough.min_by_key(|steps| steps.iter().fold(Cost::default(), |sum, (cost, ..)| sum.and(*cost)))?;
        let (it, (fewest, _)) = (line.contender(&self.shape, context), self.shape.replicas_per_node());
        let (mut nodes, mut chosen) = (BTreeMap::<NodeId, u32>::new(), Chosen::default());
        let taken = steps.iter().take(self.steps_per_copy() * line.copies as usize);
        taken.for_each(|(_, node, _)| *nodes.entry(*node).or_default() += fewest);
        // All of a node's steps at once, since one large victim may take the place of several small ones.
        nodes.retain(|node, replicas| {
            Room::new(&it, node, context.fleet(), &chosen)
                .and_then(|mut room| room.extend(*replicas, &mut chosen))
                .is_some()
        });
        (nodes.values().sum::<u32>() >= self.shape.replicas as u32).then_some((nodes, chosen.victims))
    }
}

/// Clearings are not stored, so this is all that shows a preemption to be under way after a restart.
fn has_leaving_victim(nodes: &BTreeMap<NodeId, u32>, context: &Context) -> bool {
    let mut leases = nodes.keys().filter_map(|node| context.leases.on(node)).flat_map(|it| it.wanted().values());
    leases.any(|lease| lease.shape.lane.is_preemptible && lease.is_warned && lease.is_leaving(context.order.now))
}

/// It errs towards yes, and takes no time.
fn may_have_victims(shape: &RunShape, leases: &Leases, limits: &Limits) -> bool {
    let lowest = leases.lowest_preemptible_priority();
    shape.on_drained.is_none()
        && lowest.is_some_and(|lowest| lowest < shape.lane.priority || !limits.is_empty())
        && limits.room_for(shape, leases.usage()) > 0
}
