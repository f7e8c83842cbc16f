//! gRPC as both daemons serve it and call it. The defaults of tonic and h2 that do not suit a large fleet are
//! settled here, once.
//!
//! A request passes four tower layers, which `server` stacks, on its way to the [`Routes`]: `metrics`, `trace`,
//! `limits` and `auth`.

mod auth;
mod caller;
mod channel;
mod codec;
mod dial;
pub mod leader;
mod limits;
pub(crate) mod metrics;
mod redirect;
mod relay;
mod replies;
mod routes;
mod server;
mod status;
#[cfg(test)]
mod tests;
mod trace;

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

pub use auth::{Admission, Authenticator, REALM_HEADER, TokenAuthenticator, is_grpc, proof_for_client};
pub use caller::{Caller, NamedToken, revoked};
pub use channel::Channel;
pub use codec::{frame, frame_header};
pub use dial::Dialer;
pub use replies::Replies;
pub use routes::{Answer, OTHERWISE, Request, Requests, Response, Routes, requests};
pub use server::{FromAnotherMachine, Listener, Plaintext, Serving};
pub use status::{
    is_explained, is_failover, leader_changed, unavailable, was_another_process, was_not_sent, was_refused,
};

/// Ray sends functions and whole working directories as KV values.
pub const LARGEST_MESSAGE: usize = 512 << 20;

const LARGEST_HEADERS: u32 = 64 << 10;
const STREAM_WINDOW: u32 = 1 << 20;
/// Several stream windows, so that one unread stream does not stall its neighbours.
const SERVER_WINDOW: u32 = 8 << 20;
/// A client has only the streams that it opened, and a relay opens one for each reader, however many stall.
const CLIENT_WINDOW: u32 = 1 << 30;

/// With TLS or without. It is used boxed, so that HTTP/2 is compiled once for both.
trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

/// What to allow for sending so much: its time at a quarter of a megabit a second.
pub fn transfer_time(bytes: usize) -> Duration {
    Duration::from_secs((bytes >> 15) as u64)
}

pub fn tune(socket: &TcpStream) -> std::io::Result<()> {
    // Without this, every small call waits 40 ms for a delayed acknowledgement.
    socket.set_nodelay(true)?;
    // The kernel finds dead peers for free, whereas Ray's servers drop a client that sends HTTP/2 pings too often.
    let probes = socket2::TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
    socket2::SockRef::from(socket).set_tcp_keepalive(&probes.with_retries(6))
}
