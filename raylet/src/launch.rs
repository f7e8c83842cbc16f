//! The raylet's side of running a command: starting its [`keeper`], and collecting its output and its exit.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use muster_common::Token;
use muster_common::process::family_tree;
use muster_proto::v1::Launch;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

use crate::keeper::{self, Exit, Orders};
use crate::output::Outputs;

/// Of the whole process, which `muster up` shares among several raylets.
static KEEPERS: Mutex<Vec<u32>> = Mutex::new(Vec::new());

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
        let devices = gpus.iter().filter_map(|index| self.gpus.get(*index as usize).map(String::as_str));
        let devices = Vec::from_iter(devices).join(",");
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
                let pid = keeper.id();
                keeper.wait().await?;
                KEEPERS.lock().retain(|keeper| Some(*keeper) != pid);
                if exit.is_err() {
                    tokio::task::spawn_blocking(kill_orphans).await?;
                }
                let killed = || Exit {
                    code: 128 + Signal::KILL.as_raw(),
                    message: "the process that supervised it was killed".into(),
                };
                io::Result::Ok(exit.unwrap_or_else(|_| killed()))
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
        set_child_subreaper(Some(getpid()))?;
        let mut keepers = KEEPERS.lock();
        let control = UnixStream::from_std(ours)?;
        let keeper = keeper.spawn()?;
        keepers.extend(keeper.id());
        Ok((keeper, control))
    }
}

/// Fails if the keeper ends without saying how the command did.
async fn attend(control: UnixStream, orders: &Orders, stop: CancellationToken) -> io::Result<Exit> {
    let (mut news, mut control) = control.into_split();
    let orders = serde_json::to_vec(orders)?;
    control.write_u64_le(orders.len() as u64).await?;
    control.write_all(&orders).await?;
    let pass_on_the_stop = async {
        stop.cancelled().await;
        // If this fails the keeper has just ended, and its news says how.
        let _ = control.write_u8(0).await;
        std::future::pending().await
    };
    let mut exit = Vec::new();
    tokio::select! {
        // A keeper that ends with our stop unread resets the socket, after its news.
        _ = news.read_to_end(&mut exit) => {}
        () = pass_on_the_stop => {}
    }
    Ok(serde_json::from_slice(&exit)?)
}

/// The family of a keeper that was killed becomes this process's children, a generation at a time.
fn kill_orphans() {
    loop {
        let keepers = KEEPERS.lock();
        let children = family_tree().remove(&std::process::id()).unwrap_or_default();
        let orphans =
            children.into_iter().filter(|pid| !keepers.contains(pid)).filter_map(|pid| Pid::from_raw(pid as i32));
        let killed = Vec::from_iter(orphans.filter(|pid| kill_process(*pid, Signal::KILL).is_ok()));
        drop(keepers);
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
