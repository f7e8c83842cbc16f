//! Everything that is particular to Ray: what lets the `gcs` binary stand in for Ray's `gcs_server`.
//!
//! [`state`] is the state machine for Ray's nodes, jobs, workers, actors and placement groups. The KV, the two
//! publishers, the syncer and the task events stand apart from it. docs/ray.md lists how this differs from stock.

mod auth;
mod autoscaler;
mod blocking;
pub mod config;
mod drain;
mod effects;
pub mod error;
pub mod ids;
pub mod install;
pub mod launch;
mod metrics;
mod passive;
mod peers;
mod probes;
mod provider;
mod pubsub;
mod server;
mod services;
pub mod state;
mod syncer;
mod tasks;
mod waiters;
mod wire;

/// The one release of Ray whose protocol this speaks.
pub const RAY_VERSION: &str = "2.61.0";
pub const RAY_COMMIT: &str = "57eb4449db0fd947ffd304817e4e063bcf7adeb3";
