//! What a member does in the background: watching the leader, tending the members, and keeping its log short.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::anyhow;
use muster_common::metrics::Scrape;
use muster_common::{Time, rpc};
use openraft::async_runtime::WatchReceiver;
use openraft::{Instant, LogIdOptionExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::log::{MAX_ENTRY_BYTES, VoteSaving};
use super::member::{Member, Raft};
use super::member_store::MemberStore;
use super::roster;
use super::timing::HEARTBEAT;
use crate::budget::MIB;
use crate::store::Leader;

const HEALTH_PERIOD: Duration = Duration::from_secs(1);
/// An election takes this many syncs, one after another: the vote and the outcome, at the candidate and at a voter.
const SYNCS_PER_ELECTION: u32 = 4;
const LONGEST_ELECTION_PAUSE: Duration = Duration::from_secs(30);
const CHORES_PERIOD: Duration = Duration::from_millis(500);
/// A member that is away for less catches up from the log, and otherwise from a snapshot. The age is also how long a
/// deleted secret can still be read.
const KEEP_ENTRIES_FOR: Duration = Duration::from_secs(60);
const KEEP_ENTRY_BYTES: usize = 64 * MIB;
const ROOM_TO_SHRINK: u64 = 2 * MIB as u64;

impl Member {
    /// Returns only when Raft has stopped.
    pub(super) async fn keep_up(self: &Arc<Self>, raft: &Raft) -> anyhow::Error {
        let stopped = async {
            let mut metrics = raft.server_metrics();
            while metrics.changed().await.is_ok() {}
            self.metrics().and_then(|it| it.running_state.err()).map_or_else(|| anyhow!("Raft has stopped"), Into::into)
        };
        let tend = async {
            loop {
                sleep(CHORES_PERIOD / 2).await;
                if let Err(status) = self.tend_members().await {
                    tracing::debug!(cause = status.message(), "the members are left as they are");
                }
            }
        };
        tokio::select! {
            error = stopped => error,
            error = self.keep_compacting(raft) => error,
            never = self.keep_watching_leader(raft) => never,
            never = self.keep_pacing_elections(raft) => never,
            never = self.keep_checking_health() => never,
            never = self.keep_making_room() => never,
            never = tend => never,
        }
    }

    async fn keep_checking_health(&self) -> anyhow::Error {
        let mut was_sick = false;
        loop {
            self.introduce_members().await;
            if let Some(metrics) = self.metrics() {
                let (heard, committed) = (&mut *self.heard.lock(), metrics.last_applied.next_index());
                let matched = metrics.replication.iter().flatten();
                heard.note_acknowledged(matched.map(|(id, matched)| (*id, matched.next_index().min(committed))));
                heard.keep_only(|id| metrics.membership_config.get_node(id).is_some());
                self.lease.keep_only(|id| metrics.membership_config.get_node(id).is_some());
            }
            let ailment = self.ailment();
            match &ailment {
                Some(ailment) if !was_sick => tracing::error!("this member is sick: {ailment}"),
                None if was_sick => tracing::info!("this member is well again"),
                _ => {}
            }
            was_sick = ailment.is_some();
            sleep(HEALTH_PERIOD).await;
        }
    }

    /// Raft's time-out is fixed, so on slow disks each election would cut the last one short. After a vote this member
    /// begins none for as long as one takes on its own disk, and for longer each time that none has succeeded.
    async fn keep_pacing_elections(&self, raft: &Raft) -> anyhow::Error {
        let (mut saving, mut backoff) = (self.log.vote_saving(), Duration::ZERO);
        loop {
            if timeout(self.lease.length, saving.changed()).await.is_err() {
                if self.has_leader() {
                    backoff = Duration::ZERO;
                }
                continue;
            }
            raft.runtime_config().elect(false);
            until_votes_rest(&mut saving, backoff.mul_f32(fastrand::f32())).await;
            raft.runtime_config().elect(true);
            backoff = (2 * backoff).clamp(HEARTBEAT, LONGEST_ELECTION_PAUSE);
        }
    }

    async fn keep_compacting(&self, raft: &Raft) -> anyhow::Error {
        loop {
            sleep(CHORES_PERIOD).await;
            self.store.persistently(MemberStore::flush).await;
            let (age, bytes) = match self.sending_snapshot.try_write() {
                _ if self.is_disk_full.load(Relaxed) => (CHORES_PERIOD, 0),
                Ok(_) => (KEEP_ENTRIES_FOR, KEEP_ENTRY_BYTES),
                // Or the entries after the snapshot would be gone before it arrived.
                Err(_) => (Duration::MAX, MAX_ENTRY_BYTES),
            };
            // Only what the last snapshot covers is purged, so the rest goes in the next round.
            if let Some(last) = self.log.excess(age, bytes)
                && let Err(error) = raft.trigger().purge_log(last).await.and(raft.trigger().snapshot().await)
            {
                return error.into();
            }
        }
    }

    /// While the disk is full, gives back the room of what has been deleted, in at most a tenth of the time.
    async fn keep_making_room(self: &Arc<Self>) -> anyhow::Error {
        loop {
            let (member, began) = (self.clone(), Time::now());
            let make_room = move |store: &MemberStore| {
                let can_move_pages = member.check_space().is_some_and(|space| space.free >= ROOM_TO_SHRINK);
                if member.is_disk_full.load(Relaxed) && can_move_pages {
                    member.log.shrink();
                    store.shrink()?;
                }
                Ok(())
            };
            if let Err(error) = self.store.blocking(make_room).await {
                tracing::debug!("the store keeps its size: {error}");
            }
            sleep(HEALTH_PERIOD + 10 * (Time::now() - began)).await;
        }
    }

    /// Raft waits out the lease, and then as long again in case the leader is only slow. One whose port is closed is
    /// not slow, so then the second wait is skipped.
    async fn keep_watching_leader(&self, raft: &Raft) -> anyhow::Error {
        let lease = self.lease.length;
        let (mut changes, mut last_leader, mut probing) = (raft.server_metrics(), None, None);
        loop {
            let Some(metrics) = self.metrics() else { continue };
            let leader = metrics.current_leader.and_then(|id| {
                let address = metrics.membership_config.get_node(&id)?.address.parse().ok()?;
                Some(Leader { address, term: metrics.current_term })
            });
            if let Some(Leader { address, term }) = &leader
                && last_leader.replace(metrics.vote.leader_id) != Some(metrics.vote.leader_id)
            {
                self.leader_changes.fetch_add(1, Relaxed);
                tracing::info!(%address, term, "a leader has been elected");
            }
            let other = if metrics.state.is_leader() { None } else { leader };
            let silence = metrics.last_leader_contact.map_or(Duration::MAX, |heard_at| heard_at.elapsed());
            let live = if silence < 2 * lease { other.clone() } else { None };
            self.other_leader.send_if_modified(|known| std::mem::replace(known, live.clone()) != live);

            match other {
                Some(Leader { address, .. }) if (lease - HEARTBEAT..2 * lease).contains(&silence) => {
                    let (raft, channel, saving) = (raft.clone(), self.dialer.channel(address), self.log.vote_saving());
                    probing.get_or_insert_with(|| {
                        tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
                            if channel.open().await.is_err_and(|status| rpc::was_refused(&status)) {
                                sleep(lease.saturating_sub(silence)).await;
                                stand_repeatedly(&raft, saving).await;
                            }
                        }))
                    });
                }
                _ => probing = None,
            }
            let _ = timeout(HEARTBEAT / 2, changes.changed()).await;
        }
    }
}

/// Returns once no vote has been saved for the time of an election, and for `extra`.
async fn until_votes_rest(saving: &mut watch::Receiver<VoteSaving>, extra: Duration) {
    loop {
        let pause = match *saving.borrow_and_update() {
            VoteSaving::UnderWay => Duration::MAX,
            VoteSaving::Took(time) => (SYNCS_PER_ELECTION * time + extra).min(LONGEST_ELECTION_PAUSE),
        };
        if !matches!(timeout(pause, saving.changed()).await, Ok(Ok(()))) {
            return;
        }
    }
}

/// The others' leases end a moment apart from this member's. A trial vote that they refuse changes nothing.
async fn stand_repeatedly(raft: &Raft, saving: watch::Receiver<VoteSaving>) {
    while saving.has_changed().is_ok_and(|has_voted| !has_voted) && raft.trigger().elect(true).await.is_ok() {
        sleep(HEARTBEAT / 3).await;
    }
}

impl Member {
    pub fn scrape(&self, scrape: &mut Scrape) {
        scrape.gauge(
            "muster_has_leader",
            "0 while this member knows of no leader with a majority",
            self.has_leader().into(),
        );
        scrape.counter("muster_leader_changes", "Leaders that this member has seen", self.leader_changes.load(Relaxed));
        scrape.gauge(
            "muster_member_sick",
            "1 while its disk, its clock or its links are at fault",
            self.ailment().is_some().into(),
        );
        scrape.gauge("muster_raft_log_bytes", "Entries that are kept for members that lag", self.log.bytes() as f64);
        let Some(metrics) = self.metrics() else { return };
        let voters = || metrics.membership_config.voter_ids();
        scrape.gauge("muster_raft_term", "Rises with each election", metrics.current_term as f64);
        scrape.gauge("muster_members", "Members with a vote", voters().count() as f64);
        if metrics.state.is_leader() {
            let in_touch = voters().filter(|id| self.is_in_touch(&metrics, *id)).count();
            scrape.gauge("muster_members_in_touch", "Members with a vote that answer the leader", in_touch as f64);
            let everything = metrics.last_log_index.unwrap_or_default();
            let lags = metrics.membership_config.nodes().filter(|(id, _)| **id != metrics.id);
            let lags = lags.map(|(id, it)| (&it.address, roster::lag(&metrics, *id).unwrap_or(everything) as f64));
            scrape.gauges("muster_member_lag_entries", "Entries of the leader's that a member lacks", "member", lags);
        }
    }
}
