//! A client that connects when first used, and again after the connection breaks.
//!
//! It sits directly on h2: a GCS holds one for every node, and tonic's own channel adds a queue, two tasks and a
//! hop through each of them to every call.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use h2::client::{ResponseFuture, SendRequest};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::BodyExt;
use muster_proto::Method;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use super::codec::frame;
use super::dial::{Connection, Dialer};
use super::status::{broken, is_explained, no_answer, was_refused};
use super::{Replies, STREAM_WINDOW, leader, transfer_time};
use crate::{Address, Addresses};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection, and a handle on which to begin a call.
type Connected = (Arc<Connection>, SendRequest<Bytes>);

/// The connection runs on the runtime of the call that opens it, and closes with the last clone and call.
#[derive(Clone)]
pub struct Channel(Arc<Shared>);

struct Shared {
    addresses: Addresses,
    dialer: Dialer,
    connection: Mutex<Option<Arc<Connection>>>,
    /// Held while connecting, so that concurrent calls share one connection.
    connecting: tokio::sync::Mutex<()>,
    closed: CancellationToken,
}

impl Channel {
    pub(super) fn new(addresses: Addresses, dialer: Dialer) -> Self {
        let shared = Shared {
            addresses,
            dialer,
            connection: Mutex::default(),
            connecting: tokio::sync::Mutex::default(),
            closed: CancellationToken::new(),
        };
        Self(Arc::new(shared))
    }

    pub fn addresses(&self) -> &Addresses {
        &self.0.addresses
    }

    /// The one of them that it is connected to, or else the first.
    pub fn address(&self) -> Address {
        self.0.connection.lock().as_ref().map_or(&self.0.addresses[0], |connection| &connection.address).clone()
    }

    /// To the same peer, which is shown no token and so asked for no proof.
    pub fn anonymous(&self) -> Self {
        Self::new(self.0.addresses.clone(), Dialer { token: None, ..self.0.dialer.clone() })
    }

    /// What to add to a message that says that the peer is unreachable. One that requires TLS just hangs up.
    pub fn tls_hint(&self, status: &Status) -> &'static str {
        let was_hung_up_on = status.code() == Code::Unavailable && !was_refused(status) && !is_explained(status);
        let may_need_tls = self.0.dialer.tls.is_none() && was_hung_up_on;
        if may_need_tls { "; if it requires TLS, pass the --pin that it printed" } else { "" }
    }

    /// Any fault of the transport is `UNAVAILABLE`. There is no deadline, beyond that on connecting.
    pub async fn call<In: Message, Out: Message + Default>(
        &self,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Out, Status> {
        self.stream(method, request).await?.only().await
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
            Err(no_answer(deadline))
        })
    }

    /// Like [`Channel::call_within`], for messages of any size on a link of any speed. The answer must begin within
    /// `patience` of the request's [`transfer_time`], and may then take as long as it keeps arriving.
    pub async fn call_patiently<In: Message, Out: Message + Default>(
        &self,
        patience: Duration,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Out, Status> {
        let progress = Arc::new(Notify::new());
        let call = async {
            let (connection, response, mut body) = self.begin(method.path, HeaderMap::new()).await?;
            let _ = body.send_data(frame(request), true);
            let (response, progress) = (response.await.map_err(broken)?, progress.clone());
            progress.notify_one();
            let watched = |stream| {
                Incoming { stream, _connection: connection }.map_frame(move |frame| {
                    progress.notify_one();
                    frame
                })
            };
            Replies::<Out>::of(response.map(watched), self.0.dialer.reply_limit)?.only().await
        };
        let stall = async {
            let mut deadline = patience + transfer_time(request.encoded_len());
            while tokio::time::timeout(deadline, progress.notified()).await.is_ok() {
                // A frame shows only once it is whole, and may be as large as the window.
                deadline = patience + transfer_time(STREAM_WINDOW as usize);
            }
            self.disconnect();
            no_answer(deadline)
        };
        tokio::select! {
            biased;
            reply = call => reply,
            status = stall => Err(status),
        }
    }

    pub async fn stream<In: Message, Out>(
        &self,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Replies<Out>, Status> {
        let (connection, response, mut body) = self.begin(method.path, HeaderMap::new()).await?;
        // If this fails, the peer has already answered or hung up, and the response says which.
        let _ = body.send_data(frame(request), true);
        self.replies(connection, response).await
    }

    /// Streams both ways. Requests must be [`frame`]d.
    pub async fn bidi_stream<In, Out>(
        &self,
        method: Method<In, Out>,
        headers: HeaderMap,
    ) -> Result<(h2::SendStream<Bytes>, Replies<Out>), Status> {
        let (connection, response, body) = self.begin(method.path, headers).await?;
        Ok((body, self.replies(connection, response).await?))
    }

    /// Connects now, rather than at the first call.
    pub async fn open(&self) -> Result<(), Status> {
        self.connect().await.map(drop)
    }

    /// Lets the connection close once the calls on it have ended. The next call opens another.
    pub fn disconnect(&self) {
        self.0.connection.lock().take();
    }

    /// Fails the calls in flight, and all later ones.
    pub fn close(&self) {
        self.0.closed.cancel();
        if let Some(connection) = self.0.connection.lock().take() {
            connection.task.abort();
        }
    }

    async fn begin(
        &self,
        path: &'static str,
        headers: HeaderMap,
    ) -> Result<(Arc<Connection>, ResponseFuture, h2::SendStream<Bytes>), Status> {
        self.send_head(self.0.dialer.head_of_call(path, headers)).await
    }

    pub(super) async fn send_head(
        &self,
        head: http::Request<()>,
    ) -> Result<(Arc<Connection>, ResponseFuture, h2::SendStream<Bytes>), Status> {
        let (connection, mut sender) = match self.live_connection().await {
            Some(live) => live,
            None => self.connect().await?,
        };
        let head = self.0.dialer.addressed(head, &connection.address);
        let (response, body) = sender.send_request(head, false).map_err(broken)?;
        Ok((connection, response, body))
    }

    async fn replies<Out>(
        &self,
        connection: Arc<Connection>,
        response: ResponseFuture,
    ) -> Result<Replies<Out>, Status> {
        let response = response.await.map_err(broken)?;
        Replies::of(response.map(|stream| Incoming { stream, _connection: connection }), self.0.dialer.reply_limit)
    }

    async fn live_connection(&self) -> Option<Connected> {
        let connection = self.0.connection.lock().clone()?;
        let sender = connection.sender.clone().ready().await.ok()?;
        Some((connection, sender))
    }

    /// Boxed, or every call would be as large as a TLS handshake.
    pub(super) fn connect(&self) -> BoxFuture<'_, Result<Connected, Status>> {
        let connect = async {
            let _turn = self.0.connecting.lock().await;
            if let Some(live) = self.live_connection().await {
                return Ok(live);
            }
            let connection = Arc::new(match &*self.0.addresses {
                [only] => Connection::over(self.0.dialer.dial(only).await?, only).await?,
                members => leader::dial(members.iter().map(|it| self.0.dialer.channel(it.clone())).collect()).await?,
            });
            let mut slot = self.0.connection.lock();
            if self.0.closed.is_cancelled() {
                return Err(closed());
            }
            *slot = Some(connection.clone());
            Ok((connection.clone(), connection.sender.clone()))
        };
        self.0
            .closed
            .run_until_cancelled(tokio::time::timeout(CONNECT_TIMEOUT, connect))
            .map(|in_time| in_time.ok_or_else(closed)?.map_err(|_| Status::unavailable("connecting timed out"))?)
            .boxed()
    }
}

fn closed() -> Status {
    Status::unavailable("the peer is gone")
}

/// A response's body, which keeps its connection open.
pub(super) struct Incoming {
    pub stream: h2::RecvStream,
    pub _connection: Arc<Connection>,
}

impl http_body::Body for Incoming {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(data) = ready!(self.stream.poll_data(context)).transpose().map_err(broken)? {
            self.stream.flow_control().release_capacity(data.len()).map_err(broken)?;
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        self.stream.poll_trailers(context).map(|trailers| trailers.map_err(broken).transpose()).map_ok(Frame::trailers)
    }
}
