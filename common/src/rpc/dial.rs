//! Opening a connection, and telling apart the ways in which that fails.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use h2::client::SendRequest;
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::{CONNECTION_WINDOW, Channel, Plaintext, STREAM_WINDOW, tune};
use crate::tls::Tls;
use crate::{Address, Token};

/// How to reach, and be let in by, one kind of peer.
#[derive(Clone, Default)]
pub struct Dialer {
    pub token: Option<Token>,
    pub tls: Option<Arc<Tls>>,
    /// Where the token may be sent when there is no `tls`.
    pub plaintext: Plaintext,
    pub reply_limit: usize,
}

impl Dialer {
    pub fn channel(&self, address: Address) -> Channel {
        Channel::new(address, self.clone())
    }

    pub(super) async fn dial(&self, address: &Address) -> Result<Link, Status> {
        let mut candidates = address.resolve().await.map_err(unreachable)?;
        candidates.retain(|candidate| self.tls.is_some() || self.plaintext.allows(candidate));
        if candidates.is_empty() {
            return Err(Status::failed_precondition(format!(
                "{address} is not on loopback, so it needs TLS: \
                 pass the --pin that the GCS printed, or --tls-ca, or --plaintext"
            )));
        }
        let socket = connect_to_any(candidates).await.map_err(unreachable)?;
        tune(&socket).map_err(unreachable)?;
        let Some(tls) = &self.tls else { return Link::over(socket).await };
        let (connector, name) = tls.connector(address.host()).map_err(unreachable)?;
        let session = connector.connect(name, socket).await.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => Status::failed_precondition(format!("TLS with {address} failed: {error}")),
            _ => unreachable(error),
        })?;
        Link::over(session).await
    }
}

/// One HTTP/2 connection, which closes when this is dropped.
pub(super) struct Link {
    pub sender: SendRequest<Bytes>,
    pub connection: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl Link {
    async fn over(io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Self, Status> {
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            // As gRPC's C++ clients do; a large reply then costs the server one write, not one for each 16 KiB.
            .max_frame_size(STREAM_WINDOW)
            .max_header_list_size(64 << 10)
            .enable_push(false)
            .handshake(io)
            .await
            .map_err(broken)?;
        Ok(Self { sender, connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }
}

/// Tries each address in turn. A refusal says more than the failure of an address that this machine cannot use.
async fn connect_to_any(candidates: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for candidate in candidates {
        match TcpStream::connect(candidate).await {
            Ok(socket) => return Ok(socket),
            Err(error) if failure.kind() != io::ErrorKind::ConnectionRefused => failure = error,
            Err(_) => {}
        }
    }
    Err(failure)
}

/// Whether the peer's machine answered that nothing listens on the port.
pub fn was_refused(status: &Status) -> bool {
    errno(status) == Some(Errno::CONNREFUSED)
}

/// Whether the answer came from a process that has taken the peer's address, and knows neither its id nor its token.
pub fn was_another_process(status: &Status) -> bool {
    matches!(status.code(), Code::NotFound | Code::Unauthenticated)
}

/// Whether this machine lacked the descriptors or the memory to try.
pub fn was_not_sent(status: &Status) -> bool {
    matches!(errno(status), Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}

fn errno(status: &Status) -> Option<Errno> {
    Errno::from_io_error(std::error::Error::source(status)?.downcast_ref()?)
}

fn unreachable(error: io::Error) -> Status {
    let mut status = Status::unavailable(error.to_string());
    status.set_source(Arc::new(error));
    status
}

pub(super) fn broken(error: h2::Error) -> Status {
    Status::unavailable(format!("the connection broke: {error}"))
}
