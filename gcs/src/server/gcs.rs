//! What the handlers of a GCS that leads share.

use std::sync::Arc;

use muster_common::rpc::Caller;
use muster_common::tls::Authority;
use muster_common::{Time, Token};
use tonic::Status;

use super::access::Tokens;
use super::provider::NodeProvider;
use crate::Core;
use crate::machine::Driver;
use crate::runs::dispatch::Dispatcher;
use crate::runs::{Catalog, Runs};
use crate::store::{Election, Format, Leader, Seal, Snapshot};

pub struct Gcs {
    pub core: Arc<Core>,
    pub(crate) dispatcher: Arc<Dispatcher>,
    /// The cluster's own. Under Ray there may be none.
    pub(crate) token: Option<Token>,
    pub(crate) tokens: Arc<Tokens>,
    /// `None` where the operator, or Ray, supplies the certificates.
    pub(crate) authority: Option<Authority>,
    pub(crate) provider: Option<Arc<dyn NodeProvider>>,
    /// This GCS's own address and term.
    pub(crate) leader: Leader,
    pub(crate) election: Option<Election>,
    pub(crate) started_at: Time,
    /// Held during an export, which keeps a snapshot of the store open until it has been read.
    pub(crate) exporting: Arc<tokio::sync::Mutex<()>>,
}

impl Gcs {
    pub(crate) fn runs(&self) -> &Driver<Runs> {
        self.dispatcher.machine()
    }

    /// The rows for a backup.
    pub(crate) async fn export(&self) -> Result<Snapshot, Status> {
        let seal = self.token.as_ref().filter(|_| self.core.journal.format() >= Format::V3).map(Seal::of);
        let rows = self.core.journal.export().await?;
        Ok(match seal {
            Some(seal) => Box::new(rows.map(move |row| Ok(seal.apply(row?)))),
            None => rows,
        })
    }

    pub(crate) fn catalog(&self, caller: &Caller) -> Catalog {
        self.dispatcher.catalog().for_caller(caller)
    }
}
