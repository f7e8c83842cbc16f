//! A short command on each node, which finds what the caller's own would: its account, the clock and this directory.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::future::join_all;
use muster_common::resources::{CPU, MEMORY};
use muster_common::{RunId, Time, text, time};
use muster_proto::v1::*;

use super::machine::HERE;
use super::{Check, Finding};
use crate::client::Client;
use crate::commands::follow::Follower;
use crate::commands::{caller, run};

/// It is given this directory, and a file that is in it here.
const SCRIPT: &str = r#"id -un || true; date +%s
if ! [ -d "$1" ]; then echo missing; elif ! [ -e "$2" ]; then echo another; elif ! [ -w "$1" ]; then echo read-only; else echo shared; fi"#;
const PATIENCE: Duration = Duration::from_secs(10);
const AMPLE_MEMORY: u32 = 32 << 20;
const LOOK_AGAIN: Duration = Duration::from_millis(200);
/// `date` cuts off up to a second.
const TOLERABLE_SKEW: Duration = Duration::from_secs(3);
const FOR_CLOCKS: &str = "Run NTP on both, as with `timedatectl set-ntp true`.";
const FOR_DIRECTORIES: &str = "Muster copies no files: mount one file system at one path everywhere, or pass --cwd.";

/// What the script printed.
struct Answer {
    account: String,
    clock_ms: u64,
    directory: String,
}

pub async fn each(client: &Client, nodes: &[Node]) -> Vec<Finding> {
    let directory = match caller::directory() {
        Ok(directory) => directory,
        Err(error) => return vec![Check("directory", HERE).failed(error.to_string(), "")],
    };
    // A directory of the same name is not enough. Where none can be written, no more than that can be told.
    let marker = tempfile::Builder::new().prefix(".muster-doctor").tempfile_in(&directory).ok();
    let file = marker.as_ref().map_or(directory.clone(), |marker| marker.path().display().to_string());
    let command = ["/bin/sh", "-c", SCRIPT, "doctor", &directory, &file].map(String::from);

    let memory = memory_to_ask_for(client).await;
    let asked_at = Time::now().unix_ms();
    let submissions = nodes.iter().map(|node| run::submit(client, request(node, command.to_vec(), memory)));
    let runs: Vec<_> = match join_all(submissions).await.into_iter().collect() {
        Ok(runs) => runs,
        Err(error) => {
            let detail = not_checked(format_args!("no command can run: {error:#}"));
            return vec![Check("access", HERE).warning(detail, "Try it as somebody who may run one.")];
        }
    };
    let meanwhile = asked_at..=Time::now().unix_ms();
    let own_clock = runs.first().map(|run| clock(Check("clocks", HERE), run.submitted_at_ms, meanwhile));
    let findings = join_all(nodes.iter().zip(runs).map(|(node, run)| judge(client, &node.name, run, &directory))).await;
    own_clock.into_iter().chain(findings.into_iter().flatten()).collect()
}

pub fn not_checked(cause: impl Display) -> String {
    format!("accounts, clocks and the directory are not checked, since {cause}")
}

/// None, so that it starts on a node that is full, unless a limit might then refuse it or give it much more.
async fn memory_to_ask_for(client: &Client) -> Option<u32> {
    let limits = client.try_call(runs::LIST_LIMITS, &ListLimitsRequest {}).await.ok()?.limits;
    let is_on_memory = |limit: &Limit| limit.default_memory.is_some() || limit.held.contains_key(MEMORY);
    limits.iter().any(is_on_memory).then_some(AMPLE_MEMORY)
}

fn request(node: &Node, command: Vec<String>, memory: Option<u32>) -> SubmitRunRequest {
    let memory = memory.map(|bytes| (MEMORY.into(), bytes.into()));
    let spec = RunSpec {
        command,
        name: "doctor".into(),
        node: node.name.clone(),
        owner: caller::login_name(),
        cwd: "/".into(),
        resources: memory.into_iter().chain([(CPU.into(), 0.0)]).collect(),
        deadline_ms: Some(time::millis(PATIENCE)),
        time_limit_ms: Some(time::millis(PATIENCE)),
        ..RunSpec::default()
    };
    SubmitRunRequest { spec: Some(spec), id: RunId::random().to_string(), ..Default::default() }
}

async fn judge(client: &Client, node: &str, run: Run, directory: &str) -> Vec<Finding> {
    let check = |name| Check(name, node);
    let id = run.id.clone();
    let outcome = tokio::select! {
        outcome = answer(client, run) => outcome,
        why = why_it_never_starts(client, &id) => Err(anyhow::anyhow!(why)),
        () = tokio::time::sleep(PATIENCE * 2) => Err(anyhow::anyhow!("it has not ended in {}", text::span(PATIENCE * 2))),
    };
    let (run, answer) = match outcome {
        Ok(Some(answered)) => answered,
        Ok(None) => {
            let detail = not_checked(format_args!("your command found no room there in {}", text::span(PATIENCE)));
            return vec![check("nodes").warning(detail, "Try again when the node, or your own limit, has room.")];
        }
        Err(error) => {
            let _has_a_deadline_anyway = client.try_call(runs::CANCEL_RUN, &caller::signed(id)).await;
            let advice =
                "Each owner needs a Unix account of that name there, and the raylet must be root or have --run-as.";
            return vec![check("accounts").failed(format!("your command does not run there: {error:#}"), advice)];
        }
    };
    let account = match &*answer.account {
        name if name == run.owner => check("accounts").ok(format!("your commands run as {name}")),
        name => check("accounts").warning(
            format!("the commands of {} run as {name}", run.owner),
            "Unless --run-as is meant, add the account there, and start the raylet as root.",
        ),
    };
    let shared = match &*answer.directory {
        "shared" => check("directory").ok(format!("{directory} is shared")),
        "read-only" => check("directory").warning(
            format!("your commands cannot write to {directory}"),
            "See that your user id is the same everywhere, and that the mount is not read-only.",
        ),
        "another" => {
            check("directory").failed(format!("{directory} there is not the one that is here"), FOR_DIRECTORIES)
        }
        _ => check("directory").failed(format!("your commands do not find {directory}"), FOR_DIRECTORIES),
    };
    vec![account, shared, clock(check("clocks"), answer.clock_ms, run.submitted_at_ms..=run.ended_at_ms)]
}

/// `None` if it waited in vain for room.
async fn answer(client: &Client, run: Run) -> anyhow::Result<Option<(Run, Answer)>> {
    let run = Follower::new(client, run).follow().await?.run;
    match run.state() {
        RunState::Succeeded => {}
        RunState::Expired => return Ok(None),
        _ => bail!("{}", run.message),
    }
    let request = ReadOutputRequest { id: run.id.clone(), ..Default::default() };
    let mut chunks = client.stream(runs::READ_OUTPUT, &request).await.map_err(|status| client.failure(status))?;
    let mut stdout = Vec::new();
    while let Some(chunk) = chunks.next().await.map_err(|status| client.failure(status))? {
        stdout.extend(chunk.data.iter().filter(|_| !chunk.is_stderr));
    }
    let printed = String::from_utf8_lossy(&stdout);
    let [account, seconds, directory] = Vec::from_iter(printed.lines())[..] else {
        bail!("it printed `{}`", text::excerpt(&printed));
    };
    let clock_ms = seconds.parse::<u64>().context("its `date` is not Linux's")?.saturating_mul(1000);
    Ok(Some((run, Answer { account: account.into(), clock_ms, directory: directory.into() })))
}

/// Does not return while it may.
async fn why_it_never_starts(client: &Client, id: &str) -> String {
    loop {
        tokio::time::sleep(LOOK_AGAIN).await;
        match client.try_call(cluster::EXPLAIN, &ExplainRequest { id: id.into() }).await {
            Ok(why) if why.verdict() == Verdict::Never => return why.summary,
            _ => {}
        }
    }
}

/// One clock read `reading_ms` at some moment while the other went through `meanwhile`.
fn clock(check: Check, reading_ms: u64, meanwhile: RangeInclusive<u64>) -> Finding {
    let skew = meanwhile.start().saturating_sub(reading_ms).max(reading_ms.saturating_sub(*meanwhile.end()));
    match Duration::from_millis(skew) {
        skew if skew <= TOLERABLE_SKEW => check.ok("it agrees with the GCS's"),
        skew => check.failed(format!("it differs from the GCS's by {}", text::span(skew)), FOR_CLOCKS),
    }
}
