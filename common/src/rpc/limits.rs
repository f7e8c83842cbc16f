//! Limits on connections that have not yet shown the token: how many, for how long, and for how many requests.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tower::util::MapRequestLayer;

use super::routes::Request;

pub(super) const MAX_CONNECTIONS: usize = 1024;
/// However many others arrive, a connection has this long to show the token.
pub(super) const GRACE: Duration = Duration::from_secs(1);
const AUTH_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REQUESTS: u32 = 256;

/// When there are too many the oldest is closed, so that idle ones cannot keep a newcomer out. But it first has its
/// [`GRACE`], so that a fleet that reconnects at once waits in the kernel's backlog and does not evict itself.
#[derive(Default)]
pub(super) struct UnauthenticatedConnections {
    by_arrival: Mutex<BTreeMap<u64, Entry>>,
    arrivals: AtomicU64,
    one_left: Notify,
}

struct Entry {
    grace_ends: Instant,
    connection: Weak<ConnectionState>,
}

pub(super) struct ConnectionState {
    pub peer: SocketAddr,
    unauthenticated: Arc<UnauthenticatedConnections>,
    number: u64,
    is_authenticated: AtomicBool,
    requests: AtomicU32,
    evicted: Notify,
}

impl UnauthenticatedConnections {
    pub async fn admit(self: &Arc<Self>, peer: SocketAddr) -> Arc<ConnectionState> {
        while let Some(grace_ends) = self.oldest_if_full() {
            if Instant::now() < grace_ends {
                let _ = tokio::time::timeout_at(grace_ends, self.one_left.notified()).await;
            } else {
                self.evict_oldest();
            }
        }
        let connection = Arc::new(ConnectionState {
            peer,
            unauthenticated: self.clone(),
            number: self.arrivals.fetch_add(1, Relaxed),
            is_authenticated: AtomicBool::new(false),
            requests: AtomicU32::new(0),
            evicted: Notify::new(),
        });
        let entry = Entry { grace_ends: Instant::now() + GRACE, connection: Arc::downgrade(&connection) };
        self.by_arrival.lock().insert(connection.number, entry);
        connection
    }

    /// When its grace ends.
    fn oldest_if_full(&self) -> Option<Instant> {
        let by_arrival = self.by_arrival.lock();
        if by_arrival.len() < MAX_CONNECTIONS {
            return None;
        }
        by_arrival.values().next().map(|oldest| oldest.grace_ends)
    }

    fn evict_oldest(&self) {
        let oldest = self.by_arrival.lock().pop_first();
        if let Some(connection) = oldest.and_then(|(_, entry)| entry.connection.upgrade()) {
            connection.evicted.notify_one();
        }
    }

    fn remove(&self, number: u64) {
        self.by_arrival.lock().remove(&number);
        self.one_left.notify_one();
    }
}

impl ConnectionState {
    /// The tower layer that counts its requests for as long as it is unauthenticated.
    pub fn request_limit(self: Arc<Self>) -> MapRequestLayer<impl Fn(Request) -> Request + Clone> {
        MapRequestLayer::new(move |request| {
            if !self.is_authenticated.load(Relaxed) && self.requests.fetch_add(1, Relaxed) == MAX_REQUESTS {
                self.evicted.notify_one();
            }
            request
        })
    }

    pub fn on_authenticated(&self) {
        if !self.is_authenticated.load(Relaxed) {
            self.is_authenticated.store(true, Relaxed);
            self.unauthenticated.remove(self.number);
        }
    }

    /// Resolves when the connection must close. It never does once the token has been shown.
    pub async fn auth_deadline(&self) {
        let _ = tokio::time::timeout(AUTH_TIMEOUT, self.evicted.notified()).await;
        if self.is_authenticated.load(Relaxed) {
            std::future::pending().await
        }
    }
}

impl Drop for ConnectionState {
    fn drop(&mut self) {
        self.unauthenticated.remove(self.number);
    }
}
