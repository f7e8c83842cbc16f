//! `muster doctor`: what goes wrong when a cluster is set up, and how to mend it.

mod cluster;
mod machine;
mod probe;

use std::collections::BTreeMap;

use muster_common::discovery::Discovery;
use serde::Serialize;

use super::Format;
use crate::terminal;

const HELP: &str = "\
Examples:
  muster doctor
  muster doctor gpu-7 gpu-8

It checks this machine, and then the cluster if it finds one. There it runs a short command as you, named `doctor`, on up
to 64 nodes. It exits with 1 if a check fails.";

const MOST_NAMED: usize = 5;

/// Check this machine and the cluster: ports, clocks, cgroups, accounts, the shared directory, GPUs and versions
#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Doctor {
    /// Check only these nodes
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,

    #[command(flatten)]
    format: Format,
}

impl Doctor {
    pub async fn run(self, discovery: &Discovery) -> anyhow::Result<u8> {
        let mut findings = machine::check();
        findings.extend(cluster::check(discovery, &self.nodes).await?);
        if self.format.json {
            terminal::json(&findings)?;
        } else {
            terminal::table(["CHECK", "RESULT", "WHERE", "DETAILS"], rows(&findings))?;
        }
        Ok(findings.iter().any(|finding| finding.result == Verdict::Failed).into())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Failed,
    /// Commands run, but with less than they could have.
    Warning,
    Ok,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    result: Verdict,
    /// This machine, the GCS, or a node or member by its name.
    place: String,
    detail: String,
    /// Empty if there is nothing to mend.
    advice: String,
}

/// One check in one place.
#[derive(Clone, Copy)]
struct Check<'a>(&'static str, &'a str);

impl Check<'_> {
    fn ok(self, detail: impl Into<String>) -> Finding {
        self.found(Verdict::Ok, detail.into(), "")
    }

    fn warning(self, detail: impl Into<String>, advice: &str) -> Finding {
        self.found(Verdict::Warning, detail.into(), advice)
    }

    fn failed(self, detail: impl Into<String>, advice: &str) -> Finding {
        self.found(Verdict::Failed, detail.into(), advice)
    }

    fn found(self, result: Verdict, detail: String, advice: &str) -> Finding {
        Finding { check: self.0, result, place: self.1.into(), detail, advice: advice.into() }
    }
}

/// Places with the same finding share a row. The worst come first.
fn rows(findings: &[Finding]) -> impl Iterator<Item = [String; 4]> {
    let mut alike = BTreeMap::<_, Vec<&str>>::new();
    for Finding { check, result, place, detail, advice } in findings {
        alike.entry((*result, *check, detail, advice)).or_default().push(place);
    }
    alike.into_iter().map(|((result, check, detail, advice), places)| {
        let result = match result {
            Verdict::Failed => "failed",
            Verdict::Warning => "warning",
            Verdict::Ok => "ok",
        };
        let places = match places.split_at_checked(MOST_NAMED) {
            Some((named, more @ [_, ..])) => format!("{} and {} more", named.join(", "), more.len()),
            _ => places.join(", "),
        };
        let details = if advice.is_empty() { detail.clone() } else { format!("{detail}. {advice}") };
        [check.into(), result.into(), places, details]
    })
}
