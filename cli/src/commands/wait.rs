//! `muster wait`.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use muster_common::text;
use muster_proto::v1::*;

use super::follow::{self, Follower};
use super::{CALLS_AT_ONCE, Receipt};
use crate::client::Client;
use crate::terminal::{note, short};

/// Wait for runs to end, and exit as `muster run` would for the first that did not succeed
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster wait 3f2a\n  muster wait nightly 81c0 --timeout 2h")]
pub struct Wait {
    /// Each a run's id, the start of it, or its name
    #[arg(required = true, value_name = "RUN")]
    ids: Vec<String>,

    /// Stop waiting after this long, and exit with 124; the runs go on
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    timeout: Option<Duration>,

    #[command(flatten)]
    receipt: Receipt,
}

impl Wait {
    pub async fn run(self, client: &Client) -> anyhow::Result<u8> {
        let mut timeout = std::pin::pin!(tokio::time::sleep(self.timeout.unwrap_or(Duration::MAX)));
        // All are found first, so that a mistyped id is not reported hours later.
        let mut runs = get_all(client, self.ids).await?;
        let is_one_of_several = runs.len() > 1;
        let mut first_failure = None;
        for run in &mut runs {
            let outcome = tokio::select! {
                outcome = Follower::new(client, run.clone()).with_progress().follow() => outcome?,
                () = &mut timeout, if !run.state().is_final() => {
                    note(format_args!("muster: stopped waiting; run {} has not ended", short(&run.id)));
                    if self.receipt.json {
                        self.receipt.conclude(&get_all(client, runs.into_iter().map(|run| run.id)).await?)?;
                    }
                    return Ok(follow::TIMED_OUT);
                }
            };
            let code = follow::conclude(client, &outcome).await?;
            *run = outcome.run;
            if is_one_of_several && run.state() == RunState::Failed && run.message.is_empty() {
                note(format_args!("muster: run {} failed: it exited with {code}", short(&run.id)));
            }
            first_failure = first_failure.or((code != 0).then_some(code));
        }
        self.receipt.conclude(&runs)?;
        Ok(first_failure.unwrap_or(0))
    }
}

async fn get_all(client: &Client, ids: impl IntoIterator<Item = String>) -> anyhow::Result<Vec<Run>> {
    let found = stream::iter(ids).map(async |id| client.call(runs::GET_RUN, &RunRef::new(id)).await);
    found.buffered(CALLS_AT_ONCE).try_collect().await
}
