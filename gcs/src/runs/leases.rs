//! Wanted and seen, for each node. The GCS sends a node the whole list of leases that it should hold, under a rising
//! number, until a report shows that number. A time-out, a partition and a restart all heal by this one path.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_common::resources::GPU;
use muster_common::time::backoff;
use muster_common::{Gpus, NodeId, RunId, text};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{HeldLease, MAX_LEASES, RunState, Sequence, SetLeasesRequest};

use super::lifecycle::Ending;
use super::run::Stage;
use super::{Alarm, Effect, Run, Runs, Turn};
use crate::nodes::reports::Report;
use crate::placement::{Available, Capacity};

/// A node that refuses what its reports have room for is left alone for this long.
const COOLDOWN: Duration = Duration::from_secs(1);

pub(super) struct Tenancy {
    /// The run and rank of each wanted lease.
    pub leases: BTreeMap<u64, (RunId, usize)>,
    /// Rises whenever what is wanted changes.
    wanted: u64,
    report: Arc<Report>,
    is_calling: bool,
    failed_calls: u32,
    is_cooling_down: bool,
}

impl Tenancy {
    pub fn new(report: Arc<Report>) -> Self {
        Self { leases: BTreeMap::new(), wanted: 0, report, is_calling: false, failed_calls: 0, is_cooling_down: false }
    }

    pub fn runs(&self) -> BTreeSet<RunId> {
        self.leases.values().map(|(run, _)| *run).collect()
    }

    fn is_behind(&self, epoch: u64) -> bool {
        let Sequence { epoch: its_epoch, number } = self.report.applied;
        self.wanted > if its_epoch == epoch { number } else { 0 }
    }
}

impl Runs {
    /// A report that is not newer than the last changes nothing.
    pub fn on_report(&mut self, node: NodeId, report: Arc<Report>, turn: &mut Turn) {
        let Some(tenancy) = self.tenancies.get_mut(&node).filter(|held| report.version > held.report.version) else {
            return;
        };
        tenancy.report = report.clone();
        // Leases from before a restart, which a first list of our own will keep or clear away.
        tenancy.wanted = tenancy.wanted.max(u64::from(!report.leases.is_empty()));
        self.touched.insert(node);
        report.leases.iter().for_each(|lease| self.on_lease_seen(node, lease, turn));

        // A node that has had our list, and shows no reservation for a lease on it, is not going to.
        let tenancy = &self.tenancies[&node];
        let is_unreserved = |(run, rank): &&(RunId, usize)| {
            self.live[run].stage == Stage::Reserving && self.live[run].replicas[*rank].seen != State::Reserved
        };
        if !tenancy.is_behind(self.epoch) {
            for (run, _) in Vec::from_iter(tenancy.leases.values().filter(is_unreserved).copied()) {
                self.on_refused(node, run, turn);
            }
        }
    }

    /// `None` if the call failed, in which case the node may or may not have applied it.
    pub fn on_leases_set(&mut self, node: NodeId, reply: Option<Arc<Report>>, turn: &mut Turn) {
        let Some(tenancy) = self.tenancies.get_mut(&node) else { return };
        tenancy.is_calling = false;
        tenancy.failed_calls = if reply.is_some() { 0 } else { tenancy.failed_calls.saturating_add(1) };
        self.touched.insert(node);
        match reply {
            Some(report) => self.on_report(node, report, turn),
            None => self.abandon_reservations_on(node),
        }
    }

    pub(super) fn abandon_reservations_on(&mut self, node: NodeId) {
        for run in self.tenancies[&node].runs() {
            self.abandon_reservation(run);
        }
    }

    fn on_lease_seen(&mut self, node: NodeId, lease: &HeldLease, turn: &mut Turn) {
        let Some(&(run, rank)) = self.tenancies[&node].leases.get(&lease.id) else { return };
        match lease.state() {
            State::Unspecified => {}
            State::Reserved => self.on_reserved(run, rank, lease.port, turn),
            State::Running => self.live.get_mut(&run).expect("a lease has a run").replicas[rank].seen = State::Running,
            State::Ended if self.live[&run].stage == Stage::Reserving => self.on_refused(node, run, turn),
            State::Ended => {
                let Run { replicas, spec, .. } = &self.live[&run];
                let failure = failure(lease, &replicas[rank].node_name, spec.replicas.map(|_| rank));
                self.on_replica_ended(run, rank, failure, turn);
            }
        }
    }

    fn on_refused(&mut self, node: NodeId, run: RunId, turn: &Turn) {
        self.abandon_reservation(run);
        let tenancy = self.tenancies.get_mut(&node).expect("it reported");
        if !std::mem::replace(&mut tenancy.is_cooling_down, true) {
            self.alarms.set(turn.now + COOLDOWN, Alarm::Reopen(node));
        }
    }

    pub(super) fn reopen(&mut self, node: NodeId) {
        if let Some(tenancy) = self.tenancies.get_mut(&node) {
            tenancy.is_cooling_down = false;
            self.touched.insert(node);
        }
    }

    /// Records that the run wants its leases, or now wants something else of them.
    pub(super) fn book_leases(&mut self, id: RunId) {
        for (rank, replica) in self.live[&id].replicas.iter().enumerate().filter(|(_, replica)| !replica.ended) {
            let tenancy = self.tenancies.get_mut(&replica.node).expect("a node's death ends its replicas");
            tenancy.leases.insert(replica.lease, (id, rank));
            tenancy.wanted += 1;
            self.touched.insert(replica.node);
        }
    }

    pub(super) fn release_lease(&mut self, id: RunId, rank: usize) {
        let replica = &mut self.live.get_mut(&id).expect("a lease has a run").replicas[rank];
        if !std::mem::replace(&mut replica.ended, true) {
            let tenancy = self.tenancies.get_mut(&replica.node).expect("a node's death ends its replicas");
            tenancy.leases.remove(&replica.lease);
            tenancy.wanted += 1;
            self.touched.insert(replica.node);
        }
    }

    /// Brings the scheduler's view of the node up to date, and the node itself if it is behind.
    pub(super) fn reconcile(&mut self, node: NodeId, turn: &mut Turn) {
        let Some(tenancy) = self.tenancies.get_mut(&node) else { return };
        let is_behind = tenancy.is_behind(self.epoch);
        if !is_behind {
            tenancy.failed_calls = 0;
        }
        if is_behind && !std::mem::replace(&mut tenancy.is_calling, true) {
            let request = SetLeasesRequest {
                node_id: node.bytes(),
                sequence: Some(Sequence { epoch: self.epoch, number: tenancy.wanted }),
                leases: tenancy.leases.values().map(|(run, rank)| self.live[run].wanted_lease(*rank)).collect(),
            };
            let retry = |doublings| backoff(Duration::from_millis(50), doublings, Duration::from_secs(1));
            let after = tenancy.failed_calls.checked_sub(1).map_or(Duration::ZERO, retry);
            turn.emit(Effect::SetLeases { node, request, after });
        }
        let draining = turn.membership.is_draining(&node);
        self.pool.set(node, self.capacity(&self.tenancies[&node], draining));
    }

    /// What the node reports as free, less the leases that its report does not count yet. So an old report
    /// cannot erase a reservation.
    fn capacity(&self, tenancy: &Tenancy, draining: bool) -> Capacity {
        let Report { total, available, labels, gpus, leases, .. } = &*tenancy.report;
        let is_open = tenancy.report.version > 0 && tenancy.failed_calls == 0 && !tenancy.is_cooling_down;
        let slots = if is_open { MAX_LEASES.saturating_sub(leases.len()) } else { 0 };
        let mut free = Available { resources: available.clone(), gpus: Some(gpus.clone()), slots };
        let counted = BTreeSet::from_iter(leases.iter().map(|lease| lease.id));
        for (_, (run, rank)) in tenancy.leases.iter().filter(|(lease, _)| !counted.contains(lease)) {
            free.take(&self.live[run].shape.demand.resources, &self.live[run].replicas[*rank].gpus);
        }
        let devices = Gpus::idle((total.get(GPU).as_f64() as usize).min(Gpus::MAX_DEVICES), gpus.slices);
        let total = Available { resources: total.clone(), gpus: Some(devices), slots: MAX_LEASES };
        Capacity { total, free, labels: labels.clone(), draining }
    }
}

/// What an ended lease means for its run. `rank` is given for a gang.
fn failure(lease: &HeldLease, node_name: &str, rank: Option<usize>) -> Option<Ending> {
    let detail = text::clipped(&lease.message, 512);
    let code = match lease.exit_code {
        _ if lease.evicted => return Some(Ending::node_gone(format!("node {node_name} shut down"))),
        None => return Some(Ending::without_code(RunState::Lost, format!("node {node_name} no longer has its lease"))),
        Some(code) => code,
    };
    let message = match rank {
        Some(rank) if detail.is_empty() => format!("rank {rank} exited with {code}"),
        Some(rank) => format!("rank {rank}: {detail}"),
        None => detail.to_owned(),
    };
    (code != 0).then_some(Ending { state: RunState::Failed, exit_code: Some(code), message, is_root_cause: false })
}
