//! `muster ray`.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use muster_common::discovery::Discovery;
use muster_common::text;
use muster_ray::Release;
use muster_ray::install::Installation;
use muster_ray::restart::Restarted;
use muster_ray::running::{RunningGcs, Storage};
use serde_json::json;

use super::ray_run::RayRun;
use super::{Receipt, follow};
use crate::terminal::{self, line, note};
use crate::{Failure, Outcome};

const EXAMPLES: &str = "\
Examples:
  muster ray run --nodes 2:16 --gpus 8 -- python train.py
  muster ray install
  muster ray restart
  muster ray status --python .venv/bin/python";

/// Run a Ray cluster, or put Muster's GCS in the place of Ray's gcs_server
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Ray {
    #[command(subcommand)]
    action: Action,

    /// The Python that has Ray [default: python3 for `run`; otherwise first the one that Muster was installed with]
    #[arg(long, global = true, value_name = "PATH")]
    python: Option<PathBuf>,

    #[command(flatten)]
    receipt: Receipt,
}

#[derive(clap::Subcommand)]
enum Action {
    Run(Box<RayRun>),
    /// Swap Muster's GCS in, keeping the original beside it
    Install,
    /// Put the original back
    Uninstall,
    /// Say which of the two is installed, and which is running
    Status,
    /// Replace this head's running GCS with the installed one, and keep the cluster
    Restart,
}

impl Ray {
    pub async fn run(self, discovery: &Discovery) -> Outcome {
        match self.action {
            Action::Run(run) => {
                // The command finds its Python on the caller's PATH, and the nodes must have the same Ray.
                let python = self.python.unwrap_or_else(|| "python3".into());
                let code = run.run(python, self.receipt, discovery);
                return code.await.map_err(|error| Failure { code: follow::OUR_FAULT, error });
            }
            Action::Restart => restart(discovery, self.receipt).await?,
            _ => self.switch()?,
        }
        Ok(0)
    }

    fn switch(self) -> anyhow::Result<()> {
        let beside = Some(std::env::current_exe()?.with_file_name("python3")).filter(|python| python.exists());
        let ray = Installation::of(&self.python.or(beside).unwrap_or_else(|| "python3".into()))?;
        let outcome = match self.action {
            Action::Install => {
                ray.install(&super::installed_program("gcs")?)?;
                "now starts Muster's GCS; `muster ray uninstall` undoes this"
            }
            Action::Uninstall if ray.uninstall()? => "starts its own gcs_server again",
            Action::Status if ray.has_muster()? => "starts Muster's GCS",
            _ => "starts its own gcs_server",
        };
        let running = RunningGcs::all();
        if self.receipt.json {
            return Ok(terminal::json(&json!({
                "version": ray.version,
                "is_supported": ray.version.parse::<Release>().is_ok(),
                "is_installed": ray.has_muster()?,
                "server": ray.server,
                "running": Vec::from_iter(running.iter().map(record)),
            }))?);
        }
        line(format_args!("Ray {} {outcome}.", ray.version))?;
        if let Err(refusal) = ray.version.parse::<Release>() {
            line(format_args!("Muster cannot be installed here: {refusal}."))?;
        }
        line(ray.server.display())?;
        if running.is_empty() && matches!(self.action, Action::Status) {
            line("No head of this user's is running on this machine.")?;
        }
        running.iter().try_for_each(describe)
    }
}

fn record(gcs: &RunningGcs) -> serde_json::Value {
    let storage = gcs.storage().ok().map(|storage| match storage {
        Storage::Memory => "memory",
        Storage::Directory => "directory",
        Storage::Redis => "redis",
    });
    json!({
        "address": gcs.address.to_string(),
        "pid": gcs.pid,
        "is_muster": gcs.is_muster,
        "is_current": gcs.is_current(),
        "storage": storage,
    })
}

fn describe(gcs: &RunningGcs) -> anyhow::Result<()> {
    let storage = match gcs.storage() {
        Ok(Storage::Memory) => ", with its state only in memory",
        Ok(Storage::Directory) => ", with its state in a directory",
        Ok(Storage::Redis) => ", with its state in Redis",
        Err(_) => "",
    };
    line(format_args!("{} is running at {}, as process {}{storage}.", name_of(gcs), gcs.address, gcs.pid))?;
    if let Err(mismatch) = gcs.check_ray_is_unchanged() {
        line(format_args!("  It cannot be switched: {mismatch}."))?;
    } else if !gcs.is_current() {
        line("  Another has been installed since it started. `muster ray restart` switches to that.")?;
    }
    Ok(())
}

fn name_of(gcs: &RunningGcs) -> &'static str {
    if gcs.is_muster { "Muster's GCS" } else { "Ray's own gcs_server" }
}

async fn restart(discovery: &Discovery, receipt: Receipt) -> anyhow::Result<()> {
    let mut running = RunningGcs::all();
    ensure!(!running.is_empty(), "no GCS of Ray's is running here: run this on the head, as the user that started it");
    if let Some(named) = &discovery.gcs {
        running.retain(|gcs| named.iter().any(|address| address.port() == gcs.address.port()));
        ensure!(!running.is_empty(), "no GCS of Ray's is running here at {named}: see `muster ray status`");
    }
    let [old] = &running[..] else { bail!("several heads are running here: choose one with --gcs") };
    // To stop halfway would leave the cluster without a GCS.
    let _is_ignored = muster_common::process::stop_signal();
    let was_watched = old.is_watched();
    let Restarted { pid, census } = old.restart().await?;
    if was_watched {
        note(format_args!("`ray start --block` does not know the new GCS: when you stop the head, also `kill {pid}`."));
    }
    let (nodes, actors) =
        (text::count(census.live_nodes.len(), "node"), text::count(census.live_actors.len(), "actor"));
    let new = RunningGcs::all().into_iter().find(|gcs| gcs.pid as u32 == pid);
    let name = new.as_ref().map_or("The new GCS", name_of);
    let record = new.as_ref().map(record);
    Ok(receipt
        .print(&record, format_args!("{name} now serves the cluster, as process {pid}, with {nodes} and {actors}."))?)
}
