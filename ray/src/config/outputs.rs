//! Ray's settings for the GCS's log, and for the events that it records.

use std::time::Duration;

use super::Source;

#[derive(Clone)]
pub struct LogConfig {
    /// As `RUST_LOG` writes it.
    pub level: &'static str,
    pub is_json: bool,
    /// The size at which the log moves to `gcs_server.out.1`. `None`: never.
    pub rotate_at: Option<u64>,
    pub backups: usize,
}

#[derive(Clone)]
pub struct EventsConfig {
    /// How often events go to the aggregator in the head's agent. `None` if they do not.
    pub aggregate_every: Option<Duration>,
    pub max_queued: usize,
    /// Of `EXPORT_ACTOR`, `EXPORT_NODE` and `EXPORT_DRIVER_JOB`, those that are written to files.
    pub exported: Vec<&'static str>,
    /// Whether a node's death goes to `event_GCS.log`, from which the dashboard shows it.
    pub logs_deaths: bool,
}

impl LogConfig {
    pub(super) fn read(source: &Source) -> anyhow::Result<Self> {
        let level = match source.word("BACKEND_LOG_LEVEL").as_deref() {
            // The libraries' own lines would drown ours.
            Some("trace" | "debug") => "info,muster=debug",
            Some("warning" | "warn") => "warn",
            Some("error" | "fatal") => "error",
            _ => "info",
        };
        Ok(Self {
            level,
            is_json: source.flag("BACKEND_LOG_JSON", false),
            rotate_at: source.number("ROTATION_MAX_BYTES", 512 << 20)?.filter(|bytes| *bytes > 0),
            backups: source.count("ROTATION_BACKUP_COUNT", 5)?.clamp(1, 1000),
        })
    }
}

impl EventsConfig {
    pub fn has_actors(&self) -> bool {
        self.aggregate_every.is_some() || self.exported.contains(&"EXPORT_ACTOR")
    }

    pub(super) fn read(source: &Source) -> anyhow::Result<Self> {
        let aggregates = source.flag("enable_ray_event", false);
        let period = source.period("ray_events_report_interval_ms", 1000)?;
        let exports_all = source.flag("enable_export_api_write", false);
        let listed = source.text("enable_export_api_write_config").unwrap_or_default();
        let mut exported = vec!["EXPORT_ACTOR", "EXPORT_NODE", "EXPORT_DRIVER_JOB"];
        // As in stock, the newer events replace these.
        exported.retain(|kind| !aggregates && (exports_all || listed.contains(kind)));
        Ok(Self {
            aggregate_every: aggregates.then_some(period),
            max_queued: source.count("ray_event_recorder_max_queued_events", 10_000)?.max(1),
            exported,
            logs_deaths: source.flag("event_log_reporter_enabled", true)
                && source.word("event_level").is_none_or(|level| level != "fatal"),
        })
    }
}
