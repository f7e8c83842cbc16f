//! Leases that outlast a raylet, or a node's id.

use std::time::Duration;

use muster_common::resources::GPU;
use muster_common::{Gpus, Resources};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{Grant, HeldLease, Sequence, TaskResult};

use super::{Lease, Ledger};

impl Ledger {
    /// Takes over a lease that has a command running. For a batch, it has the `results` of the earlier tasks, and the
    /// one that runs is its last.
    pub fn adopt(&mut self, id: u64, grant: Grant, results: Option<Vec<TaskResult>>) {
        let held = HeldLease {
            id,
            run_id: grant.run_id,
            state: State::Running.into(),
            declines_rest: results.is_some(),
            results: results.unwrap_or_default(),
            ..HeldLease::default()
        };
        let lease =
            Lease { held, resources: Resources::nearest(grant.resources), gpus: grant.gpus, ..Lease::default() };
        self.leases.insert(id, lease);
        self.recount();
        self.version += 1;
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
        (self.applied != Sequence::default()).then_some(self.renewed_at)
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
