//! `muster logs`.

use std::pin::pin;

use anyhow::ensure;
use futures_util::TryStreamExt;
use muster_common::settings::SELECTORS;
use muster_proto::Word;
use muster_proto::v1::*;

use super::arrays;
use super::follow::Follower;
use super::relay::{self, Copied, Relay, Selection};
use crate::client::Client;
use crate::terminal::{note, short};

const HELP: &str = "\
Examples:
  muster logs 3f2a
  muster logs --follow nightly
  muster logs sweep --task 17 --tail 20

Lines of several replicas or tasks start with the rank or the index. It exits with 1 if any output is missing.";

/// Print a run's output: its stdout on stdout, and its stderr on stderr
#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Logs {
    /// A run's id, the start of it, or its name
    id: String,

    /// Go on until the run ends
    #[arg(long, short)]
    follow: bool,

    /// Start this many lines before the end of stdout, and of stderr
    #[arg(long, value_name = "N")]
    tail: Option<u32>,

    /// Only this task of an array
    #[arg(long, value_name = "N", help_heading = SELECTORS)]
    task: Option<u32>,

    /// Only this replica
    #[arg(long, value_name = "N", conflicts_with = "task", help_heading = SELECTORS)]
    rank: Option<u32>,

    /// This attempt, counted from 0 [default: the latest]
    #[arg(long, value_name = "N", help_heading = SELECTORS)]
    attempt: Option<u32>,
}

impl Logs {
    pub async fn run(self, client: &Client) -> anyhow::Result<u8> {
        let run = client.call(runs::GET_RUN, &RunRef::new(&self.id)).await?;
        let id = short(&run.id);
        let replicas = run.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
        let is_array = !run.tasks.is_empty();
        ensure!(is_array || self.task.is_none(), "run {id} is not an array, so it has no tasks");
        ensure!(!is_array || self.rank.is_none(), "run {id} is an array, so it has no ranks: pass --task");
        ensure!(self.rank < Some(replicas), "the highest rank of run {id} is {}", replicas - 1);
        if let Some(spec) = run.spec.as_ref().filter(|spec| !spec.output.is_empty()) {
            note(format_args!("muster: run {id} writes its output to {} on its node", spec.output));
        }

        let cursor = OutputCursor { follow: self.follow, tail_lines: self.tail, ..OutputCursor::default() };
        let selection = Selection { rank: self.rank, attempt: self.attempt, cursor };
        let copied = match self.task {
            Some(index) => Relay::of_task(client, &run, index, selection).print_task().await?,
            None if is_array => print_each_task(client, &run, selection).await?,
            None if self.follow && self.attempt.is_none() => {
                Follower::new(client, run).printing(selection).follow().await?.output
            }
            None => {
                if run.nodes.is_empty() && self.attempt.is_none() {
                    note(format_args!("muster: run {id} has not started: it is {}", run.state().word()));
                }
                relay::print_so_far(client, &run, selection).await?
            }
        };
        Ok(u8::from(copied == Copied::Incomplete))
    }
}

/// In order of index, so when following, a slow task holds back the output of those after it.
async fn print_each_task(client: &Client, run: &Run, selection: Selection) -> anyhow::Result<Copied> {
    let listing = ListTasksRequest { placed_only: !selection.cursor.follow, ..arrays::listing_of(run, &[]) };
    let mut tasks = pin!(arrays::tasks(client, listing));
    let mut copied = Copied::Whole;
    let mut ended = Vec::new();
    let is_plain = selection.attempt.is_none() && selection.cursor.tail_lines.is_none();
    while let Some(task) = tasks.try_next().await? {
        let is_awaited = selection.cursor.follow && task.state() == RunState::Pending;
        let has_output = match selection.attempt {
            Some(attempt) => attempt < task.attempt || (attempt == task.attempt && task.has_output),
            None => task.has_output || is_awaited,
        };
        if !has_output {
            continue;
        }
        let goes_with_others = is_plain && task.state().is_final();
        if !goes_with_others || ended.len() == MAX_TASKS_READ {
            copied = copied.max(relay::print_ended_tasks(client, run, &std::mem::take(&mut ended), selection).await?);
        }
        if goes_with_others {
            ended.push(task.index);
        } else {
            let relay = Relay::of_task(client, run, task.index, selection).prefixed(task.index);
            copied = copied.max(relay.print_task().await?);
        }
    }
    Ok(copied.max(relay::print_ended_tasks(client, run, &ended, selection).await?))
}
