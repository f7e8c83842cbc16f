//! Things of the machine that only one raylet on it may hand out at a time.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use tokio::net::{UnixListener, UnixStream};

use crate::shim::protocol;

/// Below the ports that the kernel gives to connections, one of which could otherwise take it first.
const MASTER_PORTS: Range<u16> = 20_000..30_000;
const PORT_TRIES: usize = 100;

/// A name in the kernel's abstract namespace of sockets. It needs no file, and ends with the process.
pub struct Claim {
    _bound: Option<UnixDatagram>,
}

impl Claim {
    /// `None` if another has it.
    pub fn try_new(thing: &str) -> Option<Self> {
        let address = SocketAddr::from_abstract_name(format!("muster/{thing}"));
        match address.and_then(|address| UnixDatagram::bind_addr(&address)) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => None,
            bound => Some(Self { _bound: bound.ok() }),
        }
    }
}

/// Like a [`Claim`], and counts only against the same account, so that another cannot take it away by being first.
pub struct OwnClaim {
    _bound: Option<UnixListener>,
}

impl OwnClaim {
    /// `None` if another process of this account has it.
    pub async fn try_new(thing: &str) -> Option<Self> {
        let path = protocol::socket_path(&format!("muster/{thing}"));
        match UnixListener::bind(&path) {
            Ok(bound) => Some(Self { _bound: Some(bound) }),
            Err(_) if UnixStream::connect(path).await.is_ok_and(|holder| protocol::is_our_user(&holder)) => None,
            Err(_) => Some(Self { _bound: None }),
        }
    }
}

/// A port that is free now, and that no other gang on this machine gets while the claim lasts.
pub fn master_port() -> Option<(u16, Claim)> {
    let is_taken = |port| {
        ["::", "0.0.0.0"]
            .iter()
            .any(|host| TcpListener::bind((*host, port)).is_err_and(|error| error.kind() == ErrorKind::AddrInUse))
    };
    let mut ports = std::iter::repeat_with(|| fastrand::u16(MASTER_PORTS)).take(PORT_TRIES);
    ports.find_map(|port| if is_taken(port) { None } else { Some((port, Claim::try_new(&format!("port/{port}"))?)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_port_is_given_twice_while_it_is_claimed() {
        let claimed = Vec::from_iter((0..500).map(|_| master_port().unwrap()));
        assert_eq!(std::collections::BTreeSet::from_iter(claimed.iter().map(|(port, _)| port)).len(), 500);
    }
}
