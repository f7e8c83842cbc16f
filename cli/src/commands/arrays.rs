//! What several commands show of an array: its progress, its tasks, and what failed.

use std::fmt;

use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use indicatif::{ProgressBar, ProgressStyle};
use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::*;

use super::{PAGE_SIZE, ps};
use crate::client::Client;
use crate::terminal::{note, short, shortened};

const FAILURES_SHOWN: u32 = 10;

pub struct Counts {
    total: u64,
    done: u64,
    running: u64,
    /// Or lost.
    failed: u64,
}

impl Counts {
    /// `None` unless the run is an array.
    pub fn of(run: &Run) -> Option<Self> {
        let count = |state: RunState| run.tasks.get(&state.word()).copied().unwrap_or_default();
        let failed = count(RunState::Failed) + count(RunState::Lost);
        let (total, done) = (run.tasks.values().sum(), count(RunState::Succeeded) + failed);
        (!run.tasks.is_empty()).then(|| Self { total, done, running: count(RunState::Running), failed })
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.done, self.total)?;
        if self.failed > 0 { write!(f, " ({} failed)", self.failed) } else { Ok(()) }
    }
}

/// On stderr, if that is a terminal. It is erased when dropped.
pub struct Bar(ProgressBar);

impl Bar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}  {msg}  {elapsed}, {eta} left");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is sound"));
        Self(bar.with_finish(indicatif::ProgressFinish::AndClear))
    }

    pub fn show(&self, Counts { total, done, running, failed }: Counts) {
        self.0.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.0.set_message(format!("{running} running, {failed} failed"));
    }
}

/// By index, from `request.first` on.
pub fn tasks(client: &Client, request: ListTasksRequest) -> impl Stream<Item = anyhow::Result<Task>> {
    let pages = stream::try_unfold(Some(request), async |request| {
        let Some(request) = request else { return anyhow::Ok(None) };
        let page = client.call(runs::LIST_TASKS, &request).await?;
        Ok(Some((stream::iter(page.tasks).map(Ok), page.next.map(|first| ListTasksRequest { first, ..request }))))
    });
    pages.try_flatten()
}

pub fn listing_of(run: &Run, states: &[RunState]) -> ListTasksRequest {
    let states = states.iter().map(|state| (*state).into()).collect();
    ListTasksRequest { id: run.id.clone(), first: 0, page_size: PAGE_SIZE, states, placed_only: false }
}

/// How a task that did not succeed ended.
fn describe_end(task: &Task) -> String {
    let end = task.exit_code.map_or_else(|| task.state().word(), |code| format!("exited with {code}"));
    let cause = if task.message.is_empty() { String::new() } else { format!(": {}", task.message) };
    format!("{end} on {}{cause}", task.node_name)
}

pub fn say_it_succeeded(run: &Run) {
    let (Some(counts), Some(time), RunState::Succeeded) = (Counts::of(run), ps::run_time(run), run.state()) else {
        return;
    };
    let (id, tasks, time) = (short(&run.id), text::count(counts.total as usize, "task"), text::span(time));
    note(format_args!("muster: run {id} succeeded: {tasks} in {time}; `muster logs {id}` prints their output"));
}

/// Says nothing unless the run is an array with failures.
pub async fn list_failures(client: &Client, run: &Run) -> anyhow::Result<()> {
    let Some(Counts { failed: failed @ 1.., .. }) = Counts::of(run) else { return Ok(()) };
    let request =
        ListTasksRequest { page_size: FAILURES_SHOWN, ..listing_of(run, &[RunState::Failed, RunState::Lost]) };
    let first: Vec<_> = tasks(client, request).take(failed.min(FAILURES_SHOWN.into()) as usize).try_collect().await?;
    for task in &first {
        let line =
            if task.line.is_empty() { String::new() } else { format!(" ({})", shortened(task.line.clone(), 60)) };
        note(format_args!("  task {}{line} {}", task.index, describe_end(task)));
    }
    let id = short(&run.id);
    if let more @ 1.. = failed - first.len() as u64 {
        note(format_args!("  and {more} more, which `muster show {id} --state failed,lost` lists"));
    }
    note(format_args!("muster: see `muster logs {id} --task N`, and `muster rerun {id} --failed`"));
    Ok(())
}
