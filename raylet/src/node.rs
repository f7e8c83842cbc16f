//! A raylet's ledger, which outlasts its id, and what the GCS last said of the node.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use muster_common::id::NodeSecret;
use muster_common::rate::RateLimit;
use muster_common::{NodeId, Time, Token, process, wait};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{ResourceReport, SetLeasesRequest, Standing, TaskInput, TaskResult, standing};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};
use tonic::Status;

use crate::claims::{self, Claim};
use crate::ledger::{Action, Host, Ledger};
use crate::lineage::Lineage;

/// Carries out what the ledger decides.
pub trait Executor: Send + Sync {
    /// It is called under the ledger's lock, so that a stop cannot overtake the start that it is meant for, and a
    /// command that is shown as started has its output.
    fn perform(self: Arc<Self>, node: &Arc<Node>, ledger: &mut Ledger, action: Action);

    /// As [`Host::may_have_started`].
    fn may_have_started(&self, lease: u64) -> bool;

    /// The GCS has named the leases that it wants, and so is told of any that an earlier raylet lost.
    fn on_leases_set(&self) {}

    fn on_gcs_away(&self) {}
}

pub struct Node {
    /// It changes only under the ledger's lock.
    identity: Mutex<(NodeId, NodeSecret)>,
    /// What the GCS shows to this node alone, under its present id. `None` until that is known.
    pub(crate) token: ArcSwapOption<Token>,
    pub(crate) lineage: Mutex<Lineage>,
    ledger: Mutex<Ledger>,
    leases_changed: Notify,
    /// Whether something has happened on the node since its last report. Its receivers hear only of it turning true.
    pub(crate) has_news: watch::Sender<bool>,
    /// The ledger's, for the commands that may be retried.
    pub(crate) permit_renewed_at: watch::Sender<Duration>,
    /// The latest epoch of a GCS that has called the node under its present id.
    epoch: AtomicU64,
    /// A GCS has started since the last call, perhaps at another address.
    pub(crate) gcs_changed: Notify,
    /// In time since boot. No permit from an earlier raylet is later.
    began_at: Duration,
    /// As the GCS last said.
    pub(crate) check_in_after_ms: AtomicU32,
    pub tasks_ended: AtomicU64,
    /// By lease.
    ports: Mutex<HashMap<u64, Claim>>,
    executor: Arc<dyn Executor>,
    pub(crate) standing: watch::Sender<Standing>,
    complaints: Mutex<RateLimit>,
    /// `None` until the GCS first calls.
    pub(crate) last_called: Mutex<Option<Time>>,
}

impl Node {
    pub fn new(ledger: Ledger, lineage: Lineage, executor: Arc<dyn Executor>) -> Arc<Self> {
        Arc::new(Self {
            identity: Mutex::new(new_identity()),
            token: ArcSwapOption::empty(),
            lineage: Mutex::new(lineage),
            permit_renewed_at: watch::Sender::default(),
            ledger: Mutex::new(ledger),
            leases_changed: Notify::new(),
            has_news: watch::Sender::new(false),
            epoch: AtomicU64::new(0),
            gcs_changed: Notify::new(),
            began_at: process::time_since_boot(),
            check_in_after_ms: AtomicU32::new(0),
            tasks_ended: AtomicU64::new(0),
            ports: Mutex::default(),
            executor,
            standing: watch::Sender::default(),
            complaints: Mutex::new(RateLimit::every(Duration::from_secs(30))),
            last_called: Mutex::default(),
        })
    }

    pub fn id(&self) -> NodeId {
        self.identity.lock().0
    }

    pub(crate) fn secret(&self) -> NodeSecret {
        self.identity.lock().1
    }

    /// For when the old one is dead. The work goes on, until the GCS has said what it still wants.
    pub(crate) fn take_new_id(&self) {
        let mut ledger = self.ledger();
        *self.identity.lock() = new_identity();
        ledger.on_new_id();
        self.epoch.store(0, Relaxed);
        self.standing.send_replace(Standing::default());
        *self.last_called.lock() = None;
    }

    /// Refuses a GCS that another has replaced. It may not know yet, and must neither give orders nor renew a permit.
    pub(crate) fn check_epoch(&self, epoch: u64) -> Result<(), Status> {
        match self.epoch.fetch_max(epoch, Relaxed) {
            latest if epoch < latest => {
                return Err(Status::aborted("the node has heard from a later GCS than this one"));
            }
            latest if epoch > latest && latest > 0 => self.gcs_changed.notify_one(),
            _ => {}
        }
        Ok(())
    }

    /// For how long, at least, none of its commands has had its permit renewed.
    pub(crate) fn unreached_for(&self) -> Duration {
        process::time_since_boot().saturating_sub(self.began_at.max(*self.permit_renewed_at.borrow()))
    }

    /// `at` is a time since boot at which the GCS had not yet found this node dead.
    pub(crate) fn renew_permit(&self, at: Duration) {
        let mut ledger = self.ledger();
        ledger.renew_permit(at);
        if let Some(at) = ledger.renewed_at() {
            self.permit_renewed_at.send_if_modified(|latest| std::mem::replace(latest, at) != at);
        }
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

    /// Changes nothing unless the list is for the id that the node has now.
    pub(crate) fn set_leases(self: &Arc<Self>, request: SetLeasesRequest) {
        let SetLeasesRequest { node_id, sequence, leases, vouched_at_ms } = request;
        self.change(|ledger| {
            if self.id().0 != *node_id {
                return Vec::new();
            }
            let mut ports = self.ports.lock();
            ports.retain(|lease, _| ledger.state_of(*lease).is_some_and(|state| state != State::Ended));
            let mut host = ThisHost { ports: &mut ports, executor: &*self.executor };
            let actions = ledger.set_leases(sequence.unwrap_or_default(), leases, &mut host);
            self.executor.on_leases_set();
            actions
        });
        // After the stops, so that nothing that is no longer wanted resumes.
        self.renew_permit(Duration::from_millis(vouched_at_ms));
    }

    /// Returns once every command is gone.
    pub(crate) async fn evict(self: &Arc<Self>) {
        self.change(Ledger::close);
        self.notify_gcs();
        self.until(|ledger| ledger.count(State::Running) == 0).await;
    }

    pub(crate) async fn until(&self, condition: impl Fn(&Ledger) -> bool) {
        wait::until(&self.leases_changed, || condition(&self.ledger())).await;
    }

    /// Death is final, and an older word on reporting never replaces a newer one.
    pub(crate) fn on_standing(&self, new: Standing) {
        let ours = self.lineage.lock().cluster_id.clone();
        if !ours.is_empty() && new.cluster_id != ours && self.ledger().has_work() {
            if self.complaints.lock().allows(Time::now()) {
                tracing::error!(
                    ours,
                    theirs = new.cluster_id,
                    "the GCS is of another cluster, so this node keeps its work and waits for its own: \
                     check the GCS's --data-dir or --store, or to end the work and move, stop this raylet and start it with another --data-dir"
                );
            }
            return;
        }
        self.check_in_after_ms.store(new.check_in_after_ms, Relaxed);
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
    pub fn record(&self, event: impl FnOnce(&mut Ledger)) {
        event(&mut self.ledger());
        self.notify_gcs();
    }

    pub(crate) fn notify_gcs(&self) {
        self.leases_changed.notify_waiters();
        self.has_news.send_if_modified(|has_news| !std::mem::replace(has_news, true));
    }

    /// Returns the task to start next, as [`Ledger::on_task_ended`] does.
    pub fn on_task_ended(&self, ledger: &mut Ledger, lease: u64, result: TaskResult) -> Option<TaskInput> {
        self.tasks_ended.fetch_add(1, Relaxed);
        ledger.on_task_ended(lease, result)
    }

    pub(crate) fn on_gcs_away(&self) {
        self.executor.on_gcs_away();
    }

    pub(crate) fn change(self: &Arc<Self>, step: impl FnOnce(&mut Ledger) -> Vec<Action>) {
        let mut ledger = self.ledger();
        for action in step(&mut ledger) {
            self.executor.clone().perform(self, &mut ledger, action);
        }
        self.leases_changed.notify_waiters();
    }
}

fn new_identity() -> (NodeId, NodeSecret) {
    let secret = NodeSecret::random();
    (NodeId::of_secret(&secret.0), secret)
}

struct ThisHost<'a> {
    ports: &'a mut HashMap<u64, Claim>,
    executor: &'a dyn Executor,
}

impl Host for ThisHost<'_> {
    fn claim_port(&mut self, lease: u64) -> Option<u16> {
        let (port, claim) = claims::master_port()?;
        self.ports.insert(lease, claim);
        Some(port)
    }

    fn may_have_started(&self, lease: u64) -> bool {
        self.executor.may_have_started(lease)
    }
}
