//! One port for gRPC and HTTP, with or without TLS.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tonic::body::Body;
use tower::ServiceBuilder;

use super::strangers::Strangers;
use super::{CONNECTION_WINDOW, Gate, Guard, Routes, STREAM_WINDOW, tune};
use crate::address::{Address, is_loopback};
use crate::tls::Tls;

/// A whole fleet reconnects at once after a restart. The kernel caps this at `somaxconn`.
const BACKLOG: u32 = 16_384;
const TLS_HANDSHAKE_RECORD: u8 = 0x16;

/// Where a connection may do without TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Plaintext {
    Nowhere,
    #[default]
    OnLoopback,
    Anywhere,
}

impl Plaintext {
    /// As the flag `--plaintext` says.
    pub fn from_flag(anywhere: bool) -> Self {
        if anywhere { Self::Anywhere } else { Self::OnLoopback }
    }

    pub(super) fn allows(self, peer: &SocketAddr) -> bool {
        self == Self::Anywhere || (self == Self::OnLoopback && is_loopback(peer))
    }
}

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
    pub tls: Option<Arc<Tls>>,
    pub plaintext: Plaintext,
}

impl Listener {
    pub async fn bind(address: &Address) -> anyhow::Result<Self> {
        let bind = async {
            let local = *address.resolve().await?.first().ok_or(io::ErrorKind::AddrNotAvailable)?;
            let socket = if local.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(local)?;
            socket.listen(BACKLOG)
        };
        let socket = bind.await.map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => {
                anyhow::anyhow!("{address} is in use: stop what listens there, or pass another --listen")
            }
            _ => anyhow::anyhow!("cannot listen on {address} (see --listen): {error}"),
        })?;
        let address = socket.local_addr().context("the listening socket has no address")?;
        Ok(Self { socket, address, tls: None, plaintext: Plaintext::default() })
    }

    /// Serves in a task of its own: called from `block_on`, every new connection would cost a hop between threads.
    pub fn spawn(self, routes: Routes, guard: Arc<dyn Guard>) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(tokio::spawn(async { self.serve(routes, guard).await }))
    }

    /// Serves until dropped, which closes every connection.
    pub async fn serve(self, routes: Routes, guard: Arc<dyn Guard>) -> ! {
        let strangers = Arc::<Strangers>::default();
        let mut connections = JoinSet::new();
        loop {
            let (socket, peer) = tokio::select! {
                Some(_) = connections.join_next() => continue,
                accepted = self.accept() => accepted,
            };
            let visit = strangers.admit();
            let gate = Gate { inner: routes.clone(), guard: guard.clone(), visit: visit.clone() };
            let served = greet(socket, self.tls.clone(), self.plaintext.allows(&peer), gate);
            connections.spawn(async move {
                tokio::select! {
                    biased;
                    result = served => tracing::debug!(%peer, ?result, "connection ended"),
                    () = visit.overstayed() => tracing::debug!(%peer, "closing a connection that showed no token"),
                }
            });
        }
    }

    async fn accept(&self) -> (TcpStream, SocketAddr) {
        loop {
            match self.socket.accept().await {
                Ok(accepted) => return accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept connections; if open files ran out, raise `ulimit -n`");
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }
}

async fn greet(socket: TcpStream, tls: Option<Arc<Tls>>, plain_allowed: bool, gate: Gate<Routes>) -> io::Result<()> {
    tune(&socket)?;
    let mut first = [0];
    socket.peek(&mut first).await?;
    if first != [TLS_HANDSHAKE_RECORD] {
        return if plain_allowed { converse(socket, gate).await } else { Err(io::Error::other("TLS is required")) };
    }
    let acceptor = tls.and_then(|tls| tls.acceptor()).ok_or_else(|| io::Error::other("there is no certificate"))?;
    // Boxed, or every plain connection would carry the room for a TLS session.
    Box::pin(async { converse(acceptor.accept(socket).await?, gate).await }).await
}

async fn converse(io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, gate: Gate<Routes>) -> io::Result<()> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(64 << 10);
    builder
        .http2()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .auto_date_header(false)
        // Ray holds a call open for every actor that is being created.
        .max_concurrent_streams(None)
        // By default 20 cancelled calls in a burst close the connection, with every other call on it.
        .max_pending_accept_reset_streams(16_384);
    let service = ServiceBuilder::new().map_request(|request: http::Request<_>| request.map(Body::new)).service(gate);
    builder.serve_connection(TokioIo::new(io), TowerToHyperService::new(service)).await.map_err(io::Error::other)
}
