//! `muster run`.

use std::env::VarError;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::builder::NonEmptyStringValueParser;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::settings::SELECTORS;
use muster_common::{Labels, Quantity, RunId, process, text, time};
use muster_proto::v1::*;

use super::follow::{self, Follower};
use super::relay::Selection;
use super::{arrays, input};
use crate::client::Client;
use crate::stdio;
use crate::terminal::{line, note};

const HELP: &str = "\
Examples:
  muster run -- hostname
  muster run --cpus 4 --memory 8GiB --gpus 0.5 -- python train.py
  muster run --label 'zone=in(a,b)' --deadline 5m --detach -- ./report.sh
  muster run --replicas 4 --strategy strict-spread --gpus 1 -- python ddp.py
  muster run --array 1-1000 --max-parallel 50 -- ./trial.sh
  muster run --tty --node gpu-7 -- bash
  muster run --each-line inputs.txt --after prepare -- ./convert.sh

Exit codes: the command's own, or for an array that of its first task that failed; otherwise
  124  a deadline or time limit passed       126  the command cannot be started
  125  its node was lost, output is missing, 127  it is not found
       or Muster itself failed               130  the run was cancelled";

/// Programs that, given no argument, only read their input.
const INTERACTIVE: [&str; 10] = ["bash", "sh", "zsh", "fish", "dash", "python", "python3", "ipython", "node", "cat"];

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

/// Run a command on a node where it fits, and pass on its output and its exit code
#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Run {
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

    /// Run on the node of this name
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new(), help_heading = SELECTORS)]
    node: Option<String>,

    /// Go before runs of a lower priority; nothing that is running is stopped
    #[arg(long, default_value_t = 0, value_name = "N")]
    priority: i32,

    /// Start this many copies together, each with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,

    /// How the replicas share nodes
    #[arg(long, value_enum, default_value = "pack")]
    strategy: Arrangement,

    /// Run a task for each index, which it finds in MUSTER_TASK: 1-1000, 0-90:10 or 1,4,7-9
    #[arg(long, value_name = "RANGE", group = "tasks", conflicts_with = "replicas", value_parser = NonEmptyStringValueParser::new())]
    array: Option<String>,

    /// Run a task for each line that is not blank, which it finds in MUSTER_LINE; `-` reads stdin
    #[arg(long, value_name = "FILE", group = "tasks", conflicts_with = "replicas")]
    each_line: Option<PathBuf>,

    /// The most tasks that run at once [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_parallel: Option<u32>,

    /// Start only once this run has succeeded, and never if it does not; may be repeated
    #[arg(long, value_name = "ID")]
    after: Vec<String>,

    /// A name, which serves wherever the id does
    #[arg(long)]
    name: Option<String>,

    /// Set a variable, or pass one on from here if there is no `=`; may be repeated
    #[arg(long, value_name = "K[=V]", value_parser = parse_variable)]
    env: Vec<(String, String)>,

    /// The working directory on the node [default: this one, or the raylet's if the node lacks it]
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

    /// How long to wait for a dead node to come back with the run [default: the GCS's, 5m unless set]
    #[arg(long, value_name = "DURATION", value_parser = text::parse_duration)]
    lost_after: Option<Duration>,

    /// Append stdout and stderr to this file on the node instead; it may have {run}, {task}, {rank} and {attempt}
    #[arg(long, value_name = "PATH")]
    output: Option<String>,

    /// Pass this command's input on, byte for byte
    #[arg(long, short = 'i')]
    stdin: bool,

    /// Give the command a terminal, as for a shell
    #[arg(long, short)]
    tty: bool,

    /// Print the run's id, and return at once
    #[arg(long, short)]
    detach: bool,

    /// Print nothing of Muster's own, unless the run fails
    #[arg(long, short)]
    quiet: bool,

    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

pub fn parse_variable(entry: &str) -> anyhow::Result<(String, String)> {
    Ok(match entry.split_once('=') {
        Some((name, value)) => (name.into(), value.into()),
        None => (
            entry.into(),
            match std::env::var(entry) {
                Ok(value) => value,
                Err(VarError::NotPresent) => bail!("it is not set here; write NAME=VALUE"),
                Err(VarError::NotUnicode(_)) => bail!("its value here is not UTF-8"),
            },
        ),
    })
}

/// The owner of what is run under the cluster's token. A container's user may have only a number.
pub fn login_name() -> String {
    let given = ["LOGNAME", "USER"].into_iter().find_map(|name| std::env::var(name).ok().filter(|it| !it.is_empty()));
    given
        .or_else(|| whoami::fallible::username().ok())
        .unwrap_or_else(|| rustix::process::getuid().as_raw().to_string())
}

/// As the shell has it, since the target of a symbolic link may be another path on another machine.
fn caller_dir() -> Option<PathBuf> {
    let real = std::env::current_dir().ok()?;
    let logical = std::env::var_os("PWD").map(PathBuf::from);
    Some(
        logical.filter(|path| path.is_absolute() && path.canonicalize().is_ok_and(|path| path == real)).unwrap_or(real),
    )
}

fn read_lines(path: &Path) -> anyhow::Result<String> {
    let file: Box<dyn Read> = if path == "-" { Box::new(stdio::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    file.take(MAX_LINES_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_LINES_BYTES, "it is larger than {}", text::size(MAX_LINES_BYTES as u64));
    String::from_utf8(bytes).ok().context("it is not text in UTF-8")
}

/// `id` is the one that the run would have.
pub fn explain_submission(client: &Client, status: tonic::Status, id: &str) -> anyhow::Error {
    let is_uncertain = matches!(status.code(), tonic::Code::Unavailable | tonic::Code::DeadlineExceeded)
        && std::error::Error::source(&status).is_none();
    let error = client.failure(status);
    if is_uncertain { anyhow::anyhow!("{error}; if the run was accepted, its id is {id}") } else { error }
}

impl Run {
    pub async fn run(self, client: &Client) -> anyhow::Result<u8> {
        let Self { detach, quiet, stdin, tty, .. } = self;
        if let [program] = &self.command[..]
            && !(stdin || tty)
            && INTERACTIVE.contains(&program.rsplit('/').next().unwrap_or_default())
        {
            note(format_args!("muster: {program} gets no input and will exit: pass --tty to type, or --stdin to pipe"));
        }
        let request = SubmitRunRequest { spec: Some(self.spec()?), id: RunId::random().to_string() };
        let interrupted = process::stop_signal();
        let run = client.try_call(runs::SUBMIT_RUN, &request).await;
        let run = run.map_err(|status| explain_submission(client, status, &request.id))?;
        drop(request);
        if detach {
            line(&run.id)?;
            if run.state().is_final() {
                follow::say_how_it_ended(&run);
            } else if !quiet {
                follow::say_why_waiting(client, &run.id, &mut Verdict::Unspecified).await;
            }
            return Ok(0);
        }
        let cursor = OutputCursor { follow: true, attach: true, ..OutputCursor::default() };
        let feeding = (stdin || tty).then(|| input::feed(client.apart(), run.id.clone(), tty));
        let feeding = OptionFuture::from(feeding).map(|fed| fed.unwrap_or(Ok(())));
        let follower =
            Follower::new(client, run).printing(Selection { rank: None, attempt: None, cursor }).with_progress();
        let outcome = if quiet { follower.quiet() } else { follower }.follow_or_cancel(interrupted, feeding).await?;
        if !quiet {
            arrays::say_it_succeeded(&outcome.run);
        }
        follow::conclude(client, &outcome).await
    }

    fn spec(self) -> anyhow::Result<RunSpec> {
        let is_array = self.array.is_some() || self.each_line.is_some();
        ensure!(!(is_array && (self.stdin || self.tty)), "--stdin and --tty feed one command, not an array");
        let array = Array { max_parallel: self.max_parallel.unwrap_or_default(), ..Array::default() };
        let array = match (self.array, &self.each_line) {
            (Some(indexes), _) => Some(Array { indexes, ..array }),
            (None, Some(path)) => {
                let lines = read_lines(path).with_context(|| format!("cannot read {}", path.display()))?;
                Some(Array { lines, ..array })
            }
            (None, None) => None,
        };
        let built_in = [(CPU, self.cpus), (MEMORY, self.memory), (GPU, self.gpus)].into_iter();
        let mut resources = self.resource;
        resources.extend(built_in.filter_map(|(name, quantity)| Some((name.into(), quantity?))));
        text::check_distinct("the resource", resources.iter().map(|(name, _)| name.as_str()))?;
        let labels = Labels::from_iter(self.label.iter().cloned());
        ensure!(labels.len() == self.label.len(), "--label names a key twice; for a choice of values, write k=in(a,b)");
        let strategy = match self.strategy {
            Arrangement::Pack => Strategy::Pack,
            Arrangement::Spread => Strategy::Spread,
            Arrangement::StrictPack => Strategy::StrictPack,
            Arrangement::StrictSpread => Strategy::StrictSpread,
        };
        Ok(RunSpec {
            command: self.command,
            resources: resources.into_iter().map(|(name, quantity)| (name, quantity.as_f64())).collect(),
            labels,
            replicas: self.replicas,
            strategy: strategy.into(),
            name: self.name.unwrap_or_default(),
            env: self.env.into_iter().collect(),
            cwd: self.cwd.unwrap_or_default(),
            caller_dir: caller_dir().and_then(|path| path.into_os_string().into_string().ok()).unwrap_or_default(),
            deadline_ms: self.deadline.map(time::millis),
            time_limit_ms: self.time_limit.map(time::millis),
            retries: self.retries,
            attached: !self.detach,
            array,
            lost_after_ms: self.lost_after.map(time::millis),
            output: self.output.unwrap_or_default(),
            after: self.after,
            owner: login_name(),
            priority: self.priority,
            node: self.node.unwrap_or_default(),
            stdin: self.stdin,
            terminal: self.tty.then(input::own_terminal).transpose()?,
        })
    }
}
