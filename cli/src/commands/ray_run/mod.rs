//! `muster ray run`.
//!
//! The run is a gang of the least number of nodes, so that they all start or none does. Each replica runs the Python
//! beside this file, in the caller's Ray. Rank 0 is the head, and adds each further node as a preemptible run.

mod lifeline;
pub mod listing;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use muster_common::discovery::Discovery;
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_common::{Token, process, text};
use muster_proto::v1::*;
use muster_ray::Release;
use muster_ray::install::Installation;

use self::lifeline::Lifeline;
use super::run::{self, Options};
use super::{Receipt, caller, installed_program, stored};
use crate::client::Client;

const HELP: &str = "\
Examples:
  muster ray run --nodes 2:16 --gpus 8 -- python train.py
  muster ray run --nodes 4 --cpus 16 --memory 64GiB --detach -- python tune.py

The resources are each node's. Output and exit codes are as for `muster run`.";

/// In the order in which they import each other.
const MODULES: [(&str, &str); 4] = [
    ("muster_ray_demand", include_str!("muster_ray_demand.py")),
    ("muster_ray_scaler", include_str!("muster_ray_scaler.py")),
    ("muster_ray_node", include_str!("muster_ray_node.py")),
    ("muster_ray_main", include_str!("muster_ray_main.py")),
];
/// The caller's directory leaves the path first, since a file there could hide a module of Ray's.
const LOADER: &str = "import sys
sys.path = [entry for entry in sys.path if entry]
import json, os
program = json.loads(os.environ['MUSTER_PROGRAM'])
for name, source in program['modules']:
    sys.modules[name] = module = type(sys)(name)
    exec(compile(source, name, 'exec'), vars(module))
module.main(module.Settings(**program['settings']), sys.argv[3:])";

const MOST_NODES: u32 = 1024;
/// Ray's object store takes three tenths of it, and at least 75 MiB.
const LEAST_MEMORY: u64 = 1 << 30;
/// No process of Ray's handles SIGPWR, so only the node's own program gets it, and tells Ray of a preemption.
const WARNING: Warning = Warning { signal: 30, before_ms: 3000 };

/// Start a Ray cluster that grows and shrinks with its work, and run a command on its head
#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct RayRun {
    /// How many nodes it has at least, and at most; the head is one of them
    #[arg(long, value_name = "MIN[:MAX]", default_value = "1", value_parser = parse_nodes)]
    nodes: (u32, u32),

    /// Give a node above the least number back once it has been idle for this long
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = text::parse_period)]
    idle_after: Duration,

    #[command(flatten)]
    options: Options,

    /// Print the run's id, and return at once
    #[arg(long, short)]
    detach: bool,

    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl RayRun {
    pub async fn run(self, python: PathBuf, receipt: Receipt, discovery: &Discovery) -> anyhow::Result<u8> {
        let client = &Client::new(discovery).await?;
        Installation::of(&python)?.version.parse::<Release>()?;
        let (least, most) = self.nodes;
        let mut request = self.options.into_request()?;
        let spec = request.spec.get_or_insert_default();
        check(spec)?;
        let warning = *spec.warning.get_or_insert(WARNING);
        (spec.replicas, spec.attached) = (Some(least), !(self.detach || receipt.json));
        spec.env.insert("RAY_AUTH_MODE".into(), "token".into());
        spec.env.insert("RAY_AUTH_TOKEN".into(), Token::random().secret().into());
        let is_custom = |(name, _): &(&String, &f64)| ![CPU, GPU, MEMORY].contains(&name.as_str());
        let settings = serde_json::json!({
            "muster": std::env::current_exe()?,
            "gcs": installed_program("gcs")?,
            "directory": format!("/tmp/muster-ray-{:08x}", fastrand::u32(..)),
            "most_nodes": most,
            "idle_seconds": self.idle_after.as_secs_f64(),
            "memory": spec.resources.get(MEMORY).map_or(0, |bytes| *bytes as u64),
            "resources": std::collections::BTreeMap::from_iter(spec.resources.iter().filter(is_custom)),
            "warning_signal": warning.signal,
            "warning_ms": warning.before_ms,
            "node_name": listing::NODE_NAME,
            "greeting": listing::GREETING,
        });
        let program = serde_json::json!({ "modules": MODULES, "settings": settings }).to_string();
        let start = format!("exec {} -c {} \"$@\"", stored::quote(&python.to_string_lossy()), stored::quote(LOADER));
        let words = listing::WORDS.map(String::from).into_iter().chain(self.command).collect();
        stored::install(spec, start, program, words);

        let waits_for_nodes = spec.deadline_ms.is_some();
        let interrupted = process::stop_signal();
        let lifeline = (!self.detach).then(|| Lifeline::hold(&request.id, client, discovery)).transpose()?;
        let run = run::submit(client, request).await?;
        let why = client.call(cluster::EXPLAIN, &ExplainRequest { id: run.id.clone() }).await?;
        if why.verdict() == Verdict::Never && !waits_for_nodes {
            client.call(runs::CANCEL_RUN, &caller::signed(run.id)).await?;
            bail!("{}; to wait for nodes to join, pass --deadline", why.summary);
        }
        let attendance = run::Attendance { rank: Some(0), receipt, ..Default::default() };
        let Some(lifeline) = lifeline else {
            return run::announce(client, &run, attendance).await.map(|()| 0);
        };
        run::attend(client, run, attendance, interrupted).await.inspect(|_| lifeline.release())
    }
}

fn check(spec: &RunSpec) -> anyhow::Result<()> {
    ensure!(spec.array.is_none() && spec.replicas.is_none(), "a Ray cluster has --nodes, and no tasks or --replicas");
    for (flag, name) in [("--cpus", CPU), ("--gpus", GPU)] {
        ensure!(spec.resources.get(name).is_none_or(|it| it.fract() == 0.0), "a Ray node needs whole {flag}");
    }
    let has_room = spec.resources.get(MEMORY).is_none_or(|bytes| *bytes >= LEAST_MEMORY as f64);
    ensure!(has_room, "a Ray node needs a --memory of at least {}", text::size(LEAST_MEMORY));
    Ok(())
}

fn parse_nodes(range: &str) -> anyhow::Result<(u32, u32)> {
    let (least, most) = range.split_once(':').unwrap_or((range, range));
    let numbers = least.trim().parse().ok().zip(most.trim().parse().ok());
    let numbers = numbers.filter(|(least, most)| 1 <= *least && least <= most && *most <= MOST_NODES);
    numbers.with_context(|| format!("expected a number from 1 to {MOST_NODES}, or the least and the most, as in 2:16"))
}
