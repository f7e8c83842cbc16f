//! Leases that outlast a raylet, or a node's id.

use std::time::Duration;

use muster_common::resources::GPU;
use muster_common::{Gpus, Resources};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{Grant, HeldLease, Sequence, TaskResult};

use super::{Action, Lease, Ledger};

impl Ledger {
    /// Takes over a lease that has a command running. For a batch, it has the `results` of the earlier tasks, and the
    /// one that runs is its last. If the GCS has already named the leases that it wants, this one may have to stop.
    pub fn adopt(&mut self, id: u64, grant: Grant, results: Option<Vec<TaskResult>>) -> Option<Action> {
        let presumed = self.leases.remove(&id);
        let is_unwanted = presumed.as_ref().map_or(self.has_applied_a_list(), |lease| lease.is_unwanted);
        let is_stopping = is_unwanted || self.is_closing || presumed.is_some_and(|lease| lease.is_stopping);
        let held = HeldLease {
            id,
            run_id: grant.run_id,
            state: State::Running.into(),
            declines_rest: results.is_some(),
            evicted: self.is_closing,
            results: results.unwrap_or_default(),
            ..HeldLease::default()
        };
        let resources = Resources::nearest(grant.resources);
        self.leases
            .insert(id, Lease { held, resources, gpus: grant.gpus, is_stopping, is_unwanted, ..Lease::default() });
        self.recount();
        self.version += 1;
        is_stopping.then_some(Action::Stop(id))
    }

    /// A shim lives, and has not said what it holds. Until [`Ledger::on_unidentified_resolved`], any lease that the GCS
    /// has started and this raylet lacks is presumed to be running, so that it is not retried beside itself.
    pub fn on_unidentified_found(&mut self) {
        self.unidentified_shims += 1;
        self.version += 1;
    }

    /// The shim has been adopted, or is gone with all of its processes.
    pub fn on_unidentified_resolved(&mut self) {
        self.unidentified_shims -= 1;
        self.version += 1;
        if self.unidentified_shims == 0 {
            for id in Vec::from_iter(self.presumed().map(|lease| lease.held.id)) {
                self.end(id);
            }
        }
    }

    /// Whether every lease that an unidentified shim could hold is to stop.
    pub fn wants_no_unidentified(&self) -> bool {
        self.is_closing || (self.has_applied_a_list() && self.presumed().all(|lease| lease.is_stopping))
    }

    fn presumed(&self) -> impl Iterator<Item = &Lease> {
        self.leases.values().filter(|lease| lease.is_presumed)
    }

    fn has_applied_a_list(&self) -> bool {
        self.applied != Sequence::default()
    }

    /// Comes before the exit of a command that was told to stop. If not by this raylet, the one before was leaving.
    pub fn on_found_stopped(&mut self, id: u64) {
        if let Some(lease) = self.leases.get_mut(&id).filter(|lease| !lease.is_stopping) {
            (lease.is_stopping, lease.held.evicted) = (true, true);
        }
    }

    /// The GCS numbers a new node's lists from the start.
    pub fn on_new_id(&mut self) {
        self.applied = Sequence::default();
        self.version += 1;
    }

    pub fn renew_permit(&mut self, at: Duration) {
        self.renewed_at = self.renewed_at.max(at);
    }

    /// `None` until the GCS has said which of the leases it still wants, since it may have retried the others.
    pub fn renewed_at(&self) -> Option<Duration> {
        self.has_applied_a_list().then_some(self.renewed_at)
    }

    /// Works out what is free from the leases themselves.
    pub(super) fn recount(&mut self) {
        self.available = self.total.clone();
        self.gpus = Gpus::idle(self.gpus.free.len(), self.gpus.slices);
        self.is_overcommitted = false;
        for Lease { resources, gpus, .. } in self.leases.values() {
            self.is_overcommitted |= !self.available.covers(resources) || !self.gpus.can_give(resources.get(GPU), gpus);
            self.available.subtract(resources);
            self.gpus.take(resources.get(GPU), gpus);
        }
    }
}
