//! Carrying out what the ledger decides.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use muster_proto::v1::{TaskInput, TaskResult};

use super::Node;
use super::runner::Runner;
use crate::launch::{Adopted, Launcher};
use crate::ledger::{Action, Ledger};

impl Node {
    /// Acts under the ledger's lock, so that a stop cannot overtake the start that it is meant for, and a command that
    /// is shown as started has its output.
    pub(super) fn change(self: &Arc<Self>, step: impl FnOnce(&mut Ledger) -> Vec<Action>) {
        let mut ledger = self.ledger();
        for action in step(&mut ledger) {
            match (action, &self.launcher) {
                (Action::Start { lease, grant, launch, task }, Some(launcher)) => {
                    let template = launcher.template(lease, grant, *launch);
                    let first = template.prepare(task);
                    tokio::spawn(Runner::new(self, launcher, first.spec.memo.clone()).start(template, first));
                }
                (Action::Stop(lease), Some(_)) => {
                    if let Some(stop) = self.commands.lock().get(&lease) {
                        stop.cancel();
                    }
                }
                (Action::Start { lease, task: Some(_), .. }, None) => drop(tokio::spawn(self.clone().simulate(lease))),
                (Action::Start { .. }, None) => {}
                (Action::Stop(lease), None) => ledger.on_exit(lease, 0, ""),
            }
        }
        self.leases_changed.notify_waiters();
    }

    /// Before the node joins.
    pub(crate) fn adopt(self: &Arc<Self>, launcher: &Arc<Launcher>, adopted: Adopted) {
        let Adopted { shim, memo, earlier, pipes: [stdout, stderr] } = adopted;
        let results = memo.task.map(|_| earlier.into_iter().map(|exit| super::runner::result_of(exit, true)).collect());
        self.ledger().adopt(memo.lease, launcher.grant_of(&memo), results);
        let output = launcher.outputs.of_lease(memo.lease);
        let recording = output.resume(memo.task, memo.is_attached).spawn(stdout, stderr);
        tokio::spawn(Runner::new(self, launcher, memo).resume(shim, recording, output));
    }

    async fn simulate(self: Arc<Self>, lease: u64) {
        self.record(|ledger| while self.on_task_ended(ledger, lease, TaskResult::default()).is_some() {});
    }

    pub(super) fn on_task_ended(&self, ledger: &mut Ledger, lease: u64, result: TaskResult) -> Option<TaskInput> {
        self.tasks_ended.fetch_add(1, Relaxed);
        ledger.on_task_ended(lease, result)
    }
}
