//! Carrying out what the ledger decides, with real processes.

mod runner;

use std::collections::HashMap;
use std::sync::Arc;

use muster_common::wait;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use self::runner::Runner;
use crate::launch::{Adopted, Launcher};
use crate::ledger::{Action, Ledger};
use crate::node::{Executor, Node};

pub struct Commands {
    pub launcher: Launcher,
    /// By lease, from its start until its shim is released. Cancelling one stops its command.
    stops: Mutex<HashMap<u64, CancellationToken>>,
    released: Notify,
}

impl Commands {
    pub fn new(launcher: Launcher) -> Arc<Self> {
        Arc::new(Self { launcher, stops: Mutex::default(), released: Notify::new() })
    }

    /// Takes over from the raylet before this one. It comes before the node joins.
    pub async fn take_over(self: &Arc<Self>, node: &Arc<Node>) -> std::io::Result<()> {
        let Launcher { shims, outputs, .. } = &self.launcher;
        let adopted = shims.adopt().await;
        outputs.take_stock(&Vec::from_iter(adopted.iter().map(|adopted| adopted.memo.lease)))?;
        if !adopted.is_empty() {
            tracing::info!(commands = adopted.len(), "took over from the raylet before this one");
        }
        adopted.into_iter().for_each(|adopted| self.adopt(node, adopted));
        // A first shim shows whether cgroups work. If it cannot start, nor can the first command, which says so.
        let _ = self.launcher.check().await;
        node.ledger().set_why_no_cgroups(shims.why_no_cgroups());
        Ok(())
    }

    /// Returns once no shim holds anything.
    pub async fn until_all_released(&self) {
        wait::until(&self.released, || self.stops.lock().is_empty()).await;
    }

    fn adopt(self: &Arc<Self>, node: &Arc<Node>, adopted: Adopted) {
        let Adopted { shim, memo, earlier, pipes: [stdout, stderr] } = adopted;
        let results = memo.task.map(|_| earlier.into_iter().map(|exit| runner::result_of(exit, true)).collect());
        node.ledger().adopt(memo.lease, self.launcher.grant_of(&memo), results);
        let output = self.launcher.outputs.of_lease(memo.lease);
        let recording = output.resume(memo.task, memo.is_attached).spawn(stdout, stderr);
        tokio::spawn(Runner::new(node, self, memo).resume(shim, recording, output));
    }
}

impl Executor for Commands {
    fn perform(self: Arc<Self>, node: &Arc<Node>, _: &mut Ledger, action: Action) {
        match action {
            Action::Start { lease, grant, launch, task } => {
                let template = self.launcher.template(lease, grant, *launch);
                let first = template.prepare(task);
                tokio::spawn(Runner::new(node, &self, first.spec.memo.clone()).start(template, first));
            }
            Action::Stop(lease) => {
                if let Some(stop) = self.stops.lock().get(&lease) {
                    stop.cancel();
                }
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
