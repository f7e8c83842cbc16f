//! Being started by Ray: its log files, the keys that it expects, and the port file that it waits for.

mod flags;

use std::fs::{self, OpenOptions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use muster_common::rpc::{Dialer, Listener, Plaintext};
use muster_common::tls::Tls;
use muster_common::{Token, files};
use muster_gcs::nodes::reports::MAX_REPORT_BYTES;
use muster_gcs::store::Location;
use muster_gcs::store::kv::Key;
use muster_gcs::{Core, Gcs, Settings};

pub use flags::Launch;

use crate::auth::RayAuthenticator;
use crate::config::Config;
use crate::ids::ClusterId;
use crate::server::Ray;
use crate::{install, services};

impl Launch {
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
        muster_common::logging::start_on_stdout();
        Ok(())
    }

    /// `settings` are Muster's own, from `MUSTER_*`. Where the port and the store are, only Ray says.
    pub async fn serve(self, mut settings: Settings, stop: impl Future) -> anyhow::Result<()> {
        self.check_version()?;
        let config = self.config()?;
        let missing =
            "token authentication is on, but RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH and ~/.ray/auth_token hold no token";
        let token = config.token_auth.then(|| Token::of_ray()?.context(missing)).transpose()?;
        let tls = config.tls.clone().map(Tls::from_files).transpose()?;
        let plaintext = if tls.is_some() { Plaintext::Nowhere } else { Plaintext::Anywhere };
        let store = self.store(&config)?;
        let mut listener = Listener::bind(&self.listen_address()?).await?;
        listener.tls = tls.clone();
        listener.plaintext = plaintext;

        settings.max_dead_nodes = config.max_dead_nodes;
        // Ray's periods are long, and polls that go out together cost a third of polls that are spread out.
        settings.poll_tick =
            settings.poll_tick.max((config.load.period.min(config.health.period) / 10).min(Duration::from_millis(100)));
        let (core, mut contents) = Core::open(&settings, &store, |core, contents| {
            let cluster_id = stored_cluster_id(&core)?;
            Ray::start(core, config.clone(), cluster_id, String::new(), Dialer::default(), contents).map(drop)
        })?;
        let cluster_id = write_expected_keys(&core, &config).await?;
        log_store(&store, &config, cluster_id, core.store_was_empty);
        let authenticator = RayAuthenticator::new(token.clone(), config.cluster_auth.then_some(cluster_id));
        let dialer = Dialer { token, tls, plaintext, reply_limit: config.largest_message };
        let session = self.flag("session_name").unwrap_or_default().to_owned();
        let ray = Ray::start(core.clone(), config, cluster_id, session, dialer.clone(), &mut contents)?;
        let dialer = Dialer { reply_limit: MAX_REPORT_BYTES, ..dialer };
        let gcs = Gcs::start(core, &settings, dialer, None, Some(ray.clone()), contents).await?;

        let mut routes = gcs.routes();
        services::route(&mut routes, &ray);
        self.write_port_file(listener.address.port())?;
        tracing::info!(address = %listener.address, %store, "{} is serving", install::signature());
        gcs.serve(listener, routes, Arc::new(authenticator), stop).await
    }

    fn write_port_file(&self, port: u16) -> anyhow::Result<()> {
        let Some((directory, node)) = self.flag("session_dir").zip(self.flag("node_id")) else { return Ok(()) };
        let path = Path::new(directory).join(format!("gcs_server_port_{node}"));
        files::write_private(&path, port.to_string().as_bytes())
            .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o644)))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Writes the keys that Ray's Python expects of a GCS, and returns the cluster's id.
async fn write_expected_keys(core: &Core, config: &Config) -> anyhow::Result<ClusterId> {
    let id = stored_cluster_id(core)?;
    for (key, value) in [
        (cluster_id_key(), id.bytes()),
        (Key::fixed("", "gcs_pid"), std::process::id().to_string().into()),
        (Key::fixed("__autoscaler", "__autoscaler_v2_enabled"), u8::from(config.autoscaler_v2).to_string().into()),
    ] {
        let stored = core.kv.put(key, value, true).await.map_err(|status| anyhow!("{}", status.message()))?;
        stored.map_err(|full| anyhow!("{full}"))?;
    }
    Ok(id)
}

/// A new one, if the store has none.
fn stored_cluster_id(core: &Core) -> anyhow::Result<ClusterId> {
    match core.kv.get(&cluster_id_key()) {
        Some(stored) => ClusterId::parse(&stored).context("the stored cluster id is damaged"),
        None => Ok(ClusterId::random()),
    }
}

fn cluster_id_key() -> Key {
    Key::fixed("cluster", "ray_cluster_id")
}

/// A mistyped namespace or path looks like any new cluster, so this line is what tells the two apart.
fn log_store(store: &Location, config: &Config, cluster: ClusterId, was_empty: bool) {
    let namespace = matches!(store, Location::Redis(_)).then_some(config.redis_namespace.as_str());
    let finding =
        if was_empty { "it was empty, so this is a new cluster" } else { "it holds a cluster, which goes on" };
    tracing::info!(%store, namespace, %cluster, was_empty, "opened the store: {finding}");
}
