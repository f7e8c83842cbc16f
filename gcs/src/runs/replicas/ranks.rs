//! Which replicas of a running gang have ended. It is stored apart from the run, which is large and does not change.

use std::collections::BTreeMap;

use bytes::Bytes;
use muster_proto::store::EndedRanksRecord;
use muster_proto::v1::ResourceUse;
use prost::Message;

use crate::machine::Row;
use crate::store::Table as TableName;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EndedRanks {
    /// One for each rank.
    bits: Vec<u8>,
    pub used: ResourceUse,
    /// In bytes, by rank.
    pub printed: BTreeMap<u32, u64>,
}

impl EndedRanks {
    pub fn restore(record: Bytes) -> anyhow::Result<Self> {
        let EndedRanksRecord { ranks, used, printed } = EndedRanksRecord::decode(record)?;
        Ok(Self { bits: ranks.into(), used: used.unwrap_or_default(), printed })
    }

    pub fn insert(&mut self, rank: usize) {
        self.bits.resize(self.bits.len().max(rank / 8 + 1), 0);
        self.bits[rank / 8] |= 1 << (rank % 8);
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.bits.get(rank / 8).is_some_and(|bits| bits & (1 << (rank % 8)) != 0)
    }

    pub fn len(&self) -> usize {
        self.bits.iter().map(|bits| bits.count_ones() as usize).sum()
    }
}

/// Where they are stored, by the run's id.
pub const ENDED_RANKS: TableName = "MUSTER_RUN_ENDED";

impl Row for EndedRanks {
    fn encode(&self) -> Bytes {
        EndedRanksRecord { ranks: self.bits.clone().into(), used: Some(self.used), printed: self.printed.clone() }
            .encode_to_vec()
            .into()
    }

    fn bytes(&self) -> usize {
        self.bits.len() + self.printed.len() * size_of::<(u32, u64)>()
    }
}
