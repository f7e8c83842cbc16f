//! The operator's `--health-check`.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use muster_common::text;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, waitpgid};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use crate::node::Node;

const KEPT_BYTES: usize = 4096;

/// A check has until the next is due.
pub async fn keep_checking(script: String, period: Duration, node: Arc<Node>) {
    let mut last_fault = None;
    let mut set = |fault: Option<String>| {
        match &fault {
            _ if fault == last_fault => {}
            Some(fault) => tracing::error!("this node takes no work, since {fault}"),
            None => tracing::info!("the health check passes again"),
        }
        node.record(|ledger| ledger.set_health(fault.clone()));
        last_fault = fault;
    };
    loop {
        let next = tokio::time::Instant::now() + period;
        match start(&script) {
            Ok(mut check) => {
                let (group, mut output) = (check.id().and_then(|pid| Pid::from_raw(pid as i32)), Vec::new());
                match tokio::time::timeout_at(next, finish(&mut check, &mut output)).await {
                    Ok(Ok(status)) if status.success() => set(None),
                    Ok(Ok(status)) => set(Some(describe(&format!("fails ({status})"), &output))),
                    Ok(Err(error)) => set(Some(format!("its health check cannot be followed: {error}"))),
                    Err(_) => set(Some(describe(&format!("has not ended after {}", text::span(period)), &output))),
                }
                let _ = group.map(|group| kill_process_group(group, Signal::KILL));
                // One that hangs in the kernel, as on a dead mount, must not be joined by more.
                let _ = check.wait().await;
                // The raylet has adopted whatever the check left behind.
                let reap = move || while group.is_some_and(|group| waitpgid(group, WaitOptions::empty()).is_ok()) {};
                let _ = tokio::task::spawn_blocking(reap).await;
            }
            Err(error) => set(Some(format!("its health check cannot start: {error}"))),
        }
        tokio::time::sleep_until(next).await;
    }
}

fn start(script: &str) -> io::Result<Child> {
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!("exec 2>&1\n{script}")).env_remove("MUSTER_TOKEN");
    shell.stdin(Stdio::null()).stdout(Stdio::piped()).process_group(0).kill_on_drop(true).spawn()
}

/// Keeps the end of what it prints in `output`. What it leaves in the background is not waited for.
async fn finish(check: &mut Child, output: &mut Vec<u8>) -> io::Result<ExitStatus> {
    let mut stdout = check.stdout.take().expect("it is piped");
    loop {
        output.drain(..output.len().saturating_sub(KEPT_BYTES));
        output.reserve(KEPT_BYTES);
        tokio::select! {
            biased;
            Ok(1..) = stdout.read_buf(output) => {}
            status = check.wait() => {
                let _ = tokio::time::timeout(Duration::from_millis(50), stdout.read_buf(output)).await;
                return status;
            }
        }
    }
}

fn describe(outcome: &str, output: &[u8]) -> String {
    match String::from_utf8_lossy(output).trim_end().lines().next_back() {
        Some(line) => format!("its health check {outcome}: {}", text::clipped(line.trim(), 300)),
        None => format!("its health check {outcome}"),
    }
}
