//! Being started by Ray: its flags, its log files, and the port file that it waits for.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine;
use muster_common::rpc::{Dialer, Listener, Plaintext};
use muster_common::tls::Tls;
use muster_common::{Address, Token, files};
use muster_gcs::kv::Key;
use muster_gcs::reports::MAX_REPORT_BYTES;
use muster_gcs::store::{Location, RedisLocation};
use muster_gcs::{Core, Gcs, Settings};

use crate::config::Config;
use crate::guard::RayGuard;
use crate::ids::ClusterId;
use crate::server::Ray;
use crate::{RAY_COMMIT, RAY_VERSION, install, services};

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

    fn flag(&self, name: &str) -> Option<&str> {
        self.flags.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Ray hands over `/dev/null`, and names the files.
    pub fn redirect_output(&self) -> anyhow::Result<()> {
        let open = |path| {
            OpenOptions::new().create(true).append(true).open(path).with_context(|| format!("cannot open {path}"))
        };
        if let Some(path) = self.flag("stdout_filepath") {
            rustix::stdio::dup2_stdout(open(path)?)?;
        }
        if let Some(path) = self.flag("stderr_filepath") {
            rustix::stdio::dup2_stderr(open(path)?)?;
        }
        // To stdout, since Ray relays whatever is on stderr to every driver.
        tracing_subscriber::fmt()
            .with_env_filter(muster_common::logging::filter("info"))
            .with_ansi(false)
            .log_internal_errors(false)
            .init();
        Ok(())
    }

    /// `settings` are Muster's own, from `MUSTER_*`. Where the port and the store are, only Ray says.
    pub async fn serve(self, mut settings: Settings, stop: impl Future) -> anyhow::Result<()> {
        self.check_version()?;
        let json = base64::engine::general_purpose::STANDARD.decode(self.flag("config_list").unwrap_or_default());
        let json =
            json.ok().and_then(|json| String::from_utf8(json).ok()).context("--config_list is not base64 of text")?;
        let config = Config::new(json, |name| std::env::var(name).ok())?;
        let missing =
            "token authentication is on, but RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH and ~/.ray/auth_token hold no token";
        let token = config.token_auth.then(|| Token::of_ray()?.context(missing)).transpose()?;
        let tls = config.tls.clone().map(Tls::from_files).transpose()?;
        let plaintext = if tls.is_some() { Plaintext::Nowhere } else { Plaintext::Anywhere };
        let store = self.store(&config)?;
        let mut listener = Listener::bind(&self.listen_address()?).await?;
        (listener.tls, listener.plaintext) = (tls.clone(), plaintext);

        settings.max_dead_nodes = config.max_dead_nodes;
        // Ray's periods are long, and polls that go out together cost a third of polls that are spread out.
        settings.poll_tick =
            settings.poll_tick.max((config.load.period.min(config.health.period) / 10).min(Duration::from_millis(100)));
        let (core, mut contents) = Core::open(&settings, &store)?;
        let cluster_id = announce(&core, &config).await?;
        let guard = RayGuard::new(token.clone(), config.cluster_auth.then_some(cluster_id));
        let dialer = Dialer { token, tls, plaintext, reply_limit: config.largest_message };
        let session = self.flag("session_name").unwrap_or_default().to_owned();
        let ray = Ray::start(core.clone(), config, cluster_id, session, dialer.clone(), &mut contents)?;
        let dialer = Dialer { reply_limit: MAX_REPORT_BYTES, ..dialer };
        let gcs = Gcs::start(core, &settings, dialer, None, Some(ray.clone()), contents).await?;

        let mut routes = gcs.routes();
        services::route(&mut routes, &ray);
        if let Some((directory, node)) = self.flag("session_dir").zip(self.flag("node_id")) {
            let path = Path::new(directory).join(format!("gcs_server_port_{node}"));
            let written = files::write_private(&path, listener.address.port().to_string().as_bytes());
            written
                .and_then(|()| fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o644)))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        tracing::info!(address = %listener.address, %store, "{} is serving", install::signature());
        gcs.serve(listener, routes, Arc::new(guard), stop).await
    }

    /// Ray passes only its commit, but the version is in a file nearby.
    fn check_version(&self) -> anyhow::Result<()> {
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
    fn listen_address(&self) -> anyhow::Result<Address> {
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

    fn store(&self, config: &Config) -> anyhow::Result<Location> {
        let Some(host) = self.flag("redis_address") else {
            return Ok(config.embedded_store.clone().map_or(Location::Memory, Location::Embedded));
        };
        ensure!(config.embedded_store.is_none(), "Ray has both a Redis address and gcs_storage=rocksdb: choose one");
        let port = self.flag("redis_port").unwrap_or("6379").parse().context("--redis_port is not a port")?;
        let is_tls = self.flag("redis_enable_ssl").is_some_and(|flag| flag == "1" || flag.eq_ignore_ascii_case("true"));
        let url = format!("{}://{}", if is_tls { "rediss" } else { "redis" }, Address::new(host, port)?);
        let mut redis = RedisLocation::parse(&url, &config.redis_namespace)?.with_login(
            self.flag("redis_username").unwrap_or_default(),
            self.flag("redis_password").unwrap_or_default(),
        );
        (redis.authority, redis.identity) = (config.redis_authority.clone(), config.redis_identity.clone());
        Ok(Location::Redis(redis.into()))
    }
}

/// Writes the keys that Ray's Python expects of a GCS, and returns the cluster's id.
async fn announce(core: &Core, config: &Config) -> anyhow::Result<ClusterId> {
    let id_key = || Key::fixed("cluster", "ray_cluster_id");
    let id = core
        .kv
        .get(&id_key())
        .map_or_else(|| Ok(ClusterId::random()), |id| ClusterId::parse(&id))
        .context("the stored cluster id is damaged")?;
    for (key, value) in [
        (id_key(), id.bytes()),
        (Key::fixed("", "gcs_pid"), std::process::id().to_string().into()),
        (Key::fixed("__autoscaler", "__autoscaler_v2_enabled"), u8::from(config.autoscaler_v2).to_string().into()),
    ] {
        core.kv
            .put(key, value, true)
            .await
            .map_err(|status| anyhow!("{}", status.message()))?
            .map_err(|full| anyhow!("{full}"))?;
    }
    Ok(id)
}
