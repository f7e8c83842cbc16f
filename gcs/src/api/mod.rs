//! The `muster.v1` services, one file each, and `/metrics`.

mod cluster;
mod kv;
mod membership;
mod runs;
mod status;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use muster_common::metrics::Scrape;
use muster_common::rpc::{Dialer, Guard, Listener, Routes};
use muster_common::tls::Authority;
use muster_common::{NodeId, Time};
use muster_proto::v1::Explanation;
use tonic::Status;

use crate::budget::Budget;
use crate::raylets::Raylets;
use crate::store::Contents;
use crate::{Core, Settings, page};

/// The owner of the nodes that are not Muster's own. It lets `muster.v1` speak for them too.
pub trait Guest: Send + Sync {
    fn drain(self: Arc<Self>, node: NodeId, deadline: Time) -> BoxFuture<'static, Result<(), Status>>;

    fn remove(self: Arc<Self>, node: NodeId) -> BoxFuture<'static, Result<(), Status>>;

    /// For a few of the things whose id starts with `reference`, or whose name it is.
    fn explain(&self, reference: &str) -> Vec<Explanation>;

    /// The ids of at most `limit` things that wait for a place.
    fn waiting(&self, limit: usize) -> Vec<String>;

    fn budgets(&self) -> Vec<Budget>;

    fn scrape(&self, scrape: &mut Scrape);
}

pub struct Gcs {
    pub core: Arc<Core>,
    raylets: Arc<Raylets>,
    authority: Option<Authority>,
    guest: Option<Arc<dyn Guest>>,
    started_at: Time,
    exporting: Arc<tokio::sync::Mutex<()>>,
}

impl Gcs {
    /// `dialer` reaches Muster's own raylets.
    pub fn start(
        core: Arc<Core>,
        settings: &Settings,
        dialer: Dialer,
        authority: Option<Authority>,
        guest: Option<Arc<dyn Guest>>,
        contents: &mut Contents,
    ) -> anyhow::Result<Arc<Self>> {
        let raylets = Raylets::start(core.clone(), settings, dialer, contents)?;
        Ok(Arc::new(Self { core, raylets, authority, guest, started_at: Time::now(), exporting: Arc::default() }))
    }

    pub fn routes(self: &Arc<Self>) -> Routes {
        let mut routes = Routes::default();
        cluster::route(&mut routes, self);
        runs::route(&mut routes, self);
        membership::route(&mut routes, self);
        kv::route(&mut routes, &self.core);
        let gcs = self.clone();
        routes.http(axum::Router::new().route("/metrics", axum::routing::get(async move || gcs.scrape())));
        routes.http(page::router(self)).standard_services();
        routes
    }

    /// Returns when `stop` resolves, or with an error when another GCS takes the store.
    pub async fn serve(
        &self,
        listener: Listener,
        routes: Routes,
        guard: Arc<dyn Guard>,
        stop: impl Future,
    ) -> anyhow::Result<()> {
        // On a worker, or every new connection would cost a hop between threads.
        let server =
            tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async { listener.serve(routes, guard).await }));
        tokio::select! {
            fenced = self.core.journal.fenced() => return Err(fenced.into()),
            _ = stop => drop(server),
        }
        self.core.journal.close().await;
        Ok(())
    }
}
