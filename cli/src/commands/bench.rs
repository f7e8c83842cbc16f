//! `muster bench`.

use muster_bench::Scenario;
use muster_common::process;

use crate::terminal;

/// Measure the GCS under simulated fleets, on loopback
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  muster bench tasks --python .venv/bin/python\n  muster bench reporting\n  muster bench ray --python .venv/bin/python --only kv,sync"
)]
pub struct Bench {
    #[command(subcommand)]
    scenario: Scenario,

    /// Print JSON, with every sample
    #[arg(long, global = true)]
    json: bool,
}

impl Bench {
    pub async fn run(self) -> anyhow::Result<()> {
        process::raise_descriptor_limit();
        let gcs = super::gcs_binary()?;
        let report = tokio::select! {
            report = self.scenario.run(&gcs) => report?,
            // Dropping the scenario ends the processes that it started.
            _ = process::stop_signal() => anyhow::bail!("interrupted"),
        };
        let Some(report) = report else { return Ok(()) };
        if self.json {
            return Ok(terminal::json(&report)?);
        }
        terminal::table(report.headings(), report.cells())?;
        Ok(report.notes.iter().try_for_each(terminal::line)?)
    }
}
