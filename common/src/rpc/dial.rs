//! Opening a connection, to a peer that has proved itself before it is sent anything.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use h2::client::SendRequest;
use http::header::{AUTHORIZATION, CONTENT_TYPE, TE};
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderMap, HeaderValue, Uri};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::status::{broken, unproven, unreachable};
use super::{CLIENT_WINDOW, Channel, LARGEST_HEADERS, LARGEST_MESSAGE, Plaintext, STREAM_WINDOW, Socket, tune};
use crate::tls::{Tls, proof};
use crate::{Address, Addresses, Token, TokenFile};

/// How long one of a name's addresses is tried alone, as RFC 8305 advises.
const HEAD_START: Duration = Duration::from_millis(250);

/// How to reach, and be let in by, one kind of peer.
#[derive(Clone, Default)]
pub struct Dialer {
    pub token: Option<Token>,
    /// Shown in place of `token`.
    pub token_file: Option<Arc<TokenFile>>,
    pub tls: Option<Arc<Tls>>,
    /// Which peers may be dialled when there is no `tls`. Unless that is anywhere, they must give a [`proof`].
    pub plaintext: Plaintext,
    pub reply_limit: usize,
    /// Wherever the peer is, it must give a [`proof`] of [`Token::for_members`], and needs no certificate.
    pub expects_member: bool,
}

impl Dialer {
    /// For one GCS of a cluster to reach another.
    pub fn between_members(token: Token) -> Self {
        Self { token: Some(token), reply_limit: LARGEST_MESSAGE, expects_member: true, ..Self::default() }
    }

    /// Given several addresses, it leads to whichever is the leader's.
    pub fn channel(&self, addresses: impl Into<Addresses>) -> Channel {
        Channel::new(addresses.into(), self.clone())
    }

    /// With the token, and yet to be [`addressed`](Self::addressed).
    pub(super) fn head_of_call(&self, path: &'static str, mut headers: HeaderMap) -> http::Request<()> {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert(TE, HeaderValue::from_static("trailers"));
        if let Some(file) = &self.token_file {
            headers.insert(AUTHORIZATION, file.current().header());
        } else if let Some(token) = &self.token {
            headers.insert(AUTHORIZATION, token.header());
        }
        let mut head = http::Request::new(());
        *head.method_mut() = http::Method::POST;
        *head.uri_mut() = PathAndQuery::from_static(path).into();
        *head.headers_mut() = headers;
        head
    }

    pub(super) fn addressed(&self, mut head: http::Request<()>, to: &Address) -> http::Request<()> {
        let scheme = if self.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
        let path = head.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        let uri = Uri::builder().scheme(scheme).authority(to.authority()).path_and_query(path);
        *head.uri_mut() = uri.build().expect("all parts are valid");
        head
    }

    pub(super) async fn dial(&self, address: &Address) -> Result<Box<dyn Socket>, Status> {
        let mut candidates = address.resolve().await.map_err(unreachable)?;
        candidates.retain(|candidate| self.expects_member || self.tls.is_some() || self.plaintext.allows(candidate));
        if candidates.is_empty() {
            return Err(Status::failed_precondition(format!(
                "{address} is not on loopback, so it needs TLS: \
                 pass the --pin that the GCS printed, or --tls-ca, or --plaintext"
            )));
        }
        let socket = connect_to_any(candidates).await.map_err(unreachable)?;
        tune(&socket).map_err(unreachable)?;
        let proven = match &self.token {
            Some(token) if self.expects_member => Some(token.for_members()),
            Some(token) if self.tls.is_none() && self.plaintext != Plaintext::Anywhere => Some(token.clone()),
            _ => None,
        };
        let session = match (&proven, &self.tls) {
            (Some(token), _) => {
                let (connector, name) = proof::connector(token);
                connector.connect(name, socket).await.map_err(|error| match error.kind() {
                    _ if proof::was_declined(&error) => Status::unauthenticated("the token is wrong"),
                    io::ErrorKind::InvalidData => unproven(address),
                    _ => unreachable(error),
                })?
            }
            (None, Some(tls)) => {
                let (connector, name) = tls.connector(address.host()).map_err(unreachable)?;
                connector.connect(name, socket).await.map_err(|error| match error.kind() {
                    io::ErrorKind::InvalidData => {
                        Status::failed_precondition(format!("TLS with {address} failed: {error}"))
                    }
                    _ => unreachable(error),
                })?
            }
            (None, None) => return Ok(Box::new(socket)),
        };
        Ok(Box::new(session))
    }
}

/// One HTTP/2 connection, which closes when this is dropped.
pub(super) struct Connection {
    pub sender: SendRequest<Bytes>,
    pub address: Address,
    pub task: AbortOnDropHandle<()>,
}

impl Connection {
    pub async fn over(socket: Box<dyn Socket>, address: &Address) -> Result<Self, Status> {
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CLIENT_WINDOW)
            // As gRPC's C++ clients do; a large reply then costs the server one write, not one for each 16 KiB.
            .max_frame_size(STREAM_WINDOW)
            .max_header_list_size(LARGEST_HEADERS)
            .enable_push(false)
            .handshake(socket)
            .await
            .map_err(broken)?;
        Ok(Self { sender, address: address.clone(), task: AbortOnDropHandle::new(tokio::spawn(connection.map(drop))) })
    }
}

/// Tries the next address as soon as one fails or has had its head start, and takes the first that connects.
pub(super) async fn connect_to_any(candidates: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut untried = candidates.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    loop {
        if let Some(candidate) = untried.next() {
            attempts.push(TcpStream::connect(candidate));
        }
        tokio::select! {
            attempt = attempts.next() => match attempt {
                Some(Ok(socket)) => return Ok(socket),
                // A refusal says more than the failure of an address that this machine cannot use.
                Some(Err(_)) if failure.kind() == io::ErrorKind::ConnectionRefused => {}
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            },
            () = tokio::time::sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}
