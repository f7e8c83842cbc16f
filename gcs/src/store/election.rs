//! A store that several GCSs share, of which one at a time leads.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use muster_common::Address;
use tokio::sync::watch;

use super::group::Member;
use super::{Contents, Journal, Leader, Standby};

/// This GCS's part in it.
#[derive(Clone)]
pub enum Election {
    Member(Arc<Member>),
    OnRedis(Arc<Standby>),
}

impl Election {
    /// Another GCS that seems to lead. Only that GCS can say whether it still does.
    pub fn leader(&self) -> watch::Receiver<Option<Leader>> {
        match self {
            Self::Member(member) => member.other_leader(),
            Self::OnRedis(standby) => standby.other_leader(),
        }
    }

    /// Resolves once this GCS leads, which it does at most once. Its journal is fenced when it no longer does.
    pub async fn win(&self) -> anyhow::Result<(Leader, Journal, Contents)> {
        match self {
            Self::Member(member) => member.win().await,
            Self::OnRedis(standby) => standby.win().await,
        }
    }

    /// Where the others reach this GCS, once it knows.
    pub fn address(&self) -> Option<Address> {
        match self {
            Self::Member(member) => member.address(),
            Self::OnRedis(standby) => Some(standby.address.clone()),
        }
    }

    /// `None` on Redis, where a standby is known only to itself.
    pub fn member(&self) -> Option<&Arc<Member>> {
        match self {
            Self::Member(member) => Some(member),
            Self::OnRedis(_) => None,
        }
    }

    /// The table `META`, as this GCS last saw it. Like the next two, this is for a GCS that has yet to win.
    pub fn meta(&self) -> BTreeMap<Bytes, Bytes> {
        match self {
            Self::Member(member) => member.meta(),
            Self::OnRedis(standby) => standby.meta(),
        }
    }

    /// The table `TOKENS`, unless it is as the last call found it.
    pub fn take_changed_tokens(&self) -> Option<BTreeMap<Bytes, Bytes>> {
        match self {
            Self::Member(member) => member.take_changed_tokens(),
            Self::OnRedis(standby) => standby.take_changed_tokens(),
        }
    }

    /// Resolves once this GCS has seen what the leader had stored at the call, or cannot find out. It has no deadline.
    pub async fn catch_up(&self) {
        match self {
            Self::Member(member) => member.catch_up().await,
            Self::OnRedis(standby) => standby.catch_up().await,
        }
    }
}
