//! One command's stdout and stderr, as its recorder and its readers share them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::OutputKey;
use super::kept::{Kept, Overflow};

const EXTENSIONS: [&str; 2] = ["stdout", "stderr"];
/// How long output is held for a submitter who is not there, though the GCS is.
pub const ABSENCE: Duration = Duration::from_secs(60);

pub struct LogState {
    pub streams: [Kept; 2],
    pub is_complete: bool,
    pub readers: usize,
    pub attached_readers: usize,
    /// Until when an attached reader is expected to come, or come back.
    pub hold_until: Instant,
}

pub struct OutputLog {
    stem: PathBuf,
    pub(super) state: watch::Sender<LogState>,
}

impl OutputLog {
    pub(super) fn new(directory: &Path, OutputKey { lease, task }: OutputKey, attached: bool) -> Self {
        let hold_until = Instant::now() + if attached { ABSENCE } else { Duration::ZERO };
        let state =
            LogState { streams: Default::default(), is_complete: false, readers: 0, attached_readers: 0, hold_until };
        let task = task.map(|task| format!("-{task}")).unwrap_or_default();
        Self { stem: directory.join(format!("{lease:016x}{task}")), state: watch::Sender::new(state) }
    }

    /// Whether [`OutputLog::path`] could have made this name.
    pub(super) fn is_file_name(name: &str) -> bool {
        name.split_once('.').is_some_and(|(stem, extension)| {
            let lease = stem.split_once('-').map_or(stem, |(lease, _task)| lease);
            lease.len() == 16 && lease.bytes().all(|digit| digit.is_ascii_hexdigit()) && EXTENSIONS.contains(&extension)
        })
    }

    pub(super) fn path(&self, stream: usize) -> PathBuf {
        self.stem.with_extension(EXTENSIONS[stream])
    }

    pub(super) async fn read_file(&self, stream: usize, position: u64, length: usize) -> io::Result<Vec<u8>> {
        let path = self.path(stream);
        let mut data = vec![0; length];
        spawn_blocking(move || File::open(path)?.read_exact_at(&mut data, position).map(|()| data)).await?
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.borrow().streams.iter().all(|stream| stream.end() == 0)
    }

    pub(super) fn bytes_on_disk(&self) -> u64 {
        self.state.borrow().streams.iter().map(|stream| stream.ring.size).sum()
    }

    pub(super) fn bytes_in_memory(&self) -> u64 {
        self.state.borrow().streams.iter().flat_map(|stream| &stream.overflow).map(Overflow::size).sum()
    }

    pub(super) fn is_awaited(&self) -> bool {
        let state = self.state.borrow();
        state.attached_readers > 0 || Instant::now() < state.hold_until
    }

    pub(super) fn extend_hold(&self) {
        if Instant::now() < self.state.borrow().hold_until {
            self.state.send_modify(|state| state.hold_until = Instant::now() + ABSENCE);
        }
    }

    pub(super) async fn unread(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.readers == 0).await;
    }

    pub(super) fn delete(&self) {
        for stream in 0..EXTENSIONS.len() {
            // A stream that stayed empty has no file.
            let _ = std::fs::remove_file(self.path(stream));
        }
    }
}
