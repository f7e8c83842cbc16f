//! A server under test, and what it costs.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use muster_common::process::Usage;
use muster_common::rpc::{Channel, Dialer, LARGEST_MESSAGE, Plaintext};
use muster_common::{Address, Token};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::until;

pub const MIB: f64 = (1 << 20) as f64;

/// Killed, and its files removed, when dropped.
pub struct Server {
    command: Command,
    process: Child,
    pub address: Address,
    pub token: Token,
    _directory: TempDir,
}

/// In plain text, which is all that stock Ray speaks.
pub fn dialer(token: &Token) -> Dialer {
    Dialer { token: Some(token.clone()), tls: None, plaintext: Plaintext::Anywhere, reply_limit: LARGEST_MESSAGE }
}

impl Server {
    /// `configure` is given the port, the token and a scratch directory. Nothing else of the environment reaches the
    /// server, so it runs on its defaults.
    pub async fn start(
        program: &Path,
        configure: impl FnOnce(&mut Command, u16, &Token, &Path),
    ) -> anyhow::Result<Self> {
        let directory = tempfile::tempdir()?;
        let token = Token::random();
        let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let log = directory.path().join("stderr");
        let mut command = Command::new(program);
        command.env_clear().env("HOME", directory.path()).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(std::fs::File::create(&log)?);
        configure(&mut command, address.port(), &token, directory.path());
        let mut process = command.spawn().with_context(|| format!("cannot start {}", program.display()))?;
        until("the server listens", async || {
            ensure!(process.try_wait()?.is_none(), "{} exited: {}", program.display(), std::fs::read_to_string(&log)?);
            Ok(std::net::TcpStream::connect(address).is_ok())
        })
        .await?;
        Ok(Self { command, process, address: address.into(), token, _directory: directory })
    }

    /// With SIGKILL. Returns at once, before the new one listens.
    pub async fn restart(&mut self) -> anyhow::Result<()> {
        self.process.kill().await?;
        self.process = self.command.spawn()?;
        Ok(())
    }

    pub fn connect(&self) -> Channel {
        dialer(&self.token).channel(self.address.clone())
    }

    pub fn pid(&self) -> u32 {
        self.process.id().unwrap_or_default()
    }

    pub fn resident_mib(&self) -> anyhow::Result<f64> {
        Ok(Usage::of(self.pid()).context("the server has exited")?.resident_bytes as f64 / MIB)
    }
}

/// Measures one process's CPU from now on.
pub struct Stopwatch {
    pid: u32,
    cpu: Duration,
    start: Instant,
}

impl Stopwatch {
    pub fn start(pid: u32) -> anyhow::Result<Self> {
        Ok(Self { pid, cpu: Usage::of(pid).context("the process has exited")?.cpu, start: Instant::now() })
    }

    pub fn cpu_seconds(&self) -> anyhow::Result<f64> {
        Ok((Self::start(self.pid)?.cpu - self.cpu).as_secs_f64())
    }

    pub fn seconds(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    pub fn cores(&self) -> anyhow::Result<f64> {
        Ok(self.cpu_seconds()? / self.seconds())
    }
}
