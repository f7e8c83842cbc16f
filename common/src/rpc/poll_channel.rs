//! A client for a peer that is asked something small again and again, and is idle in between.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use muster_proto::Method;
use prost::Message;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tonic::Status;

use super::codec::frame;
use super::serial::{SerialConnection, WholeResponse};
use super::status::{broken, no_answer};
use super::{Dialer, Replies};
use crate::Address;

/// How long a call waits for the one before it, and then opens a connection of its own.
const PATIENCE: Duration = Duration::from_millis(100);

/// Between calls it holds a socket and little else, where a [`Channel`](super::Channel) holds a task and 28 KiB of
/// buffers. In return its calls are unary, have requests of at most 16 KiB, and must be safe to repeat.
pub struct PollChannel {
    address: Address,
    dialer: Dialer,
    /// A call takes it out, so one that is cut off closes it.
    idle: Mutex<Option<SerialConnection>>,
}

impl PollChannel {
    pub(super) fn new(address: Address, dialer: Dialer) -> Self {
        Self { address, dialer, idle: Mutex::default() }
    }

    /// Fails as [`Channel::call_within`](super::Channel::call_within) does.
    pub async fn call_within<In: Message, Out: Message + Default>(
        &self,
        deadline: Duration,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Out, Status> {
        // Boxed first, or each future that it is moved into would copy it.
        let in_time = timeout(deadline, self.exchange(method.path, frame(request)).boxed()).await;
        Replies::of(in_time.map_err(|_| no_answer(deadline))??, self.dialer.reply_limit)?.only().await
    }

    async fn exchange(&self, path: &'static str, body: Bytes) -> Result<WholeResponse, Status> {
        let (mut turn, mut own) = (timeout(PATIENCE, self.idle.lock()).await, None);
        let idle = turn.as_deref_mut().unwrap_or(&mut own);
        loop {
            let (mut connection, is_new) = match idle.take() {
                Some(connection) if connection.is_reusable() => (connection, false),
                _ => (self.connect().await?, true),
            };
            let head = self.dialer.addressed(self.dialer.head_of_call(path, HeaderMap::new()), &self.address);
            match connection.exchange(head.map(|()| body.clone()), self.dialer.reply_limit).await {
                Ok(response) => {
                    *idle = Some(connection);
                    return Ok(response);
                }
                Err(error) if is_new => return Err(broken(error)),
                // Nothing reads an idle connection, so this is where one that its peer has closed is found out.
                Err(_) => {}
            }
        }
    }

    /// Boxed, or every call would be as large as a TLS handshake.
    fn connect(&self) -> BoxFuture<'_, Result<SerialConnection, Status>> {
        async { SerialConnection::over(self.dialer.dial(&self.address).await?).await.map_err(broken) }.boxed()
    }
}
