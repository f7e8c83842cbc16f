//! `muster usage`.

use muster_common::resources;
use muster_proto::v1::*;

use super::Format;
use super::period::Period;
use crate::client::Client;
use crate::terminal::{self, Table};

/// Show the CPU, memory and GPU time that each owner's runs were granted, and what they used
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  muster usage\n  muster usage --since 2027-01-01 --until 2027-02-01 --json\n\nA period counts in whole days, in UTC."
)]
pub struct Usage {
    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    period: Period,
}

impl Usage {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        if self.period.is_given() {
            client.require_0_3().await?;
        }
        let [since_at_ms, until_at_ms] = [self.period.since, self.period.until].map(Option::unwrap_or_default);
        let owners = client.call(runs::GET_USAGE, &GetUsageRequest { since_at_ms, until_at_ms }).await?.owners;
        if self.format.json {
            return Ok(terminal::json(&owners)?);
        }
        let headings =
            ["OWNER", "CPU HOURS", "USED", "GiB HOURS", "USED", "GPU HOURS", "USED", "RECENT SHARE", "HOLDS NOW"];
        Ok(Table::new(headings).sparing(&["RECENT SHARE", "HOLDS NOW"]).print(owners.iter().map(row))?)
    }
}

fn row(usage: &OwnerUsage) -> [String; 9] {
    let hours = |seconds: f64| format!("{:.3}", seconds / 3600.0);
    [
        if usage.owner.is_empty() { "(none)".into() } else { usage.owner.clone() },
        hours(usage.cpu_seconds),
        hours(usage.used_cpu_seconds),
        hours(usage.memory_byte_seconds / f64::from(1 << 30)),
        hours(usage.used_memory_byte_seconds / f64::from(1 << 30)),
        hours(usage.gpu_seconds),
        hours(usage.used_gpu_seconds),
        format!("{:.1}%", usage.recent_share * 100.0),
        if usage.held.is_empty() { String::new() } else { resources::describe(&usage.held) },
    ]
}
