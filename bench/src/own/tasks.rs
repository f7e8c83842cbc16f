//! Short tasks on one real raylet, beside HyperQueue, Slurm and `xargs -P`, which has no cluster to pay for.

use std::collections::HashSet;
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, ensure};
use muster_common::text;
use muster_proto::v1::RunSpec;
use tokio::process::Command;

use super::peer::{output_of, with_slurm};
use super::{Gcs, array_of};
use crate::Progress;
use crate::report::{Report, Target};

const PEER: &str = include_str!("../../hyperqueue_peer.py");
/// It is too slow for the whole of a load.
const MOST_FOR_SLURM: usize = 100;
/// Leaves a line that is the task's own, under any of them.
const SIGN: &str = "echo $0 $MUSTER_RUN_ID $MUSTER_TASK $HQ_JOB_ID $HQ_TASK_ID $SLURM_JOB_ID >> ran";

struct Load {
    name: &'static str,
    command: &'static [&'static str],
    slots: usize,
    tasks: usize,
    is_array: bool,
    of_peer: Target,
    of_floor: Target,
}

const TRUE: Load = Load {
    name: "/bin/true, 2 slots, separate runs",
    command: &["/bin/true"],
    slots: 2,
    tasks: 1500,
    is_array: false,
    of_peer: Target::TimesHigher(1.0),
    of_floor: Target::None,
};
const SLEEP: Load = Load {
    name: "sleep 0.25, 8 slots, separate runs",
    command: &["sleep", "0.25"],
    slots: 8,
    tasks: 160,
    of_floor: Target::TimesHigher(0.95),
    ..TRUE
};
const SIGNING: Load =
    Load { name: "sh and a file, 2 slots, separate runs", command: &["sh", "-c", SIGN], tasks: 800, ..TRUE };
const LOADS: [Load; 6] = [
    TRUE,
    Load {
        name: "/bin/true, 2 slots, one array",
        tasks: 4000,
        is_array: true,
        of_peer: Target::TimesHigher(2.0),
        of_floor: Target::TimesHigher(0.5),
        ..TRUE
    },
    SLEEP,
    Load { name: "sleep 0.25, 8 slots, one array", is_array: true, ..SLEEP },
    SIGNING,
    Load { name: "sh and a file, 2 slots, one array", tasks: 2000, is_array: true, ..SIGNING },
];

/// Short tasks on a real raylet, against HyperQueue, Slurm and xargs, in turns
#[derive(clap::Args)]
pub struct Tasks {
    /// A Python that has the package hyperqueue [default: leave HyperQueue out]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,

    /// Compare with Slurm too, which must be installed; it needs root
    #[arg(long)]
    slurm: bool,

    /// How many times each load is run on each
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,

    /// How many owners share each of Muster's loads; each has an array of their own, and runs as `owner-N` if there is such an account
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=160))]
    owners: u8,
}

impl Tasks {
    pub async fn run(self, gcs: &Path, report: &mut Report) -> anyhow::Result<()> {
        report.name_columns(["OTHER", "MUSTER"]);
        let progress = Progress::new(LOADS.len() * self.pairs as usize);
        for load in (0..self.pairs).flat_map(|_| &LOADS) {
            progress.begin(load.name.into());
            let ours = load.rate(async |directory| load.on_muster(gcs, self.owners.into(), directory).await).await?;
            let mut compare = |measure, theirs, target| {
                report.add(load.name, measure, 0, theirs, target);
                report.add(load.name, measure, 1, ours, target);
            };
            let floor = load.rate(async |directory| load.on_xargs(directory).await).await?;
            compare("tasks a second, beside xargs -P", floor, load.of_floor);
            if let Some(python) = &self.python {
                let peer = load.rate(async |directory| load.on_hyperqueue(python, directory).await).await?;
                compare("tasks a second, beside HyperQueue", peer, load.of_peer);
            }
            if self.slurm {
                let fewer = Load { tasks: load.tasks.min(MOST_FOR_SLURM), ..*load };
                let peer = fewer.rate(async |directory| fewer.on_slurm(directory).await).await?;
                compare("tasks a second, beside Slurm", peer, Target::TimesHigher(2.0));
            }
        }
        report
            .notes
            .push("Muster keeps each task's result and output. HyperQueue keeps no output and no journal.".into());
        Ok(())
    }
}

impl Load {
    /// `seconds` runs the load in a new directory.
    async fn rate(&self, seconds: impl AsyncFnOnce(&Path) -> anyhow::Result<f64>) -> anyhow::Result<f64> {
        let directory = tempfile::tempdir()?;
        // Where the owners have accounts, their tasks run as those.
        let signatures = directory.path().join("ran");
        File::create(&signatures)?.set_permissions(Permissions::from_mode(0o666))?;
        std::fs::set_permissions(directory.path(), Permissions::from_mode(0o711))?;
        let seconds = seconds(directory.path()).await?;
        if self.command.contains(&SIGN) {
            let signatures = std::fs::read_to_string(signatures)?;
            let (runs, distinct) = (signatures.lines().count(), HashSet::<&str>::from_iter(signatures.lines()).len());
            ensure!([runs, distinct] == [self.tasks; 2], "{distinct} of {} tasks ran, {runs} times in all", self.tasks);
        }
        Ok(self.tasks as f64 / seconds)
    }

    async fn on_muster(&self, program: &Path, owners: usize, directory: &Path) -> anyhow::Result<f64> {
        let gcs = Gcs::start_on_defaults(program).await?;
        let _raylet = gcs.add_raylet(program, self.slots).await?;

        let command = Vec::from_iter(self.command.iter().map(|word| word.to_string()));
        let spec = |index: usize| {
            let work = match self.is_array {
                true => array_of((self.tasks + index) / owners, command.clone()),
                false => RunSpec { command: command.clone(), ..RunSpec::default() },
            };
            RunSpec { owner: format!("owner-{}", index % owners), cwd: directory.display().to_string(), ..work }
        };
        let start = Instant::now();
        let runs = gcs.submit_each((0..if self.is_array { owners } else { self.tasks }).map(spec)).await?;
        // Each owner's last ends last, give or take a few.
        let mut succeeded = 0;
        for run in runs.iter().rev().take(owners + 64) {
            succeeded += gcs.until_succeeded(run).await?.tasks.get("succeeded").unwrap_or(&0);
        }
        let seconds = start.elapsed().as_secs_f64();
        if !self.is_array {
            succeeded = gcs.status().await?.runs["succeeded"] - 1;
        }
        ensure!(succeeded == self.tasks as u64, "{succeeded} of {} tasks succeeded", self.tasks);
        Ok(seconds)
    }

    async fn on_xargs(&self, directory: &Path) -> anyhow::Result<f64> {
        // Each task gets its number as an argument. To `sleep` it must be 0.
        let number = |task| if self.command[0] == "sleep" { "0\n".into() } else { format!("{task}\n") };
        let input = directory.join("input");
        std::fs::write(&input, String::from_iter((0..self.tasks).map(number)))?;
        let mut xargs = Command::new("xargs");
        xargs.args(["-n1", "-P", &self.slots.to_string()]).args(self.command).stdin(File::open(input)?);
        let start = Instant::now();
        output_of(xargs, directory).await?;
        Ok(start.elapsed().as_secs_f64())
    }

    async fn on_slurm(&self, directory: &Path) -> anyhow::Result<f64> {
        let command = text::quoted(&Vec::from_iter(self.command.iter().map(|word| word.to_string())));
        std::fs::write(directory.join("job"), format!("#!/bin/sh\nexec {command}\n"))?;
        let (sbatch, tasks) = ("sbatch --quiet --output /dev/null", self.tasks);
        let submit = match self.is_array {
            true => format!("{sbatch} --array 1-{tasks} job"),
            false => format!("for _ in $(seq {tasks}); do {sbatch} job; done"),
        };
        let script =
            format!("date +%s.%N; {submit}; while squeue --noheader | grep -q .; do sleep 0.1; done; date +%s.%N");
        let times = with_slurm(self.slots, &script, directory).await?;
        let (start, end) = times.trim().split_once('\n').context("Slurm's times are missing")?;
        Ok(end.parse::<f64>()? - start.parse::<f64>()?)
    }

    async fn on_hyperqueue(&self, python: &Path, directory: &Path) -> anyhow::Result<f64> {
        let is_a_path = python.components().count() > 1;
        let mut peer = Command::new(if is_a_path { std::path::absolute(python)? } else { python.into() });
        peer.args(["-c", PEER, &self.slots.to_string(), &self.tasks.to_string()]).stdin(Stdio::null());
        peer.arg(if self.is_array { "array" } else { "separate" }).args(self.command);
        let output = output_of(peer, directory).await.context("HyperQueue failed")?;
        Ok(output.lines().last().unwrap_or_default().parse()?)
    }
}
