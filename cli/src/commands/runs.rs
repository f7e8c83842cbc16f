//! `muster ps`, `logs`, `wait` and `cancel`.

use muster_common::resources::{self};
use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::{self, *};

use super::attend::{self, Attendance, Output};
use super::{Format, relay};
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
        let runs = client.call(runs::LIST_RUNS, &ListRunsRequest { include_finished: self.all }).await?.runs;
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

fn shortened(whole: String, room: usize) -> String {
    if whole.len() > room { format!("{}…", text::clipped(&whole, room)) } else { whole }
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
