//! `muster wait`, `cancel` and `release`.

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use muster_common::settings::SELECTORS;
use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::*;

use super::follow::{self, Follower};
use crate::client::Client;
use crate::terminal::{line, note, short};

/// How many calls about different runs are in flight at once.
const CALLS_AT_ONCE: usize = 64;

#[derive(clap::Args)]
pub struct Targets {
    /// Each a run's id, the start of it, or its name
    #[arg(required = true)]
    ids: Vec<String>,
}

impl Targets {
    pub async fn wait(self, client: &Client) -> anyhow::Result<u8> {
        // All are found first, so that a mistyped id is not reported hours later.
        let found = stream::iter(self.ids).map(async |id| client.call(runs::GET_RUN, &RunRef { id }).await);
        let runs: Vec<_> = found.buffered(CALLS_AT_ONCE).try_collect().await?;
        let is_one_of_several = runs.len() > 1;
        let mut first_failure = None;
        for run in runs {
            let outcome = Follower::new(client, run).with_progress().follow().await?;
            let code = follow::conclude(client, &outcome).await?;
            if is_one_of_several && outcome.run.state() == RunState::Failed && outcome.run.message.is_empty() {
                note(format_args!("muster: run {} failed: it exited with {code}", short(&outcome.run.id)));
            }
            first_failure = first_failure.or((code != 0).then_some(code));
        }
        Ok(first_failure.unwrap_or(0))
    }

    /// One that cannot be cancelled does not spare the others.
    pub async fn cancel(self, client: &Client) -> anyhow::Result<u8> {
        let found = stream::iter(self.ids).map(async |id| client.call(runs::GET_RUN, &RunRef { id }).await);
        let mut runs = found.buffered(CALLS_AT_ONCE).collect::<Vec<_>>().await;
        // Whatever could take a place goes first, or it would start in the places of the others.
        let waits = |run: &Run| run.state() == RunState::Pending;
        let is_array = |run: &Run| !run.tasks.is_empty();
        let mut uncancelled = Vec::from_iter(runs.iter_mut().filter(|run| run.is_ok()));
        for goes_now in [waits, is_array, |_: &Run| true] {
            let due = uncancelled.extract_if(.., |run| run.as_ref().is_ok_and(goes_now));
            let cancel = |run: &mut anyhow::Result<Run>| {
                let request = RunRef { id: run.as_ref().map(|run| run.id.clone()).unwrap_or_default() };
                async move { client.call(runs::CANCEL_RUN, &request).await }
            };
            let calls = stream::iter(due).map(|run| cancel(run).map(|cancelled| *run = cancelled));
            calls.buffer_unordered(CALLS_AT_ONCE).collect::<()>().await;
        }
        let mut has_failed = false;
        for cancelled in runs {
            match async { Follower::new(client, cancelled?).follow().await }.await.map(|outcome| outcome.run) {
                Ok(run) if run.state() == RunState::Cancelled => {
                    let remark = if run.message.is_empty() { String::new() } else { format!(": {}", run.message) };
                    line(format_args!("Run {} is cancelled{remark}.", short(&run.id)))?
                }
                Ok(run) => line(format_args!("Run {} had already ended: {}.", short(&run.id), run.state().word()))?,
                Err(error) => {
                    note(format_args!("muster: {error:#}"));
                    has_failed = true;
                }
            }
        }
        Ok(has_failed.into())
    }
}

/// Let runs that were restored from a backup start
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster release 3f2a nightly\n  muster release --all")]
pub struct Release {
    /// Each a run's id, the start of it, or its name
    #[arg(required_unless_present = "every")]
    ids: Vec<String>,

    /// Release every run that is held
    #[arg(long = "all", id = "every", help_heading = SELECTORS)]
    all: bool,
}

impl Release {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        use release_runs_request::Runs;
        let requests =
            if self.ids.is_empty() { vec![Runs::All(self.all)] } else { self.ids.into_iter().map(Runs::Id).collect() };
        let mut released = 0;
        for runs in requests {
            released += client.call(runs::RELEASE_RUNS, &ReleaseRunsRequest { runs: Some(runs) }).await?.released;
        }
        Ok(line(format_args!("Released {}.", text::count(released as usize, "run")))?)
    }
}
