//! Fleets that join, idle, and keep changing.

use std::time::{Duration, Instant};

use super::Trial;
use super::raylet::Fleet;
use crate::report::{Target, quantile};
use crate::server::Stopwatch;

const CHANGE_PERIOD: Duration = Duration::from_millis(100);
const WARM_UP: Duration = Duration::from_secs(2);
const JOINING: usize = 1000;
/// Health checks begin five seconds after a node has joined.
const FIRST_HEALTH_CHECK: Duration = Duration::from_secs(6);

pub async fn busy_fleet(mut trial: Trial<'_>, size: usize) -> anyhow::Result<()> {
    let server = trial.start(false).await?;
    let load = format!("{size} nodes, each changing every 100 ms");
    let mut fleet = Fleet::join(&server, size, |_, _| ()).await?;
    keep_changing(&mut fleet, WARM_UP).await?;
    fleet.checker.lock().staleness = Some((Instant::now(), Vec::new()));
    let stopwatch = Stopwatch::start(server.pid())?;
    let generator = Stopwatch::start(std::process::id())?;
    keep_changing(&mut fleet, trial.duration).await?;
    let cores = stopwatch.cores()?;
    let resident = server.resident_mib()?;
    trial.note_if_limited(&load, generator.cores()?);
    fleet.until_in_step().await?;

    let (_, mut staleness) = fleet.checker.lock().staleness.take().unwrap_or((Instant::now(), Vec::new()));
    let [cpu, freshness, memory] = match size {
        100 => [Target::TimesLower(4.0), Target::Within(1.5), Target::None],
        500 => [Target::TimesLower(2.0), Target::TimesLower(4.0), Target::TimesLower(3.0)],
        _ => [Target::None; 3],
    };
    trial.add(&load, "CPU, cores", cores, cpu);
    trial.add(&load, "staleness p99, ms", quantile(&mut staleness, 0.99), freshness);
    trial.add(&load, "memory, MiB", resident, memory);
    Ok(())
}

pub async fn joining_fleet(mut trial: Trial<'_>) -> anyhow::Result<()> {
    let server = trial.start(false).await?;
    let load = format!("{JOINING} nodes join, 32 at a time");
    let stopwatch = Stopwatch::start(server.pid())?;
    let generator = Stopwatch::start(std::process::id())?;
    let mut fleet = Fleet::join(&server, JOINING, |_, _| ()).await?;
    trial.add(&load, "CPU, seconds", stopwatch.cpu_seconds()?, Target::TimesLower(5.0));
    trial.add(&load, "until all hold all, seconds", stopwatch.seconds(), Target::None);
    trial.note_if_limited(&load, generator.cores()?);

    tokio::time::sleep(FIRST_HEALTH_CHECK).await;
    let stopwatch = Stopwatch::start(server.pid())?;
    let load = format!("those {JOINING}, idle");
    tokio::time::sleep(trial.duration).await;
    trial.add(&load, "CPU, cores", stopwatch.cores()?, Target::TimesLower(2.5));
    trial.add(&load, "memory, MiB", server.resident_mib()?, Target::TimesLower(3.0));
    fleet.until_in_step().await
}

/// The nodes change in turn, evenly spread over the period.
async fn keep_changing(Fleet { raylets, checker, .. }: &mut Fleet, duration: Duration) -> anyhow::Result<()> {
    let start = Instant::now();
    let size = raylets.len();
    let mut made = 0;
    while start.elapsed() < duration {
        tokio::time::sleep(Duration::from_micros(1)).await;
        let due = (start.elapsed().div_duration_f64(CHANGE_PERIOD) * size as f64) as usize;
        (made.max(due.saturating_sub(size))..due).try_for_each(|turn| raylets[turn % size].change(checker))?;
        made = due;
    }
    Ok(())
}
