//! The one thing that this crate knows of Ray's side.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use muster_common::metrics::Scrape;
use muster_common::{NodeId, Time};
use muster_proto::v1::{Death, Explanation, RayStatus, RayWork};
use tonic::Status;

use crate::budget::Budget;

/// Which actors and groups a listing has, beside the jobs that are running.
#[derive(Clone, Copy)]
pub enum Scope {
    Waiting,
    Live,
}

/// Manages the nodes that are not Muster's own, and their work. It lets `muster.v1` speak for them too.
///
/// Its readers show what is stored, and hold up no turn.
pub trait NodeProvider: Send + Sync {
    fn drain(self: Arc<Self>, node: NodeId, deadline: Time) -> BoxFuture<'static, Result<(), Status>>;

    fn remove(self: Arc<Self>, node: NodeId, death: Death) -> BoxFuture<'static, Result<(), Status>>;

    /// For a few of the things whose id starts with `reference`, or whose name it is.
    fn explain(&self, reference: &str) -> Vec<Explanation>;

    /// Why they wait, for at most `limit` of each kind of work.
    fn explain_waiting(&self, limit: usize) -> Vec<Explanation>;

    fn status(&self) -> RayStatus;

    /// At most `limit` of each kind, of those that are `wanted`.
    fn work(&self, scope: Scope, wanted: &dyn Fn(&RayWork) -> bool, limit: usize) -> Vec<RayWork>;

    fn budgets(&self) -> Vec<Budget>;

    fn scrape(&self, scrape: &mut Scrape);
}
