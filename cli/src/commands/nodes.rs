//! `muster nodes`, `drain`, `undrain`, `remove` and `reporting`.

use std::time::Duration;

use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::{text, time};
use muster_proto::Word;
use muster_proto::v1::*;

use super::{Format, PAGE_SIZE, ps};
use crate::client::Client;
use crate::terminal::{self, line, short};

const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// List the nodes, with what each has free, and how the silent and the dead ones failed
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster nodes\n  muster nodes --json")]
pub struct List {
    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let nodes = all(client).await?;
        Ok(if self.format.json { terminal::json(&nodes) } else { table(&nodes) }?)
    }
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
            Vec::from_iter(labels.chain(no_cgroups)).join(" ")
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

/// Stop new work on a node, and let its running work finish
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster drain gpu-7\n  muster drain gpu-7 --deadline 10m --wait")]
pub struct Drain {
    #[command(flatten)]
    target: Target,

    /// End the work that is still running after this long
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    deadline: Option<Duration>,

    /// Return only once nothing runs there
    #[arg(long)]
    wait: bool,
}

impl Drain {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let request = DrainNodeRequest { node: self.target.node, deadline_ms: self.deadline.map(time::millis) };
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
        line(format_args!("{} is draining{deadline}. {undo}", node.name))?;
        if node.kind() == NodeKind::Ray {
            return if self.wait { until_gone(client, &node).await } else { Ok(()) };
        }
        let mut running = runs_on(client, &node).await?;
        if !running.is_empty() {
            line("Still running there:")?;
            ps::table(running.clone())?;
        }
        while self.wait && !running.is_empty() {
            tokio::time::sleep(LOOK_AGAIN).await;
            running = runs_on(client, &node).await?;
        }
        Ok(if running.is_empty() { line("Nothing runs there.") } else { Ok(()) }?)
    }
}

/// By the node's name, which outlasts a restart of its raylet.
async fn runs_on(client: &Client, node: &Node) -> anyhow::Result<Vec<Run>> {
    let request = ListRunsRequest {
        node: node.name.clone(),
        node_now: true,
        states: vec![RunState::Running.into()],
        ..Default::default()
    };
    loop {
        match client.try_call(runs::LIST_RUNS, &request).await {
            Ok(reply) => return Ok(reply.runs),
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

#[derive(clap::Args)]
pub struct Target {
    /// A name, or the start of an id
    node: String,
}

impl Target {
    pub async fn undrain(self, client: &Client) -> anyhow::Result<()> {
        let node = client.call(cluster::UNDRAIN_NODE, &NodeRef { node: self.node }).await?;
        Ok(line(format_args!("{} takes work again.", node.name))?)
    }

    pub async fn remove(self, client: &Client) -> anyhow::Result<()> {
        let node = client.call(cluster::REMOVE_NODE, &NodeRef { node: self.node }).await?;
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
