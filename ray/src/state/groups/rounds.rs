//! The two-phase commit of a group's missing bundles.
//!
//! Every node prepares; the choice is then stored, as PREPARED; every node commits. Before the choice is stored a
//! round is simply given up, and after it the round is seen through, across a restart if need be.
//!
//! The invariant: whatever a raylet may hold for a group is in the group's record, or in its current round, or has a
//! call in flight whose end leads to its being freed. Rounds are numbered, so an answer that outlives its round is
//! recognised. While such a call is in flight the group is not placed on that node again, since the raylet could not
//! tell the old bundles from the new.

use std::time::Duration;

use muster_common::time::backoff;
use muster_proto::ray::Bundle;
use muster_proto::ray::placement_group_stats::SchedulingState;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;

use super::group::BundlesByNode;
use super::progress::Progress;
use super::{Groups, Step};
use crate::ids::{GroupId, NodeId, under};
use crate::state::calls::{PROMPT_ANSWER, Rpc};
use crate::state::step::{Effect, Event};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(300);

/// The outcome of asking a node to prepare.
#[derive(Clone, Copy, PartialEq)]
pub enum Prepared {
    Yes,
    No,
    /// The call failed, and its round is over.
    Unknown,
}

impl Groups {
    pub fn awaits(&self, id: &GroupId, round: u64, node: &NodeId) -> bool {
        self.scheduling.get(id).is_some_and(|scheduling| scheduling.progress.awaits(round, node))
    }

    pub(super) fn prepare(&mut self, id: GroupId, bundles: BundlesByNode, step: &mut Step) {
        let round = self.next_round();
        // It doubles, so that a group is placed in the end even if every raylet is slow.
        let timeout = backoff(PROMPT_ANSWER, self.scheduling[&id].timeouts, LONGEST_TIMEOUT);
        let group = self.table.get(&id).expect("a queued group is live");
        for (node, indexes) in &bundles {
            for index in indexes {
                self.capacities.hold(*node, id, &group.record.bundles[*index], &group.demands[*index].resources);
            }
            self.by_node.insert((*node, id));
            *self.open_calls.entry((id, *node)).or_default() += 1;
            step.call(*node, Rpc::Prepare { group: id, round, bundles: group.bundles(indexes, *node), timeout });
        }
        self.set_progress(id, Progress::Preparing { round, unanswered: bundles.keys().copied().collect(), bundles });
    }

    pub fn on_prepared(
        &mut self,
        id: GroupId,
        round: u64,
        node: NodeId,
        bundles: Vec<Bundle>,
        outcome: Prepared,
        step: &mut Step,
    ) {
        let is_current = self.awaits(&id, round, &node);
        match outcome {
            Prepared::Yes if is_current => {
                if self.scheduling_mut(&id).progress.note_answer(&node) {
                    self.store_choice(id, step);
                }
            }
            Prepared::No if is_current => {
                self.interrupt(id, Some(node), step);
                self.back_off(id, step);
            }
            Prepared::No => {}
            Prepared::Yes | Prepared::Unknown => self.free_bundles(id, node, bundles, step),
        }
        self.on_call_ended(id, node);
    }

    /// The group tries other nodes, unless it has bundles on this one, whose workers giving up would kill.
    pub fn on_prepare_overdue(&mut self, id: GroupId, round: u64, node: NodeId, step: &mut Step) {
        if self.awaits(&id, round, &node) && !self.group(&id).placed().contains_key(&node) {
            let timeouts = &mut self.scheduling_mut(&id).timeouts;
            *timeouts = timeouts.saturating_add(1);
            self.interrupt(id, None, step);
            self.enqueue(id);
        }
    }

    /// For bundles that the record has. Committing one twice is harmless.
    pub(super) fn commit(&mut self, id: GroupId, bundles: BundlesByNode, step: &mut Step) {
        let round = self.next_round();
        for (node, indexes) in &bundles {
            step.call(*node, Rpc::Commit { group: id, round, bundles: self.group(&id).bundles(indexes, *node) });
        }
        self.set_progress(id, Progress::Committing { round, unanswered: bundles.into_keys().collect() });
    }

    pub fn on_committed(&mut self, id: GroupId, round: u64, node: NodeId, step: &mut Step) {
        if self.awaits(&id, round, &node) && self.scheduling_mut(&id).progress.note_answer(&node) {
            self.conclude(id, step);
        }
    }

    /// With no call awaited: the group is ready, or goes back for the bundles that it lacks.
    pub(super) fn conclude(&mut self, id: GroupId, step: &mut Step) {
        self.set_progress(id, Progress::Idle);
        if !self.group(&id).is_whole() {
            self.set_scheduling_state(id, SchedulingState::Queued);
            self.set_state(id, GroupState::Rescheduling, "some of its bundles have no node", step);
            return self.enqueue(id);
        }
        let scheduling = self.scheduling_mut(&id);
        (scheduling.refusals, scheduling.timeouts) = (0, 0);
        self.set_scheduling_state(id, SchedulingState::Finished);
        let group = self.group_mut(&id);
        group.record.placement_group_final_bundle_placement_timestamp_ms = step.now.unix_ms() as i64;
        let microseconds_since = |unix_ns| step.now.unix_ns().saturating_sub(unix_ns) / 1000;
        let stats = group.stats_mut();
        stats.scheduling_latency_us = microseconds_since(stats.scheduling_started_time_ns);
        stats.end_to_end_creation_latency_us = microseconds_since(stats.creation_request_received_ns);
        self.set_state(id, GroupState::Created, "all of its nodes have committed", step);
        step.emit(Effect::GroupSettled { group: id, is_ready: true });
        step.raise(Event::GroupReady(id));
    }

    /// Takes the group out of the queue, its back-off or its round. `refuser` holds nothing of that round.
    pub(super) fn interrupt(&mut self, id: GroupId, refuser: Option<NodeId>, step: &mut Step) {
        match self.set_progress(id, Progress::Idle) {
            Progress::Queued { seq, shape, .. } => {
                self.queue.remove(seq, &shape);
                self.unjudged.remove(&id);
            }
            Progress::BackingOff(until) => self.retries.cancel(until, id),
            Progress::Preparing { bundles, .. } => self.undo_prepares(id, bundles, refuser, step),
            Progress::Committing { .. } | Progress::Idle => {}
        }
    }

    pub(super) fn free_bundles(&mut self, id: GroupId, node: NodeId, bundles: Vec<Bundle>, step: &mut Step) {
        if step.is_alive(&node) {
            *self.open_calls.entry((id, node)).or_default() += 1;
            step.call(node, Rpc::RemoveBundles { group: id, bundles });
        }
    }

    pub fn on_bundles_removed(&mut self, id: GroupId, node: NodeId, bundles: &[Bundle]) {
        self.capacities.release(node, id, bundles);
        self.on_call_ended(id, node);
    }

    /// Only the node's own bundles are lost.
    pub fn on_node_died(&mut self, node: NodeId, step: &mut Step) {
        self.capacities.remove_node(&node);
        let cause = format!("node {node:.12} has died, with some of its bundles");
        for id in under(&self.by_node, node) {
            self.by_node.remove(&(node, id));
            if self.group(&id).record.state() != GroupState::Pending {
                self.group_mut(&id).unplace(|host| host == node);
                // Even in the middle of committing: stock aborts on a stored group that is PREPARED and not whole.
                self.set_state(id, GroupState::Rescheduling, &cause, step);
            }
            match self.progress(&id) {
                Progress::Committing { round, .. } => self.on_committed(id, *round, node, step),
                Progress::Preparing { bundles, .. } if !bundles.contains_key(&node) => {}
                _ => {
                    self.interrupt(id, None, step);
                    self.set_scheduling_state(id, SchedulingState::Queued);
                    self.enqueue(id);
                }
            }
        }
    }

    /// Every node has prepared, so the round passes its point of no return.
    fn store_choice(&mut self, id: GroupId, step: &mut Step) {
        let Progress::Preparing { bundles, .. } = self.set_progress(id, Progress::Idle) else {
            unreachable!("only the first phase awaits a prepare")
        };
        let group = self.group_mut(&id);
        for (node, indexes) in &bundles {
            indexes.iter().for_each(|index| group.record.bundles[*index].node_id = node.bytes());
        }
        if group.is_whole() {
            self.set_state(id, GroupState::Prepared, "all of its nodes have prepared", step);
        }
        self.set_scheduling_state(id, SchedulingState::SchedulingStarted);
        self.commit(id, bundles, step);
    }

    fn undo_prepares(&mut self, id: GroupId, prepared: BundlesByNode, refuser: Option<NodeId>, step: &mut Step) {
        let placed = self.group(&id).placed();
        for (node, indexes) in prepared {
            if !placed.contains_key(&node) {
                self.by_node.remove(&(node, id));
            }
            let bundles = self.group(&id).bundles(&indexes, node);
            if refuser == Some(node) {
                self.capacities.release(node, id, &bundles);
            } else {
                self.free_bundles(id, node, bundles, step);
            }
        }
    }

    fn back_off(&mut self, id: GroupId, step: &Step) {
        let refusals = &mut self.scheduling_mut(&id).refusals;
        let delay = backoff(FIRST_BACKOFF, *refusals, LONGEST_BACKOFF);
        *refusals = refusals.saturating_add(1);
        self.set_progress(id, Progress::BackingOff(step.now + delay));
        self.retries.set(step.now + delay, id);

        let (stats, delay_ms) = (self.group(&id).stats(), delay.as_secs_f64() * 1e3);
        if stats.scheduling_state() != SchedulingState::NoResources || stats.highest_retry_delay_ms < delay_ms {
            self.set_scheduling_state(id, SchedulingState::NoResources);
            self.group_mut(&id).stats_mut().highest_retry_delay_ms = stats.highest_retry_delay_ms.max(delay_ms);
        }
    }

    fn next_round(&mut self) -> u64 {
        self.last_round += 1;
        self.last_round
    }

    fn on_call_ended(&mut self, id: GroupId, node: NodeId) {
        let calls = self.open_calls.get_mut(&(id, node)).expect("the call was counted");
        *calls -= 1;
        if *calls == 0 {
            self.open_calls.remove(&(id, node));
            self.capacities.index.mark_grown([node]);
        }
    }
}
