//! Resources that are reserved for a run that has waited too long, so that a stream of small runs cannot starve it.
//!
//! Later runs may pass one that does not fit for `overtake_for`. It then gets a reservation on the nodes nearest to
//! fitting it, and on twice as many after each further such period. A review walks the heads of the queue to hand these
//! out, a little in each turn. A run that no nodes could ever fit gets none, and so costs no other run its own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use muster_common::resources::GPU;
use muster_common::{NodeId, Quantity, Resources, RunId, Time};

use super::spec::RunShape;
use crate::placement::{Available, Basis, CapacityIndex, Queue, Seq, Strategy};

const MAX_RESERVATIONS: usize = 16;
const REVIEW_PERIOD: Duration = Duration::from_secs(1);
/// A review looks at this many heads and nodes in a turn, and then pauses.
const LOOKS_PER_STEP: usize = 1024;
const STEP_PAUSE: Duration = Duration::from_millis(5);

struct Reservation {
    shape: Arc<RunShape>,
    /// How many replicas each node is kept for.
    nodes: BTreeMap<NodeId, u32>,
    doublings: u32,
    widen_at: Time,
}

/// By the place in the queue of the run that has each.
#[derive(Clone, Default)]
pub struct Reservations(BTreeMap<Seq, Arc<Reservation>>);

impl Reservations {
    /// What the run at `seq` must leave to older runs.
    pub fn veto_for(&self, seq: Seq) -> impl Fn(&NodeId, &Available, &Resources) -> bool {
        move |node, available, demand| self.0.range(..seq).any(|(_, older)| older.forbids(node, available, demand))
    }

    pub fn nodes_reserved_for(&self, seq: Seq) -> usize {
        self.0.get(&seq).map_or(0, |reservation| reservation.nodes.len())
    }
}

impl Reservation {
    /// Whether granting `demand` would eat into what is reserved on the node.
    fn forbids(&self, node: &NodeId, available: &Available, demand: &Resources) -> bool {
        let Some(replicas) = self.nodes.get(node) else { return false };
        self.shape.demand.resources.iter().any(|(name, each)| {
            let taken = demand.get(name);
            // Free GPU shares may lie on the wrong devices, so their sum promises nothing.
            taken > Quantity::ZERO && (name == GPU || available.resources.get(name) - taken < each * *replicas)
        })
    }
}

pub struct Backfill {
    overtake_for: Duration,
    pub reservations: Reservations,
    /// The fleet's generation at which each of these heads was found to fit no set of nodes.
    infeasible: BTreeMap<Seq, u64>,
    pub next_step_at: Time,
    /// The review has passed the heads before this.
    next_head: Seq,
    search: Option<Search>,
}

impl Backfill {
    pub fn new(overtake_for: Duration) -> Self {
        Self {
            overtake_for,
            reservations: Reservations::default(),
            infeasible: BTreeMap::new(),
            next_step_at: Time::default(),
            next_head: 0,
            search: None,
        }
    }

    /// The run at `seq` has left the queue.
    pub fn forget(&mut self, seq: Seq, nodes: &mut CapacityIndex) {
        self.infeasible.remove(&seq);
        self.search.take_if(|search| search.seq == seq);
        self.release(seq, nodes);
    }

    /// `queued_at` says since when a run has waited.
    pub fn review(
        &mut self,
        queue: &Queue<RunId, RunShape>,
        nodes: &mut CapacityIndex,
        queued_at: impl Fn(&RunId) -> Time,
        now: Time,
    ) {
        if now < self.next_step_at {
            return;
        }
        let mut looks = LOOKS_PER_STEP;
        while looks > 0 {
            looks -= 1;
            if let Some(mut search) = self.search.take() {
                if search.advance(nodes, &mut looks) {
                    self.conclude(search, nodes, now);
                } else {
                    self.search = Some(search);
                }
                continue;
            }
            let is_full = self.reservations.0.range(..self.next_head).count() == MAX_RESERVATIONS;
            let (false, Some((seq, run, shape))) = (is_full, queue.heads(self.next_head).next()) else {
                self.next_head = 0;
                self.next_step_at = now + REVIEW_PERIOD.min(self.overtake_for);
                return;
            };
            self.next_head = seq + 1;
            if now - queued_at(&run) >= self.overtake_for {
                self.search = self.search_for(seq, shape, nodes, now);
            }
        }
        self.next_step_at = now + STEP_PAUSE;
    }

    /// `None` if what an overdue head has, a reservation or none, is still right.
    fn search_for(&self, seq: Seq, shape: &Arc<RunShape>, nodes: &CapacityIndex, now: Time) -> Option<Search> {
        let doublings = match self.reservations.0.get(&seq) {
            Some(old) if now >= old.widen_at => old.doublings + 1,
            Some(old) if old.nodes.keys().all(|node| nodes.get(node).is_some_and(|node| !node.draining)) => {
                return None;
            }
            Some(old) => old.doublings,
            None if self.infeasible.get(&seq) == Some(&nodes.generation) => return None,
            None if shape.demand.resources.iter().any(|(name, need)| nodes.most(name, Basis::Total) < need) => {
                return None;
            }
            None => 0,
        };
        let generation = nodes.generation;
        Some(Search {
            seq,
            shape: shape.clone(),
            doublings,
            generation,
            from: Bound::Unbounded,
            nearest: BTreeSet::new(),
        })
    }

    fn conclude(&mut self, search: Search, nodes: &mut CapacityIndex, now: Time) {
        let Search { seq, doublings, generation, .. } = search;
        self.release(seq, nodes);
        let Some(chosen) = search.choose() else {
            self.infeasible.insert(seq, generation);
            return;
        };
        let reservation =
            Reservation { shape: search.shape, nodes: chosen, doublings, widen_at: now + self.overtake_for };
        self.reservations.0.insert(seq, Arc::new(reservation));
        if let Some(&newest) = self.reservations.0.keys().nth(MAX_RESERVATIONS) {
            self.release(newest, nodes);
        }
    }

    fn release(&mut self, seq: Seq, nodes: &mut CapacityIndex) {
        if let Some(reservation) = self.reservations.0.remove(&seq) {
            nodes.mark_grown(reservation.nodes.keys().copied());
        }
    }

    pub fn check_invariants(&self, is_queued: impl Fn(&Seq) -> bool) {
        assert!(self.reservations.0.len() <= MAX_RESERVATIONS);
        assert!(self.reservations.0.keys().chain(self.infeasible.keys()).all(is_queued));
    }
}

/// A walk through the fleet, over as many turns as it takes, for the nodes nearest to fitting one run.
struct Search {
    seq: Seq,
    shape: Arc<RunShape>,
    doublings: u32,
    generation: u64,
    from: Bound<NodeId>,
    nearest: BTreeSet<Prospect>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Prospect {
    shortfall: u64,
    node: NodeId,
    /// How many it could hold if it were empty.
    replicas: u64,
}

impl Search {
    /// Returns whether it has seen the whole fleet.
    fn advance(&mut self, nodes: &CapacityIndex, looks: &mut usize) -> bool {
        let RunShape { demand, replicas, strategy } = &*self.shape;
        let (fewest, most) = match strategy {
            Strategy::StrictPack => (*replicas as u64, *replicas as u64),
            Strategy::StrictSpread => (1, 1),
            _ => (1, *replicas as u64),
        };
        for (node, capacity) in nodes.range((self.from, Bound::Unbounded)) {
            if *looks == 0 {
                return false;
            }
            *looks -= 1;
            self.from = Bound::Excluded(*node);
            let could_hold = capacity.total.copies(&demand.resources).min(most);
            if could_hold >= fewest && !capacity.draining && demand.selector.matches(&capacity.labels) {
                self.nearest.insert(Prospect {
                    shortfall: capacity.free.shortfall(demand),
                    node: *node,
                    replicas: could_hold,
                });
            }
            if self.nearest.len() > self.widened(*replicas) {
                self.nearest.pop_last();
            }
        }
        true
    }

    /// As many nodes as the run needs, widened. `None` if all of them together could not hold it.
    fn choose(&self) -> Option<BTreeMap<NodeId, u32>> {
        let mut covered = 0;
        let last_needed = self.nearest.iter().position(|prospect| {
            covered += prospect.replicas;
            covered >= self.shape.replicas as u64
        })?;
        let chosen = self.nearest.iter().take(self.widened(last_needed + 1));
        Some(chosen.map(|prospect| (prospect.node, prospect.replicas as u32)).collect())
    }

    fn widened(&self, nodes: usize) -> usize {
        nodes << self.doublings.min(20)
    }
}
