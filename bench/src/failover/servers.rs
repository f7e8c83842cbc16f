//! Several of Muster's GCSs, and a client that has all of their addresses.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use muster_common::rpc::Channel;
use muster_proto::ray::{GcsNodeInfo, RegisterNodeRequest, node_info_gcs_service};
use muster_proto::v1::*;
use rustix::process::Signal;
use tokio::task::JoinSet;

use crate::ray::launch_as_ray;
use crate::ray::raylet::{HEAD, healthy_routes, listen};
use crate::server::Server;
use crate::until;

pub struct Servers {
    pub all: Vec<Server>,
    pub channel: Channel,
    /// Under Ray, serves as the head's raylet.
    head: JoinSet<anyhow::Result<()>>,
}

impl Servers {
    pub async fn of_three(program: &Path) -> anyhow::Result<Self> {
        Self::ready(Server::start_group(program, 3, |command, port, token, _, members| {
            command.env("MUSTER_TOKEN", token.secret()).arg(format!("--members={members}"));
            command.args([&format!("--listen=127.0.0.1:{port}"), "--plaintext"]);
        }))
        .await
    }

    pub async fn under_ray(program: &Path) -> anyhow::Result<Self> {
        let mut group = Self::ready(Server::start_group(program, 3, |command, port, token, directory, members| {
            command.env("RAY_ENABLE_GCS_LEADER_ELECTION", "1").env("MUSTER_MEMBERS", members.to_string());
            launch_as_ray(command, port, token, directory);
        }))
        .await?;
        group.register_head().await?;
        Ok(group)
    }

    /// A GCS serves Ray's callers on its own machine only once its head is active. These share a machine, and so a head.
    async fn register_head(&mut self) -> anyhow::Result<()> {
        let port = listen(healthy_routes(), &self.all[0].token, &mut self.head).await?;
        let node_info = Some(GcsNodeInfo {
            node_id: HEAD.bytes(),
            node_manager_address: "127.0.0.1".into(),
            node_manager_port: port.into(),
            is_head_node: true,
            ..GcsNodeInfo::default()
        });
        let request = RegisterNodeRequest { node_info };
        // Any but the one that founds the cluster stands by at first, and learns of the head in the second round.
        for server in self.all.iter().chain(&self.all) {
            let channel = crate::server::dialer(&server.token).channel(server.address.clone());
            channel.call(node_info_gcs_service::REGISTER_NODE, &request).await?;
        }
        Ok(())
    }

    pub async fn on_redis(program: &Path, redis: &Server) -> anyhow::Result<Self> {
        Self::ready(Server::start_group(program, 2, |command, port, token, _, _| {
            command.env("MUSTER_TOKEN", token.secret()).arg(format!("--store=redis://{}", redis.address));
            command.args([&format!("--listen=127.0.0.1:{port}"), "--plaintext"]);
        }))
        .await
    }

    async fn ready(servers: impl Future<Output = anyhow::Result<Vec<Server>>>) -> anyhow::Result<Self> {
        let servers = servers.await?;
        for server in &servers {
            let channel = crate::server::dialer(&server.token).channel(server.address.clone());
            let request = AwaitLeaderRequest::default();
            until("each GCS can serve", async || Ok(channel.call(failover::AWAIT_LEADER, &request).await.is_ok()))
                .await?;
        }
        Ok(Self { channel: servers[0].connect(), all: servers, head: JoinSet::new() })
    }

    pub async fn leadership(&self) -> anyhow::Result<Leadership> {
        Ok(self.channel.call(failover::AWAIT_LEADER, &AwaitLeaderRequest::default()).await?)
    }

    pub async fn status(&self) -> anyhow::Result<Status> {
        Ok(self.channel.call(cluster::GET_STATUS, &GetStatusRequest {}).await?)
    }

    /// Until the next write is acknowledged, to a client that repeats a call that fails, as `muster` does.
    pub async fn time_failover(&self, fault: Signal) -> anyhow::Result<Duration> {
        let address = self.leadership().await?.address;
        let leader = self.all.iter().find(|it| it.address.to_string() == address).context("a stranger leads")?;
        super::pause_at_random().await;
        put(&self.channel, "before".into(), "kept".into()).await?;
        leader.signal(fault)?;
        let start = Instant::now();
        while !matches!(
            tokio::time::timeout(super::TIMEOUT, put(&self.channel, "after".into(), Bytes::new())).await,
            Ok(Ok(()))
        ) {
            ensure!(start.elapsed() < super::TIMEOUT, "no other GCS took over");
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        let taken = start.elapsed();
        // The write may have gone through a follower, which the client then leaves for the new leader.
        until("another leads", async || Ok(self.leadership().await.is_ok_and(|it| it.address != address))).await?;
        let request = GetRequest { key: "before".into(), ..GetRequest::default() };
        ensure!(self.all[0].connect().call(kv::GET, &request).await?.value == "kept", "the last write was lost");
        Ok(taken)
    }
}

pub async fn put(channel: &Channel, key: Bytes, value: Bytes) -> anyhow::Result<()> {
    channel.call(kv::PUT, &PutRequest { key, value, ..PutRequest::default() }).await?;
    Ok(())
}
