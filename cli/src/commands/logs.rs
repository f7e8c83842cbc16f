//! `muster logs`.

use std::collections::BTreeMap;
use std::pin::pin;

use anyhow::{Context, ensure};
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
  muster logs sweep --merged

Lines of several replicas or tasks start with the rank or the index. It exits with 1 if any output is missing.";

/// Print a run's output: its stdout on stdout, and its stderr on stderr
#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Logs {
    /// A run's id, the start of it, or its name
    #[arg(value_name = "RUN")]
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

    /// Of a `rerun --failed`: with the tasks that had succeeded before it, as if they were one array
    #[arg(long, conflicts_with_all = ["task", "rank", "attempt"], help_heading = SELECTORS)]
    merged: bool,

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
            None if is_array && self.merged => {
                print_each_task(client, &with_earlier(client, run).await?, selection).await?
            }
            None if is_array => print_each_task(client, &[run], selection).await?,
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

/// An array, and before it those whose failed tasks it repeats, the first of them first.
async fn with_earlier(client: &Client, run: Run) -> anyhow::Result<Vec<Run>> {
    let mut runs = vec![run];
    while let Some(id) = runs[0].spec.as_ref().map(|spec| &spec.completes).filter(|id| !id.is_empty()) {
        let earlier = client.call(runs::GET_RUN, &RunRef::new(id)).await;
        let earlier = earlier.with_context(|| format!("the other tasks are those of run {}", short(id)))?;
        runs.insert(0, earlier);
    }
    Ok(runs)
}

/// Each task of the first of `runs`, from the last that has it. They go in order of index, so when following, a slow
/// task holds back the output of those after it.
async fn print_each_task(client: &Client, runs: &[Run], selection: Selection) -> anyhow::Result<Copied> {
    let [first, reruns @ ..] = runs else { return Ok(Copied::Whole) };
    let mut repeated = BTreeMap::new();
    for run in reruns {
        let tasks = arrays::tasks(client, arrays::listing_of(run, &[])).map_ok(|task| (task.index, (run, task)));
        repeated.extend(tasks.try_collect::<Vec<_>>().await?);
    }
    let placed_only = !selection.cursor.follow && reruns.is_empty();
    let mut tasks = pin!(arrays::tasks(client, ListTasksRequest { placed_only, ..arrays::listing_of(first, &[]) }));
    let mut copied = Copied::Whole;
    let (mut ended, mut ended_of) = (Vec::new(), first);
    let is_plain = selection.attempt.is_none() && selection.cursor.tail_lines.is_none();
    while let Some(task) = tasks.try_next().await? {
        let (run, task) = repeated.remove(&task.index).unwrap_or((first, task));
        let is_awaited = selection.cursor.follow && task.state() == RunState::Pending;
        let has_output = match selection.attempt {
            Some(attempt) => attempt < task.attempt || (attempt == task.attempt && task.has_output),
            None => task.has_output || is_awaited,
        };
        if !has_output {
            continue;
        }
        let goes_with_others = is_plain && task.state().is_final();
        if !goes_with_others || ended.len() == MAX_TASKS_READ || run.id != ended_of.id {
            copied = copied.max(relay::print_ended_tasks(client, ended_of, &ended, selection).await?);
            (ended, ended_of) = (Vec::new(), run);
        }
        if goes_with_others {
            ended.push(task.index);
        } else {
            let relay = Relay::of_task(client, run, task.index, selection).prefixed(task.index);
            copied = copied.max(relay.print_task().await?);
        }
    }
    Ok(copied.max(relay::print_ended_tasks(client, ended_of, &ended, selection).await?))
}
