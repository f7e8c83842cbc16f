//! Ray's settings: the JSON of `_system_config` beats the variable `RAY_<name>`, which beats the default.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use muster_common::tls::TlsFiles;
use muster_gcs::nodes::poller::{Policy, Rule};
use serde_json::{Map, Value};

const HEALTH_SETTINGS: [&str; 4] = [
    "health_check_initial_delay_ms",
    "health_check_period_ms",
    "health_check_timeout_ms",
    "health_check_failure_threshold",
];

#[derive(Clone)]
pub struct Config {
    /// As it arrived. Raylets load it, and abort on a key that they do not know.
    pub json: String,
    pub health: Policy,
    pub load: Policy,
    pub lease_retry: Duration,
    pub push_retry: Duration,
    /// `None`: wait without limit.
    pub graceful_shutdown: Option<Duration>,
    pub subscriber_timeout: Duration,
    pub publish_batch: usize,
    pub largest_message: usize,
    pub max_dead_nodes: usize,
    pub max_dead_workers: usize,
    pub max_dead_actors: usize,
    pub max_task_events: usize,
    pub max_profile_events: usize,
    pub fail_tasks_after_worker: Duration,
    pub fail_tasks_after_job: Duration,
    pub metrics_period: Option<Duration>,
    pub autoscaler_v2: bool,
    pub infeasible_early_exit: bool,
    /// Whether Ray's own processes expect that this GCS may be passive.
    pub leader_election: bool,
    pub token_auth: bool,
    pub cluster_auth: bool,
    pub tls: Option<TlsFiles>,
    /// The directory that stands in for RocksDB's.
    pub embedded_store: Option<PathBuf>,
    pub redis_namespace: String,
    pub redis_authority: Option<PathBuf>,
    pub redis_identity: Option<(PathBuf, PathBuf)>,
}

struct Source<V> {
    json: Map<String, Value>,
    variable: V,
}

impl<V: Fn(&str) -> Option<String>> Source<V> {
    fn text(&self, name: &str) -> Option<String> {
        let text = match self.json.get(name) {
            Some(Value::String(text)) => Some(text.clone()),
            Some(other) => Some(other.to_string()),
            None => (self.variable)(&format!("RAY_{name}")),
        };
        text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        self.text(name).map(Into::into)
    }

    fn flag(&self, name: &str, default: bool) -> bool {
        self.text(name).map_or(default, |text| text == "1" || text.eq_ignore_ascii_case("true"))
    }

    /// `None` for a negative number, which to Ray means "no limit".
    fn number(&self, name: &str, default: u32) -> anyhow::Result<Option<u32>> {
        let Some(text) = self.text(name) else { return Ok(Some(default)) };
        let number = text.parse::<f64>().ok().filter(|number| !number.is_nan());
        let number = number.with_context(|| format!("Ray's setting {name} must be a number, not {text:?}"))?;
        Ok((number >= 0.0).then_some(number as u32))
    }

    fn count(&self, name: &str, default: u32) -> anyhow::Result<usize> {
        Ok(self.number(name, default)?.unwrap_or(u32::MAX) as usize)
    }

    fn millis(&self, name: &str, default: u32) -> anyhow::Result<Duration> {
        Ok(Duration::from_millis(self.count(name, default)? as u64))
    }

    fn period(&self, name: &str, default: u32) -> anyhow::Result<Duration> {
        Ok(self.millis(name, default)?.max(Duration::from_millis(1)))
    }
}

impl Config {
    pub fn new(json: String, variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Self> {
        let parsed = if json.is_empty() { Ok(Map::new()) } else { serde_json::from_str(&json) };
        let source = Source { json: parsed.context("--config_list is not a JSON object")?, variable };
        ensure!(
            !source.flag("ENABLE_K8S_TOKEN_AUTH", false),
            "Muster cannot check tokens with Kubernetes: unset RAY_ENABLE_K8S_TOKEN_AUTH, or run `muster ray uninstall`"
        );

        let [delay, period, timeout, threshold] = HEALTH_SETTINGS;
        let strikes = source.count(threshold, 5)?.clamp(1, 1 << 24) as u32;
        let is_tuned = HEALTH_SETTINGS.iter().any(|name| source.text(name).is_some());
        let health = Policy {
            first_delay: source.millis(delay, 5000)?,
            period: source.period(period, 3000)?,
            idle_period: source.period(period, 3000)?,
            deadline: source.period(timeout, 10_000)?,
            rule: if is_tuned { Rule::ExactFailureThreshold(strikes) } else { Rule::FailureThreshold(strikes) },
        };
        let period = source.period("gcs_pull_resource_loads_period_milliseconds", 1000)?;
        let load = Policy {
            first_delay: Duration::ZERO,
            period,
            idle_period: period,
            deadline: Duration::from_secs(10),
            rule: Rule::Never,
        };

        let required = |name: &str| source.path(name).with_context(|| format!("RAY_USE_TLS needs RAY_{name}"));
        let tls = source.flag("USE_TLS", false).then(|| {
            let identity = Some((required("TLS_SERVER_CERT")?, required("TLS_SERVER_KEY")?));
            anyhow::Ok(TlsFiles { authority: required("TLS_CA_CERT")?, identity, mutual: true })
        });
        let embedded_store = match source.text("gcs_storage").map(|kind| kind.to_lowercase()).as_deref() {
            None | Some("memory" | "redis") => None,
            Some("rocksdb") => {
                Some(source.path("gcs_storage_path").context("gcs_storage=rocksdb needs gcs_storage_path")?)
            }
            Some(other) => bail!("Ray's setting gcs_storage must be memory, redis or rocksdb, not {other:?}"),
        };
        let metrics_period = source.period("metrics_report_interval_ms", 10_000)?;
        Ok(Self {
            health,
            load,
            lease_retry: source.period("gcs_lease_worker_retry_interval_ms", 200)?,
            push_retry: source.period("gcs_create_actor_retry_interval_ms", 200)?,
            graceful_shutdown: source
                .number("actor_graceful_shutdown_timeout_ms", 30_000)?
                .filter(|ms| *ms > 0)
                .map(|ms| Duration::from_millis(ms.into())),
            subscriber_timeout: source.period("subscriber_timeout_ms", 300_000)?,
            publish_batch: source.count("publish_batch_size", 5000)?.max(1),
            largest_message: source.count("max_grpc_message_size", 512 << 20)?,
            max_dead_nodes: source.count("maximum_gcs_dead_node_cached_count", 1000)?,
            max_dead_workers: source.count("maximum_gcs_dead_worker_cached_count", 100_000)?,
            max_dead_actors: source.count("maximum_gcs_destroyed_actor_cached_count", 100_000)?,
            max_task_events: Some(source.count("task_events_max_num_task_in_gcs", 100_000)?)
                .filter(|most| *most > 0)
                .unwrap_or(usize::MAX),
            max_profile_events: source.count("task_events_max_num_profile_events_per_task", 1000)?,
            fail_tasks_after_worker: source.millis("gcs_mark_task_failed_on_worker_dead_delay_ms", 1000)?,
            fail_tasks_after_job: source.millis("gcs_mark_task_failed_on_job_done_delay_ms", 15_000)?,
            metrics_period: source.flag("enable_metrics_collection", true).then_some(metrics_period),
            autoscaler_v2: source.flag("enable_autoscaler_v2", false),
            infeasible_early_exit: source.flag("enable_infeasible_task_early_exit", false),
            leader_election: source.flag("ENABLE_GCS_LEADER_ELECTION", false),
            token_auth: source.text("AUTH_MODE").is_none_or(|mode| !mode.eq_ignore_ascii_case("disabled")),
            cluster_auth: source.flag("enable_cluster_auth", true),
            tls: tls.transpose()?,
            embedded_store,
            redis_namespace: source.text("external_storage_namespace").unwrap_or_else(|| "default".into()),
            redis_authority: source.path("REDIS_CA_CERT"),
            redis_identity: source.path("REDIS_CLIENT_CERT").zip(source.path("REDIS_CLIENT_KEY")),
            json,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_json_beats_the_variable_and_any_health_setting_makes_the_rule_exact() {
        let variable =
            |name: &str| ["RAY_health_check_period_ms", "RAY_publish_batch_size"].contains(&name).then(|| "7".into());
        let config = Config::new(r#"{"health_check_period_ms": 300}"#.into(), variable).unwrap();
        assert_eq!((config.health.period, config.publish_batch), (Duration::from_millis(300), 7));
        assert_eq!(config.health.rule, Rule::ExactFailureThreshold(5));
        assert_eq!(Config::new("{}".into(), |_| None).unwrap().health.rule, Rule::FailureThreshold(5));
    }
}
