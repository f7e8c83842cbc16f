//! `muster completions`. The script that it prints asks `muster` at each Tab, so the cluster's names complete too.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;

use anyhow::Context;
use clap::{Arg, Command};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate, Shell};
use muster_common::settings;
use muster_proto::v1::*;

use super::{Flags, states};
use crate::client::Client;
use crate::terminal::short;
use crate::{block_on, gcs, raylet, stdio};

/// The script sets it when it asks.
const VARIABLE: &str = "_MUSTER_COMPLETE";
/// A shell does nothing else while it waits.
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_NAMES: u32 = 1000;

/// Print a script that completes these commands in your shell, with the names of runs, nodes and owners
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(muster completions bash)")]
pub struct Completions {
    shell: Shell,

    #[arg(default_value = "muster", value_parser = ["muster", "gcs", "raylet"])]
    program: String,
}

impl Completions {
    pub fn run(self) -> anyhow::Result<()> {
        let Self { shell, program } = self;
        let mut script = Vec::new();
        match &*program {
            "gcs" => clap_complete::generate(shell, &mut settings::command::<gcs::Flags>(), program, &mut script),
            "raylet" => clap_complete::generate(shell, &mut settings::command::<raylet::Flags>(), program, &mut script),
            _ => Shells::builtins()
                .completer(&shell.to_string())
                .with_context(|| format!("there is no script for {shell}"))?
                .write_registration(VARIABLE, "muster", "muster", "muster", &mut script)?,
        }
        Ok(stdio::stdout().write_all(&script)?)
    }
}

/// If the script is asking, answers it and exits.
pub fn answer_the_shell() {
    CompleteEnv::with_factory(|| with_names(settings::command::<Flags>())).var(VARIABLE).complete();
}

#[derive(Clone, Copy)]
enum Named {
    Run,
    Node,
    Owner,
}

/// What a value can be follows from its name in the help.
fn with_names(command: Command) -> Command {
    let of_cluster = |named| ArgValueCandidates::new(move || candidates(names(named).unwrap_or_default()));
    let complete = |flag: Arg| match flag.get_value_names().and_then(<[_]>::first).map(|name| name.as_str()) {
        Some("RUN") => flag.add(of_cluster(Named::Run)),
        Some("NODE") => flag.add(of_cluster(Named::Node)),
        Some("OWNER") => flag.add(of_cluster(Named::Owner)),
        Some("STATE") => flag.add(ArgValueCandidates::new(|| candidates(states::WORDS.map(String::from)))),
        _ => flag,
    };
    command.mut_args(complete).mut_subcommands(with_names)
}

/// Other people choose these names, and a shell inserts them as they are. So only those are offered that it cannot
/// take for anything but a word.
fn candidates(names: impl IntoIterator<Item = String>) -> Vec<CompletionCandidate> {
    let is_a_word = |name: &String| {
        name.starts_with(char::is_alphanumeric) && name.chars().all(|it| it.is_alphanumeric() || "-_.@+".contains(it))
    };
    BTreeSet::from_iter(names).into_iter().filter(is_a_word).map(CompletionCandidate::new).collect()
}

/// Of the cluster that a plain `muster nodes` would find.
fn names(named: Named) -> Option<Vec<String>> {
    let Flags { discovery, .. }: Flags = crate::parse(vec!["muster".into(), "nodes".into()]).ok()?;
    let ask = async { ask_for(named, &Client::new(&discovery).await?).await };
    block_on(1, async { tokio::time::timeout(PATIENCE, ask).await }).ok()?.ok()?.ok()
}

async fn ask_for(named: Named, client: &Client) -> anyhow::Result<Vec<String>> {
    Ok(match named {
        Named::Run => {
            let mut names = Vec::new();
            // Runs that have ended would otherwise crowd out the older ones that have not.
            for include_finished in [false, true] {
                let request = ListRunsRequest {
                    include_finished,
                    newest_first: true,
                    page_size: MOST_NAMES,
                    ..Default::default()
                };
                for run in client.call(runs::LIST_RUNS, &request).await?.runs {
                    names.extend([short(&run.id).into(), run.spec.unwrap_or_default().name]);
                }
            }
            names
        }
        Named::Node => super::nodes::all(client).await?.into_iter().map(|node| node.name).collect(),
        Named::Owner => {
            let usage = client.call(runs::GET_USAGE, &GetUsageRequest::default()).await?;
            usage.owners.into_iter().map(|usage| usage.owner).collect()
        }
    })
}
