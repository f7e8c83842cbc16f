//! A server under test, and what it costs.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use muster_common::process::Usage;
use muster_common::rpc::{Channel, Dialer, LARGEST_MESSAGE, Plaintext};
use muster_common::{Address, Addresses, Token};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::until;

pub const MIB: f64 = (1 << 20) as f64;

/// Killed, and its files removed, when dropped.
pub struct Server {
    command: Command,
    process: Child,
    pub address: Address,
    /// Those of its whole group, if it is in one.
    pub members: Addresses,
    pub token: Token,
    _directory: TempDir,
}

/// In plain text, which is all that stock Ray speaks.
pub fn dialer(token: &Token) -> Dialer {
    Dialer {
        token: Some(token.clone()),
        tls: None,
        plaintext: Plaintext::Anywhere,
        reply_limit: LARGEST_MESSAGE,
        ..Dialer::default()
    }
}

/// Below the kernel's ephemeral range, so that no connection takes it before its server does.
pub fn free_address() -> anyhow::Result<SocketAddr> {
    let free = (0..100).find_map(|_| std::net::TcpListener::bind(("127.0.0.1", fastrand::u16(10_000..32_000))).ok());
    Ok(free.context("there is no free port")?.local_addr()?)
}

impl Server {
    /// `configure` is given the port, the token and a scratch directory. Nothing else of the environment reaches the
    /// server, so it runs on its defaults.
    pub async fn start(
        program: &Path,
        configure: impl FnOnce(&mut Command, u16, &Token, &Path),
    ) -> anyhow::Result<Self> {
        let address = free_address()?;
        Self::start_among(program, address, address.into(), Token::random(), configure).await
    }

    /// Starts `count` that share a token. `configure` is also given the addresses of all.
    pub async fn start_group(
        program: &Path,
        count: usize,
        configure: impl Fn(&mut Command, u16, &Token, &Path, &Addresses),
    ) -> anyhow::Result<Vec<Self>> {
        let addresses = (0..count).map(|_| free_address()).collect::<Result<Vec<_>, _>>()?;
        let members: Addresses = Vec::from_iter(addresses.iter().map(ToString::to_string)).join(",").parse()?;
        let (token, mut servers) = (Token::random(), Vec::new());
        for address in addresses {
            let configure =
                |command: &mut _, port, token: &_, directory: &_| configure(command, port, token, directory, &members);
            servers.push(Self::start_among(program, address, members.clone(), token.clone(), configure).await?);
        }
        Ok(servers)
    }

    async fn start_among(
        program: &Path,
        address: SocketAddr,
        members: Addresses,
        token: Token,
        configure: impl FnOnce(&mut Command, u16, &Token, &Path),
    ) -> anyhow::Result<Self> {
        let directory = tempfile::tempdir()?;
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
        Ok(Self { command, process, address: address.into(), members, token, _directory: directory })
    }

    /// With SIGKILL. Returns at once, before the new one listens.
    pub async fn restart(&mut self) -> anyhow::Result<()> {
        self.process.kill().await?;
        self.process = self.command.spawn()?;
        Ok(())
    }

    pub fn connect(&self) -> Channel {
        dialer(&self.token).channel(self.members.clone())
    }

    pub fn signal(&self, signal: Signal) -> anyhow::Result<()> {
        Ok(kill_process(Pid::from_raw(self.pid() as i32).context("the server has exited")?, signal)?)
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
