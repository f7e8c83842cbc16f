//! Store, then tell. Writes gather while the previous batch is being committed, and whatever must follow them runs,
//! in order, once they are durable.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use muster_common::metrics::Scrape;
use muster_common::wait;
use muster_proto::v1::StoreStatus;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{Backend, Contents, Fenced, Write};
use crate::machine::{Budget, MIB};

/// How long a caller waits for the store before it is told to try again.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(250);
/// How soon an idle GCS notices that its store is away, or taken over.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Writes that are stored all or none, and what must follow them.
struct Submission {
    writes: Vec<Write>,
    on_commit: Box<dyn FnOnce() + Send>,
}

/// Submissions that are being committed together.
pub struct Batch {
    pub writes: Vec<Write>,
    on_commit: Vec<Box<dyn FnOnce() + Send>>,
    journal: Journal,
}

#[derive(Clone)]
pub struct Journal(Arc<Shared>);

struct Shared {
    location: Option<String>,
    queue: Mutex<Queue>,
    work: Condvar,
    room: Notify,
    /// The writer has stopped: it was fenced, or closed.
    stopped: CancellationToken,
}

struct Queue {
    submissions: VecDeque<Submission>,
    exports: Vec<oneshot::Sender<anyhow::Result<Contents>>>,
    /// Submissions not yet told, those of the batch being committed included.
    pending: Budget,
    /// Callers that wait for room.
    waiting: Budget,
    error: Option<String>,
    closed: bool,
}

impl Journal {
    pub fn in_memory() -> Self {
        Self::new(None)
    }

    /// A journal whose batches the caller commits, through [`Journal::next_batch`].
    pub fn without_writer() -> Self {
        Self::new(Some("a simulated disk".into()))
    }

    pub fn start(backend: Box<dyn Backend>, location: String) -> std::io::Result<Self> {
        let journal = Self::new(Some(location));
        let writer = journal.clone();
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new().name("store".into()).spawn(move || {
            let _effects_may_spawn = runtime.enter();
            writer.write_batches(backend);
        })?;
        Ok(journal)
    }

    fn new(location: Option<String>) -> Self {
        let queue = Queue {
            submissions: VecDeque::new(),
            exports: Vec::new(),
            pending: Budget::new("store_queue", 16_384, 32 * MIB),
            waiting: Budget::new("store_waiters", 16_384, 64 * MIB),
            error: None,
            closed: false,
        };
        Self(Arc::new(Shared {
            location,
            queue: Mutex::new(queue),
            work: Condvar::new(),
            room: Notify::new(),
            stopped: CancellationToken::new(),
        }))
    }

    /// If not, writes need not even be encoded.
    pub fn is_durable(&self) -> bool {
        self.0.location.is_some()
    }

    /// Waits until the store works and is keeping up. A request that holds `bytes` calls this before it changes
    /// anything, so a refusal here means that nothing happened.
    pub async fn admit(&self, bytes: usize) -> Result<(), Status> {
        if !self.is_durable() || self.0.queue.lock().has_room() {
            return Ok(());
        }
        let _seat = Seat::take(&self.0, bytes).ok_or_else(|| self.unavailable("nothing was changed"))?;
        let room = wait::until(&self.0.room, || self.0.queue.lock().has_room());
        tokio::time::timeout(PATIENCE, room).await.map_err(|_| self.unavailable("nothing was changed"))
    }

    /// Runs `on_commit` once `writes` and everything submitted before are durable: right here, if nothing is outstanding.
    pub fn submit(&self, writes: Vec<Write>, on_commit: impl FnOnce() + Send + 'static) {
        if self.is_durable() {
            let mut queue = self.0.queue.lock();
            if !writes.is_empty() || queue.pending.entries > 0 {
                queue.pending.add(writes.iter().map(Write::bytes).sum());
                queue.submissions.push_back(Submission { writes, on_commit: Box::new(on_commit) });
                self.0.work.notify_one();
                return;
            }
        }
        on_commit();
    }

    /// Takes up to `most` of the oldest submissions.
    pub fn next_batch(&self, most: usize) -> Batch {
        let mut batch = Batch { writes: Vec::new(), on_commit: Vec::new(), journal: self.clone() };
        let submissions = &mut self.0.queue.lock().submissions;
        for Submission { writes, on_commit } in submissions.drain(..most.min(submissions.len())) {
            batch.writes.extend(writes);
            batch.on_commit.push(on_commit);
        }
        batch
    }

    /// Resolves once everything submitted so far is durable.
    pub async fn flush(&self) -> Result<(), Status> {
        if !self.is_durable() {
            return Ok(());
        }
        let (done, durable) = oneshot::channel();
        self.submit(Vec::new(), move || _ = done.send(()));
        self.wait(durable).await
    }

    /// Waits for a signal sent by an `on_commit`, which is dropped unrun only when its batch is fenced.
    pub async fn wait(&self, durable: oneshot::Receiver<()>) -> Result<(), Status> {
        match tokio::time::timeout(PATIENCE, durable).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(_)) => Err(Status::unavailable("the store was taken over by another GCS; repeat the change there")),
            Err(_) => Err(self.unavailable("the change takes effect if it recovers")),
        }
    }

    /// The store as it stands between two batches.
    pub async fn export(&self) -> Result<Contents, Status> {
        if !self.is_durable() {
            return Err(Status::failed_precondition("this GCS runs without a store, so there is nothing to export"));
        }
        self.admit(0).await?;
        let (sender, contents) = oneshot::channel();
        self.0.queue.lock().exports.push(sender);
        self.0.work.notify_one();
        let contents = contents.await.map_err(|_| self.unavailable("nothing was exported"))?;
        contents.map_err(|error| Status::unavailable(format!("cannot read the store: {error:#}")))
    }

    pub async fn fenced(&self) -> Fenced {
        self.0.stopped.cancelled().await;
        Fenced
    }

    /// Commits what is queued and releases the store, unless the store is failing.
    pub async fn close(&self) {
        self.0.queue.lock().closed = true;
        self.0.work.notify_one();
        if self.is_durable() {
            let _ = tokio::time::timeout(Duration::from_secs(2), self.0.stopped.cancelled()).await;
        }
    }

    pub fn status(&self) -> StoreStatus {
        let location = self.0.location.clone().unwrap_or_else(|| "memory".into());
        StoreStatus { location, error: self.0.queue.lock().error.clone().unwrap_or_default() }
    }

    pub fn budgets(&self) -> [Budget; 2] {
        let queue = self.0.queue.lock();
        [queue.pending, queue.waiting]
    }

    pub fn scrape(&self, scrape: &mut Scrape) {
        let is_up = self.0.queue.lock().error.is_none();
        scrape.gauge("muster_store_up", "0 while writes wait for the store", is_up.into());
    }

    fn unavailable(&self, outcome: &str) -> Status {
        Status::unavailable(match &self.0.queue.lock().error {
            Some(error) => format!("the store is failing ({error}); {outcome}"),
            None => format!("the store is not keeping up; {outcome}"),
        })
    }
}

impl Queue {
    fn has_room(&self) -> bool {
        self.error.is_none() && self.pending.check_fits(0).is_ok()
    }
}

/// A place among the callers that wait for room.
struct Seat<'a>(&'a Shared, usize);

impl<'a> Seat<'a> {
    fn take(shared: &'a Shared, bytes: usize) -> Option<Self> {
        let waiting = &mut shared.queue.lock().waiting;
        waiting.check_fits(0).ok()?;
        waiting.add(bytes);
        Some(Self(shared, bytes))
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.queue.lock().waiting.remove(self.1);
    }
}

impl Batch {
    /// For when the writes are durable.
    pub fn finish(self) {
        let submissions = self.on_commit.len();
        self.on_commit.into_iter().for_each(|on_commit| on_commit());
        // Only now, or a new submission could be told ahead of this batch.
        let mut queue = self.journal.0.queue.lock();
        queue.pending.entries -= submissions;
        queue.pending.bytes -= self.writes.iter().map(Write::bytes).sum::<usize>();
        drop(queue);
        self.journal.0.room.notify_waiters();
    }
}

impl Journal {
    fn write_batches(&self, mut backend: Box<dyn Backend>) {
        loop {
            let mut queue = self.0.queue.lock();
            if queue.submissions.is_empty() && queue.exports.is_empty() && !queue.closed {
                self.0.work.wait_for(&mut queue, HEARTBEAT);
            }
            let exports = std::mem::take(&mut queue.exports);
            let is_last = queue.closed;
            drop(queue);

            let batch = self.next_batch(usize::MAX);
            let is_only_a_barrier = batch.writes.is_empty() && !batch.on_commit.is_empty();
            if !is_only_a_barrier && self.0.commit(&mut *backend, &batch.writes).is_err() {
                break;
            }
            batch.finish();

            for export in exports {
                let _ = export.send(backend.load());
            }
            if is_last {
                break;
            }
        }
        drop(backend);
        self.0.stopped.cancel();
    }
}

impl Shared {
    fn commit(&self, backend: &mut dyn Backend, writes: &[Write]) -> Result<(), Fenced> {
        while let Err(error) = backend.commit(writes) {
            if error.is::<Fenced>() {
                return Err(Fenced);
            }
            if self.queue.lock().error.replace(format!("{error:#}")).is_none() {
                tracing::error!("the store is failing, so writes wait: {error:#}");
            }
            std::thread::sleep(RETRY);
        }
        if self.queue.lock().error.take().is_some() {
            tracing::info!("the store works again");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::KV;

    struct TakenOver;

    impl Backend for TakenOver {
        fn load(&mut self) -> anyhow::Result<Contents> {
            Ok(Contents::default())
        }

        fn claim(&mut self) -> anyhow::Result<()> {
            Ok(())
        }

        fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()> {
            if writes.is_empty() { Ok(()) } else { Err(Fenced.into()) }
        }
    }

    #[tokio::test]
    async fn a_write_that_is_fenced_before_its_caller_waits_is_refused() {
        let journal = Journal::start(Box::new(TakenOver), "taken".into()).unwrap();
        let (done, durable) = oneshot::channel();
        journal.submit(vec![Write::put(KV, "key", "value")], move || _ = done.send(()));
        journal.fenced().await;
        let refusal = journal.wait(durable).await.unwrap_err();
        assert!(refusal.message().contains("another GCS"), "{refusal}");
    }
}
