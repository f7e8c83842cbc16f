//! The experiment of Ray's PR #14336: what a fleet that changes all the time does to a client's calls.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures_util::future::try_join_all;
use muster_common::{NodeId, Token, text};
use muster_proto::v1::*;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Fleet, Gcs};
use crate::report::{Report, Target, quantile};
use crate::server::Stopwatch;
use crate::{Progress, until};

const PUSH: usize = 0;
const PULL: usize = 1;
const WARM_UP: Duration = Duration::from_secs(2);
const PROBE_PERIOD: Duration = Duration::from_millis(5);
/// The GCS's own default.
const BARE_IN_FLIGHT: usize = 100;

/// Push against pull, with every node changing
#[derive(clap::Args)]
pub struct Reporting {
    /// The fleet's sizes
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "100,500,1000")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=15_000))]
    nodes: Vec<u32>,

    /// How often each node changes, and the GCS's --report-period
    #[arg(long, default_value = "10ms", value_name = "DURATION", value_parser = text::parse_period)]
    period: Duration,

    /// How long each size is measured in each mode
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = text::parse_period)]
    duration: Duration,

    /// How many polls the largest fleet's memory is watched over
    #[arg(long, default_value_t = 1_000_000, value_name = "N")]
    polls: u64,
}

impl Reporting {
    pub async fn run(self, program: &Path, report: &mut Report) -> anyhow::Result<()> {
        report.name_columns(["PUSH", "PULL"]);
        let progress = Progress::new(2 * self.nodes.len() + 2);
        let largest = self.nodes.iter().copied().max();
        for (size, mode) in self.nodes.iter().flat_map(|size| [(*size, PUSH), (*size, PULL)]) {
            let load = format!("{size} nodes");
            let name = ["push", "pull"][mode];
            let is_largest = Some(size) == largest;
            progress.begin(format!("{load}, {name}"));
            let gcs = Gcs::start(
                program,
                &["--resource-reporting", name, &format!("--report-period={}us", self.period.as_micros())],
            )
            .await?;
            let empty = gcs.server.resident_mib()?;
            let mut fleet = Fleet::start(&gcs.server, size as usize).await?;
            gcs.until_alive(size as usize).await?;
            fleet.change(self.period, 1.0).await?;
            sleep(WARM_UP).await;

            let server = Stopwatch::start(gcs.server.pid())?;
            let generator = fleet.stopwatch()?;
            let polls = gcs.poller().await?.polls;
            let mut latencies = probe(&gcs, self.duration).await?;
            let cores = server.cores()?;
            let cpu_seconds = server.cpu_seconds()?;
            let polls = gcs.poller().await?.polls - polls;
            report.note_if_limited(&load, mode, generator.cores()?);
            let mut ages = report_ages(&gcs).await?;
            let resident = gcs.server.resident_mib()?;
            let only_largest = |target| if is_largest { target } else { Target::None };
            report.add(&load, "KV p50, ms", mode, quantile(&mut latencies, 0.5), Target::None);
            report.add(
                &load,
                "KV p99, ms",
                mode,
                quantile(&mut latencies, 0.99),
                only_largest(Target::TimesLower(3.0)),
            );
            report.add(&load, "report age p99, ms", mode, quantile(&mut ages, 0.99), Target::None);
            report.add(&load, "GCS CPU, cores", mode, cores, Target::None);
            report.add(&load, "GCS memory, MiB", mode, resident, Target::None);
            report.add(
                &load,
                "GCS memory a node, KiB",
                mode,
                (resident - empty) * 1024.0 / f64::from(size),
                Target::AtMost(100.0),
            );
            if !is_largest || mode == PUSH {
                gcs.check_view(&mut fleet, 0).await?;
                continue;
            }

            progress.begin(format!("{load}, {} polls", self.polls));
            let goal = gcs.poller().await?.polls + self.polls;
            until("the polls are done", async || Ok(gcs.poller().await?.polls >= goal)).await?;
            let flat = format!("{load}, before and after {} more polls", self.polls);
            report.add(&flat, "GCS memory, MiB", 0, resident, Target::Within(1.05));
            report.add(&flat, "GCS memory, MiB", 1, gcs.server.resident_mib()?, Target::None);
            gcs.check_view(&mut fleet, 0).await?;

            progress.begin(format!("{load}, a bare tonic client"));
            let nodes = gcs.nodes().await?;
            let token = gcs.server.token.clone();
            drop(gcs);
            fleet.change(self.period, 1.0).await?;
            let bare = format!("{load}, a bare tonic client and the GCS");
            report.add(&bare, "CPU a poll, µs", 0, self.bare_poll_cost(&nodes, &token).await?, Target::Within(1.5));
            report.add(&bare, "CPU a poll, µs", 1, cpu_seconds * 1e6 / polls as f64, Target::None);
        }
        Ok(())
    }

    /// The same call to the same nodes at the same pace, with tonic's own channel and nothing else.
    async fn bare_poll_cost(&self, nodes: &[Node], token: &Token) -> anyhow::Result<f64> {
        let slots = Semaphore::new(BARE_IN_FLIGHT);
        let polls = std::cell::Cell::new(0u64);
        let keep_polling = async |node: &Node| -> anyhow::Result<()> {
            let channel = tonic::transport::Endpoint::from_shared(format!("http://{}", node.address))?.connect_lazy();
            let mut client = tonic::client::Grpc::new(channel);
            let node_id = NodeId::from_hex(&node.id)?.bytes();
            loop {
                let slot = slots.acquire().await?;
                // A node refuses an earlier epoch than the GCS had.
                let poll = ResourceReportRequest { node_id: node_id.clone(), epoch: u64::MAX, ..Default::default() };
                let mut request = tonic::Request::new(poll);
                request.metadata_mut().insert("authorization", token.header().as_bytes().try_into()?);
                let path = http::uri::PathAndQuery::from_static(raylet::REQUEST_RESOURCE_REPORT.path);
                client.ready().await?;
                client.unary::<_, ResourceReportReply, _>(request, path, tonic_prost::ProstCodec::default()).await?;
                polls.set(polls.get() + 1);
                drop(slot);
                sleep(self.period).await;
            }
        };
        let measure = async {
            sleep(WARM_UP).await;
            let stopwatch = Stopwatch::start(std::process::id())?;
            let before = polls.get();
            sleep(self.duration).await;
            Ok(stopwatch.cpu_seconds()? * 1e6 / (polls.get() - before) as f64)
        };
        tokio::select! {
            Err(error) = try_join_all(nodes.iter().map(&keep_polling)) => Err(error),
            cost = measure => cost,
        }
    }
}

/// Reads a key on a fixed schedule, whether or not earlier reads have returned. Gives each read's time in ms.
pub(super) async fn probe(gcs: &Gcs, duration: Duration) -> anyhow::Result<Vec<f64>> {
    let put = PutRequest { key: "probe".into(), value: vec![7; 64].into(), ..PutRequest::default() };
    gcs.channel.call(kv::PUT, &put).await?;
    let mut schedule = tokio::time::interval(PROBE_PERIOD);
    let mut reads = JoinSet::new();
    for _ in 0..duration.div_duration_f64(PROBE_PERIOD).ceil() as usize {
        schedule.tick().await;
        let channel = gcs.channel.clone();
        let put = put.clone();
        let sent = Instant::now();
        reads.spawn(async move {
            let value = channel.call(kv::GET, &GetRequest { key: put.key, ..GetRequest::default() }).await?.value;
            ensure!(value == put.value, "the probe read back another value");
            Ok(sent.elapsed().as_secs_f64() * 1e3)
        });
    }
    reads.join_all().await.into_iter().collect()
}

/// Sampled apart from the probe, which a listing of the whole fleet would disturb.
async fn report_ages(gcs: &Gcs) -> anyhow::Result<Vec<f64>> {
    let mut ages = Vec::new();
    for _ in 0..5 {
        ages.extend(gcs.nodes().await?.iter().filter_map(|node| node.report_age_ms).map(|ms| ms as f64));
        sleep(Duration::from_millis(200)).await;
    }
    Ok(ages)
}
