//! Wanted and seen, for one node.
//!
//! The GCS sends the whole list of leases that the node should hold, under a rising number, until a report shows that
//! number. The node ends what is not listed. A time-out, a partition and a restart all heal by this one path.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_common::resources::GPU;
use muster_common::{Gpus, NodeId, Resources, Time, time};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{Goal, Gpu, Launch, MAX_LEASES, Sequence, SetLeasesRequest, WantedLease};
use prost::Message;

use super::lease::{Lease, LeaseRef};
use crate::nodes::reports::Report;
use crate::nodes::{Maintenance, NodeEntry};
use crate::placement::{Available, Capacity};
use crate::runs::run::{NAME_LABEL, OLD_RAYLET};

/// A list takes no further launch once it has this much. The rest follow, so a slow link makes steady progress.
const LAUNCH_BYTES_PER_LIST: usize = 256 << 10;

pub struct NodeLeases {
    pub name: String,
    /// When it joined.
    pub offered: Resources,
    /// As the membership has it.
    pub maintenance: Maintenance,
    wanted: BTreeMap<u64, Lease>,
    report: Arc<Report>,
    /// Of this start of the GCS.
    epoch: u64,
    /// Rises whenever what is wanted changes.
    version: u64,
    sent_version: u64,
    /// The last list left out launches.
    owes_launches: bool,
    /// False from a failed call until one succeeds.
    pub is_answering: bool,
    /// It has refused what its report said was available.
    pub is_cooling_down: bool,
    obstructed_since: Option<Time>,
}

impl NodeLeases {
    pub fn new(entry: &NodeEntry, epoch: u64) -> Self {
        Self {
            name: entry.name.clone(),
            offered: entry.total.clone(),
            maintenance: entry.maintenance.clone(),
            wanted: BTreeMap::new(),
            report: entry.unheard().into(),
            epoch,
            version: 0,
            sent_version: 0,
            owes_launches: false,
            is_answering: true,
            is_cooling_down: false,
            obstructed_since: None,
        }
    }

    pub fn wanted(&self) -> &BTreeMap<u64, Lease> {
        &self.wanted
    }

    pub fn into_wanted(self) -> BTreeMap<u64, Lease> {
        self.wanted
    }

    /// A copy, for a caller that changes the leases as it goes through them.
    pub fn select(&self, is_meant: impl Fn(&Lease) -> bool) -> Vec<LeaseRef> {
        self.wanted.values().filter(|lease| is_meant(lease)).map(Lease::reference).collect()
    }

    /// Why it says that it takes no work. Empty if it takes some.
    pub fn fault(&self) -> &str {
        &self.report.fault
    }

    pub fn takes_work(&self) -> bool {
        self.report.version > 0 && self.fault().is_empty() && self.is_answering && !self.is_cooling_down
    }

    /// Since when it has taken no work, or has had a process that nobody wants. No time limit says when that will end.
    pub fn obstructed_since(&self) -> Option<Time> {
        self.obstructed_since
    }

    pub fn devices(&self) -> &[Gpu] {
        &self.report.devices
    }

    /// Those that are unhealthy or drained.
    pub fn gpus_set_aside(&self) -> Vec<u32> {
        self.gpus_where(|gpu| !gpu.fault.is_empty() || self.maintenance.why_drained(gpu).is_some())
    }

    /// Ends each turn in which it has changed.
    pub fn note_time(&mut self, now: Time) {
        let is_up_to_date = self.is_up_to_date();
        for lease in self.wanted.values_mut() {
            lease.stopping_since = lease.stopping_since.or((lease.goal == Goal::Stop).then_some(now));
            lease.is_inherited &= !is_up_to_date;
        }
        let mut held = self.report.leases.iter();
        let has_unwanted = held.any(|held| held.state() != State::Ended && !self.wanted.contains_key(&held.id));
        let is_obstructed = has_unwanted || !self.takes_work();
        self.obstructed_since = is_obstructed.then(|| self.obstructed_since.unwrap_or(now));
    }

    pub fn want(&mut self, lease: Lease) {
        self.wanted.insert(lease.id, lease);
        self.version += 1;
    }

    /// The node is sent the lease again.
    pub fn change(&mut self, id: u64) -> Option<&mut Lease> {
        let lease = self.wanted.get_mut(&id)?;
        self.version += 1;
        Some(lease)
    }

    pub fn release(&mut self, id: u64) -> Option<Lease> {
        let lease = self.wanted.remove(&id)?;
        self.version += 1;
        Some(lease)
    }

    /// Returns the state that was seen before.
    pub fn see(&mut self, id: u64, state: State) -> State {
        let lease = self.wanted.get_mut(&id).expect("only wanted leases are followed");
        let before = lease.seen;
        lease.seen = before.max(state);
        before
    }

    /// Returns false, and changes nothing, if the report is not newer than the last.
    pub fn accept(&mut self, report: &Arc<Report>) -> bool {
        if report.version <= self.report.version {
            return false;
        }
        self.report = report.clone();
        if self.version == 0 && !report.leases.is_empty() {
            // They are from before a restart, and a first list of our own clears them away.
            self.version = 1;
        }
        true
    }

    /// Whether the report reflects every change to what is wanted.
    pub fn is_up_to_date(&self) -> bool {
        self.applied_version() >= self.version
    }

    /// The list to send now, if any. Changes gather while one is on its way, unless the node is not answering.
    pub fn next_list(&mut self, node: NodeId, launch: impl Fn(LeaseRef) -> Launch) -> Option<SetLeasesRequest> {
        let has_last_list = self.applied_version() >= self.sent_version;
        if has_last_list && self.owes_launches {
            self.version += 1;
        }
        if self.version == self.sent_version || (self.is_answering && !has_last_list) {
            return None;
        }
        self.sent_version = self.version;
        self.owes_launches = false;
        let mut launch_bytes = 0;
        let mut leases = Vec::with_capacity(self.wanted.len());
        for (id, lease) in &self.wanted {
            let mut wanted =
                WantedLease { id: *id, goal: lease.goal.into(), warn: lease.is_warned, ..WantedLease::default() };
            wanted.time_limit_ms = lease.shape.time_limit.filter(|_| lease.goal == Goal::Run).map(time::millis);
            match lease.goal {
                Goal::Reserve => wanted.grant = Some(lease.grant()),
                Goal::Run if lease.seen >= State::Running => {}
                Goal::Run if launch_bytes >= LAUNCH_BYTES_PER_LIST => self.owes_launches = true,
                Goal::Run => launch_bytes += wanted.launch.insert(launch(lease.reference())).encoded_len(),
                Goal::Stop | Goal::Unspecified => {}
            }
            leases.push(wanted);
        }
        let sequence = Some(Sequence { epoch: self.epoch, number: self.version });
        Some(SetLeasesRequest { node_id: node.bytes(), sequence, leases, vouched_at_ms: 0 })
    }

    /// What an admin's test may have, whether or not the node is drained: of its GPUs, the drained ones if there are any.
    pub fn free_for_tests(&self) -> Available {
        let (mut free, in_service) = (self.free(), self.gpus_where(|gpu| self.maintenance.why_drained(gpu).is_none()));
        if in_service.len() < self.devices().len() {
            free.set_aside(&in_service);
        }
        free
    }

    pub fn capacity(&self, draining: bool) -> Capacity {
        let Report { total, labels, gpus, fault, .. } = &*self.report;
        let mut free = self.free();
        free.set_aside(&self.gpus_set_aside());
        let devices = Gpus::idle((total.get(GPU).as_f64() as usize).min(Gpus::MAX_DEVICES), gpus.slices);
        let total = Available { resources: total.clone(), gpus: Some(devices), slots: MAX_LEASES };
        let mut labels = labels.clone();
        labels.insert(NAME_LABEL.into(), self.name.clone());
        labels.extend(self.report.ignores_warnings.then(|| (OLD_RAYLET.0.into(), OLD_RAYLET.1.into())));
        Capacity { total, free, labels, draining, fault: fault.clone() }
    }

    /// What the node reports as free, less the leases that its report does not count yet. So an old report cannot
    /// erase a tentative lease.
    fn free(&self) -> Available {
        let Report { available, gpus, leases, .. } = &*self.report;
        let slots = if self.takes_work() { MAX_LEASES.saturating_sub(leases.len()) } else { 0 };
        let mut free = Available { resources: available.clone(), gpus: Some(gpus.clone()), slots };
        for lease in self.wanted.values().filter(|lease| lease.seen == State::Unspecified) {
            free.take(&lease.shape.demand.resources, &lease.gpus);
        }
        free
    }

    fn gpus_where(&self, is_meant: impl Fn(&Gpu) -> bool) -> Vec<u32> {
        self.devices().iter().filter(|gpu| is_meant(gpu)).map(|gpu| gpu.index).collect()
    }

    fn applied_version(&self) -> u64 {
        let Sequence { epoch, number } = self.report.applied;
        if epoch == self.epoch { number } else { 0 }
    }
}
