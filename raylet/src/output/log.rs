//! One command's stdout and stderr, as its recorder and its readers share them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::Instant;

use super::kept::{Kept, Segment};
use super::on_disk;

const STREAMS: [&str; 2] = ["stdout", "stderr"];
/// How long output is held for a submitter who is not there, though the GCS is.
pub const ABSENCE: Duration = Duration::from_secs(60);

pub struct LogState {
    pub streams: [Kept; 2],
    pub is_complete: bool,
    pub attached_readers: usize,
    /// Until when an attached reader is expected to come, or come back.
    pub hold_until: Instant,
}

pub struct OutputLog {
    /// Its lease's.
    directory: PathBuf,
    /// What its files' names start with.
    stem: String,
    pub(super) state: watch::Sender<LogState>,
}

impl OutputLog {
    pub(super) fn new(directory: PathBuf, task: Option<u32>, attached: bool) -> Self {
        let hold_until = Instant::now() + if attached { ABSENCE } else { Duration::ZERO };
        let state = LogState { streams: Default::default(), is_complete: false, attached_readers: 0, hold_until };
        let stem = task.map(|task| format!("{task}.")).unwrap_or_default();
        Self { directory, stem, state: watch::Sender::new(state) }
    }

    /// Finds what its directory has of it. May block on the disk.
    pub(super) fn load(&self) -> io::Result<()> {
        let mut found = Vec::new();
        for file in std::fs::read_dir(&self.directory)? {
            let file = file?;
            if let Some((stream, start)) = file.file_name().to_str().and_then(|name| self.parse_name(name)) {
                found.push((stream, Segment { start, length: file.metadata()?.len(), in_memory: None }));
            }
        }
        found.sort_by_key(|(_, segment)| segment.start);
        self.state.send_modify(|state| {
            found.into_iter().for_each(|(stream, segment)| state.streams[stream].segments.push_back(segment));
        });
        Ok(())
    }

    pub(super) fn path(&self, stream: usize, start: u64) -> PathBuf {
        self.directory.join(format!("{}{}.{start}", self.stem, STREAMS[stream]))
    }

    fn parse_name(&self, name: &str) -> Option<(usize, u64)> {
        let (stream, start) = name.strip_prefix(&self.stem)?.split_once('.')?;
        Some((STREAMS.iter().position(|known| *known == stream)?, start.parse().ok()?))
    }

    /// Up to `most` bytes from `offset`, which must be in the segment.
    pub(super) async fn read_from(
        &self,
        stream: usize,
        segment: Segment,
        offset: u64,
        most: usize,
    ) -> io::Result<Bytes> {
        let (position, length) = (offset - segment.start, ((segment.end() - offset) as usize).min(most));
        if let Some(bytes) = segment.in_memory {
            return Ok(bytes.slice(position as usize..).split_to(length));
        }
        let (path, mut data) = (self.path(stream, segment.start), vec![0; length]);
        on_disk(move || File::open(path)?.read_exact_at(&mut data, position).map(|()| data.into())).await?
    }

    pub fn is_empty(&self) -> bool {
        self.state.borrow().streams.iter().all(|stream| stream.end() == 0)
    }

    pub(super) fn bytes_in_memory(&self) -> u64 {
        self.state.borrow().streams.iter().map(Kept::bytes_in_memory).sum()
    }

    /// For a log whose end is only in memory, and is about to go. An empty file tells later readers what they miss.
    pub(super) fn mark_end(&self) {
        for (stream, kept) in self.state.borrow().streams.iter().enumerate() {
            if kept.bytes_in_memory() > 0 {
                let _ = File::create_new(self.path(stream, kept.end()));
            }
        }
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
}
