//! Trying all that could keep a raylet from starting, while the one that it is to replace still runs.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use muster_common::discovery::Discovery;
use muster_common::id::NodeSecret;
use muster_common::rpc::Listener;
use muster_common::{Address, NodeId, files};
use muster_proto::v1::{NODE_PROTOCOL, NodeIdentity, membership};
use tonic::Code;

use super::Handover;
use crate::Settings;

const DEADLINE: Duration = Duration::from_secs(10);

pub async fn rehearse(settings: &Settings, discovery: &Discovery) -> anyhow::Result<()> {
    let running = Handover::received()?.context("only a raylet that reloads passes --rehearse")?;
    check_data_dir(settings, Path::new(&running.data_dir))?;
    if let Some(listen) = &settings.listen {
        let port = if Some(listen.port()) == running.port { 0 } else { listen.port() };
        Listener::bind(&Address::new(listen.host(), port)?).await?;
    }
    if let Some(advertised) = &settings.advertise {
        Address::parse_or_port(advertised, 1).context("bad --advertise")?;
    }
    check_gcs(discovery, &running).await
}

fn check_data_dir(settings: &Settings, present: &Path) -> anyhow::Result<()> {
    files::create_private_dir(present).with_context(|| format!("cannot use {}", present.display()))?;
    if let Some(named) = &settings.data_dir {
        let is_same = named.canonicalize().ok() == Some(present.canonicalize()?);
        ensure!(is_same, "--data-dir is no longer {}, where its commands' output is", present.display());
    }
    Ok(())
}

/// An outage is no obstacle, unless the GCS is to be found somewhere else than before.
async fn check_gcs(discovery: &Discovery, running: &Handover) -> anyhow::Result<()> {
    let (gcs, dialer) = discovery.find(crate::network::REPLY_LIMIT)?;
    ensure!(dialer.token.is_some(), "there is no token in {}", discovery.security.token_path().display());
    let secret = NodeSecret::random();
    let nobody = NodeIdentity { node_id: NodeId::of_secret(&secret.0).bytes(), secret: secret.bytes() };
    let is_where_it_was = discovery.gcs.as_ref().map(ToString::to_string) == running.gcs;
    match dialer.channel(gcs.clone()).call_within(DEADLINE, membership::CHECK_IN, &nobody).await {
        Ok(standing) => ensure!(
            standing.protocol == NODE_PROTOCOL,
            "it speaks node protocol {NODE_PROTOCOL}, and the GCS {}: upgrade the GCS first",
            standing.protocol
        ),
        Err(status) if is_where_it_was && matches!(status.code(), Code::Unavailable | Code::DeadlineExceeded) => {}
        Err(status) => bail!("it cannot join {gcs}: {}", status.message()),
    }
    Ok(())
}
