//! The raylet's side of running a command: starting its [`keeper`], and collecting its output and its exit.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use muster_common::Token;
use muster_proto::v1::Launch;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

use crate::keeper::{self, Exit, News, Orders};
use crate::output::Outputs;

pub struct Launcher {
    pub outputs: Arc<Outputs>,
    /// The name of each GPU.
    pub gpus: Vec<String>,
    pub grace: Duration,
    pub token: Token,
}

impl Launcher {
    /// The output exists on return. The future resolves once every process of the command is gone.
    pub fn start(
        self: Arc<Self>,
        lease: u64,
        launch: Launch,
        gpus: &[u32],
        stop: CancellationToken,
    ) -> impl Future<Output = Exit> + use<> {
        let recorder = self.outputs.create(lease, launch.attached);
        let devices =
            Vec::from_iter(gpus.iter().filter_map(|index| self.gpus.get(*index as usize).map(String::as_str)))
                .join(",");
        let orders = Orders {
            command: launch.command,
            env: launch.env.into_iter().chain([("CUDA_VISIBLE_DEVICES".into(), devices)]).collect(),
            cwd: launch.cwd,
            time_limit: launch.time_limit_ms.map(Duration::from_millis),
            grace: self.grace,
        };
        async move {
            let run = async {
                let (mut keeper, control) = self.spawn_keeper()?;
                // On its own, since a reader that is slow to take the last of the output must not hold the resources.
                tokio::spawn(
                    recorder.record(keeper.stdout.take().expect("piped"), keeper.stderr.take().expect("piped")),
                );
                let exit = attend(control, &orders, stop).await;
                keeper.wait().await?;
                exit
            };
            run.await.unwrap_or_else(|error| Exit {
                code: keeper::CANNOT_START_CODE,
                message: format!("the node could not run it: {error}"),
            })
        }
    }

    fn spawn_keeper(&self) -> io::Result<(Child, UnixStream)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        // This path goes on working after an upgrade has replaced the binary.
        let mut keeper = Command::new("/proc/self/exe");
        keeper.arg0(keeper::NAME).stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::piped());
        // The token under any name, and the raylet's settings, among which a store's password may be.
        for (name, value) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"MUSTER_") || self.token.leaks_in(&value.to_string_lossy()) {
                keeper.env_remove(name);
            }
        }
        ours.set_nonblocking(true)?;
        Ok((keeper.spawn()?, UnixStream::from_std(ours)?))
    }
}

async fn attend(control: UnixStream, orders: &Orders, stop: CancellationToken) -> io::Result<Exit> {
    let (news, mut control) = control.into_split();
    let orders = serde_json::to_vec(orders)?;
    control.write_u64_le(orders.len() as u64).await?;
    control.write_all(&orders).await?;
    let (mut news, mut command, mut was_told) = (BufReader::new(news).lines(), None, false);
    loop {
        tokio::select! {
            () = stop.cancelled(), if !was_told => {
                was_told = true;
                // If this fails the keeper has just ended, and its news says how.
                let _ = control.write_u8(0).await;
            }
            line = news.next_line() => match line.ok().flatten().and_then(|line| serde_json::from_str(&line).ok()) {
                Some(News::Started { pid }) => command = Pid::from_raw(pid),
                Some(News::Ended(exit)) => return Ok(exit),
                None => {
                    command.map(|group| kill_process_group(group, Signal::KILL));
                    return Ok(Exit { code: 128 + Signal::KILL.as_raw(), message: "the process that supervised it was killed".into() });
                }
            }
        }
    }
}
