//! Choosing nodes for the groups that wait. They wait in the core's queue, and reserve nothing while they do, so one
//! that does not fit holds up none of another shape.

use std::sync::Arc;

use muster_common::Time;
use muster_gcs::placement::{Basis, Candidate, Pass, Seq};
use muster_proto::ray::placement_group_stats::SchedulingState;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;

use super::group::BundlesByNode;
use super::plan::{GroupShape, Placement};
use super::progress::Progress;
use super::views::NodeFlags;
use super::{Groups, Step};
use crate::ids::{GroupId, NodeId};
use crate::state::nodes::Readiness;
use crate::state::step::ITEMS_PER_TURN;

/// New groups are numbered from here, so those that have lost bundles go before them.
const FIRST_NEW: Seq = 1 << 62;

impl Groups {
    /// For a group with nothing under way.
    pub(super) fn enqueue(&mut self, id: GroupId) {
        let group = self.group(&id);
        let is_new = group.record.state() == GroupState::Pending;
        let seq = self.scheduling[&id].arrival + if is_new { FIRST_NEW } else { 0 };
        let has_open_calls = self.open_calls.range((id, NodeId::MIN)..=(id, NodeId::NIL)).next().is_some();
        let has_past = !is_new || has_open_calls;
        let shape = Arc::new(group.shape(has_past.then_some(id)));
        let shape = self.queue.push(seq, id, &shape);
        self.unjudged.insert(id);
        self.set_progress(id, Progress::Queued { seq, shape, infeasible_in: None });
    }

    pub(super) fn may_place(&self) -> bool {
        let has_news = self.capacities.is_stale() || self.queue.has_work(&self.capacities.index);
        !self.queue.is_empty() && (has_news || !self.unjudged.is_empty())
    }

    pub(super) fn end_backoffs(&mut self, now: Time) {
        for _ in 0..ITEMS_PER_TURN {
            let Some(id) = self.retries.pop_due(now) else { break };
            self.enqueue(id);
        }
    }

    pub(super) fn place_queued(&mut self, step: &mut Step) {
        if !self.may_place() {
            return;
        }
        let is_up_to_date = self.capacities.refresh(|node| NodeFlags {
            is_ready: step.others.nodes.readiness(node) == Readiness::Ready,
            is_draining: step.membership.is_draining(node),
        });
        if !is_up_to_date {
            return;
        }
        let mut pass = Pass::default();
        while let Some(candidate) = self.queue.next_candidate(&mut self.capacities.index, &mut pass, |()| ()) {
            self.try_to_place(&candidate, step);
        }
        if !self.queue.has_work(&self.capacities.index) {
            for _ in 0..ITEMS_PER_TURN {
                let Some(id) = self.unjudged.pop_first() else { break };
                self.judge(id);
            }
        }
    }

    /// Stores the state, along with the tries that have been made since the last time.
    pub(super) fn set_scheduling_state(&mut self, id: GroupId, state: SchedulingState) {
        let scheduling = self.scheduling_mut(&id);
        let (attempts, last_attempt_at) =
            (std::mem::take(&mut scheduling.uncounted_attempts), scheduling.last_attempt_at);
        let stats = self.group_mut(&id).stats_mut();
        stats.set_scheduling_state(state);
        stats.scheduling_attempt = stats.scheduling_attempt.saturating_add(attempts);
        if let Some(at) = last_attempt_at {
            stats.scheduling_started_time_ns = at.unix_ns();
        }
    }

    fn try_to_place(&mut self, candidate: &Candidate<GroupId, GroupShape>, step: &mut Step) {
        let id = candidate.id;
        let generation = Some(self.capacities.index.generation);
        if matches!(self.progress(&id), Progress::Queued { infeasible_in, .. } if *infeasible_in == generation) {
            return;
        }
        let scheduling = self.scheduling_mut(&id);
        scheduling.uncounted_attempts = scheduling.uncounted_attempts.saturating_add(1);
        scheduling.last_attempt_at = Some(step.now);

        let group = self.group(&id);
        let has_open_call = |node: &NodeId, _: &_| self.open_calls.contains_key(&(id, *node));
        let Some(Placement { assignments, topology_value }) =
            group.place(&self.capacities.index, Basis::Free, candidate.grown, &has_open_call)
        else {
            if group.stats().scheduling_state() == SchedulingState::Infeasible {
                self.unjudged.insert(id);
            }
            return;
        };

        let mut bundles = BundlesByNode::new();
        for (index, assignment) in group.unplaced().zip(assignments) {
            bundles.entry(assignment.node).or_default().push(index);
        }
        // Undoing a prepare makes a raylet kill all of the group's workers, whichever bundles they are in. So a node
        // that has surviving bundles gets a round of its own, which never needs undoing.
        if let Some(host) = group.placed().into_keys().find(|host| bundles.contains_key(host)) {
            bundles.retain(|node, _| *node == host);
        }
        if let (Some(label), Some(value)) = (group.topology_label().cloned(), topology_value) {
            self.group_mut(&id).record.topology_assignments.insert(label, value);
        }
        self.queue.take(candidate);
        self.unjudged.remove(&id);
        self.prepare(id, bundles, step);
    }

    /// Has the record of a group that does not fit say whether it ever could.
    fn judge(&mut self, id: GroupId) {
        let is_feasible = self.group(&id).fits(&self.capacities.index, Basis::Total);
        let generation = self.capacities.index.generation;
        if let Progress::Queued { infeasible_in, .. } = &mut self.scheduling_mut(&id).progress {
            *infeasible_in = (!is_feasible).then_some(generation);
        }
        let state = if is_feasible { SchedulingState::NoResources } else { SchedulingState::Infeasible };
        if self.group(&id).stats().scheduling_state() != state {
            self.set_scheduling_state(id, state);
        }
    }
}
