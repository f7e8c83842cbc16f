//! Reading a log, perhaps while it is being written.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use muster_proto::v1::{OutputChunk, OutputCursor};
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tonic::Status;

use super::kept::Kept;
use super::log::{ABSENCE, OutputLog};
use super::{BULK, CHUNK, Outputs};

struct Reader {
    log: Arc<OutputLog>,
    cursor: OutputCursor,
    next: [u64; 2],
    until: [u64; 2],
    /// The streams take turns, so that a flood on one does not hide the other.
    turn: usize,
    is_done: bool,
    _counted: TaskTrackerToken,
}

impl Outputs {
    pub fn read(
        &self,
        log: Arc<OutputLog>,
        cursor: OutputCursor,
    ) -> impl Stream<Item = Result<OutputChunk, Status>> + use<> {
        let next = [cursor.stdout_offset, cursor.stderr_offset];
        if cursor.attach {
            log.state.send_modify(|state| {
                state.attached_readers += 1;
                state.streams.iter_mut().zip(next).for_each(|(kept, next)| kept.sent = next);
            });
        }
        let until = if cursor.follow { [u64::MAX; 2] } else { log.state.borrow().streams.each_ref().map(Kept::end) };
        let reader = Reader { log, cursor, next, until, turn: 0, is_done: false, _counted: self.readers.token() };
        futures_util::stream::try_unfold(reader, |mut reader| async {
            let unreadable = |error| Status::data_loss(format!("the node cannot read the output: {error}"));
            Ok(reader.next().await.map_err(unreadable)?.map(|chunk| (chunk, reader)))
        })
    }
}

impl Reader {
    async fn next(&mut self) -> io::Result<Option<OutputChunk>> {
        if let Some(lines) = self.cursor.tail_lines {
            return self.skip_to_tail(lines).await.map(Some);
        }
        let mut states = self.log.state.subscribe();
        loop {
            let (ends, is_complete) = {
                let state = states.borrow_and_update();
                (state.streams.each_ref().map(Kept::end), state.is_complete)
            };
            self.turn = 1 - self.turn;
            let has_more = |stream: &usize| self.next[*stream] < ends[*stream].min(self.until[*stream]);
            match [1 - self.turn, self.turn].into_iter().find(has_more) {
                Some(stream) => {
                    if let Some((offset, data)) = self.fetch(stream, self.next[stream]).await? {
                        return Ok(Some(self.advance(stream, offset, data)));
                    }
                }
                None if is_complete || !self.cursor.follow => break,
                None => drop(states.changed().await),
            }
        }
        self.is_done = true;
        Ok(None)
    }

    /// For each stream in turn. Returns an empty chunk, which tells the client where the stream starts.
    async fn skip_to_tail(&mut self, lines: u32) -> io::Result<OutputChunk> {
        let stream = self.turn;
        self.turn = 1 - stream;
        if stream == 1 {
            self.cursor.tail_lines = None;
        }
        let end = self.log.state.borrow().streams[stream].end().min(self.until[stream]);
        let start = if lines == 0 { end } else { self.start_of_last(lines, stream, end).await? };
        Ok(self.advance(stream, start, Bytes::new()))
    }

    /// 0 if fewer lines are kept.
    async fn start_of_last(&self, mut lines: u32, stream: usize, end: u64) -> io::Result<u64> {
        // A line end at the very end starts no line.
        let mut until = end.saturating_sub(1);
        let mut from = until.saturating_sub(CHUNK as u64);
        while from < until {
            let Some((offset, data)) = self.fetch(stream, from).await?.filter(|(offset, _)| *offset < until) else {
                break;
            };
            if offset + (data.len() as u64) < until {
                // A segment ends here, and what follows must be searched first.
                from = offset + data.len() as u64;
                continue;
            }
            for at in memchr::memrchr_iter(b'\n', &data[..(until - offset) as usize]) {
                lines -= 1;
                if lines == 0 {
                    return Ok(offset + at as u64 + 1);
                }
            }
            (from, until) = (offset.saturating_sub(CHUNK as u64), offset);
        }
        Ok(0)
    }

    /// The first bytes from `next` on that are kept, and their offset. `None` if they went during the read.
    async fn fetch(&self, stream: usize, next: u64) -> io::Result<Option<(u64, Bytes)>> {
        let find = || self.log.state.borrow().streams[stream].segment_from(next).cloned();
        let Some(segment) = find() else { return Ok(None) };
        let (start, offset) = (segment.start, next.max(segment.start));
        match self.log.read_from(stream, segment, offset, BULK).await {
            Err(_) if find().is_some_and(|now| now.start != start) => Ok(None),
            data => Ok(Some((offset, data?))),
        }
    }

    fn advance(&mut self, stream: usize, offset: u64, data: Bytes) -> OutputChunk {
        self.next[stream] = offset + data.len() as u64;
        if self.cursor.attach {
            self.log.state.send_modify(|state| state.streams[stream].sent = self.next[stream]);
        }
        OutputChunk { is_stderr: stream == 1, offset, data }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.cursor.attach {
            self.log.state.send_modify(|state| {
                state.attached_readers -= 1;
                state.hold_until = Instant::now() + if self.is_done { Duration::ZERO } else { ABSENCE };
            });
        }
    }
}
