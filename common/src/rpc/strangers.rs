//! Limits on connections that have not yet shown the token.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

const MAX_STRANGERS: usize = 1024;
const MAX_STAY: Duration = Duration::from_secs(30);
const MAX_REQUESTS: u32 = 256;

/// In order of arrival. When it is full the oldest goes, so that squatters cannot keep a newcomer out.
#[derive(Default)]
pub(super) struct Strangers {
    waiting: Mutex<BTreeMap<u64, Weak<Visit>>>,
    arrivals: AtomicU64,
}

/// One connection's standing.
pub(super) struct Visit {
    strangers: Arc<Strangers>,
    number: u64,
    trusted: AtomicBool,
    requests: AtomicU32,
    ejected: Notify,
}

impl Strangers {
    pub fn admit(self: &Arc<Self>) -> Arc<Visit> {
        let visit = Arc::new(Visit {
            strangers: self.clone(),
            number: self.arrivals.fetch_add(1, Relaxed),
            trusted: AtomicBool::new(false),
            requests: AtomicU32::new(0),
            ejected: Notify::new(),
        });
        let mut waiting = self.waiting.lock();
        waiting.insert(visit.number, Arc::downgrade(&visit));
        let oldest = if waiting.len() > MAX_STRANGERS { waiting.pop_first() } else { None };
        drop(waiting);
        if let Some(oldest) = oldest.and_then(|(_, visit)| visit.upgrade()) {
            oldest.ejected.notify_one();
        }
        visit
    }
}

impl Visit {
    pub fn on_authenticated(&self) {
        if !self.trusted.load(Relaxed) {
            self.trusted.store(true, Relaxed);
            self.strangers.waiting.lock().remove(&self.number);
        }
    }

    pub fn on_anonymous_request(&self) {
        if self.requests.fetch_add(1, Relaxed) == MAX_REQUESTS {
            self.ejected.notify_one();
        }
    }

    /// Resolves when the connection must close. It never does once the token has been shown.
    pub async fn overstayed(&self) {
        let _ = tokio::time::timeout(MAX_STAY, self.ejected.notified()).await;
        if self.trusted.load(Relaxed) {
            std::future::pending().await
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.strangers.waiting.lock().remove(&self.number);
    }
}
