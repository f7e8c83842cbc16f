//! The GCS put together, and served on its one port.

mod access;
mod api;
mod front;
mod lease;
mod listings;
mod metrics;
mod opening;
mod page;
mod provider;
mod standalone;
mod views;

use std::sync::Arc;

use muster_common::rpc::{Caller, Dialer, Routes};
use muster_common::tls::Authority;
use muster_common::{Address, Time, Token};

use crate::machine::Driver;
use crate::runs::dispatch::Dispatcher;
use crate::runs::{Catalog, Runs};
use crate::store::{Contents, Election, Leader, TOKENS};
use crate::{Core, Settings};
pub use access::{PageAuthenticator, sign_in_link};
pub use front::{Departure, Front};
pub use provider::NodeProvider;
pub use standalone::Standalone;

/// Where a client that has only the pin fetches the authority's certificate.
const AUTHORITY: &str = "/ca.crt";

pub struct Gcs {
    pub core: Arc<Core>,
    pub(crate) dispatcher: Arc<Dispatcher>,
    /// The cluster's own. Under Ray there may be none.
    pub(crate) token: Option<Token>,
    pub(crate) tokens: Arc<access::Tokens>,
    /// `None` where the operator, or Ray, supplies the certificates.
    pub(crate) authority: Option<Authority>,
    pub(crate) provider: Option<Arc<dyn NodeProvider>>,
    /// This GCS's own address and term.
    pub(crate) seat: Leader,
    pub(crate) election: Option<Arc<dyn Election>>,
    pub(crate) started_at: Time,
    /// Held during an export, which keeps a copy of the whole store until it has been read.
    pub(crate) exporting: Arc<tokio::sync::Mutex<()>>,
}

impl Gcs {
    /// `dialer` reaches Muster's own raylets, and others reach this GCS at `address` unless its election knows better.
    /// Returns once all that starting has written is durable.
    pub async fn start(
        core: Arc<Core>,
        settings: &Settings,
        (front, address): (&Front, Address),
        dialer: Dialer,
        authority: Option<Authority>,
        provider: Option<Arc<dyn NodeProvider>>,
        mut contents: Contents,
    ) -> anyhow::Result<Arc<Self>> {
        let (token, tokens) = (dialer.token.clone(), front.tokens.clone());
        tokens.load(contents.take(TOKENS));
        let dispatcher = Dispatcher::start(core.clone(), settings, dialer, &mut contents)?;
        core.journal.flush_at_start().await?;
        let election = front.election.clone();
        let seat = Leader {
            address: election.as_ref().and_then(|election| election.address()).unwrap_or(address),
            term: election.as_ref().and_then(|election| election.term()).unwrap_or(core.epoch),
        };
        let (started_at, exporting) = (Time::now(), Arc::default());
        Ok(Arc::new(Self {
            core,
            dispatcher,
            token,
            tokens,
            authority,
            provider,
            seat,
            election,
            started_at,
            exporting,
        }))
    }

    pub fn routes(self: &Arc<Self>) -> Routes {
        let mut routes = Routes::default();
        api::route(&mut routes, self);
        if let Some(certificate) = self.authority.as_ref().map(|authority| authority.certificate_pem.clone()) {
            routes.http(axum::Router::new().route(AUTHORITY, axum::routing::get(async move || certificate)));
        }
        routes.http(metrics::router(self)).http(page::router(self)).standard_services();
        routes
    }

    pub(crate) fn runs(&self) -> &Driver<Runs> {
        self.dispatcher.machine()
    }

    pub(crate) fn catalog(&self, caller: &Caller) -> Catalog {
        self.dispatcher.catalog().for_caller(caller)
    }
}
