//! `muster usage`.

use muster_common::resources;
use muster_proto::v1::*;

use super::Format;
use crate::client::Client;
use crate::terminal;

/// Show the CPU, memory and GPU time that each owner's runs have been granted
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster usage\n  muster usage --json")]
pub struct Usage {
    #[command(flatten)]
    format: Format,
}

impl Usage {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let owners = client.call(runs::GET_USAGE, &GetUsageRequest {}).await?.owners;
        if self.format.json {
            return Ok(terminal::json(&owners)?);
        }
        let headings = ["OWNER", "CPU HOURS", "GiB HOURS", "GPU HOURS", "RECENT SHARE", "HOLDS NOW"];
        Ok(terminal::table(headings, owners.iter().map(row))?)
    }
}

fn row(usage: &OwnerUsage) -> [String; 6] {
    let hours = |seconds: f64| format!("{:.3}", seconds / 3600.0);
    [
        if usage.owner.is_empty() { "(none)".into() } else { usage.owner.clone() },
        hours(usage.cpu_seconds),
        hours(usage.memory_byte_seconds / f64::from(1 << 30)),
        hours(usage.gpu_seconds),
        format!("{:.1}%", usage.recent_share * 100.0),
        if usage.held.is_empty() { String::new() } else { resources::describe(&usage.held) },
    ]
}
