//! Everything that is particular to Ray: what lets the `gcs` binary stand in for Ray's `gcs_server`.
//!
//! [`state`] is the state machine for Ray's nodes, jobs, workers, actors and placement groups. The KV, the two
//! publishers, the syncer and the task events stand apart from it. docs/ray.md lists how this differs from stock.

mod agent;
mod auth;
mod autoscaler;
pub mod config;
mod drain;
mod effects;
pub mod error;
pub mod events;
mod heads;
mod health;
pub mod ids;
pub mod install;
pub mod launch;
mod metrics;
mod overview;
mod peers;
mod probes;
mod provider;
mod pubsub;
mod release;
pub mod restart;
mod rotation;
pub mod running;
mod server;
mod services;
pub mod state;
pub mod syncer;
mod tasks;
mod waiters;
mod wire;

pub use release::Release;
