//! Handing out reservations, so that a stream of small runs cannot starve a large one.
//!
//! Later runs may pass one that does not fit for `overtake_for`. It then gets a reservation on the nodes that will fit it
//! soonest. If time limits say when that is, it keeps them until then.
//!
//! If they do not, it keeps them for as long again as it has already waited. What is still in the way then is taken to be
//! long-lived, and is not waited for with idle nodes: the run reserves others, or none until that work has ended. Each
//! hold is longer than the last, so one of them outlasts whatever ends at all.
//!
//! A review walks the heads of the queue in order, a little in each turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_common::resources::GPU;
use muster_common::{NodeId, RunId, Time};

use super::forecast::{Forecaster, Search};
use super::holds::{Holds, Reservation};
use super::order::{Lane, Order, Rank};
use crate::placement::{Basis, CapacityIndex, Queue, Seq};
use crate::runs::fleet::Fleet;
use crate::runs::spec::RunShape;

const MAX_RESERVATIONS: usize = 32;
const MAX_RESERVATIONS_OF_A_LANE: usize = 16;
const REVIEW_PERIOD: Duration = Duration::from_secs(1);
/// A review looks at this many heads, nodes and leases in a turn, and then pauses.
const LOOKS_PER_STEP: usize = 1024;
const STEP_PAUSE: Duration = Duration::from_millis(5);

/// What a review reads and changes.
pub struct Scene<'a> {
    pub queue: &'a Queue<RunId, RunShape>,
    pub nodes: &'a mut CapacityIndex,
    pub holds: &'a mut Holds,
    pub fleet: &'a Fleet,
    pub order: Order<'a>,
}

/// A head that has waited too long.
struct Overdue {
    run: RunId,
    shape: Arc<RunShape>,
    waiting_since: Time,
    first_held: Option<(Rank, Time)>,
    /// When its present hold began. `None` if it has none.
    held_since: Option<Time>,
    /// When the last hold that came to nothing began.
    lasting_since: Option<Time>,
    next_search: NextSearch,
}

#[derive(Clone, Copy)]
enum NextSearch {
    At(Time),
    /// It fits no set of the nodes that the fleet had at this generation.
    AfterChange(u64),
}

pub struct Review {
    overtake_for: Duration,
    overdue: BTreeMap<Seq, Overdue>,
    pub next_step_at: Time,
    /// The lanes that it has yet to finish, the next one last, and how far it is in that.
    lanes: Vec<Lane>,
    next_head: Seq,
    search: Option<(Seq, Search)>,
}

impl Review {
    pub fn new(overtake_for: Duration) -> Self {
        let (overdue, next_step_at, lanes) = Default::default();
        Self { overtake_for, overdue, next_step_at, lanes, next_head: 0, search: None }
    }

    /// The run at `seq` has left the queue.
    pub fn forget(&mut self, seq: Seq, holds: &mut Holds, nodes: &mut CapacityIndex) {
        if let Some(overdue) = self.overdue.remove(&seq) {
            self.search.take_if(|(searching, _)| *searching == seq);
            holds.stalled_gpu_work.remove(&overdue.shape);
            holds.overdue_gpu_work.remove(&overdue.shape);
            release(seq, holds, nodes);
        }
    }

    /// Whether it holds nothing, because something with no time limit is in its way everywhere.
    pub fn has_let_go(&self, seq: Seq) -> bool {
        self.overdue.get(&seq).is_some_and(|overdue| overdue.lasting_since.is_some() && overdue.held_since.is_none())
    }

    pub fn step(&mut self, scene: &mut Scene, waiting_since: impl Fn(&RunId) -> Time) {
        let now = scene.order.now;
        if self.lanes.is_empty() {
            self.lanes.extend(scene.queue.lanes().cloned());
            self.lanes.sort_by_cached_key(|lane| std::cmp::Reverse(scene.order.rank(lane)));
        }
        let mut looks = LOOKS_PER_STEP;
        while looks > 0 {
            looks -= 1;
            if let Some((seq, mut search)) = self.search.take() {
                if search.advance(scene.forecaster(&self.overdue[&seq]), &mut looks) {
                    self.conclude(seq, &search, scene);
                } else {
                    self.search = Some((seq, search));
                }
                continue;
            }
            let Some(lane) = self.lanes.last() else {
                self.next_step_at = now + REVIEW_PERIOD.min(self.overtake_for).max(STEP_PAUSE);
                return;
            };
            let head = scene.queue.heads(lane, self.next_head).next();
            let Some((seq, run, shape)) = head.filter(|(seq, ..)| scene.has_space_for(*seq, lane)) else {
                self.lanes.pop();
                self.next_head = 0;
                continue;
            };
            self.next_head = seq + 1;
            let waiting_since = waiting_since(&run);
            if now - waiting_since >= self.overtake_for {
                let (first_held, held_since, lasting_since, next_search) = (None, None, None, NextSearch::At(now));
                let new = || Overdue {
                    run,
                    shape: shape.clone(),
                    waiting_since,
                    first_held,
                    held_since,
                    lasting_since,
                    next_search,
                };
                self.overdue.entry(seq).or_insert_with(new);
                self.search = self.visit(seq, scene, &mut looks).then(|| (seq, Search::new(shape.clone())));
            }
        }
        self.next_step_at = now + STEP_PAUSE;
    }

    /// Brings its reservation up to date. Returns whether to look for other nodes.
    fn visit(&mut self, seq: Seq, scene: &mut Scene, looks: &mut usize) -> bool {
        let (overdue, now) = (self.overdue.get_mut(&seq).expect("it was just entered"), scene.order.now);
        if let Some((reservation, held_since)) = scene.holds.reservations.get(&seq).cloned().zip(overdue.held_since) {
            *looks = looks.saturating_sub(reservation.nodes.len());
            let Some(start) = scene.forecaster(overdue).start(&overdue.shape, &reservation.nodes) else { return true };
            if start == Time::NEVER && now - held_since >= held_since - overdue.waiting_since {
                overdue.lasting_since = overdue.held_since.take();
                release(seq, scene.holds, scene.nodes);
                return true;
            }
            if start != reservation.start {
                scene.reserve(seq, Reservation { start, ..(*reservation).clone() });
            }
        }
        let is_due = match overdue.next_search {
            NextSearch::At(time) => time <= now,
            NextSearch::AfterChange(generation) => generation != scene.nodes.generation,
        };
        is_due && overdue.shape.demand.resources.iter().all(|(name, need)| need <= scene.nodes.most(name, Basis::Total))
    }

    fn conclude(&mut self, seq: Seq, search: &Search, scene: &mut Scene) {
        let (overdue, now) = (self.overdue.get_mut(&seq).expect("a search ends with its run"), scene.order.now);
        let shape = overdue.shape.clone();
        let a_while = self.overtake_for.max((now - overdue.waiting_since) / 10);
        let with_start = |nodes| Some((scene.forecaster(overdue).start(&shape, &nodes)?, nodes));
        let kept = scene.holds.reservations.get(&seq).and_then(|old| with_start(old.nodes.clone()));
        // Others have been lent its nodes until the start that was foreseen, so it moves only for an earlier one.
        let best = match (kept, search.choose().and_then(with_start)) {
            (Some(kept), Some(found)) if kept.0 < found.0 || (kept.0 == found.0 && kept.0 != Time::NEVER) => Some(kept),
            (kept, found) => found.or(kept),
        };
        overdue.next_search = match (&best, overdue.lasting_since) {
            (None, None) => NextSearch::AfterChange(scene.nodes.generation),
            _ => NextSearch::At(now + a_while),
        };
        if shape.needs_gpus() {
            scene.holds.overdue_gpu_work.insert(shape.clone());
        }
        let gpus = shape.demand.resources.get(GPU);
        if best.is_none() && shape.needs_gpus() && gpus <= scene.nodes.most(GPU, Basis::Free) {
            scene.holds.stalled_gpu_work.insert(shape.clone());
        } else {
            scene.holds.stalled_gpu_work.remove(&shape);
        }
        let Some((start, nodes)) = best else {
            overdue.held_since = None;
            return release(seq, scene.holds, scene.nodes);
        };
        overdue.held_since.get_or_insert(now);
        let first_held = *overdue.first_held.get_or_insert((scene.order.rank(&shape.lane), now));
        let was_large = scene.holds.reservations.get(&seq).is_some_and(|old| old.is_large);
        let is_large = was_large || (now < start && !scene.has_run_as_large_as(&shape, &nodes));
        scene.reserve(
            seq,
            Reservation { run: overdue.run, shape, first_held, nodes, start, is_large, longest_loan: a_while },
        );
        if scene.holds.reservations.len() > MAX_RESERVATIONS {
            let last = scene
                .holds
                .reservations
                .iter()
                .max_by_key(|(seq, it)| (it.rank(scene.order), **seq))
                .map(|(seq, _)| *seq);
            last.into_iter().for_each(|last| self.forget(last, scene.holds, scene.nodes));
        }
    }

    pub fn check_invariants(&self, holds: &Holds, is_queued: impl Fn(&Seq) -> bool) {
        assert!(holds.reservations.len() <= MAX_RESERVATIONS && self.overdue.keys().all(is_queued));
        let holding = self.overdue.iter().filter(|(_, overdue)| overdue.held_since.is_some());
        assert!(holding.map(|(seq, _)| seq).eq(holds.reservations.keys()));
    }
}

impl Scene<'_> {
    fn forecaster(&self, overdue: &Overdue) -> Forecaster<'_> {
        Forecaster { fleet: self.fleet, nodes: self.nodes, lasting_since: overdue.lasting_since, now: self.order.now }
    }

    fn has_run_as_large_as(&self, shape: &RunShape, nodes: &BTreeMap<NodeId, u32>) -> bool {
        let mut leases =
            nodes.keys().take(1).filter_map(|node| self.fleet.get(node)).flat_map(|it| it.wanted().values());
        leases
            .any(|it| it.shape.replicas >= shape.replicas && it.shape.demand.resources.covers(&shape.demand.resources))
    }

    /// If not, nor is there for any later head of the lane that has no reservation yet.
    fn has_space_for(&self, seq: Seq, lane: &Lane) -> bool {
        let all = || self.holds.reservations.iter();
        let place = (self.order.rank(lane), seq);
        all().any(|(other, it)| *other >= seq && it.shape.lane == *lane)
            || (all().filter(|(_, it)| it.shape.lane == *lane).count() < MAX_RESERVATIONS_OF_A_LANE
                && all().filter(|(other, it)| (it.rank(self.order), **other) < place).count() < MAX_RESERVATIONS)
    }

    /// Its nodes are swept again, since who may use them has changed.
    fn reserve(&mut self, seq: Seq, reservation: Reservation) {
        release(seq, self.holds, self.nodes);
        self.holds.reservations.insert(seq, Arc::new(reservation));
    }
}

fn release(seq: Seq, holds: &mut Holds, nodes: &mut CapacityIndex) {
    if let Some(reservation) = holds.reservations.remove(&seq) {
        nodes.mark_grown(reservation.nodes.keys().copied());
    }
}
