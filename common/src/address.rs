//! A host and a port, where the host is a name or an IPv4 or IPv6 address.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use http::uri::Authority;

use crate::{Invalid, require};

pub const DEFAULT_GCS: &str = "127.0.0.1:7379";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(Authority);

impl Address {
    pub fn new(host: &str, port: u16) -> Result<Self, Invalid> {
        match host.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, port).to_string().parse(),
            Err(_) => format!("{host}:{port}").parse(),
        }
    }

    /// Reads an address whose port may be left out. A number alone is no host.
    pub fn parse_or_port(text: &str, port: u16) -> Result<Self, Invalid> {
        text.parse().or_else(|error| match text.trim() {
            number if number.parse::<u32>().is_ok() => Err(error),
            host => Self::new(host, port).map_err(|_| error),
        })
    }

    /// Without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.0.host().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or_default()
    }

    /// Without asking DNS.
    pub fn is_plainly_loopback(&self) -> bool {
        let host = self.host();
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    }

    pub(crate) fn authority(&self) -> Authority {
        self.0.clone()
    }

    pub async fn resolve(&self) -> std::io::Result<Vec<SocketAddr>> {
        Ok(tokio::net::lookup_host((self.host(), self.port())).await?.collect())
    }
}

pub fn is_loopback(address: &SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

impl FromStr for Address {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        const EXPECTED: &str = "expected HOST:PORT, such as 127.0.0.1:7379 or [::1]:7379";
        let authority: Authority = text.trim().parse().map_err(|_| Invalid(EXPECTED.into()))?;
        let is_whole = authority.port_u16().is_some() && !authority.host().is_empty();
        require!(is_whole && text.len() <= 300 && !text.contains('@'), "{EXPECTED}");
        Ok(Self(authority))
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self::new(&socket.ip().to_string(), socket.port()).expect("an IP address and a port make an address")
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
