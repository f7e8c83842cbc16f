//! The `raylet` daemon.

use std::collections::BTreeMap;
use std::ffi::OsString;

use muster_common::discovery::Discovery;
use muster_common::logging::Logging;
use muster_common::{process, resources};
use muster_raylet::detect::Hardware;
use muster_raylet::reload::{self, Reloader};
use muster_raylet::{Ending, Offer, Settings};
use tokio::signal::unix::{SignalKind, signal};

use crate::{Outcome, block_on, parse, terminal};

const EXAMPLES: &str = "\
Examples:
  raylet                                          join the GCS on this machine
  raylet --gcs head:7379 --pin sha256:9f86…       join another, with the command that it printed
  raylet --cpus 30 --label zone=a --resource fpga=2
  raylet --detect                                 show what it would offer

SIGTERM ends its work, and it leaves. SIGUSR2 makes it start again from its installed binary, under its commands.
SIGQUIT makes it exit, and leave its commands for the next raylet.";

/// Muster's node agent: it offers this machine to the cluster, and runs commands on it
#[derive(clap::Parser)]
#[command(name = "raylet", version, after_help = EXAMPLES)]
pub(crate) struct Flags {
    /// Print what would be offered, and where each figure comes from, then exit
    #[arg(long)]
    detect: bool,

    /// With --detect, print JSON
    #[arg(long)]
    json: bool,

    /// Try the start that a reload would make, then exit
    #[arg(long, hide = true)]
    rehearse: bool,

    #[command(flatten)]
    logging: Logging,

    #[command(flatten)]
    pub settings: Settings,

    #[command(flatten)]
    discovery: Discovery,
}

pub fn main(arguments: Vec<OsString>) -> Outcome {
    let Flags { detect, json, rehearse, logging, settings, discovery } = parse(arguments.clone())?;
    logging.start("info");
    let run = async {
        // Before the machine is measured, which can take seconds.
        let reloader = Reloader::listen(arguments)?;
        let machine = Hardware::detect();
        let offer = settings.offer(&machine)?;
        if detect {
            return Ok(show(&machine, &settings, &offer, json)?);
        }
        if rehearse {
            return reload::rehearse(&settings, &discovery).await;
        }
        process::raise_descriptor_limit();
        muster_raylet::run(&settings, offer, &discovery, ending_signal()?, Some(reloader)).await
    };
    block_on(1, run)??;
    Ok(0)
}

fn ending_signal() -> std::io::Result<impl Future<Output = Ending>> {
    let (stop, mut quit) = (process::stop_signal(), signal(SignalKind::quit())?);
    Ok(async move {
        tokio::select! {
            _ = stop => Ending::Leave,
            _ = quit.recv() => Ending::Exit,
        }
    })
}

fn show(machine: &Hardware, settings: &Settings, offer: &Offer, json: bool) -> std::io::Result<()> {
    let flags = settings.overrides().map(|(name, _)| (name, "a flag"));
    let sources = BTreeMap::from_iter(machine.sources().into_iter().chain(flags));
    let cgroups = settings.probe_cgroups();
    if json {
        return terminal::json(&serde_json::json!({
            "total": muster_proto::Quantities(&offer.total.to_map()),
            "sources": sources,
            "cgroups": cgroups.as_ref().ok(),
            "why_no_cgroups": cgroups.as_ref().err(),
        }));
    }
    let row = |(name, source): (&str, &str)| {
        [name.into(), resources::amount(name, offer.total.get(name).as_f64()), source.into()]
    };
    terminal::table(["RESOURCE", "TOTAL", "FROM"], sources.into_iter().map(row))?;
    match cgroups {
        Ok(version) => terminal::line(format_args!("Each command gets a cgroup ({version}), so --memory is a limit.")),
        Err(why) => terminal::line(format_args!("Commands get no cgroup, so --memory is no limit: {why}.")),
    }
}
