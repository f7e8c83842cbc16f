//! One command's stdout and stderr. Each is a file that grows to its limit, and then wraps over its oldest bytes.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::Stream;
use muster_proto::v1::{OutputChunk, OutputCursor};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::Instant;
use tonic::Status;

use super::Outputs;

pub const EXTENSIONS: [&str; 2] = ["stdout", "stderr"];
/// Every stream may keep this much, however full the disk's allowance is.
pub const SMALLEST_RING: u64 = 4 * CHUNK as u64;

const CHUNK: usize = 64 << 10;
/// How long output is held for a submitter who is not there, as during a restart of the GCS.
const ABSENCE: Duration = Duration::from_secs(60);
/// What has been sent may still be on its way, and is asked for again if a connection breaks.
const IN_TRANSIT: u64 = 8 << 20;

/// Offsets count every byte that the command ever wrote to the stream.
#[derive(Clone, Copy, Default)]
struct Ring {
    /// Raised before bytes are overwritten, so a reader can tell afterwards whether what it read was sound.
    start: u64,
    end: u64,
    size: u64,
    /// Once it has wrapped, its size is fixed.
    has_wrapped: bool,
    /// How far the attached reader has been sent.
    sent: u64,
}

impl Ring {
    /// Where `offset` is in the file, and how many of `length` bytes lie before the file's end.
    fn locate(&self, offset: u64, length: u64) -> (u64, usize) {
        let position = offset % self.size;
        (position, length.min(self.size - position) as usize)
    }
}

struct State {
    rings: [Ring; 2],
    is_complete: bool,
    readers: usize,
    attached_readers: usize,
    /// Until when an attached reader is expected to come, or come back.
    hold_until: Instant,
}

pub struct Log {
    stem: PathBuf,
    state: watch::Sender<State>,
}

/// The writing end. Dropping it completes the log.
pub struct Recorder {
    pub(super) outputs: Arc<Outputs>,
    pub(super) lease: u64,
    pub(super) log: Arc<Log>,
}

impl Recorder {
    pub async fn record(self, stdout: impl AsyncRead + Unpin, stderr: impl AsyncRead + Unpin) {
        tokio::join!(self.copy(0, stdout), self.copy(1, stderr));
    }

    async fn copy(&self, stream: usize, mut pipe: impl AsyncRead + Unpin) {
        let mut data = Vec::with_capacity(CHUNK);
        while pipe.read_buf(&mut data).await.is_ok_and(|read| read > 0) {
            let outputs = self.outputs.clone();
            let log = self.log.clone();
            let length = data.len() as u64;
            let mut ring = log.state.borrow().rings[stream];
            if !ring.has_wrapped && spawn_blocking(move || outputs.grow(ring.size, length)).await.unwrap_or(false) {
                ring.size += length;
            } else {
                ring.has_wrapped = true;
                ring.start = ring.start.max(ring.end + length - ring.size);
                log.until_sent(stream, ring.start + IN_TRANSIT.min(ring.size / 2)).await;
            }
            log.state.send_modify(|state| state.rings[stream] = Ring { sent: state.rings[stream].sent, ..ring });
            let Ok(buffer) = spawn_blocking(move || log.write(stream, ring, data)).await else { return };
            data = buffer;
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.log.state.send_modify(|state| state.is_complete = true);
        self.outputs.on_finished(self.lease);
    }
}

impl Log {
    pub(super) fn new(stem: PathBuf, attached: bool) -> Self {
        let hold_until = Instant::now() + if attached { ABSENCE } else { Duration::ZERO };
        let state =
            State { rings: Default::default(), is_complete: false, readers: 0, attached_readers: 0, hold_until };
        Self { stem, state: watch::Sender::new(state) }
    }

    pub fn read(self: Arc<Self>, cursor: OutputCursor) -> impl Stream<Item = Result<OutputChunk, Status>> {
        self.state.send_modify(|state| {
            state.readers += 1;
            state.attached_readers += usize::from(cursor.attach);
        });
        let until = self.state.borrow().rings.map(|ring| if cursor.follow { u64::MAX } else { ring.end });
        let reader = Reader {
            log: self,
            next: [cursor.stdout_offset, cursor.stderr_offset],
            until,
            cursor,
            turn: 0,
            is_done: false,
        };
        futures_util::stream::try_unfold(reader, |mut reader| async {
            Ok(reader.next().await?.map(|chunk| (chunk, reader)))
        })
    }

    pub(super) fn size(&self) -> u64 {
        self.state.borrow().rings.iter().map(|ring| ring.size).sum()
    }

    pub(super) fn is_awaited(&self) -> bool {
        let state = self.state.borrow();
        state.attached_readers > 0 || Instant::now() < state.hold_until
    }

    pub(super) async fn unread(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.readers == 0).await;
    }

    pub(super) fn delete(&self) {
        // A stream that stayed empty has no file.
        for stream in 0..EXTENSIONS.len() {
            let _ = std::fs::remove_file(self.path(stream));
        }
    }

    fn path(&self, stream: usize) -> PathBuf {
        self.stem.with_extension(EXTENSIONS[stream])
    }

    /// Like a full pipe, makes the command wait for its submitter.
    async fn until_sent(&self, stream: usize, offset: u64) {
        let mut state = self.state.subscribe();
        while state.borrow_and_update().rings[stream].sent < offset && self.is_awaited() {
            let _ = tokio::time::timeout(Duration::from_secs(1), state.changed()).await;
        }
    }

    /// Returns the buffer, emptied. If the disk refuses, the command goes on, and readers see a gap.
    fn write(&self, stream: usize, ring: Ring, mut data: Vec<u8>) -> Vec<u8> {
        let (position, first) = ring.locate(ring.end, data.len() as u64);
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(self.path(stream));
        let written =
            file.and_then(|file| file.write_all_at(&data[..first], position).and(file.write_all_at(&data[first..], 0)));
        self.state.send_modify(|state| {
            let ring = &mut state.rings[stream];
            ring.end += data.len() as u64;
            ring.start = if written.is_ok() { ring.start } else { ring.end };
        });
        data.clear();
        data
    }
}

struct Reader {
    log: Arc<Log>,
    cursor: OutputCursor,
    next: [u64; 2],
    until: [u64; 2],
    /// The streams take turns, so that a flood on one does not hide the other.
    turn: usize,
    is_done: bool,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<OutputChunk>, Status> {
        let mut states = self.log.state.subscribe();
        loop {
            let (rings, is_complete) = {
                let state = states.borrow_and_update();
                (state.rings, state.is_complete)
            };
            self.turn = 1 - self.turn;
            let has_more = |stream: &usize| self.next[*stream] < rings[*stream].end.min(self.until[*stream]);
            match [1 - self.turn, self.turn].into_iter().find(has_more) {
                Some(stream) => {
                    if let Some(chunk) = self.take(stream, rings[stream]).await? {
                        return Ok(Some(chunk));
                    }
                }
                None if is_complete || !self.cursor.follow => break,
                None => drop(states.changed().await),
            }
        }
        self.is_done = true;
        Ok(None)
    }

    /// `None` if the bytes were overwritten while they were being read.
    async fn take(&mut self, stream: usize, ring: Ring) -> Result<Option<OutputChunk>, Status> {
        let offset = self.next[stream].max(ring.start);
        let (position, length) = ring.locate(offset, (ring.end - offset).min(CHUNK as u64));
        let path = self.log.path(stream);
        let mut data = vec![0; length];
        if length > 0 {
            let read =
                spawn_blocking(move || File::open(path)?.read_exact_at(&mut data, position).map(|()| data)).await;
            data = read
                .unwrap_or_else(|error| Err(error.into()))
                .map_err(|error| Status::data_loss(format!("the node cannot read the output: {error}")))?;
            if self.log.state.borrow().rings[stream].start > offset {
                return Ok(None);
            }
        }
        self.next[stream] = offset + length as u64;
        if self.cursor.attach {
            self.log.state.send_modify(|state| state.rings[stream].sent = self.next[stream]);
        }
        Ok(Some(OutputChunk { is_stderr: stream == 1, offset, data: data.into() }))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.log.state.send_modify(|state| {
            state.readers -= 1;
            if self.cursor.attach {
                state.attached_readers -= 1;
                state.hold_until = Instant::now() + if self.is_done { Duration::ZERO } else { ABSENCE };
            }
        });
    }
}
