//! Passing this process's stdin, or its terminal, on to a run.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;
use muster_proto::v1::*;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tonic::Code;

use super::follow;
use crate::client::Client;

/// The command's node must hear from its client, even when there is no input.
const HEARTBEAT: Duration = Duration::from_secs(15);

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
    let mut resized = signal(SignalKind::window_change())?;
    let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; MAX_INPUT_BYTES]);
    let mut input = Input::default();
    loop {
        input.resize = if is_terminal { own_terminal().ok() } else { None };
        let request = WriteInputRequest { id: id.clone(), input: Some(input.clone()) };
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
        if input.data.is_empty() && !input.ends {
            tokio::select! {
                length = stdin.read(&mut buffer) => {
                    input.data = Bytes::copy_from_slice(&buffer[..length.context("cannot read stdin")?]);
                    input.ends = input.data.is_empty();
                }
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
