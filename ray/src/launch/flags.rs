//! The command line with which Ray starts its GCS.

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_common::Address;
use muster_gcs::Settings;
use muster_gcs::store::{Location, RedisLocation};

use crate::config::Config;
use crate::{RAY_COMMIT, RAY_VERSION, install};

/// Ray's command line. Flags that this release does not know are ignored, so that another release of Ray is told
/// of the version, and not of a flag.
pub struct Launch {
    program: PathBuf,
    flags: HashMap<String, String>,
}

impl Launch {
    /// `None` if the command line is not Ray's.
    pub fn recognise(arguments: &[OsString]) -> Option<Self> {
        let flag = |argument: &OsString| {
            let flag = argument.to_str()?.strip_prefix("--")?;
            let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
            Some((name.replace('-', "_"), value.to_owned()))
        };
        let launch = Self { program: arguments.first()?.into(), flags: arguments.iter().filter_map(flag).collect() };
        ["config_list", "gcs_server_port"].iter().any(|flag| launch.flags.contains_key(*flag)).then_some(launch)
    }

    pub(super) fn flag(&self, name: &str) -> Option<&str> {
        self.flags.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(super) fn config(&self) -> anyhow::Result<Config> {
        let json = STANDARD.decode(self.flag("config_list").unwrap_or_default()).ok();
        let json = json.and_then(|json| String::from_utf8(json).ok()).context("--config_list is not base64 of text")?;
        Config::new(json, |name| std::env::var(name).ok())
    }

    /// Ray passes only its commit, but the version is in a file nearby.
    pub(super) fn check_version(&self) -> anyhow::Result<()> {
        let installed = self.program.ancestors().nth(install::DEPTH).and_then(install::version_of);
        let commit = self.flag("ray_commit").filter(|commit| commit.len() == RAY_COMMIT.len() && *commit != RAY_COMMIT);
        let other = match installed {
            Some(version) => Some(version).filter(|version| version != RAY_VERSION),
            None => commit.map(|commit| format!("at commit {commit}")),
        };
        other.map_or(Ok(()), |other| {
            bail!("this is Ray {other}, and Muster's GCS speaks only Ray {RAY_VERSION}: run `muster ray uninstall`")
        })
    }

    /// A node whose address is not loopback listens on every interface.
    pub(super) fn listen_address(&self) -> anyhow::Result<Address> {
        let port = self.flag("gcs_server_port").unwrap_or("0").parse().context("--gcs_server_port is not a port")?;
        let node = self.flag("node_ip_address").unwrap_or("localhost");
        let host = match node.parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => node,
            Ok(IpAddr::V6(_)) => "::",
            _ if node == "localhost" => "127.0.0.1",
            _ => "0.0.0.0",
        };
        Ok(Address::new(host, port)?)
    }

    /// Where other machines reach this GCS.
    pub(super) fn public_address(&self, port: u16) -> anyhow::Result<Address> {
        Ok(Address::new(self.flag("node_ip_address").unwrap_or("localhost"), port)?)
    }

    pub(super) fn store(&self, config: &Config, settings: &Settings) -> anyhow::Result<Location> {
        let Some(host) = self.flag("redis_address") else {
            let of_member = settings.members.as_ref().map(|_| settings.store.directory());
            return Ok(config.embedded_store.clone().or(of_member).map_or(Location::Memory, Location::Embedded));
        };
        ensure!(config.embedded_store.is_none(), "Ray has both a Redis address and gcs_storage=rocksdb: choose one");
        let port = self.flag("redis_port").unwrap_or("6379").parse().context("--redis_port is not a port")?;
        let is_tls = self.flag("redis_enable_ssl").is_some_and(|flag| flag == "1" || flag.eq_ignore_ascii_case("true"));
        let url = format!("{}://{}", if is_tls { "rediss" } else { "redis" }, Address::new(host, port)?);
        let mut redis = RedisLocation::parse(&url, &config.redis_namespace)?.with_login(
            self.flag("redis_username").unwrap_or_default(),
            self.flag("redis_password").unwrap_or_default(),
        );
        redis.authority = config.redis_authority.clone();
        redis.identity = config.redis_identity.clone();
        Ok(Location::Redis(redis.into()))
    }
}
