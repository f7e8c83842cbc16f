//! `muster run`.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::builder::NonEmptyStringValueParser;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use muster_common::settings::SELECTORS;
use muster_common::{RunId, process, text};
use muster_proto::v1::*;

use super::caller::{self, Variables};
use super::follow::{self, Follower};
use super::relay::Selection;
use super::request::Request;
use super::submit::has_directives;
use super::{Receipt, arrays, input};
use crate::client::Client;
use crate::stdio;
use crate::terminal::note;

const HELP: &str = "\
Examples:
  muster run -- hostname
  muster run --cpus 4 --memory 8GiB --gpus 0.5 -- python train.py
  muster run --label 'zone=in(a,b)' --deadline 5m --detach -- ./report.sh
  muster run --replicas 4 --strategy strict-spread --gpus 1 -- python ddp.py
  muster run --array 1-1000 --max-parallel 50 -- ./trial.sh
  muster run --preemptible --warn USR1@2m --gpus 8 --detach -- python train.py
  muster run --tty --node gpu-7 -- bash
  muster run --each-line inputs.txt --after prepare -- ./convert.sh

With --json it prints the run's record and not its output, which `muster logs` has.

Exit codes: the command's own, or for an array that of its first task that failed; otherwise
  124  a deadline or time limit passed       126  the command cannot be started
  125  its node was lost, output is missing, 127  it is not found
       or Muster itself failed               130  the run was cancelled";

/// Programs that, given no argument, only read their input.
const INTERACTIVE: [&str; 10] = ["bash", "sh", "zsh", "fish", "dash", "python", "python3", "ipython", "node", "cat"];

/// Run a command on a node where it fits, and pass on its output and its exit code
#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Run {
    #[command(flatten)]
    options: Options,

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

    #[command(flatten)]
    receipt: Receipt,

    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// The flags of every command that makes a new run.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    request: Request,

    /// Run a task for each index, which it finds in MUSTER_TASK: 1-1000, 0-90:10 or 1,4,7-9
    #[arg(long, value_name = "RANGE", group = "tasks", conflicts_with = "replicas", value_parser = NonEmptyStringValueParser::new())]
    array: Option<String>,

    /// Run a task for each line that is not blank, which it finds in MUSTER_LINE; `-` reads stdin
    #[arg(long, value_name = "FILE", group = "tasks", conflicts_with = "replicas")]
    each_line: Option<PathBuf>,

    /// Start only once this run has succeeded, and never if it does not; may be repeated
    #[arg(long, value_name = "RUN")]
    after: Vec<String>,

    /// Start only once this run has ended, however it does; may be repeated
    #[arg(long, value_name = "RUN")]
    after_any: Vec<String>,

    #[command(flatten)]
    variables: Variables,

    /// Pass on nothing but what --env names: not even PATH, or an active environment
    #[arg(long, conflicts_with = "env_all")]
    clean_env: bool,

    /// For admins: run it as this owner's
    #[arg(long, value_name = "OWNER", value_parser = NonEmptyStringValueParser::new(), help_heading = SELECTORS)]
    owner: Option<String>,

    /// For admins: test what is drained of the --node, which is its drained GPUs if it has any
    #[arg(long, requires = "node", help_heading = SELECTORS)]
    on_drained: bool,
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

pub async fn submit(client: &Client, request: SubmitRunRequest) -> anyhow::Result<muster_proto::v1::Run> {
    // A GCS of 0.2.0 would drop a stored program with the other tools.
    let is_new = |spec: &RunSpec| muster_gcs::runs::needs_format_3(spec) || spec.has_stored_program();
    if !request.on_behalf_of.is_empty() || request.spec.as_ref().is_some_and(is_new) {
        client.require_0_3().await?;
    }
    client.try_call(runs::SUBMIT_RUN, &request).await.map_err(|status| explain_submission(client, status, &request.id))
}

/// Prints the id of a run that is left to itself.
pub async fn announce(
    client: &Client,
    run: &muster_proto::v1::Run,
    Attendance { quiet, receipt, .. }: Attendance,
) -> anyhow::Result<()> {
    receipt.print(run, &run.id)?;
    if run.state().is_final() {
        follow::say_how_it_ended(run);
    } else if !quiet {
        // An array whose first tasks have just filled the cluster is not waiting.
        let mut unremarkable = if run.tasks.is_empty() { Verdict::Unspecified } else { Verdict::Busy };
        follow::say_why_waiting(client, &run.id, &mut unremarkable).await;
    }
    Ok(())
}

#[derive(Default)]
pub struct Attendance {
    /// Only this replica's output.
    pub rank: Option<u32>,
    pub quiet: bool,
    pub stdin: bool,
    pub tty: bool,
    pub receipt: Receipt,
}

/// Passes a run's output on until it ends, and returns the code to exit with.
pub async fn attend(
    client: &Client,
    run: muster_proto::v1::Run,
    Attendance { rank, quiet, stdin, tty, receipt }: Attendance,
    interrupted: impl Future,
) -> anyhow::Result<u8> {
    let cursor = OutputCursor { follow: true, attach: true, ..OutputCursor::default() };
    let feeding = (stdin || tty).then(|| input::feed(client.apart(), run.id.clone(), tty));
    let feeding = OptionFuture::from(feeding).map(|fed| fed.unwrap_or(Ok(())));
    let follower = Follower::new(client, run).with_progress();
    let follower =
        if receipt.json { follower.narrating() } else { follower.printing(Selection { rank, attempt: None, cursor }) };
    let mut outcome = if quiet { follower.quiet() } else { follower }.follow_or_cancel(interrupted, feeding).await?;
    receipt.conclude(&outcome.run)?;
    if rank.is_some_and(|rank| outcome.run.message == format!("rank {rank} exited with {}", outcome.run.exit_code())) {
        // The exit code says it all.
        outcome.run.message.clear();
    }
    if !quiet {
        arrays::say_it_succeeded(&outcome.run);
    }
    follow::conclude(client, &outcome).await
}

impl Run {
    pub async fn run(self, client: &Client) -> anyhow::Result<u8> {
        let Self { detach, quiet, stdin, tty, receipt, .. } = self;
        ensure!(!(receipt.json && (stdin || tty)), "--json prints no output, so it cannot go with --stdin or --tty");
        if let [program] = &self.command[..]
            && !(stdin || tty)
            && INTERACTIVE.contains(&program.rsplit('/').next().unwrap_or_default())
        {
            note(format_args!("muster: {program} gets no input and will exit: pass --tty to type, or --stdin to pipe"));
        }
        // The script is the program, or the first argument of a shell.
        if let Some(script) =
            self.command.iter().take(2).find(|word| has_directives(Path::new(word))).filter(|_| !quiet)
        {
            note(format_args!("muster: the #SBATCH or #MUSTER lines of {script} are read only by `muster submit`"));
        }
        let mut request = self.options.into_request()?;
        let spec = request.spec.get_or_insert_default();
        ensure!(!(spec.array.is_some() && (stdin || tty)), "--stdin and --tty feed one command, not an array");
        (spec.command, spec.attached, spec.stdin) = (self.command, !(detach || receipt.json), stdin);
        spec.terminal = tty.then(input::own_terminal).transpose()?;
        let interrupted = process::stop_signal();
        let run = submit(client, request).await?;
        let attendance = Attendance { rank: None, quiet, stdin, tty, receipt };
        if detach {
            return announce(client, &run, attendance).await.map(|()| 0);
        }
        attend(client, run, attendance, interrupted).await
    }
}

impl Options {
    /// As `--env-all`, unless `--clean-env` says otherwise.
    pub fn pass_all_variables(&mut self) {
        self.variables.env_all = !self.clean_env;
    }

    /// Its spec lacks the command.
    pub fn into_request(self) -> anyhow::Result<SubmitRunRequest> {
        let mut asked = self.request.into_spec()?;
        let array = asked.array.take().unwrap_or_default();
        let array = match (self.array, &self.each_line) {
            (Some(indexes), _) => Some(Array { indexes, ..array }),
            (None, Some(path)) => {
                let lines = read_lines(path).with_context(|| format!("cannot read {}", path.display()))?;
                Some(Array { lines, ..array })
            }
            (None, None) => None,
        };
        let spec = RunSpec {
            env: self.variables.into_map(|_| !self.clean_env && self.owner.is_none())?,
            tools: Some(caller::tools(self.clean_env)),
            caller_dir: if Path::new(&asked.cwd).is_absolute() {
                caller::directory().unwrap_or_default()
            } else {
                caller::directory()?
            },
            array,
            after: self.after,
            after_any: self.after_any,
            owner: caller::login_name(),
            on_drained: self.on_drained,
            ..asked
        };
        let on_behalf_of = self.owner.unwrap_or_default();
        Ok(SubmitRunRequest { spec: Some(spec), id: RunId::random().to_string(), on_behalf_of })
    }
}
