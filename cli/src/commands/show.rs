//! `muster show`.

use std::io::{BufWriter, Write};
use std::pin::pin;
use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use muster_common::{signals, text, time};
use muster_proto::Word;
use muster_proto::v1::*;

use super::states::States;
use super::{Format, arrays, ps, ray_run};
use crate::client::Client;
use crate::stdio;
use crate::terminal::{self, Table, short, shortened};

/// Show one run in full, or an array's tasks
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  muster show 3f2a\n  muster show sweep --tasks --json\n  muster show sweep --state failed"
)]
pub struct Show {
    /// A run's id, the start of it, or its name
    #[arg(value_name = "RUN")]
    id: String,

    /// List an array's tasks; --state implies it
    #[arg(long)]
    tasks: bool,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    states: States,
}

impl Show {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let run = client.call(runs::GET_RUN, &RunRef::new(self.id)).await?;
        if self.tasks || self.states.is_given() {
            let tasks = arrays::tasks(client, arrays::listing_of(&run, &self.states.of_tasks()?));
            return if self.format.json { print_as_json(tasks).await } else { print_as_table(tasks).await };
        }
        if self.format.json {
            return Ok(terminal::json(&run)?);
        }
        let mut rows = vec![("id", run.id.clone())];
        rows.extend(outcome(&run, why_it_waits(client, &run).await));
        rows.extend(ray_run::listing::describe(client, &run).await?);
        rows.extend(request(&run));
        terminal::pairs(rows.into_iter().filter(|(_, text)| !text.is_empty()))?;
        if !run.earlier_attempts.is_empty() {
            terminal::line("")?;
            Table::new(["ATTEMPT", "NODES", "STARTED", "TIME", "CAUSE", "EXIT", "DETAILS"])
                .sparing(&["STARTED"])
                .print(attempt_rows(&run))?;
        }
        Ok(())
    }
}

/// As they come, since there may be millions.
async fn print_as_json(tasks: impl Stream<Item = anyhow::Result<Task>>) -> anyhow::Result<()> {
    let (mut tasks, mut out) = (pin!(tasks), BufWriter::new(stdio::stdout()));
    let mut is_first = true;
    while let Some(task) = tasks.try_next().await? {
        write!(out, "{}\n  {}", if std::mem::take(&mut is_first) { "[" } else { "," }, serde_json::to_string(&task)?)?;
    }
    writeln!(out, "{}", if is_first { "[]" } else { "\n]" })?;
    Ok(out.flush()?)
}

async fn print_as_table(tasks: impl Stream<Item = anyhow::Result<Task>>) -> anyhow::Result<()> {
    const ROWS_AT_ONCE: usize = 1000;
    let mut table = Table::new(["TASK", "STATE", "EXIT", "TIME", "CPU", "MEMORY", "ATTEMPT", "NODE", "LINE", "CAUSE"])
        .sparing(&["ATTEMPT", "CPU", "MEMORY", "TIME"]);
    let mut chunks = pin!(tasks.try_chunks(ROWS_AT_ONCE));
    while let Some(tasks) = chunks.try_next().await.map_err(|failure| failure.1)? {
        table.print_part(tasks.iter().map(task_row))?;
    }
    Ok(table.print_part([])?)
}

async fn why_it_waits(client: &Client, run: &Run) -> Option<String> {
    if run.state() != RunState::Pending {
        return None;
    }
    Some(client.try_call(cluster::EXPLAIN, &ExplainRequest { id: run.id.clone() }).await.ok()?.summary)
}

fn outcome(run: &Run, why_it_waits: Option<String>) -> [(&'static str, String); 20] {
    let time = |ms| if ms == 0 { String::new() } else { terminal::timestamp(ms) };
    let tasks = run.tasks.iter().filter(|(_, count)| **count > 0).map(|(state, count)| format!("{count} {state}"));
    [
        ("state", run.state().word()),
        ("out of touch", run.out_of_touch.clone()),
        ("exit code", run.exit_code.map(|code| code.to_string()).unwrap_or_default()),
        ("cause", why_it_waits.unwrap_or_else(|| run.message.clone())),
        ("tasks", listed(tasks)),
        ("nodes", run.node_names.join(", ")),
        (
            "GPUs",
            listed(
                run.gpu_devices
                    .iter()
                    .map(|gpu| format!("{}:{} {}", gpu.node_name, gpu.index, gpu.uuid).trim_end().into()),
            ),
        ),
        ("kept off", Vec::from_iter(run.avoided.iter().map(|it| format!("{} ({})", it.site(), it.cause))).join("; ")),
        ("attempt", unless_zero(run.attempt)),
        ("preemptions", unless_zero(run.preemptions)),
        ("cancelled by", run.cancelled_by.clone()),
        ("changed by", run.changed_by.clone()),
        ("submitted", time(run.submitted_at_ms)),
        ("started", time(run.started_at_ms)),
        ("ended", time(run.ended_at_ms)),
        ("run time", ps::run_time(run).map(text::span).unwrap_or_default()),
        ("CPU time", if run.peak_memory > 0 { cpu_time(run.cpu_seconds) } else { String::new() }),
        ("peak memory", if run.peak_memory > 0 { text::size(run.peak_memory) } else { String::new() }),
        ("GPU use", run.gpu_use.map(|share| format!("{:.0}%", share * 100.0)).unwrap_or_default()),
        ("peak GPU memory", run.gpu_use.map(|_| text::size(run.peak_gpu_memory)).unwrap_or_default()),
    ]
}

fn request(run: &Run) -> [(&'static str, String); 25] {
    let spec = run.spec.clone().unwrap_or_default();
    let array = spec.array.clone().unwrap_or_default();
    let span = |ms: Option<u64>| ms.map(|ms| text::span(Duration::from_millis(ms))).unwrap_or_default();
    [
        ("name", spec.name.clone()),
        ("owner", spec.owner.clone()),
        ("priority", if spec.priority == 0 { String::new() } else { spec.priority.to_string() }),
        ("preemptible", if spec.preemptible { "yes" } else { "" }.into()),
        ("command", text::quoted(spec.typed_command())),
        (
            "directory",
            std::path::Path::new(&spec.caller_dir).join(&spec.cwd).components().as_path().display().to_string(),
        ),
        ("variables", run.variables.join(", ")),
        ("resources", ps::describe_resources(&spec)),
        ("strategy", spec.replicas.map(|_| spec.strategy().word()).unwrap_or_default()),
        ("labels", listed(spec.labels.iter().map(|(key, value)| format!("{key}={value}")))),
        ("same", spec.same.clone()),
        ("only on", spec.node.clone()),
        ("indexes", array.indexes),
        ("completes", short(&spec.completes).into()),
        ("max parallel", unless_zero(array.max_parallel)),
        ("after", listed(spec.after.iter().map(|id| short(id).to_owned()))),
        ("after any", listed(spec.after_any.iter().map(|id| short(id).to_owned()))),
        ("deadline", span(spec.deadline_ms)),
        ("time limit", span(spec.time_limit_ms)),
        (
            "warning",
            spec.warning
                .map(|it| format!("{}@{}", signals::name(it.signal), span(Some(it.before_ms))))
                .unwrap_or_default(),
        ),
        ("grace", span(spec.grace_ms)),
        ("retries", unless_zero(spec.retries)),
        ("retry on", listed(spec.retry_on().map(Word::word))),
        ("lost after", span(spec.lost_after_ms)),
        ("output", spec.output.clone()),
    ]
}

/// The latest is among them once it has started.
fn attempt_rows(run: &Run) -> impl Iterator<Item = [String; 7]> {
    let latest = (!run.node_names.is_empty()).then(|| Attempt {
        number: run.attempt,
        node_names: run.node_names.clone(),
        started_at_ms: run.started_at_ms,
        ended_at_ms: run.started_at_ms + ps::run_time(run).map_or(0, time::millis),
        cause: Cause::Unspecified.into(),
        exit_code: run.exit_code,
        message: run.state().word(),
    });
    run.earlier_attempts.iter().cloned().chain(latest).map(|attempt| {
        [
            attempt.number.to_string(),
            shortened(attempt.node_names.join(","), 32),
            terminal::timestamp(attempt.started_at_ms),
            text::span(Duration::from_millis(attempt.ended_at_ms.saturating_sub(attempt.started_at_ms))),
            if attempt.cause() == Cause::Unspecified { String::new() } else { attempt.cause().word() },
            attempt.exit_code.map(|code| code.to_string()).unwrap_or_default(),
            attempt.message,
        ]
    })
}

fn task_row(task: &Task) -> [String; 10] {
    let has_run = task.exit_code.is_some() || task.run_time_ms > 0;
    [
        task.index.to_string(),
        task.state().word(),
        task.exit_code.map(|code| code.to_string()).unwrap_or_default(),
        if has_run { text::span(Duration::from_millis(task.run_time_ms)) } else { String::new() },
        task.exit_code.map(|_| cpu_time(task.cpu_seconds)).unwrap_or_default(),
        task.exit_code.map(|_| text::size(task.peak_memory)).unwrap_or_default(),
        unless_zero(task.attempt),
        task.node_name.clone(),
        shortened(task.line.clone(), 60),
        task.message.clone(),
    ]
}

fn cpu_time(seconds: f64) -> String {
    text::span(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

fn listed(items: impl Iterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

fn unless_zero(number: u32) -> String {
    if number == 0 { String::new() } else { number.to_string() }
}
