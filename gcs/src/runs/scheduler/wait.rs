//! Why one run still waits: what is ahead of it, what holds the resources, and when it should start.

use std::cell::Cell;
use std::cmp::Ordering;
use std::sync::Arc;

use muster_common::{NodeId, RunId, Time, text};
use muster_proto::v1::{Explanation, Verdict};

use super::Scheduler;
use super::forecast::{Forecaster, Search};
use super::holds::{Contender, Holder, Holds};
use super::order::{Order, Rank};
use crate::nodes::Members;
use crate::placement::{Available, CapacityIndex, Seq};
use crate::runs::accounts::{Amounts, Usage};
use crate::runs::fleet::Fleet;
use crate::runs::spec::RunShape;

/// These two bound the time under the lock.
const MOST_COUNTED: usize = 20_000;
const LOOKS_FOR_FORECAST: usize = 4096;

/// It is quick to copy under the lock, and can be explained at leisure.
pub struct Wait {
    seq: Seq,
    shape: Arc<RunShape>,
    rank: Rank,
    usage: (Usage, Amounts),
    now: Time,
    nodes: CapacityIndex,
    holds: Holds,
    ahead: usize,
    is_count_whole: bool,
    first: Option<(RunId, Precedence)>,
    has_let_go: bool,
    /// When time limits free enough, if it has no reservation and the fleet is small enough to tell.
    room_at: Option<Time>,
}

#[derive(Clone, Copy)]
enum Precedence {
    Priority,
    Share,
    Arrival,
    Reservation,
}

impl Scheduler {
    pub fn wait_of(&self, seq: Seq, shape: &Arc<RunShape>, fleet: &Fleet, now: Time) -> Wait {
        let order = self.order(fleet, now);
        let rank = self.holds.reservations.get(&seq).map_or(order.rank(&shape.lane), |own| own.rank(order));
        let (mut ahead, mut countable, mut first) = (0, MOST_COUNTED, None);
        for lane in self.queue.lanes() {
            let (waiting, its_rank) = (self.queue.waiting(lane).expect("it was listed"), order.rank(lane));
            let (count, precedence) = match its_rank.cmp(&rank) {
                Ordering::Greater => continue,
                Ordering::Less if lane.priority > shape.lane.priority => (waiting.len(), Precedence::Priority),
                Ordering::Less => (waiting.len(), Precedence::Share),
                Ordering::Equal => {
                    let earlier = waiting.range(..seq).take(countable).count();
                    countable -= earlier;
                    (earlier, Precedence::Arrival)
                }
            };
            ahead += count;
            let (head, run) = waiting.first_key_value().expect("no lane is empty");
            if count > 0 && first.is_none_or(|(place, _)| (its_rank, *head) < place) {
                first = Some(((its_rank, *head), (*run, precedence)));
            }
        }
        for (other, reservation) in self.holds.reservations.iter().filter(|(other, _)| **other != seq) {
            let [place, in_lane] =
                [reservation.rank(order), order.rank(&reservation.shape.lane)].map(|it| (it, *other));
            ahead += usize::from(place < (rank, seq) && in_lane > (rank, seq));
            if place < first.map_or((rank, seq), |(place, _)| place) {
                first = Some((place, (reservation.run, Precedence::Reservation)));
            }
        }
        let forecaster = Forecaster { fleet, nodes: &self.nodes, lasting_since: None, now };
        let mut search = Search::new(shape.clone());
        let is_known =
            !self.holds.reservations.contains_key(&seq) && search.advance(forecaster, &mut { LOOKS_FOR_FORECAST });
        Wait {
            seq,
            shape: shape.clone(),
            rank,
            usage: (order.usage.clone(), order.fleet),
            now,
            nodes: self.nodes.snapshot(),
            holds: self.holds.clone(),
            ahead,
            is_count_whole: countable > 0,
            first: first.map(|(_, first)| first),
            has_let_go: self.review.has_let_go(seq),
            room_at: search.choose().filter(|_| is_known).and_then(|nodes| forecaster.start(shape, &nodes)),
        }
    }
}

impl Wait {
    /// `name` says which run an id is.
    pub fn explain(&self, members: &Members, name: impl Fn(RunId) -> String) -> Explanation {
        let contender = Contender { seq: self.seq, shape: &self.shape, rank: self.rank, order: self.order() };
        let holder = Cell::new(None);
        let veto = |node: &NodeId, available: &Available| {
            let found =
                self.nodes.get(node).and_then(|capacity| self.holds.holder(&contender, node, capacity, available));
            found.map(|found| holder.set(Some(found))).is_some()
        };
        let mut why = self.nodes.explain(&self.shape.request(&veto), members);
        why.place = self.ahead as u64 + 1;
        if why.verdict() != Verdict::Busy {
            return why;
        }
        let mut remarks = vec![std::mem::take(&mut why.summary)];
        match holder.take() {
            Some(Holder::Run(run)) => {
                why.held_for = run.to_string();
                remarks.push(format!(
                    "what is free is held for {}, and a --time-limit that ends in time may use it",
                    name(run)
                ));
            }
            Some(Holder::GpuWork) => remarks.push("what is free is held for work that needs that node's GPUs".into()),
            None => {}
        }
        if let Some((first, precedence)) = self.first {
            why.first_in_line = first.to_string();
            let reason = match precedence {
                Precedence::Priority => "has a higher priority",
                Precedence::Share => "is of an owner who has lately had less",
                Precedence::Arrival => "came earlier",
                Precedence::Reservation => "has waited long enough for a reservation",
            };
            let at_least = if self.is_count_whole { "" } else { "at least " };
            remarks.push(format!(
                "it is behind {at_least}{}, and first is {}, which {reason}",
                text::count(self.ahead, "run"),
                name(first)
            ));
        }
        remarks.extend(self.outlook(&mut why.starts_by_at_ms));
        Explanation { summary: remarks.join("; "), ..why }
    }

    fn order(&self) -> Order<'_> {
        Order { usage: &self.usage.0, fleet: self.usage.1, now: self.now }
    }

    fn outlook(&self, starts_by_at_ms: &mut u64) -> Option<String> {
        let within = |time: Time| text::span(std::time::Duration::from_secs((time - self.now).as_secs() + 1));
        let Some(own) = self.holds.reservations.get(&self.seq) else {
            return match self.room_at {
                Some(time) if time != Time::NEVER && self.ahead == 0 => {
                    Some(format!("time limits free enough within {}, unless other work takes it first", within(time)))
                }
                _ if self.has_let_go => {
                    Some("it holds no node idle, since long runs with no time limit are in its way".into())
                }
                _ => None,
            };
        };
        let reserved = format!("it has a reservation on {}", text::count(own.nodes.len(), "node"));
        let is_shared = self.holds.reservations.iter().any(|(seq, other)| {
            (other.rank(self.order()), *seq) < (own.rank(self.order()), self.seq)
                && own.nodes.keys().any(|it| other.nodes.contains_key(it))
        });
        Some(match own.start {
            _ if is_shared || (self.ahead > 0 && !own.is_large) => {
                format!("{reserved}, but another run may get there first")
            }
            Time::NEVER => format!("{reserved}, where a run with no time limit is in its way"),
            start => {
                *starts_by_at_ms = start.max(self.now).unix_ms();
                format!("{reserved}, and should start within {}", within(start))
            }
        })
    }
}
