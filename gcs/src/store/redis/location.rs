//! Where Redis is, and how to connect to it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use redis::TlsCertificates;
use redis::{Client, ClientTlsConfig, Connection, ConnectionAddr, ConnectionInfo, IntoConnectionInfo};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Long enough for a value of 512 MiB.
const REPLY_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct RedisLocation {
    info: ConnectionInfo,
    pub namespace: String,
    /// For `rediss://`. `None`: the system's authorities.
    pub authority: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl RedisLocation {
    /// Errors never quote the URL, which may hold a password.
    pub fn parse(url: &str, namespace: &str) -> anyhow::Result<Self> {
        let info = url.trim().into_connection_info().ok();
        let info = info.context("--store must read redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS")?;
        Ok(Self { info, namespace: namespace.to_owned(), authority: None, identity: None })
    }

    pub fn with_login(mut self, username: &str, password: &str) -> Self {
        let mut login = self.info.redis_settings().clone();
        if !username.is_empty() {
            login = login.set_username(username);
        }
        if !password.is_empty() {
            login = login.set_password(password);
        }
        self.info = self.info.set_redis_settings(login);
        self
    }

    /// Follows a Sentinel to its primary.
    pub(super) fn connect(&self) -> anyhow::Result<Connection> {
        let mut connection = self.connect_to(self.info.clone())?;
        let answer = redis::cmd("SENTINEL").arg("MASTERS").query::<Vec<HashMap<String, String>>>(&mut connection);
        let Ok(primaries) = answer else { return Ok(connection) };
        let [primary] = &primaries[..] else { bail!("the Sentinel must watch exactly one primary") };
        let mut address = self.info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
            let (ip, number) = primary.get("ip").zip(primary.get("port")).context("the Sentinel gave no address")?;
            *host = ip.clone();
            *port = number.parse()?;
        }
        self.connect_to(self.info.clone().set_addr(address))
    }

    fn connect_to(&self, info: ConnectionInfo) -> anyhow::Result<Connection> {
        let client = match info.addr() {
            ConnectionAddr::TcpTls { .. } => Client::build_with_tls(info, self.certificates()?),
            _ => Client::open(info),
        };
        let mut connection =
            client.and_then(|client| client.get_connection_with_timeout(CONNECT_TIMEOUT)).map_err(plain)?;
        connection.set_read_timeout(Some(REPLY_TIMEOUT))?;
        connection.set_write_timeout(Some(REPLY_TIMEOUT))?;
        match redis::cmd("PING").exec(&mut connection) {
            Err(error) if error.code() == Some("NOAUTH") => bail!("it needs a password: write redis://:PASSWORD@HOST"),
            _ => Ok(connection),
        }
    }

    fn certificates(&self) -> anyhow::Result<TlsCertificates> {
        let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        let identity =
            |(chain, key): &_| anyhow::Ok(ClientTlsConfig { client_cert: read(chain)?, client_key: read(key)? });
        Ok(TlsCertificates {
            client_tls: self.identity.as_ref().map(identity).transpose()?,
            root_cert: self.authority.as_ref().map(read).transpose()?,
        })
    }
}

/// A Redis error already quotes its cause.
pub(super) fn plain(error: redis::RedisError) -> anyhow::Error {
    anyhow::anyhow!("{error}")
}

impl std::fmt::Display for RedisLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let scheme = if matches!(self.info.addr(), ConnectionAddr::TcpTls { .. }) { "rediss" } else { "redis" };
        write!(f, "{scheme}://{}", self.info.addr())
    }
}
