//! Carrying out what the ledger decides, and telling it how each command ended.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use muster_proto::v1::{TaskInput, TaskResult};
use tokio_util::sync::CancellationToken;

use super::Node;
use crate::launch::{Launcher, Prepared, Template};
use crate::ledger::{Action, Ledger};

/// How often a node that cannot start commands sees whether it can again.
const RECOVERY_CHECK_PERIOD: Duration = Duration::from_secs(1);
/// Tasks are batched because they seemed short. After this long, those that wait behind a slow one go elsewhere.
const LONGEST_BATCH: Duration = Duration::from_millis(500);

/// What runs one lease's commands.
struct Runner {
    node: Arc<Node>,
    launcher: Arc<Launcher>,
    template: Template,
    stop: CancellationToken,
}

impl Node {
    /// Acts under the ledger's lock, so that a stop cannot overtake the start that it is meant for, and a command that
    /// is shown as started has its output.
    pub(super) fn change(self: &Arc<Self>, step: impl FnOnce(&mut Ledger) -> Vec<Action>) {
        let mut ledger = self.ledger();
        for action in step(&mut ledger) {
            match (action, &self.launcher) {
                (Action::Start { lease, launch, gpus, task }, Some(launcher)) => {
                    let stop = CancellationToken::new();
                    self.commands.lock().insert(lease, stop.clone());
                    let template = launcher.template(lease, launch, &gpus);
                    let first = launcher.prepare(&template, task);
                    tokio::spawn(Runner { node: self.clone(), launcher: launcher.clone(), template, stop }.run(first));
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

    async fn simulate(self: Arc<Self>, lease: u64) {
        self.record(|ledger| while self.on_task_ended(ledger, lease, TaskResult::default()).is_some() {});
    }

    fn on_task_ended(&self, ledger: &mut Ledger, lease: u64, result: TaskResult) -> Option<TaskInput> {
        self.tasks_ended.fetch_add(1, Relaxed);
        ledger.on_task_ended(lease, result)
    }
}

impl Runner {
    async fn run(self, first: Prepared) {
        let lease = self.template.lease;
        let outcome = if first.is_task() {
            tokio::select! {
                outcome = self.run_tasks(first) => outcome,
                never = self.cut_when_overdue() => never,
            }
        } else {
            let ended = self.launcher.run(first, &self.stop, |trouble| self.on_stuck(trouble)).await;
            ended.map(|(exit, _)| self.node.record(|ledger| ledger.on_exit(lease, exit.code, &exit.message)))
        };
        self.node.commands.lock().remove(&lease);
        let Err(error) = outcome else { return };
        let is_first_failure = !self.node.ledger().is_faulty();
        self.node.record(|ledger| ledger.on_launch_failed(lease, &error.to_string()));
        if is_first_failure {
            tracing::error!(%error, "cannot start commands, so this node takes no work until it can");
            self.await_recovery().await;
        }
    }

    async fn run_tasks(&self, first: Prepared) -> io::Result<()> {
        let mut next = Some(first);
        while let Some(task) = next {
            let began = Instant::now();
            let (exit, recording) = self.launcher.run(task, &self.stop, |trouble| self.on_stuck(trouble)).await?;
            let result = TaskResult {
                exit_code: exit.code,
                message: exit.message,
                has_output: recording.has_output().await,
                run_time_us: began.elapsed().as_micros() as u64,
                was_stopped: false,
            };
            let mut ledger = self.node.ledger();
            let input = self.node.on_task_ended(&mut ledger, self.template.lease, result);
            next = input.map(|input| self.launcher.prepare(&self.template, Some(input)));
        }
        self.node.ring();
        Ok(())
    }

    async fn cut_when_overdue<Never>(&self) -> Never {
        tokio::time::sleep(LONGEST_BATCH).await;
        if self.node.ledger().cut(self.template.lease) {
            self.node.ring();
        }
        std::future::pending().await
    }

    fn on_stuck(&self, trouble: String) {
        tracing::warn!("{trouble}");
        self.node.record(|ledger| ledger.on_stuck(self.template.lease, trouble));
    }

    async fn await_recovery(&self) {
        while !self.node.is_closing() {
            tokio::time::sleep(RECOVERY_CHECK_PERIOD).await;
            if self.launcher.check().await.is_ok() {
                tracing::info!("commands can be started again");
                return self.node.record(Ledger::recover);
            }
        }
    }
}
