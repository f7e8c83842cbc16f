//! `muster why`.

use std::time::Duration;

use muster_common::resources::{self};
use muster_common::text;
use muster_proto::v1::*;

use super::Format;
use crate::client::Client;
use crate::terminal::{self, line, short};

/// Say why a run, or a job, actor or placement group of Ray's, is not running
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster why 3f2a\n  muster why my-actor\n  muster why 01000000")]
pub struct Why {
    /// An id, the start of it, or a name
    #[arg(value_name = "RUN")]
    id: String,

    #[command(flatten)]
    format: Format,
}

impl Why {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let why = client.call(cluster::EXPLAIN, &ExplainRequest { id: self.id }).await?;
        if self.format.json {
            return Ok(terminal::json(&why)?);
        }
        line(format_args!("{} {}: {}", why.subject, short(&why.id), why.summary))?;
        for part in &why.parts {
            line(format_args!("  {}: {}", format!("{} {}", part.subject, short(&part.id)).trim_end(), part.summary))?;
        }
        if why.parts.is_empty() && matches!(why.verdict(), Verdict::Busy | Verdict::Never) {
            terminal::pairs(details(&why).into_iter().map(|(name, text)| (format!("  {name}"), text)))?;
        }
        Ok(())
    }
}

fn details(why: &Explanation) -> Vec<(String, String)> {
    let mut rows = Vec::new();
    if why.place > 0 && why.verdict() != Verdict::Never {
        rows.push(("place in line".into(), why.place.to_string()));
    }
    if why.starts_by_at_ms > 0 {
        rows.push(("starts by".into(), terminal::timestamp(why.starts_by_at_ms)));
    }
    for (reason, count) in &why.nodes_by_reason {
        let reason = match &**reason {
            "resource" => "busy or too small",
            "held" => "reserved",
            "label" => "other labels",
            plain => plain,
        };
        rows.push((reason.replace('_', " "), text::count(*count as usize, "node")));
    }
    if let Some(NearestMiss { node_id, node_name, free }) = &why.nearest_miss {
        let free = resources::describe(free);
        rows.push(("nearest miss".into(), format!("{node_name} ({}), with {free} free", short(node_id))));
    }
    let age = text::span(Duration::from_millis(why.report_age_ms));
    rows.push(("reports".into(), format!("at most {age} old")));
    rows
}
