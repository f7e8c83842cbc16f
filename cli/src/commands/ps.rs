//! `muster ps`.

use std::time::Duration;

use muster_common::settings::SELECTORS;
use muster_common::{Time, resources, text};
use muster_proto::v1::*;

use super::period::Period;
use super::states::States;
use super::{Format, PAGE_SIZE, arrays, ray_run};
use crate::client::Client;
use crate::terminal::{self, Table, short, shortened};

const DEFAULT_LIMIT: usize = 100;

/// List the runs that are pending or running, and under Ray its jobs and what waits
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  muster ps\n  muster ps --all --json\n  muster ps --state failed,lost --node gpu-7\n  muster ps --since 2d"
)]
pub struct Ps {
    /// List finished runs too
    #[arg(long, short)]
    all: bool,

    /// The most runs to list, or 0 for all: the oldest, or the newest if finished runs are listed [default: 100 in a table]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,

    /// List only Ray's jobs, and its actors and groups that wait; with --json, they are otherwise left out
    #[arg(long, conflicts_with_all = ["all", "any_of", "name", "node", "owner", "since", "until"], help_heading = SELECTORS)]
    ray: bool,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    states: States,

    /// Only runs of this name
    #[arg(long, help_heading = SELECTORS)]
    name: Option<String>,

    /// Only the runs of this owner
    #[arg(long, value_name = "OWNER", help_heading = SELECTORS)]
    owner: Option<String>,

    /// Only runs that are, or were, on the node of this name
    #[arg(long, value_name = "NODE", help_heading = SELECTORS)]
    node: Option<String>,

    #[command(flatten)]
    period: Period,
}

impl Ps {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let limit = match self.limit {
            None if !self.format.json => DEFAULT_LIMIT,
            None | Some(0) => usize::MAX,
            Some(limit) => limit,
        };
        let is_filtered = self.states.is_given()
            || self.period.is_given()
            || [&self.name, &self.node, &self.owner].iter().any(|it| it.is_some());
        let mut of_ray = Vec::new();
        if self.ray || !(self.format.json || is_filtered) {
            let request = ListRayWorkRequest { limit: limit.try_into().unwrap_or(0) };
            of_ray = client.call(cluster::LIST_RAY_WORK, &request).await?.work;
        }
        if self.ray {
            return Ok(if self.format.json { terminal::json(&of_ray) } else { table_of_ray(of_ray) }?);
        }
        if self.period.is_given() {
            client.require_0_3().await?;
        }
        let all = self.all || self.period.is_given();
        let states = self.states.for_listing();
        let mut request = ListRunsRequest {
            since_at_ms: self.period.since.unwrap_or_default(),
            until_at_ms: self.period.until.unwrap_or_default(),
            node_now: false,
            include_finished: all,
            newest_first: all || states.iter().any(|state| state.is_final()),
            states: states.into_iter().map(Into::into).collect(),
            name: self.name.unwrap_or_default(),
            node: self.node.unwrap_or_default(),
            owner: self.owner.unwrap_or_default(),
            // One more than the limit shows whether there are more.
            page_size: limit.saturating_add(1).min(PAGE_SIZE as usize) as u32,
            page_token: String::new(),
        };
        let mut runs = Vec::new();
        loop {
            let page = client.call(runs::LIST_RUNS, &request).await?;
            runs.extend(page.runs.into_iter().filter(|run| self.states.includes(run)));
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() || runs.len() > limit {
                break;
            }
        }
        let has_more = runs.len() > limit;
        runs.truncate(limit);
        if request.newest_first {
            runs.reverse();
        }
        if self.format.json {
            return Ok(terminal::json(&runs)?);
        }
        match (runs.is_empty(), of_ray.is_empty()) {
            (_, true) => table(runs)?,
            (true, false) => table_of_ray(of_ray)?,
            (false, false) => table(runs).and_then(|()| terminal::line("")).and_then(|()| table_of_ray(of_ray))?,
        }
        if has_more {
            let end = if request.newest_first { "newest" } else { "oldest" };
            terminal::note(format_args!("muster: these are the {end} {limit}; `--limit 0` lists them all"));
        }
        Ok(())
    }
}

fn table_of_ray(work: Vec<RayWork>) -> std::io::Result<()> {
    let row = |RayWork { kind, id, name, state, detail, since_at_ms, .. }| {
        let age = if since_at_ms == 0 { "-".into() } else { terminal::ago(since_at_ms) };
        [kind, short(&id).into(), shortened(name, 40), state, age, shortened(detail, 60)]
    };
    terminal::table(["KIND", "ID", "NAME", "STATE", "AGE", "RUNS OR ASKS FOR"], work.into_iter().map(row))
}

pub fn table(runs: Vec<Run>) -> std::io::Result<()> {
    let headings = ["ID", "NAME", "STATE", "EXIT", "AGE", "TIME", "TASKS", "OWNER", "NODES", "RESOURCES", "COMMAND"];
    Table::new(headings)
        .sparing(&["RESOURCES", "AGE", "NODES", "OWNER", "TIME"])
        .one_line_each()
        .print(ray_run::listing::fold(runs).into_iter().map(row))
}

fn row(run: Run) -> [String; 11] {
    let spec = run.spec.clone().unwrap_or_default();
    [
        short(&run.id).into(),
        spec.name.clone(),
        run.state_word(),
        run.exit_code.map(|code| code.to_string()).unwrap_or_default(),
        terminal::ago(run.submitted_at_ms),
        run_time(&run).map(text::span).unwrap_or_default(),
        arrays::Counts::of(&run).map(|counts| counts.to_string()).unwrap_or_default(),
        shortened(run.owner.clone(), 24),
        shortened(run.node_names.join(","), 32),
        describe_resources(&spec),
        shortened(text::quoted(spec.typed_command()), 60),
    ]
}

/// Of its latest attempt. `None` if that has not started.
pub fn run_time(run: &Run) -> Option<Duration> {
    if run.state().is_final() && run.run_time_ms > 0 {
        return Some(Duration::from_millis(run.run_time_ms));
    }
    let has_started = run.started_at_ms > 0 && (!run.nodes.is_empty() || !run.tasks.is_empty());
    let end = if run.state().is_final() { run.ended_at_ms } else { Time::now().unix_ms() };
    has_started.then(|| Duration::from_millis(end.saturating_sub(run.started_at_ms)))
}

pub fn describe_resources(spec: &RunSpec) -> String {
    let replicas = spec.replicas.filter(|count| *count > 1).map(|count| format!("{count} × ")).unwrap_or_default();
    replicas + &resources::describe(&spec.resources)
}
