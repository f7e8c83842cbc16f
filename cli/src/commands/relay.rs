//! Copies one replica's or task's output to this process's: byte for byte if it is alone, by prefixed lines if not.

use std::collections::VecDeque;
use std::io::Write;
use std::time::Duration;

use anyhow::anyhow;
use muster_common::{rpc, text};
use muster_proto::v1::task_output::Piece;
use muster_proto::v1::*;
use tonic::{Code, Status};

use crate::client::Client;
use crate::stdio;
use crate::terminal::note;

/// A longer line is broken, so that output without line ends cannot pile up here.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Copied {
    Whole,
    /// The user has been told what is missing.
    Incomplete,
}

/// Which of a run's output to copy.
#[derive(Clone, Copy)]
pub struct Selection {
    /// `None` for all.
    pub rank: Option<u32>,
    /// `None` for the latest.
    pub attempt: Option<u32>,
    pub cursor: OutputCursor,
}

impl Selection {
    fn of(self, run: &Run) -> ReadOutputRequest {
        ReadOutputRequest { id: run.id.clone(), attempt: self.attempt, ..ReadOutputRequest::default() }
    }
}

pub struct Relay {
    client: Client,
    /// Without its cursor.
    request: ReadOutputRequest,
    cursor: OutputCursor,
    copied: Copied,
    prefix: Option<String>,
    /// For stdout and stderr, the start of a line whose end has not come.
    partial: [Vec<u8>; 2],
}

pub async fn print_so_far(client: &Client, run: &Run, mut selection: Selection) -> anyhow::Result<Copied> {
    // The last bytes of a run that has just ended may still be on their way to the node's disk.
    selection.cursor.follow |= run.state().is_final();
    let (mut failure, mut output) = (None, Copied::Whole);
    for mut relay in Relay::each_rank(client, run, selection) {
        let copied = relay.copy().await?;
        relay.finish().await?;
        failure = failure.or(copied.err());
        output = output.max(relay.copied);
    }
    failure.map_or(Ok(output), |status| Err(unreadable(client, status)))
}

fn unreadable(client: &Client, status: Status) -> anyhow::Error {
    match status.code() {
        Code::Unavailable => anyhow!("cannot reach the node that has the output: {}", status.message()),
        _ => client.failure(status),
    }
}

impl Relay {
    pub fn each_rank(client: &Client, run: &Run, selection: Selection) -> impl Iterator<Item = Self> {
        let replicas = run.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
        let started = if selection.attempt.is_some() { replicas } else { run.nodes.len() as u32 };
        let ranks = (0..started).filter(move |rank| selection.rank.is_none_or(|only| only == *rank));
        ranks.map(move |rank| {
            let started_at_ms = if selection.attempt.is_some() { 0 } else { run.started_at_ms };
            let relay =
                Self::new(client, ReadOutputRequest { rank, started_at_ms, ..selection.of(run) }, selection.cursor);
            if replicas > 1 && selection.rank.is_none() { relay.prefixed(rank) } else { relay }
        })
    }

    pub fn of_task(client: &Client, run: &Run, index: u32, selection: Selection) -> Self {
        Self::new(client, ReadOutputRequest { task: Some(index), ..selection.of(run) }, selection.cursor)
    }

    fn new(client: &Client, request: ReadOutputRequest, cursor: OutputCursor) -> Self {
        Self {
            client: client.clone(),
            request,
            cursor,
            copied: Copied::Whole,
            prefix: None,
            partial: Default::default(),
        }
    }

    pub fn prefixed(self, number: u32) -> Self {
        Self { prefix: Some(format!("[{number}] ")), ..self }
    }

    /// When following, it first waits for the task to start.
    pub async fn print_task(mut self) -> anyhow::Result<Copied> {
        let mut may_yet_start = self.cursor.follow;
        while let Err(status) = self.copy().await? {
            match status.code() {
                Code::FailedPrecondition if may_yet_start => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    let run = self.client.try_call(runs::GET_RUN, &RunRef::new(&self.request.id)).await;
                    may_yet_start = !run.is_ok_and(|run| run.state().is_final());
                }
                Code::FailedPrecondition => {
                    note(format_args!("muster: {}", status.message()));
                    break;
                }
                Code::DataLoss => {
                    self.on_missing(&status);
                    break;
                }
                // One task of many, whose node is away.
                Code::Unavailable if self.prefix.is_some() && !self.cursor.follow && rpc::is_explained(&status) => {
                    self.on_missing(&status);
                    break;
                }
                _ if self.cursor.follow => self.client.ride_out(status).await?,
                _ => return Err(unreadable(&self.client, status)),
            }
        }
        self.finish().await?;
        Ok(self.copied)
    }

    /// Resumes where it was after a broken connection.
    pub async fn follow(mut self) -> anyhow::Result<Copied> {
        while let Err(status) = self.copy().await? {
            // The node is dead, or the run is queued again. The run's own news says so.
            if matches!(status.code(), Code::DataLoss | Code::FailedPrecondition) {
                self.on_missing(&status);
                break;
            }
            self.client.ride_out(status).await?;
        }
        self.finish().await?;
        Ok(self.copied)
    }

    fn on_missing(&mut self, status: &Status) {
        let prefix = self.prefix.as_deref().unwrap_or_default();
        note(format_args!("muster: {prefix}output may be missing: {}", status.message()));
        self.copied = Copied::Incomplete;
    }

    /// The outer error is this process's own, and the inner one the cluster's.
    async fn copy(&mut self) -> std::io::Result<Result<(), Status>> {
        let request = ReadOutputRequest { cursor: Some(self.cursor), ..self.request.clone() };
        let mut chunks = match self.client.stream(runs::READ_OUTPUT, &request).await {
            Ok(chunks) => chunks,
            Err(status) => return Ok(Err(status)),
        };
        loop {
            match chunks.next().await {
                Ok(Some(chunk)) => write(vec![self.render(chunk)]).await?,
                end => return Ok(end.map(drop)),
            }
        }
    }

    fn render(&mut self, OutputChunk { is_stderr, offset, data }: OutputChunk) -> Printout {
        let next = if is_stderr { &mut self.cursor.stderr_offset } else { &mut self.cursor.stdout_offset };
        if self.cursor.tail_lines.is_some() {
            // The node first says where stdout starts, and then stderr.
            *next = offset;
            self.cursor.tail_lines.take_if(|_| is_stderr);
            return Printout { is_stderr, bytes: Vec::new() };
        }
        if offset > *next {
            self.copied = Copied::Incomplete;
            let stream = if is_stderr { "stderr" } else { "stdout" };
            note(format_args!(
                "muster: {} of {stream} is no longer kept (see the raylet's --max-output and --max-run-output, and its log)",
                text::size(offset - *next)
            ));
        }
        *next = offset + data.len() as u64;
        let Some(prefix) = &self.prefix else { return Printout { is_stderr, bytes: data.into() } };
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
        Printout { is_stderr, bytes: lines }
    }

    /// The lines that have no end.
    fn render_rest(&mut self) -> impl Iterator<Item = Printout> {
        let prefix = self.prefix.as_deref().unwrap_or_default();
        let unended = self.partial.iter_mut().enumerate().filter(|(_, partial)| !partial.is_empty());
        unended.map(|(stream, partial)| Printout { is_stderr: stream == 1, bytes: take_line(prefix, partial) })
    }

    async fn finish(&mut self) -> std::io::Result<()> {
        write(self.render_rest().collect()).await
    }
}

/// Prints tasks that have ended, in order, with one call for as many as can be read so.
pub async fn print_ended_tasks(
    client: &Client,
    run: &Run,
    tasks: &[u32],
    selection: Selection,
) -> anyhow::Result<Copied> {
    let mut relays =
        VecDeque::from_iter(tasks.iter().map(|task| Relay::of_task(client, run, *task, selection).prefixed(*task)));
    let mut copied = Copied::Whole;
    let request = ReadTaskOutputsRequest { id: run.id.clone(), tasks: tasks.into() };
    // Whatever goes wrong here is met again below, where it is explained.
    if !tasks.is_empty()
        && let Ok(mut replies) = client.stream(runs::READ_TASK_OUTPUTS, &request).await
    {
        while let Ok(Some(TaskOutputs { pieces })) = replies.next().await {
            let mut printouts = Vec::new();
            for TaskOutput { task, piece } in pieces {
                while let Some(unfinished) = relays.pop_front_if(|relay| relay.request.task < Some(task)) {
                    write(std::mem::take(&mut printouts)).await?;
                    copied = copied.max(unfinished.print_task().await?);
                }
                let Some(relay) = relays.front_mut() else { break };
                match piece {
                    Some(Piece::Chunk(chunk)) => printouts.push(relay.render(chunk)),
                    Some(Piece::IsWhole(true)) => {
                        printouts.extend(relay.render_rest());
                        copied = copied.max(relay.copied);
                        relays.pop_front();
                    }
                    Some(Piece::IsWhole(false)) | None => {}
                }
            }
            write(printouts).await?;
        }
    }
    for unfinished in relays {
        copied = copied.max(unfinished.print_task().await?);
    }
    Ok(copied)
}

struct Printout {
    is_stderr: bool,
    bytes: Vec<u8>,
}

fn take_line(prefix: &str, partial: &mut Vec<u8>) -> Vec<u8> {
    let end: &[u8] = if partial.ends_with(b"\n") { b"" } else { b"\n" };
    [prefix.as_bytes(), &std::mem::take(partial), end].concat()
}

/// Each in one piece, so that replicas' lines do not mix, and off this thread, so that Ctrl-C works while a pipe is full.
async fn write(printouts: Vec<Printout>) -> std::io::Result<()> {
    if printouts.is_empty() {
        return Ok(());
    }
    let write = |Printout { is_stderr, bytes }| {
        let mut out: Box<dyn Write> = if is_stderr { Box::new(stdio::stderr()) } else { Box::new(stdio::stdout()) };
        out.write_all(&bytes).and_then(|()| out.flush())
    };
    tokio::task::spawn_blocking(move || printouts.into_iter().try_for_each(write)).await?
}
