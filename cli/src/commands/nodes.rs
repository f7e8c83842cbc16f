//! `muster nodes`.

use std::time::Duration;

use anyhow::Context;
use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::settings::SELECTORS;
use muster_common::{Selector, text};
use muster_proto::Word;
use muster_proto::v1::*;

use super::{Format, PAGE_SIZE, node};
use crate::client::Client;
use crate::terminal::{self, Table, short};

/// List the nodes, with what each has free, and how the silent and the dead ones failed
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster nodes\n  muster nodes gpu-7\n  muster nodes --label zone=a --json")]
pub struct List {
    /// Show this one in full, with each of its GPUs: a name, or the start of an id
    node: Option<String>,

    /// Only the nodes that a run with this --label could use; may be repeated
    #[arg(long, value_name = "K=V", value_parser = text::parse_pair, conflicts_with = "node", help_heading = SELECTORS)]
    label: Vec<(String, String)>,

    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        if let Some(reference) = &self.node {
            let node = find(client, reference).await?;
            return Ok(if self.format.json { terminal::json(&node) } else { node::print(&node) }?);
        }
        text::check_distinct("the label", self.label.iter().map(|(key, _)| key.as_str()))?;
        let selector = Selector::parse(&self.label.into_iter().collect())?;
        let mut nodes = all(client).await?;
        nodes.retain(|node| selector.matches(&node.labels));
        Ok(if self.format.json { terminal::json(&nodes) } else { table(&nodes) }?)
    }
}

/// The living come first.
pub async fn find(client: &Client, reference: &str) -> anyhow::Result<Node> {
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
    Table::new(["ID", "NAME", "KIND", "STATE", "ADDRESS", "CPU FREE", "MEMORY FREE", "GPU FREE", "REPORT", "DETAILS"])
        .sparing(&["KIND", "ADDRESS", "REPORT", "ID", "MEMORY FREE"])
        .print(nodes.iter().filter(|node| !node.superseded).map(row))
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
