//! Passing this process's stdin, or its terminal, on to a run.

use std::cell::Cell;
use std::io::{self, IsTerminal, Read};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;
use muster_proto::v1::*;
use rustix::pipe::{fcntl_getpipe_size, fcntl_setpipe_size};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tonic::Code;

use super::follow;
use crate::client::Client;
use crate::stdio;

/// The command's node must hear from its client, even when there is no input.
const HEARTBEAT: Duration = Duration::from_secs(15);
/// A node that has taken no input for this long cannot be given a Ctrl-C either, so that then cancels the run.
const OUT_OF_REACH_AFTER: Duration = Duration::from_secs(2);
const CTRL_C: u8 = 3;
/// How many reads may wait for the node. A terminal is read on meanwhile, for the sake of Ctrl-C.
const KEYS_AHEAD: usize = 1024;

pub fn own_terminal() -> anyhow::Result<Terminal> {
    ensure!(io::stdin().is_terminal(), "--tty needs a terminal; to pass on a file or a pipe, use --stdin");
    let size = termios::tcgetwinsize(io::stdin())?;
    Ok(Terminal {
        rows: size.ws_row.into(),
        columns: size.ws_col.into(),
        kind: std::env::var("TERM").unwrap_or_default(),
    })
}

/// Returns once the command takes no more. Until it has started, nothing is read, and Ctrl-C cancels the run.
pub async fn feed(client: Client, id: String, is_terminal: bool) -> anyhow::Result<()> {
    let mut updates = follow::updates(client.clone(), id.clone());
    while updates.try_next().await?.is_some_and(|run| run.state() == RunState::Pending) {}
    drop(updates);

    let _raw = is_terminal.then(RawMode::enter).transpose().context("cannot set the terminal up")?;
    // Each read costs a round trip, and a pipe holds only 64 KiB by default.
    if fcntl_getpipe_size(io::stdin()).is_ok_and(|size| size < MAX_INPUT_BYTES) {
        let _may_be_past_the_users_allowance = fcntl_setpipe_size(io::stdin(), MAX_INPUT_BYTES);
    }
    let (reads, unsent) = mpsc::channel(if is_terminal { KEYS_AHEAD } else { 1 });
    let unanswered_since = Cell::new(None::<Instant>);
    let reading = async {
        loop {
            let data = read_some().await.context("cannot read stdin")?;
            let is_out_of_reach = unanswered_since.get().is_some_and(|since| since.elapsed() > OUT_OF_REACH_AFTER);
            ensure!(
                !(is_terminal && is_out_of_reach && data.contains(&CTRL_C)),
                "the command's node does not answer, so the run is cancelled"
            );
            let has_ended = data.is_empty();
            if reads.send(data).await.is_err() || has_ended {
                return std::future::pending().await;
            }
        }
    };
    tokio::select! {
        failure = reading => failure,
        sent = send(&client, id, is_terminal, unsent, &unanswered_since) => sent,
    }
}

/// Empty at the end of the input.
async fn read_some() -> io::Result<Bytes> {
    let read = || {
        let mut buffer = vec![0; MAX_INPUT_BYTES];
        let length = stdio::stdin().read(&mut buffer)?;
        Ok(Bytes::copy_from_slice(&buffer[..length]))
    };
    tokio::task::spawn_blocking(read).await?
}

async fn send(
    client: &Client,
    id: String,
    is_terminal: bool,
    mut unsent: mpsc::Receiver<Bytes>,
    unanswered_since: &Cell<Option<Instant>>,
) -> anyhow::Result<()> {
    let mut resized = signal(SignalKind::window_change())?;
    let mut input = Input::default();
    loop {
        input.resize = if is_terminal { own_terminal().ok() } else { None };
        let request = WriteInputRequest { id: id.clone(), input: Some(input.clone()) };
        unanswered_since.update(|since| since.or(Some(Instant::now())));
        match client.try_call(runs::WRITE_INPUT, &request).await {
            Ok(WriteInputReply { closed: true, .. }) => return Ok(()),
            Ok(WriteInputReply { taken, .. }) => {
                let newly = taken.saturating_sub(input.offset).min(input.data.len() as u64);
                input.data.advance(newly as usize);
                input.offset += newly;
            }
            Err(status) => {
                match status.code() {
                    Code::FailedPrecondition => tokio::time::sleep(Duration::from_millis(5)).await,
                    _ => client.ride_out(status).await?,
                }
                continue;
            }
        }
        unanswered_since.set(None);
        if input.data.is_empty() && !input.ends {
            tokio::select! {
                Some(data) = unsent.recv() => (input.ends, input.data) = (data.is_empty(), data),
                _ = resized.recv() => {}
                () = tokio::time::sleep(HEARTBEAT) => {}
            }
        }
    }
}

/// While it lasts every key, Ctrl-C too, is passed on as it is.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
