//! Moving a command's pipes into its log.
//!
//! The invariant: a byte is in the pipe or in the log, and never only in this process, unless the disk refuses it. So a
//! raylet that is killed loses none. While a submitter is awaited, no byte is cut until it has been sent, and has had
//! time to arrive.

use std::fs::OpenOptions;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use muster_common::files;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use tokio::io::{Interest, Ready};
use tokio::net::unix::pipe::Receiver;
use tokio::task::JoinHandle;

use super::archive::ENTRY_BYTES;
use super::kept::{Kept, Medium, Segment};
use super::log::OutputLog;
use super::{ALWAYS_KEPT, BULK, CHUNK, LeaseOutput, on_disk, pack};

/// What has been sent may still be on its way, and is asked for again if a connection breaks.
const IN_TRANSIT: u64 = 8 << 20;
/// Like a pipe, a submitter that reads slowly makes the command wait.
const MOST_UNSENT: u64 = 64 << 20;
/// A command can have passed its pipe to a process that is none of its own.
const LONGEST_DRAIN: Duration = Duration::from_secs(1);

/// A task's first bytes wait this long for its end, with which they can be packed.
const SHORT_TASK: Duration = Duration::from_millis(100);

/// Dropping it completes the log.
pub struct Recorder {
    pub(super) output: Arc<LeaseOutput>,
    pub(super) task: Option<u32>,
    pub(super) log: Arc<OutputLog>,
}

/// A [`Recorder`] at work. It goes on if this is dropped.
pub struct Recording {
    log: Arc<OutputLog>,
    task: JoinHandle<()>,
}

impl Recording {
    /// For once the command has ended: how many bytes it printed. `None` if its pipes have not ended with it.
    pub async fn printed(self) -> Option<u64> {
        tokio::time::timeout(LONGEST_DRAIN, self.task).await.ok().map(|_| self.log.printed())
    }
}

impl Recorder {
    pub fn spawn(self, stdout: Receiver, stderr: Receiver) -> Recording {
        let (log, this) = (self.log.clone(), Arc::new(self));
        let record = async move {
            tokio::join!(this.copy(0, stdout.into()), this.copy(1, stderr.into()));
            if this.task.is_none() {
                this.output.record_end();
            }
        };
        Recording { log, task: tokio::spawn(record) }
    }

    async fn copy(self: &Arc<Self>, stream: usize, pipe: Arc<Receiver>) {
        let mut is_widened = false;
        let mut waiting = self.pack_if_short(stream, &pipe).await;
        while let Ok(length @ 1..) = if waiting > 0 { Ok(std::mem::take(&mut waiting)) } else { unread(&pipe).await } {
            // Only for a submitter who waits on bulk, since a user's pipes share an allowance.
            if !is_widened && self.kept(stream, Kept::span) > 4 * BULK as u64 && self.log.is_awaited() {
                is_widened = true;
                let _ = fcntl_setpipe_size(&pipe, BULK);
            }
            self.until_sent(stream, self.kept(stream, Kept::end).saturating_sub(MOST_UNSENT), &pipe).await;
            let (this, source) = (self.clone(), pipe.clone());
            let Ok(appended) = on_disk(move || this.append(stream, &source, length)).await else { return };
            let keep = match appended {
                Ok(true) => self.output.outputs.per_stream,
                // The budget is used up, by this command and others that run.
                Ok(false) => {
                    self.cut(stream, 0, &pipe).await;
                    self.output.outputs.per_stream
                }
                Err(error) => {
                    self.complain(stream, &error);
                    if self.cut_a_file(stream, &pipe).await {
                        continue;
                    }
                    self.append_in_memory(stream, &pipe, length);
                    if self.log.is_awaited() { IN_TRANSIT } else { 0 }
                }
            };
            while self.cut(stream, keep, &pipe).await {}
        }
    }

    /// For a task that may soon end. Returns how many bytes it has seen in the pipe and left there.
    async fn pack_if_short(self: &Arc<Self>, stream: usize, pipe: &Arc<Receiver>) -> u64 {
        let Some(task) = self.task.filter(|_| self.output.is_batch.load(Relaxed)) else { return 0 };
        let Ok(1..) = unread(pipe).await else { return 0 };
        let has_ended = tokio::time::timeout(SHORT_TASK, ends_within(pack::LONGEST_STREAM, pipe)).await;
        let length = rustix::io::ioctl_fionread(pipe).unwrap_or_default();
        if !matches!(has_ended, Ok(Ok(true))) {
            return length;
        }
        let (this, source) = (self.clone(), pipe.clone());
        let append = move || {
            let pack = &mut *this.output.pack.lock();
            let before = pack.length;
            this.output.outputs.archive.make_space(length + ENTRY_BYTES);
            let segment = pack.append(&this.log.directory, (task, stream), &source, length)?;
            this.output.count((pack.length - before + if before == 0 { ENTRY_BYTES } else { 0 }) as i64);
            let rest = length - segment.length;
            this.log.state.send_modify(|state| state.streams[stream].segments.push_back(segment));
            io::Result::Ok(rest)
        };
        on_disk(append).await.flatten().unwrap_or(length)
    }

    /// Returns whether that kept within the budget. May block on the disk.
    fn append(&self, stream: usize, pipe: &Receiver, length: u64) -> io::Result<bool> {
        let (segment, space) = self.kept(stream, Kept::next_append);
        let length = length.min(space);
        let archive = &self.output.outputs.archive;
        // One flood must not cost every other run its output.
        let is_a_flood = self.kept(stream, Kept::span) > archive.budget / 2;
        let fits =
            if is_a_flood { archive.fits(length + ENTRY_BYTES) } else { archive.make_space(length + ENTRY_BYTES) };
        let moved = loop {
            match self.splice(stream, &segment, pipe, length) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull && archive.evict_oldest() => {}
                moved => break moved?,
            }
        };
        self.output.count((moved + if segment.length == 0 { ENTRY_BYTES } else { 0 }) as i64);
        self.log.state.send_modify(|state| {
            let segments = &mut state.streams[stream].segments;
            segments.pop_back_if(|last| last.start == segment.start);
            segments.push_back(Segment { length: segment.length + moved, ..segment });
        });
        Ok(fits)
    }

    fn splice(&self, stream: usize, segment: &Segment, pipe: &Receiver, length: u64) -> io::Result<u64> {
        let path = self.log.path(stream, segment.start);
        let open = || OpenOptions::new().write(true).create(true).truncate(false).open(&path);
        // A cleaner of old files may have removed the directory.
        let file = open().or_else(|_| path.parent().map_or(Ok(()), files::create_private_dir).and_then(|()| open()))?;
        let moved = splice(pipe, None, file, Some(&mut { segment.length }), length as usize, SpliceFlags::NONBLOCK);
        if moved.is_err() && segment.length == 0 {
            let _ = std::fs::remove_file(path);
        }
        Ok(moved? as u64)
    }

    fn append_in_memory(&self, stream: usize, pipe: &Receiver, length: u64) {
        let mut data = vec![0; CHUNK.min(length as usize)];
        let length = rustix::io::read(pipe, &mut data).unwrap_or_default();
        data.truncate(length);
        self.log.state.send_modify(|state| {
            let kept = &mut state.streams[stream];
            kept.segments.push_back(Segment {
                start: kept.end(),
                length: length as u64,
                medium: Medium::Memory(data.into()),
            });
        });
        self.log.mark_end(stream);
    }

    /// For when the disk is full. Returns whether that has freed any of it.
    async fn cut_a_file(&self, stream: usize, pipe: &Receiver) -> bool {
        let oldest_is_a_file =
            self.kept(stream, |kept| kept.segments.front().is_some_and(|it| it.medium == Medium::File));
        oldest_is_a_file && self.cut(stream, 0, pipe).await
    }

    /// Removes the oldest segment, if that leaves `keep` bytes. Returns whether it did.
    async fn cut(&self, stream: usize, keep: u64, pipe: &Receiver) -> bool {
        let (oldest, end) = self.kept(stream, |kept| (kept.expendable(keep.max(ALWAYS_KEPT)).cloned(), kept.end()));
        let Some(oldest) = oldest else { return false };
        if !self.until_sent(stream, oldest.end() + IN_TRANSIT.min((end - oldest.end()) / 2), pipe).await {
            return false;
        }
        self.log.state.send_modify(|state| _ = state.streams[stream].segments.pop_front());
        if oldest.medium == Medium::File {
            self.output.count(-((oldest.length + ENTRY_BYTES) as i64));
            let _ = tokio::fs::remove_file(self.log.path(stream, oldest.start)).await;
        }
        true
    }

    /// Makes the command wait for its submitter. Returns false if the command ends first, when little can be left.
    async fn until_sent(&self, stream: usize, offset: u64, pipe: &Receiver) -> bool {
        let mut state = self.log.state.subscribe();
        while state.borrow_and_update().streams[stream].sent < offset && self.log.is_awaited() {
            if pipe.ready(Interest::READABLE).now_or_never().is_some_and(|ready| ready.is_ok_and(Ready::is_read_closed))
            {
                return false;
            }
            let _ = tokio::time::timeout(LONGEST_DRAIN / 4, state.changed()).await;
        }
        true
    }

    /// Once for each stream.
    fn complain(&self, stream: usize, error: &io::Error) {
        if !self.kept(stream, |kept| kept.has_failed) {
            self.log.state.send_modify(|state| state.streams[stream].has_failed = true);
            let file = self.log.path(stream, 0);
            tracing::warn!(?file, %error, "cannot write all of a command's output, so only its end is kept");
        }
    }

    fn kept<T>(&self, stream: usize, look: impl FnOnce(&Kept) -> T) -> T {
        look(&self.log.state.borrow().streams[stream])
    }
}

/// Waits until the pipe has something, and returns how much. 0 is its end.
async fn unread(pipe: &Receiver) -> io::Result<u64> {
    when_unread(pipe, |length| length > 0).await
}

/// How much the pipe has, once that `is_enough` or it has ended.
async fn when_unread(pipe: &Receiver, is_enough: impl Fn(u64) -> bool) -> io::Result<u64> {
    loop {
        let is_closed = pipe.ready(Interest::READABLE).await?.is_read_closed();
        let look = || match rustix::io::ioctl_fionread(pipe)? {
            length if !is_closed && !is_enough(length) => Err(io::ErrorKind::WouldBlock.into()),
            length => Ok(length),
        };
        match pipe.try_io(look) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            length => return length,
        }
    }
}

/// Waits until the pipe has ended, or holds more than `most` bytes. Returns whether it has ended with no more.
async fn ends_within(most: u64, pipe: &Receiver) -> io::Result<bool> {
    when_unread(pipe, |length| length > most).await.map(|length| length <= most)
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.log.state.send_modify(|state| state.is_complete = true);
        self.output.outputs.on_complete((self.output.lease, self.task), &self.log);
    }
}
