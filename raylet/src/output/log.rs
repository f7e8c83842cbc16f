//! One command's stdout and stderr, as its recorder and its readers share them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::Instant;

use super::kept::{Kept, Medium, Segment};
use super::{on_disk, pack};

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
    pub(super) directory: PathBuf,
    task: Option<u32>,
    /// What its files' names start with.
    stem: String,
    pub(super) state: watch::Sender<LogState>,
}

impl OutputLog {
    pub(super) fn new(directory: PathBuf, task: Option<u32>, attached: bool) -> Self {
        let hold_until = Instant::now() + if attached { ABSENCE } else { Duration::ZERO };
        let state = LogState { streams: Default::default(), is_complete: false, attached_readers: 0, hold_until };
        let stem = task.map(|task| format!("{task}.")).unwrap_or_default();
        Self { directory, task, stem, state: watch::Sender::new(state) }
    }

    /// Finds what its directory has of it. May block on the disk.
    pub(super) fn load(&self) -> io::Result<()> {
        let mut found = self.task.map(|task| pack::segments_of(task, &self.directory)).unwrap_or_default();
        for file in std::fs::read_dir(&self.directory)? {
            let file = file?;
            if let Some((stream, start)) = file.file_name().to_str().and_then(|name| self.parse_name(name)) {
                found.push((stream, Segment { start, length: file.metadata()?.len(), medium: Medium::File }));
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
        let (path, position) = match segment.medium {
            Medium::File => (self.path(stream, segment.start), position),
            Medium::Pack(start) => (pack::path(&self.directory), start + position),
            Medium::Memory(bytes) => return Ok(bytes.slice(position as usize..).split_to(length)),
        };
        let mut data = vec![0; length];
        on_disk(move || File::open(path)?.read_exact_at(&mut data, position).map(|()| data.into())).await?
    }

    /// On both streams, whether or not it is still kept.
    pub fn printed(&self) -> u64 {
        self.state.borrow().streams.iter().map(Kept::end).sum()
    }

    pub(super) fn bytes_in_memory(&self) -> u64 {
        self.state.borrow().streams.iter().map(Kept::bytes_in_memory).sum()
    }

    /// For a stream whose end is only in memory. An empty file tells a later reader, or raylet, what it misses.
    pub(super) fn mark_end(&self, stream: usize) {
        let end = self.state.borrow().streams[stream].end();
        let _ = File::create_new(self.path(stream, end));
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
