//! The messages, in protobuf. A tag is never changed or used again, and a field that a reader does not know is skipped.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::text;
use muster_proto::v1::{Cause, Lack, ResourceUse, Submitter, Terminal, Tools, Warning};
use prost::{Message, Oneof};

use crate::output::StartRecord;

const KILLED_CODE: i32 = 128 + libc::SIGKILL;

#[derive(Clone, PartialEq, Message)]
pub(super) struct OrderFrame {
    #[prost(oneof = "Order", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9")]
    pub order: Option<Order>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Order {
    /// Its [`Pipes`](super::Pipes) have been sent. Only the raylet that started a shim gives it a command.
    #[prost(message, tag = 1)]
    Run(Box<ExecSpec>),
    #[prost(message, tag = 2)]
    Stop(()),
    /// The node's permit has been renewed, as of these milliseconds since boot.
    #[prost(uint64, tag = 3)]
    Renew(u64),
    /// The GCS has all that the lease produced.
    #[prost(message, tag = 4)]
    Release(()),
    /// A stop because the raylet is leaving.
    #[prost(message, tag = 5)]
    Evict(()),
    #[prost(message, tag = 6)]
    Warn(()),
    /// The command has its warning's time before the stop.
    #[prost(message, tag = 7)]
    WarnAndStop(()),
    /// In milliseconds from the command's start.
    #[prost(uint64, tag = 8)]
    SetTimeLimit(u64),
    #[prost(uint32, tag = 9)]
    Signal(u32),
}

/// It is sent, since in the shim's own environment the command's would act on the shim.
#[derive(Clone, PartialEq, Message)]
pub struct ExecSpec {
    #[prost(message, required, tag = 1)]
    pub info: CommandInfo,
    /// With the first command of a lease.
    #[prost(message, optional, tag = 2)]
    pub start_record: Option<StartRecord>,
    #[prost(string, repeated, tag = 3)]
    pub command: Vec<String>,
    #[prost(btree_map = "string, string", tag = 4)]
    pub env: BTreeMap<String, String>,
    #[prost(string, tag = 5)]
    pub cwd: String,
    #[prost(string, tag = 6)]
    pub caller_dir: String,
    /// The user's file. `None` if output goes to the pipes.
    #[prost(string, optional, tag = 7)]
    pub output_file: Option<String>,
    /// `None` for `/dev/null`.
    #[prost(oneof = "Stdin", tags = "8, 9")]
    pub stdin: Option<Stdin>,
    #[prost(uint64, optional, tag = 10)]
    pub time_limit_ms: Option<u64>,
    #[prost(uint64, tag = 11)]
    pub grace_ms: u64,
    /// How long the command goes on without a raylet.
    #[prost(uint64, tag = 12)]
    pub lost_after_ms: u64,
    /// As in [`Order::Renew`].
    #[prost(uint64, tag = 13)]
    pub renewed_at_ms: u64,
    /// The soft limit that the raylet was started with, before it raised its own.
    #[prost(uint64, optional, tag = 14)]
    pub descriptor_limit: Option<u64>,
    #[prost(message, required, tag = 15)]
    pub identity: Identity,
    #[prost(message, required, tag = 16)]
    pub tools: Tools,
    #[prost(message, optional, tag = 17)]
    pub warning: Option<Warning>,
}

/// What decides the account that a command runs as.
#[derive(Clone, PartialEq, Message)]
pub struct Identity {
    #[prost(string, tag = 1)]
    pub owner: String,
    #[prost(enumeration = "Submitter", tag = 2)]
    pub submitter: i32,
    /// The raylet's `--run-as`.
    #[prost(string, optional, tag = 3)]
    pub run_as: Option<String>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Stdin {
    #[prost(message, tag = 8)]
    Pipe(()),
    #[prost(message, tag = 9)]
    Terminal(Terminal),
}

/// What another raylet would need in order to take a command over.
#[derive(Clone, PartialEq, Message)]
pub struct CommandInfo {
    #[prost(fixed64, tag = 1)]
    pub lease: u64,
    #[prost(uint32, optional, tag = 2)]
    pub task: Option<u32>,
    #[prost(string, tag = 3)]
    pub run_id: String,
    #[prost(btree_map = "string, double", tag = 4)]
    pub resources: BTreeMap<String, f64>,
    /// By UUID.
    #[prost(string, repeated, tag = 5)]
    pub gpus: Vec<String>,
    #[prost(bool, tag = 6)]
    pub is_attached: bool,
    /// How long after the permit's last renewal the command is paused. `None`: never.
    #[prost(uint64, optional, tag = 7)]
    pub pause_after_ms: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct NewsFrame {
    /// The shim's [`VERSION`](super::VERSION).
    #[prost(uint32, tag = 1)]
    pub version: u32,
    #[prost(oneof = "News", tags = "2, 3, 4, 5, 6, 7, 8")]
    pub news: Option<News>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum News {
    /// The first, to the raylet that started the shim.
    #[prost(message, tag = 2)]
    Ready(Ready),
    /// The first, to another raylet, after the pipes.
    #[prost(message, tag = 3)]
    Greeting(Box<Greeting>),
    #[prost(message, tag = 4)]
    Using(ResourceUse),
    /// Why the command's processes cannot be stopped. The shim goes on trying.
    #[prost(string, tag = 5)]
    Stuck(String),
    /// Every process is gone.
    #[prost(message, tag = 6)]
    Exited(Exit),
    /// The node cannot start any command, so this one has not run.
    #[prost(string, tag = 7)]
    NeverStarted(String),
    /// The node lacks what this command needs, so it has not run.
    #[prost(message, tag = 8)]
    Lacking(Lacking),
}

#[derive(Clone, PartialEq, Message)]
pub struct Lacking {
    #[prost(enumeration = "Lack", tag = 1)]
    pub lack: i32,
    #[prost(string, tag = 2)]
    pub message: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Ready {
    /// If the shim was to have a cgroup, and has none.
    #[prost(string, optional, tag = 1)]
    pub why_no_cgroup: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Greeting {
    /// Of the lease's latest command.
    #[prost(message, required, tag = 1)]
    pub info: CommandInfo,
    /// Of its earlier tasks.
    #[prost(message, repeated, tag = 2)]
    pub earlier: Vec<Exit>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Exit {
    #[prost(int32, tag = 1)]
    pub code: i32,
    #[prost(string, tag = 2)]
    pub message: String,
    /// On an [`Order::Stop`].
    #[prost(bool, tag = 3)]
    pub was_stopped: bool,
    #[prost(uint64, tag = 4)]
    pub run_time_us: u64,
    /// Without its run time.
    #[prost(message, required, tag = 5)]
    pub used: ResourceUse,
    #[prost(enumeration = "Cause", tag = 6)]
    pub cause: i32,
}

impl Order {
    pub fn is_a_stop(&self) -> bool {
        matches!(self, Self::Stop(()) | Self::Evict(()) | Self::WarnAndStop(()))
    }
}

impl News {
    pub fn lacking(lack: Lack, why: &anyhow::Error) -> Self {
        Self::Lacking(Lacking { lack: lack.into(), message: format!("{why:#}") })
    }
}

impl ExecSpec {
    pub fn lost_after(&self) -> Duration {
        Duration::from_millis(self.lost_after_ms)
    }
}

impl Exit {
    pub fn new(code: i32, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), ..Self::default() }
    }

    pub fn killed(message: impl Into<String>) -> Self {
        Self::new(KILLED_CODE, message)
    }

    /// `limit` is what the command asked for.
    pub fn out_of_memory(self, limit: Option<u64>) -> Self {
        let peak = text::size(self.used.peak_memory);
        let message = match limit.map(text::size) {
            Some(limit) => {
                format!("it ran out of memory: it asked for {limit}, and its peak was {peak}; raise --memory")
            }
            None => format!("its node ran out of memory: its own peak was {peak}, and it asked for none with --memory"),
        };
        Self { code: KILLED_CODE, message, ..self }
    }
}
