//! The raylet's side of running a command: handing it to a [`crate::shim`], and collecting its output and its exit.

mod shims;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{Token, process};
use muster_proto::v1::{Launch, TaskInput};
use rustix::process::Signal;
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;

use self::shims::{Shim, Shims};
use crate::detect::Device;
use crate::output::{OutputKey, Outputs, Recorder, Recording};
use crate::shim::protocol::{ExecSpec, Exit, News, Order, Pipes};

pub struct Launcher {
    pub outputs: Arc<Outputs>,
    gpus: Vec<Device>,
    grace: Duration,
    shims: Arc<Shims>,
}

/// What the commands of one lease have in common.
pub struct Template {
    pub lease: u64,
    spec: ExecSpec,
    is_attached: bool,
}

/// A command whose output exists, and that is yet to start.
pub struct Prepared {
    spec: ExecSpec,
    recorder: Recorder,
}

impl Prepared {
    pub fn is_task(&self) -> bool {
        self.recorder.key.task.is_some()
    }
}

impl Launcher {
    pub fn new(outputs: Arc<Outputs>, gpus: Vec<Device>, grace: Duration, token: Token) -> Arc<Self> {
        Arc::new(Self { outputs, gpus, grace, shims: Shims::new(token) })
    }

    pub fn template(&self, lease: u64, launch: Launch, gpus: &[u32]) -> Template {
        let devices = gpus.iter().filter_map(|index| self.gpus.get(*index as usize).map(|gpu| gpu.name.as_str()));
        let mut env = launch.env;
        env.insert("CUDA_VISIBLE_DEVICES".into(), Vec::from_iter(devices).join(","));
        if !gpus.is_empty() {
            // Indexes are NVML's. CUDA's own order puts the fastest device first.
            env.insert("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into());
        }
        let spec = ExecSpec {
            command: launch.command,
            env: env.into_iter().collect(),
            cwd: launch.cwd,
            caller_dir: launch.caller_dir,
            time_limit: launch.time_limit_ms.map(Duration::from_millis),
            grace: self.grace,
            descriptor_limit: process::original_descriptor_limit(),
        };
        Template { lease, spec, is_attached: launch.attached }
    }

    pub fn prepare(&self, template: &Template, task: Option<TaskInput>) -> Prepared {
        let key = OutputKey { lease: template.lease, task: task.as_ref().map(|task| task.index) };
        let mut spec = template.spec.clone();
        if let Some(TaskInput { index, line }) = task {
            spec.env.push(("MUSTER_TASK".into(), index.to_string()));
            spec.env.extend(line.map(|line| ("MUSTER_LINE".into(), line)));
        }
        Prepared { spec, recorder: self.outputs.create(key, template.is_attached) }
    }

    /// Returns once every process of the command is gone. An error is the node's fault, and nothing has run.
    pub async fn run(
        &self,
        command: Prepared,
        stop: &CancellationToken,
        on_stuck: impl Fn(String),
    ) -> io::Result<(Exit, Recording)> {
        let (stdout, stderr, pipes) = pipes()?;
        let mut shim = self.shims.take().await?;
        if let Err(error) = shim.run(command.spec, pipes).await {
            shim.end().await;
            return Err(error);
        }
        // On its own, since a reader that is slow to take the last of the output must not hold the resources.
        let recording = command.recorder.spawn(stdout, stderr);
        let Some(outcome) = await_outcome(&mut shim, stop, on_stuck).await else {
            shim.end().await;
            let message = "the process that supervised it was killed".into();
            return Ok((Exit { code: 128 + Signal::KILL.as_raw(), message }, recording));
        };
        self.shims.give_back(shim);
        Ok((outcome?, recording))
    }

    /// Whether the node has what it takes to start a command.
    pub async fn check(&self) -> io::Result<()> {
        let _pipes = pipes()?;
        self.shims.start().await.map(|shim| self.shims.give_back(shim))
    }

    pub async fn keep_trimming(self: Arc<Self>) {
        self.shims.keep_trimming().await;
    }
}

fn pipes() -> io::Result<(pipe::Receiver, pipe::Receiver, Pipes)> {
    let (stdout, stdout_end) = io::pipe()?;
    let (stderr, stderr_end) = io::pipe()?;
    let receiver = |pipe: io::PipeReader| pipe::Receiver::from_owned_fd(pipe.into());
    Ok((receiver(stdout)?, receiver(stderr)?, [stdout_end.into(), stderr_end.into()]))
}

/// `None` if the shim ends without saying how the command did.
async fn await_outcome(
    shim: &mut Shim,
    stop: &CancellationToken,
    on_stuck: impl Fn(String),
) -> Option<io::Result<Exit>> {
    let mut has_passed_on_the_stop = false;
    loop {
        tokio::select! {
            news = shim.connection.receive() => match news? {
                News::Exited(exit) => return Some(Ok(exit)),
                News::NeverStarted(cause) => return Some(Err(io::Error::other(cause))),
                News::Stuck(trouble) => on_stuck(trouble),
                News::Ready => {}
            },
            () = stop.cancelled(), if !has_passed_on_the_stop => {
                has_passed_on_the_stop = true;
                // If this fails the shim is dead, which the next turn of the loop finds.
                let _ = shim.connection.send(&Order::Stop).await;
            }
        }
    }
}
