//! What a large, busy cluster asks of one GCS.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;
use muster_common::resources::CPU;
use muster_proto::v1::{Array, RunSpec};

use super::{Fleet, Gcs, array_of, placement, reporting};
use crate::report::{Report, Target, quantile};
use crate::server::Stopwatch;
use crate::{Progress, until};

const WAITING: usize = 10_000_000;
/// More than half of a simulated node, so that each node gets one such run.
const CPUS_TAKEN: f64 = 17.0;
const CPUS_LEFT: f64 = 15.0;

/// Sweeps of millions of tasks, and a restart under a large fleet
#[derive(clap::Args)]
pub struct Busy {
    /// The fleet that the GCS restarts under; a tenth of it runs the sweep, and ten times it is run without sockets
    #[arg(long, default_value_t = 10_000, value_name = "N", value_parser = clap::value_parser!(u32).range(100..=100_000))]
    nodes: u32,
}

impl Busy {
    pub async fn run(self, program: &Path, report: &mut Report) -> anyhow::Result<()> {
        report.name_columns(["", "MUSTER"]);
        let nodes = self.nodes as usize;
        let progress = Progress::new(4);
        progress.begin("a sweep of tasks that end at once".into());
        sweep(program, nodes / 10, report).await?;
        progress.begin("ten million tasks wait".into());
        waiting(program, report).await?;
        progress.begin("a restart".into());
        restart(program, nodes, report).await?;
        progress.begin("a fleet without sockets".into());
        let load = format!("{} nodes without sockets, 1% taking a run each second", 10 * nodes);
        let upkeep = placement::upkeep(10 * nodes)?;
        report.add(&load, "cores", 1, upkeep.cores, Target::AtMost(0.5));
        report.add(&load, "longest turn, ms", 1, upkeep.longest_turn.as_secs_f64() * 1e3, Target::AtMost(10.0));
        Ok(())
    }
}

async fn sweep(program: &Path, nodes: usize, report: &mut Report) -> anyhow::Result<()> {
    let gcs = Gcs::start(program, &[]).await?;
    let mut fleet = Fleet::start(&gcs.server, nodes).await?;
    gcs.until_alive(nodes).await?;
    let tasks = 1000 * nodes;
    let stopwatch = Stopwatch::start(gcs.server.pid())?;
    gcs.until_succeeded(&gcs.submit(1, &array_of(tasks, vec!["work".into()])).await?[0]).await?;
    let load = format!("{nodes} nodes, {tasks} tasks that end at once");
    report.add(&load, "tasks a second", 1, tasks as f64 / stopwatch.seconds(), Target::AtLeast(20_000.0));
    report.add(&load, "GCS CPU a task, µs", 1, stopwatch.cpu_seconds()? * 1e6 / tasks as f64, Target::None);
    let ran = fleet.tasks_ended().await?;
    ensure!(ran == tasks as u64, "the nodes ran {ran} tasks, not {tasks}");
    Ok(())
}

async fn waiting(program: &Path, report: &mut Report) -> anyhow::Result<()> {
    let of_indexes = array_of(WAITING, vec!["work".into()]);
    let lines = String::from_iter((0..WAITING).map(|task| format!("{task}\n")));
    let of_lines = RunSpec { array: Some(Array { lines, ..Array::default() }), ..of_indexes.clone() };
    let loads = [
        ("ten million tasks wait", of_indexes, [Target::AtMost(1.0), Target::AtMost(100.0)]),
        ("ten million tasks wait, from 75 MiB of lines", of_lines, [Target::None; 2]),
    ];
    for (load, spec, [time, memory]) in loads {
        let gcs = Gcs::start(program, &[]).await?;
        let (empty, start) = (gcs.server.resident_mib()?, Instant::now());
        let pending = gcs.submit(1, &spec).await?[0].tasks["pending"];
        ensure!(pending == WAITING as u64, "{pending} tasks wait");
        report.add(load, "seconds to submit", 1, start.elapsed().as_secs_f64(), time);
        report.add(load, "more GCS memory, MiB", 1, gcs.server.resident_mib()? - empty, memory);
    }
    Ok(())
}

async fn restart(program: &Path, nodes: usize, report: &mut Report) -> anyhow::Result<()> {
    let mut gcs = Gcs::start(program, &[]).await?;
    let mut fleet = Fleet::start_with_tls(&gcs.server, nodes).await?;
    gcs.until_alive(nodes).await?;
    let resources = [(CPU.into(), CPUS_TAKEN)].into();
    gcs.submit(nodes, &RunSpec { command: vec!["work".into()], resources, ..RunSpec::default() }).await?;
    until("every run has started", async || Ok(gcs.status().await?.runs["running"] == nodes as u64)).await?;
    tokio::time::sleep(Duration::from_secs(3)).await;

    let start = Instant::now();
    gcs.server.restart().await?;
    until("the GCS serves", async || Ok(gcs.status().await.is_ok())).await?;
    let mut latencies = Vec::new();
    while gcs.status().await?.poller.unwrap_or_default().unheard_nodes > 0 {
        ensure!(start.elapsed() < Duration::from_secs(120), "the GCS has not heard from every node");
        latencies.extend(reporting::probe(&gcs, Duration::from_millis(200)).await?);
    }
    let load = format!("{nodes} nodes with TLS and a run each, after kill -9");
    report.add(&load, "seconds until all are current", 1, start.elapsed().as_secs_f64(), Target::AtMost(10.0));
    report.add(&load, "KV p99 meanwhile, ms", 1, quantile(&mut latencies, 0.99), Target::AtMost(50.0));
    gcs.check_view(&mut fleet, 0).await?;
    let status = gcs.status().await?;
    ensure!(
        (status.runs["running"], status.available[CPU]) == (nodes as u64, CPUS_LEFT * nodes as f64),
        "a run was lost"
    );
    Ok(())
}
