//! `muster wait`.

use futures_util::{StreamExt, TryStreamExt, stream};
use muster_proto::v1::*;

use super::CALLS_AT_ONCE;
use super::follow::{self, Follower};
use crate::client::Client;
use crate::terminal::{note, short};

/// Wait for runs to end, and exit as `muster run` would for the first that did not succeed
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster wait 3f2a\n  muster wait nightly 81c0")]
pub struct Wait {
    /// Each a run's id, the start of it, or its name
    #[arg(required = true)]
    ids: Vec<String>,
}

impl Wait {
    pub async fn run(self, client: &Client) -> anyhow::Result<u8> {
        // All are found first, so that a mistyped id is not reported hours later.
        let found = stream::iter(self.ids).map(async |id| client.call(runs::GET_RUN, &RunRef::new(id)).await);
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
}
