//! The order in which waiting runs are placed: first come, first served.
//!
//! Runs of one shape stand in one line, and only its head is ever tried. A head that does not fit is tried again
//! only on nodes that have gained room since, so neither the fleet's size nor the queue's length is in the cost of
//! placing a run. Other lines pass a blocked head until its patience runs out. It then lays claim to the nodes
//! nearest to fitting it, and to twice as many each time its patience runs out again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, Resources, RunId, Time, text};
use muster_proto::v1::Explanation;

use super::claims::Claim;
use crate::nodes::Members;
use crate::placement::{Assignment, Available, Basis, CapacityIndex, Demand, Request, Strategy, Veto};

/// Keeps one turn short.
const PLACEMENTS_PER_PASS: usize = 256;
const MAX_CLAIMS: usize = 16;
const REVIEW_PERIOD: Duration = Duration::from_secs(1);

/// A place in the order of arrival.
pub type Ticket = u64;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub demand: Demand,
    pub replicas: usize,
    pub strategy: Strategy,
}

impl Shape {
    fn request<'a>(&'a self, veto: Veto<'a>) -> Request<'a> {
        Request { veto, ..Request::new(vec![&self.demand; self.replicas], self.strategy) }
    }
}

#[derive(Default)]
struct Line {
    /// With the time at which each began to wait.
    runs: BTreeMap<Ticket, (RunId, Time)>,
    /// The pool's generation when the shape was last found to fit no set of nodes.
    hopeless_at: Option<u64>,
}

#[derive(Default)]
pub struct Queue {
    patience: Duration,
    lines: BTreeMap<Arc<Shape>, Line>,
    heads: BTreeMap<Ticket, Arc<Shape>>,
    /// Heads that have not yet been tried on every node.
    untried: BTreeSet<Ticket>,
    claims: BTreeMap<Ticket, Claim>,
    next_review: Time,
}

impl Queue {
    pub fn new(patience: Duration) -> Self {
        Self { patience, ..Self::default() }
    }

    /// Returns the line's own copy of the shape, for the run to share.
    pub fn push(&mut self, ticket: Ticket, run: RunId, shape: &Arc<Shape>, since: Time) -> Arc<Shape> {
        let shape = self.lines.get_key_value(shape).map_or(shape, |(shared, _)| shared).clone();
        let runs = &mut self.lines.entry(shape.clone()).or_default().runs;
        let old_head = runs.keys().next().copied();
        runs.insert(ticket, (run, since));
        if old_head.is_none_or(|old| ticket < old) {
            if let Some(old) = old_head {
                self.heads.remove(&old);
                self.untried.remove(&old);
            }
            self.heads.insert(ticket, shape.clone());
            self.untried.insert(ticket);
        }
        shape
    }

    /// Returns the line's new head, if the run was its old one.
    pub fn remove(&mut self, ticket: Ticket, shape: &Arc<Shape>, pool: &mut CapacityIndex) -> Option<Ticket> {
        let runs = &mut self.lines.get_mut(shape)?.runs;
        runs.remove(&ticket)?;
        let next = runs.keys().next().copied();
        if next.is_none() {
            self.lines.remove(shape);
        }
        self.drop_claim(ticket, pool);
        let shape = self.heads.remove(&ticket)?;
        if self.untried.remove(&ticket) {
            self.untried.extend(next);
        }
        self.heads.extend(next.map(|next| (next, shape)));
        next
    }

    pub fn heads(&self) -> impl Iterator<Item = RunId> {
        self.heads.iter().map(|(ticket, shape)| self.lines[shape].runs[ticket].0)
    }

    pub fn next_time(&self, pool: &CapacityIndex) -> Time {
        match self.heads.is_empty() {
            true => Time::NEVER,
            false if pool.has_grown() || !self.untried.is_empty() => Time::default(),
            false => self.next_review,
        }
    }

    /// Takes what can be placed out of the queue, and its room out of the pool.
    pub fn pass(&mut self, pool: &mut CapacityIndex, now: Time) -> Vec<(RunId, Vec<Assignment>)> {
        if now >= self.next_review {
            self.next_review = now + REVIEW_PERIOD.min(self.patience);
            self.review_claims(pool, now);
        }
        let grown = pool.take_grown();
        // For each head to try, the grown nodes not yet ruled out for its shape.
        let with_grown = |ticket: &Ticket| (*ticket, &grown[..]);
        let mut agenda: BTreeMap<Ticket, &[NodeId]> = if grown.is_empty() {
            self.untried.iter().map(with_grown).collect()
        } else {
            self.heads.keys().map(with_grown).collect()
        };
        let mut placed = Vec::new();
        while let Some((ticket, mut prospects)) = agenda.pop_first() {
            if placed.len() == PLACEMENTS_PER_PASS {
                pool.mark_grown(grown.iter().copied());
                break;
            }
            let shape = self.heads[&ticket].clone();
            let Some(spots) = self.try_head(ticket, &shape, pool, &mut prospects) else {
                self.untried.remove(&ticket);
                continue;
            };
            spots.iter().for_each(|spot| pool.take(spot.node, &shape.demand.resources, &spot.gpus));
            placed.push((self.lines[&shape].runs[&ticket].0, spots));
            agenda.extend(self.remove(ticket, &shape, pool).map(|next| (next, prospects)));
        }
        placed
    }

    pub fn explain(
        &self,
        ticket: Ticket,
        shape: &Arc<Shape>,
        pool: &CapacityIndex,
        membership: &Members,
    ) -> Explanation {
        let mut explanation = pool.explain(&shape.request(&self.hold_against(ticket)), membership);
        let ahead = self.lines[shape].runs.range(..ticket).count();
        if ahead > 0 {
            explanation.summary += &format!("; it is behind {} like it", text::count(ahead, "run"));
        }
        if let Some(claim) = self.claims.get(&ticket) {
            explanation.summary +=
                &format!("; room is being held for it on {}", text::count(claim.nodes.len(), "node"));
        }
        explanation
    }

    fn try_head(
        &self,
        ticket: Ticket,
        shape: &Shape,
        pool: &CapacityIndex,
        prospects: &mut &[NodeId],
    ) -> Option<Vec<Assignment>> {
        let veto = self.hold_against(ticket);
        let mut preferred = None;
        if !self.untried.contains(&ticket) {
            let one = Request { veto: &veto, ..Request::new(Vec::new(), shape.strategy) };
            *prospects = &prospects[prospects.iter().position(|node| pool.admits(*node, &shape.demand, &one))?..];
            preferred = prospects.first().copied();
        }
        pool.place(&Request { preferred, ..shape.request(&veto) }, Basis::Free)
    }

    fn hold_against(&self, ticket: Ticket) -> impl Fn(&NodeId, &Available, &Resources) -> bool {
        move |node, room, demand| self.claims.range(..ticket).any(|(_, claim)| claim.forbids(node, room, demand))
    }

    fn review_claims(&mut self, pool: &mut CapacityIndex, now: Time) {
        let is_impatient = |(ticket, shape): &(&Ticket, &Arc<Shape>)| {
            let line = &self.lines[*shape];
            now - line.runs[ticket].1 >= self.patience && line.hopeless_at != Some(pool.generation)
        };
        let claimants = self.heads.iter().filter(is_impatient).take(MAX_CLAIMS);
        let claimants = BTreeMap::from_iter(claimants.map(|(ticket, shape)| (*ticket, shape.clone())));
        for lapsed in Vec::from_iter(self.claims.keys().copied().filter(|ticket| !claimants.contains_key(ticket))) {
            self.drop_claim(lapsed, pool);
        }
        for (ticket, shape) in claimants {
            let is_usable = |node: &NodeId| pool.get(node).is_some_and(|capacity| !capacity.draining);
            let doublings = match self.claims.get(&ticket) {
                Some(claim) if now < claim.widen_at && claim.nodes.keys().all(is_usable) => continue,
                Some(claim) => claim.doublings + u32::from(now >= claim.widen_at),
                None => 0,
            };
            self.drop_claim(ticket, pool);
            match Claim::stake(&shape, pool, doublings, now + self.patience) {
                Some(claim) => _ = self.claims.insert(ticket, claim),
                None => self.lines.get_mut(&shape).expect("a head has a line").hopeless_at = Some(pool.generation),
            }
        }
    }

    fn drop_claim(&mut self, ticket: Ticket, pool: &mut CapacityIndex) {
        pool.mark_grown(self.claims.remove(&ticket).into_iter().flat_map(|claim| claim.nodes.into_keys()));
    }

    pub fn check_invariants(&self, expected: BTreeMap<Ticket, RunId>) {
        let queued = self.lines.values().flat_map(|line| line.runs.iter().map(|(ticket, (run, _))| (*ticket, *run)));
        assert_eq!(BTreeMap::from_iter(queued), expected);
        let heads = self.lines.values().map(|line| line.runs.keys().next().expect("no line is empty"));
        assert!(BTreeSet::from_iter(heads).into_iter().eq(self.heads.keys()));
        assert!(self.untried.iter().all(|ticket| self.heads.contains_key(ticket)));
        assert!(self.claims.len() <= MAX_CLAIMS && self.claims.keys().all(|ticket| expected.contains_key(ticket)));
    }
}
