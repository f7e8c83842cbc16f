//! `muster drain`, `undrain` and `remove`.

use std::time::Duration;

use muster_common::settings::SELECTORS;
use muster_common::{text, time};
use muster_proto::v1::*;

use super::{Receipt, node, nodes, ps};
use crate::client::Client;

const LOOK_AGAIN: Duration = Duration::from_millis(500);

const EXAMPLES: &str = "\
Examples:
  muster drain gpu-7 gpu-8
  muster drain gpu-7 --deadline 10m --wait
  muster drain gpu-7 --gpu 3 --reason overheats";

#[derive(clap::Args)]
struct Targets {
    /// Each a node's name, or the start of its id
    #[arg(required = true, value_name = "NODE")]
    nodes: Vec<String>,

    #[command(flatten)]
    receipt: Receipt,
}

impl Targets {
    /// So that a mistyped name does not leave the change half made.
    async fn check(&self, client: &Client) -> anyhow::Result<()> {
        for reference in self.nodes.iter().skip(1) {
            nodes::find(client, reference).await?;
        }
        Ok(())
    }
}

/// Stop new work on nodes or on one GPU, and let their running work finish
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Drain {
    #[command(flatten)]
    targets: Targets,

    /// End the work that is still running after this long
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    deadline: Option<Duration>,

    /// Only the GPU with this index
    #[arg(long, value_name = "N", help_heading = SELECTORS)]
    gpu: Option<u32>,

    /// Why, for `muster nodes` to show
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// Return only once nothing runs there
    #[arg(long)]
    wait: bool,
}

impl Drain {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        if self.gpu.is_some() || self.reason.is_some() {
            client.require_0_3().await?;
        }
        self.targets.check(client).await?;
        let mut drained = Vec::new();
        for reference in &self.targets.nodes {
            drained.push(self.begin(client, reference).await?);
        }
        for node in &drained {
            match node.kind() {
                NodeKind::Ray if self.wait => until_gone(client, node).await?,
                NodeKind::Ray => {}
                _ => self.follow(client, node).await?,
            }
        }
        Ok(self.targets.receipt.conclude(&drained)?)
    }

    async fn begin(&self, client: &Client, reference: &str) -> anyhow::Result<Node> {
        let request = DrainNodeRequest {
            node: reference.into(),
            deadline_ms: self.deadline.map(time::millis),
            gpu: self.gpu,
            reason: self.reason.clone().unwrap_or_default(),
        };
        let node = client.call(cluster::DRAIN_NODE, &request).await?;
        let deadline = self.deadline.map(|after| format!("; what still runs in {} is ended", text::span(after)));
        let undo = match node.kind() {
            NodeKind::Ray => "It exits once it is idle: Ray cannot undo a drain.",
            _ => "`muster undrain` reverses this.",
        };
        let subject = subject(&node, self.gpu);
        self.targets.receipt.say(format_args!("{subject} is draining{}. {undo}", deadline.unwrap_or_default()))?;
        Ok(node)
    }

    async fn follow(&self, client: &Client, node: &Node) -> anyhow::Result<()> {
        let Targets { nodes, receipt } = &self.targets;
        let place = if nodes.len() > 1 { format!("on {}", subject(node, self.gpu)) } else { "there".into() };
        let mut running = runs_on(client, node, self.gpu).await?;
        if !running.is_empty() && !receipt.json {
            receipt.say(format_args!("Still running {place}:"))?;
            ps::table(running.clone())?;
        }
        while self.wait && !running.is_empty() {
            tokio::time::sleep(LOOK_AGAIN).await;
            running = runs_on(client, node, self.gpu).await?;
        }
        if running.is_empty() {
            receipt.say(format_args!("Nothing runs {place}."))?;
        }
        Ok(())
    }
}

fn subject(node: &Node, gpu: Option<u32>) -> String {
    gpu.map_or_else(|| node.name.clone(), |gpu| format!("GPU {gpu} of {}", node.name))
}

/// By the node's name, which outlasts a restart of its raylet.
async fn runs_on(client: &Client, node: &Node, gpu: Option<u32>) -> anyhow::Result<Vec<Run>> {
    let has_it = |run: &Run| {
        gpu.is_none_or(|gpu| run.gpu_devices.iter().any(|it| (&it.node_name, it.index) == (&node.name, gpu)))
    };
    let request = ListRunsRequest {
        node: node.name.clone(),
        node_now: true,
        states: vec![RunState::Running.into()],
        ..Default::default()
    };
    loop {
        match client.try_call(runs::LIST_RUNS, &request).await {
            Ok(reply) => return Ok(reply.runs.into_iter().filter(has_it).collect()),
            Err(status) => client.ride_out(status).await?,
        }
    }
}

async fn until_gone(client: &Client, node: &Node) -> anyhow::Result<()> {
    let request =
        ListNodesRequest { name: node.name.clone(), states: vec![NodeState::Draining.into()], ..Default::default() };
    while client.call(cluster::LIST_NODES, &request).await?.nodes.iter().any(|draining| draining.id == node.id) {
        tokio::time::sleep(LOOK_AGAIN).await;
    }
    Ok(())
}

/// Let drained nodes, or a drained GPU, take work again
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster undrain gpu-7 gpu-8\n  muster undrain gpu-7 --gpu 3")]
pub struct Undrain {
    #[command(flatten)]
    targets: Targets,

    /// Only the GPU with this index
    #[arg(long, value_name = "N", help_heading = SELECTORS)]
    gpu: Option<u32>,
}

impl Undrain {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        if self.gpu.is_some() {
            client.require_0_3().await?;
        }
        self.targets.check(client).await?;
        let Targets { nodes, receipt } = self.targets;
        let mut undrained = Vec::new();
        for reference in nodes {
            let node = client.call(cluster::UNDRAIN_NODE, &NodeRef { node: reference, gpu: self.gpu }).await?;
            let is_faulty = node.gpus.iter().any(|gpu| Some(gpu.index) == self.gpu && !gpu.fault.is_empty());
            let outcome = if is_faulty { "is no longer drained" } else { "takes work again" };
            receipt.say(format_args!("{} {outcome}.", subject(&node, self.gpu)))?;
            for (gpu, why) in node.gpus.iter().filter_map(|gpu| Some((gpu.index, node::why_set_aside(gpu)?))) {
                receipt.say(format_args!("GPU {gpu} takes no work: {why}."))?;
            }
            undrained.push(node);
        }
        Ok(receipt.conclude(&undrained)?)
    }
}

/// End a node's work and make its raylet exit, or stop waiting for a dead one's work
#[derive(clap::Args)]
#[command(after_help = "Example:\n  muster remove gpu-7")]
pub struct Remove {
    #[command(flatten)]
    targets: Targets,
}

impl Remove {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        self.targets.check(client).await?;
        let Targets { nodes, receipt } = self.targets;
        let mut removed = Vec::new();
        for reference in nodes {
            let node = client.call(cluster::REMOVE_NODE, &NodeRef { node: reference, gpu: None }).await?;
            receipt.say(format_args!("{} is removed.", node.name))?;
            removed.push(node);
        }
        Ok(receipt.conclude(&removed)?)
    }
}
