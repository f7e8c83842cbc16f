//! Benchmarks of the GCS with Muster's own raylets.

mod busy;
mod fleet;
mod interruptions;
mod peer;
mod placement;
mod reporting;
mod scale;
mod simulated;
mod soak;
mod tasks;

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use muster_common::rpc::Channel;
use muster_proto::v1::*;

pub use busy::Busy;
pub use interruptions::Interruptions;
pub use reporting::Reporting;
pub use scale::Scale;
pub use simulated::serve_fleet;
pub use soak::Soak;
pub use tasks::Tasks;

use crate::server::Server;
use crate::until;
pub(crate) use fleet::Fleet;

/// A real GCS on its embedded store, and a client of it.
struct Gcs {
    server: Server,
    channel: Channel,
}

impl Gcs {
    /// In plain text, and with a quiet log.
    async fn start(program: &Path, flags: &[&str]) -> anyhow::Result<Self> {
        Self::start_with(program, &[flags, &["--plaintext"]].concat(), "error").await
    }

    async fn start_on_defaults(program: &Path) -> anyhow::Result<Self> {
        Self::start_with(program, &[], "info").await
    }

    async fn start_with(program: &Path, flags: &[&str], log_level: &str) -> anyhow::Result<Self> {
        let server = Server::start(program, |command, port, token, _| {
            command.env("MUSTER_TOKEN", token.secret()).env("RUST_LOG", log_level);
            command.arg(format!("--listen=127.0.0.1:{port}")).args(flags);
        });
        let server = server.await?;
        let gcs = Self { channel: server.connect(), server };
        gcs.status().await?;
        Ok(gcs)
    }

    /// A real one, which has run a command when this returns.
    async fn add_raylet(&self, program: &Path, cpus: usize) -> anyhow::Result<Server> {
        let raylet = Server::start(&program.with_file_name("raylet"), |command, port, _, _| {
            command
                .env("MUSTER_TOKEN", self.server.token.secret())
                .env("PATH", std::env::var_os("PATH").unwrap_or_default());
            command.args(["--gcs", &self.server.address.to_string(), "--cpus", &cpus.to_string()]);
            command.args([format!("--listen=127.0.0.1:{port}"), format!("--name={port}")]);
        })
        .await?;
        let warm_up =
            RunSpec { command: vec!["true".into()], node: raylet.address.port().to_string(), ..RunSpec::default() };
        self.until_succeeded(&self.submit(1, &warm_up).await?[0]).await?;
        Ok(raylet)
    }

    async fn status(&self) -> anyhow::Result<Status> {
        Ok(self.channel.call(cluster::GET_STATUS, &GetStatusRequest {}).await?)
    }

    async fn poller(&self) -> anyhow::Result<PollerStatus> {
        Ok(self.status().await?.poller.unwrap_or_default())
    }

    async fn nodes(&self) -> anyhow::Result<Vec<Node>> {
        Ok(self.channel.call(cluster::LIST_NODES, &ListNodesRequest::default()).await?.nodes)
    }

    /// A few at a time, and in order.
    async fn submit(&self, copies: usize, spec: &RunSpec) -> anyhow::Result<Vec<Run>> {
        self.submit_each(std::iter::repeat_n(spec.clone(), copies)).await
    }

    async fn submit_each(&self, specs: impl Iterator<Item = RunSpec>) -> anyhow::Result<Vec<Run>> {
        let submit = |spec| async move {
            self.channel.call(runs::SUBMIT_RUN, &SubmitRunRequest { spec: Some(spec), ..Default::default() }).await
        };
        Ok(stream::iter(specs).map(submit).buffered(16).try_collect().await?)
    }

    async fn until_succeeded(&self, run: &Run) -> anyhow::Result<Run> {
        let mut states = self.channel.stream(runs::FOLLOW_RUN, &RunRef::new(&run.id)).await?;
        loop {
            let run = states.next().await?.context("the run's stream ended")?;
            if run.state().is_final() {
                ensure!(run.state() == RunState::Succeeded, "a run did not succeed: {}", run.message);
                return Ok(run);
            }
        }
    }

    async fn until_alive(&self, nodes: usize) -> anyhow::Result<()> {
        until("every node has joined", async || Ok(self.status().await?.nodes["alive"] == nodes as u64)).await
    }

    /// Stops the fleet changing, and checks that the GCS comes to hold every node's last report, and that exactly
    /// `dead` nodes have died.
    async fn check_view(&self, fleet: &mut Fleet, dead: u64) -> anyhow::Result<()> {
        let last = fleet.freeze().await?;
        until("the GCS holds every node's last report", async || {
            let living = self.nodes().await?.into_iter().filter(|node| node.death.is_none());
            Ok(last == HashMap::from_iter(living.map(|node| (node.id, node.usage.unwrap_or_default().memory_bytes))))
        })
        .await?;
        let died = self.status().await?.nodes["dead"];
        ensure!(died == dead, "{died} nodes were declared dead, not {dead}");
        Ok(())
    }
}

pub(crate) fn array_of(tasks: usize, command: Vec<String>) -> RunSpec {
    RunSpec { command, array: Some(Array { indexes: format!("1-{tasks}"), ..Array::default() }), ..RunSpec::default() }
}
