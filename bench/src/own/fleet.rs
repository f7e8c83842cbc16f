//! The benchmark's handle on its simulated raylets, which live in other processes.

use std::collections::HashMap;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::server::{Server, Stopwatch};

/// Each node takes up to three descriptors.
const NODES_PER_PROCESS: usize = 5000;

/// Sent as a line of JSON, and answered by one.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    Join {
        gcs: String,
        token: String,
        nodes: usize,
        tls: bool,
    },
    /// The answer has each node's id, and how many tasks it has run.
    CountTasks,
    /// In each period, this share of the nodes change.
    Change {
        period: Duration,
        share: f64,
    },
    /// Stop changing. The answer has each node's id, and the mark in its last report.
    Freeze,
    /// The oldest nodes close their ports, or keep them open and never answer. The answer has their ids.
    Fail {
        nodes: usize,
        hang: bool,
    },
}

pub type Answer = HashMap<String, u64>;

struct Process {
    child: Child,
    orders: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Process {
    fn start() -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command.arg("fleet").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let (orders, answers) = child.stdin.take().zip(child.stdout.take()).context("both are piped")?;
        Ok(Self { child, orders, answers: BufReader::new(answers).lines() })
    }

    async fn order(&mut self, order: &Order) -> anyhow::Result<Answer> {
        self.orders.write_all(format!("{}\n", serde_json::to_string(order)?).as_bytes()).await?;
        Ok(serde_json::from_str(&self.answers.next_line().await?.context("the simulated fleet has exited")?)?)
    }
}

pub struct Fleet(Vec<Process>);

impl Fleet {
    pub async fn start(gcs: &Server, nodes: usize) -> anyhow::Result<Self> {
        Self::join(gcs, nodes, false).await
    }

    /// Each node gets a certificate from the GCS, and is called over TLS.
    pub async fn start_with_tls(gcs: &Server, nodes: usize) -> anyhow::Result<Self> {
        Self::join(gcs, nodes, true).await
    }

    async fn join(gcs: &Server, nodes: usize, tls: bool) -> anyhow::Result<Self> {
        let mut processes = Vec::new();
        for first in (0..nodes).step_by(NODES_PER_PROCESS) {
            let mut process = Process::start()?;
            process.order(&join(gcs, (nodes - first).min(NODES_PER_PROCESS), tls)).await?;
            processes.push(process);
        }
        Ok(Self(processes))
    }

    pub async fn grow(&mut self, gcs: &Server, nodes: usize) -> anyhow::Result<()> {
        self.0[0].order(&join(gcs, nodes, false)).await.map(drop)
    }

    pub async fn change(&mut self, period: Duration, share: f64) -> anyhow::Result<()> {
        self.order_all(&Order::Change { period, share }).await.map(drop)
    }

    pub async fn freeze(&mut self) -> anyhow::Result<Answer> {
        self.order_all(&Order::Freeze).await
    }

    pub async fn tasks_ended(&mut self) -> anyhow::Result<u64> {
        Ok(self.order_all(&Order::CountTasks).await?.values().sum())
    }

    pub async fn fail(&mut self, nodes: usize, hang: bool) -> anyhow::Result<Vec<String>> {
        Ok(self.0[0].order(&Order::Fail { nodes, hang }).await?.into_keys().collect())
    }

    /// Of the first process, which is the largest.
    pub fn stopwatch(&self) -> anyhow::Result<Stopwatch> {
        Stopwatch::start(self.0[0].child.id().unwrap_or_default())
    }

    async fn order_all(&mut self, order: &Order) -> anyhow::Result<Answer> {
        let mut answers = Answer::new();
        for process in &mut self.0 {
            answers.extend(process.order(order).await?);
        }
        Ok(answers)
    }
}

fn join(gcs: &Server, nodes: usize, tls: bool) -> Order {
    Order::Join { gcs: gcs.members.to_string(), token: gcs.token.secret().into(), nodes, tls }
}
