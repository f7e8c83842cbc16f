//! A store that several GCSs share, of which one at a time leads.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use muster_common::Address;
use tokio::sync::watch;

use super::group::Group;
use super::{Contents, Journal, Table};

#[derive(Clone, Debug, PartialEq)]
pub struct Leader {
    pub address: Address,
    pub term: u64,
}

pub trait Election: Send + Sync {
    /// Another GCS that seems to lead. Only that GCS can say whether it still does.
    fn leader(&self) -> watch::Receiver<Option<Leader>>;

    /// `META` or `TOKENS`, which say who may call, as this GCS last saw it.
    fn credentials(&self, table: Table) -> BTreeMap<Bytes, Bytes>;

    /// Resolves once this GCS leads, which it does at most once. Its journal is fenced when it no longer does.
    fn win(&self) -> BoxFuture<'_, anyhow::Result<(Journal, Contents)>>;

    /// Where the others reach this GCS, once it knows.
    fn address(&self) -> Option<Address>;

    /// The one that it has won.
    fn term(&self) -> Option<u64>;

    /// `None` on Redis, where a standby is known only to itself.
    fn group(&self) -> Option<&Group> {
        None
    }
}
