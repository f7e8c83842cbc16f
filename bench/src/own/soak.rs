//! The three ways in which long-running systems leak, all at once and over and over, while nodes come and go.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use futures_util::{StreamExt, TryStreamExt, stream};
use muster_proto::v1::{PutRequest, RunSpec, SubmitRunRequest, kv, runs};

use super::{Fleet, Gcs};
use crate::report::{Report, Target, quantile};
use crate::{Progress, until};

const NODES: usize = 200;
/// In each round, this many nodes crash, as many hang, and new ones take their places.
const FAILURES: usize = 10;
const RUNS: usize = 20_000;
const POLLS: u64 = 100_000;
/// Puts of 256 KiB, 512 at a time, which is far more than the store's queue takes.
const PUTS: usize = 2000;

/// Whether memory stays level under runs that expire, a writer that outruns the store, and polls that time out
#[derive(clap::Args)]
pub struct Soak {
    /// Each has 20,000 expiring runs, 500 MiB of writes, 100,000 polls and 20 deaths
    #[arg(long, default_value_t = 15, value_name = "N", value_parser = clap::value_parser!(u32).range(3..))]
    rounds: u32,
}

impl Soak {
    pub async fn run(self, program: &Path, report: &mut Report) -> anyhow::Result<()> {
        let progress = Progress::new(self.rounds as usize);
        let flags = ["--report-period=10ms", "--node-timeout=4s", "--max-dead-nodes=40", "--max-finished-runs=10000"];
        let gcs = Gcs::start(program, &flags).await?;
        let mut fleet = Fleet::start(&gcs.server, NODES).await?;
        fleet.change(Duration::from_millis(10), 1.0).await?;
        let mut resident = Vec::new();
        let mut tables = Vec::new();
        let mut refused = 0;
        for round in 1..=self.rounds {
            progress.begin(format!("round {round}, at {:.0} MiB", gcs.server.resident_mib()?));
            gcs.until_alive(NODES).await?;
            let goal = gcs.poller().await?.polls + POLLS;
            fleet.fail(FAILURES, false).await?;
            fleet.fail(FAILURES, true).await?;
            refused += tokio::try_join!(expire_runs(&gcs), outrun_the_store(&gcs))?.1;
            gcs.until_alive(NODES - 2 * FAILURES).await?;
            fleet.grow(&gcs.server, 2 * FAILURES).await?;
            until("the polls are done", async || Ok(gcs.poller().await?.polls >= goal)).await?;
            let status = gcs.status().await?;
            ensure!(status.runs["pending"] == 0, "{} runs outlived their deadline", status.runs["pending"]);
            resident.push(gcs.server.resident_mib()?);
            tables.push(status.tables.iter().map(|table| table.bytes).sum::<u64>() as f64 / crate::server::MIB);
        }
        gcs.check_view(&mut fleet, 4 * FAILURES as u64).await?;

        // The first third fills the tables of history, which are meant to fill.
        report.name_columns(["MIDDLE THIRD", "LAST THIRD"]);
        let third = resident.len() / 3;
        report.notes.push(format!("Resident MiB after each round: {resident:.0?}"));
        report
            .notes
            .push(format!("{refused} of {} puts were refused, and the rest waited.", self.rounds as usize * PUTS));
        for (measure, series) in [("GCS memory, MiB", &mut resident), ("in its tables, MiB", &mut tables)] {
            let last = series.len() - third;
            for (column, rounds) in [last - third..last, last..last + third].into_iter().enumerate() {
                report.add(
                    "all three, with churn",
                    measure,
                    column,
                    quantile(&mut series[rounds], 0.5),
                    Target::Within(1.1),
                );
            }
        }
        Ok(())
    }
}

async fn expire_runs(gcs: &Gcs) -> anyhow::Result<()> {
    let spec = RunSpec {
        command: vec!["true".into()],
        resources: [("absent".into(), 1.0)].into(),
        deadline_ms: Some(50),
        ..RunSpec::default()
    };
    let request = SubmitRunRequest { spec: Some(spec), id: String::new(), ..Default::default() };
    let submit = async |_| match gcs.channel.call(runs::SUBMIT_RUN, &request).await {
        Err(status) if status.code() != tonic::Code::Unavailable => Err(status),
        _ => Ok(()),
    };
    Ok(stream::iter(0..RUNS).map(submit).buffer_unordered(256).try_collect().await?)
}

/// Returns how many puts were refused.
async fn outrun_the_store(gcs: &Gcs) -> anyhow::Result<usize> {
    let (channel, value) = (gcs.server.connect(), bytes::Bytes::from(vec![1; 256 << 10]));
    let put = async |index: usize| {
        let request =
            PutRequest { key: (index % 16).to_string().into(), value: value.clone(), ..PutRequest::default() };
        match channel.call(kv::PUT, &request).await {
            Err(status) if status.code() != tonic::Code::Unavailable => Err(status),
            outcome => Ok(usize::from(outcome.is_err())),
        }
    };
    Ok(stream::iter(0..PUTS)
        .map(put)
        .buffer_unordered(512)
        .try_fold(0, async |refused, more| Ok(refused + more))
        .await?)
}
