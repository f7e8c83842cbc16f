//! How soon work runs again after a preemption, or after a gang's failure. Commands note the times themselves.

use std::path::Path;

use anyhow::{Context, ensure};
use muster_proto::v1::{Cause, RunSpec, Strategy};

use super::peer::with_slurm;
use super::{Gcs, placement};
use crate::report::{Report, Target};
use crate::{Progress, until};

const VICTIM: &str = "#!/bin/sh
[ -e started ] && exec date +%s.%N >restarted
trap 'date +%s.%N >exited; exit' TERM
touch started; sleep 600 & wait";
const URGENT: &str = "#!/bin/sh
date +%s.%N >urgent; sleep 1; date +%s.%N >done";
const ON_SLURM: &str = "sbatch --quiet --requeue victim.sh; until [ -e started ]; do sleep 0.1; done
sbatch --quiet --partition urgent urgent.sh; until [ -s restarted ]; do sleep 0.1; done";

const GANG_NODES: usize = 8;
const RANKS: usize = 64;
/// Rank 1 fails once all have started.
const RANK: &str = r#"[ $MUSTER_ATTEMPT = 1 ] && exec date +%s.%N >>restarted
trap 'date +%s.%N >>exited; exit' TERM
echo >>started
[ $RANK = 1 ] && until [ $(wc -l <started) = $WORLD_SIZE ] && sleep 1 && exit 1; do sleep 0.1; done
sleep 600 & wait"#;
const BUSY_NODES: usize = 10_000;

/// Preemption against Slurm's, a gang's restart, and choosing victims in a large fleet
#[derive(clap::Args)]
pub struct Interruptions {
    /// Compare with Slurm, which must be installed; it needs root
    #[arg(long)]
    slurm: bool,

    /// How many times each load is run on each
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,
}

impl Interruptions {
    pub async fn run(self, gcs: &Path, report: &mut Report) -> anyhow::Result<()> {
        report.name_columns(["SLURM", "MUSTER"]);
        let progress = Progress::new(2 * self.pairs as usize + 1);
        for _ in 0..self.pairs {
            progress.begin("preemption".into());
            for column in usize::from(!self.slurm)..2 {
                let directory = tempfile::tempdir()?;
                let directory = directory.path();
                std::fs::write(directory.join("victim.sh"), VICTIM)?;
                std::fs::write(directory.join("urgent.sh"), URGENT)?;
                if column == 0 {
                    with_slurm(1, ON_SLURM, directory).await.map(drop)?
                } else {
                    preempt(gcs, directory).await?
                }
                for (measure, from, to) in [
                    ("seconds from the victim's exit to the urgent run's start", "exited", "urgent"),
                    ("seconds from that one's end to the victim's start", "done", "restarted"),
                ] {
                    report.add("one slot", measure, column, between(from, to, directory)?, Target::AtMost(0.1));
                }
            }
            progress.begin("a gang's restart".into());
            let measure = "seconds from the last exit to the last start";
            report.add("64 ranks on 8 raylets, one fails", measure, 1, restart_a_gang(gcs).await?, Target::AtMost(1.0));
        }
        progress.begin("a large fleet".into());
        for (load, cost) in tokio::task::spawn_blocking(|| placement::preemptions(BUSY_NODES)).await?? {
            report.add(load, "ms in the longest turn", 1, cost.longest_turn.as_secs_f64() * 1e3, Target::AtMost(10.0));
            report.add(load, "ms in all turns", 1, cost.spent.as_secs_f64() * 1e3, Target::None);
        }
        Ok(())
    }
}

fn shell(arguments: &[&str], directory: &Path) -> RunSpec {
    let command = ["sh"].iter().chain(arguments).map(|word| word.to_string()).collect();
    RunSpec { command, cwd: directory.display().to_string(), ..RunSpec::default() }
}

async fn preempt(program: &Path, directory: &Path) -> anyhow::Result<()> {
    let gcs = Gcs::start_on_defaults(program).await?;
    let _raylet = gcs.add_raylet(program, 1).await?;
    let victim = gcs.submit(1, &RunSpec { preemptible: true, ..shell(&["victim.sh"], directory) }).await?;
    until("the victim has started", async || Ok(directory.join("started").exists())).await?;
    gcs.submit(1, &RunSpec { priority: 1, ..shell(&["urgent.sh"], directory) }).await?;
    ensure!(gcs.until_succeeded(&victim[0]).await?.preemptions == 1, "it was not preempted once");
    Ok(())
}

async fn restart_a_gang(program: &Path) -> anyhow::Result<f64> {
    let (gcs, directory, mut raylets) = (Gcs::start_on_defaults(program).await?, tempfile::tempdir()?, Vec::new());
    for _ in 0..GANG_NODES {
        raylets.push(gcs.add_raylet(program, RANKS / GANG_NODES).await?);
    }
    let spec = RunSpec {
        replicas: Some(RANKS as u32),
        strategy: Strategy::Pack.into(),
        retries: 1,
        retry_on: vec![Cause::Failure.into()],
        ..shell(&["-c", RANK], directory.path())
    };
    ensure!(gcs.until_succeeded(&gcs.submit(1, &spec).await?[0]).await?.attempt == 1, "it was not restarted once");
    between("exited", "restarted", directory.path())
}

/// In seconds, between the latest of the times in each of two files.
fn between(from: &str, to: &str, directory: &Path) -> anyhow::Result<f64> {
    let latest = |file| {
        let times =
            std::fs::read_to_string(directory.join(file)).with_context(|| format!("no time was noted in {file}"))?;
        times.lines().try_fold(0.0, |latest, time| anyhow::Ok(time.parse::<f64>()?.max(latest)))
    };
    Ok(latest(to)? - latest(from)?)
}
