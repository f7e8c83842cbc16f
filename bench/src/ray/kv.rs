//! KV calls of 64 bytes, 32 in flight on 4 connections.

use std::time::Instant;

use anyhow::ensure;
use bytes::Bytes;
use muster_common::rpc::Channel;
use muster_proto::ray::{InternalKvGetRequest, InternalKvPutRequest, internal_kv_gcs_service as kv};
use tokio::task::JoinSet;

use super::{Trial, accepted};
use crate::report::Target;
use crate::server::{Server, Stopwatch};

const CALLERS: usize = 32;
const CONNECTIONS: usize = 4;
const KEYS_PER_CALLER: u64 = 1000;

pub async fn in_memory(mut trial: Trial<'_>) -> anyhow::Result<()> {
    let server = trial.start(false).await?;
    let load = "KV put and get";
    let stopwatch = Stopwatch::start(server.pid())?;
    let generator = Stopwatch::start(std::process::id())?;
    let calls = 2 * drive(&server, Instant::now() + trial.duration, true).await?;
    trial.add(load, "CPU a call, µs", stopwatch.cpu_seconds()? * 1e6 / calls as f64, Target::TimesLower(4.0));
    trial.note_if_limited(load, generator.cores()?);
    Ok(())
}

pub async fn durable(mut trial: Trial<'_>) -> anyhow::Result<()> {
    let server = trial.start(true).await?;
    let load = "durable KV put";
    let generator = Stopwatch::start(std::process::id())?;
    let puts = drive(&server, Instant::now() + trial.duration, false).await?;
    trial.add(load, "puts a second", puts as f64 / generator.seconds(), Target::TimesHigher(2.0));
    trial.note_if_limited(load, generator.cores()?);
    Ok(())
}

/// Returns the number of puts. Each caller reads back every value, or only its last.
async fn drive(server: &Server, end: Instant, read_each: bool) -> anyhow::Result<u64> {
    let channels = [(); CONNECTIONS].map(|()| server.connect());
    let callers = JoinSet::from_iter(
        (0..CALLERS).map(|caller| call(channels[caller % CONNECTIONS].clone(), caller, end, read_each)),
    );
    callers.join_all().await.into_iter().sum()
}

async fn call(channel: Channel, caller: usize, end: Instant, read_each: bool) -> anyhow::Result<u64> {
    let namespace = Bytes::from_static(b"bench");
    for puts in 1.. {
        let key = Bytes::from(format!("{caller}/{}", puts % KEYS_PER_CALLER));
        let value = Bytes::from(format!("{puts:064}"));
        let put = InternalKvPutRequest {
            key: key.clone(),
            value: value.clone(),
            overwrite: true,
            namespace: namespace.clone(),
        };
        accepted(channel.call(kv::INTERNAL_KV_PUT, &put).await?.status)?;
        let is_last = Instant::now() >= end;
        if read_each || is_last {
            let read =
                channel.call(kv::INTERNAL_KV_GET, &InternalKvGetRequest { key, namespace: namespace.clone() }).await?;
            ensure!(read.value == value, "a value did not read back");
        }
        if is_last {
            return Ok(puts);
        }
    }
    unreachable!("the count does not end")
}
