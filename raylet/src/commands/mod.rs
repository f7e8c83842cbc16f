//! Carrying out what the ledger decides, with real processes.

mod orders;
mod runner;
mod takeover;

use std::collections::HashMap;
use std::sync::Arc;

use muster_common::wait;
use muster_proto::v1::Sequence;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use self::orders::Orders;
use self::runner::Runner;
pub use self::takeover::take_over;
use crate::launch::Launcher;
use crate::ledger::{Action, Ledger};
use crate::node::{Executor, Node};

pub struct Commands {
    pub launcher: Launcher,
    /// By lease, from its start until its shim is released.
    controls: Mutex<HashMap<u64, Control>>,
    released: Notify,
}

#[derive(Clone, Default)]
struct Control {
    stop: CancellationToken,
    orders: watch::Sender<Orders>,
}

impl Commands {
    pub fn new(launcher: Launcher) -> Arc<Self> {
        Arc::new(Self { launcher, controls: Mutex::default(), released: Notify::new() })
    }

    /// For after [`Node::evict`], when no raylet is to follow. Returns once no shim holds anything.
    pub async fn release_all(&self, node: &Arc<Node>) {
        node.change(|ledger| ledger.set_leases(Sequence { epoch: u64::MAX, number: u64::MAX }, Vec::new(), &mut ()));
        wait::until(&self.released, || self.controls.lock().is_empty()).await;
    }

    pub fn signal(&self, lease: u64, number: u32) {
        self.control(lease, |control| control.orders.send_modify(|orders| orders.signal(number)));
    }

    fn control(&self, lease: u64, act: impl FnOnce(&Control)) {
        self.controls.lock().get(&lease).map(act);
    }
}

impl Executor for Commands {
    fn perform(self: Arc<Self>, node: &Arc<Node>, _: &mut Ledger, action: Action) {
        match action {
            Action::Start { lease, grant, launch, task } => {
                let template = self.launcher.template(lease, grant, *launch);
                let first = template.prepare(task);
                tokio::spawn(Runner::new(node, &self, first.spec.info.clone()).start(template, first));
            }
            Action::Stop(lease) => self.control(lease, |control| control.stop.cancel()),
            Action::Adjust(lease, adjustment) => {
                self.control(lease, |control| control.orders.send_modify(|orders| orders.adjust(adjustment)));
            }
        }
    }

    fn may_have_started(&self, lease: u64) -> bool {
        self.launcher.outputs.may_have_started(lease)
    }

    fn on_leases_set(&self) {
        self.launcher.outputs.starts.begin();
    }

    /// Submitters cannot reach their output meanwhile, so that time is not held against them.
    fn on_gcs_away(&self) {
        self.launcher.outputs.extend_holds();
    }
}
