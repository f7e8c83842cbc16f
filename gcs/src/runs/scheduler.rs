//! Which waiting run goes where, and why the others still wait.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{RunId, Time, text};
use muster_proto::v1::Explanation;

use super::backfill::{Backfill, Reservations};
use super::spec::RunShape;
use crate::nodes::Members;
use crate::placement::{Assignment, Basis, CapacityIndex, Pass, Queue, Request, Seq};

/// Counting the runs ahead of one takes time under the lock.
const MOST_COUNTED: usize = 1000;

pub struct Scheduler {
    pub nodes: CapacityIndex,
    queue: Queue<RunId, RunShape>,
    backfill: Backfill,
}

impl Scheduler {
    pub fn new(overtake_for: Duration) -> Self {
        Self { nodes: CapacityIndex::default(), queue: Queue::default(), backfill: Backfill::new(overtake_for) }
    }

    /// Returns the queue's own copy of the shape, for the run to share.
    pub fn enqueue(&mut self, seq: Seq, run: RunId, shape: &Arc<RunShape>) -> Arc<RunShape> {
        self.queue.push(seq, run, shape)
    }

    pub fn dequeue(&mut self, seq: Seq, shape: &Arc<RunShape>) {
        self.queue.remove(seq, shape);
        self.backfill.forget(seq, &mut self.nodes);
    }

    /// The first of each shape, oldest first.
    pub fn heads(&self) -> impl Iterator<Item = RunId> {
        self.queue.heads(0).map(|(_, run, _)| run)
    }

    pub fn next_time(&self) -> Time {
        if self.queue.has_work(&self.nodes) {
            Time::default()
        } else if self.queue.is_empty() {
            Time::NEVER
        } else {
            self.backfill.next_step_at
        }
    }

    pub fn review_reservations(&mut self, queued_at: impl Fn(&RunId) -> Time, now: Time) {
        self.backfill.review(&self.queue, &mut self.nodes, queued_at, now);
    }

    /// Takes the next run that fits out of the queue, and its resources out of its nodes.
    pub fn place_next(&mut self, pass: &mut Pass) -> Option<(RunId, Vec<Assignment>)> {
        loop {
            let candidate = self.queue.next_candidate(&mut self.nodes, pass)?;
            let shape = &candidate.shape;
            let assignments = {
                let veto = self.backfill.reservations.veto_for(candidate.seq);
                let request = Request { preferred: candidate.grown, ..shape.request(&veto) };
                if candidate.grown.is_some_and(|node| !self.nodes.admits(node, &shape.demand, &request)) {
                    continue;
                }
                self.nodes.place(&request, Basis::Free)
            };
            let Some(assignments) = assignments else { continue };
            for Assignment { node, gpus } in &assignments {
                self.nodes.take(*node, &shape.demand.resources, gpus);
            }
            self.queue.take(&candidate);
            self.backfill.forget(candidate.seq, &mut self.nodes);
            return Some((candidate.id, assignments));
        }
    }

    pub fn wait_of(&self, seq: Seq, shape: &Arc<RunShape>) -> Wait {
        Wait {
            seq,
            shape: shape.clone(),
            nodes: self.nodes.snapshot(),
            reservations: self.backfill.reservations.clone(),
            ahead: self.queue.ahead_of(seq, shape, MOST_COUNTED),
        }
    }

    pub fn check_invariants(&self, queued: BTreeMap<Seq, RunId>) {
        self.nodes.check_invariants();
        self.backfill.check_invariants(|seq| queued.contains_key(seq));
        self.queue.check_invariants(queued);
    }
}

/// What one run waits for. It is quick to copy under the lock, and can be explained at leisure.
pub struct Wait {
    seq: Seq,
    shape: Arc<RunShape>,
    nodes: CapacityIndex,
    reservations: Reservations,
    ahead: usize,
}

impl Wait {
    pub fn explain(&self, members: &Members) -> Explanation {
        let mut explanation = self.nodes.explain(&self.shape.request(&self.reservations.veto_for(self.seq)), members);
        if self.ahead > 0 {
            let at_least = if self.ahead == MOST_COUNTED { "at least " } else { "" };
            explanation.summary += &format!("; it is behind {at_least}{} like it", text::count(self.ahead, "run"));
        }
        if let reserved @ 1.. = self.reservations.nodes_reserved_for(self.seq) {
            explanation.summary += &format!("; it has a reservation on {}", text::count(reserved, "node"));
        }
        explanation
    }
}
