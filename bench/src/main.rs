//! `muster-bench`, which `muster bench` starts. Each benchmark starts real servers as processes of their own, drives them
//! over loopback with simulated nodes that speak the real protocols, and fails unless the answers were right.
//! docs/performance.md has the figures.

mod failover;
mod own;
mod ray;
mod report;
mod server;

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use muster::commands::{bench, installed_program};
use muster::terminal;
use muster_common::process;

use self::report::Report;

/// Measure the GCS under simulated fleets, on loopback
#[derive(clap::Args)]
#[command(after_help = bench::EXAMPLES)]
struct Flags {
    #[command(subcommand)]
    scenario: Scenario,

    /// Print JSON, with every sample
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Scenario {
    Tasks(own::Tasks),
    Busy(own::Busy),
    Interruptions(own::Interruptions),
    Reporting(own::Reporting),
    Scale(own::Scale),
    Soak(own::Soak),
    Failover(failover::Failover),
    Ray(ray::SideBySide),
    /// A process full of simulated raylets, which the other scenarios start
    #[command(hide = true)]
    Fleet,
}

fn main() -> ExitCode {
    muster::start(|arguments| {
        muster::block_on(1, run(bench::parse_flags(arguments)?))??;
        Ok(0)
    })
}

async fn run(Flags { scenario, json }: Flags) -> anyhow::Result<()> {
    process::raise_descriptor_limit();
    let gcs = installed_program("gcs")?;
    let mut report = Report::default();
    let outcome = tokio::select! {
        outcome = scenario.run(&gcs, &mut report) => outcome,
        // Dropping the scenario ends the processes that it started.
        _ = process::stop_signal() => Err(anyhow::anyhow!("interrupted")),
    };
    // What was measured before a failure may have taken an hour.
    if !report.is_empty() {
        print(&report, json)?;
    }
    outcome
}

fn print(report: &Report, json: bool) -> std::io::Result<()> {
    if json {
        return terminal::json(report);
    }
    terminal::table(report.headings(), report.cells())?;
    report.notes.iter().try_for_each(terminal::line)
}

impl Scenario {
    /// `gcs` is Muster's binary.
    async fn run(self, gcs: &Path, report: &mut Report) -> anyhow::Result<()> {
        match self {
            Self::Tasks(scenario) => scenario.run(gcs, report).await,
            Self::Busy(scenario) => scenario.run(gcs, report).await,
            Self::Interruptions(scenario) => scenario.run(gcs, report).await,
            Self::Reporting(scenario) => scenario.run(gcs, report).await,
            Self::Scale(scenario) => scenario.run(gcs, report).await,
            Self::Soak(scenario) => scenario.run(gcs, report).await,
            Self::Failover(scenario) => scenario.run(gcs, report).await,
            Self::Ray(scenario) => scenario.run(gcs, report).await,
            Self::Fleet => own::serve_fleet().await,
        }
    }
}

/// A bar on a terminal, and a line for each step elsewhere.
struct Progress(ProgressBar);

impl Progress {
    fn new(steps: usize) -> Self {
        let style = ProgressStyle::with_template("{elapsed_precise} {bar:24} {pos}/{len} {msg}")
            .expect("the template is valid");
        Self(ProgressBar::new(steps as u64).with_style(style))
    }

    fn begin(&self, step: String) {
        self.0.inc(1);
        self.0.enable_steady_tick(Duration::from_secs(1));
        if self.0.is_hidden() {
            eprintln!("{}/{} {step}", self.0.position(), self.0.length().unwrap_or_default());
        }
        self.0.set_message(step);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Waits for `what` to come true.
async fn until(what: &str, mut is_so: impl AsyncFnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(300);
    let start = Instant::now();
    while !is_so().await? {
        anyhow::ensure!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
