//! The output of leases that have ended: a directory for each, of which the oldest goes when space is needed.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

/// What a file or a directory takes of the disk beside its bytes, at most.
pub const ENTRY_BYTES: u64 = 4096;
const MAX_LEASES: usize = 1_000_000;

pub struct Archive {
    directory: PathBuf,
    pub budget: u64,
    account: Mutex<Account>,
}

#[derive(Default)]
struct Account {
    /// Oldest first, each with its bytes.
    leases: VecDeque<(u64, u64)>,
    /// Of those, and of the leases that have not ended.
    bytes: u64,
}

impl Archive {
    pub fn new(directory: &Path, budget: u64) -> Self {
        Self { directory: directory.into(), budget, account: Mutex::default() }
    }

    pub fn directory_of(&self, lease: u64) -> PathBuf {
        self.directory.join(format!("{lease:016x}"))
    }

    /// The leases that have a directory. Anything else there is left alone.
    pub fn list(&self) -> std::io::Result<Vec<u64>> {
        let names = std::fs::read_dir(&self.directory)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        Ok(names.filter(|name| name.len() == 16).filter_map(|name| u64::from_str_radix(&name, 16).ok()).collect())
    }

    /// Takes in what earlier raylets left, as older than all that it has. It takes long if that is much.
    pub fn take_stock(&self, leases: Vec<u64>) {
        let modified = |lease| self.directory_of(lease).metadata().and_then(|found| found.modified()).ok();
        let mut found = Vec::from_iter(leases.into_iter().map(|lease| (modified(lease), lease, self.measure(lease))));
        found.sort_unstable();
        let mut account = self.account.lock();
        for (_, lease, bytes) in found.into_iter().rev() {
            account.leases.push_front((lease, bytes));
            account.bytes += bytes;
        }
    }

    pub fn measure(&self, lease: u64) -> u64 {
        let files = std::fs::read_dir(self.directory_of(lease)).into_iter().flatten();
        ENTRY_BYTES + files.filter_map(|file| Some(ENTRY_BYTES + file.ok()?.metadata().ok()?.len())).sum::<u64>()
    }

    /// Its `bytes` have been counted already.
    pub fn add(&self, lease: u64, bytes: u64) {
        self.account.lock().leases.push_back((lease, bytes));
    }

    pub fn count(&self, more: i64) {
        let mut account = self.account.lock();
        account.bytes = account.bytes.saturating_add_signed(more);
    }

    /// How many leases it has, and the bytes of all output.
    pub fn size(&self) -> (usize, u64) {
        let account = self.account.lock();
        (account.leases.len(), account.bytes)
    }

    pub fn fits(&self, more: u64) -> bool {
        let (leases, bytes) = self.size();
        leases <= MAX_LEASES && bytes + more <= self.budget
    }

    /// Returns whether `more` now fits. May block on the disk.
    pub fn make_space(&self, more: u64) -> bool {
        while !self.fits(more) && self.evict_oldest() {}
        self.fits(more)
    }

    /// Returns whether there was one.
    pub fn evict_oldest(&self) -> bool {
        let Some((lease, bytes)) = self.account.lock().leases.pop_front() else { return false };
        self.count(-(bytes as i64));
        // Renamed first, so that no reader takes a part of it for the whole.
        let (directory, doomed) = (self.directory_of(lease), self.directory.join(format!("{lease:016x}.evicted")));
        let _ = std::fs::remove_dir_all(if std::fs::rename(&directory, &doomed).is_ok() { doomed } else { directory });
        true
    }
}
