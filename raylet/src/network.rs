//! Finding the GCS, and keeping a port open at which it can reach this node.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use muster_common::address::is_loopback;
use muster_common::discovery::Discovery;
use muster_common::rpc::{Channel, Listener, Plaintext, Serving};
use muster_common::security::Security;
use muster_common::tls::Tls;
use muster_common::{Address, Addresses, Token};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::Settings;
use crate::membership::Registration;
use crate::service::WholeService;

pub const REPLY_LIMIT: usize = 64 << 10;
const ROUTE_CHECK_PERIOD: Duration = Duration::from_secs(1);
/// How long the GCS's name is trusted to mean the same address.
const LOOKUP_PERIOD: Duration = Duration::from_secs(30);

pub struct Uplink {
    pub gcs: Channel,
    pub token: Token,
    route: Route,
}

/// The two ends of the way to the GCS.
#[derive(Clone, Copy, PartialEq)]
struct Route {
    own_ip: IpAddr,
    gcs: SocketAddr,
}

impl Uplink {
    /// Waits for what may not exist before the GCS does: its token file, and its name in DNS.
    pub async fn find(discovery: &Discovery) -> anyhow::Result<Self> {
        let mut has_complained = false;
        loop {
            let (gcs, dialer) = discovery.find(REPLY_LIMIT)?;
            let missing = match (dialer.token.clone(), Route::to(&gcs).await) {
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
}

/// The raylet's port, and how it is described to the GCS.
pub struct Endpoint<'a> {
    settings: &'a Settings,
    service: Arc<WholeService>,
    gcs: Addresses,
    route: Route,
    bound: SocketAddr,
    tls: Option<Arc<Tls>>,
    plaintext: Plaintext,
    server: Serving,
    pub registration: watch::Sender<Registration>,
}

impl<'a> Endpoint<'a> {
    /// It needs TLS unless both ends are on loopback.
    pub async fn open(
        uplink: &Uplink,
        name: &str,
        service: Arc<WholeService>,
        settings: &'a Settings,
        security: &Security,
    ) -> anyhow::Result<Self> {
        let route = uplink.route;
        let mut listener = Listener::bind(&settings.listen.clone().unwrap_or_else(|| route.any_port())).await?;
        let bound = listener.address;
        let address = advertised(settings, bound, route)?;
        // A host's own name often means loopback only on that host.
        let is_local = route.own_ip.is_loopback()
            && address.resolve().await.is_ok_and(|candidates| candidates.iter().all(is_loopback));
        let needs_tls = !is_local && !security.plaintext;
        let issued = (needs_tls && security.tls_cert.is_none()).then(Tls::awaiting_identity);
        let (tls, plaintext) = (issued.clone().or(security.own_tls()?), Plaintext::from_flag(security.plaintext));
        (listener.tls, listener.plaintext) = (tls.clone(), plaintext);
        let registration =
            Registration { name: name.to_owned(), address, gcs_ip: route.gcs.ip(), tls: needs_tls, issued };
        Ok(Self {
            server: listener.spawn(service.routes(), service.leases.clone()),
            gcs: uplink.gcs.addresses().clone(),
            registration: watch::Sender::new(registration),
            settings,
            service,
            route,
            bound,
            tls,
            plaintext,
        })
    }

    /// Follows this machine, or the GCS, to a new address.
    pub async fn keep_current(&mut self) -> ! {
        let mut looked_up_at = Instant::now();
        loop {
            let is_same_gcs =
                timeout(ROUTE_CHECK_PERIOD, self.service.leases.node.gcs_changed.notified()).await.is_err();
            let route = if is_same_gcs && looked_up_at.elapsed() < LOOKUP_PERIOD {
                Route::through(self.route.gcs).ok()
            } else {
                looked_up_at = Instant::now();
                self.look_up().await
            };
            if let Some(route) = route.filter(|route| *route != self.route)
                && let Err(error) = self.move_to(route).await
            {
                tracing::warn!("cannot move to this machine's new address: {error:#}");
            }
        }
    }

    /// The present route stays while the name still has its address, whichever comes first in the answer.
    async fn look_up(&self) -> Option<Route> {
        let mut candidates = self.gcs.resolve().await.ok()?;
        candidates.sort_by_key(|candidate| *candidate != self.route.gcs);
        candidates.into_iter().find_map(|peer| Route::through(peer).ok())
    }

    async fn move_to(&mut self, route: Route) -> anyhow::Result<()> {
        if self.settings.listen.is_none() && route.own_ip != self.route.own_ip {
            let mut listener = Listener::bind(&route.any_port()).await?;
            (listener.tls, listener.plaintext) = (self.tls.clone(), self.plaintext);
            self.bound = listener.address;
            self.server = listener.spawn(self.service.routes(), self.service.leases.clone());
        }
        self.route = route;
        let address = advertised(self.settings, self.bound, route)?;
        tracing::info!(%address, gcs = %route.gcs, "the way to the GCS has changed");
        self.registration
            .send_modify(|registration| (registration.address, registration.gcs_ip) = (address, route.gcs.ip()));
        Ok(())
    }
}

fn advertised(settings: &Settings, bound: SocketAddr, route: Route) -> anyhow::Result<Address> {
    Ok(match &settings.advertise {
        Some(advertised) => Address::parse_or_port(advertised, bound.port()).context("bad --advertise")?,
        None if bound.ip().is_unspecified() => SocketAddr::new(route.own_ip, bound.port()).into(),
        None => bound.into(),
    })
}

impl Route {
    async fn to(gcs: &Addresses) -> anyhow::Result<Self> {
        let candidates = gcs.resolve().await?;
        ensure!(!candidates.is_empty(), "the name has no address");
        candidates.into_iter().find_map(|peer| Self::through(peer).ok()).context("the network is unreachable")
    }

    /// Connecting a UDP socket picks a route, and sends nothing.
    fn through(gcs: SocketAddr) -> std::io::Result<Self> {
        let socket = UdpSocket::bind(if gcs.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect(gcs)?;
        Ok(Self { own_ip: socket.local_addr()?.ip(), gcs })
    }

    fn any_port(self) -> Address {
        SocketAddr::new(self.own_ip, 0).into()
    }
}
