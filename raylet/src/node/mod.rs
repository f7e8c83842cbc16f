//! One life of a node, under one id: its ledger, its running commands, and what the GCS last said of it.

mod commands;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use muster_common::rate::RateLimit;
use muster_common::{NodeId, Time, wait};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{ResourceReport, Sequence, Standing, WantedLease, standing};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::claims::{self, Claim};
use crate::launch::Launcher;
use crate::ledger::Ledger;

pub struct Node {
    pub id: NodeId,
    ledger: Mutex<Ledger>,
    leases_changed: Notify,
    /// Whether something has happened on the node since its last report. Its receivers hear only of it turning true.
    pub(crate) has_news: watch::Sender<bool>,
    pub tasks_ended: AtomicU64,
    /// By lease; cancelling one stops its command.
    commands: Mutex<HashMap<u64, CancellationToken>>,
    /// By lease.
    ports: Mutex<HashMap<u64, Claim>>,
    pub(crate) launcher: Option<Arc<Launcher>>,
    pub(crate) standing: watch::Sender<Standing>,
    complaints: Mutex<RateLimit>,
    /// `None` until the GCS first calls.
    pub(crate) last_called: Mutex<Option<Time>>,
}

impl Node {
    /// A node that speaks the whole protocol but starts no process, for benchmarks. Its tasks end at once.
    pub fn simulated(ledger: Ledger) -> Arc<Self> {
        Self::new(ledger, None)
    }

    pub(crate) fn new(ledger: Ledger, launcher: Option<Arc<Launcher>>) -> Arc<Self> {
        Arc::new(Self {
            id: NodeId::random(),
            ledger: Mutex::new(ledger),
            leases_changed: Notify::new(),
            has_news: watch::Sender::new(false),
            tasks_ended: AtomicU64::new(0),
            commands: Mutex::default(),
            ports: Mutex::default(),
            launcher,
            standing: watch::Sender::default(),
            complaints: Mutex::new(RateLimit::every(Duration::from_secs(30))),
            last_called: Mutex::default(),
        })
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    /// For the GCS. `None` if nothing has changed since the version `known`.
    pub(crate) fn report_unless(&self, known: u64) -> Option<ResourceReport> {
        self.has_news.send_if_modified(|has_news| {
            *has_news = false;
            false
        });
        self.ledger().report_unless(known)
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.ledger().is_closing()
    }

    pub(crate) fn set_leases(self: &Arc<Self>, sequence: Sequence, wanted: Vec<WantedLease>) {
        self.change(|ledger| {
            let mut ports = self.ports.lock();
            ports.retain(|lease, _| ledger.state_of(*lease).is_some_and(|state| state != State::Ended));
            ledger.set_leases(sequence, wanted, |lease| {
                let (port, claim) = claims::master_port()?;
                ports.insert(lease, claim);
                Some(port)
            })
        });
    }

    /// Returns once every command is gone.
    pub(crate) async fn evict(self: &Arc<Self>) {
        self.change(Ledger::close);
        self.ring();
        self.until(|ledger| ledger.count(State::Running) == 0).await;
    }

    pub(crate) async fn until(&self, condition: impl Fn(&Ledger) -> bool) {
        wait::until(&self.leases_changed, || condition(&self.ledger())).await;
    }

    /// Death is final, and an older word on reporting never replaces a newer one.
    pub(crate) fn on_standing(&self, new: Standing) {
        let ours = self.standing.borrow().cluster_id.clone();
        if !ours.is_empty() && new.cluster_id != ours && self.ledger().has_work() {
            if self.complaints.lock().allows(Time::now()) {
                tracing::error!(
                    ours,
                    theirs = new.cluster_id,
                    "the GCS is of another cluster, so this node keeps its work and waits for its own: \
                     check the GCS's --data-dir or --store, or restart this raylet to end the work and move"
                );
            }
            return;
        }
        let generation = |standing: &Standing| standing.reporting.map(|reporting| reporting.generation);
        self.standing.send_if_modified(|old| {
            let is_news = match (old.state(), new.state()) {
                (standing::State::Dead | standing::State::Removed, _) => false,
                (_, standing::State::Member) => generation(&new) > generation(old),
                (_, state) => state != standing::State::Unspecified,
            };
            if is_news {
                *old = new;
            }
            is_news
        });
    }

    /// For what happens on the node itself.
    fn record(&self, event: impl FnOnce(&mut Ledger)) {
        event(&mut self.ledger());
        self.ring();
    }

    fn ring(&self) {
        self.leases_changed.notify_waiters();
        self.has_news.send_if_modified(|has_news| !std::mem::replace(has_news, true));
    }

    /// Submitters cannot reach their output while the GCS is away, so that time is not held against them.
    pub(crate) fn on_gcs_away(&self) {
        if let Some(launcher) = &self.launcher {
            launcher.outputs.extend_holds();
        }
    }
}
