//! A client that connects when first used, and again after the connection breaks.
//!
//! It sits directly on h2: a GCS holds one for every node, and tonic's own channel adds a queue, two tasks and a
//! hop through each of them to every call.

use std::io;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use http::header::{AUTHORIZATION, CONTENT_TYPE, TE};
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderMap, HeaderValue, Uri};
use http_body::Frame;
use muster_proto::Method;
use parking_lot::Mutex;
use prost::Message;
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::codec::{Erased, decode, frame};
use super::{CONNECTION_WINDOW, Plaintext, STREAM_WINDOW, tune};
use crate::tls::Tls;
use crate::{Address, Token};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How to reach, and be let in by, one kind of peer.
#[derive(Clone)]
pub struct Dialer {
    pub token: Option<Token>,
    pub tls: Option<Arc<Tls>>,
    /// Where the token may be sent when there is no `tls`.
    pub plaintext: Plaintext,
    pub reply_limit: usize,
}

impl Dialer {
    pub fn channel(&self, address: Address) -> Channel {
        let (link, connecting, closed) = Default::default();
        Channel(Arc::new(Peer { address, dialer: self.clone(), link, connecting, closed }))
    }
}

/// The connection runs on the runtime of the call that opens it, and closes with the last clone and call.
#[derive(Clone)]
pub struct Channel(Arc<Peer>);

struct Peer {
    address: Address,
    dialer: Dialer,
    link: Mutex<Option<Arc<Link>>>,
    /// Held while connecting, so that concurrent calls share one connection.
    connecting: tokio::sync::Mutex<()>,
    closed: CancellationToken,
}

struct Link {
    sender: SendRequest<Bytes>,
    connection: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl Channel {
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// Any fault of the transport is `UNAVAILABLE`. There is no deadline, beyond that on connecting.
    pub async fn call<In: Message, Out: Message + Default>(
        &self,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Out, Status> {
        let mut replies = self.stream(method, request).await?;
        let reply = replies.next().await?.ok_or_else(|| Status::unavailable("the call ended without a reply"))?;
        replies.messages.trailers().await?;
        Ok(reply)
    }

    /// The deadline covers connecting. Missing it drops the connection: after a partition, a new one recovers at
    /// once, while TCP's retransmissions may have backed off for longer than a node has to live.
    pub async fn call_within<In: Message, Out: Message + Default>(
        &self,
        deadline: Duration,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Out, Status> {
        tokio::time::timeout(deadline, self.call(method, request)).await.unwrap_or_else(|_| {
            self.disconnect();
            Err(Status::deadline_exceeded(format!("no answer in {}", crate::text::span(deadline))))
        })
    }

    pub async fn stream<In: Message, Out>(
        &self,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Replies<Out>, Status> {
        let (link, response, mut body) = self.begin(method.path, HeaderMap::new()).await?;
        // If this fails, the peer has already answered or hung up, and the response says which.
        let _ = body.send_data(frame(request), true);
        self.replies(link, response).await
    }

    /// Streams both ways. Requests must be [`frame`]d.
    pub async fn converse<In, Out>(
        &self,
        method: Method<In, Out>,
        headers: HeaderMap,
    ) -> Result<(h2::SendStream<Bytes>, Replies<Out>), Status> {
        let (link, response, body) = self.begin(method.path, headers).await?;
        Ok((body, self.replies(link, response).await?))
    }

    /// Lets the connection close once the calls on it have ended. The next call opens another.
    pub fn disconnect(&self) {
        self.0.link.lock().take();
    }

    /// Fails the calls in flight, and all later ones.
    pub fn close(&self) {
        self.0.closed.cancel();
        if let Some(link) = self.0.link.lock().take() {
            link.connection.abort();
        }
    }

    async fn begin(
        &self,
        path: &'static str,
        mut headers: HeaderMap,
    ) -> Result<(Arc<Link>, ResponseFuture, h2::SendStream<Bytes>), Status> {
        let (link, mut sender) = match self.live_link().await {
            Some(live) => live,
            // Boxed, or every call would carry the room for a TLS handshake.
            None => Box::pin(self.connect()).await?,
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert(TE, HeaderValue::from_static("trailers"));
        headers.extend(self.0.dialer.token.as_ref().map(|token| (AUTHORIZATION, token.header())));
        let scheme = if self.0.dialer.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
        let uri = Uri::builder().scheme(scheme).authority(self.0.address.authority());
        let mut request = http::Request::new(());
        *request.method_mut() = http::Method::POST;
        *request.uri_mut() = uri.path_and_query(PathAndQuery::from_static(path)).build().expect("all parts are valid");
        *request.headers_mut() = headers;
        let (response, body) = sender.send_request(request, false).map_err(broken)?;
        Ok((link, response, body))
    }

    async fn replies<Out>(&self, link: Arc<Link>, response: ResponseFuture) -> Result<Replies<Out>, Status> {
        let (head, stream) = response.await.map_err(broken)?.into_parts();
        if let Some(status) = Status::from_header_map(&defused(head.headers)).filter(|status| status.code() != Code::Ok)
        {
            return Err(status);
        }
        let (body, limit) = (Incoming { stream, _link: link }, Some(self.0.dialer.reply_limit));
        Ok(Replies {
            messages: tonic::Streaming::new_response(Erased, body, head.status, None, limit),
            of: PhantomData,
        })
    }

    async fn live_link(&self) -> Option<(Arc<Link>, SendRequest<Bytes>)> {
        let link = self.0.link.lock().clone()?;
        let sender = link.sender.clone().ready().await.ok()?;
        Some((link, sender))
    }

    async fn connect(&self) -> Result<(Arc<Link>, SendRequest<Bytes>), Status> {
        let connect = async {
            let _turn = self.0.connecting.lock().await;
            if let Some(live) = self.live_link().await {
                return Ok(live);
            }
            let link = Arc::new(self.0.dial().await?);
            let mut slot = self.0.link.lock();
            if self.0.closed.is_cancelled() {
                return Err(closed());
            }
            *slot = Some(link.clone());
            Ok((link.clone(), link.sender.clone()))
        };
        let in_time = self.0.closed.run_until_cancelled(tokio::time::timeout(CONNECT_TIMEOUT, connect)).await;
        in_time.ok_or_else(closed)?.map_err(|_| Status::unavailable("connecting timed out"))?
    }
}

impl Peer {
    async fn dial(&self) -> Result<Link, Status> {
        let mut candidates = self.address.resolve().await.map_err(unreachable)?;
        candidates.retain(|candidate| self.dialer.tls.is_some() || self.dialer.plaintext.allows(candidate));
        if candidates.is_empty() {
            return Err(Status::failed_precondition(format!(
                "{} is not on loopback, so it needs TLS: pass the --pin that the GCS printed, or --tls-ca, or --plaintext",
                self.address
            )));
        }
        let socket = connect_to_any(candidates).await.map_err(unreachable)?;
        tune(&socket).map_err(unreachable)?;
        let Some(tls) = &self.dialer.tls else { return Link::over(socket).await };
        let (connector, name) = tls.connector(self.address.host()).map_err(unreachable)?;
        let session = connector.connect(name, socket).await.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => {
                Status::failed_precondition(format!("TLS with {} failed: {error}", self.address))
            }
            _ => unreachable(error),
        })?;
        Link::over(session).await
    }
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

/// Whether the peer's machine answered that nothing listens on the port.
pub fn was_refused(status: &Status) -> bool {
    errno(status) == Some(Errno::CONNREFUSED)
}

/// Whether this machine lacked the descriptors or the memory to try.
pub fn was_not_sent(status: &Status) -> bool {
    matches!(errno(status), Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}

fn errno(status: &Status) -> Option<Errno> {
    Errno::from_io_error(std::error::Error::source(status)?.downcast_ref()?)
}

/// tonic panics on status details that are not base64.
fn defused(mut headers: HeaderMap) -> HeaderMap {
    if let Some(details) = headers.remove(Status::GRPC_STATUS_DETAILS)
        && (STANDARD_NO_PAD.decode(&details).is_ok() || STANDARD.decode(&details).is_ok())
    {
        headers.insert(Status::GRPC_STATUS_DETAILS, details);
    }
    headers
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

fn unreachable(error: io::Error) -> Status {
    let mut status = Status::unavailable(error.to_string());
    status.set_source(Arc::new(error));
    status
}

fn broken(error: h2::Error) -> Status {
    Status::unavailable(format!("the connection broke: {error}"))
}

fn closed() -> Status {
    Status::unavailable("the peer is gone")
}

/// Dropping it cancels the call.
pub struct Replies<M> {
    messages: tonic::Streaming<Bytes>,
    of: PhantomData<fn() -> M>,
}

impl<M: Message + Default> Replies<M> {
    pub async fn next(&mut self) -> Result<Option<M>, Status> {
        self.next_encoded().await?.map(decode).transpose()
    }

    pub async fn next_encoded(&mut self) -> Result<Option<Bytes>, Status> {
        self.messages.message().await
    }
}

/// A response's body, which keeps its connection open.
struct Incoming {
    stream: h2::RecvStream,
    _link: Arc<Link>,
}

impl http_body::Body for Incoming {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(data) = ready!(self.stream.poll_data(context)).transpose().map_err(broken)? {
            self.stream.flow_control().release_capacity(data.len()).map_err(broken)?;
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        self.stream
            .poll_trailers(context)
            .map(|trailers| trailers.map_err(broken).transpose())
            .map_ok(|trailers| Frame::trailers(defused(trailers)))
    }
}
