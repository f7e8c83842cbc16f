//! Whether a large fleet costs, node for node, what a small one does.

use std::path::Path;
use std::time::Duration;

use muster_common::{Time, text};
use tokio::time::sleep;

use super::{Fleet, Gcs, placement};
use crate::report::{Report, Target};
use crate::server::Stopwatch;
use crate::{Progress, until};

const SETTLE: Duration = Duration::from_secs(5);
/// The default time-out, and one idle period.
const DETECTION_SECONDS: f64 = 11.0;

/// A large fleet against one a tenth of its size, with 1% of the nodes changing each second
#[derive(clap::Args)]
pub struct Scale {
    /// The large fleet's size
    #[arg(long, default_value_t = 10_000, value_name = "N", value_parser = clap::value_parser!(u32).range(100..=100_000))]
    nodes: u32,

    /// How many runs wait while the cost of placing one is measured
    #[arg(long, default_value_t = 100_000, value_name = "N")]
    waiting: usize,

    /// How long each fleet is measured
    #[arg(long, default_value = "20s", value_name = "DURATION", value_parser = text::parse_period)]
    duration: Duration,
}

impl Scale {
    pub async fn run(self, program: &Path, report: &mut Report) -> anyhow::Result<()> {
        let sizes = [self.nodes as usize / 10, self.nodes as usize];
        let names = sizes.map(|size| format!("{size} NODES"));
        report.name_columns([&names[0], &names[1]]);
        let progress = Progress::new(6);
        for (column, size) in sizes.into_iter().enumerate() {
            progress.begin(format!("{size} nodes join, and report"));
            let gcs = Gcs::start(program, &[]).await?;
            let empty = gcs.server.resident_mib()?;
            let joining = Stopwatch::start(gcs.server.pid())?;
            let mut fleet = Fleet::start(&gcs.server, size).await?;
            gcs.until_alive(size).await?;
            report.add("joining", "seconds", column, joining.seconds(), Target::None);
            fleet.change(Duration::from_secs(1), 0.01).await?;
            sleep(SETTLE).await;

            let server = Stopwatch::start(gcs.server.pid())?;
            let generator = fleet.stopwatch()?;
            sleep(self.duration).await;
            let cores = server.cores()?;
            let resident = gcs.server.resident_mib()?;
            let load = "1% changing";
            report.note_if_limited(load, column, generator.cores()?);
            report.add(load, "GCS CPU, cores", column, cores, Target::None);
            report.add(load, "GCS memory, MiB", column, resident, Target::None);
            report.add(load, "CPU a node, µs a second", column, cores * 1e6 / size as f64, Target::Within(1.3));
            report.add(
                load,
                "memory a node, KiB",
                column,
                (resident - empty) * 1024.0 / size as f64,
                Target::Within(1.3),
            );

            progress.begin(format!("{size} nodes, of which one is killed and one hangs"));
            let failed_at = Time::now();
            let failed = [("a killed node", fleet.fail(1, false).await?), ("a hung node", fleet.fail(1, true).await?)];
            until("both are found", async || Ok(gcs.status().await?.nodes["dead"] >= 2)).await?;
            for (load, ids) in failed {
                let death =
                    gcs.nodes().await?.into_iter().find(|node| ids.contains(&node.id)).and_then(|node| node.death);
                let found_at = death.map_or(Time::NEVER, |death| Time::from_unix_ms(death.died_at_ms));
                report.add(
                    load,
                    "seconds until found",
                    column,
                    (found_at - failed_at).as_secs_f64(),
                    Target::AtMost(DETECTION_SECONDS),
                );
            }
            gcs.check_view(&mut fleet, 2).await?;
            drop((gcs, fleet));

            progress.begin(format!("{size} nodes, placing with {} runs waiting", self.waiting));
            let load = format!("{} runs waiting", self.waiting);
            report.add(
                &load,
                "CPU to place a run, µs",
                column,
                placement::cost(size, self.waiting)?.as_secs_f64() * 1e6,
                Target::Within(3.0),
            );
        }
        Ok(())
    }
}
