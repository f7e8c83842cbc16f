//! The GCS's flags.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::RangedU64ValueParser;
use muster_common::address::DEFAULT_GCS;
use muster_common::text::{parse_period, parse_size};
use muster_common::{Address, files};
use muster_proto::v1::ReportingMode;

use crate::nodes::poller::{Limits, Policy, Rule};
use crate::store::{Location, RedisLocation};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Mode {
    /// The GCS asks each node, at its own pace
    Pull,
    /// Each node sends on its own timer
    Push,
}

impl From<Mode> for ReportingMode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Pull => Self::Pull,
            Mode::Push => Self::Push,
        }
    }
}

#[derive(Clone, clap::Args)]
pub struct Settings {
    /// The address for gRPC and HTTP; off loopback, traffic is TLS
    #[arg(long, default_value = DEFAULT_GCS, value_name = "ADDR")]
    pub listen: Address,

    #[command(flatten)]
    pub store: StoreSettings,

    /// How reports reach the GCS [default: the last `muster reporting`, or pull]
    #[arg(long, value_enum, value_name = "MODE")]
    pub resource_reporting: Option<Mode>,

    /// The pause between reports of a node that is changing
    #[arg(long, default_value = "100ms", value_parser = parse_period, value_name = "DURATION")]
    pub report_period: Duration,

    /// A node that is silent for this long is dead
    #[arg(long, default_value = "10s", value_parser = parse_period, value_name = "DURATION")]
    pub node_timeout: Duration,

    /// How long smaller work may pass a waiting run before room is held for it
    #[arg(long, default_value = "30s", value_parser = parse_period, value_name = "DURATION")]
    pub overtake_for: Duration,

    /// The longest pause between reports of an unchanged node; at most a quarter of --node-timeout
    #[arg(long, default_value = "1s", value_parser = parse_period, value_name = "DURATION", help_heading = "Poller")]
    pub idle_poll_period: Duration,

    /// The deadline of one poll, connecting included; at most a third of --node-timeout
    #[arg(long, default_value = "2s", value_parser = parse_period, value_name = "DURATION", help_heading = "Poller")]
    pub poll_timeout: Duration,

    /// How often polls that have come due are started
    #[arg(long, default_value = "10ms", value_parser = parse_period, value_name = "DURATION", help_heading = "Poller")]
    pub poll_tick: Duration,

    /// The most polls in flight to one node
    #[arg(long, default_value_t = 1, value_parser = up_to(64), value_name = "N", help_heading = "Poller")]
    pub max_pulls_per_node: usize,

    /// The most polls in flight to the fleet
    #[arg(long, default_value_t = 100, value_parser = up_to(100_000), value_name = "N", help_heading = "Poller")]
    pub max_concurrent_pulls: usize,

    /// Fewer polls are sent while calls to the GCS wait longer than this
    #[arg(long, default_value = "10ms", value_parser = parse_period, value_name = "DURATION", help_heading = "Poller")]
    pub latency_objective: Duration,

    /// Pending and running runs; more are refused
    #[arg(long, default_value_t = 200_000, value_parser = up_to(100_000_000), value_name = "N", help_heading = "Limits")]
    pub max_unfinished_runs: usize,

    /// Finished runs to remember
    #[arg(long, default_value_t = 10_000, value_parser = up_to(100_000_000), value_name = "N", help_heading = "Limits")]
    pub max_finished_runs: usize,

    /// Dead nodes to remember
    #[arg(long, default_value_t = 1000, value_parser = up_to(1_000_000), value_name = "N", help_heading = "Limits")]
    pub max_dead_nodes: usize,

    /// Keys and values together; more is refused
    #[arg(long, default_value = "8GiB", value_parser = parse_size, value_name = "SIZE", help_heading = "Limits")]
    pub max_kv_size: u64,
}

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

impl Settings {
    pub fn poll_limits(&self) -> Limits {
        Limits {
            per_node: self.max_pulls_per_node,
            fleet: self.max_concurrent_pulls,
            latency_objective: self.latency_objective,
        }
    }

    pub fn raylet_policy(&self) -> anyhow::Result<Policy> {
        ensure!(
            self.report_period * 2 <= self.node_timeout,
            "--node-timeout must be at least twice --report-period, or healthy nodes could be declared dead"
        );
        Ok(Policy {
            first_delay: Duration::ZERO,
            period: self.report_period,
            idle_period: self.idle_poll_period.min(self.node_timeout / 4).max(self.report_period),
            deadline: self.poll_timeout.min(self.node_timeout / 3),
            rule: Rule::Silence(self.node_timeout),
        })
    }
}

#[derive(Clone, clap::Args)]
pub struct StoreSettings {
    /// Where the embedded store is kept [default: ~/.muster/gcs]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,

    /// `embedded`, or redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS
    #[arg(long, default_value = "embedded", value_name = "URL")]
    pub store: String,

    /// Keeps clusters that share one Redis apart
    #[arg(long, default_value = "default", value_name = "NAME")]
    pub store_namespace: String,

    /// The authorities that vouch for a rediss:// server [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub store_ca: Option<PathBuf>,
}

impl StoreSettings {
    pub fn directory(&self) -> PathBuf {
        self.data_dir.clone().unwrap_or_else(|| files::home().join("gcs"))
    }

    pub fn location(&self) -> anyhow::Result<Location> {
        if self.store.trim().eq_ignore_ascii_case("embedded") {
            return Ok(Location::Embedded(self.directory()));
        }
        let mut redis = RedisLocation::parse(&self.store, &self.store_namespace)?;
        redis.authority.clone_from(&self.store_ca);
        Ok(Location::Redis(redis.into()))
    }
}
