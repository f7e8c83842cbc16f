//! `muster status`.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::{
    self, GcsMember, GetStatusRequest, ListMembersRequest, MemberRole, PollerStatus, TableUse, cluster, failover,
};

use super::Format;
use crate::client::Client;
use crate::terminal;

const MOST_RESOURCES: usize = 12;

/// Show the cluster's capacity and use, and the health of the GCS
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
        if self.format.json {
            terminal::json(&status)?;
        } else if self.tables {
            terminal::table(["TABLE", "ENTRIES", "LIMIT", "BYTES", "LIMIT"], status.tables.iter().map(table_row))?;
            terminal::line(format_args!("The GCS's process holds {} in all.", text::size(status.resident_bytes)))?;
        } else {
            let members =
                client.try_call(failover::LIST_MEMBERS, &ListMembersRequest {}).await.unwrap_or_default().members;
            let faults =
                members.iter().filter(|member| !member.error.is_empty()).map(|it| ("Warning", describe_fault(it)));
            terminal::pairs(Vec::from_iter(overview(&status).into_iter().chain(faults)))?;
        }
        Ok(())
    }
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
    let store = status.store.clone().unwrap_or_default();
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
    match &*store.error {
        "" => rows.push(("Store", store.location)),
        error => rows.push(("Store", format!("{} is FAILING, so writes wait: {error}", store.location))),
    }
    let silent = text::count(poller.silent_nodes as usize, "node");
    if poller.deaths_slowed {
        let warning = format!(
            "much of the fleet went silent, and {silent} failed the latest poll; \
             the network may be at fault, so deaths are slowed"
        );
        rows.push(("Warning", warning));
    } else if poller.silent_nodes > 0 {
        rows.push(("Warning", format!("{silent} failed the latest poll")));
    }
    rows
}

fn describe_fault(member: &GcsMember) -> String {
    let state = match member.role() {
        MemberRole::Unreachable => "is unreachable",
        MemberRole::Learner => "has no vote",
        _ => "is sick",
    };
    format!("member {} {state}: {}", member.address, member.error)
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
