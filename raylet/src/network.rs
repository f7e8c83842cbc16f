//! Finding the GCS, and opening a port at which it can reach this node.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, ensure};
use muster_common::address::is_loopback;
use muster_common::discovery::Discovery;
use muster_common::rpc::{Channel, Listener, Plaintext};
use muster_common::security::Security;
use muster_common::tls::Tls;
use muster_common::{Address, Token};

use crate::Settings;
use crate::membership::Applicant;

const REPLY_LIMIT: usize = 64 << 10;

pub struct Uplink {
    pub gcs: Channel,
    pub token: Token,
    route: Route,
}

/// The two ends of the way to the GCS.
struct Route {
    own_ip: IpAddr,
    gcs_ip: IpAddr,
}

impl Uplink {
    /// Waits for what may not exist before the GCS does: its token file, and its name in DNS.
    pub async fn find(discovery: &Discovery) -> anyhow::Result<Self> {
        let mut has_complained = false;
        loop {
            let (gcs, dialer) = discovery.find(REPLY_LIMIT)?;
            let missing = match (dialer.token.clone(), route_to(&gcs).await) {
                (Some(token), Ok(route)) => return Ok(Self { gcs: dialer.channel(gcs), token, route }),
                (None, _) => format!("a token in {}, or set MUSTER_TOKEN", discovery.security.token_path().display()),
                (_, Err(error)) => format!("a route to {gcs}: {error}"),
            };
            if !has_complained {
                tracing::warn!("waiting for {missing}");
                has_complained = true;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    /// Returns the port, and how to describe it to the GCS. It needs TLS unless both ends are on loopback.
    pub async fn listen(
        &self,
        name: &str,
        settings: &Settings,
        security: &Security,
    ) -> anyhow::Result<(Listener, Applicant)> {
        let any_port = || SocketAddr::new(self.route.own_ip, 0).into();
        let mut listener = Listener::bind(&settings.listen.clone().unwrap_or_else(any_port)).await?;
        let bound = listener.address;
        let address = match &settings.advertise {
            Some(advertised) => Address::parse_or_port(advertised, bound.port()).context("bad --advertise")?,
            None if bound.ip().is_unspecified() => SocketAddr::new(self.route.own_ip, bound.port()).into(),
            None => bound.into(),
        };
        // A host's own name often means loopback only on that host.
        let is_local = self.route.own_ip.is_loopback()
            && address.resolve().await.is_ok_and(|candidates| candidates.iter().all(is_loopback));
        let tls = !is_local && !security.plaintext;
        let issued = (tls && security.tls_cert.is_none()).then(Tls::awaiting_identity);
        listener.tls = issued.clone().or(security.own_tls()?);
        listener.plaintext = Plaintext::from_flag(security.plaintext);
        Ok((listener, Applicant { name: name.to_owned(), address, gcs_ip: self.route.gcs_ip, tls, issued }))
    }
}

/// Connecting a UDP socket picks a route, and sends nothing.
async fn route_to(gcs: &Address) -> anyhow::Result<Route> {
    let candidates = gcs.resolve().await?;
    ensure!(!candidates.is_empty(), "the name has no address");
    let route = |peer: &SocketAddr| {
        let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect(peer)?;
        std::io::Result::Ok(Route { own_ip: socket.local_addr()?.ip(), gcs_ip: peer.ip() })
    };
    candidates.iter().find_map(|peer| route(peer).ok()).context("the network is unreachable")
}
