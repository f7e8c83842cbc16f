//! A real driver, on a real raylet, starts a training job on a simulated fleet: one group, and an actor in each bundle.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::ensure;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::get_all_actor_info_request::Filters;
use muster_proto::ray::{GetAllActorInfoRequest, actor_info_gcs_service};

use super::Trial;
use super::actors::Workers;
use super::raylet::{Fleet, Machine};
use crate::report::Target;
use crate::server::{Server, Stopwatch};
use crate::until;

const GPUS: usize = 8;

pub async fn run(mut trial: Trial<'_>, nodes: usize) -> anyhow::Result<()> {
    let (actors, mut home) = (nodes * GPUS, PathBuf::new());
    // Ray's processes share the fate of the driver that starts them.
    let head = Server::start(trial.python, |command, port, token, directory| {
        home = directory.into();
        command.args(["-c", include_str!("training.py")]).arg(trial.program).arg(actors.to_string());
        command.current_dir(directory).env("RAY_TMPDIR", directory).env("RAY_GCS_SERVER_PORT", port.to_string());
        command.env("RAY_AUTH_MODE", "token").env("RAY_AUTH_TOKEN", token.secret());
        command.env("RAY_USAGE_STATS_ENABLED", "0").env("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0");
        // With this file, Ray does not ask a cloud's metadata service where it is.
        fs::write(directory.join("ray_bootstrap_config.yaml"), "{}").expect("the directory was just made");
    });
    let head = head.await?;
    let signalled = async |name| {
        let is_there = async || {
            let output = fs::read_to_string(home.join("stderr"))?;
            ensure!(!output.contains("Traceback"), "the driver has failed: {output}");
            Ok(home.join(name).exists())
        };
        until(&format!("the driver writes `{name}`"), is_there).await
    };
    signalled("ready").await?;
    let [gcs, raylet]: [u32; 2] = serde_json::from_slice(&fs::read(home.join("ready"))?)?;
    let fleet =
        Fleet::join(&head, nodes, Machine { gpus: GPUS as f64, release: trial.release, ..Machine::PLAIN }).await?;
    let workers = Workers::start(&head, &fleet, 64).await?;

    let [gcs, raylet, driver, generator] = [gcs, raylet, head.pid(), std::process::id()].map(Stopwatch::start);
    let (gcs, raylet, driver, generator) = (gcs?, raylet?, driver?, generator?);
    fs::write(home.join("go"), "")?;
    let load = format!("a group of {GPUS} bundles on each of {nodes} nodes, and its actors");
    signalled("placed").await?;
    trial.add(&load, "until it is placed, seconds", gcs.seconds(), Target::None);
    signalled("submitted").await?;
    trial.add(&load, "until the driver has asked for all, seconds", gcs.seconds(), Target::None);
    until("every constructor has run", async || Ok(workers.constructed.load(Relaxed) >= actors)).await?;
    // Asking for those that are still pending keeps the reply short.
    let filters = Some(Filters { state: Some(ActorState::PendingCreation.into()), ..Filters::default() });
    let (channel, pending) = (head.connect(), GetAllActorInfoRequest { filters, ..Default::default() });
    until("every actor is alive", async || {
        Ok(channel.call(actor_info_gcs_service::GET_ALL_ACTOR_INFO, &pending).await?.num_filtered == actors as i64)
    })
    .await?;
    trial.add(&load, "until all are alive, seconds", gcs.seconds(), Target::TimesLower(10.0));
    trial.add(&load, "CPU of the driver's raylet, seconds", raylet.cpu_seconds()?, Target::TimesLower(10.0));
    trial.add(&load, "CPU of the driver, seconds", driver.cpu_seconds()?, Target::None);
    trial.add(&load, "CPU of the GCS, seconds", gcs.cpu_seconds()?, Target::None);
    trial.note_if_limited(&load, generator.cores()?);
    workers.check_constructed(actors)?;
    fleet.check_alive().await
}
