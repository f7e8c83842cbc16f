//! `muster cancel`.

use anyhow::ensure;
use futures_util::{FutureExt, StreamExt, stream};
use muster_common::settings::SELECTORS;
use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::*;

use super::follow::Follower;
use super::{CALLS_AT_ONCE, Receipt, caller};
use crate::client::Client;
use crate::terminal::{note, short};

const EXAMPLES: &str = "\
Examples:
  muster cancel nightly 81c0
  muster cancel sweep --task 17
  muster cancel --all";

/// End runs, and wait until their processes are gone
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("which").required(true))]
pub struct Cancel {
    /// Each a run's id, the start of it, or its name
    #[arg(group = "which", value_name = "RUN")]
    ids: Vec<String>,

    /// Only this task of the array
    #[arg(long, value_name = "N", conflicts_with_all = ["every", "owner"], help_heading = SELECTORS)]
    task: Option<u32>,

    /// Every run of yours that has not ended; it does not wait
    #[arg(long = "all", id = "every", group = "which", help_heading = SELECTORS)]
    all: bool,

    /// Likewise, of this owner
    #[arg(long, value_name = "OWNER", group = "which", help_heading = SELECTORS)]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    owner: Option<String>,

    #[command(flatten)]
    receipt: Receipt,
}

impl Cancel {
    pub async fn run(mut self, client: &Client) -> anyhow::Result<u8> {
        if let Some(task) = self.task {
            ensure!(self.ids.len() == 1, "--task goes with one run");
            cancel_task(client, TaskRef { run: self.ids.pop().map(caller::signed), task }, self.receipt).await?;
        } else if self.all || self.owner.is_some() {
            let request = CancelRunsRequest { owner: self.owner.unwrap_or_default(), by: caller::login_name() };
            let reply = client.call(runs::CANCEL_RUNS, &request).await?;
            let cancelled = text::count(reply.cancelled as usize, "run");
            self.receipt.print(&reply, format_args!("Cancelled {cancelled} of {}.", reply.owner))?;
        } else {
            return cancel_each(client, self.ids, self.receipt).await;
        }
        Ok(0)
    }
}

async fn cancel_task(client: &Client, request: TaskRef, receipt: Receipt) -> anyhow::Result<()> {
    let run = loop {
        match client.try_call(runs::CANCEL_TASK, &request).await {
            Ok(run) => break run,
            Err(status) => client.ride_out(status).await?,
        }
    };
    let listing = ListTasksRequest { id: run.id.clone(), first: request.task, page_size: 1, ..Default::default() };
    let task = client.call(runs::LIST_TASKS, &listing).await?.tasks.into_iter().find(|task| task.index == request.task);
    let outcome = match task.as_ref().map(Task::state) {
        None => anyhow::bail!("run {} has no task {}", short(&run.id), request.task),
        Some(RunState::Cancelled) => "is cancelled".into(),
        Some(state) if state.is_final() => format!("had already ended: {}", state.word()),
        Some(_) => "is being stopped".into(),
    };
    Ok(receipt.print(&task, format_args!("Task {} of run {} {outcome}.", request.task, short(&run.id)))?)
}

/// One that cannot be cancelled does not spare the others.
async fn cancel_each(client: &Client, ids: Vec<String>, receipt: Receipt) -> anyhow::Result<u8> {
    let found = stream::iter(ids).map(async |id| client.call(runs::GET_RUN, &RunRef::new(id)).await);
    let mut runs = found.buffered(CALLS_AT_ONCE).collect::<Vec<_>>().await;
    // Whatever could take a place goes first, or it would start in the places of the others.
    let waits = |run: &Run| run.state() == RunState::Pending;
    let is_array = |run: &Run| !run.tasks.is_empty();
    let mut uncancelled = Vec::from_iter(runs.iter_mut().filter(|run| run.is_ok()));
    for goes_now in [waits, is_array, |_: &Run| true] {
        let due = uncancelled.extract_if(.., |run| run.as_ref().is_ok_and(goes_now));
        let cancel = |run: &mut anyhow::Result<Run>| {
            let request = caller::signed(run.as_ref().map(|run| run.id.clone()).unwrap_or_default());
            async move { client.call(runs::CANCEL_RUN, &request).await }
        };
        let calls = stream::iter(due).map(|run| cancel(run).map(|cancelled| *run = cancelled));
        calls.buffer_unordered(CALLS_AT_ONCE).collect::<()>().await;
    }
    let (mut ended, mut has_failed) = (Vec::new(), false);
    for cancelled in runs {
        match async { Follower::new(client, cancelled?).follow().await }.await {
            Ok(outcome) => {
                receipt.say(describe_end(&outcome.run))?;
                ended.push(outcome.run);
            }
            Err(error) => {
                note(format_args!("muster: {error:#}"));
                has_failed = true;
            }
        }
    }
    receipt.conclude(&ended)?;
    Ok(has_failed.into())
}

fn describe_end(run: &Run) -> String {
    let id = short(&run.id);
    match run.state() {
        RunState::Cancelled if run.message.is_empty() => format!("Run {id} is cancelled."),
        RunState::Cancelled => format!("Run {id} is cancelled: {}.", run.message),
        state => format!("Run {id} had already ended: {}.", state.word()),
    }
}
