//! `muster ps`, `logs`, `wait`, `cancel` and `release`.

use muster_common::resources::{self};
use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::{self, *};

use super::follow::{self, Follower, Output};
use super::relay::{self, Copied};
use super::{Format, PAGE_SIZE};
use crate::client::Client;
use crate::terminal::{self, line, short};

/// List the runs that are pending or running
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster ps\n  muster ps --all --json")]
pub struct List {
    /// List finished runs too
    #[arg(long, short)]
    all: bool,

    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let mut request = ListRunsRequest { include_finished: self.all, page_size: PAGE_SIZE, ..Default::default() };
        let mut runs = Vec::new();
        loop {
            let page = client.call(runs::LIST_RUNS, &request).await?;
            runs.extend(page.runs);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }
        let headings = ["ID", "NAME", "STATE", "EXIT", "AGE", "NODES", "RESOURCES", "COMMAND"];
        Ok(if self.format.json { terminal::json(&runs) } else { terminal::table(headings, runs.into_iter().map(row)) }?)
    }
}

fn row(run: v1::Run) -> [String; 8] {
    let state = run.state().word();
    let spec = run.spec.unwrap_or_default();
    let replicas = spec.replicas.filter(|count| *count > 1).map(|count| format!("{count} × ")).unwrap_or_default();
    let resources = replicas + &resources::describe(&spec.resources);
    let exit = run.exit_code.map(|code| code.to_string()).unwrap_or_default();
    let nodes = shortened(run.node_names.join(","), 32);
    let command = shortened(terminal::quoted(&spec.command), 60);
    [short(&run.id).into(), spec.name, state, exit, terminal::ago(run.submitted_at_ms), nodes, resources, command]
}

fn shortened(whole: String, width: usize) -> String {
    if whole.len() > width { format!("{}…", text::clipped(&whole, width)) } else { whole }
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
        Ok(follow::conclude(&Follower::new(client, run, Output::Ignored).follow().await?))
    }

    pub async fn cancel(self, client: &Client) -> anyhow::Result<()> {
        let run = client.call(runs::CANCEL_RUN, &RunRef { id: self.id }).await?;
        let ended = Follower::new(client, run, Output::Ignored).follow().await?.run;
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
    /// Exits with 1 if any of the output is missing.
    pub async fn run(self, client: &Client) -> anyhow::Result<u8> {
        let run = self.target.get(client).await?;
        let copied = if self.follow {
            Follower::new(client, run, Output::Followed).follow().await?.output
        } else {
            if run.nodes.is_empty() {
                terminal::note(format_args!(
                    "muster: run {} has not started: it is {}",
                    short(&run.id),
                    run.state().word()
                ));
            }
            relay::print_so_far(client, &run).await?
        };
        Ok(u8::from(copied == Copied::Incomplete))
    }
}

/// Let runs that were restored from a backup start
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster release 3f2a nightly\n  muster release --all")]
pub struct Release {
    /// Each a run's id, the start of it, or its name
    #[arg(required_unless_present = "every")]
    ids: Vec<String>,

    /// Release every run that is held
    #[arg(long = "all", id = "every")]
    all: bool,
}

impl Release {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        use release_runs_request::Runs;
        let requests =
            if self.ids.is_empty() { vec![Runs::All(self.all)] } else { self.ids.into_iter().map(Runs::Id).collect() };
        let mut released = 0;
        for runs in requests {
            released += client.call(runs::RELEASE_RUNS, &ReleaseRunsRequest { runs: Some(runs) }).await?.released;
        }
        Ok(line(format_args!("Released {}.", text::count(released as usize, "run")))?)
    }
}
