//! Where Redis is, and how to find its primary from there.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use itertools::Itertools;
use muster_common::tls::RedisTls;
use muster_common::{Address, Time};
use redis::{ConnectionAddr, IntoConnectionInfo, RedisError, RedisResult, cmd};

use super::layout::Layout;
use super::link::Link;
use crate::store::{Fenced, Seal};

/// For connecting, and for the answer to a small command.
const TIMEOUT: Duration = Duration::from_secs(4);
const SLOWEST_BYTES_PER_SECOND: usize = 4 << 20;
const MAX_ENTRIES: usize = 16;

#[derive(Clone)]
pub struct RedisLocation {
    pub address: Address,
    /// `None` for plain text.
    pub tls: Option<RedisTls>,
    /// Either may be empty.
    pub username: String,
    pub password: String,
    pub database: i64,
    pub namespace: String,
    /// `None` in a cluster that has no token, and so no secrets.
    pub seal: Option<Seal>,
}

/// Redis is away: a failure that waiting may mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotUp(String);

impl RedisLocation {
    /// `tls` is for a `rediss://`. Errors never quote the URL, which may hold a password.
    pub fn parse(url: &str, namespace: &str, tls: RedisTls) -> anyhow::Result<Self> {
        let url = url.trim();
        let secure =
            url.split_once("://").filter(|(scheme, _)| ["rediss", "valkeys"].contains(&&*scheme.to_lowercase()));
        let parse = || {
            let info = secure.map_or(url.into(), |(_, rest)| format!("redis://{rest}")).into_connection_info().ok()?;
            let (ConnectionAddr::Tcp(host, port), login) = (info.addr(), info.redis_settings()) else { return None };
            Some(Self {
                address: Address::new(host, *port).ok()?,
                tls: secure.and(Some(tls)),
                username: login.username().unwrap_or_default().into(),
                password: login.password().unwrap_or_default().into(),
                database: login.db(),
                namespace: namespace.to_owned(),
                seal: None,
            })
        };
        parse().context("--store must read redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS")
    }

    /// Returns once it answers, or refuses for a reason that will not pass, or `patience` has run out. It blocks.
    pub fn wait_until_up(&self, patience: Duration) {
        let (deadline, mut is_first) = (Time::now() + patience, true);
        while let Err(error) = self.connect(&self.address)
            && error.is::<NotUp>()
            && Time::now() < deadline
        {
            if std::mem::take(&mut is_first) {
                tracing::warn!(store = %self, "waiting for Redis: {error}");
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    /// `entry` may be the address of a Sentinel, or of any node of a Redis Cluster with one shard. Also returns the others
    /// of that kind, which lead to the same primary.
    ///
    /// The redis crate's client for Sentinel is not used, since it waits without limit for a primary that hangs.
    fn connect(&self, entry: &Address) -> anyhow::Result<(Link, Vec<Address>)> {
        let mut link = self.open(entry)?;
        // A Sentinel need not have the password of its primary, or any.
        let logged_in = match self.log_in(&mut link) {
            Err(error) if error.is::<NotUp>() => return Err(error),
            outcome => outcome,
        };
        let mut others = Vec::new();
        match (ask_sentinel(&mut link), logged_in) {
            (Ok(Some((primary, sentinels))), _) => {
                (link, others) = (self.open(&primary)?, sentinels);
                self.log_in(&mut link)?;
            }
            (_, Err(error)) | (Err(error), _) => return Err(error),
            (Ok(None), Ok(())) => {}
        }
        if self.database != 0 {
            cmd("SELECT").arg(self.database).exec(&mut link).map_err(in_plain_words)?;
        }
        if let Some(about) = if_known::<String>(cmd("CLUSTER").arg("INFO").query(&mut link))? {
            let shards = about.lines().find_map(|line| line.strip_prefix("cluster_size:")).unwrap_or("1").trim();
            ensure!(["0", "1"].contains(&shards), "it is a Redis Cluster of {shards} shards, and must have one");
            let nodes = if_known::<String>(cmd("CLUSTER").arg("NODES").query(&mut link))?.unwrap_or_default();
            // Each line starts `ID HOST:PORT@BUS_PORT`.
            others.extend(nodes.lines().filter_map(|line| address_at(entry, line.split([' ', '@']).nth(1)?)));
        }
        let Err(error) = cmd("EXISTS").arg(Layout::new(&self.namespace).writer()).exec(&mut link) else {
            return Ok((link, others));
        };
        let Some((primary, _)) = error.redirect_node() else { return Err(in_plain_words(error)) };
        let mut link = self.open(&address_at(entry, primary).context("it redirects to no address")?)?;
        self.log_in(&mut link)?;
        Ok((link, others))
    }

    fn open(&self, address: &Address) -> anyhow::Result<Link> {
        let explain = |error: anyhow::Error| match error.downcast::<io::Error>() {
            Ok(error) if error.kind() == io::ErrorKind::InvalidData => anyhow!("TLS failed: {error}"),
            Ok(error) => in_plain_words(error.into()),
            Err(other) => other,
        };
        Link::open(address.host(), address.port(), self.tls.as_ref(), TIMEOUT).map_err(explain)
    }

    fn log_in(&self, link: &mut Link) -> anyhow::Result<()> {
        if self.password.is_empty() {
            return Ok(());
        }
        let username = Some(&self.username).filter(|name| !name.is_empty());
        cmd("AUTH").arg(username).arg(&self.password).exec(link).map_err(in_plain_words)
    }
}

/// A node of a Redis Cluster, as the one at `asked` names it. An empty host means the same host.
fn address_at(asked: &Address, named: &str) -> Option<Address> {
    let (host, port) = named.rsplit_once(':')?;
    Address::new(if host.is_empty() { asked.host() } else { host }, port.parse().ok()?).ok()
}

/// Returns the primary and the other Sentinels. `None` if it is not a Sentinel.
fn ask_sentinel(link: &mut Link) -> anyhow::Result<Option<(Address, Vec<Address>)>> {
    type Instances = Vec<HashMap<String, String>>;
    let address_of = |it: &HashMap<String, String>| Address::new(it.get("ip")?, it.get("port")?.parse().ok()?).ok();
    let Some(primaries) = if_known::<Instances>(cmd("SENTINEL").arg("MASTERS").query(link))? else { return Ok(None) };
    let [primary] = &primaries[..] else { bail!("the Sentinel must watch exactly one primary") };
    let others = if_known::<Instances>(cmd("SENTINEL").arg("SENTINELS").arg(primary.get("name")).query(link))?;
    let address = address_of(primary).context("the Sentinel gave no address")?;
    Ok(Some((address, others.iter().flatten().filter_map(address_of).collect())))
}

/// `None` if Redis lacks the command, or an ACL forbids it.
fn if_known<T>(answer: RedisResult<T>) -> anyhow::Result<Option<T>> {
    match answer {
        Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => Ok(None),
        answer => answer.map(Some).map_err(in_plain_words),
    }
}

/// Connects when first used, and again after any error.
pub(super) struct Connection {
    location: RedisLocation,
    /// The given address and those that Redis has named, with the last that led to the primary first.
    entries: Vec<Address>,
    open: Option<Link>,
    timeout: Duration,
}

impl Connection {
    pub fn to(location: RedisLocation) -> Self {
        Self { entries: vec![location.address.clone()], location, open: None, timeout: TIMEOUT }
    }

    /// To the same Redis.
    pub fn another(&self) -> Self {
        Self { entries: self.entries.clone(), ..Self::to(self.location.clone()) }
    }

    /// Fails as the first entry did.
    fn connect(&mut self) -> anyhow::Result<Link> {
        let mut failures = Vec::new();
        for entry in self.entries.clone() {
            match self.location.connect(&entry) {
                Ok((link, others)) => {
                    let entries = [entry, self.location.address.clone()].into_iter().chain(others);
                    self.entries = entries.unique_by(Address::to_string).take(MAX_ENTRIES).collect();
                    return Ok(link);
                }
                Err(error) => failures.push(error),
            }
        }
        Err(failures.remove(0))
    }

    /// `bytes` is the most that one of its commands moves, which says how long to wait for an answer.
    pub fn run<T>(&mut self, bytes: usize, work: impl FnOnce(&mut Link) -> RedisResult<T>) -> anyhow::Result<T> {
        let timeout = TIMEOUT + Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64);
        let is_set = self.open.is_some() && self.timeout == timeout;
        let mut redis = self.open.take().map_or_else(|| self.connect(), Ok)?;
        if !is_set {
            redis.set_timeout(timeout)?;
            self.timeout = timeout;
        }
        let result = work(&mut redis).map_err(in_plain_words)?;
        self.open = Some(redis);
        Ok(result)
    }
}

fn in_plain_words(error: RedisError) -> anyhow::Error {
    match error.code() {
        Some("FENCED") => Fenced.into(),
        Some("NOAUTH") => anyhow!("it needs a password: write redis://:PASSWORD@HOST"),
        Some("WRONGPASS") => anyhow!("it refused the user name or the password"),
        Some("LOADING" | "CLUSTERDOWN" | "MASTERDOWN") => NotUp(error.to_string()).into(),
        _ if error.is_timeout() => NotUp("Redis does not answer".into()).into(),
        _ if error.is_connection_refusal() => {
            NotUp("Redis is not running there: the connection was refused".into()).into()
        }
        _ if error.is_io_error() => NotUp(error.to_string()).into(),
        // Without its source, which it already quotes.
        _ => anyhow!("{error}"),
    }
}

impl std::fmt::Display for RedisLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}://{}", if self.tls.is_some() { "rediss" } else { "redis" }, self.address)?;
        if self.database != 0 {
            write!(f, "/{}", self.database)?;
        }
        write!(f, " (namespace {})", self.namespace)
    }
}
