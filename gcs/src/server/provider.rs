//! The one thing that this crate knows of Ray's side.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use muster_common::metrics::Scrape;
use muster_common::{NodeId, Time};
use muster_proto::v1::{Death, Explanation, RayStatus, RayWork};
use tonic::Status;

use crate::budget::Budget;

/// Manages the nodes that are not Muster's own, and their work. It lets `muster.v1` speak for them too.
///
/// Its readers show what is stored, and hold up no turn.
pub trait NodeProvider: Send + Sync {
    fn drain(self: Arc<Self>, node: NodeId, deadline: Time) -> BoxFuture<'static, Result<(), Status>>;

    fn remove(self: Arc<Self>, node: NodeId, death: Death) -> BoxFuture<'static, Result<(), Status>>;

    /// For a few of the things whose id starts with `reference`, or whose name it is.
    fn explain(&self, reference: &str) -> Vec<Explanation>;

    /// The ids of at most `limit` things that wait for a place.
    fn waiting(&self, limit: usize) -> Vec<String>;

    fn status(&self) -> RayStatus;

    /// At most `limit` of each kind.
    fn work(&self, limit: usize) -> Vec<RayWork>;

    fn budgets(&self) -> Vec<Budget>;

    fn scrape(&self, scrape: &mut Scrape);
}
