//! One lease's commands, from the start of the first until the GCS has what they produced.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use muster_common::time;
use muster_proto::v1::TaskResult;
use tokio::time::{Instant, sleep_until};

use super::orders::Orders;
use super::{Commands, Control};
use crate::cgroups::Limits;
use crate::launch::{Prepared, Shim, Template};
use crate::ledger::Ledger;
use crate::node::Node;
use crate::output::{LeaseOutput, Recording};
use crate::shim::protocol::{CommandInfo, Exit, Lacking, News, Order, Received};

/// How often a node that cannot start commands sees whether it can again.
const RECOVERY_CHECK_PERIOD: Duration = Duration::from_secs(1);
/// Tasks are batched because they seemed short. After this long, those that wait behind a slow one go elsewhere.
const LONGEST_BATCH: Duration = Duration::from_millis(500);
/// A shim is woken with a renewal this many times in the time that a permit lasts.
const RENEWALS_PER_PERMIT: u32 = 10;

pub(super) struct Runner {
    node: Arc<Node>,
    commands: Arc<Commands>,
    info: CommandInfo,
    control: Control,
    /// To the command that runs now.
    sent: Orders,
    shim: Option<Shim>,
}

/// Why a command has not run.
enum NotStarted {
    /// Nor could any other.
    Fault(io::Error),
    Lacking(Lacking),
}

impl From<io::Error> for NotStarted {
    fn from(error: io::Error) -> Self {
        Self::Fault(error)
    }
}

impl Runner {
    pub fn new(node: &Arc<Node>, commands: &Arc<Commands>, info: CommandInfo) -> Self {
        let control = Control::default();
        commands.controls.lock().insert(info.lease, control.clone());
        Self { node: node.clone(), commands: commands.clone(), info, control, sent: Orders::default(), shim: None }
    }

    pub async fn start(mut self, template: Template, first: Prepared) {
        let (node, lease, is_batch) = (self.node.clone(), self.info.lease, self.info.task.is_some());
        let cut_when_overdue = async {
            tokio::time::sleep(LONGEST_BATCH).await;
            if node.ledger().cut(lease) {
                node.notify_gcs();
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = self.run_all(&template, first) => outcome,
            never = cut_when_overdue, if is_batch => never,
        };
        self.finish(outcome, &template.output).await;
    }

    pub async fn resume(mut self, shim: Shim, recording: Recording, output: Arc<LeaseOutput>) {
        self.shim = Some(shim);
        let outcome = self.see_through(recording, None).await;
        self.finish(outcome.map(drop), &output).await;
    }

    async fn run_all(&mut self, template: &Template, mut first: Prepared) -> Result<(), NotStarted> {
        first.spec.start_record = Some(template.output.begin(self.info.task.is_some()).await);
        let mut next = Some(first);
        while let Some(mut command) = next {
            let shim = match &mut self.shim {
                Some(shim) => shim,
                none => none.insert(self.commands.launcher.shims.take(&command.spec.identity.owner).await?),
            };
            command.spec.renewed_at_ms = time::millis(*self.node.permit_renewed_at.borrow());
            self.sent = self.sent.for_next_command();
            let recording = command.start_on(shim).await?;
            next = self.see_through(recording, Some(template)).await?;
        }
        Ok(())
    }

    /// Returns the command to start next. If there is none, the lease has ended.
    async fn see_through(
        &mut self,
        recording: Recording,
        template: Option<&Template>,
    ) -> Result<Option<Prepared>, NotStarted> {
        let (node, lease) = (self.node.clone(), self.info.lease);
        let Some(outcome) = self.await_outcome().await else {
            self.on_shim_killed().await;
            return Ok(None);
        };
        let exit = outcome?;
        if exit.was_stopped {
            node.ledger().on_found_stopped(lease);
        }
        if exit.code != 0 && !self.info.gpus.is_empty() {
            self.commands.launcher.gpu_watch.look_now(&node).await;
        }
        let result = result_of(exit, recording.printed().await);
        if self.info.task.is_none() {
            node.record(|ledger| ledger.on_result(lease, result));
            return Ok(None);
        }
        let mut ledger = node.ledger();
        let next = node.on_task_ended(&mut ledger, lease, result).and_then(|task| Some(template?.prepare(Some(task))));
        drop(ledger);
        if next.is_none() {
            node.notify_gcs();
        }
        Ok(next)
    }

    /// Its batch ends too, since no shim would hold the whole of its results.
    async fn on_shim_killed(&mut self) {
        let shim = self.shim.take().expect("it had a command").process;
        let mut exit = Exit::killed("the process that supervised it was killed");
        if shim.has_run_out_of_memory() {
            let limit = Limits::of(&self.info.resources).memory;
            exit.used.peak_memory = limit.unwrap_or_default();
            exit = exit.out_of_memory(limit);
        }
        shim.end().await;
        self.node.record(|ledger| match self.info.task {
            None => ledger.on_result(self.info.lease, result_of(exit, None)),
            Some(_) => {
                ledger.cut(self.info.lease);
                self.node.on_task_ended(ledger, self.info.lease, result_of(exit, None));
            }
        });
    }

    /// `None` if the shim ends without saying how the command did. An error means that nothing has run.
    async fn await_outcome(&mut self) -> Option<Result<Exit, NotStarted>> {
        let Self { node, commands, info: CommandInfo { lease, run_id, pause_after_ms, .. }, control, sent, shim } =
            self;
        let Shim { connection, process, .. } = shim.as_mut()?;
        let mut orders = control.orders.subscribe();
        orders.mark_changed();
        let mut renewals = node.permit_renewed_at.subscribe();
        let renewal_period = pause_after_ms.map(|lasts| Duration::from_millis(lasts) / RENEWALS_PER_PERMIT);
        let mut renewed_at = Duration::ZERO;
        let mut stopped_at = None;
        let mut may_have_missed_exit = false;
        loop {
            let due = renewal_period.map(|period| renewed_at + period);
            let renewed = async { renewals.wait_for(|at| Some(*at) >= due).await.map(|at| *at) };
            let grace_over = async { sleep_until(stopped_at? + commands.launcher.grace).map(Some).await };
            tokio::select! {
                // A paused command must hear of its stop first.
                biased;
                () = control.stop.cancelled(), if stopped_at.is_none() => {
                    stopped_at = Some(Instant::now());
                    connection.queue(if node.is_closing() { Order::Evict(()) } else { Order::Stop(()) });
                }
                Ok(()) = orders.changed() => {
                    let latest = *orders.borrow_and_update();
                    latest.beyond(std::mem::replace(sent, latest)).for_each(|order| connection.queue(order));
                }
                received = connection.receive() => match received {
                    Received::Message(News::Exited(exit)) => return Some(Ok(exit)),
                    Received::Message(News::NeverStarted(cause)) => return Some(Err(io::Error::other(cause).into())),
                    Received::Message(News::Lacking(lacking)) => return Some(Err(NotStarted::Lacking(lacking))),
                    Received::Message(News::Using(using)) => node.ledger().on_using(*lease, using),
                    Received::Message(News::Stuck(trouble)) => {
                        tracing::warn!("{trouble}");
                        node.record(|ledger| ledger.on_stuck(*lease, trouble));
                    }
                    Received::Message(News::Ready(_) | News::Greeting(_)) => {}
                    Received::Unreadable(_) if may_have_missed_exit => {}
                    Received::Unreadable(cause) => {
                        may_have_missed_exit = true;
                        tracing::error!(
                            run = run_id,
                            shim = process.name,
                            cause,
                            "cannot read a shim's message, so its command counts as running until it ends or is cancelled"
                        );
                    }
                    Received::Closed => return None,
                },
                Ok(at) = renewed, if due.is_some() && stopped_at.is_none() => {
                    renewed_at = at;
                    connection.queue(Order::Renew(time::millis(at)));
                }
                Some(()) = grace_over, if may_have_missed_exit => return None,
            }
        }
    }

    async fn finish(mut self, outcome: Result<(), NotStarted>, output: &LeaseOutput) {
        let lease = self.info.lease;
        if self.info.task.is_some() {
            output.record_end();
        }
        self.node.ledger().set_why_no_cgroups(self.commands.launcher.shims.why_no_cgroups());
        match outcome {
            Ok(()) => {}
            Err(NotStarted::Lacking(it)) => self.node.record(|ledger| ledger.on_lacking(lease, it.lack(), &it.message)),
            Err(NotStarted::Fault(error)) => {
                if !self.node.ledger().cannot_launch() {
                    tracing::error!(%error, "cannot start commands, so this node takes no work until it can");
                    tokio::spawn(await_recovery(self.node.clone(), self.commands.clone()));
                }
                self.node.record(|ledger| ledger.on_launch_failed(lease, &error.to_string()));
            }
        }
        self.node.until(|ledger| ledger.state_of(lease).is_none()).await;
        if let Some(shim) = self.shim.take() {
            self.commands.launcher.shims.release(shim).await;
        }
        self.commands.controls.lock().remove(&lease);
        self.commands.released.notify_waiters();
    }
}

async fn await_recovery(node: Arc<Node>, commands: Arc<Commands>) {
    while !node.is_closing() {
        tokio::time::sleep(RECOVERY_CHECK_PERIOD).await;
        if commands.launcher.check().await.is_ok() {
            tracing::info!("commands can be started again");
            return node.record(Ledger::recover);
        }
    }
}

/// `printed` is `None` if it is not known.
pub(super) fn result_of(
    Exit { code, message, run_time_us, used, cause, .. }: Exit,
    printed: Option<u64>,
) -> TaskResult {
    TaskResult {
        exit_code: code,
        message,
        run_time_us,
        has_output: printed != Some(0),
        printed: printed.unwrap_or_default(),
        was_stopped: false,
        used: Some(used),
        cause,
    }
}
