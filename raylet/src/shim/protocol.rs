//! What a raylet and its shims say to each other.
//!
//! A raylet that is upgraded in place meets the shims of the release before it. So what they send must stay readable,
//! and they must understand `Stop`, `Vouch` and `Release`.

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use muster_common::text;
use muster_proto::v1::ResourceUse;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::cgroups::{Limits, Parent};
use crate::output::StartRecord;

const KILLED_CODE: i32 = 128 + libc::SIGKILL;

/// Holds a shim's name, in its environment and in that of all that it starts.
pub const NAME_VARIABLE: &str = "MUSTER_SHIM";

/// A shim's one argument.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub cgroups: Option<Parent>,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Its [`Pipes`] have been sent.
    Run(Box<ExecSpec>),
    Stop,
    /// The GCS has vouched for the node, as of this time since boot.
    Vouch(Duration),
    /// The GCS has all that the lease produced.
    Release,
}

/// It is sent, since in the shim's own environment the command's would act on the shim.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExecSpec {
    pub memo: Memo,
    /// With the first command of a lease.
    pub start_record: Option<StartRecord>,
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    pub cwd: String,
    pub caller_dir: String,
    /// The user's file. Empty if output goes to the pipes.
    pub output: String,
    pub stdin: Stdin,
    pub limits: Limits,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
    /// How long the command goes on without a raylet.
    pub lost_after: Duration,
    /// As in [`Order::Vouch`].
    pub vouched_at: Duration,
    /// The soft limit that the raylet was started with, before it raised its own.
    pub descriptor_limit: Option<u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Stdin {
    Null,
    Pipe,
    Terminal { rows: u32, columns: u32 },
}

/// What another raylet would need in order to take a command over.
#[derive(Clone, Serialize, Deserialize)]
pub struct Memo {
    pub lease: u64,
    pub task: Option<u32>,
    pub run_id: String,
    pub resources: BTreeMap<String, f64>,
    /// By UUID.
    pub gpus: Vec<String>,
    pub is_attached: bool,
    /// How long after the time that was last vouched for the command is paused. `None`: never.
    pub pause_after: Option<Duration>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum News {
    /// The first, to the raylet that started it. It says why, if it was to have a cgroup and has none.
    Ready(Result<(), String>),
    /// The first, to another raylet, after the pipes. With the results of the lease's earlier tasks.
    Holding(Box<Memo>, Vec<Exit>),
    Using(Use),
    /// Why the command's processes cannot be stopped. The shim goes on trying.
    Stuck(String),
    /// Every process is gone.
    Exited(Exit),
    /// The node lacked something, and the command has not run.
    NeverStarted(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Exit {
    pub code: i32,
    pub message: String,
    /// On an [`Order::Stop`].
    pub was_stopped: bool,
    pub run_time: Duration,
    pub used: Use,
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

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Use {
    pub peak_memory: u64,
    pub cpu: Duration,
}

impl From<Use> for ResourceUse {
    fn from(Use { peak_memory, cpu }: Use) -> Self {
        Self { peak_memory, cpu_us: cpu.as_micros() as u64, run_time_ms: 0 }
    }
}

/// An end of a command's stdout, and one of its stderr.
pub type Pipes = [OwnedFd; 2];

/// The socket at which a shim that has lost its raylet waits for another. It needs no file, and ends with the shim.
pub fn socket_path(name: &str) -> String {
    format!("\0{name}")
}

/// Anyone on the machine can reach or bind such a socket, so each side checks the other.
pub fn is_our_user(socket: &tokio::net::UnixStream) -> bool {
    socket.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}

pub struct Connection(Framed<tokio::net::UnixStream, LengthDelimitedCodec>);

impl Connection {
    pub fn new(socket: tokio::net::UnixStream) -> Self {
        Self(Framed::new(socket, LengthDelimitedCodec::new()))
    }

    pub fn from_std(socket: std::os::unix::net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(socket).map(Self::new)
    }

    /// It goes out during [`Connection::flush`] or [`Connection::receive`], so a hung peer holds nothing up.
    pub fn queue(&mut self, message: &impl Serialize) {
        let frame = serde_json::to_vec(message).expect("it has no map with keys that are not text");
        self.0.start_send_unpin(bytes::Bytes::from(frame)).expect("it is far smaller than a frame may be");
    }

    pub fn is_backed_up(&self) -> bool {
        !self.0.write_buffer().is_empty()
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        SinkExt::<bytes::Bytes>::flush(&mut self.0).await
    }

    /// `None` once the other side is gone. It is safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let next = std::future::poll_fn(|context| {
            // If the other side is gone, reading shows it.
            let _ = SinkExt::<bytes::Bytes>::poll_flush_unpin(&mut self.0, context);
            self.0.poll_next_unpin(context)
        });
        serde_json::from_slice(&next.await?.ok()?).ok()
    }
}

pub fn send_pipes(socket: impl AsFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(descriptors));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub fn receive_pipes<const N: usize>(socket: impl AsFd) -> io::Result<[OwnedFd; N]> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    let descriptors = match attached.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    descriptors.try_into().map_err(|_| io::Error::other("the command's pipes did not arrive"))
}
