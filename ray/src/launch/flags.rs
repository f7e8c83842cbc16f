//! The command line with which Ray starts its GCS.

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_common::Address;
use muster_gcs::Settings;
use muster_gcs::store::{Location, RedisLocation};

use crate::Release;
use crate::config::{Config, Variables};
use crate::install::Package;

/// Ray's command line and environment. Flags that this release does not know are ignored, so that another release of Ray is told
/// of the version, and not of a flag.
pub struct Launch {
    pub(crate) program: PathBuf,
    flags: HashMap<String, String>,
    pub(crate) variables: Variables,
}

impl Launch {
    /// `None` if the command line is not Ray's.
    pub fn recognise(
        arguments: &[OsString],
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Option<Self> {
        let flag = |argument: &OsString| {
            let flag = argument.to_str()?.strip_prefix("--")?;
            let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
            Some((name.replace('-', "_"), value.to_owned()))
        };
        let text = |(name, value): (OsString, OsString)| Some((name.into_string().ok()?, value.into_string().ok()?));
        let launch = Self {
            program: arguments.first()?.into(),
            flags: arguments.iter().filter_map(flag).collect(),
            variables: variables.into_iter().filter_map(text).collect(),
        };
        ["config_list", "gcs_server_port"].iter().any(|flag| launch.flags.contains_key(*flag)).then_some(launch)
    }

    pub(crate) fn flag(&self, name: &str) -> Option<&str> {
        self.flags.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(crate) fn config(&self) -> anyhow::Result<Config> {
        let json = STANDARD.decode(self.flag("config_list").unwrap_or_default()).ok();
        let json = json.and_then(|json| String::from_utf8(json).ok()).context("--config_list is not base64 of text")?;
        let release = self.release().map_err(|refusal| anyhow!("{refusal}: run `muster ray uninstall`"))?;
        Config::new(release, json, &self.variables)
    }

    /// Ray passes only its commit, but the version is in a file nearby.
    pub(crate) fn release(&self) -> anyhow::Result<Release> {
        match (Package::around(&self.program).filter(|package| !self.predates(package)), self.commit()) {
            (Some(package), _) => package.version.parse(),
            (None, Some(commit)) => Release::of_commit(commit),
            (None, None) => Ok(Release::NEWEST),
        }
    }

    /// Whether another Ray has been installed since this command line was made.
    pub(crate) fn predates(&self, package: &Package) -> bool {
        self.commit().zip(package.commit.as_deref()).is_some_and(|(running, installed)| running != installed)
    }

    /// A Ray that was built from source passes a placeholder.
    fn commit(&self) -> Option<&str> {
        self.flag("ray_commit").filter(|commit| commit.len() == Release::NEWEST.commit().len())
    }

    /// Zero if any will do.
    pub(crate) fn port(&self) -> anyhow::Result<u16> {
        self.flag("gcs_server_port").unwrap_or("0").parse().context("--gcs_server_port is not a port")
    }

    /// Up to Ray 2.53 there is none.
    pub(crate) fn port_file(&self) -> Option<PathBuf> {
        Some(Path::new(self.flag("session_dir")?).join(format!("gcs_server_port_{}", self.flag("node_id")?)))
    }

    /// The node's address if that is loopback, in which case the GCS listens nowhere else.
    pub(crate) fn loopback_host(&self) -> Option<&str> {
        match self.flag("node_ip_address").unwrap_or("localhost") {
            "localhost" => Some("127.0.0.1"),
            host => host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()).then_some(host),
        }
    }

    /// Every interface, in both IP families if the machine has both.
    pub(super) fn listen_address(&self) -> anyhow::Result<Address> {
        let has_ipv6 = std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
        Ok(Address::new(self.loopback_host().unwrap_or(if has_ipv6 { "::" } else { "0.0.0.0" }), self.port()?)?)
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
        let [username, password] =
            ["redis_username", "redis_password"].map(|it| self.flag(it).unwrap_or_default().into());
        Ok(Location::Redis(Box::new(RedisLocation {
            address: Address::new(host, port)?,
            tls: is_tls.then(|| config.redis.tls.clone()),
            username,
            password,
            database: 0,
            namespace: config.redis.namespace.clone(),
            seal: None,
        })))
    }
}
