//! `muster nodes`, `drain`, `undrain`, `remove` and `reporting`.

use std::time::Duration;

use anyhow::Context;
use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::settings::SELECTORS;
use muster_common::{text, time};
use muster_proto::Word;
use muster_proto::v1::*;

use super::{Format, PAGE_SIZE, node, ps};
use crate::client::Client;
use crate::terminal::{self, line, short};

const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// List the nodes, with what each has free, and how the silent and the dead ones failed
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster nodes\n  muster nodes gpu-7\n  muster nodes --json")]
pub struct List {
    /// Show this one in full, with each of its GPUs: a name, or the start of an id
    node: Option<String>,

    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        if let Some(reference) = &self.node {
            let node = find(client, reference).await?;
            return Ok(if self.format.json { terminal::json(&node) } else { node::print(&node) }?);
        }
        let nodes = all(client).await?;
        Ok(if self.format.json { terminal::json(&nodes) } else { table(&nodes) }?)
    }
}

/// The living come first.
async fn find(client: &Client, reference: &str) -> anyhow::Result<Node> {
    let request = ListNodesRequest { name: reference.into(), ..Default::default() };
    let named = client
        .call(cluster::LIST_NODES, &request)
        .await?
        .nodes
        .into_iter()
        .find(|node| node.name == reference && !node.superseded);
    let found = match named {
        None if reference.len() >= 4 => all(client).await?.into_iter().find(|node| node.id.starts_with(reference)),
        named => named,
    };
    found.with_context(|| format!("there is no node {}; `muster nodes` lists them", text::excerpt(reference)))
}

pub async fn all(client: &Client) -> anyhow::Result<Vec<Node>> {
    let mut request = ListNodesRequest { page_size: PAGE_SIZE, ..Default::default() };
    let mut nodes = Vec::new();
    loop {
        let page = client.call(cluster::LIST_NODES, &request).await?;
        nodes.extend(page.nodes);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return Ok(nodes);
        }
    }
}

/// A dead node is left out if one of its name has joined since, so a machine that restarts keeps to one row.
pub fn table(nodes: &[Node]) -> std::io::Result<()> {
    terminal::table(
        ["ID", "NAME", "KIND", "STATE", "ADDRESS", "CPU FREE", "MEMORY FREE", "GPU FREE", "REPORT", "DETAILS"],
        nodes.iter().filter(|node| !node.superseded).map(row),
    )
}

fn row(node: &Node) -> [String; 10] {
    let [cpu, memory, gpu] = [CPU, MEMORY, GPU].map(|name| match node.available.get(name).zip(node.total.get(name)) {
        Some((free, total)) => format!("{} / {}", resources::amount(name, *free), resources::amount(name, *total)),
        None => "-".into(),
    });
    let age = node.report_age_ms.map_or("-".into(), |ms| text::span(Duration::from_millis(ms)));
    let labels =
        node.labels.iter().filter(|(key, _)| !key.starts_with("ray.io/")).map(|(key, value)| format!("{key}={value}"));
    let details = match (&node.death, node.failed_polls.last()) {
        (Some(death), _) => format!("{} ago, {}", terminal::ago(death.died_at_ms), death.message),
        (None, Some(poll)) => format!("silent, its last poll failed with: {}", poll.error),
        (None, None) if !node.fault.is_empty() => format!("it takes no work, since {}", node.fault),
        (None, None) => {
            let no_cgroups =
                (!node.why_no_cgroups.is_empty()).then(|| format!("(no cgroups: {})", node.why_no_cgroups));
            let reason = (!node.drain_reason.is_empty()).then(|| format!("({})", node.drain_reason));
            let gpus =
                node.gpus.iter().filter_map(|gpu| Some(format!("(GPU {}: {})", gpu.index, node::why_set_aside(gpu)?)));
            Vec::from_iter(reason.into_iter().chain(gpus).chain(labels).chain(no_cgroups)).join(" ")
        }
    };
    [
        short(&node.id).into(),
        node.name.clone(),
        node.kind().word(),
        node.state().word()
            + &node.death.as_ref().map(|death| format!(" ({})", death.cause().word())).unwrap_or_default(),
        node.address.clone(),
        cpu,
        memory,
        gpu,
        age,
        details,
    ]
}

/// Stop new work on a node or one of its GPUs, and let its running work finish
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  muster drain gpu-7\n  muster drain gpu-7 --deadline 10m --wait\n  muster drain gpu-7 --gpu 3 --reason overheats"
)]
pub struct Drain {
    #[command(flatten)]
    target: Target,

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
        let request = DrainNodeRequest {
            node: self.target.node,
            deadline_ms: self.deadline.map(time::millis),
            gpu: self.gpu,
            reason: self.reason.unwrap_or_default(),
        };
        if request.gpu.is_some() || !request.reason.is_empty() {
            client.require_0_3().await?;
        }
        let node = client.call(cluster::DRAIN_NODE, &request).await?;
        let deadline = self
            .deadline
            .map(|after| format!("; what still runs in {} is ended", text::span(after)))
            .unwrap_or_default();
        let undo = if node.kind() == NodeKind::Ray {
            "It exits once it is idle: Ray cannot undo a drain."
        } else {
            "`muster undrain` reverses this."
        };
        line(format_args!("{} is draining{deadline}. {undo}", subject(&node, self.gpu)))?;
        if node.kind() == NodeKind::Ray {
            return if self.wait { until_gone(client, &node).await } else { Ok(()) };
        }
        let mut running = runs_on(client, &node, self.gpu).await?;
        if !running.is_empty() {
            line("Still running there:")?;
            ps::table(running.clone())?;
        }
        while self.wait && !running.is_empty() {
            tokio::time::sleep(LOOK_AGAIN).await;
            running = runs_on(client, &node, self.gpu).await?;
        }
        Ok(if running.is_empty() { line("Nothing runs there.") } else { Ok(()) }?)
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

/// Let a drained node or GPU take work again
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster undrain gpu-7\n  muster undrain gpu-7 --gpu 3")]
pub struct Undrain {
    #[command(flatten)]
    target: Target,

    /// Only the GPU with this index
    #[arg(long, value_name = "N", help_heading = SELECTORS)]
    gpu: Option<u32>,
}

impl Undrain {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        if self.gpu.is_some() {
            client.require_0_3().await?;
        }
        let node = client.call(cluster::UNDRAIN_NODE, &NodeRef { node: self.target.node, gpu: self.gpu }).await?;
        let is_faulty = node.gpus.iter().any(|gpu| Some(gpu.index) == self.gpu && !gpu.fault.is_empty());
        let outcome = if is_faulty { "is no longer drained" } else { "takes work again" };
        line(format_args!("{} {outcome}.", subject(&node, self.gpu)))?;
        for (gpu, why) in node.gpus.iter().filter_map(|gpu| Some((gpu.index, node::why_set_aside(gpu)?))) {
            line(format_args!("GPU {gpu} takes no work: {why}."))?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Target {
    /// A name, or the start of an id
    node: String,
}

impl Target {
    pub async fn remove(self, client: &Client) -> anyhow::Result<()> {
        let node = client.call(cluster::REMOVE_NODE, &NodeRef { node: self.node, gpu: None }).await?;
        Ok(line(format_args!("{} is removed.", node.name))?)
    }
}

/// Show how resource reports reach the GCS, or switch the live cluster
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster reporting\n  muster reporting push")]
pub struct Reporting {
    #[arg(ignore_case = true)]
    mode: Option<muster_gcs::Mode>,
}

impl Reporting {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        if let Some(mode) = self.mode {
            client
                .call(cluster::SWITCH_REPORTING, &SwitchReportingRequest { mode: ReportingMode::from(mode).into() })
                .await?;
        }
        Ok(line(client.call(cluster::GET_STATUS, &GetStatusRequest {}).await?.reporting().word())?)
    }
}
