//! Which replicas of a running gang have ended. It is stored apart from the run, which is large and does not change.

use bytes::Bytes;

use crate::machine::Row;
use crate::store::Table as TableName;

/// A bit for each rank.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct EndedRanks(pub Vec<u8>);

impl EndedRanks {
    pub fn insert(&mut self, rank: usize) {
        self.0.resize(self.0.len().max(rank / 8 + 1), 0);
        self.0[rank / 8] |= 1 << (rank % 8);
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.0.get(rank / 8).is_some_and(|bits| bits & (1 << (rank % 8)) != 0)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|bits| bits.count_ones() as usize).sum()
    }
}

/// Where they are stored, by the run's id.
pub const ENDED_RANKS: TableName = "MUSTER_RUN_ENDED";

impl Row for EndedRanks {
    fn encode(&self) -> Bytes {
        self.0.clone().into()
    }

    fn bytes(&self) -> usize {
        self.0.len()
    }
}
