//! Work that is too long for a serving thread, where every other call would wait behind it.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tonic::Status;

use crate::budget::Budget;

/// For a read whose cost grows with the cluster.
pub async fn run_blocking<T: Send + 'static>(read: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    /// More than one thread, so that a quick read need not wait for a long one, and few, to leave cores to turns.
    static READS: LazyLock<BlockingQueue> = LazyLock::new(|| BlockingQueue::new(3, waiting_reads("long_reads")));
    READS.run(0, read).await
}

/// For a short read that may wait for the disk. It has threads of its own, and so never waits behind a listing.
pub async fn look_up<T: Send + 'static>(read: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    static LOOK_UPS: LazyLock<BlockingQueue> = LazyLock::new(|| BlockingQueue::new(4, waiting_reads("look_ups")));
    LOOK_UPS.run(0, read).await
}

fn waiting_reads(name: &'static str) -> Budget {
    Budget::new(name, 65_536, usize::MAX)
}

/// Runs work on a few threads for blocking, which bounds the cores that it takes.
pub struct BlockingQueue {
    running: Arc<Semaphore>,
    waiting: Mutex<Budget>,
}

/// A caller's place in the queue.
struct Waiting<'a> {
    queue: &'a BlockingQueue,
    bytes: usize,
}

impl BlockingQueue {
    /// `waiting` limits the callers that wait, and what they hold meanwhile.
    pub fn new(threads: usize, waiting: Budget) -> Self {
        Self { running: Semaphore::new(threads).into(), waiting: Mutex::new(waiting) }
    }

    /// How many requests are waiting or being worked on.
    pub fn depth(&self) -> usize {
        self.waiting.lock().entries
    }

    /// For a request that holds `bytes`. While the queue is full it is refused with `UNAVAILABLE`, which clients retry.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Status> {
        let _waiting = Waiting::begin(self, bytes)?;
        self.run_unrefused(work).await
    }

    /// For a caller that has only one piece of work outstanding.
    pub async fn run_unrefused<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Status> {
        // The permit goes with the work, which goes on even if its caller gives up.
        let permit = self.running.clone().acquire_owned().await;
        let outcome = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        outcome.await.map_err(|_| Status::unavailable("the GCS is stopping"))
    }
}

impl<'a> Waiting<'a> {
    fn begin(queue: &'a BlockingQueue, bytes: usize) -> Result<Self, Status> {
        let mut waiting = queue.waiting.lock();
        // Only what is already there counts, so that no request is too large ever to be taken.
        waiting.check_fits(0).map_err(|full| Status::unavailable(full.to_string()))?;
        waiting.add(bytes);
        Ok(Self { queue, bytes })
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.queue.waiting.lock().remove(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn callers_beyond_either_limit_are_refused_until_others_finish_or_give_up() {
        let queue = BlockingQueue::new(1, Budget::new("test", 3, 100));
        let (release, released) = std::sync::mpsc::channel();
        let mut first = Box::pin(queue.run(0, move || released.recv().unwrap()));
        assert!((&mut first).now_or_never().is_none());

        for sizes in [&[101][..], &[0, 0]] {
            let mut others = Vec::from_iter(sizes.iter().map(|bytes| Box::pin(queue.run(*bytes, || ()))));
            assert!(others.iter_mut().all(|other| other.now_or_never().is_none()));
            let refusal = queue.run(0, || ()).now_or_never().unwrap().unwrap_err();
            assert_eq!(refusal.code(), tonic::Code::Unavailable);
        }
        release.send(7).unwrap();
        assert_eq!(first.await.unwrap(), 7);
        assert_eq!(queue.run(1000, || 8).await.unwrap(), 8);
    }
}
