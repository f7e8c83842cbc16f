//! How soon a cluster takes writes again when its leader is lost, and what replication costs, beside etcd.

mod etcd;
mod servers;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use clap::ValueEnum;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use muster_common::resources::CPU;
use muster_common::rpc::Channel;
use muster_common::text;
use muster_proto::ray::{InternalKvGetRequest, InternalKvPutRequest, internal_kv_gcs_service as ray_kv};
use muster_proto::v1::{RunSpec, SubmitRunRequest, runs};
use rustix::process::Signal;

use self::etcd::Etcd;
use self::servers::Servers;
use crate::own::{Fleet, array_of};
use crate::ray::accepted;
use crate::ray::actors::Workload;
use crate::report::{Report, Target};
use crate::server::Server;
use crate::{Progress, until};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Longer than a silent node has to live, in either kind of cluster.
const SETTLING: Duration = Duration::from_secs(25);
const UNTIL_WRITE: &str = "seconds until the next write";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Load {
    Kill,
    Hang,
    Puts,
    Redis,
    Nodes,
    Actors,
    Saturated,
}

/// The loss of a leader, and the cost of three members, beside etcd
#[derive(clap::Args)]
pub struct Failover {
    /// The loads to run [default: all]
    #[arg(long, value_name = "LOAD,…", value_delimiter = ',')]
    only: Vec<Load>,

    /// How many times each of the short loads is run
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,

    /// The busy fleet; a hundred tasks wait for each node, and Ray has ten actors for each
    #[arg(long, default_value_t = 10_000, value_name = "N", value_parser = clap::value_parser!(u32).range(10..=100_000))]
    nodes: u32,

    /// How long every core is kept busy
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = text::parse_period)]
    saturated_for: Duration,

    #[arg(long, default_value = "/usr/bin/etcd", value_name = "PATH")]
    etcd: PathBuf,

    #[arg(long, default_value = "/usr/bin/redis-server", value_name = "PATH")]
    redis_server: PathBuf,
}

impl Failover {
    pub async fn run(self, program: &Path, report: &mut Report) -> anyhow::Result<()> {
        let is_long = |load: &Load| matches!(load, Load::Nodes | Load::Actors | Load::Saturated);
        let wanted = Load::value_variants().iter().filter(|load| self.only.is_empty() || self.only.contains(load));
        let loads =
            Vec::from_iter(wanted.flat_map(|load| vec![*load; if is_long(load) { 1 } else { self.rounds as usize }]));
        report.name_columns(["ETCD", "MUSTER"]);
        let progress = Progress::new(loads.len());
        for load in loads {
            progress.begin(load.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default());
            match load {
                Load::Kill => self.lose_leader(program, "the leader is killed", Signal::KILL, 2.0, report).await,
                Load::Hang => self.lose_leader(program, "the leader hangs", Signal::STOP, 1.0, report).await,
                Load::Puts => self.durable_puts(program, report).await,
                Load::Redis => self.standby(program, report).await,
                Load::Nodes => busy_fleet(program, self.nodes as usize, report).await,
                Load::Actors => many_actors(program, 10 * self.nodes as usize, report).await,
                Load::Saturated => saturated(program, self.saturated_for, report).await,
            }?;
        }
        Ok(())
    }

    async fn lose_leader(
        &self,
        program: &Path,
        load: &str,
        fault: Signal,
        times: f64,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let of_etcd = Etcd::start(&self.etcd).await?.time_failover(fault).await?;
        let of_muster = Servers::of_three(program).await?.time_failover(fault).await?;
        for (column, taken) in [of_etcd, of_muster].into_iter().enumerate() {
            report.add(load, UNTIL_WRITE, column, taken.as_secs_f64(), Target::TimesLower(times));
        }
        Ok(())
    }

    async fn durable_puts(&self, program: &Path, report: &mut Report) -> anyhow::Result<()> {
        let target = Target::TimesHigher(2.0);
        for callers in [256, 32, 1] {
            let load = format!("durable puts of 64 bytes, {callers} at a time");
            let etcd = Etcd::start(&self.etcd).await?;
            report.add(&load, "puts a second", 0, rate(callers, || etcd.connect(), etcd::put).await?, target);
            drop(etcd);
            let group = Servers::of_three(program).await?;
            report.add(
                &load,
                "puts a second",
                1,
                rate(callers, || group.all[0].connect(), servers::put).await?,
                target,
            );
        }
        Ok(())
    }

    async fn standby(&self, program: &Path, report: &mut Report) -> anyhow::Result<()> {
        let redis = Server::start(&self.redis_server, |command, port, _, directory| {
            command.args(["--bind", "127.0.0.1", "--appendonly", "yes", "--appendfsync", "always"]);
            command.args(["--port", &port.to_string()]).arg("--dir").arg(directory);
        });
        let redis = redis.await?;
        let taken = Servers::on_redis(program, &redis).await?.time_failover(Signal::STOP).await?;
        report.add("a standby on Redis; the leader hangs", UNTIL_WRITE, 1, taken.as_secs_f64(), Target::AtMost(3.0));
        Ok(())
    }
}

/// So that the fault falls anywhere between two heartbeats.
async fn pause_at_random() {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(1000..1500))).await;
}

/// Of callers that share four connections to the leader.
async fn rate(
    callers: usize,
    connect: impl Fn() -> Channel,
    put: impl AsyncFn(&Channel, Bytes, Bytes) -> anyhow::Result<()>,
) -> anyhow::Result<f64> {
    const DURATION: Duration = Duration::from_secs(4);
    let (channels, start) = ([(); 4].map(|()| connect()), Instant::now());
    let call = async |caller: usize| {
        let mut puts = 0;
        while start.elapsed() < DURATION {
            let key = format!("{caller}/{}", puts % 1000);
            put(&channels[caller % channels.len()], key.into(), format!("{puts:064}").into()).await?;
            puts += 1;
        }
        anyhow::Ok(puts)
    };
    Ok(try_join_all((0..callers).map(call)).await?.into_iter().sum::<u64>() as f64 / start.elapsed().as_secs_f64())
}

async fn busy_fleet(program: &Path, nodes: usize, report: &mut Report) -> anyhow::Result<()> {
    let group = Servers::of_three(program).await?;
    let _fleet = Fleet::start(&group.all[0], nodes).await?;
    until("every node has joined", async || Ok(group.status().await?.nodes["alive"] == nodes as u64)).await?;
    let submit = async |spec: RunSpec| {
        let spec = RunSpec { resources: [(CPU.into(), 32.0)].into(), ..spec };
        group
            .channel
            .call(runs::SUBMIT_RUN, &SubmitRunRequest { spec: Some(spec), id: String::new(), ..Default::default() })
            .await
    };
    let whole_nodes =
        stream::iter(0..nodes).map(|_| submit(RunSpec { command: vec!["work".into()], ..RunSpec::default() }));
    whole_nodes.buffered(16).map_ok(drop).try_collect::<()>().await?;
    until("every node is busy", async || Ok(group.status().await?.runs["running"] == nodes as u64)).await?;
    submit(array_of(100 * nodes, vec!["work".into()])).await?;

    let load = format!("{nodes} busy nodes, {} waiting tasks; the leader hangs", 100 * nodes);
    report.add(&load, UNTIL_WRITE, 1, group.time_failover(Signal::STOP).await?.as_secs_f64(), Target::AtMost(3.0));
    tokio::time::sleep(SETTLING).await;
    let status = group.status().await?;
    ensure!((status.runs["running"], status.runs["pending"]) == (nodes as u64, 1), "runs were lost: {:?}", status.runs);
    report.add(&load, "nodes declared dead", 1, status.nodes["dead"] as f64, Target::AtMost(0.0));
    Ok(())
}

async fn many_actors(program: &Path, actors: usize, report: &mut Report) -> anyhow::Result<()> {
    let group = Servers::under_ray(program).await?;
    let workload = Workload::start(&group.all[0], 100).await?;
    workload.create(actors).await?;
    let load = format!("{actors} of Ray's actors; the leader hangs");
    let target = Target::AtMost(if actors <= 100_000 { 1.5 } else { 3.0 });
    report.add(&load, UNTIL_WRITE, 1, group.time_failover(Signal::STOP).await?.as_secs_f64(), target);
    tokio::time::sleep(SETTLING).await;
    workload.check_constructed(actors)?;
    let status = group.status().await?;
    let live = status.tables.iter().find(|table| table.name == "ray_actors").map(|table| table.entries);
    ensure!(live == Some(actors as u64), "{live:?} actors are left");
    report.add(&load, "nodes declared dead", 1, status.nodes["dead"] as f64, Target::AtMost(0.0));
    Ok(())
}

/// Only Ray's KV takes so large a value.
async fn saturated(program: &Path, duration: Duration, report: &mut Report) -> anyhow::Result<()> {
    let group = Servers::under_ray(program).await?;
    let term = group.leadership().await?.term;
    let spinning = Arc::new(());
    for _ in 0..2 * std::thread::available_parallelism()?.get() {
        let spinning = Arc::downgrade(&spinning);
        std::thread::spawn(move || while std::hint::black_box(spinning.strong_count()) > 0 {});
    }
    let start = Instant::now();
    let small_writes = async {
        while start.elapsed() < duration {
            // It may time out behind the large one.
            let _ = servers::put(&group.channel, "small".into(), Bytes::new()).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let large_write = async {
        tokio::time::sleep(duration / 4).await;
        let (key, value, channel) = (Bytes::from("large"), Bytes::from(vec![7; 400 << 20]), group.all[0].connect());
        let request =
            InternalKvPutRequest { key: key.clone(), value: value.clone(), ..InternalKvPutRequest::default() };
        let start = Instant::now();
        accepted(channel.call(ray_kv::INTERNAL_KV_PUT, &request).await?.status)?;
        let taken = start.elapsed();
        let read =
            channel.call(ray_kv::INTERNAL_KV_GET, &InternalKvGetRequest { key, namespace: Bytes::new() }).await?;
        ensure!(read.value == value, "the large value did not read back");
        Ok(taken)
    };
    let ((), taken) = tokio::join!(small_writes, large_write);
    let load = format!("every core saturated for {}, and a value of 400 MiB", text::span(duration));
    report.add(&load, "seconds to write it", 1, taken?.as_secs_f64(), Target::None);
    report.add(&load, "elections", 1, (group.leadership().await?.term - term) as f64, Target::AtMost(0.0));
    Ok(())
}
