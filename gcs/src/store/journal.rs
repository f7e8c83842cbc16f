//! Store, then tell. Writes gather while the previous batch is being committed, and whatever must follow them runs,
//! in order, once they are durable.

use std::sync::Arc;
use std::time::Duration;

use muster_common::wait;
use muster_proto::v1::StoreStatus;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{Backend, Contents, Fenced, Write};
use crate::budget::{Budget, MIB};

/// How long a caller waits for the store before it is told to try again.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(250);
/// How soon an idle GCS notices that its store is away, or taken over.
const HEARTBEAT: Duration = Duration::from_secs(1);

type Tell = Box<dyn FnOnce() + Send>;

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
    writes: Vec<Write>,
    tells: Vec<Tell>,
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

    pub fn start(backend: Box<dyn Backend>, location: String) -> std::io::Result<Self> {
        let journal = Self::new(Some(location));
        let shared = journal.0.clone();
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new().name("store".into()).spawn(move || {
            let _tells_may_spawn = runtime.enter();
            shared.write_batches(backend);
        })?;
        Ok(journal)
    }

    fn new(location: Option<String>) -> Self {
        let queue = Queue {
            writes: Vec::new(),
            tells: Vec::new(),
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

    /// Runs `tell` once `writes` and everything submitted before are durable: right here, if nothing is outstanding.
    pub fn submit(&self, writes: Vec<Write>, tell: impl FnOnce() + Send + 'static) {
        if self.is_durable() {
            let mut queue = self.0.queue.lock();
            if !writes.is_empty() || queue.pending.entries > 0 {
                queue.pending.add(writes.iter().map(Write::bytes).sum());
                queue.writes.extend(writes);
                queue.tells.push(Box::new(tell));
                self.0.work.notify_one();
                return;
            }
        }
        tell();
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

    /// Waits for a signal sent by a `tell`. A `tell` is dropped unrun only when its batch is fenced.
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

    fn unavailable(&self, outcome: &str) -> Status {
        Status::unavailable(match &self.0.queue.lock().error {
            Some(error) => format!("the store is failing ({error}); {outcome}"),
            None => format!("the store is not keeping up; {outcome}"),
        })
    }
}

impl Queue {
    fn has_room(&self) -> bool {
        self.error.is_none() && self.pending.room_for(0).is_ok()
    }
}

/// A place among the callers that wait for room.
struct Seat<'a>(&'a Shared, usize);

impl<'a> Seat<'a> {
    fn take(shared: &'a Shared, bytes: usize) -> Option<Self> {
        let waiting = &mut shared.queue.lock().waiting;
        waiting.room_for(0).ok()?;
        waiting.add(bytes);
        Some(Self(shared, bytes))
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.queue.lock().waiting.remove(self.1);
    }
}

impl Shared {
    fn write_batches(&self, mut backend: Box<dyn Backend>) {
        loop {
            let mut queue = self.queue.lock();
            if queue.tells.is_empty() && queue.exports.is_empty() && !queue.closed {
                self.work.wait_for(&mut queue, HEARTBEAT);
            }
            let writes = std::mem::take(&mut queue.writes);
            let tells = std::mem::take(&mut queue.tells);
            let exports = std::mem::take(&mut queue.exports);
            let is_last = queue.closed;
            drop(queue);

            let is_only_a_barrier = writes.is_empty() && !tells.is_empty();
            if !is_only_a_barrier && self.commit(&mut *backend, &writes).is_err() {
                break;
            }
            let told = tells.len();
            tells.into_iter().for_each(|tell| tell());
            // Only now, or a new submission could be told ahead of this batch.
            let mut queue = self.queue.lock();
            queue.pending.entries -= told;
            queue.pending.bytes -= writes.iter().map(Write::bytes).sum::<usize>();
            drop(queue);
            self.room.notify_waiters();

            for export in exports {
                let _ = export.send(backend.load());
            }
            if is_last {
                break;
            }
        }
        drop(backend);
        self.stopped.cancel();
    }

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
