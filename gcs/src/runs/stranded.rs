//! Leases on a node that has been found dead, and may yet come back with them.
//!
//! A raylet that returns joins under a new id, names its old ones, and is handed their leases. Its report then says what
//! became of each. If it stays away for the run's `lost_after` they are given up, by which time the node has paused, by
//! its own clock, whatever may be retried.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::{NodeId, RunId, Time, text};
use muster_proto::v1::RunState;

use super::ending::{Ending, Reason};
use super::leases::{Holder, Part};
use super::run::Stage;
use super::{Alarm, Runs, Turn};

#[derive(Default)]
pub(super) struct Stranded {
    by_run: BTreeMap<(RunId, u64), Wait>,
    by_node: BTreeSet<(NodeId, RunId, u64)>,
}

#[derive(Clone, Copy)]
struct Wait {
    node: NodeId,
    part: Part,
    until: Time,
}

impl Stranded {
    pub fn iter(&self) -> impl Iterator<Item = (NodeId, Holder)> {
        self.by_run.iter().map(|(&(run, lease), wait)| (wait.node, Holder { lease, run, part: wait.part }))
    }

    fn leases_of(&self, run: RunId) -> impl Iterator<Item = u64> {
        self.by_run.range((run, 0)..=(run, u64::MAX)).map(|((_, lease), _)| *lease)
    }

    fn on(&self, node: NodeId) -> Vec<(RunId, u64)> {
        let leases = self.by_node.range((node, RunId::MIN, 0)..=(node, RunId::NIL, u64::MAX));
        leases.map(|(_, run, lease)| (*run, *lease)).collect()
    }
}

impl Runs {
    /// For a lease that has been started, on a node that has just left the fleet.
    pub(super) fn strand(&mut self, node: NodeId, holder: Holder, turn: &mut Turn) {
        self.await_return(node, holder, turn.now);
        let run = self.runs.unfinished(&holder.run);
        if run.out_of_touch.is_empty() {
            let (name, wait) = (self.node_name_of(holder), text::span(run.lost_after));
            let sentence = format!("node {name} is out of touch, and is waited for for up to {wait}");
            self.change(holder.run, turn, |run, _| run.out_of_touch = sentence);
        }
        if self.runs.unfinished(&holder.run).stage == Stage::Stopping(RunState::Failed) {
            let loss = self.loss_of(node, holder, turn).despite(&self.runs.unfinished(&holder.run).message);
            self.stop(holder.run, loss, turn);
        }
        self.hasten(holder.run, turn.now);
    }

    /// A restart of the GCS begins the wait again, since the node could not have come back meanwhile.
    pub(super) fn await_return(&mut self, node: NodeId, Holder { lease, run, part }: Holder, now: Time) {
        let until = now + self.runs.unfinished(&run).lost_after;
        self.stranded.by_run.insert((run, lease), Wait { node, part, until });
        self.stranded.by_node.insert((node, run, lease));
        self.alarms.set(until, Alarm::GiveUp(run, lease));
    }

    /// A run that is being stopped, and will not be tried again, has nothing to wait for.
    pub(super) fn hasten(&mut self, id: RunId, now: Time) {
        let Some(run) = self.runs.get(&id) else { return };
        let Stage::Stopping(state) = run.stage else { return };
        if state == RunState::Lost && run.is_pausable() && run.has_retries_left() {
            return;
        }
        for (&(_, lease), wait) in self.stranded.by_run.range_mut((id, 0)..=(id, u64::MAX)) {
            self.alarms.cancel(wait.until, Alarm::GiveUp(id, lease));
            wait.until = wait.until.min(now);
            self.alarms.set(wait.until, Alarm::GiveUp(id, lease));
        }
    }

    /// When a node goes, a gang's other replicas often fail for that reason alone.
    pub(super) fn blame_a_dead_node(&self, id: RunId, failure: Ending, turn: &Turn) -> Ending {
        let Some(lease) = self.stranded.leases_of(id).next() else { return failure };
        let Wait { node, part, .. } = self.stranded.by_run[&(id, lease)];
        match failure.reason {
            Reason::Exited(_) => self.loss_of(node, Holder { lease, run: id, part }, turn).despite(&failure.message),
            _ => failure,
        }
    }

    pub(super) fn give_up(&mut self, id: RunId, lease: u64, turn: &mut Turn) {
        let (node, holder) = self.end_wait(id, lease);
        let version = self.runs.unfinished(&id).version;
        if self.runs.unfinished(&id).is_cancelled {
            let name = self.node_name_of(holder);
            self.runs.stored(&id).message =
                format!("node {name} is out of touch, and ends its processes if it comes back");
        }
        if !self.runs.unfinished(&id).is_pausable() {
            // It may still be running, so not even a retry that another replica has earned can follow.
            self.runs.update(&id, |run| run.free_retries = 0);
        }
        self.lose(node, holder, turn);
        if self.runs.get(&id).is_some_and(|run| run.version == version && run.out_of_touch.is_empty()) {
            self.change(id, turn, |_, _| ());
        }
    }

    /// For an operator, who knows that the node is not coming back. Returns whether it had any.
    pub fn give_up_on(&mut self, node: NodeId, turn: &mut Turn) -> bool {
        let leases = self.stranded.on(node);
        leases.iter().for_each(|(run, lease)| self.give_up(*run, *lease, turn));
        if !leases.is_empty() {
            turn.membership.mark_removed(&node);
        }
        !leases.is_empty()
    }

    /// Ends the wait for the node's leases, and returns them.
    pub(super) fn reclaim(&mut self, node: NodeId, turn: &mut Turn) -> Vec<Holder> {
        let mut holders = Vec::new();
        for (id, lease) in self.stranded.on(node) {
            holders.push(self.end_wait(id, lease).1);
            if self.runs.unfinished(&id).out_of_touch.is_empty() {
                self.change(id, turn, |_, _| ());
            }
        }
        holders
    }

    /// For a lease whose node is dead, and that is not waited for.
    pub(super) fn lose(&mut self, node: NodeId, holder: Holder, turn: &mut Turn) {
        let loss = self.loss_of(node, holder, turn);
        match holder.part {
            Part::Rank(rank) => self.on_replica_ended(holder.run, rank, Some(loss), None, turn),
            Part::Batch => self.on_batch_lost(holder.run, holder.lease, &loss.message, turn),
        }
    }

    /// The caller announces the change.
    fn end_wait(&mut self, id: RunId, lease: u64) -> (NodeId, Holder) {
        let Wait { node, part, until } = self.stranded.by_run.remove(&(id, lease)).expect("it is stranded");
        self.stranded.by_node.remove(&(node, id, lease));
        self.alarms.cancel(until, Alarm::GiveUp(id, lease));
        if self.stranded.leases_of(id).next().is_none() {
            self.runs.stored(&id).out_of_touch.clear();
        }
        (node, Holder { lease, run: id, part })
    }

    fn loss_of(&self, node: NodeId, holder: Holder, turn: &Turn) -> Ending {
        let death = turn.membership.get(&node).and_then(|member| member.death.as_ref());
        let cause = death.map(|death| format!(": {}", death.message)).unwrap_or_default();
        Ending::new(Reason::NodeGone, format!("node {} is dead{cause}", self.node_name_of(holder)))
    }

    fn node_name_of(&self, Holder { lease, run, part }: Holder) -> &str {
        match part {
            Part::Rank(rank) => &self.runs.unfinished(&run).replicas()[rank].node_name,
            Part::Batch => &self.arrays.batch(run, lease).expect("it has been started").place.node_name,
        }
    }

    pub(super) fn check_stranded(&self) {
        assert!(
            self.stranded
                .by_node
                .iter()
                .copied()
                .eq(BTreeSet::from_iter(self.stranded.iter().map(|(node, it)| (node, it.run, it.lease))))
        );
        let alarms = self.alarms.iter().filter(|(_, alarm)| matches!(alarm, Alarm::GiveUp(..)));
        let waits = self.stranded.by_run.iter().map(|(&(run, lease), wait)| (wait.until, Alarm::GiveUp(run, lease)));
        assert!(alarms.copied().eq(BTreeSet::from_iter(waits)));
        for (id, run) in self.runs.live(..) {
            assert_eq!(run.out_of_touch.is_empty(), self.stranded.leases_of(*id).next().is_none());
        }
    }
}
