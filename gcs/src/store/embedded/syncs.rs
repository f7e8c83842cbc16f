//! What a failed sync means.
//!
//! Linux keeps the pages that it could not write in its cache, never writes them, and lets the next sync succeed. The file
//! then reads as whole until a reboot. Writing the same place again does not always mend that, so after a failure each
//! file is copied to a new one before anything more is built on it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use muster_common::files;

use crate::budget::MIB;

/// Tells the next process. It need not be durable: a reboot empties the cache too.
const MARKER: &str = "store.sync-failed";

/// Knows whether any sync in one store has failed since its files were last made anew.
#[derive(Clone, Debug)]
pub struct Syncs {
    marker: PathBuf,
    have_failed: Arc<AtomicBool>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Zeros {
    /// So that writing there later needs no space.
    Written,
    LeftAsHoles,
}

impl Syncs {
    pub fn of(directory: &Path) -> Self {
        let marker = directory.join(MARKER);
        Self { have_failed: AtomicBool::new(marker.exists()).into(), marker }
    }

    pub fn have_failed(&self) -> bool {
        self.have_failed.load(Relaxed)
    }

    /// Passes on the outcome of a sync.
    pub fn note(&self, outcome: io::Result<()>) -> io::Result<()> {
        outcome.inspect_err(|_| {
            self.have_failed.store(true, Relaxed);
            let _ = files::create_private(&self.marker);
        })
    }

    /// For when every file has been through [`copy_in_place`].
    pub fn on_files_copied(&self) {
        let _ = fs::remove_file(&self.marker);
        self.have_failed.store(false, Relaxed);
    }
}

/// Replaces a file with a durable copy of what the cache shows of it. `fs::copy` could share the blocks on disk instead.
pub fn copy_in_place(path: &Path, zeros: Zeros) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let copy = || {
        let (mut from, to) = (File::open(path)?, files::create_private(&draft)?);
        let (mut chunk, mut offset) = (vec![0; MIB], 0);
        while let length @ 1.. = from.read(&mut chunk)? {
            if zeros == Zeros::Written || chunk[..length].iter().any(|byte| *byte != 0) {
                to.write_all_at(&chunk[..length], offset)?;
            }
            offset += length as u64;
        }
        to.set_len(offset)?;
        to.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(path.with_file_name("."))?.sync_all()
    };
    copy().inspect_err(|_| _ = fs::remove_file(&draft))
}
