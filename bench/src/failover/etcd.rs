//! etcd's three members, on their defaults, and the two of its calls that are needed here.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use muster_common::rpc::{Channel, Dialer, Plaintext};
use muster_proto::Method;
use rustix::process::Signal;

use crate::server::{Server, free_address};
use crate::until;

const PUT: Method<PutRequest, ()> = Method::at("/etcdserverpb.KV/Put");
const STATUS: Method<(), StatusResponse> = Method::at("/etcdserverpb.Maintenance/Status");
const ATTEMPT_PERIOD: Duration = Duration::from_millis(10);

#[derive(prost::Message)]
struct PutRequest {
    #[prost(bytes = "bytes", tag = 1)]
    key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    value: Bytes,
}

#[derive(prost::Message)]
struct StatusResponse {
    #[prost(message, optional, tag = 1)]
    header: Option<ResponseHeader>,
    #[prost(uint64, tag = 4)]
    leader: u64,
}

#[derive(prost::Message)]
struct ResponseHeader {
    #[prost(uint64, tag = 2)]
    member_id: u64,
}

/// The leader is the first.
pub struct Etcd(Vec<Server>);

impl Etcd {
    pub async fn start(program: &Path) -> anyhow::Result<Self> {
        let peers = [free_address()?, free_address()?, free_address()?];
        let cluster = Vec::from_iter(peers.iter().map(|peer| format!("{}=http://{peer}", peer.port()))).join(",");
        let servers = Server::start_group(program, peers.len(), |command, port, _, directory, members| {
            let peer = peers[members.iter().position(|member| member.port() == port).unwrap_or_default()];
            command.arg(format!("--name={}", peer.port())).arg("--data-dir").arg(directory.join("data"));
            command.args(
                ["listen-client-urls", "advertise-client-urls"].map(|it| format!("--{it}=http://127.0.0.1:{port}")),
            );
            command.args(["listen-peer-urls", "initial-advertise-peer-urls"].map(|it| format!("--{it}=http://{peer}")));
            command.arg(format!("--initial-cluster={cluster}"));
        });
        let mut servers = servers.await.context("etcd is needed: install Debian's etcd-server, or pass --etcd")?;
        until("etcd has a leader", async || {
            servers.rotate_left(1);
            let status = channel_to(&servers[0]).call_within(Duration::from_secs(1), STATUS, &()).await;
            Ok(status.is_ok_and(|it| it.header.is_some_and(|header| header.member_id == it.leader)))
        })
        .await?;
        Ok(Self(servers))
    }

    pub fn connect(&self) -> Channel {
        channel_to(&self.0[0])
    }

    /// A put that reaches a member during an election can wait for seconds after it. So that no choice of time-out
    /// counts against etcd, a new one is sent every few milliseconds, and the first to succeed counts.
    pub async fn time_failover(&self, fault: Signal) -> anyhow::Result<Duration> {
        let survivors = Vec::from_iter(self.0[1..].iter().map(channel_to));
        for survivor in &survivors {
            put(survivor, "key".into(), "before".into()).await?;
        }
        super::pause_at_random().await;
        self.0[0].signal(fault)?;
        let (start, mut attempts) = (Instant::now(), FuturesUnordered::new());
        let mut ticks = tokio::time::interval(ATTEMPT_PERIOD);
        while start.elapsed() < super::TIMEOUT {
            tokio::select! {
                _ = ticks.tick() => attempts.extend(survivors.iter().map(|it| put(it, "key".into(), "after".into()))),
                Some(Ok(())) = attempts.next() => return Ok(start.elapsed()),
            }
        }
        anyhow::bail!("etcd did not fail over")
    }
}

fn channel_to(server: &Server) -> Channel {
    Dialer { plaintext: Plaintext::Anywhere, reply_limit: 1 << 20, ..Dialer::default() }.channel(server.address.clone())
}

pub async fn put(channel: &Channel, key: Bytes, value: Bytes) -> anyhow::Result<()> {
    Ok(channel.call(PUT, &PutRequest { key, value }).await?)
}
