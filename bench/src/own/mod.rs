//! Benchmarks of the GCS with Muster's own raylets.

mod fleet;
mod placement;
mod reporting;
mod scale;
mod simulated;
mod soak;

use std::collections::HashMap;
use std::path::Path;

use anyhow::ensure;
use muster_common::rpc::Channel;
use muster_proto::v1::{GetStatusRequest, ListNodesRequest, Node, PollerStatus, Status, cluster};

pub use reporting::Reporting;
pub use scale::Scale;
pub use simulated::serve_fleet;
pub use soak::Soak;

use crate::server::Server;
use crate::until;
use fleet::Fleet;

/// A real GCS on its embedded store, and a client of it.
struct Gcs {
    server: Server,
    channel: Channel,
}

impl Gcs {
    async fn start(program: &Path, flags: &[&str]) -> anyhow::Result<Self> {
        let server = Server::start(program, |command, port, token, _| {
            command
                .env("MUSTER_TOKEN", token.secret())
                .env("RUST_LOG", "error")
                .arg(format!("--listen=127.0.0.1:{port}"))
                .arg("--plaintext")
                .args(flags);
        });
        let server = server.await?;
        let gcs = Self { channel: server.connect(), server };
        gcs.status().await?;
        Ok(gcs)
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
