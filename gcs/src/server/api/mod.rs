//! The `muster.v1` services, one file each. A handler reads the request, takes a turn or a look, and writes the reply.

mod cluster;
mod controls;
pub mod failover;
mod input;
mod kv;
mod membership;
pub mod output;
mod runs;
mod task_outputs;
pub(super) mod tokens;

use std::sync::Arc;

use muster_common::rpc::Routes;

use crate::Gcs;

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    cluster::route(routes, gcs);
    controls::route(routes, gcs);
    runs::route(routes, gcs);
    membership::route(routes, gcs);
    tokens::route(routes, gcs);
    kv::route(routes, gcs);
}
