//! Running the programs that Muster is compared with.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, ensure};
use tokio::process::Command;

const SLURM: &str = include_str!("../../slurm_peer.py");

/// With as small an environment as the raylet's.
pub async fn output_of(mut command: Command, directory: &Path) -> anyhow::Result<String> {
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).env("HOME", directory);
    let output = command.current_dir(directory).kill_on_drop(true).output().await?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", errors.lines().last().unwrap_or("it gave no reason"));
    Ok(String::from_utf8(output.stdout)?)
}

/// Returns what the shell `script` prints, beside a Slurm whose one node has so many `slots`. It needs root.
pub async fn with_slurm(slots: usize, script: &str, directory: &Path) -> anyhow::Result<String> {
    let mut peer = Command::new("unshare");
    peer.args(["--net", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]).stdin(Stdio::null());
    peer.args(["python3", "-c", SLURM, &slots.to_string(), script]);
    output_of(peer, directory).await.context("Slurm failed")
}
