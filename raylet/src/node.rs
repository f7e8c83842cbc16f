//! One life of a node, under one id: its ledger, its running commands, and what the GCS last said of it.

use std::collections::HashMap;
use std::sync::Arc;

use muster_common::{NodeId, Time, wait};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{Sequence, Standing, WantedLease, standing};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::launch::Launcher;
use crate::ledger::{Action, Ledger};

pub struct Node {
    pub id: NodeId,
    ledger: Mutex<Ledger>,
    leases_changed: Notify,
    /// By lease; cancelling one stops its command.
    commands: Mutex<HashMap<u64, CancellationToken>>,
    pub(crate) launcher: Option<Arc<Launcher>>,
    pub(crate) standing: watch::Sender<Standing>,
    /// `None` until the GCS first calls.
    pub(crate) last_called: Mutex<Option<Time>>,
}

impl Node {
    /// A node that speaks the whole protocol but starts no process, for benchmarks.
    pub fn simulated(ledger: Ledger) -> Arc<Self> {
        Self::new(ledger, None)
    }

    pub(crate) fn new(ledger: Ledger, launcher: Option<Arc<Launcher>>) -> Arc<Self> {
        Arc::new(Self {
            id: NodeId::random(),
            ledger: Mutex::new(ledger),
            leases_changed: Notify::new(),
            commands: Mutex::default(),
            launcher,
            standing: watch::Sender::default(),
            last_called: Mutex::default(),
        })
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.ledger().is_closing()
    }

    pub(crate) fn set_leases(self: &Arc<Self>, sequence: Sequence, wanted: Vec<WantedLease>) {
        self.change(|ledger| ledger.set_leases(sequence, wanted, free_port));
    }

    /// Returns once every command is gone.
    pub(crate) async fn evict(self: &Arc<Self>) {
        self.change(Ledger::close);
        self.until(|ledger| ledger.count(State::Running) == 0).await;
    }

    pub(crate) async fn until(&self, condition: impl Fn(&Ledger) -> bool) {
        wait::until(&self.leases_changed, || condition(&self.ledger())).await;
    }

    /// Death is final, and an older word on reporting never replaces a newer one.
    pub(crate) fn on_standing(&self, new: Standing) {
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

    /// Acts under the ledger's lock, so that a stop cannot overtake the start that it is meant for.
    fn change(self: &Arc<Self>, step: impl FnOnce(&mut Ledger) -> Vec<Action>) {
        let mut ledger = self.ledger();
        for action in step(&mut ledger) {
            match (action, &self.launcher) {
                (Action::Start { lease, launch, gpus }, Some(launcher)) => {
                    let node = self.clone();
                    let stop = CancellationToken::new();
                    self.commands.lock().insert(lease, stop.clone());
                    let command = launcher.clone().start(lease, launch, &gpus, stop);
                    tokio::spawn(async move {
                        let exit = command.await;
                        node.commands.lock().remove(&lease);
                        node.ledger().on_exit(lease, exit.code, &exit.message);
                        node.leases_changed.notify_waiters();
                    });
                }
                (Action::Stop(lease), Some(_)) => {
                    if let Some(stop) = self.commands.lock().get(&lease) {
                        stop.cancel();
                    }
                }
                (Action::Start { .. }, None) => {}
                (Action::Stop(lease), None) => ledger.on_exit(lease, 0, ""),
            }
        }
        self.leases_changed.notify_waiters();
    }
}

/// Free now, and very likely still when the command binds it a moment later.
fn free_port() -> u16 {
    let listener = std::net::TcpListener::bind("[::]:0").or_else(|_| std::net::TcpListener::bind("0.0.0.0:0"));
    listener.and_then(|listener| listener.local_addr()).map_or(0, |address| address.port())
}
