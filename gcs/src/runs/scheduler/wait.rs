//! Why one run still waits: what is ahead of it, what holds the resources, and when it should start.

use std::cell::Cell;
use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, RunId, Time, text};
use muster_proto::v1::{Death, Explanation, NodeKind, Verdict};

use super::clearing::Beneficiary;
use super::forecast::{Forecaster, Search, Start};
use super::order::{Order, RunQueue};
use super::reservation::{Claim, Contender, Ground, Reservations};
use crate::nodes::{NodeEntry, NodeList};
use crate::placement::{Available, CapacityIndex, Demand, Seq};
use crate::runs::leases::{Leases, Usage};
use crate::runs::limits::Limits;
use crate::runs::run::{Precedence, Run, RunShape};

/// These two bound the time under the lock.
const MOST_COUNTED: usize = 20_000;
const LOOKS_FOR_FORECAST: usize = 4096;

/// It is quick to copy under the lock, and can be explained at leisure.
pub struct Wait {
    seq: Seq,
    shape: Arc<RunShape>,
    precedence: Precedence,
    usage: Usage,
    limits: Limits,
    now: Time,
    nodes: CapacityIndex,
    reservations: Reservations,
    ahead: Ahead,
    has_let_go: bool,
    /// If it has no plan, and the fleet is small enough to tell.
    start: Option<Start>,
}

/// The runs that go before one.
struct Ahead {
    count: usize,
    is_count_whole: bool,
    first: Option<(RunId, Advantage)>,
}

#[derive(Clone, Copy)]
enum Advantage {
    Limit,
    Priority,
    Share,
    Arrival,
    Reservation,
}

impl Ahead {
    fn of(it: &Contender, queue: &RunQueue, reservations: &Reservations) -> Self {
        let own_place = (it.precedence, it.seq);
        let (mut count, mut countable, mut first) = (0, MOST_COUNTED, None);
        let mut consider = |place, run, advantage| {
            if place < first.map_or(own_place, |(place, _)| place) {
                first = Some((place, (run, advantage)));
            }
        };
        for lane in queue.lanes() {
            let (waiting, precedence) = (queue.waiting(lane).expect("it was listed"), it.order.precedence(lane));
            let (earlier, advantage) = match precedence.cmp(&it.precedence) {
                Ordering::Greater => continue,
                Ordering::Less if it.precedence.is_borrowing && !precedence.is_borrowing => {
                    (waiting.len(), Advantage::Limit)
                }
                Ordering::Less if lane.priority > it.shape.lane.priority => (waiting.len(), Advantage::Priority),
                Ordering::Less => (waiting.len(), Advantage::Share),
                Ordering::Equal => {
                    let earlier = waiting.range(..it.seq).take(countable).count();
                    countable -= earlier;
                    (earlier, Advantage::Arrival)
                }
            };
            count += earlier;
            let (head, waiter) = waiting.first_key_value().expect("no lane is empty");
            consider((precedence, *head), waiter.run, advantage);
        }
        for (seq, other, plan) in reservations.planned().filter(|(seq, ..)| *seq != it.seq) {
            let place = (plan.precedence(&other.shape, it.order), seq);
            let was_counted = (it.order.precedence(&other.shape.lane), seq) < own_place;
            count += usize::from(place < own_place && !was_counted);
            consider(place, other.waiter.run, Advantage::Reservation);
        }
        Self { count, is_count_whole: countable > 0, first: first.map(|(_, first)| first) }
    }
}

impl Wait {
    pub(super) fn of(
        Run { seq, shape, .. }: &Run,
        queue: &RunQueue,
        nodes: &CapacityIndex,
        reservations: &Reservations,
        has_let_go: bool,
        leases: &Leases,
        order: Order,
    ) -> Self {
        let (seq, now, plan) = (*seq, order.now, reservations.plan(*seq));
        let precedence = plan.map_or(order.precedence(&shape.lane), |plan| plan.precedence(shape, order));
        let forecast = || {
            let (forecaster, mut search) =
                (Forecaster { leases, nodes, lasting_since: None, now }, Search::new(shape.clone()));
            let has_seen_all = search.advance(forecaster, &mut { LOOKS_FOR_FORECAST });
            if has_seen_all { forecaster.start(shape, &search.choose()?) } else { None }
        };
        Self {
            seq,
            shape: shape.clone(),
            precedence,
            usage: order.usage.clone(),
            limits: order.limits.clone(),
            now,
            nodes: nodes.snapshot(),
            reservations: reservations.snapshot(),
            ahead: Ahead::of(&Contender { seq, shape, precedence, order }, queue, reservations),
            has_let_go,
            start: if plan.is_none() { forecast() } else { None },
        }
    }

    /// `name` says which run an id is.
    pub fn explain(&self, node_list: &NodeList, name: impl Fn(RunId) -> String) -> Explanation {
        let it = Contender { seq: self.seq, shape: &self.shape, precedence: self.precedence, order: self.order() };
        if let Some(summary) = self.limits.explain(&self.shape, &self.usage) {
            return Explanation::plain(Verdict::Busy, summary);
        }
        if self.reservations.clearings.has(&Beneficiary::Line(self.shape.clone())) {
            return Explanation::plain(Verdict::Busy, "preemptible work is being stopped for it");
        }
        let last_claim = Cell::new(None);
        let veto = |node: &NodeId, available: &Available| {
            let claim =
                self.nodes.get(node).and_then(|capacity| self.reservations.claim(&it, node, capacity, available));
            last_claim.update(|last| claim.or(last));
            claim.is_some()
        };
        let mut why = self.nodes.explain(&self.shape.request(&veto), node_list);
        why.place = self.ahead.count as u64 + 1;
        if why.verdict() == Verdict::Never
            && let Some(node) = self.dead_node_that_suits(node_list)
        {
            why.summary += &format!("; node {} would suit it, but is dead", node.name);
        }
        if why.verdict() != Verdict::Busy {
            return why;
        }
        let mut remarks = vec![std::mem::take(&mut why.summary)];
        match last_claim.get() {
            Some(Claim { run, ground: Ground::Clearing }) => {
                why.held_for = run.to_string();
                remarks.push(format!("what is free is reserved for {}, which is waiting for the rest", name(run)));
            }
            Some(Claim { run, ground: Ground::Plan(_) }) => {
                why.held_for = run.to_string();
                remarks.push(format!(
                    "what is free is reserved for {}, and a --time-limit that ends in time may use it",
                    name(run)
                ));
            }
            Some(_) => remarks.push("what is free is reserved for work that needs that node's GPUs".into()),
            None => {}
        }
        if let Some((first, advantage)) = self.ahead.first {
            why.first_in_line = first.to_string();
            let reason = match advantage {
                Advantage::Limit => "is of an owner who is within their limit",
                Advantage::Priority => "has a higher priority",
                Advantage::Share => "is of an owner who has lately had less",
                Advantage::Arrival => "came earlier",
                Advantage::Reservation => "has waited long enough for a reservation",
            };
            let at_least = if self.ahead.is_count_whole { "" } else { "at least " };
            remarks.push(format!(
                "it is behind {at_least}{}, and first is {}, which {reason}",
                text::count(self.ahead.count, "run"),
                name(first)
            ));
        }
        remarks.extend(self.outlook(&mut why.starts_by_at_ms));
        Explanation { summary: remarks.join("; "), ..why }
    }

    /// Its return may be all that the run lacks.
    fn dead_node_that_suits<'a>(&self, node_list: &'a NodeList) -> Option<&'a NodeEntry> {
        let Demand { resources, selector } = &self.shape.demand;
        let may_return = |node: &&NodeEntry| {
            node.kind == NodeKind::Muster
                && node.death.as_ref().is_some_and(Death::was_unplanned)
                && !node_list.is_superseded(node)
        };
        node_list.all().filter(may_return).find(|node| node.total.covers(resources) && selector.matches(&node.labels))
    }

    fn order(&self) -> Order<'_> {
        Order { usage: &self.usage, limits: &self.limits, now: self.now }
    }

    fn outlook(&self, starts_by_at_ms: &mut u64) -> Option<String> {
        let within = |time: Time| text::span(Duration::from_secs((time - self.now).as_secs() + 1));
        let Some(own) = self.reservations.plan(self.seq) else {
            return match self.start.and_then(|start| start.time(self.now)) {
                Some(time) if self.ahead.count == 0 => {
                    Some(format!("time limits free enough within {}, unless other work takes it first", within(time)))
                }
                _ if self.has_let_go => {
                    Some("it holds no node idle, since long runs with no time limit are in its way".into())
                }
                _ => None,
            };
        };
        let reserved = format!("it has a reservation on {}", text::count(own.nodes.len(), "node"));
        let is_shared = self.reservations.planned().any(|(seq, other, plan)| {
            (plan.precedence(&other.shape, self.order()), seq) < (self.precedence, self.seq)
                && own.nodes.keys().any(|node| plan.nodes.contains_key(node))
        });
        Some(match own.start.time(self.now) {
            _ if is_shared || (self.ahead.count > 0 && !own.is_large) => {
                format!("{reserved}, but another run may get there first")
            }
            None => format!("{reserved}, where a run with no time limit is in its way"),
            Some(time) => {
                *starts_by_at_ms = time.unix_ms();
                format!("{reserved}, and should start within {}", within(time))
            }
        })
    }
}
