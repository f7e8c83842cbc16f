//! Ray's settings, with each release's own defaults.

mod access;
mod outputs;
mod source;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use muster_common::tls::TlsFiles;
use muster_gcs::nodes::poller::{Policy, Rule};

pub use access::{Auth, KubernetesAuth, RedisConfig};
pub use outputs::{EventsConfig, LogConfig};
pub use source::Variables;

use self::source::Source;
use crate::Release;
use crate::syncer::Thinning;

/// Stock's GCS acts on these, and this one has no use for them.
const IGNORED_SETTINGS: [&str; 26] = [
    "emit_event_to_log_file",
    "gcs_actor_scheduling_enabled",
    "gcs_actor_table_min_duration_ms",
    "gcs_create_placement_group_retry_max_interval_ms",
    "gcs_create_placement_group_retry_min_interval_ms",
    "gcs_create_placement_group_retry_multiplier",
    "gcs_max_active_rpcs_per_handler",
    "gcs_redis_heartbeat_interval_milliseconds",
    "gcs_redis_payload_metrics_enabled",
    "gcs_redis_storage_metrics_enabled",
    "gcs_resource_broadcast_max_batch_delay_ms",
    "gcs_resource_broadcast_max_batch_size",
    "gcs_rocksdb_io_pool_size",
    "gcs_rocksdb_strand_buckets",
    "gcs_server_rpc_client_thread_num",
    "gcs_server_rpc_server_thread_num",
    "maximum_gcs_deletion_batch_size",
    "maximum_gcs_storage_operation_batch_size",
    "num_redis_request_retries",
    "publisher_entity_buffer_max_bytes",
    "redis_db_probe_timeout_milliseconds",
    "redis_retry_base_ms",
    "redis_retry_max_ms",
    "redis_tcp_keepalive_interval_seconds",
    "redis_tcp_keepalive_probes",
    "task_events_max_dropped_task_attempts_tracked_per_job_in_gcs",
];

const HEALTH_SETTINGS: [&str; 4] = [
    "health_check_initial_delay_ms",
    "health_check_period_ms",
    "health_check_timeout_ms",
    "health_check_failure_threshold",
];

#[derive(Clone)]
pub struct Config {
    pub release: Release,
    /// As it arrived. Raylets load it, and abort on a key that they do not know.
    pub json: String,
    pub health: Policy,
    pub load: Policy,
    pub thinning: Thinning,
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
    /// How long the active head may be silent while another stands by. `None`: until its node is found dead.
    pub head_timeout: Option<Duration>,
    pub auth: Auth,
    pub cluster_auth: bool,
    pub tls: Option<TlsFiles>,
    /// The directory that stands in for RocksDB's.
    pub embedded_store: Option<PathBuf>,
    pub redis: RedisConfig,
    pub log: LogConfig,
    pub events: EventsConfig,
    /// The settings that were given, and have no effect.
    pub ignored: Vec<&'static str>,
}

impl Config {
    pub fn new(release: Release, json: String, variables: &Variables) -> anyhow::Result<Self> {
        let source = Source::new(&json, variables)?;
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

        let embedded_store = match source.word("gcs_storage").as_deref() {
            None | Some("memory" | "redis") => None,
            Some("rocksdb") => {
                Some(source.path("gcs_storage_path").context("gcs_storage=rocksdb needs gcs_storage_path")?)
            }
            Some(other) => bail!("Ray's setting gcs_storage must be memory, redis or rocksdb, not {other:?}"),
        };
        let metrics_period = source.period("metrics_report_interval_ms", 10_000)?;
        Ok(Self {
            release,
            health,
            load,
            thinning: match variables.contains_key("MUSTER_ALWAYS_THIN_VIEWS") {
                true => Thinning::Always,
                false => Thinning::InLargeFleets,
            },
            lease_retry: source.period("gcs_lease_worker_retry_interval_ms", 200)?,
            push_retry: source.period("gcs_create_actor_retry_interval_ms", 200)?,
            graceful_shutdown: source
                .number("actor_graceful_shutdown_timeout_ms", 30_000)?
                .filter(|ms| *ms > 0)
                .map(|ms| Duration::from_millis(ms.min(u32::MAX.into()))),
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
            head_timeout: None,
            leader_election: source.flag("ENABLE_GCS_LEADER_ELECTION", false),
            auth: Auth::read(&source, variables, release)?,
            cluster_auth: source.flag("enable_cluster_auth", true),
            tls: access::read_tls(&source)?,
            embedded_store,
            redis: RedisConfig::read(&source)?,
            log: LogConfig::read(&source)?,
            events: EventsConfig::read(&source)?,
            ignored: IGNORED_SETTINGS.into_iter().filter(|name| source.text(name).is_some()).collect(),
            json,
        })
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new(Release::NEWEST, String::new(), &Variables::new()).expect("the defaults are valid")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(release: &str, json: &str, variables: &[(&str, &str)]) -> anyhow::Result<Config> {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        Config::new(release.parse()?, json.into(), &variables.collect())
    }

    #[test]
    fn the_json_beats_the_variable_and_any_health_setting_makes_the_rule_exact() {
        let variables = [("RAY_health_check_period_ms", "7"), ("RAY_publish_batch_size", "7")];
        let config = config("2.61.0", r#"{"health_check_period_ms": 300}"#, &variables).unwrap();
        assert_eq!((config.health.period, config.publish_batch), (Duration::from_millis(300), 7));
        assert_eq!(config.health.rule, Rule::ExactFailureThreshold(5));
        assert_eq!(Config::default().health.rule, Rule::FailureThreshold(5));
    }

    #[test]
    fn authentication_follows_each_releases_own_default_and_words() {
        let auth = |release, mode| config(release, "", &[("RAY_AUTH_MODE", mode)]).map(|config| config.auth);
        assert!(matches!([auth("2.60.1", ""), auth("2.61.0", "Disabled")], [Ok(Auth::Disabled), Ok(Auth::Disabled)]));
        assert!(matches!([auth("2.52.0", "TOKEN"), auth("2.61.0", "")], [Ok(Auth::Token), Ok(Auth::Token)]));
        assert!(auth("2.53.0", "k8s").is_err_and(|error| error.to_string().contains("KUBERNETES_SERVICE")));
        assert!(auth("2.54.1", "k8s").is_err_and(|error| error.to_string().contains("no RAY_AUTH_MODE=k8s")));
    }
}
