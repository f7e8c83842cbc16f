//! Calls that are held until something happens. A caller that gives up takes its entry with it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub struct Waiters<K, T> {
    waiting: Mutex<BTreeMap<(K, u64), oneshot::Sender<T>>>,
    arrivals: AtomicU64,
}

pub struct Wait<'a, K: Ord, T> {
    waiters: &'a Waiters<K, T>,
    key: (K, u64),
    answer: oneshot::Receiver<T>,
}

impl<K: Ord + Copy, T: Clone> Waiters<K, T> {
    pub fn new() -> Self {
        Self { waiting: Mutex::default(), arrivals: AtomicU64::new(0) }
    }

    /// Call it before the turn that may answer.
    pub fn enter(&self, key: K) -> Wait<'_, K, T> {
        let key = (key, self.arrivals.fetch_add(1, Relaxed));
        let (sender, answer) = oneshot::channel();
        self.waiting.lock().insert(key, sender);
        Wait { waiters: self, key, answer }
    }

    pub fn answer(&self, key: K, answer: &T) {
        for (_, waiter) in self.waiting.lock().extract_if((key, 0)..=(key, u64::MAX), |_, _| true) {
            let _ = waiter.send(answer.clone());
        }
    }
}

impl<K: Ord, T> Wait<'_, K, T> {
    pub async fn answer(mut self) -> T {
        (&mut self.answer).await.expect("only an answer, or this wait's end, removes its entry")
    }
}

impl<K: Ord, T> Drop for Wait<'_, K, T> {
    fn drop(&mut self) {
        self.waiters.waiting.lock().remove(&self.key);
    }
}
