//! The two-phase commit of a group's missing bundles.
//!
//! Every node prepares; the choice is then stored, as PREPARED; every node commits. Before the choice is stored a
//! round is simply given up, and after it the round is seen through, across a restart if need be. Rounds are
//! numbered, so an answer that outlives its round is recognised, and whatever it reserved is freed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_common::time::backoff;
use muster_proto::ray::Bundle;
use muster_proto::ray::placement_group_stats::SchedulingState;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;

use super::Groups;
use super::group::{Group, Progress, node_of};
use crate::ids::{GroupId, NodeId, under};
use crate::state::calls::{Ask, call};
use crate::state::{Alarm, Effect, State, Turn};

#[derive(Default)]
pub(super) struct Round {
    number: u64,
    /// The bundles that each node is to prepare. Empty in the second phase, when the record has them.
    preparing: BTreeMap<NodeId, Vec<usize>>,
    unanswered: BTreeSet<NodeId>,
}

impl Group {
    /// Where it has bundles, placed or being prepared.
    pub(super) fn nodes(&self) -> BTreeSet<NodeId> {
        let preparing =
            if let Progress::Reserving(round) = &self.progress { Some(round.preparing.keys()) } else { None };
        self.record.bundles.iter().filter_map(node_of).chain(preparing.into_iter().flatten().copied()).collect()
    }
}

impl Groups {
    pub(in crate::state) fn awaits(&self, id: &GroupId, number: u64, node: &NodeId) -> bool {
        let progress = self.live.get(id).map(|group| &group.progress);
        matches!(progress, Some(Progress::Reserving(round)) if round.number == number && round.unanswered.contains(node))
    }

    /// Crosses the node off, and returns the round if it was the last.
    fn answered(&mut self, id: &GroupId, node: &NodeId) -> Option<Round> {
        let progress = &mut self.get_mut(id).progress;
        let Progress::Reserving(round) = progress else { return None };
        round.unanswered.remove(node);
        let finished = round.unanswered.is_empty().then(|| std::mem::take(round))?;
        *progress = Progress::Idle;
        Some(finished)
    }

    fn next_round(&mut self) -> u64 {
        self.rounds += 1;
        self.rounds
    }

    fn settle(&mut self, id: GroupId, node: NodeId) {
        let calls = self.unsettled.get_mut(&(id, node)).expect("the call was counted");
        *calls -= 1;
        if *calls == 0 {
            self.unsettled.remove(&(id, node));
            self.capacities.pool.mark_grown([node].into_iter());
        }
    }
}

impl State {
    pub(super) fn begin_round(&mut self, id: GroupId, preparing: BTreeMap<NodeId, Vec<usize>>, turn: &mut Turn) {
        self.interrupt(id, None, turn);
        let round = self.groups.next_round();
        let Groups { live, capacities, by_node, unsettled, .. } = &mut self.groups;
        let group = live.get_mut(&id).expect("a waiting group is live");
        for (node, indexes) in &preparing {
            for index in indexes {
                capacities.hold(*node, id, &group.record.bundles[*index], &group.demands[*index].resources);
            }
            by_node.insert((*node, id));
            *unsettled.entry((id, *node)).or_default() += 1;
            call(*node, Ask::Prepare { group: id, round, bundles: group.bundles(indexes, *node) }, turn);
        }
        group.progress =
            Progress::Reserving(Round { number: round, unanswered: preparing.keys().copied().collect(), preparing });
    }

    /// `verdict` is `None` if the call failed, and is no longer worth repeating.
    pub(in crate::state) fn on_prepared(
        &mut self,
        id: GroupId,
        round: u64,
        node: NodeId,
        bundles: Vec<Bundle>,
        verdict: Option<bool>,
        turn: &mut Turn,
    ) {
        if !self.groups.awaits(&id, round, &node) {
            if verdict != Some(false) {
                self.free_bundles(id, node, bundles, turn);
            }
        } else if verdict == Some(false) {
            self.interrupt(id, Some(node), turn);
            let group = self.groups.get_mut(&id);
            let delay = backoff(Duration::from_millis(100), group.refusals, Duration::from_secs(1));
            group.refusals = group.refusals.saturating_add(1);
            group.progress = Progress::BackingOff(turn.now + delay);
            group.stats().highest_retry_delay_ms = delay.as_secs_f64() * 1e3;
            group.stats().set_scheduling_state(SchedulingState::NoResources);
            self.alarms.set(turn.now + delay, Alarm::RetryGroup(id));
        } else if let Some(Round { preparing, .. }) = self.groups.answered(&id, &node) {
            let group = self.groups.get_mut(&id);
            for (node, indexes) in &preparing {
                indexes.iter().for_each(|index| group.record.bundles[*index].node_id = node.bytes());
            }
            group.record.set_state(GroupState::Prepared);
            group.store(id, turn);
            self.commit(id, preparing, turn);
        }
        self.groups.settle(id, node);
    }

    pub(super) fn commit(&mut self, id: GroupId, nodes: BTreeMap<NodeId, Vec<usize>>, turn: &mut Turn) {
        let round = self.groups.next_round();
        let group = self.groups.get_mut(&id);
        for (node, indexes) in &nodes {
            call(*node, Ask::Commit { group: id, round, bundles: group.bundles(indexes, *node) }, turn);
        }
        group.progress = Progress::Reserving(Round {
            number: round,
            preparing: BTreeMap::new(),
            unanswered: nodes.into_keys().collect(),
        });
    }

    pub(in crate::state) fn on_committed(&mut self, id: GroupId, round: u64, node: NodeId, turn: &mut Turn) {
        if self.groups.awaits(&id, round, &node) && self.groups.answered(&id, &node).is_some() {
            self.conclude(id, turn);
        }
    }

    /// With no round under way: the group is ready, or goes back for the bundles that it has lost.
    pub(super) fn conclude(&mut self, id: GroupId, turn: &mut Turn) {
        let group = self.groups.get_mut(&id);
        let is_whole = group.is_whole();
        if is_whole {
            let now_ns = turn.now.unix_ns();
            let stats = group.stats();
            stats.scheduling_latency_us = now_ns.saturating_sub(stats.scheduling_started_time_ns) / 1000;
            stats.end_to_end_creation_latency_us = now_ns.saturating_sub(stats.creation_request_received_ns) / 1000;
            group.refusals = 0;
            group.record.placement_group_final_bundle_placement_timestamp_ms = turn.now.unix_ms() as i64;
            turn.emit(Effect::GroupSettled(id, true));
        }
        group.stats().set_scheduling_state(if is_whole { SchedulingState::Finished } else { SchedulingState::Queued });
        group.record.set_state(if is_whole { GroupState::Created } else { GroupState::Rescheduling });
        group.store(id, turn);
        if !is_whole {
            self.queue_group(id);
        }
    }

    pub(super) fn abort_round(&mut self, id: GroupId, round: Round, refuser: Option<NodeId>, turn: &mut Turn) {
        for (node, indexes) in round.preparing {
            let bundles = self.groups.live[&id].bundles(&indexes, node);
            if !self.groups.live[&id].record.bundles.iter().any(|bundle| node_of(bundle) == Some(node)) {
                self.groups.by_node.remove(&(node, id));
            }
            match refuser {
                Some(refuser) if refuser == node => {
                    bundles.iter().for_each(|bundle| self.groups.capacities.release(node, id, bundle))
                }
                _ => self.free_bundles(id, node, bundles, turn),
            }
        }
    }

    pub(super) fn free_bundles(&mut self, group: GroupId, node: NodeId, bundles: Vec<Bundle>, turn: &mut Turn) {
        if self.is_alive(&node) {
            *self.groups.unsettled.entry((group, node)).or_default() += 1;
            call(node, Ask::RemoveBundles { group, bundles }, turn);
        }
    }

    pub(in crate::state) fn on_bundles_removed(&mut self, id: GroupId, node: NodeId, bundles: &[Bundle]) {
        bundles.iter().for_each(|bundle| self.groups.capacities.release(node, id, bundle));
        self.groups.settle(id, node);
    }

    /// Only the node's own bundles are lost.
    pub(in crate::state) fn groups_lose_node(&mut self, node: NodeId, turn: &mut Turn) {
        self.groups.capacities.close(&node);
        for id in under(&self.groups.by_node, node) {
            self.groups.by_node.remove(&(node, id));
            let group = self.groups.get_mut(&id);
            for bundle in group.record.bundles.iter_mut().filter(|bundle| node_of(bundle) == Some(node)) {
                bundle.node_id.clear();
            }
            match &group.progress {
                Progress::Reserving(Round { number, preparing, .. }) if preparing.is_empty() => {
                    let round = *number;
                    group.store(id, turn);
                    self.on_committed(id, round, node, turn);
                }
                Progress::Reserving(Round { preparing, .. }) if !preparing.contains_key(&node) => group.store(id, turn),
                _ => {
                    let is_new = group.record.state() == GroupState::Pending;
                    self.interrupt(id, None, turn);
                    if is_new { self.queue_group(id) } else { self.conclude(id, turn) }
                }
            }
        }
    }
}
