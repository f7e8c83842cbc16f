//! `muster run`, `ps`, `logs`, `wait`, `cancel` and `why`.

use std::time::Duration;

use anyhow::Context;
use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::{Invalid, Labels, Quantity, RunId, process, require, text, time};
use muster_proto::Word;
use muster_proto::v1::{self, *};

use super::attend::{self, Attendance, Output};
use super::{Format, relay};
use crate::client::Client;
use crate::terminal::{self, line, short};

const RUN_HELP: &str = "\
Examples:
  muster run -- hostname
  muster run --cpus 4 --memory 8GiB --gpus 0.5 -- python train.py
  muster run --label 'zone=in(a,b)' --deadline 5m --detach -- ./report.sh
  muster run --replicas 4 --strategy strict-spread --gpus 1 -- python ddp.py

It exits with the command's code, or with 124 after a deadline or time limit, 125 if the node was lost or Muster
itself failed, 126 if the command cannot be started, 127 if it is not found, and 130 if the run was cancelled.";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Arrangement {
    /// As few nodes as there is room for
    Pack,
    /// As many nodes as there is room for
    Spread,
    /// One node
    #[value(alias = "strict_pack")]
    StrictPack,
    /// A node each
    #[value(alias = "strict_spread")]
    StrictSpread,
}

/// Run a command on a node where it fits, and pass on its output and its exit code
#[derive(clap::Args)]
#[command(after_help = RUN_HELP)]
pub struct Run {
    /// CPUs for each replica [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<Quantity>,

    /// Memory for each replica
    #[arg(long, value_name = "SIZE", value_parser = resources::parse_memory)]
    memory: Option<Quantity>,

    /// GPUs for each replica: a whole number, or a share of one
    #[arg(long, value_name = "N")]
    gpus: Option<Quantity>,

    /// A custom resource for each replica; may be repeated
    #[arg(long, value_name = "K=V", value_delimiter = ',', value_parser = resources::parse_entry)]
    resource: Vec<(String, Quantity)>,

    /// Select nodes: k=v, k=!v, k=in(a,b) or k=!in(a,b); may be repeated
    #[arg(long, value_name = "K=V", value_parser = text::parse_pair)]
    label: Vec<(String, String)>,

    /// Start this many copies together, each with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,

    /// How the replicas share nodes
    #[arg(long, value_enum, default_value = "pack")]
    strategy: Arrangement,

    /// A name, which serves wherever the id does
    #[arg(long)]
    name: Option<String>,

    /// Set a variable, or pass one on from here if there is no `=`; may be repeated
    #[arg(long, value_name = "K[=V]", value_parser = parse_variable)]
    env: Vec<(String, String)>,

    /// The working directory on the node [default: the raylet's]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,

    /// Give up if there is no place within this long
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    deadline: Option<Duration>,

    /// Stop the command after it has run for this long
    #[arg(long, value_name = "DURATION", value_parser = text::parse_period)]
    time_limit: Option<Duration>,

    /// Start again, up to this many times, if a node is lost
    #[arg(long, default_value_t = 0, value_name = "N")]
    retries: u32,

    /// Print the run's id, and return at once
    #[arg(long, short)]
    detach: bool,

    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

fn parse_variable(entry: &str) -> anyhow::Result<(String, String)> {
    Ok(match entry.split_once('=') {
        Some((name, value)) => (name.into(), value.into()),
        None => (entry.into(), std::env::var(entry).ok().context("it is not set here; write NAME=VALUE")?),
    })
}

impl Run {
    pub async fn run(self, client: &Client) -> anyhow::Result<u8> {
        let (detach, interrupted) = (self.detach, process::stop_signal());
        let request = SubmitRunRequest { spec: Some(self.spec()?), id: RunId::random().to_string() };
        let run = client.try_call(runs::SUBMIT_RUN, &request).await.map_err(|status| {
            let is_uncertain = matches!(status.code(), tonic::Code::Unavailable | tonic::Code::DeadlineExceeded)
                && std::error::Error::source(&status).is_none();
            let error = client.failure(status);
            if is_uncertain {
                anyhow::anyhow!("{error}; if the run was accepted, its id is {}", request.id)
            } else {
                error
            }
        })?;
        if detach {
            line(&run.id)?;
            attend::say_why_waiting(client, &run.id, &mut Verdict::Unspecified).await;
            return Ok(0);
        }
        let ended = Attendance::new(client, run, Output::Attached).own(interrupted).await?;
        Ok(attend::conclude(&ended))
    }

    fn spec(self) -> Result<RunSpec, Invalid> {
        let built_in = [(CPU, self.cpus), (MEMORY, self.memory), (GPU, self.gpus)].into_iter();
        let resources =
            self.resource.into_iter().chain(built_in.filter_map(|(name, quantity)| Some((name.into(), quantity?))));
        let labels = Labels::from_iter(self.label.iter().cloned());
        require!(
            labels.len() == self.label.len(),
            "--label names a key twice; for a choice of values, write k=in(a,b)"
        );
        let strategy = match self.strategy {
            Arrangement::Pack => Strategy::Pack,
            Arrangement::Spread => Strategy::Spread,
            Arrangement::StrictPack => Strategy::StrictPack,
            Arrangement::StrictSpread => Strategy::StrictSpread,
        };
        Ok(RunSpec {
            command: self.command,
            resources: resources.map(|(name, quantity)| (name, quantity.as_f64())).collect(),
            labels,
            replicas: self.replicas,
            strategy: strategy.into(),
            name: self.name.unwrap_or_default(),
            env: self.env.into_iter().collect(),
            cwd: self.cwd.unwrap_or_default(),
            deadline_ms: self.deadline.map(time::millis),
            time_limit_ms: self.time_limit.map(time::millis),
            retries: self.retries,
            attached: !self.detach,
        })
    }
}

/// List the runs that are pending or running
#[derive(clap::Args)]
pub struct List {
    /// List finished runs too
    #[arg(long, short)]
    all: bool,

    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let runs = client.call(runs::LIST_RUNS, &ListRunsRequest { include_finished: self.all }).await?.runs;
        let headings = ["ID", "NAME", "STATE", "EXIT", "AGE", "NODES", "RESOURCES", "COMMAND"];
        Ok(if self.format.json { terminal::json(&runs) } else { terminal::table(headings, runs.into_iter().map(row)) }?)
    }
}

fn row(run: v1::Run) -> [String; 8] {
    let (state, spec) = (run.state().word(), run.spec.unwrap_or_default());
    let replicas = spec.replicas.filter(|count| *count > 1).map(|count| format!("{count} × ")).unwrap_or_default();
    let resources = replicas + &resources::describe(&spec.resources);
    let exit = run.exit_code.map(|code| code.to_string()).unwrap_or_default();
    let [nodes, command] = [(run.node_names.join(","), 32), (terminal::quoted(&spec.command), 60)].map(
        |(whole, room)| match text::clipped(&whole, room) {
            start if start.len() < whole.len() => format!("{start}…"),
            _ => whole,
        },
    );
    [short(&run.id).into(), spec.name, state, exit, terminal::ago(run.submitted_at_ms), nodes, resources, command]
}

#[derive(clap::Args)]
pub struct Target {
    /// A run's id, the start of it, or its name
    id: String,
}

impl Target {
    async fn get(self, client: &Client) -> anyhow::Result<v1::Run> {
        client.call(runs::GET_RUN, &RunRef { id: self.id }).await
    }

    pub async fn wait(self, client: &Client) -> anyhow::Result<u8> {
        let run = self.get(client).await?;
        Ok(attend::conclude(&Attendance::new(client, run, Output::Ignored).until_the_end().await?))
    }

    pub async fn cancel(self, client: &Client) -> anyhow::Result<()> {
        let run = client.call(runs::CANCEL_RUN, &RunRef { id: self.id }).await?;
        let ended = Attendance::new(client, run, Output::Ignored).until_the_end().await?;
        let outcome = if ended.state() == RunState::Cancelled {
            "is cancelled".into()
        } else {
            format!("had already ended: {}", ended.state().word())
        };
        Ok(line(format_args!("Run {} {outcome}.", short(&ended.id)))?)
    }
}

/// Print a run's output: its stdout on stdout, and its stderr on stderr
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster logs 3f2a\n  muster logs --follow nightly")]
pub struct Logs {
    #[command(flatten)]
    target: Target,

    /// Go on until the run ends
    #[arg(long, short)]
    follow: bool,
}

impl Logs {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let run = self.target.get(client).await?;
        if self.follow {
            return Attendance::new(client, run, Output::Followed).until_the_end().await.map(drop);
        }
        if run.nodes.is_empty() {
            terminal::note(format_args!(
                "muster: run {} has not started: it is {}",
                short(&run.id),
                run.state().word()
            ));
        }
        relay::print_so_far(client, &run).await
    }
}

/// Say why a run, a Ray actor or a Ray placement group is not running
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster why 3f2a\n  muster why --gcs 127.0.0.1:6379 my-actor")]
pub struct Why {
    /// An id, the start of it, or a name
    id: String,

    #[command(flatten)]
    format: Format,
}

impl Why {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let why = client.call(cluster::EXPLAIN, &ExplainRequest { id: self.id }).await?;
        if self.format.json {
            return Ok(terminal::json(&why)?);
        }
        line(format_args!("{} {}: {}", why.subject, short(&why.id), why.summary))?;
        if matches!(why.verdict(), Verdict::Busy | Verdict::Never) {
            let reasons = why.nodes_by_reason.iter().map(|(reason, count)| {
                [format!("  {}", reason.replace('_', " ")), text::count(*count as usize, "node")]
            });
            let nearest = why.nearest_miss.iter().map(|miss| {
                [
                    "  nearest miss".into(),
                    format!(
                        "{} ({}), with {} free",
                        miss.node_name,
                        short(&miss.node_id),
                        resources::describe(&miss.free)
                    ),
                ]
            });
            let age =
                ["  reports".into(), format!("at most {} old", text::span(Duration::from_millis(why.report_age_ms)))];
            terminal::table(["", ""], reasons.chain(nearest).chain([age]))?;
        }
        Ok(())
    }
}
