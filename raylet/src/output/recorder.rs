//! Copying a command's pipes into its log.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::task::spawn_blocking;

use super::kept::{Kept, Overflow};
use super::log::Log;
use super::{CHUNK, Outputs, SMALLEST_RING};

/// What has been sent may still be on its way, and is asked for again if a connection breaks.
const IN_TRANSIT: u64 = 8 << 20;

/// Dropping it completes the log.
pub struct Recorder {
    pub(super) outputs: Arc<Outputs>,
    pub(super) lease: u64,
    pub(super) log: Arc<Log>,
}

impl Recorder {
    pub async fn record(self, stdout: impl AsyncRead + Unpin, stderr: impl AsyncRead + Unpin) {
        tokio::join!(self.copy(0, stdout), self.copy(1, stderr));
    }

    /// If the disk refuses, the command goes on, and an attached reader still misses nothing.
    async fn copy(&self, stream: usize, pipe: impl AsyncRead + Unpin) {
        let mut pipe = pipe.take(0);
        let mut buffer = BytesMut::new();
        loop {
            buffer.reserve(CHUNK);
            pipe.set_limit(CHUNK as u64);
            let Ok(1..) = pipe.read_buf(&mut buffer).await else { return };
            let data = buffer.split().freeze();
            if let Err(error) = self.keep_on_disk(stream, data.clone()).await {
                self.keep_in_memory(stream, &data, error).await;
            }
        }
    }

    async fn keep_on_disk(&self, stream: usize, data: Bytes) -> io::Result<()> {
        let length = data.len() as u64;
        let outputs = self.outputs.clone();
        let mut ring = self.log.state.borrow().streams[stream].ring;
        if !ring.has_wrapped && spawn_blocking(move || outputs.grow(ring.size, length)).await? {
            ring.size += length;
        } else {
            ring.has_wrapped = true;
            let overwritten = ring.end + length - ring.size;
            ring.start = ring.start.max(overwritten);
            self.until_sent(stream, overwritten + IN_TRANSIT.min(ring.size / 2)).await;
        }
        self.log.state.send_modify(|state| state.streams[stream].ring = ring);

        let path = self.log.path(stream);
        let write = move || {
            let (position, first) = ring.locate(ring.end, length);
            let file = OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
            file.write_all_at(&data[..first], position)?;
            file.write_all_at(&data[first..], 0)
        };
        spawn_blocking(write).await??;
        self.log.state.send_modify(|state| state.streams[stream].ring.end += length);
        Ok(())
    }

    /// The file now has a hole, so the ring starts again after it, and what came before is given up.
    async fn keep_in_memory(&self, stream: usize, data: &[u8], error: io::Error) {
        let end = self.log.state.borrow().streams[stream].end();
        let earlier = self.log.state.borrow().streams[stream].overflow.as_ref().map(Overflow::end);
        if earlier.is_none() {
            let file = self.log.path(stream);
            tracing::warn!(?file, %error, "cannot write a command's output, so only its end is kept, in memory");
        }
        let goes_on = earlier == Some(end);
        self.until_sent(stream, if goes_on { end.saturating_sub(SMALLEST_RING) } else { end }).await;
        let is_awaited = self.log.is_awaited();
        self.log.state.send_modify(|state| {
            let Kept { ring, overflow, sent } = &mut state.streams[stream];
            let mut stretch = overflow.take().filter(|_| goes_on).unwrap_or_else(|| Overflow::starting_at(end));
            stretch.push(data, if is_awaited { sent.saturating_sub(IN_TRANSIT) } else { u64::MAX });
            ring.end = stretch.end();
            ring.start = stretch.end();
            *overflow = Some(stretch);
        });
    }

    /// Like a full pipe, makes the command wait for its submitter.
    async fn until_sent(&self, stream: usize, offset: u64) {
        let mut state = self.log.state.subscribe();
        while state.borrow_and_update().streams[stream].sent < offset && self.log.is_awaited() {
            let _ = tokio::time::timeout(Duration::from_secs(1), state.changed()).await;
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.log.state.send_modify(|state| state.is_complete = true);
        self.outputs.on_finished(self.lease);
    }
}
