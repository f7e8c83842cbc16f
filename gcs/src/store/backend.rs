//! What the journal needs of a store.

use std::sync::Arc;

use muster_common::{Address, Time};

use super::Write;
use super::cold::ColdBase;

/// A store that this process has taken over. One thread uses it at a time.
pub trait Backend: Send {
    /// All or nothing, and durable on return. After an error the same batch is offered again, until it succeeds.
    /// An empty batch checks that the store is still there, and still ours.
    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<Receipt>;

    /// Must be quick: commits wait for this, and not for what it returns.
    fn snapshot(&mut self) -> anyhow::Result<Snapshot>;

    /// Where the cold tables are read. `None` if they were loaded with the others.
    fn cold_base(&self) -> Option<Arc<dyn ColdBase>> {
        None
    }

    /// Whether another GCS could take over, so that this one needs a leader lease.
    fn may_fail_over(&self) -> bool {
        false
    }

    /// Lets the next GCS take over at once. This one serves nothing afterwards.
    fn release(&mut self) {}
}

/// What a store says when it has committed a batch.
#[derive(Clone, Copy)]
pub struct Receipt {
    /// Until then, no other GCS serves from this store.
    pub leader_lease_ends: Time,
    /// It took this batch, but should be given only deletions and what cannot be refused.
    pub is_full: bool,
    /// Its [`ColdBase`] now has every write.
    pub has_caught_up: bool,
}

impl Default for Receipt {
    fn default() -> Self {
        Self { leader_lease_ends: Time::NEVER, is_full: false, has_caught_up: false }
    }
}

/// Every row that a store held when this was made, read as it is asked for. That may wait for the disk.
pub type Snapshot = Box<dyn Iterator<Item = anyhow::Result<Write>> + Send>;

/// The one error from [`Backend::commit`] that no retry mends.
#[derive(Debug)]
pub struct Fenced;

impl std::error::Error for Fenced {}

impl std::fmt::Display for Fenced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another GCS has taken over the store, so this one stops")
    }
}

/// The GCS that has a shared store.
#[derive(Clone, Debug, PartialEq)]
pub struct Leader {
    pub address: Address,
    pub term: u64,
}
