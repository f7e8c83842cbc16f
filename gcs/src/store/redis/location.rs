//! Where Redis is, and how to connect to it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use redis::{
    Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisResult, TlsCertificates,
};

use crate::store::Fenced;

/// For connecting, and for the answer to a small command.
const TIMEOUT: Duration = Duration::from_secs(4);
const SLOWEST_BYTES_PER_SECOND: usize = 4 << 20;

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
    fn connect(&self) -> anyhow::Result<redis::Connection> {
        // A Sentinel has no databases, so none is selected until it is known that this is not one.
        let login = self.info.redis_settings().clone();
        let mut connection = self.connect_to(self.info.clone().set_redis_settings(login.clone().set_db(0)))?;
        let primaries =
            match redis::cmd("SENTINEL").arg("MASTERS").query::<Vec<HashMap<String, String>>>(&mut connection) {
                Ok(primaries) => primaries,
                Err(error) if error.is_io_error() => return Err(in_plain_words(error)),
                Err(_) if login.db() == 0 => return Ok(connection),
                Err(_) => return self.connect_to(self.info.clone()),
            };
        let [primary] = &primaries[..] else { bail!("the Sentinel must watch exactly one primary") };
        let mut address = self.info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
            let (ip, number) = primary.get("ip").zip(primary.get("port")).context("the Sentinel gave no address")?;
            *host = ip.clone();
            *port = number.parse()?;
        }
        self.connect_to(self.info.clone().set_addr(address))
    }

    fn connect_to(&self, info: ConnectionInfo) -> anyhow::Result<redis::Connection> {
        let client = match info.addr() {
            ConnectionAddr::TcpTls { .. } => Client::build_with_tls(info, self.certificates()?),
            _ => Client::open(info),
        };
        let mut connection =
            client.and_then(|client| client.get_connection_with_timeout(TIMEOUT)).map_err(in_plain_words)?;
        set_timeout(&connection, TIMEOUT)?;
        match redis::cmd("PING").exec(&mut connection) {
            Err(error) if error.code() == Some("NOAUTH") => bail!("it needs a password: write redis://:PASSWORD@HOST"),
            Err(error) if error.is_io_error() => Err(in_plain_words(error)),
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

/// Connects when first used, and again after any error.
pub(super) struct Connection {
    location: RedisLocation,
    open: Option<redis::Connection>,
    timeout: Duration,
}

impl Connection {
    pub fn to(location: RedisLocation) -> Self {
        Self { location, open: None, timeout: TIMEOUT }
    }

    /// `bytes` is the most that one of its commands moves, which says how long to wait for an answer.
    pub fn run<T>(
        &mut self,
        bytes: usize,
        work: impl FnOnce(&mut redis::Connection) -> RedisResult<T>,
    ) -> anyhow::Result<T> {
        let timeout = TIMEOUT + Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64);
        let is_set = self.open.is_some() && self.timeout == timeout;
        let mut redis = self.open.take().map_or_else(|| self.location.connect(), Ok)?;
        if !is_set {
            set_timeout(&redis, timeout)?;
            self.timeout = timeout;
        }
        let result = work(&mut redis).map_err(in_plain_words)?;
        self.open = Some(redis);
        Ok(result)
    }
}

fn set_timeout(connection: &redis::Connection, timeout: Duration) -> RedisResult<()> {
    connection.set_read_timeout(Some(timeout))?;
    connection.set_write_timeout(Some(timeout))
}

fn in_plain_words(error: redis::RedisError) -> anyhow::Error {
    if error.code() == Some("FENCED") {
        Fenced.into()
    } else if error.is_timeout() {
        anyhow!("Redis does not answer")
    } else if error.is_connection_refusal() {
        anyhow!("Redis is not running there: the connection was refused")
    } else {
        // Without its source, which it already quotes.
        anyhow!("{error}")
    }
}

impl std::fmt::Display for RedisLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let scheme = if matches!(self.info.addr(), ConnectionAddr::TcpTls { .. }) { "rediss" } else { "redis" };
        write!(f, "{scheme}://{}", self.info.addr())?;
        match self.info.redis_settings().db() {
            0 => {}
            database => write!(f, "/{database}")?,
        }
        write!(f, " (namespace {})", self.namespace)
    }
}
