//! One port for gRPC and HTTP, with or without TLS.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use rustls::server::Acceptor;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::body::Body;
use tower::ServiceBuilder;

use super::auth::{AuthLayer, log_refusal, proof_for_client};
use super::limits::{ConnectionState, UnauthenticatedConnections};
use super::metrics::MetricsLayer;
use super::trace::TraceLayer;
use super::{Authenticator, Routes, SERVER_WINDOW, STREAM_WINDOW, Socket, redirect, tune};
use crate::Token;
use crate::address::{Address, is_loopback};
use crate::tls::{Tls, loopback, proof};

/// A whole fleet reconnects at once after a restart. The kernel caps this at `somaxconn`.
const BACKLOG: u32 = 16_384;
const TLS_HANDSHAKE_RECORD: u8 = 0x16;
/// No other path is redirected, since a load balancer's probe would take that for health.
const BROWSERS_REQUEST: &[u8; 6] = b"GET / ";

/// Where a connection may do without a certificate.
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
    /// A cluster's token, if the other GCSs of that cluster may ask for a proof from anywhere.
    pub members_of: Option<Token>,
    /// Serves callers on this machine in place of the other routes.
    pub local_routes: Option<Routes>,
}

/// An extension of each request whose connection comes from another machine.
#[derive(Clone, Copy)]
pub struct FromAnotherMachine;

/// Dropping it closes the port, and every connection.
pub struct Serving {
    task: AbortOnDropHandle<()>,
    closing: CancellationToken,
}

impl Serving {
    /// Tells clients to take their next calls elsewhere, and gives those under way until `timeout` to end.
    pub async fn close(self, timeout: Duration) {
        self.closing.cancel();
        let _ = tokio::time::timeout(timeout, self.task).await;
    }
}

impl Listener {
    pub async fn bind(address: &Address) -> anyhow::Result<Self> {
        let bind = async {
            let local = *address.resolve().await?.first().ok_or(io::ErrorKind::AddrNotAvailable)?;
            let socket = if local.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            if local.is_ipv6() {
                socket2::SockRef::from(&socket).set_only_v6(false)?;
            }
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
        Ok(Self { socket, address, tls: None, plaintext: Plaintext::default(), members_of: None, local_routes: None })
    }

    /// For one that speaks no gRPC itself.
    pub fn into_socket(self) -> TcpListener {
        self.socket
    }

    /// Serves in a task of its own: called from `block_on`, every new connection would cost a hop between threads.
    pub fn spawn(self, routes: Routes, authenticator: Arc<dyn Authenticator>) -> Serving {
        let closing = CancellationToken::new();
        let task = tokio::spawn(self.serve_until(closing.clone(), routes, authenticator));
        Serving { task: AbortOnDropHandle::new(task), closing }
    }

    /// Serves until dropped, which closes every connection.
    pub async fn serve(self, routes: Routes, authenticator: Arc<dyn Authenticator>) {
        self.serve_until(CancellationToken::new(), routes, authenticator).await;
    }

    async fn serve_until(mut self, closing: CancellationToken, routes: Routes, authenticator: Arc<dyn Authenticator>) {
        let server = Arc::new(Server {
            routes: Arc::new(routes),
            local_routes: self.local_routes.take().map(Arc::new),
            authenticator,
            tls: self.tls.clone(),
            plaintext: self.plaintext,
            member_token: self.members_of.as_ref().map(Token::for_members),
            closing,
        });
        let unauthenticated = Arc::<UnauthenticatedConnections>::default();
        let mut connections = JoinSet::new();
        loop {
            let (socket, peer) = tokio::select! {
                Some(_) = connections.join_next() => continue,
                accepted = self.accept() => accepted,
                () = server.closing.cancelled() => break,
            };
            let (server, connection) = (server.clone(), unauthenticated.admit(peer).await);
            connections.spawn(async move {
                tokio::select! {
                    biased;
                    result = server.detect_tls(socket, &connection) => tracing::debug!(%peer, ?result, "connection ended"),
                    () = connection.auth_deadline() => tracing::debug!(%peer, "closing an unauthenticated connection"),
                }
            });
        }
        drop(self);
        connections.join_all().await;
    }

    async fn accept(&self) -> (TcpStream, SocketAddr) {
        loop {
            match self.socket.accept().await {
                Ok((socket, peer)) => return (socket, SocketAddr::new(peer.ip().to_canonical(), peer.port())),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept connections; if open files ran out, raise `ulimit -n`");
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }
}

/// What the connections of one port share.
struct Server {
    routes: Arc<Routes>,
    local_routes: Option<Arc<Routes>>,
    authenticator: Arc<dyn Authenticator>,
    tls: Option<Arc<Tls>>,
    plaintext: Plaintext,
    member_token: Option<Token>,
    closing: CancellationToken,
}

impl Server {
    async fn detect_tls(&self, socket: TcpStream, connection: &Arc<ConnectionState>) -> io::Result<()> {
        tune(&socket)?;
        let is_local =
            is_loopback(&connection.peer) || socket.local_addr()?.ip().to_canonical() == connection.peer.ip();
        let routes = match &self.local_routes {
            Some(local) if is_local => local.clone(),
            _ => self.routes.clone(),
        };
        let mut first = [0; BROWSERS_REQUEST.len()];
        socket.peek(&mut first).await?;
        let socket: Box<dyn Socket> = if first[0] == TLS_HANDSHAKE_RECORD {
            // Boxed, or every plain connection would be as large as a TLS handshake.
            Box::pin(self.accept_tls(socket, connection.peer)).await?
        } else if self.plaintext.allows(&connection.peer) {
            Box::new(socket)
        } else if first == *BROWSERS_REQUEST {
            return Box::pin(redirect::to_https(socket)).await;
        } else {
            return Err(io::Error::other("TLS is required"));
        };
        self.serve_connection(socket, routes, is_local, connection).await
    }

    async fn accept_tls(&self, socket: TcpStream, peer: SocketAddr) -> io::Result<Box<dyn Socket>> {
        let start = LazyConfigAcceptor::new(Acceptor::default(), socket).await?;
        let proof_name = proof::requested(&start.client_hello()).map(str::to_owned);
        let wants_loopback = start.client_hello().server_name() == Some(loopback::NAME) && self.plaintext.allows(&peer);
        let config =
            if wants_loopback { loopback::server() } else { self.tls_config(proof_name.as_deref(), peer).await? };
        Ok(Box::new(start.into_stream(config).await?))
    }

    /// Except between members, a proof stands in only for plain text, so that it is no way round a demand for certificates.
    async fn tls_config(&self, proof_name: Option<&str>, peer: SocketAddr) -> io::Result<Arc<ServerConfig>> {
        let Some(name) = proof_name else {
            let config = self.tls.as_ref().and_then(|tls| tls.server());
            return config.ok_or_else(|| io::Error::other("there is no certificate"));
        };
        let may_do_without = self.plaintext.allows(&peer);
        if !may_do_without && self.member_token.is_none() {
            return Err(io::Error::other("TLS with a certificate is required"));
        }
        let mut found = self.member_token.as_ref().and_then(|token| token.proof(name));
        if found.is_none() && may_do_without {
            found = proof_for_client(&*self.authenticator, name).await;
        }
        if found.is_none() {
            log_refusal(peer, "the token is wrong");
        }
        Ok(proof::server(found.as_ref()))
    }

    async fn serve_connection(
        &self,
        socket: Box<dyn Socket>,
        routes: Arc<Routes>,
        is_local: bool,
        connection: &Arc<ConnectionState>,
    ) -> io::Result<()> {
        let service = ServiceBuilder::new()
            .map_request(move |mut request: http::Request<_>| {
                if !is_local {
                    request.extensions_mut().insert(FromAnotherMachine);
                }
                request.map(Body::new)
            })
            .layer(MetricsLayer)
            .layer(TraceLayer::new(connection.peer))
            .layer(connection.clone().request_limit())
            .layer(AuthLayer { authenticator: self.authenticator.clone(), connection: connection.clone() })
            .service_fn(move |request| routes.answer(request));

        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(64 << 10);
        builder
            .http2()
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(SERVER_WINDOW)
            .auto_date_header(false)
            // Ray holds a call open for every actor that is being created.
            .max_concurrent_streams(None)
            // By default 20 cancelled calls in a burst close the connection, with every other call on it.
            .max_pending_accept_reset_streams(16_384);
        let mut serving = pin!(builder.serve_connection(TokioIo::new(socket), TowerToHyperService::new(service)));
        // A token of its own, or every connection would take the same lock whenever it wakes.
        let closing = self.closing.child_token();
        tokio::select! {
            biased;
            ended = &mut serving => return ended.map_err(io::Error::other),
            () = closing.cancelled() => serving.as_mut().graceful_shutdown(),
        }
        serving.await.map_err(io::Error::other)
    }
}
