//! Being started by Ray: its store, the keys that it expects, and the port file that it waits for.

mod flags;
mod log;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use muster_common::files;
use muster_common::rpc::{Channel, Dialer, Listener, Plaintext};
use muster_common::tls::Tls;
use muster_gcs::nodes::reports::MAX_REPORT_BYTES;
use muster_gcs::store::group::Preference;
use muster_gcs::store::kv::Key;
use muster_gcs::store::{Contents, Location, META, Write};
use muster_gcs::{Additions, Core, Departure, Plan, Settings, Startup, Takeover};

pub use flags::Launch;
pub use log::ray_timestamp;

use crate::agent::Agent;
use crate::auth::RayAuthenticator;
use crate::config::Config;
use crate::heads::{OwnHead, passive};
use crate::ids::{ClusterId, NodeId};
use crate::server::Ray;
use crate::{Release, install, services};

impl Launch {
    /// `settings` are Muster's own, from `MUSTER_*`. Where the port and the store are, only Ray says.
    pub async fn serve(self, mut settings: Settings, stop: impl Future) -> anyhow::Result<Departure> {
        let mut stop = pin!(stop);
        let mut config = self.config()?;
        // Whoever has set Ray's health checks has said when a node is to be given up.
        config.head_timeout = (!config.health.rule.is_exact()).then_some(settings.node_timeout);
        for name in &config.ignored {
            tracing::warn!("Ray's setting {name} has no effect on Muster's GCS");
        }
        let token = config.auth.token(&self.variables)?;
        let authenticator = Arc::new(RayAuthenticator::new(&config.auth, token.clone())?);
        let tls = config.tls.clone().map(Tls::from_files).transpose()?;
        let plaintext = if tls.is_some() { Plaintext::Nowhere } else { Plaintext::Anywhere };
        let mut store = self.store(&config, &settings)?;
        let unsealer = store.seal_under(token.as_ref(), &settings.seal)?;
        check_election(&config, &settings, &store)?;
        tokio::select! {
            () = wait_for_redis(&store, config.redis.patience) => {}
            _ = &mut stop => return Ok(Departure::Stopped),
        }
        let mut listener = Listener::bind(&self.listen_address()?).await?;
        let (bound, address) = (listener.address, self.public_address(listener.address.port())?);
        listener.tls = tls.clone();
        listener.plaintext = plaintext;

        settings.max_dead_nodes = config.max_dead_nodes;
        // Ray's periods are long, and polls that go out together cost a third of polls that are spread out.
        settings.poll_tick =
            settings.poll_tick.max((config.load.period.min(config.health.period) / 10).min(Duration::from_millis(100)));
        let (token_file, reply_limit) = (authenticator.own_token.clone(), config.largest_message);
        let dialer = Dialer { token: token.clone(), token_file, tls, plaintext, reply_limit, ..Dialer::default() };
        let to_other_gcss = match token {
            Some(token) if settings.members.is_some() || dialer.tls.is_none() => Dialer::between_members(token),
            _ => dialer.clone(),
        };
        let to_own_port = to_other_gcss.channel(address.clone());
        let takeover =
            if config.leader_election { Takeover::ByElection(Preference::Preferred) } else { Takeover::AtOnce };
        let plan = Plan { settings: &settings, store: &store, address, takeover, to_other_gcss };
        let startup = Startup::prepare(plan, |core, contents| {
            unsealer.restore(&core.journal, contents)?;
            self.restore(core, &config, &dialer, contents)
        })?;

        if config.leader_election {
            let head = self.own_head(to_own_port, dialer.clone())?;
            listener.local_routes = Some(passive::routes(startup.front.clone(), config.clone(), head.clone()));
            tokio::spawn(head.keep_offering());
            self.write_port_file(bound.port())?;
            tracing::info!(address = %bound, %store, "{} is one of several", install::signature());
        }
        let Some((started, ray)) = startup.start(listener, authenticator.clone(), &mut stop).await? else {
            return Ok(Departure::Stopped);
        };
        log_store(&store, &config, ray.cluster_id, ray.core.store_was_empty);
        if config.cluster_auth {
            authenticator.require_cluster(ray.cluster_id);
        }
        self.start_telling(&ray);
        if !config.leader_election {
            self.write_port_file(bound.port())?;
        }
        tracing::info!(address = %bound, %store, "{} is serving", install::signature());
        let departure = started.serve(|routes| services::route(routes, &ray), stop).await?;
        // Without an election there is no leader to follow.
        if !config.leader_election {
            departure.or_fenced()?;
        }
        Ok(departure)
    }

    /// Must come before the port file is written, which tells a later GCS that Ray has already started this head.
    fn own_head(&self, to_own_port: Channel, to_raylet: Dialer) -> anyhow::Result<Arc<OwnHead>> {
        let (Some(node), Some(port_file)) = (self.flag("node_id"), self.port_file()) else {
            bail!("a head that may be passive needs --node_id and --session_dir");
        };
        let session = (!port_file.exists()).then(|| self.flag("session_name").unwrap_or_default().to_owned());
        let kept_in = port_file.with_file_name(format!("passive_head_{node}"));
        OwnHead::new(NodeId::from_hex(node)?, to_own_port, to_raylet, session, kept_in)
    }

    /// Whether a GCS that is deposed goes on, as a follower.
    pub fn elects_leader(&self) -> bool {
        self.config().is_ok_and(|config| config.leader_election)
    }

    fn restore(
        &self,
        core: &Arc<Core>,
        config: &Config,
        dialer: &Dialer,
        contents: &mut Contents,
    ) -> anyhow::Result<Additions<Arc<Ray>>> {
        record_release(core, contents, config.release)?;
        let cluster_id = write_expected_keys(core, config)?;
        let session = self.flag("session_name").unwrap_or_default().to_owned();
        let ray = Ray::start(core.clone(), config.clone(), cluster_id, session, dialer.clone(), contents)?;
        let to_raylets = Dialer { reply_limit: MAX_REPORT_BYTES, ..dialer.clone() };
        Ok(Additions { to_raylets, authority: None, provider: Some(ray.clone()), own: ray })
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

async fn wait_for_redis(store: &Location, patience: Duration) {
    if let Location::Redis(redis) = store.clone() {
        let _ = tokio::task::spawn_blocking(move || redis.wait_until_up(patience)).await;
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
fn write_expected_keys(core: &Core, config: &Config) -> anyhow::Result<ClusterId> {
    let id = stored_cluster_id(core)?;
    for (key, value) in [
        (cluster_id_key(), id.bytes()),
        (Key::fixed("", "gcs_pid"), std::process::id().to_string().into()),
        (Key::fixed("__autoscaler", "__autoscaler_v2_enabled"), u8::from(config.autoscaler_v2).to_string().into()),
    ] {
        core.kv.set(key, value).map_err(|full| anyhow!("{full}"))?;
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
    let namespace = matches!(store, Location::Redis(_)).then_some(config.redis.namespace.as_str());
    let finding =
        if was_empty { "it was empty, so this is a new cluster" } else { "it holds a cluster, which goes on" };
    tracing::info!(%store, namespace, %cluster, was_empty, "opened the store: {finding}");
}
