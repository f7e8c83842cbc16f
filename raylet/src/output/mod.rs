//! Commands' output on the node's disk, within a limit for each command and one for all of them.

mod kept;
mod log;
mod reader;
mod recorder;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use muster_common::files;
use parking_lot::Mutex;

use log::OutputLog;
pub use recorder::{Recorder, Recording};

const CHUNK: usize = 64 << 10;
/// Every stream may keep this much, however full the disk or its allowance is.
const SMALLEST_RING: u64 = 4 * CHUNK as u64;
/// How long a raylet that is leaving waits for readers.
const LONGEST_FAREWELL: Duration = Duration::from_secs(20);
const MAX_FINISHED: usize = 100_000;
/// What finished logs may hold in memory, because the disk would not take it.
const MAX_IN_MEMORY: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct OutputKey {
    pub lease: u64,
    pub task: Option<u32>,
}

pub struct Outputs {
    directory: PathBuf,
    per_stream: u64,
    in_all: u64,
    catalog: Mutex<Catalog>,
}

#[derive(Default)]
struct Catalog {
    logs: HashMap<OutputKey, Arc<OutputLog>>,
    /// Oldest first.
    finished: VecDeque<OutputKey>,
    bytes: u64,
    /// Of the finished logs.
    bytes_in_memory: u64,
}

impl Outputs {
    /// Clears what an earlier raylet left. That was another node, so nothing can ask for it.
    pub fn open(directory: &Path, per_stream: u64, in_all: u64) -> anyhow::Result<Arc<Self>> {
        let clear = || {
            files::create_private_dir(directory)?;
            let files = std::fs::read_dir(directory)?.flatten();
            let mut logs = files.filter(|file| file.file_name().to_str().is_some_and(OutputLog::is_file_name));
            logs.try_for_each(|log| std::fs::remove_file(log.path()))
        };
        clear().with_context(|| format!("cannot keep output in {} (see --data-dir)", directory.display()))?;
        Ok(Arc::new(Self { directory: directory.to_owned(), per_stream, in_all, catalog: Mutex::default() }))
    }

    pub fn create(self: &Arc<Self>, key: OutputKey, attached: bool) -> Recorder {
        let log = Arc::new(OutputLog::new(&self.directory, key, attached));
        self.catalog.lock().logs.insert(key, log.clone());
        Recorder { outputs: self.clone(), key, log }
    }

    pub fn get(&self, key: OutputKey) -> Option<Arc<OutputLog>> {
        self.catalog.lock().logs.get(&key).cloned()
    }

    /// How many logs there are, and their bytes.
    pub fn size(&self) -> (usize, u64) {
        let catalog = self.catalog.lock();
        (catalog.logs.len(), catalog.bytes)
    }

    /// For before the node leaves, since its output goes with it.
    pub async fn let_readers_finish(&self) {
        let logs = Vec::from_iter(self.catalog.lock().logs.values().cloned());
        let all = futures_util::future::join_all(logs.iter().map(|log| log.unread()));
        let _ = tokio::time::timeout(LONGEST_FAREWELL, all).await;
    }

    /// Starts the wait for each absent submitter again.
    pub fn extend_holds(&self) {
        self.catalog.lock().logs.values().for_each(|log| log.extend_hold());
    }

    /// Lets a file of `size` grow by `more`, if need be at the cost of finished logs. May block on the disk.
    fn grow(&self, size: u64, more: u64) -> bool {
        let is_small = size < SMALLEST_RING;
        if size + more > self.per_stream && !is_small {
            return false;
        }
        self.evict(|catalog| catalog.bytes + more > self.in_all);
        let mut catalog = self.catalog.lock();
        let is_granted = is_small || catalog.bytes + more <= self.in_all;
        catalog.bytes += if is_granted { more } else { 0 };
        is_granted
    }

    fn shrink(&self, bytes: u64) {
        self.catalog.lock().bytes -= bytes;
    }

    fn on_finished(&self, key: OutputKey) {
        let mut catalog = self.catalog.lock();
        if key.task.is_some() && catalog.logs[&key].is_empty() {
            // Its result says so, and a sweep of silent tasks then displaces nothing.
            catalog.logs.remove(&key);
            return;
        }
        catalog.finished.push_back(key);
        catalog.bytes_in_memory += catalog.logs[&key].bytes_in_memory();
        drop(catalog);
        self.evict(|catalog| catalog.finished.len() > MAX_FINISHED || catalog.bytes_in_memory > MAX_IN_MEMORY);
    }

    /// A log that is still being read, or waits for its submitter, is passed over.
    fn evict(&self, is_crowded: impl Fn(&Catalog) -> bool) {
        let mut catalog = self.catalog.lock();
        let mut evicted = Vec::new();
        while is_crowded(&catalog) {
            let Some(oldest) = catalog.finished.iter().position(|key| !catalog.logs[key].is_awaited()) else {
                break;
            };
            let log =
                catalog.finished.remove(oldest).and_then(|key| catalog.logs.remove(&key)).expect("it was just found");
            catalog.bytes -= log.bytes_on_disk();
            catalog.bytes_in_memory -= log.bytes_in_memory();
            evicted.push(log);
        }
        drop(catalog);
        evicted.iter().for_each(|log| log.delete());
    }
}
