//! The GCS's flags.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::RangedU64ValueParser;
use muster_common::address::DEFAULT_GCS;
use muster_common::text::{parse_duration, parse_period, parse_size};
use muster_common::tls::RedisTls;
use muster_common::{Address, Addresses, files};
use muster_proto::v1::ReportingMode;

use crate::nodes::poller::{Limits, Policy, Rule};
use crate::runs::Retention;
use crate::store::group::parse_leader_lease;
use crate::store::{Location, RedisLocation, SealSettings};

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

    /// Replicate the store among these three or five GCSs; give each the same list, itself included
    #[arg(long, value_name = "ADDR,…")]
    pub members: Option<Addresses>,

    /// How long members wait for a silent leader; at least four times the round trip between them
    #[arg(long, default_value = "450ms", value_parser = parse_leader_lease, value_name = "DURATION")]
    pub leader_lease: Duration,

    /// Where a standby on the same Redis reaches this GCS [default: --listen, or for all interfaces this host's name]
    #[arg(long, value_name = "ADDR", value_parser = Address::of_gcs)]
    pub advertise_gcs: Option<Address>,

    #[command(flatten)]
    pub store: StoreSettings,

    #[command(flatten)]
    pub seal: SealSettings,

    /// How reports reach the GCS [default: the last `muster reporting`, or pull]
    #[arg(long, value_enum, value_name = "MODE")]
    pub resource_reporting: Option<Mode>,

    /// The pause between reports of a node that is changing
    #[arg(long, default_value = "100ms", value_parser = parse_period, value_name = "DURATION")]
    pub report_period: Duration,

    /// A node that is silent for this long is dead
    #[arg(long, default_value = "10s", value_parser = parse_period, value_name = "DURATION")]
    pub node_timeout: Duration,

    /// How long the work of a dead node is waited for, in case it comes back
    #[arg(long, default_value = "5m", value_parser = parse_duration, value_name = "DURATION")]
    pub lost_after: Duration,

    /// How long smaller work may pass a waiting run before resources are reserved for it
    #[arg(long, default_value = "30s", value_parser = parse_period, value_name = "DURATION")]
    pub overtake_for: Duration,

    /// How long it takes for what an owner has had to count half as much against them
    #[arg(long, default_value = "1d", value_parser = parse_period, value_name = "DURATION")]
    pub fair_share_half_life: Duration,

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

    /// How many threads poll [default: a quarter of the cores, up to 8]
    #[arg(long, value_parser = up_to(256), value_name = "N", help_heading = "Poller")]
    pub poller_threads: Option<usize>,

    /// Pending and running runs; more are refused
    #[arg(long, default_value_t = 200_000, value_parser = up_to(100_000_000), value_name = "N", help_heading = "Limits")]
    pub max_unfinished_runs: usize,

    /// How long finished runs are remembered, beyond the latest 10,000
    #[arg(long, default_value = "30d", value_parser = parse_period, value_name = "DURATION", help_heading = "Limits")]
    pub keep_results_for: Duration,

    /// What finished runs may take of the store; the oldest go first [default: 1GiB, or 128MiB in Redis]
    #[arg(long, value_parser = parse_size, value_name = "SIZE", help_heading = "Limits")]
    pub max_history_size: Option<u64>,

    /// Remember this many finished runs, however old, and no more
    #[arg(long, value_parser = up_to(100_000_000), value_name = "N", help_heading = "Limits")]
    pub max_finished_runs: Option<usize>,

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

    pub fn poller_threads(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.poller_threads.unwrap_or((cores / 4).clamp(1, 8))
    }

    /// A history that is not on disk is in the GCS's memory, and in Redis's.
    pub fn retention(&self, is_on_disk: bool) -> Retention {
        const MOST_RUNS: usize = 100_000_000;
        Retention {
            keep_for: self.keep_results_for,
            min_runs: self.max_finished_runs.unwrap_or(10_000) as u64,
            max_runs: self.max_finished_runs.unwrap_or(MOST_RUNS) as u64,
            max_bytes: self.max_history_size.unwrap_or(if is_on_disk { 1 << 30 } else { 128 << 20 }),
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
        let tls = RedisTls { authority_file: self.store_ca.clone(), ..RedisTls::default() };
        Ok(Location::Redis(RedisLocation::parse(&self.store, &self.store_namespace, tls)?.into()))
    }
}
