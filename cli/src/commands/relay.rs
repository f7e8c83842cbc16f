//! Copies one replica's output to this process's: byte for byte if it is alone, by prefixed lines in a gang.

use std::io::Write;

use anyhow::bail;
use muster_common::text;
use muster_proto::v1::{OutputChunk, OutputCursor, ReadOutputRequest, Run, runs};
use tonic::{Code, Status};

use crate::client::Client;
use crate::terminal::note;

/// A longer line is broken, so that output without line ends cannot pile up here.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Copied {
    Whole,
    /// The user has been told what is missing.
    Incomplete,
}

pub struct Relay {
    client: Client,
    id: String,
    started_at_ms: u64,
    rank: u32,
    copied: Copied,
    cursor: OutputCursor,
    prefix: Option<String>,
    /// For stdout and stderr, the start of a line whose end has not come.
    partial: [Vec<u8>; 2],
}

pub async fn print_so_far(client: &Client, run: &Run) -> anyhow::Result<Copied> {
    // The last bytes of a run that has just ended may still be on their way to the node's disk.
    let cursor = OutputCursor { follow: run.state().is_final(), ..OutputCursor::default() };
    let (mut failure, mut output) = (None, Copied::Whole);
    for mut relay in Relay::each_rank(client, run, cursor) {
        let copied = relay.copy().await?;
        relay.finish().await?;
        failure = failure.or(copied.err());
        output = output.max(relay.copied);
    }
    match failure {
        Some(status) if status.code() == Code::Unavailable => {
            bail!("cannot reach the node that has the output: {}", status.message())
        }
        Some(status) => Err(client.failure(status)),
        None => Ok(output),
    }
}

impl Relay {
    pub fn each_rank(client: &Client, run: &Run, cursor: OutputCursor) -> impl Iterator<Item = Self> {
        (0..run.nodes.len() as u32).map(move |rank| {
            let prefix = (run.nodes.len() > 1).then(|| format!("[{rank}] "));
            Self {
                client: client.clone(),
                id: run.id.clone(),
                started_at_ms: run.started_at_ms,
                rank,
                copied: Copied::Whole,
                cursor,
                prefix,
                partial: Default::default(),
            }
        })
    }

    /// Resumes where it was after a broken connection.
    pub async fn follow(mut self) -> anyhow::Result<Copied> {
        while let Err(status) = self.copy().await? {
            // The node is dead, or the run is queued again. The run's own news says so.
            if matches!(status.code(), Code::DataLoss | Code::FailedPrecondition) {
                note(format_args!(
                    "muster: {}output may be missing: {}",
                    self.prefix.as_deref().unwrap_or_default(),
                    status.message()
                ));
                self.copied = Copied::Incomplete;
                break;
            }
            self.client.ride_out(status).await?;
        }
        self.finish().await?;
        Ok(self.copied)
    }

    /// The outer error is this process's own, and the inner one the cluster's.
    async fn copy(&mut self) -> std::io::Result<Result<(), Status>> {
        let request = ReadOutputRequest {
            id: self.id.clone(),
            rank: self.rank,
            cursor: Some(self.cursor),
            started_at_ms: self.started_at_ms,
        };
        let mut chunks = match self.client.stream(runs::READ_OUTPUT, &request).await {
            Ok(chunks) => chunks,
            Err(status) => return Ok(Err(status)),
        };
        loop {
            match chunks.next().await {
                Ok(Some(chunk)) => self.print(chunk).await?,
                end => return Ok(end.map(drop)),
            }
        }
    }

    async fn print(&mut self, OutputChunk { is_stderr, offset, data }: OutputChunk) -> std::io::Result<()> {
        let next = if is_stderr { &mut self.cursor.stderr_offset } else { &mut self.cursor.stdout_offset };
        if offset > *next {
            self.copied = Copied::Incomplete;
            let stream = if is_stderr { "stderr" } else { "stdout" };
            note(format_args!(
                "muster: {} of {stream} is no longer kept (see the raylet's --max-run-output, and its log)",
                text::size(offset - *next)
            ));
        }
        *next = offset + data.len() as u64;
        let Some(prefix) = &self.prefix else { return write(is_stderr, data.into()).await };
        let partial = &mut self.partial[usize::from(is_stderr)];
        let mut lines = Vec::new();
        for piece in data.split_inclusive(|byte| b"\r\n".contains(byte)) {
            // A progress bar ends its lines with a carriage return alone.
            if partial.ends_with(b"\r") && piece != b"\n" {
                lines.extend([prefix.as_bytes(), &std::mem::take(partial)].concat());
            }
            partial.extend(piece);
            if piece.ends_with(b"\n") || partial.len() > LONGEST_LINE {
                lines.extend(take_line(prefix, partial));
            }
        }
        write(is_stderr, lines).await
    }

    async fn finish(&mut self) -> std::io::Result<()> {
        for (stream, partial) in self.partial.iter_mut().enumerate().filter(|(_, partial)| !partial.is_empty()) {
            write(stream == 1, take_line(self.prefix.as_deref().unwrap_or_default(), partial)).await?;
        }
        Ok(())
    }
}

fn take_line(prefix: &str, partial: &mut Vec<u8>) -> Vec<u8> {
    let end: &[u8] = if partial.ends_with(b"\n") { b"" } else { b"\n" };
    [prefix.as_bytes(), &std::mem::take(partial), end].concat()
}

/// In one piece, so that replicas' lines do not mix, and off this thread, so that Ctrl-C works while a pipe is full.
async fn write(is_stderr: bool, bytes: Vec<u8>) -> std::io::Result<()> {
    let write = move || {
        let mut out: Box<dyn Write> =
            if is_stderr { Box::new(std::io::stderr().lock()) } else { Box::new(std::io::stdout().lock()) };
        out.write_all(&bytes).and_then(|()| out.flush())
    };
    tokio::task::spawn_blocking(write).await?
}
