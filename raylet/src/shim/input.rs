//! A command's input, from its client.
//!
//! The shim keeps the count of what the command has been given, so nothing is lost or repeated when a raylet or a GCS
//! is replaced. Each write has a connection of its own.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use muster_proto::v1::{Input, WriteInputReply};
use prost::Message;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::{protocol, terminal};

/// How long a write waits for a command that is not reading.
const PATIENCE: Duration = Duration::from_secs(1);

/// The raylet's side.
pub async fn write(lease: u64, input: &Input) -> io::Result<WriteInputReply> {
    let mut shim = framed(UnixStream::connect(socket_path(lease)).await?)?;
    shim.send(bytes::Bytes::from(input.encode_to_vec())).await?;
    receive(&mut shim).await
}

/// The raylet checks which account listens, so this must not be done with the rights of the command's.
pub fn listen(lease: u64) -> io::Result<UnixListener> {
    UnixListener::bind(socket_path(lease))
}

pub struct Feed {
    listener: UnixListener,
    /// `None` once closed.
    sink: Option<Arc<AsyncFd<OwnedFd>>>,
    is_terminal: bool,
    taken: u64,
}

impl Feed {
    pub fn new(listener: UnixListener, sink: Arc<AsyncFd<OwnedFd>>, is_terminal: bool) -> Self {
        Self { listener, sink: Some(sink), is_terminal, taken: 0 }
    }

    /// Returns if the client has been silent for `lost_after` while the input is open. Closing that instead would pass
    /// a part off as the whole.
    pub async fn serve_until_deserted(mut self, lost_after: Duration) {
        loop {
            match timeout(lost_after, self.listener.accept()).await {
                Ok(Ok((socket, _))) => _ = timeout(3 * PATIENCE, self.answer(socket)).await,
                Ok(Err(_)) => tokio::time::sleep(PATIENCE / 10).await,
                Err(_) if self.sink.is_some() => return,
                Err(_) => {}
            }
            if self.is_terminal && self.sink.is_none() {
                return;
            }
        }
    }

    async fn answer(&mut self, socket: UnixStream) -> io::Result<()> {
        let mut raylet = framed(socket)?;
        let input = receive(&mut raylet).await?;
        if let Ok(Err(_)) = timeout(PATIENCE, self.pass_on(input)).await {
            self.sink = None;
        }
        let reply = WriteInputReply { taken: self.taken, closed: self.sink.is_none() };
        raylet.send(bytes::Bytes::from(reply.encode_to_vec())).await
    }

    /// It is safe to cancel.
    async fn pass_on(&mut self, Input { offset, data, ends, resize }: Input) -> io::Result<()> {
        let Some(sink) = &self.sink else { return Ok(()) };
        if offset > self.taken {
            return Ok(());
        }
        if self.is_terminal
            && let Some(size) = resize
        {
            terminal::resize(sink.get_ref(), size.rows, size.columns)?;
        }
        while let Some(rest @ [_, ..]) = data.get((self.taken - offset) as usize..) {
            self.taken += sink.async_io(Interest::WRITABLE, |sink| Ok(rustix::io::write(sink, rest)?)).await? as u64;
        }
        if ends {
            self.sink = None;
        }
        Ok(())
    }
}

/// `descriptor` must be the shim's alone, since it stops blocking.
#[allow(unsafe_code, reason = "tokio cannot know that the descriptor stays open")]
pub fn watch(descriptor: OwnedFd) -> io::Result<Arc<AsyncFd<OwnedFd>>> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped.
    Ok(Arc::new(unsafe { AsyncFd::register(descriptor) }?))
}

fn socket_path(lease: u64) -> String {
    protocol::socket_path(&format!("muster-input-{lease}"))
}

fn framed(socket: UnixStream) -> io::Result<Framed<UnixStream, LengthDelimitedCodec>> {
    if !protocol::is_our_user(&socket) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(Framed::new(socket, LengthDelimitedCodec::new()))
}

async fn receive<M: Message + Default>(peer: &mut Framed<UnixStream, LengthDelimitedCodec>) -> io::Result<M> {
    Ok(M::decode(peer.next().await.ok_or(io::ErrorKind::UnexpectedEof)??.freeze())?)
}
