//! Muster's node agent. It measures its machine, reports to the GCS, and runs commands under leases.

pub mod detect;
pub mod keeper;
mod launch;
pub mod ledger;
pub mod membership;
pub mod node;
mod output;
pub mod service;
mod settings;

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use muster_common::address::is_loopback;
use muster_common::discovery::Discovery;
use muster_common::rpc::{Dialer, Listener};
use muster_common::tls::Tls;
use muster_common::{Address, Token};
use muster_proto::v1::standing::State;
use tokio_util::task::AbortOnDropHandle;

pub use settings::{Offer, Settings};

use launch::Launcher;
use membership::{Applicant, Membership};
use node::Node;
use output::Outputs;
use service::Service;

/// Runs until `stop` resolves or an operator removes the node. Either way its work is ended first.
pub async fn run(settings: &Settings, offer: Offer, discovery: &Discovery, stop: impl Future) -> anyhow::Result<()> {
    let mut stop = pin!(stop);
    let directory = settings.lock_data_dir()?;
    let outputs = Outputs::open(&directory.path.join("output"), settings.max_run_output, settings.max_output)?;
    let (gcs, dialer, token, route) = tokio::select! {
        found = find_gcs(discovery) => found?,
        _ = &mut stop => return Ok(()),
    };

    let mut listener = Listener::bind(&settings.listen.clone().unwrap_or(SocketAddr::new(route, 0).into())).await?;
    let bound = listener.address;
    let address = match &settings.advertise {
        Some(advertised) => Address::parse_or_port(advertised, bound.port()).context("bad --advertise")?,
        None if bound.ip().is_unspecified() => SocketAddr::new(route, bound.port()).into(),
        None => bound.into(),
    };
    let security = &discovery.security;
    // A host's own name often means loopback only on that host.
    let is_local =
        route.is_loopback() && address.resolve().await.is_ok_and(|candidates| candidates.iter().all(is_loopback));
    let tls = !is_local && !security.plaintext;
    let issued = (tls && security.tls_cert.is_none()).then(Tls::awaiting_identity);
    (listener.tls, listener.plaintext) = (issued.clone().or(security.own_tls()?), dialer.plaintext);

    let launcher =
        Arc::new(Launcher { outputs, gpus: offer.gpus.clone(), grace: settings.stop_grace, token: token.clone() });
    let new_node = || Node::new(offer.ledger(), Some(launcher.clone()));
    let service = Service::new(new_node(), token);
    let (routes, guard) = (service.routes(), service.clone());
    let _server = AbortOnDropHandle::new(tokio::spawn(async { listener.serve(routes, guard).await }));
    let _meter = AbortOnDropHandle::new(tokio::spawn(detect::keep_measuring(offer.meter.clone(), service.clone())));

    let mut membership =
        Membership::new(dialer.channel(gcs), Applicant { name: offer.name.clone(), address, tls, issued });
    loop {
        let node = service.node();
        let shutdown = async {
            (&mut stop).await;
            tracing::info!("ending all work, and leaving");
            node.evict().await;
        };
        // The node goes on reporting while its work ends, which can take as long as a node has to live.
        let standing = tokio::select! {
            standing = membership.join_and_stay(&node) => standing?,
            () = shutdown => {
                membership.leave(&node).await;
                launcher.outputs.let_readers_finish().await;
                return Ok(());
            }
        };
        let was_stopping = node.is_closing();
        node.evict().await;
        if standing == State::Removed || was_stopping {
            tracing::info!("this node is no longer a member, and exits");
            return Ok(());
        }
        tracing::warn!("the GCS has declared this node dead; its work is ended, and it joins again under a new id");
        service.replace(new_node());
    }
}

/// Waits for what may not exist before the GCS does: its token file, and its name in DNS. Also returns this
/// machine's address on the way to it.
async fn find_gcs(discovery: &Discovery) -> anyhow::Result<(Address, Dialer, Token, IpAddr)> {
    let mut complained = false;
    loop {
        let (gcs, dialer) = discovery.find(64 << 10)?;
        let missing = match (dialer.token.clone(), route_to(&gcs).await) {
            (Some(token), Ok(route)) => return Ok((gcs, dialer, token, route)),
            (None, _) => format!("a token in {}, or set MUSTER_TOKEN", discovery.security.token_path().display()),
            (_, Err(error)) => format!("a route to {gcs}: {error}"),
        };
        if !std::mem::replace(&mut complained, true) {
            tracing::warn!("waiting for {missing}");
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// Connecting a UDP socket picks a route, and sends nothing.
async fn route_to(gcs: &Address) -> anyhow::Result<IpAddr> {
    let candidates = gcs.resolve().await?;
    ensure!(!candidates.is_empty(), "the name has no address");
    let route = |peer: &SocketAddr| {
        let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect(peer)?;
        socket.local_addr()
    };
    Ok(candidates.iter().find_map(|peer| route(peer).ok()).context("the network is unreachable")?.ip())
}
