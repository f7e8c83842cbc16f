//! From winning an election to serving, and giving way to a member that is healthier.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::{FutureExt, select_ok};
use muster_common::{Address, Time};
use muster_proto::store::MemberRecord;
use tokio::time::sleep;

use super::health::Ailment;
use super::member::{Member, Preference, Raft};
use super::member_store::MemberStore;
use super::proposer::Proposer;
use super::timing::HEARTBEAT;
use super::types::*;
use crate::store::{Contents, Journal, Leader};

/// Members' disks tend to fill together. A leader that gave way at once would do so to one that has yet to say that its
/// own is full, and so would that one.
const FULL_DISK_PATIENCE: Duration = Duration::from_secs(3);

impl Member {
    pub(in crate::store) async fn win(self: &Arc<Self>) -> anyhow::Result<(Leader, Journal, Contents)> {
        let (raft, leader) = self.until_elected().await?;
        let address = self.address().context("this member's own address is damaged")?;
        let cold_base = self.store.persistently(MemberStore::caught_up_cold_base).await;
        let proposer = Proposer { member: self.clone(), raft, leader, cold_base, recent_cold_bytes: 0 };
        let location = format!("{} (replicated)", self.directory.display());
        let (journal, contents) = Journal::open(Box::new(proposer), location, self.store.take_tables())?;
        self.runtime.spawn(self.clone().keep_leader_lease(leader, journal.clone()));
        Ok((Leader { address, term: leader.term }, journal, contents))
    }

    /// Apart from the journal's commits, one of which can take longer than a lease.
    async fn keep_leader_lease(self: Arc<Self>, leader: LeaderId, journal: Journal) {
        let mut had_room_at = Time::now();
        while let Some(until) = self.while_leading(leader, |metrics| self.lease.end(metrics)) {
            let ailment = self.ailment();
            let is_full = matches!(ailment, Some(Ailment::DiskIsFull));
            if !is_full {
                had_room_at = Time::now();
            }
            if let Some(ailment) = ailment.filter(|_| !is_full || Time::now() - had_room_at > FULL_DISK_PATIENCE)
                && let Some(successor) = self.healthy_successor()
            {
                tracing::error!("this leader gives way to another member: {ailment}");
                // The journal's own thread may be the one that hangs.
                return journal.abandon(self.hand_over(leader, successor)).await;
            }
            journal.extend_leader_lease(until);
            sleep(HEARTBEAT / 2).await;
        }
        journal.check_store_now();
    }

    /// Returns once this member leads, has applied all that earlier leaders committed, and is the one to serve.
    async fn until_elected(&self) -> anyhow::Result<(Raft, LeaderId)> {
        self.has_started.subscribe().wait_for(|has_started| *has_started).await?;
        let raft = self.raft.get().expect("it has started");
        loop {
            let is_elected = |it: &Metrics| {
                it.state.is_leader() && it.last_applied.is_some_and(|applied| applied.leader_id == it.vote.leader_id)
            };
            let Ok(metrics) = raft.wait(None).metrics(is_elected, "to be elected").await else {
                return Err(self.failure().await);
            };
            let leader = metrics.vote.leader_id;
            let has_preferred = metrics.membership_config.nodes().any(|(_, member)| member.is_preferred);
            let mut better = if has_preferred { self.better_leader(&metrics).await } else { None };
            if better.is_none() && self.ailment().is_some() {
                better = tokio::time::timeout(2 * self.lease.length, self.until_healthy_successor()).await.ok();
            }
            match better {
                Some(better) => self.hand_over(leader, better).await,
                None if has_preferred && self.preference == Preference::Ordinary => sleep(HEARTBEAT).await,
                None => return Ok((raft.clone(), leader)),
            }
        }
    }

    async fn until_healthy_successor(&self) -> MemberId {
        loop {
            match self.healthy_successor() {
                Some(successor) => return successor,
                None => sleep(HEARTBEAT / 2).await,
            }
        }
    }

    async fn better_leader(&self, metrics: &Metrics) -> Option<MemberId> {
        if self.preference == Preference::Preferred {
            return None;
        }
        let voters = metrics.membership_config.voter_ids().filter_map(|id| metrics.membership_config.get_node(&id));
        let ask = |voter: &MemberRecord| {
            let (id, address) = (voter.id, voter.address.parse::<Address>());
            async move {
                let other = self.introduce(&address?).await?;
                ensure!(
                    other.member.is_some_and(|member| member.id == id) && other.preference > self.preference as u32
                );
                // An ordinary member cannot serve at all, so for it even a sick one is better.
                ensure!(other.ailment.is_none() || self.preference == Preference::Ordinary);
                Ok(id)
            }
            .boxed()
        };
        let answers = Vec::from_iter(voters.map(ask));
        select_ok(answers).await.ok().map(|(id, _)| id)
    }
}
