//! The raylet's side of running a command: handing it to a [`crate::shim`], and collecting its output and its exit.

mod adoption;
mod shims;
mod strays;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use muster_common::resources::CPU;
use muster_common::{process, time};
use muster_proto::v1::{Grant, Launch, TaskInput};
use tokio::net::unix::pipe;

pub use self::adoption::{Adopted, Unidentified};
pub use self::shims::{Shim, Shims};
use crate::detect::Device;
use crate::health::GpuWatch;
use crate::output::{LeaseOutput, Outputs, Recorder, Recording};
use crate::shim::protocol::{self, CommandInfo, ExecSpec, Identity, Order, Stdin};

/// Without it, numerical libraries start a thread for each of the machine's cores, however few the command has.
const THREADS_VARIABLE: &str = "OMP_NUM_THREADS";

pub struct Launcher {
    pub outputs: Arc<Outputs>,
    pub shims: Arc<Shims>,
    pub gpus: Vec<Device>,
    pub gpu_watch: GpuWatch,
    pub grace: Duration,
    pub run_as: Option<String>,
    /// With which a command finds the GCS.
    pub gcs_variables: Vec<(String, String)>,
}

/// What the commands of one lease have in common.
pub struct Template {
    spec: ExecSpec,
    pub output: Arc<LeaseOutput>,
}

/// A command whose output exists, and that is yet to start.
pub struct Prepared {
    pub spec: Box<ExecSpec>,
    recorder: Recorder,
}

impl Launcher {
    pub fn template(&self, lease: u64, grant: Grant, launch: Launch) -> Template {
        let gpus = Vec::from_iter(grant.gpus.iter().filter_map(|index| self.gpus.get(*index as usize)));
        let cpus = grant.resources.get(CPU).copied().unwrap_or_default();
        let mut env = BTreeMap::from_iter(self.gcs_variables.iter().cloned().chain(launch.env));
        env.entry("MUSTER_CPUS".into()).or_insert(cpus.to_string());
        let has_moved = self.gpu_watch.are_indexes_unreliable();
        let names = gpus.iter().map(|gpu| if has_moved { &gpu.uuid } else { &gpu.name });
        env.insert("CUDA_VISIBLE_DEVICES".into(), { names }.join(","));
        if !gpus.is_empty() {
            // Indexes are NVML's. CUDA's own order puts the fastest device first.
            env.insert("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into());
        }
        if std::env::var_os(THREADS_VARIABLE).is_none() {
            env.entry(THREADS_VARIABLE.into()).or_insert_with(|| cpus.floor().max(1.0).to_string());
        }
        let stdin = match launch.terminal {
            Some(terminal) => {
                env.entry("TERM".into())
                    .or_insert(if terminal.kind.is_empty() { "xterm" } else { &terminal.kind }.into());
                Some(Stdin::Terminal(terminal))
            }
            None => launch.stdin.then_some(Stdin::Pipe(())),
        };
        let info = CommandInfo {
            lease,
            task: None,
            run_id: grant.run_id,
            resources: grant.resources,
            gpus: gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            is_attached: launch.attached,
            pause_after_ms: launch.pause_after_ms,
        };
        let spec = ExecSpec {
            info,
            start_record: None,
            command: launch.command,
            env,
            cwd: launch.cwd,
            caller_dir: launch.caller_dir,
            output_file: Some(launch.output).filter(|path| !path.is_empty()),
            stdin,
            time_limit_ms: launch.time_limit_ms,
            grace_ms: launch.grace_ms.unwrap_or(time::millis(self.grace)),
            lost_after_ms: launch.lost_after_ms,
            renewed_at_ms: 0,
            descriptor_limit: process::original_descriptor_limit(),
            identity: Identity { owner: launch.owner, submitter: launch.submitter, run_as: self.run_as.clone() },
            tools: launch.tools.unwrap_or_default(),
            warning: launch.warning,
        };
        Template { spec, output: self.outputs.of_lease(lease) }
    }

    /// The inverse of what [`Launcher::template`] tells a shim. A GPU that is no longer offered is left out.
    pub fn grant_of(&self, info: &CommandInfo) -> Grant {
        let gpus = (0..).zip(&self.gpus).filter(|(_, gpu)| info.gpus.contains(&gpu.uuid)).map(|(index, _)| index);
        Grant {
            run_id: info.run_id.clone(),
            resources: info.resources.clone(),
            gpus: gpus.collect(),
            needs_port: false,
        }
    }

    /// Whether the node has what it takes to start a command.
    pub async fn check(&self) -> io::Result<()> {
        let _pipes = [io::pipe()?, io::pipe()?];
        self.shims.start().await.map(|shim| self.shims.keep(shim))
    }
}

impl Template {
    pub fn prepare(&self, task: Option<TaskInput>) -> Prepared {
        let mut spec = Box::new(self.spec.clone());
        if let Some(TaskInput { index, line }) = task {
            spec.info.task = Some(index);
            spec.output_file = spec.output_file.map(|path| path.replace("{task}", &index.to_string()));
            spec.env.insert("MUSTER_TASK".into(), index.to_string());
            spec.env.extend(line.map(|line| ("MUSTER_LINE".into(), line)));
        }
        Prepared { recorder: self.output.create(spec.info.task, spec.info.is_attached), spec }
    }
}

impl Prepared {
    /// An error is the node's fault, and nothing has run.
    pub async fn start_on(self, shim: &mut Shim) -> io::Result<Recording> {
        let (stdout, stdout_end) = io::pipe()?;
        let (stderr, stderr_end) = io::pipe()?;
        let [stdout, stderr] = receivers([stdout.into(), stderr.into()])?;
        let pipes = shim.pipes.as_ref().expect("a shim that was adopted is given no command");
        protocol::send_pipes(pipes, &[stdout_end.as_fd(), stderr_end.as_fd(), stdout.as_fd(), stderr.as_fd()])?;
        shim.connection.queue(Order::Run(self.spec));
        shim.connection.flush().await?;
        Ok(self.recorder.spawn(stdout, stderr))
    }
}

fn receivers([stdout, stderr]: [OwnedFd; 2]) -> io::Result<[pipe::Receiver; 2]> {
    Ok([pipe::Receiver::from_owned_fd(stdout)?, pipe::Receiver::from_owned_fd(stderr)?])
}
