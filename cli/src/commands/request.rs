//! The flags that say what a run asks for. `muster run`, `update` and `rerun` share them.

use std::time::Duration;

use anyhow::{Context, ensure};
use clap::builder::NonEmptyStringValueParser;
use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::settings::SELECTORS;
use muster_common::{Labels, Quantity, signals, text, time};
use muster_proto::v1::*;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Arrangement {
    /// As few nodes as it fits on
    Pack,
    /// As many nodes as it fits on
    Spread,
    /// One node
    #[value(alias = "strict_pack")]
    StrictPack,
    /// A node each
    #[value(alias = "strict_spread")]
    StrictSpread,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RetriedCause {
    /// Its node or GPU failed; this is always covered
    Lost,
    /// It exited with a code other than 0
    Failure,
    /// It reached its --time-limit
    #[value(alias = "time_limit")]
    TimeLimit,
}

#[derive(clap::Args)]
pub struct Request {
    /// CPUs for each replica or task [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<Quantity>,

    /// Memory for each replica or task, which is also its limit
    #[arg(long, value_name = "SIZE", value_parser = resources::parse_memory)]
    memory: Option<Quantity>,

    /// GPUs for each replica or task: a whole number, or a share of one
    #[arg(long, value_name = "N")]
    gpus: Option<Quantity>,

    /// A custom resource for each replica or task; may be repeated
    #[arg(long, value_name = "K=V", value_delimiter = ',', value_parser = resources::parse_entry)]
    resource: Vec<(String, Quantity)>,

    /// Select nodes: k=v, k=!v, k=in(a,b) or k=!in(a,b); may be repeated
    #[arg(long, value_name = "K=V", value_parser = text::parse_pair)]
    label: Vec<(String, String)>,

    /// Go before runs of a lower priority, and stop those that are preemptible if need be [default: 0]
    #[arg(long, value_name = "N")]
    priority: Option<i32>,

    /// It may be stopped for other work, and then waits again; it may pass your limit
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    preemptible: Option<bool>,

    /// Start this many copies together, each with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,

    /// How the replicas share nodes [default: pack]
    #[arg(long, value_enum)]
    strategy: Option<Arrangement>,

    /// Keep the replicas on nodes that have one value of this label, such as a rack
    #[arg(long, value_name = "LABEL")]
    same: Option<String>,

    /// The most tasks that run at once [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_parallel: Option<u32>,

    /// A name, which serves wherever the id does
    #[arg(long)]
    name: Option<String>,

    /// The working directory; a node that lacks it is passed over [default: this one]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,

    /// Give up if there is no place within this long
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    deadline: Option<Duration>,

    /// Stop the command after it has run for this long
    #[arg(long, value_name = "DURATION", value_parser = text::parse_period)]
    time_limit: Option<Duration>,

    /// Send this signal that long before a time limit, a preemption or a drain's deadline, as in USR1@2m
    #[arg(long, value_name = "SIGNAL@DURATION", value_parser = parse_warning)]
    warn: Option<Warning>,

    /// The time from SIGTERM to SIGKILL [default: the raylet's, 5s unless set]
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    grace: Option<Duration>,

    /// Start again, up to this many times, if a node is lost or for what --retry-on names [default: 0]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,

    /// What else --retries covers
    #[arg(long, value_name = "CAUSE", value_enum, value_delimiter = ',')]
    retry_on: Vec<RetriedCause>,

    /// How long to wait for a dead node to come back with the run [default: the GCS's, 5m unless set]
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    lost_after: Option<Duration>,

    /// Append stdout and stderr to this file on the node instead; it may have {run}, {task}, {rank} and {attempt}
    #[arg(long, value_name = "PATH")]
    output: Option<String>,

    /// Run on the node of this name
    #[arg(long, value_name = "NODE", value_parser = NonEmptyStringValueParser::new(), help_heading = SELECTORS)]
    node: Option<String>,
}

impl Request {
    /// The flags that were given, as fields of a spec.
    pub fn into_change(mut self) -> anyhow::Result<SpecChange> {
        if let Some(cwd) = self.cwd.as_mut().filter(|cwd| !cwd.starts_with(['/', '~'])) {
            *cwd = format!("{}/{cwd}", super::caller::directory()?);
        }
        let mut fields = Vec::new();
        let mut note = |field: &str, is_given: bool| fields.extend(is_given.then(|| field.to_owned()));
        note("name", self.name.is_some());
        note("node", self.node.is_some());
        note("priority", self.priority.is_some());
        note("preemptible", self.preemptible.is_some());
        note("replicas", self.replicas.is_some());
        note("strategy", self.strategy.is_some());
        note("same", self.same.is_some());
        note("max_parallel", self.max_parallel.is_some());
        note("cwd", self.cwd.is_some());
        note("output", self.output.is_some());
        note("deadline_ms", self.deadline.is_some());
        note("time_limit_ms", self.time_limit.is_some());
        note("warning", self.warn.is_some());
        note("grace_ms", self.grace.is_some());
        note("retries", self.retries.is_some());
        note("retry_on", !self.retry_on.is_empty());
        note("lost_after_ms", self.lost_after.is_some());
        Ok(SpecChange { fields, values: Some(self.into_spec()?) })
    }

    /// What is not given has its default. It has an `array` only for the sake of `max_parallel`.
    pub fn into_spec(self) -> anyhow::Result<RunSpec> {
        let built_in = [(CPU, self.cpus), (MEMORY, self.memory), (GPU, self.gpus)].into_iter();
        let mut resources = self.resource;
        resources.extend(built_in.filter_map(|(name, quantity)| Some((name.into(), quantity?))));
        text::check_distinct("the resource", resources.iter().map(|(name, _)| name.as_str()))?;
        let labels = Labels::from_iter(self.label.iter().cloned());
        ensure!(labels.len() == self.label.len(), "--label names a key twice; for a choice of values, write k=in(a,b)");
        Ok(RunSpec {
            resources: resources.into_iter().map(|(name, quantity)| (name, quantity.as_f64())).collect(),
            labels,
            name: self.name.unwrap_or_default(),
            node: self.node.unwrap_or_default(),
            priority: self.priority.unwrap_or_default(),
            preemptible: self.preemptible.unwrap_or_default(),
            replicas: self.replicas,
            strategy: self.strategy.map_or(Strategy::Pack, Into::into).into(),
            same: self.same.unwrap_or_default(),
            array: self.max_parallel.map(|max_parallel| Array { max_parallel, ..Array::default() }),
            cwd: self.cwd.unwrap_or_default(),
            output: self.output.unwrap_or_default(),
            deadline_ms: self.deadline.map(time::millis),
            time_limit_ms: self.time_limit.map(time::millis),
            warning: self.warn,
            grace_ms: self.grace.map(time::millis),
            retries: self.retries.unwrap_or_default(),
            retry_on: self.retry_on.into_iter().map(|cause| Cause::from(cause).into()).collect(),
            lost_after_ms: self.lost_after.map(time::millis),
            ..RunSpec::default()
        })
    }
}

impl From<Arrangement> for Strategy {
    fn from(arrangement: Arrangement) -> Self {
        match arrangement {
            Arrangement::Pack => Self::Pack,
            Arrangement::Spread => Self::Spread,
            Arrangement::StrictPack => Self::StrictPack,
            Arrangement::StrictSpread => Self::StrictSpread,
        }
    }
}

impl From<RetriedCause> for Cause {
    fn from(cause: RetriedCause) -> Self {
        match cause {
            RetriedCause::Lost => Self::Lost,
            RetriedCause::Failure => Self::Failure,
            RetriedCause::TimeLimit => Self::TimeLimit,
        }
    }
}

fn parse_warning(warning: &str) -> anyhow::Result<Warning> {
    let (signal, before) = warning.split_once('@').context("expected a signal and how long before, such as USR1@2m")?;
    Ok(Warning { signal: signals::parse(signal)?, before_ms: time::millis(text::parse_duration(before)?) })
}
