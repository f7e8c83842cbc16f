//! The leader's end of the log: the journal's batches become entries.

use std::sync::Arc;

use anyhow::ensure;
use bytes::Bytes;
use futures_util::TryStreamExt;
use muster_common::Time;
use muster_proto::store as record;
use openraft::errors::ClientWriteError;
use openraft::raft::WriteOption;
use prost::Message;

use super::member::{Member, Raft};
use super::timing::HEARTBEAT;
use super::types::*;
use crate::budget::MIB;
use crate::store::cold::ColdBase;
use crate::store::{Backend, Fenced, GROUP, RUN_ENV, Receipt, Snapshot, Write, is_cold};

/// Small enough that neither sending nor storing one delays a heartbeat.
const PIECE_BYTES: usize = MIB / 2;
const PIECES_AT_ONCE: usize = 8;
/// The journal holds cold rows in memory until the member's database has them.
const MAX_RECENT_COLD_BYTES: usize = MIB;

pub struct Proposer {
    pub member: Arc<Member>,
    pub raft: Raft,
    /// The term that it was made for. It proposes in no other.
    pub leader: LeaderId,
    pub cold_base: Option<Arc<dyn ColdBase>>,
    pub recent_cold_bytes: usize,
}

impl Proposer {
    /// Returns once all are applied. Without a majority it waits: to give up would leave their fate unknown.
    async fn propose(&self, pieces: &[Piece]) -> Result<(), Fenced> {
        loop {
            let outcomes = self.raft.client_write_many(pieces.to_vec(), WriteOption::expect_leader(self.leader)).await;
            let outcomes: Vec<_> = outcomes.map_err(|_| Fenced)?.try_collect().await.map_err(|_| Fenced)?;
            if outcomes.iter().all(Result::is_ok) {
                return Ok(());
            }
            let none_was_taken = outcomes.iter().all(|it| matches!(it, Err(ClientWriteError::ForwardToLeader(_))));
            if !none_was_taken {
                return Err(Fenced);
            }
            tokio::time::sleep(HEARTBEAT / 4).await;
        }
    }

    async fn replicate(&self, pieces: &[Piece]) -> Result<(), Fenced> {
        let proposing = async {
            for pieces in pieces.chunks(PIECES_AT_ONCE) {
                self.propose(pieces).await?;
            }
            Ok(())
        };
        let deposed = async {
            // Most batches are through by then, and are spared a look at every change of state.
            tokio::time::sleep(HEARTBEAT / 4).await;
            self.member.until_deposed(self.leader).await;
        };
        tokio::select! {
            biased;
            outcome = proposing => outcome,
            () = deposed => Err(Fenced),
        }
    }
}

fn pieces_of(writes: &[Write]) -> Vec<Piece> {
    let batch = Bytes::from(Write::batch_of(writes).encode_to_vec());
    let is_secret = writes.iter().any(|write| write.table == RUN_ENV && write.value.is_some());
    let piece = |offset: usize| record::Piece {
        offset: offset as u64,
        batch_bytes: batch.len() as u64,
        data: batch.slice(offset..batch.len().min(offset + PIECE_BYTES)),
        is_secret,
    };
    (0..batch.len()).step_by(PIECE_BYTES).map(piece).map(Piece).collect()
}

impl Backend for Proposer {
    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<Receipt> {
        // First, since after an error the batch is offered again.
        let has_caught_up = self.recent_cold_bytes > MAX_RECENT_COLD_BYTES;
        if has_caught_up {
            self.member.store.caught_up_cold_base()?;
        }
        self.member.runtime.block_on(self.replicate(&pieces_of(writes)))?;
        let read = |metrics: &Metrics| (self.member.lease.end(metrics), metrics.membership_config.voter_ids().count());
        let (leader_lease_ends, voters) = self.member.while_leading(self.leader, read).ok_or(Fenced)?;
        ensure!(!writes.is_empty() || Time::now() < leader_lease_ends, "no majority of the members answers");

        if has_caught_up {
            self.recent_cold_bytes = 0;
        }
        self.recent_cold_bytes += writes.iter().filter(|write| is_cold(&write.table)).map(Write::bytes).sum::<usize>();
        Ok(Receipt { leader_lease_ends, is_full: self.member.is_group_full(voters), has_caught_up })
    }

    fn snapshot(&mut self) -> anyhow::Result<Snapshot> {
        let rows = self.member.store.snapshot()?.snapshot;
        Ok(Box::new(rows.filter(|row| !row.as_ref().is_ok_and(|row| row.table == GROUP))))
    }

    fn cold_base(&self) -> Option<Arc<dyn ColdBase>> {
        self.cold_base.clone()
    }

    fn may_fail_over(&self) -> bool {
        true
    }

    /// The journal has given up its lease by now, which is what lets the successor skip the wait for it.
    fn release(&mut self) {
        let best = || self.member.successors(&self.member.metrics()?).first().map(|member| member.id);
        if let Some(successor) = self.member.successor.lock().or_else(best) {
            self.member.runtime.block_on(self.member.hand_over(self.leader, successor));
        }
    }
}
