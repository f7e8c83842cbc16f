//! `muster update`, `hold`, `release`, `requeue` and `signal`.

use muster_common::settings::{CHANGES, SELECTORS};
use muster_common::{signals, text};
use muster_proto::v1::*;

use super::request::Request;
use super::{Receipt, caller};
use crate::client::Client;
use crate::terminal::short;

/// Change what a waiting run asks for, or the time limit or priority of one that runs
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  muster update 3f2a --time-limit 12h\n  muster update sweep --max-parallel 8 --priority -1"
)]
pub struct Update {
    /// A run's id, the start of it, or its name
    #[arg(value_name = "RUN")]
    id: String,

    #[command(flatten, next_help_heading = CHANGES)]
    request: Request,

    #[command(flatten)]
    receipt: Receipt,
}

impl Update {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let request =
            UpdateRunRequest { run: Some(caller::signed(self.id)), change: Some(self.request.into_change()?) };
        let run = client.call(runs::UPDATE_RUN, &request).await?;
        Ok(self.receipt.print(&run, format_args!("Run {} is updated.", short(&run.id)))?)
    }
}

#[derive(clap::Args)]
pub struct Targets {
    /// Each a run's id, the start of it, or its name
    #[arg(required = true, value_name = "RUN")]
    ids: Vec<String>,

    #[command(flatten)]
    receipt: Receipt,
}

impl Targets {
    pub async fn hold(self, client: &Client) -> anyhow::Result<()> {
        let mut changed = Vec::new();
        for id in self.ids {
            let run = client.call(runs::HOLD_RUN, &caller::signed(id)).await?;
            self.receipt.say(format_args!("Run {} is held, until `muster release`.", short(&run.id)))?;
            changed.push(run);
        }
        Ok(self.receipt.conclude(&changed)?)
    }

    pub async fn requeue(self, client: &Client) -> anyhow::Result<()> {
        let mut changed = Vec::new();
        for id in self.ids {
            let Run { id, attempt, .. } = client.call(runs::GET_RUN, &RunRef::new(id)).await?;
            let request = RequeueRunRequest { run: Some(caller::signed(id)), attempt: Some(attempt) };
            let run = client.call(runs::REQUEUE_RUN, &request).await?;
            self.receipt.say(format_args!("Run {} is being stopped, and then waits again.", short(&run.id)))?;
            changed.push(run);
        }
        Ok(self.receipt.conclude(&changed)?)
    }
}

/// Let runs that are held start
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster release 3f2a nightly\n  muster release --all")]
pub struct Release {
    /// Each a run's id, the start of it, or its name
    #[arg(required_unless_present = "every", value_name = "RUN")]
    ids: Vec<String>,

    /// Release every run that is held
    #[arg(long = "all", id = "every", help_heading = SELECTORS)]
    all: bool,

    #[command(flatten)]
    receipt: Receipt,
}

impl Release {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        use release_runs_request::Runs;
        let requests =
            if self.ids.is_empty() { vec![Runs::All(self.all)] } else { self.ids.into_iter().map(Runs::Id).collect() };
        let mut released = 0;
        for runs in requests {
            released += client
                .call(runs::RELEASE_RUNS, &ReleaseRunsRequest { runs: Some(runs), by: caller::login_name() })
                .await?
                .released;
        }
        Ok(self.receipt.print(
            &ReleaseRunsReply { released },
            format_args!("Released {}.", text::count(released as usize, "run")),
        )?)
    }
}

/// Send a signal to each command of a run
#[derive(clap::Args)]
#[command(after_help = "Example:\n  muster signal 3f2a USR1")]
pub struct Signal {
    /// A run's id, the start of it, or its name
    #[arg(value_name = "RUN")]
    id: String,

    /// It goes to the processes that handle it, or if none does to all
    #[arg(value_parser = signals::parse)]
    signal: u32,

    #[command(flatten)]
    receipt: Receipt,
}

impl Signal {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let reply = client.call(runs::SIGNAL_RUN, &SignalRunRequest { id: self.id, signal: self.signal }).await?;
        Ok(self.receipt.print(
            &reply,
            format_args!("Sent {} to {}.", signals::name(self.signal), text::count(reply.commands as usize, "command")),
        )?)
    }
}
