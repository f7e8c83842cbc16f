//! Commands' output on the node's disk, within one budget. It outlasts the raylet, and only what is in use is in memory.

mod archive;
mod kept;
mod log;
mod pack;
mod reader;
mod recorder;
mod starts;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use muster_common::files;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio_util::task::TaskTracker;

use self::archive::{Archive, ENTRY_BYTES};
use self::log::OutputLog;
pub use self::recorder::{Recorder, Recording};
pub use self::starts::StartRecord;
use self::starts::Starts;

const CHUNK: usize = 64 << 10;
/// The most that is moved at a time, when there is much.
const BULK: usize = 512 << 10;
/// Every stream keeps at least this much of its end, however full the disk or the budget is.
const ALWAYS_KEPT: u64 = 4 * CHUNK as u64;
/// How long a raylet that is leaving waits for readers.
const LONGEST_FAREWELL: Duration = Duration::from_secs(20);
/// What finished logs may hold in memory, because the disk would not take it.
const MAX_IN_MEMORY: u64 = 64 << 20;

/// A lease, and one of its tasks if it runs a batch.
type Key = (u64, Option<u32>);

pub struct Outputs {
    archive: Archive,
    per_stream: u64,
    open: Mutex<Open>,
    readers: TaskTracker,
    pub starts: Starts,
}

#[derive(Default)]
struct Open {
    logs: HashMap<Key, (Arc<OutputLog>, Arc<LeaseOutput>)>,
    /// Those that are complete, and stay for a submitter or because the disk lacks some of them. Oldest first.
    lingering: VecDeque<Key>,
}

/// One lease's directory. It is not evicted while this lives.
pub struct LeaseOutput {
    outputs: Arc<Outputs>,
    lease: u64,
    bytes: AtomicU64,
    /// Its results say which tasks printed nothing, so an empty directory need not stay.
    is_batch: AtomicBool,
    pack: Mutex<pack::Pack>,
}

impl Outputs {
    /// Without a `budget`, it is a tenth of the disk.
    pub fn open(directory: &Path, per_stream: Option<u64>, budget: Option<u64>) -> anyhow::Result<Arc<Self>> {
        let disk = files::create_private_dir(directory).and_then(|()| Ok(rustix::fs::statvfs(directory)?));
        let disk = disk.with_context(|| format!("cannot keep output in {} (see --data-dir)", directory.display()))?;
        Ok(Arc::new(Self {
            archive: Archive::new(directory, budget.unwrap_or(disk.f_blocks.saturating_mul(disk.f_frsize) / 10)),
            per_stream: per_stream.unwrap_or(u64::MAX),
            open: Mutex::default(),
            readers: TaskTracker::new(),
            starts: Starts::beside(directory),
        }))
    }

    /// Counts what earlier raylets left, in the background. `adopted` leases count their own.
    pub fn take_stock(self: &Arc<Self>, adopted: &[u64]) -> io::Result<()> {
        let mut leases = self.archive.list()?;
        leases.retain(|lease| !adopted.contains(lease));
        let outputs = self.clone();
        spawn_blocking(move || outputs.archive.take_stock(leases));
        Ok(())
    }

    pub fn of_lease(self: &Arc<Self>, lease: u64) -> Arc<LeaseOutput> {
        Arc::new(LeaseOutput {
            outputs: self.clone(),
            lease,
            bytes: 0.into(),
            is_batch: false.into(),
            pack: Mutex::default(),
        })
    }

    /// If it is being written, or is otherwise in memory.
    pub fn get(&self, lease: u64, task: Option<u32>) -> Option<Arc<OutputLog>> {
        self.open.lock().logs.get(&(lease, task)).map(|(log, _)| log.clone())
    }

    /// From the disk. It is empty for a task that printed nothing.
    pub async fn load(&self, lease: u64, task: Option<u32>) -> io::Result<Arc<OutputLog>> {
        let log = Arc::new(OutputLog::new(self.archive.directory_of(lease), task, false));
        log.state.send_modify(|state| state.is_complete = true);
        on_disk(move || log.load().map(|()| log)).await?
    }

    /// For a lease that has ended: whether no raylet was there to take the last of its output.
    pub fn was_cut_short(&self, lease: u64) -> bool {
        starts::is_unfinished(&self.archive.directory_of(lease))
    }

    pub fn may_have_started(&self, lease: u64) -> bool {
        self.starts.may_include(&self.archive.directory_of(lease))
    }

    /// How many leases have output, and its bytes.
    pub fn size(&self) -> (usize, u64) {
        let (ended, bytes) = self.archive.size();
        (ended + self.open.lock().logs.len(), bytes)
    }

    /// For before the node leaves, since nobody can reach its output then.
    pub async fn let_readers_finish(&self) {
        self.readers.close();
        let _ = tokio::time::timeout(LONGEST_FAREWELL, self.readers.wait()).await;
    }

    /// Starts the wait for each absent submitter again.
    pub fn extend_holds(&self) {
        self.open.lock().logs.values().for_each(|(log, _)| log.extend_hold());
    }

    /// Closes the logs that no longer need to be in memory.
    pub async fn keep_closing(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.close_lingering();
        }
    }

    fn on_complete(&self, key: Key, log: &OutputLog) {
        let mut open = self.open.lock();
        if log.is_awaited() || log.bytes_in_memory() > 0 {
            open.lingering.push_back(key);
        } else {
            open.logs.remove(&key);
        }
    }

    fn close_lingering(&self) {
        let Open { logs, lingering } = &mut *self.open.lock();
        let mut in_memory = lingering.iter().map(|key| logs[key].0.bytes_in_memory()).sum::<u64>();
        lingering.retain(|key| {
            let (log, _) = &logs[key];
            let stays = log.is_awaited() || (log.bytes_in_memory() > 0 && in_memory <= MAX_IN_MEMORY);
            if !stays {
                in_memory -= log.bytes_in_memory();
                logs.remove(key);
            }
            stays
        });
    }
}

impl LeaseOutput {
    /// Comes before its first command, whose shim is to write the record.
    pub async fn begin(&self, is_batch: bool) -> StartRecord {
        self.is_batch.store(is_batch, Relaxed);
        if !self.outputs.archive.fits(ENTRY_BYTES) {
            let outputs = self.outputs.clone();
            let _ = on_disk(move || outputs.archive.make_space(ENTRY_BYTES)).await;
        }
        self.count(ENTRY_BYTES as i64);
        self.outputs.starts.record_for(self.outputs.archive.directory_of(self.lease))
    }

    /// For once its pipes have ended.
    pub fn record_end(&self) {
        starts::record_end(&self.outputs.archive.directory_of(self.lease));
    }

    pub fn create(self: &Arc<Self>, task: Option<u32>, attached: bool) -> Recorder {
        let log = Arc::new(OutputLog::new(self.outputs.archive.directory_of(self.lease), task, attached));
        self.outputs.open.lock().logs.insert((self.lease, task), (log.clone(), self.clone()));
        Recorder { output: self.clone(), task, log }
    }

    /// Goes on with a log that an earlier raylet began.
    pub fn resume(self: &Arc<Self>, task: Option<u32>, attached: bool) -> Recorder {
        self.count(self.outputs.archive.measure(self.lease) as i64);
        let recorder = self.create(task, attached);
        if let Err(error) = recorder.log.load() {
            tracing::warn!(%error, "cannot find what a command printed before this raylet started");
        }
        recorder
    }

    fn count(&self, more: i64) {
        self.bytes.fetch_add(more as u64, Relaxed);
        self.outputs.archive.count(more);
    }
}

impl Drop for LeaseOutput {
    fn drop(&mut self) {
        let (archive, bytes) = (&self.outputs.archive, *self.bytes.get_mut());
        if *self.is_batch.get_mut()
            && bytes == ENTRY_BYTES
            && std::fs::remove_dir(archive.directory_of(self.lease)).is_ok()
        {
            archive.count(-(bytes as i64));
        } else {
            archive.add(self.lease, bytes);
        }
    }
}

/// Few at a time, or a large gang would have the raylet start a thread for each of its commands.
async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    static AT_ONCE: Semaphore = Semaphore::const_new(8);
    let _turn = AT_ONCE.acquire().await;
    Ok(spawn_blocking(work).await?)
}
