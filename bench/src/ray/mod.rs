//! Any two binaries that speak Ray's GCS protocol, side by side.

pub(crate) mod actors;
mod churn;
mod kv;
pub(crate) mod raylet;
mod scheduling;
mod sync;
mod training;
mod view_checker;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use clap::ValueEnum;
use muster_common::{Token, text};
use muster_proto::ray::{GcsStatus, GetClusterIdRequest, node_info_gcs_service};
use muster_ray::Release;
use muster_ray::install::Installation;
use tokio::process::Command;

use crate::Progress;
use crate::report::{Report, Target};
use crate::server::Server;

/// Joining costs stock's GCS the square of the fleet, which at this size is half a minute.
const LARGEST_FLEET_ON_STOCK: u32 = 1000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Load {
    Idle,
    Kv,
    Durable,
    Sync,
    Join,
    Actors,
    Churn,
    Training,
    Crowded,
    Lookups,
}

impl Load {
    fn default_sizes(self) -> &'static [u32] {
        match self {
            Self::Sync => &[100, 500, 2500],
            Self::Join => &[1000, 5000],
            Self::Training => &[500],
            Self::Crowded => &[1000],
            Self::Idle | Self::Kv | Self::Durable | Self::Actors | Self::Churn | Self::Lookups => &[],
        }
    }
}

/// Muster's GCS against Ray's own, in turns
#[derive(clap::Args)]
pub struct SideBySide {
    /// The Python whose Ray supplies the stock gcs_server, and libjemalloc.so for both
    #[arg(long, default_value = "python3", value_name = "PATH")]
    python: PathBuf,

    /// Compare with this binary instead of that Ray's
    #[arg(long, value_name = "PATH")]
    against: Option<PathBuf>,

    /// How many times each load is run on each server
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,

    /// The loads to run [default: all]
    #[arg(long, value_name = "LOAD,…", value_delimiter = ',')]
    only: Vec<Load>,

    /// The sizes of the fleet in the sync, join, training and crowded loads; above 1000, only Muster's GCS is run
    /// [default: each load's own]
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=10_000))]
    nodes: Vec<u32>,

    /// How long each steady load is measured
    #[arg(long, default_value = "6s", value_name = "DURATION", value_parser = text::parse_period)]
    duration: Duration,
}

/// One load on one server.
struct Trial<'a> {
    program: &'a Path,
    python: &'a Path,
    release: Release,
    jemalloc: &'a Path,
    duration: Duration,
    report: &'a mut Report,
    column: usize,
}

impl SideBySide {
    pub async fn run(self, muster: &Path, report: &mut Report) -> anyhow::Result<()> {
        let ray = Installation::of(&self.python)?;
        let stock = self.against.map_or_else(|| ray.stock(), Ok)?;
        let (jemalloc, python) = (ray.jemalloc(), executable_of(&self.python).await?);
        ensure!(jemalloc.exists(), "{} is missing", jemalloc.display());
        let wanted = Load::value_variants().iter().filter(|load| self.only.is_empty() || self.only.contains(load));
        let loads = Vec::from_iter(wanted.flat_map(|load| {
            let sizes = match load.default_sizes() {
                [] => &[0],
                sizes if self.nodes.is_empty() => sizes,
                _ => &self.nodes[..],
            };
            sizes.iter().map(|nodes| (*load, *nodes))
        }));
        report.name_columns(["STOCK", "MUSTER"]);
        let progress = Progress::new(loads.len() * 2 * self.pairs as usize);
        for (pair, (load, nodes)) in
            (0..self.pairs as usize).flat_map(|pair| loads.iter().map(move |load| (pair, *load)))
        {
            // Each goes first in turn, so that neither always inherits the other's leftovers.
            for column in [pair % 2, 1 - pair % 2] {
                let name = load.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
                progress.begin(format!("pair {}: {name} on {}", pair + 1, ["stock", "Muster"][column]));
                if column == 0 && nodes > LARGEST_FLEET_ON_STOCK {
                    continue;
                }
                let trial = Trial {
                    python: &python,
                    release: ray.version.parse()?,
                    program: [&stock, muster][column],
                    jemalloc: &jemalloc,
                    duration: self.duration,
                    report,
                    column,
                };
                match load {
                    Load::Idle => idle(trial).await,
                    Load::Kv => kv::in_memory(trial).await,
                    Load::Durable => kv::durable(trial).await,
                    Load::Sync => sync::busy_fleet(trial, nodes as usize).await,
                    Load::Join => sync::joining_fleet(trial, nodes as usize).await,
                    Load::Actors => actors::run(trial).await,
                    Load::Churn => churn::run(trial).await,
                    Load::Training => training::run(trial, nodes as usize).await,
                    Load::Crowded => actors::crowded(trial, nodes as usize).await,
                    Load::Lookups => actors::lookups(trial).await,
                }?;
            }
        }
        Ok(())
    }
}

impl Trial<'_> {
    async fn start(&self, durable: bool) -> anyhow::Result<Server> {
        let server = Server::start(self.program, |command, port, token, directory| {
            launch_as_ray(command.env("LD_PRELOAD", self.jemalloc), port, token, directory);
            if durable {
                command.env("RAY_gcs_storage", "rocksdb").env("RAY_gcs_storage_path", directory.join("store"));
            }
        });
        let server = server.await?;
        server.connect().call(node_info_gcs_service::GET_CLUSTER_ID, &GetClusterIdRequest {}).await?;
        Ok(server)
    }

    fn add(&mut self, load: &str, measure: &'static str, value: f64, target: Target) {
        self.report.add(load, measure, self.column, value, target);
    }

    fn note_if_limited(&mut self, load: &str, generator_cores: f64) {
        self.report.note_if_limited(load, self.column, generator_cores);
    }
}

/// By its whole path, since servers are started without a `PATH`, and elsewhere.
async fn executable_of(python: &Path) -> anyhow::Result<PathBuf> {
    let output = Command::new(python).args(["-c", "import sys; print(sys.executable)"]).output().await?;
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}

/// As Ray's launcher starts its GCS.
pub(crate) fn launch_as_ray(command: &mut Command, port: u16, token: &Token, directory: &Path) {
    let at = directory.display();
    command.env("RAY_AUTH_MODE", "token").env("RAY_AUTH_TOKEN", token.secret());
    command.args([
        "--config_list=e30=",
        "--metrics-agent-port=0",
        "--node-ip-address=127.0.0.1",
        "--session-name=bench",
    ]);
    command.args([
        format!("--gcs_server_port={port}"),
        format!("--ray-commit={}", Release::NEWEST.commit()),
        format!("--node-id={}", raylet::HEAD),
        format!("--log_dir={at}"),
        format!("--session-dir={at}"),
        format!("--stdout_filepath={at}/gcs_server.out"),
    ]);
}

async fn idle(mut trial: Trial<'_>) -> anyhow::Result<()> {
    let server = trial.start(false).await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    trial.add("idle, no nodes", "memory, MiB", server.resident_mib()?, Target::TimesLower(2.0));
    Ok(())
}

/// Fails on Ray's own status, which travels inside a successful reply.
pub(crate) fn accepted(status: Option<GcsStatus>) -> anyhow::Result<()> {
    let status = status.unwrap_or_default();
    ensure!(status.code == 0, "the server answered with Ray's status {}: {}", status.code, status.message);
    Ok(())
}
