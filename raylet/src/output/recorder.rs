//! Copying a command's pipes into its log.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::task::spawn_blocking;

use super::kept::Overflow;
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
        let mut has_overflowed = false;
        loop {
            buffer.reserve(CHUNK);
            pipe.set_limit(CHUNK as u64);
            let Ok(1..) = pipe.read_buf(&mut buffer).await else { return };
            let data = buffer.split().freeze();
            if !has_overflowed && let Err(error) = self.keep_on_disk(stream, data.clone()).await {
                let file = self.log.path(stream);
                tracing::warn!(?file, %error, "cannot write a command's output, so only its end is kept, in memory");
                self.outputs.on_overflow();
                has_overflowed = true;
            }
            if has_overflowed {
                self.keep_in_memory(stream, &data).await;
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
            ring.start = ring.start.max(ring.end + length - ring.size);
            self.until_sent(stream, ring.start + IN_TRANSIT.min(ring.size / 2)).await;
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

    async fn keep_in_memory(&self, stream: usize, data: &[u8]) {
        let end = self.log.state.borrow().streams[stream].end();
        self.until_sent(stream, (end + data.len() as u64).saturating_sub(SMALLEST_RING / 2)).await;
        self.log.state.send_modify(|state| {
            state.streams[stream].overflow.get_or_insert_with(|| Overflow::starting_at(end)).push(data);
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
