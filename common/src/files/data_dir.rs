//! A directory that only one daemon uses at a time.
//!
//! A lock keeps out others on the same machine. On a shared file system locks may not reach further, so the daemon
//! also keeps rewriting a stamp that names its machine. A daemon that finds another machine's stamp watches whether it
//! still changes.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};

use super::create_private_dir;
use crate::process;

const STAMP: &str = "lock.holder";
const STAMP_PERIOD: Duration = Duration::from_secs(1);
const STALE_AFTER: Duration = Duration::from_secs(3);

/// No other daemon can use the directory for as long as this lives.
pub struct DataDir {
    pub path: PathBuf,
    /// Dropping the sender stops the thread.
    stamping: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    _lock: File,
}

impl DataDir {
    pub fn lock(path: &Path) -> anyhow::Result<Self> {
        Self::try_lock(path)?.with_context(|| {
            format!(
                "the data directory {} is in use: stop the daemon that has it, or pass another --data-dir",
                path.display()
            )
        })
    }

    /// `None` if another daemon has it.
    pub fn try_lock(path: &Path) -> anyhow::Result<Option<Self>> {
        let lock = create_private_dir(path)
            .and_then(|()| OpenOptions::new().append(true).create(true).mode(0o600).open(path.join("lock")))
            .with_context(|| format!("cannot use {} as the data directory (see --data-dir)", path.display()))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
        let (stamp, machine) = (path.join(STAMP), machine());
        if is_stamped_elsewhere(&stamp, &machine) {
            return Ok(None);
        }
        write_stamp(&stamp, &machine, 0);
        let (stop, stopped) = mpsc::channel();
        let stamper = thread::Builder::new().name("stamp".into()).spawn(move || {
            for beat in (1..).take_while(|_| stopped.recv_timeout(STAMP_PERIOD) == Err(RecvTimeoutError::Timeout)) {
                write_stamp(&stamp, &machine, beat);
            }
            let _ = fs::remove_file(stamp);
        })?;
        Ok(Some(Self { path: path.to_owned(), stamping: Some((stop, stamper)), _lock: lock }))
    }
}

impl Drop for DataDir {
    fn drop(&mut self) {
        if let Some((stop, stamper)) = self.stamping.take() {
            drop(stop);
            let _ = stamper.join();
        }
    }
}

/// Hosts' names are not always different, and containers on one kernel do not always share its locks.
fn machine() -> String {
    format!("{} {}\n", process::host_name(), process::boot_id())
}

/// It is opened anew each time, which is what makes NFS pass it on. A full disk must not stop the daemon.
fn write_stamp(stamp: &Path, machine: &str, beat: u64) {
    let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(stamp);
    let _ = file.and_then(|mut file| file.write_all(format!("{machine}{} {beat}\n", std::process::id()).as_bytes()));
}

fn is_stamped_elsewhere(stamp: &Path, machine: &str) -> bool {
    let read = || fs::read(stamp).unwrap_or_default();
    let first = read();
    if first.is_empty() || first.starts_with(machine.as_bytes()) {
        return false;
    }
    let start = Instant::now();
    while start.elapsed() < STALE_AFTER {
        thread::sleep(STAMP_PERIOD / 10);
        let latest = read();
        if latest != first {
            return !latest.is_empty();
        }
    }
    false
}
