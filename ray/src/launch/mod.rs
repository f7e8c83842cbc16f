//! Being started by Ray: its log files, the keys that it expects, and the port file that it waits for.

mod flags;

use std::fs::{self, OpenOptions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use muster_common::rpc::{Dialer, Listener, Plaintext};
use muster_common::tls::Tls;
use muster_common::{Token, files};
use muster_gcs::nodes::reports::MAX_REPORT_BYTES;
use muster_gcs::store::group::Preference;
use muster_gcs::store::kv::Key;
use muster_gcs::store::{Contents, Location};
use muster_gcs::{Core, Departure, Front, Gcs, Settings};

pub use flags::Launch;

use crate::auth::RayAuthenticator;
use crate::config::Config;
use crate::ids::ClusterId;
use crate::passive::Passive;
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
    pub async fn serve(self, mut settings: Settings, stop: impl Future) -> anyhow::Result<Departure> {
        let mut stop = pin!(stop);
        self.check_version()?;
        let config = self.config()?;
        let missing =
            "token authentication is on, but RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH and ~/.ray/auth_token hold no token";
        let token = config.token_auth.then(|| Token::of_ray()?.context(missing)).transpose()?;
        let tls = config.tls.clone().map(Tls::from_files).transpose()?;
        let plaintext = if tls.is_some() { Plaintext::Nowhere } else { Plaintext::Anywhere };
        let store = self.store(&config, &settings)?;
        check_election(&config, &settings, &store)?;
        let mut listener = Listener::bind(&self.listen_address()?).await?;
        let (bound, address) = (listener.address, self.public_address(listener.address.port())?);
        listener.tls = tls.clone();
        listener.plaintext = plaintext;

        settings.max_dead_nodes = config.max_dead_nodes;
        // Ray's periods are long, and polls that go out together cost a third of polls that are spread out.
        settings.poll_tick =
            settings.poll_tick.max((config.load.period.min(config.health.period) / 10).min(Duration::from_millis(100)));
        let rehearse = |core: Arc<Core>, contents: &mut Contents| {
            let cluster_id = stored_cluster_id(&core)?;
            Ray::start(core, config.clone(), cluster_id, String::new(), Dialer::default(), contents).map(drop)
        };
        // If a GCS has served this head before, the head has been active, or was started for another.
        let is_starting = self.port_file().is_none_or(|file| !file.exists());
        let preference = if is_starting { Preference::Head } else { Preference::RetiredHead };
        let election = match config.leader_election {
            true => Core::election(&settings, &store, &address, (token.as_ref(), preference), rehearse)?,
            false => None,
        };
        let dialer =
            Dialer { token: token.clone(), tls, plaintext, reply_limit: config.largest_message, ..Dialer::default() };
        let to_other_heads = match &token {
            Some(token) if settings.members.is_some() || dialer.tls.is_none() => Dialer::between_members(token.clone()),
            _ => dialer.clone(),
        };
        let authenticator = Arc::new(RayAuthenticator::new(token));
        let front = Front::new(election, to_other_heads);
        let passive = Passive::new(front.clone(), config.json.clone());
        let (core, mut contents, unopened) = if config.leader_election {
            listener.local_routes = Some(passive.routes());
            front.listen(listener, authenticator.clone());
            self.write_port_file(bound.port())?;
            tracing::info!(address = %bound, %store, "{} is passive until it leads", install::signature());
            let Some((journal, mut contents)) = front.stand_by(&mut stop).await? else { return Ok(Departure::Stopped) };
            (Core::new(&settings, journal, &mut contents)?, contents, None)
        } else {
            let (core, contents) = Core::open(&settings, &store, rehearse)?;
            (core, contents, Some(listener))
        };

        let cluster_id = write_expected_keys(&core, &config).await?;
        log_store(&store, &config, cluster_id, core.store_was_empty);
        if config.cluster_auth {
            authenticator.require_cluster(cluster_id);
        }
        let session = self.flag("session_name").unwrap_or_default().to_owned();
        let ray = Ray::start(core.clone(), config, cluster_id, session, dialer.clone(), &mut contents)?;
        let dialer = Dialer { reply_limit: MAX_REPORT_BYTES, ..dialer };
        let gcs = Gcs::start(core, &settings, (&front, address), dialer, None, Some(ray.clone()), contents).await?;

        let mut routes = gcs.routes();
        services::route(&mut routes, &ray);
        if let Some(listener) = unopened {
            front.listen(listener, authenticator);
            self.write_port_file(bound.port())?;
        }
        tracing::info!(address = %bound, %store, "{} is serving", install::signature());
        let activate = async {
            passive.promote(&ray, is_starting).await.context("cannot register this head")?;
            std::future::pending().await
        };
        let departure = tokio::select! {
            biased;
            departure = front.lead(&gcs, routes, stop) => departure?,
            failure = activate => return failure,
        };
        // A member's vote is still needed. On Redis nothing is, since a head cannot go back to being passive.
        if settings.members.is_none() {
            departure.or_fenced()?;
        }
        Ok(departure)
    }

    fn port_file(&self) -> Option<PathBuf> {
        Some(Path::new(self.flag("session_dir")?).join(format!("gcs_server_port_{}", self.flag("node_id")?)))
    }

    fn write_port_file(&self, port: u16) -> anyhow::Result<()> {
        let Some(path) = self.port_file() else { return Ok(()) };
        files::write_private(&path, port.to_string().as_bytes())
            .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o644)))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

fn check_election(config: &Config, settings: &Settings, store: &Location) -> anyhow::Result<()> {
    const SWITCH: &str = "RAY_ENABLE_GCS_LEADER_ELECTION";
    let is_shared = settings.members.is_some() || matches!(store, Location::Redis(_));
    ensure!(
        is_shared || !config.leader_election,
        "{SWITCH} needs a store that the heads share: RAY_REDIS_ADDRESS, or MUSTER_MEMBERS"
    );
    ensure!(
        settings.members.is_none() || config.leader_election,
        "MUSTER_MEMBERS needs {SWITCH}=1, or Ray takes a passive GCS for a broken one"
    );
    Ok(())
}

/// Writes the keys that Ray's Python expects of a GCS, and returns the cluster's id.
async fn write_expected_keys(core: &Core, config: &Config) -> anyhow::Result<ClusterId> {
    let id = stored_cluster_id(core)?;
    for (key, value) in [
        (cluster_id_key(), id.bytes()),
        (Key::fixed("", "gcs_pid"), std::process::id().to_string().into()),
        (Key::fixed("__autoscaler", "__autoscaler_v2_enabled"), u8::from(config.autoscaler_v2).to_string().into()),
    ] {
        core.kv.set(key, value).map_err(|full| anyhow!("{full}"))?;
    }
    core.journal.flush_at_start().await?;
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
