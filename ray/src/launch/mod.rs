//! Being started by Ray: its store, the keys that it expects, and the port file that it waits for.

mod flags;
mod log;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use muster_common::files;
use muster_common::rpc::{Dialer, Listener, Plaintext};
use muster_common::tls::Tls;
use muster_gcs::nodes::reports::MAX_REPORT_BYTES;
use muster_gcs::store::group::Preference;
use muster_gcs::store::kv::Key;
use muster_gcs::store::{Contents, Location, META, Write};
use muster_gcs::{Core, Departure, Front, Gcs, Settings};

pub use flags::Launch;
pub use log::ray_timestamp;

use crate::agent::Agent;
use crate::auth::RayAuthenticator;
use crate::config::Config;
use crate::ids::ClusterId;
use crate::passive::Passive;
use crate::server::Ray;
use crate::{Release, install, services};

impl Launch {
    /// `settings` are Muster's own, from `MUSTER_*`. Where the port and the store are, only Ray says.
    pub async fn serve(self, mut settings: Settings, stop: impl Future) -> anyhow::Result<Departure> {
        let mut stop = pin!(stop);
        let config = self.config()?;
        for name in &config.ignored {
            tracing::warn!("Ray's setting {name} has no effect on Muster's GCS");
        }
        let token = config.auth.token(&self.variables)?;
        let authenticator = Arc::new(RayAuthenticator::new(&config.auth, token.clone())?);
        let tls = config.tls.clone().map(Tls::from_files).transpose()?;
        let plaintext = if tls.is_some() { Plaintext::Nowhere } else { Plaintext::Anywhere };
        let store = self.store(&config, &settings)?;
        check_election(&config, &settings, &store)?;
        if let Location::Redis(redis) = store.clone() {
            let (is_up, up) = tokio::sync::oneshot::channel();
            let patience = config.redis.patience;
            std::thread::spawn(move || {
                redis.wait_until_up(patience);
                is_up.send(())
            });
            tokio::select! {
                _ = up => {}
                _ = &mut stop => return Ok(Departure::Stopped),
            }
        }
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
            record_release(&core, contents, config.release)?;
            Ray::start(core, config.clone(), cluster_id, String::new(), Dialer::default(), contents).map(drop)
        };
        // If a GCS has served this head before, the head has been active, or was started for another.
        let is_starting = self.port_file().is_none_or(|file| !file.exists());
        let preference = if is_starting { Preference::Head } else { Preference::RetiredHead };
        let election = match config.leader_election {
            true => Core::election(&settings, &store, &address, (token.as_ref(), preference), rehearse)?,
            false => None,
        };
        let (token_file, reply_limit) = (authenticator.own_token.clone(), config.largest_message);
        let dialer = Dialer { token: token.clone(), token_file, tls, plaintext, reply_limit, ..Dialer::default() };
        let to_other_heads = match &token {
            Some(token) if settings.members.is_some() || dialer.tls.is_none() => Dialer::between_members(token.clone()),
            _ => dialer.clone(),
        };
        let front = Front::new(election, to_other_heads);
        let passive = Passive::new(front.clone(), config.clone());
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

        record_release(&core, &contents, config.release)?;
        let cluster_id = write_expected_keys(&core, &config).await?;
        log_store(&store, &config, cluster_id, core.store_was_empty);
        if config.cluster_auth {
            authenticator.require_cluster(cluster_id);
        }
        let session = self.flag("session_name").unwrap_or_default().to_owned();
        let ray = Ray::start(core.clone(), config, cluster_id, session, dialer.clone(), &mut contents)?;
        self.start_telling(&ray);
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

    /// Starts sending metrics and events where Ray's tools look for them.
    fn start_telling(&self, ray: &Arc<Ray>) {
        let port = self.flag("metrics_agent_port").and_then(|port| port.parse().ok());
        let agent = Arc::new(Agent::new(port.filter(|port| *port > 0)));
        if let Some(period) = ray.config.metrics_period {
            tokio::spawn(ray.clone().keep_sending_metrics(agent.clone(), period));
        }
        if let Some(period) = ray.config.events.aggregate_every {
            tokio::spawn(ray.clone().keep_sending_events(agent, period));
        }
        if let Some(directory) = self.flag("log_dir") {
            tokio::spawn(ray.clone().keep_writing_events(directory.into()));
        }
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
    ensure!(
        config.release.has_passive_heads() || !config.leader_election,
        "{SWITCH} needs Ray 2.61 or later, and this is {}",
        config.release
    );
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

/// Fails if the store's records are of a release that wrote them otherwise. Stock's GCS does not say.
fn record_release(core: &Core, contents: &Contents, release: Release) -> anyhow::Result<()> {
    const KEY: &str = "ray_release";
    if let Some(stored) = contents.text(META, KEY) {
        ensure!(
            stored.parse().is_ok_and(|stored| release.reads_records_of(stored)),
            "the store is of Ray {stored}, whose records Ray {release} cannot read: start this cluster on another \
             RAY_external_storage_namespace or directory"
        );
    }
    core.journal.submit(vec![Write::put(META, KEY, release.to_string())], || ());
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
    let namespace = matches!(store, Location::Redis(_)).then_some(config.redis.namespace.as_str());
    let finding =
        if was_empty { "it was empty, so this is a new cluster" } else { "it holds a cluster, which goes on" };
    tracing::info!(%store, namespace, %cluster, was_empty, "opened the store: {finding}");
}
