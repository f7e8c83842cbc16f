//! The GCS put together, and served on its one port.

mod api;
mod lease;
mod listings;
mod metrics;
mod opening;
mod page;
mod provider;
mod settings;
mod standalone;
mod views;

use std::sync::Arc;

use anyhow::anyhow;
use muster_common::Time;
use muster_common::rpc::{Authenticator, Dialer, Listener, Routes};
use muster_common::tls::Authority;

use crate::Core;
use crate::machine::Driver;
use crate::runs::dispatch::Dispatcher;
use crate::runs::{Catalog, Runs};
use crate::store::Contents;
pub use page::{PageAuthenticator, sign_in_link};
pub use provider::NodeProvider;
pub use settings::{Mode, Settings, StoreSettings};
pub use standalone::Standalone;

pub struct Gcs {
    pub core: Arc<Core>,
    pub(crate) dispatcher: Arc<Dispatcher>,
    /// `None` where the operator, or Ray, supplies the certificates.
    pub(crate) authority: Option<Authority>,
    pub(crate) provider: Option<Arc<dyn NodeProvider>>,
    pub(crate) started_at: Time,
    /// Held during an export, which keeps a copy of the whole store until it has been read.
    pub(crate) exporting: Arc<tokio::sync::Mutex<()>>,
}

impl Gcs {
    /// `dialer` reaches Muster's own raylets. Returns once all that starting has written is durable.
    pub async fn start(
        core: Arc<Core>,
        settings: &Settings,
        dialer: Dialer,
        authority: Option<Authority>,
        provider: Option<Arc<dyn NodeProvider>>,
        mut contents: Contents,
    ) -> anyhow::Result<Arc<Self>> {
        let dispatcher = Dispatcher::start(core.clone(), settings, dialer, &mut contents)?;
        core.journal.flush().await.map_err(|status| anyhow!("{}", status.message()))?;
        Ok(Arc::new(Self { core, dispatcher, authority, provider, started_at: Time::now(), exporting: Arc::default() }))
    }

    pub fn routes(self: &Arc<Self>) -> Routes {
        let mut routes = Routes::default();
        api::route(&mut routes, self);
        routes.http(metrics::router(self)).http(page::router(self)).standard_services();
        routes
    }

    /// Returns when `stop` resolves, or with an error when another GCS takes the store.
    pub async fn serve(
        &self,
        listener: Listener,
        mut routes: Routes,
        authenticator: Arc<dyn Authenticator>,
        stop: impl Future,
    ) -> anyhow::Result<()> {
        lease::require(&mut routes, &self.core.journal);
        let server = listener.spawn(routes, authenticator);
        tokio::select! {
            fenced = self.core.journal.fenced() => return Err(fenced.into()),
            _ = stop => drop(server),
        }
        self.core.journal.close().await;
        Ok(())
    }

    pub(crate) fn runs(&self) -> &Driver<Runs> {
        &self.dispatcher.machine
    }

    pub(crate) fn catalog(&self) -> Catalog {
        self.dispatcher.catalog()
    }
}
