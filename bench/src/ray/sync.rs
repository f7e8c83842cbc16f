//! Fleets that join, idle, and keep changing.

use std::time::{Duration, Instant};

use super::Trial;
use super::actors::add_job;
use super::raylet::{Fleet, Machine, REPORT_PERIOD};
use super::view_checker::Staleness;
use crate::report::{Target, quantile};
use crate::server::Stopwatch;

const WARM_UP: Duration = Duration::from_secs(2);
/// Each hosts a driver. As many of the others are timed too.
const DECIDING: usize = 10;
/// Health checks begin five seconds after a node has joined.
const FIRST_HEALTH_CHECK: Duration = Duration::from_secs(6);

pub async fn busy_fleet(mut trial: Trial<'_>, size: usize) -> anyhow::Result<()> {
    let server = trial.start(false).await?;
    let load = format!("{size} nodes, each changing every 100 ms");
    let mut fleet = Fleet::join(&server, size, Machine::PLAIN).await?;
    let observers = Vec::from_iter((0..size).step_by(size.div_ceil(2 * DECIDING)));
    for index in observers.iter().step_by(2) {
        let driver = fleet.shared.schedulers.lock().new_worker(*index);
        add_job(&server.connect(), driver).await?;
    }
    keep_changing(&fleet, size, WARM_UP).await?;
    let timing = observers.iter().map(|index| (*index, Staleness { since: Instant::now(), ms: Vec::new() }));
    fleet.shared.schedulers.lock().checker.observers = timing.collect();
    let stopwatch = Stopwatch::start(server.pid())?;
    let generator = Stopwatch::start(std::process::id())?;
    let changes = keep_changing(&fleet, size, trial.duration).await?;
    let (cores, rate) = (stopwatch.cores()?, changes as f64 / stopwatch.seconds());
    let resident = server.resident_mib()?;
    trial.note_if_limited(&load, generator.cores()?);
    fleet.until_in_step().await?;

    let timed = std::mem::take(&mut fleet.shared.schedulers.lock().checker.observers);
    let [mut deciding, mut others] =
        [0, 1].map(|first| Vec::from_iter(timed.values().skip(first).step_by(2).flat_map(|it| &it.ms).copied()));
    let [cpu, freshness, memory] = match size {
        100 => [Target::TimesLower(5.0), Target::Within(1.0), Target::None],
        500 => [Target::TimesLower(2.0), Target::TimesLower(4.0), Target::TimesLower(3.0)],
        2500 => [Target::AtMost(1.0), Target::AtMost(300.0), Target::None],
        _ => [Target::None; 3],
    };
    trial.add(&load, "changes made a second", rate, Target::None);
    trial.add(&load, "CPU, cores", cores, cpu);
    trial.add(&load, "staleness p99, ms", quantile(&mut deciding, 0.99), freshness);
    trial.add(&load, "stalest without a driver, ms", quantile(&mut others, 1.0), Target::AtMost(10_000.0));
    trial.add(&load, "memory, MiB", resident, memory);
    Ok(())
}

pub async fn joining_fleet(mut trial: Trial<'_>, size: usize) -> anyhow::Result<()> {
    let server = trial.start(false).await?;
    let load = format!("{size} nodes join, 32 at a time");
    let stopwatch = Stopwatch::start(server.pid())?;
    let generator = Stopwatch::start(std::process::id())?;
    let mut fleet = Fleet::join(&server, size, Machine::PLAIN).await?;
    trial.add(&load, "CPU, seconds", stopwatch.cpu_seconds()?, Target::TimesLower(5.0));
    trial.add(&load, "until all hold all, seconds", stopwatch.seconds(), Target::None);
    trial.note_if_limited(&load, generator.cores()?);

    tokio::time::sleep(FIRST_HEALTH_CHECK).await;
    let stopwatch = Stopwatch::start(server.pid())?;
    let load = format!("those {size}, idle");
    tokio::time::sleep(trial.duration).await;
    trial.add(&load, "CPU, cores", stopwatch.cores()?, Target::TimesLower(2.5));
    trial.add(&load, "memory, MiB", server.resident_mib()?, Target::TimesLower(3.0));
    fleet.until_in_step().await
}

/// The nodes change in turn, evenly spread over the period. Returns how many changes there was time to make.
async fn keep_changing(fleet: &Fleet, size: usize, duration: Duration) -> anyhow::Result<usize> {
    let start = Instant::now();
    let (mut passed, mut made) = (0, 0);
    while start.elapsed() < duration {
        tokio::time::sleep(Duration::from_micros(1)).await;
        let due = (start.elapsed().div_duration_f64(REPORT_PERIOD) * size as f64) as usize;
        for turn in passed.max(due.saturating_sub(size))..due {
            let free = (1 + turn / size % 31) as f64;
            fleet.shared.schedulers.lock().nodes[turn % size].available.insert("CPU".into(), free);
            fleet.shared.report(turn % size)?;
            made += 1;
        }
        passed = due;
    }
    Ok(made)
}
