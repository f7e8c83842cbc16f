//! A host and a port, where the host is a name or an IPv4 or IPv6 address; and a list of them.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use http::uri::Authority;

use crate::{Invalid, require};

pub const DEFAULT_GCS: &str = "127.0.0.1:7379";
const DEFAULT_PORT: u16 = 7379;
const MAX_LISTED: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(Authority);

impl Address {
    pub fn new(host: &str, port: u16) -> Result<Self, Invalid> {
        match host.parse::<Ipv6Addr>() {
            Ok(ip) => format!("[{ip}]:{port}").parse(),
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

    /// Reads a GCS's address. Hosts' names have no case, and members compare addresses as text.
    pub fn of_gcs(text: &str) -> Result<Self, Invalid> {
        Self::parse_or_port(&text.to_ascii_lowercase(), DEFAULT_PORT)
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

/// The GCSs of one cluster. There is at least one.
#[derive(Clone, Debug, PartialEq)]
pub struct Addresses(Box<[Address]>);

impl Addresses {
    /// What any of them resolves to. It fails only if all do.
    pub async fn resolve(&self) -> std::io::Result<Vec<SocketAddr>> {
        let answers = futures_util::future::join_all(self.iter().map(Address::resolve)).await;
        let merged = answers.into_iter().reduce(|found, answer| match (found, answer) {
            (Ok(found), Ok(more)) => Ok([found, more].concat()),
            (found, answer) => found.or(answer),
        });
        merged.expect("there is at least one")
    }
}

impl std::ops::Deref for Addresses {
    type Target = [Address];

    fn deref(&self) -> &[Address] {
        &self.0
    }
}

impl From<Address> for Addresses {
    fn from(address: Address) -> Self {
        Self([address].into())
    }
}

impl From<SocketAddr> for Addresses {
    fn from(socket: SocketAddr) -> Self {
        Address::from(socket).into()
    }
}

impl FromStr for Addresses {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut addresses = Vec::new();
        for word in text.split([',', ' ', '\t', '\r', '\n']).filter(|word| !word.is_empty()) {
            let address = Address::of_gcs(word)?;
            require!(!addresses.contains(&address), "{address} is listed twice");
            require!(addresses.len() < MAX_LISTED, "a list can have at most {MAX_LISTED} addresses");
            addresses.push(address);
        }
        require!(!addresses.is_empty(), "expected HOST:PORT, or several with commas between them");
        Ok(Self(addresses.into()))
    }
}

impl std::fmt::Display for Addresses {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Vec::from_iter(self.iter().map(Address::to_string)).join(",").fmt(f)
    }
}
