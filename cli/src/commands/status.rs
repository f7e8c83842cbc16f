//! `muster status`.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::{self, GetStatusRequest, ListProblemsRequest, PollerStatus, Problem, TableUse, cluster};

use super::Format;
use crate::client::Client;
use crate::terminal;

const MOST_RESOURCES: usize = 12;

/// Say whether anything is wrong, and show the cluster's capacity and use
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster status\n  muster status --memory")]
pub struct Status {
    /// Show what each of the GCS's tables holds, against its limit
    #[arg(long = "memory", id = "tables")]
    tables: bool,

    #[command(flatten)]
    format: Format,
}

impl Status {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let status = client.call(cluster::GET_STATUS, &GetStatusRequest {}).await?;
        if self.tables && !self.format.json {
            terminal::table(["TABLE", "ENTRIES", "LIMIT", "BYTES", "LIMIT"], status.tables.iter().map(table_row))?;
            let resident = text::size(status.resident_bytes);
            return Ok(terminal::line(format_args!("The GCS's process holds {resident} in all."))?);
        }
        let problems = match client.try_call(cluster::LIST_PROBLEMS, &ListProblemsRequest {}).await {
            Ok(reply) => Some(reply.problems),
            Err(refusal) => {
                terminal::note(format_args!("muster: the GCS does not say what is wrong: {}", refusal.message()));
                None
            }
        };
        if self.format.json {
            return Ok(terminal::json(&Report { status, problems })?);
        }
        let verdict = match problems.as_deref() {
            Some([]) => vec![("Problems", "none".into())],
            problems => problems.into_iter().flatten().map(|it| ("Problem", it.summary.clone())).collect(),
        };
        Ok(terminal::pairs(verdict.into_iter().chain(overview(&status)))?)
    }
}

#[derive(serde::Serialize)]
struct Report {
    #[serde(flatten)]
    status: v1::Status,
    problems: Option<Vec<Problem>>,
}

fn table_row(table: &TableUse) -> [String; 5] {
    [
        table.name.clone(),
        table.entries.to_string(),
        table.max_entries.to_string(),
        text::size(table.bytes),
        text::size(table.max_bytes),
    ]
}

fn overview(status: &v1::Status) -> Vec<(&str, String)> {
    let poller = status.poller.unwrap_or_default();
    let up = terminal::ago(status.started_at_ms);
    let resident = text::size(status.resident_bytes);
    let mut rows = vec![
        ("GCS", format!("{}, version {}, up {up}, {resident} resident", status.leader, status.version)),
        ("Cluster", status.cluster_id.clone()),
        ("Nodes", counts(&status.nodes)),
        ("Runs", counts(&status.runs)),
    ];
    if let Some(ray) = &status.ray {
        let waiting = |count| if count > 0 { format!("; {count} waiting for a node") } else { String::new() };
        rows.extend([
            (
                "Ray",
                format!("version {}; {} queued", ray.version, text::count(ray.queued_requests as usize, "request")),
            ),
            ("Jobs", counts(&ray.jobs)),
            ("Actors", counts(&ray.actors) + &waiting(ray.waiting_actors)),
            ("Groups", counts(&ray.placement_groups) + &waiting(ray.waiting_placement_groups)),
        ]);
        rows.extend(ray.heads.as_ref().map(|heads| ("Heads", describe_heads(heads))));
    }
    // Ray makes resources for each node and each placement group, which would drown the rest.
    let mut names =
        Vec::from_iter(status.total.keys().filter(|name| !name.starts_with("node:") && !name.contains("_group_")));
    names.sort_by_key(|name| [CPU, MEMORY, GPU].map(|built_in| *name != built_in));
    rows.extend(names.into_iter().take(MOST_RESOURCES).map(|name| {
        let [free, total] = [&status.available, &status.total]
            .map(|sums| resources::amount(name, sums.get(name).copied().unwrap_or(0.0)));
        (name.as_str(), format!("{free} free of {total}"))
    }));
    let oldest = text::span(Duration::from_millis(poller.oldest_report_age_ms));
    let PollerStatus { window, in_flight, .. } = poller;
    let mode = status.reporting().word();
    rows.push(("Reporting", format!("{mode}; window {window}, {in_flight} in flight, oldest report {oldest}")));
    rows.push(("Store", status.store.clone().unwrap_or_default().location));
    rows
}

pub fn describe_heads(v1::RayHeads { active, standbys }: &v1::RayHeads) -> String {
    let active = if active.is_empty() { "NO HEAD is active".into() } else { format!("{active} is active") };
    match &standbys[..] {
        [] => format!("{active}, and NO HEAD STANDS BY: restart Ray on the other head"),
        [only] => format!("{active}, and {only} stands by"),
        several => format!("{active}, and {} stand by", several.join(" and ")),
    }
}

fn counts(by_state: &BTreeMap<String, u64>) -> String {
    let present = Vec::from_iter(
        by_state.iter().filter(|(_, count)| **count > 0).map(|(state, count)| format!("{count} {state}")),
    );
    if present.is_empty() { "none".into() } else { present.join(", ") }
}
