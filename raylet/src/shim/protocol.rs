//! What a raylet and its shims say to each other.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Its [`Pipes`] have been sent.
    Run(ExecSpec),
    Stop,
}

/// It is sent, since in the shim's own environment the command's would act on the shim.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExecSpec {
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    pub cwd: String,
    pub caller_dir: String,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
    /// The soft limit that the raylet was started with, before it raised its own.
    pub descriptor_limit: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub enum News {
    Ready,
    /// Why the command's processes cannot be stopped. The shim goes on trying.
    Stuck(String),
    /// Every process is gone.
    Exited(Exit),
    /// The node lacked something, and the command has not run.
    NeverStarted(String),
}

#[derive(Serialize, Deserialize)]
pub struct Exit {
    pub code: i32,
    pub message: String,
}

/// The ends that a command writes its stdout and stderr to.
pub type Pipes = [OwnedFd; 2];

pub struct Connection(Framed<tokio::net::UnixStream, LengthDelimitedCodec>);

impl Connection {
    pub fn new(socket: std::os::unix::net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self(Framed::new(tokio::net::UnixStream::from_std(socket)?, LengthDelimitedCodec::new())))
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.send(bytes::Bytes::from(serde_json::to_vec(message)?)).await
    }

    /// `None` once the other side is gone. It is safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_slice(&self.0.next().await?.ok()?).ok()
    }
}

pub fn send_pipes(socket: impl AsFd, pipes: Pipes) -> io::Result<()> {
    let descriptors = pipes.each_ref().map(AsFd::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub fn receive_pipes(socket: impl AsFd) -> io::Result<Pipes> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    let descriptors = match attached.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    descriptors.try_into().map_err(|_| io::Error::other("the command's pipes did not arrive"))
}
