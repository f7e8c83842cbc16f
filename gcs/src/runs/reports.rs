//! What a node's report, or its failure to give one, means for the runs on it.

use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, RunId, text};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{Goal, HeldLease};

use super::ending::Ending;
use super::leases::{Holder, Lease, Part};
use super::{Alarm, Runs, Turn};
use crate::machine::Transition;
use crate::nodes::reports::Report;

/// A node that refuses what its report had available is left alone for this long.
const COOLDOWN: Duration = Duration::from_secs(1);

impl Runs {
    /// A report that is not newer than the last changes nothing.
    pub fn on_report(&mut self, node: NodeId, report: Arc<Report>, turn: &mut Turn) {
        let Some(leases) = self.fleet.get_mut(&node) else { return };
        let has_other_fault = leases.report.fault != report.fault;
        if !leases.accept(&report) {
            return;
        }
        if has_other_fault {
            log_fault(node, &report.fault, turn);
        }
        report.leases.iter().for_each(|lease| self.on_lease_seen(node, lease, turn));

        // A node that has had our list, and shows nothing of a lease that it should reserve, is not going to.
        let leases = self.fleet.get(&node).expect("it reported");
        if leases.is_up_to_date() {
            let is_ignored = |lease: &Lease| lease.goal == Goal::Reserve && lease.seen == State::Unspecified;
            for holder in leases.holders(is_ignored) {
                self.on_refused(node, holder, turn);
            }
        }
    }

    /// Whether the latest call to the node succeeded. While it has not, the node gets no work.
    pub fn on_contact(&mut self, node: NodeId, is_answering: bool) {
        let Some(leases) = self.fleet.get_mut(&node) else { return };
        leases.is_answering = is_answering;
        if !is_answering {
            self.abandon_reservations_on(node);
        }
    }

    pub(super) fn end_cooldown(&mut self, node: NodeId) {
        if let Some(leases) = self.fleet.get_mut(&node) {
            leases.is_cooling_down = false;
        }
    }

    fn on_lease_seen(&mut self, node: NodeId, held: &HeldLease, turn: &mut Turn) {
        let leases = self.fleet.get_mut(&node).expect("it reported");
        let Some(&Lease { run: id, part, goal, .. }) = leases.wanted().get(&held.id) else { return };
        let is_news = leases.see(held.id, held.state()) < held.state();
        match (held.state(), part) {
            (State::Reserved, Part::Rank(rank)) if is_news && goal == Goal::Reserve => {
                self.on_reserved(id, rank, held.port, turn);
            }
            (State::Reserved, Part::Batch) if goal == Goal::Reserve => self.on_batch_reserved(id, held.id, turn),
            (State::Reserved | State::Unspecified, _) => {}
            _ if goal == Goal::Reserve => self.on_refused(node, Holder { lease: held.id, run: id, part }, turn),
            (State::Running, Part::Rank(_)) => self.on_seen_running(id, &held.message, turn),
            (State::Running, Part::Batch) => {
                self.on_seen_running(id, &held.message, turn);
                self.on_batch_seen(id, held, turn);
            }
            (State::Ended, Part::Batch) => self.on_batch_seen(id, held, turn),
            (State::Ended, Part::Rank(rank)) => {
                let run = self.runs.unfinished(&id);
                let failure = Ending::of_lease(held, &run.replicas()[rank].node_name, run.spec.replicas.map(|_| rank));
                self.on_replica_ended(id, rank, failure, held.used, turn);
            }
        }
    }

    /// `trouble` is empty, or says why the node cannot stop the command.
    fn on_seen_running(&mut self, id: RunId, trouble: &str, turn: &mut Turn) {
        let run = self.runs.unfinished(&id);
        let is_new_trouble = !trouble.is_empty() && !run.is_stuck;
        if run.is_unconfirmed {
            self.runs.update(&id, |run| run.is_unconfirmed = false);
        }
        if is_new_trouble {
            self.change(id, turn, |run, _| (run.is_stuck, run.message) = (true, text::clipped(trouble, 512).into()));
        }
    }

    fn on_refused(&mut self, node: NodeId, holder: Holder, turn: &Turn) {
        self.abandon_lease(holder);
        let leases = self.fleet.get_mut(&node).expect("it reported");
        if !leases.is_cooling_down {
            leases.is_cooling_down = true;
            self.alarms.set(turn.now + COOLDOWN, Alarm::EndCooldown(node));
        }
    }
}

fn log_fault(node: NodeId, fault: &str, turn: &mut Turn) {
    let name = turn.membership.get(&node).map(|member| member.name.clone()).unwrap_or_default();
    let (state, cause) = if fault.is_empty() { ("alive", "it takes work again") } else { ("faulty", fault) };
    let is_failure = !fault.is_empty();
    turn.log("node", || Transition {
        id: node.to_string(),
        name,
        state: state.into(),
        cause: cause.into(),
        owner: None,
        is_failure,
    });
}
