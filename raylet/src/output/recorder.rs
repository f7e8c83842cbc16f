//! Copying a command's pipes into its log.
//!
//! The invariant: of one stream, the bytes at offsets `ring.start..ring.end` are in its file, where [`Ring::locate`]
//! says, and an older stretch may be in its [`Overflow`]. `start` is raised before a byte is overwritten, and `end`
//! after one is written. While a submitter is awaited, no byte goes until it has been sent, and is out of transit.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use muster_common::files;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::unix::pipe;
use tokio::task::{JoinHandle, spawn_blocking};

use super::kept::{Overflow, Ring};
use super::log::OutputLog;
use super::{CHUNK, OutputKey, Outputs, SMALLEST_RING};

/// What has been sent may still be on its way, and is asked for again if a connection breaks.
const IN_TRANSIT: u64 = 8 << 20;

/// Dropping it completes the log.
pub struct Recorder {
    pub(super) outputs: Arc<Outputs>,
    pub key: OutputKey,
    pub(super) log: Arc<OutputLog>,
}

/// A [`Recorder`] at work. It goes on if this is dropped.
pub struct Recording {
    log: Arc<OutputLog>,
    task: JoinHandle<()>,
}

impl Recording {
    /// For once the command has ended, when the pipes end at once unless there is more in them.
    pub async fn has_output(self) -> bool {
        tokio::time::timeout(Duration::from_millis(100), self.task).await.is_err() || !self.log.is_empty()
    }
}

impl Recorder {
    pub fn spawn(self, stdout: pipe::Receiver, stderr: pipe::Receiver) -> Recording {
        Recording { log: self.log.clone(), task: tokio::spawn(self.record(stdout, stderr)) }
    }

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
                self.complain(stream, &error);
                self.keep_in_memory(stream, &data).await;
            }
        }
    }

    async fn keep_on_disk(&self, stream: usize, data: Bytes) -> io::Result<()> {
        let length = data.len() as u64;
        let outputs = self.outputs.clone();
        let ring = self.log.state.borrow().streams[stream].ring;
        if !ring.has_wrapped && spawn_blocking(move || outputs.grow(ring.size, length)).await? {
            let Err(error) = self.append(stream, Ring { size: ring.size + length, ..ring }, data.clone()).await else {
                return Ok(());
            };
            self.outputs.shrink(length);
            if ring.size < SMALLEST_RING {
                return Err(error);
            }
            // A full disk still takes writes to what the file already has.
            self.complain(stream, &error);
        }
        let ring = Ring { start: ring.end + length - ring.size, has_wrapped: true, ..ring };
        self.until_sent(stream, ring.start + IN_TRANSIT.min(ring.size / 2)).await;
        self.log.state.send_modify(|state| state.streams[stream].ring = ring);
        self.append(stream, ring, data).await
    }

    /// On success the stream has `ring`, with `data` at its end.
    async fn append(&self, stream: usize, ring: Ring, data: Bytes) -> io::Result<()> {
        let end = ring.end + data.len() as u64;
        let path = self.log.path(stream);
        let write = move || {
            if ring.end == ring.base {
                // A cleaner of old files may have removed it.
                path.parent().map_or(Ok(()), files::create_private_dir)?;
            }
            let (position, first) = ring.locate(ring.end, data.len() as u64);
            let file = OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
            file.write_all_at(&data[..first], position)?;
            file.write_all_at(&data[first..], 0)
        };
        spawn_blocking(write).await??;
        self.log.state.send_modify(|state| state.streams[stream].ring = Ring { end, ..ring });
        Ok(())
    }

    /// The file is given up, and the next chunk tries a new one. What it held moves to memory too, if that is little.
    async fn keep_in_memory(&self, stream: usize, data: &[u8]) {
        let ring = self.log.state.borrow().streams[stream].ring;
        let salvaged = match ring.size {
            _ if ring.has_wrapped => None,
            0 => Some(Vec::new()),
            size => self.log.read_file(stream, 0, size as usize).await.ok(),
        };
        let slack = if salvaged.is_some() { SMALLEST_RING } else { 0 };
        self.until_sent(stream, ring.end.saturating_sub(slack)).await;
        let is_awaited = self.log.is_awaited();
        self.log.state.send_modify(|state| {
            let kept = &mut state.streams[stream];
            let needed_from = if is_awaited { kept.sent.saturating_sub(IN_TRANSIT) } else { u64::MAX };
            let mut overflow = match salvaged {
                Some(_) => kept.overflow.take().unwrap_or_else(|| Overflow::starting_at(ring.start)),
                None => Overflow::starting_at(ring.end),
            };
            overflow.push(&[&salvaged.unwrap_or_default(), data].concat(), needed_from);
            kept.ring = Ring::empty_at(overflow.end());
            kept.overflow = Some(overflow);
        });
        let _ = tokio::fs::remove_file(self.log.path(stream)).await;
        self.outputs.shrink(ring.size);
    }

    /// Once for each stream.
    fn complain(&self, stream: usize, error: &io::Error) {
        if !self.log.state.borrow().streams[stream].has_failed {
            self.log.state.send_modify(|state| state.streams[stream].has_failed = true);
            let file = self.log.path(stream);
            tracing::warn!(?file, %error, "cannot write all of a command's output, so only its end is kept");
        }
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
        self.outputs.on_finished(self.key);
    }
}
