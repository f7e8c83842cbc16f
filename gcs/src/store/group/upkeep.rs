//! What a member does in the background: watching the leader, tending the members, and keeping its log short.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::anyhow;
use muster_common::metrics::Scrape;
use muster_common::rpc;
use openraft::Instant;
use openraft::async_runtime::WatchReceiver;
use tokio::time::sleep;

use super::member::{Member, Raft};
use super::member_store::MemberStore;
use super::roster;
use super::timing::{HEARTBEAT, LEADER_LEASE};
use crate::budget::MIB;
use crate::store::Leader;

const CHORES_PERIOD: Duration = Duration::from_millis(500);
/// A member that is away for less catches up from the log, and otherwise from a snapshot. The age is also how long a
/// deleted secret can still be read.
const KEEP_ENTRIES_FOR: Duration = Duration::from_secs(60);
const KEEP_ENTRY_BYTES: usize = 64 * MIB;
/// While a snapshot is on its way, or the entries after it would be gone before it arrived.
const KEEP_ENTRY_BYTES_FOR_SNAPSHOT: usize = 1024 * MIB;

impl Member {
    /// Returns only when Raft has stopped, or the disk has failed.
    pub(super) async fn keep_up(&self, raft: &Raft) -> anyhow::Error {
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
            never = tend => never,
        }
    }

    async fn keep_compacting(&self, raft: &Raft) -> anyhow::Error {
        loop {
            sleep(CHORES_PERIOD).await;
            if let Err(error) = self.compact(raft).await {
                return error;
            }
        }
    }

    async fn compact(&self, raft: &Raft) -> anyhow::Result<()> {
        self.store.blocking(MemberStore::flush).await?;
        let excess = match self.sending_snapshot.try_write() {
            Ok(_) => self.log.excess(KEEP_ENTRIES_FOR, KEEP_ENTRY_BYTES),
            Err(_) => self.log.excess(Duration::MAX, KEEP_ENTRY_BYTES_FOR_SNAPSHOT),
        };
        if let Some(last) = excess {
            // Only what the last snapshot covers is purged, so the rest goes in the next round.
            raft.trigger().purge_log(last).await?;
            raft.trigger().snapshot().await?;
        }
        Ok(())
    }

    /// Raft waits out the lease, and then as long again in case the leader is only slow. One whose port is closed is
    /// not slow, so then the second wait is skipped.
    async fn keep_watching_leader(&self, raft: &Raft) -> anyhow::Error {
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
            let live = if silence < 2 * LEADER_LEASE { other.clone() } else { None };
            self.other_leader.send_if_modified(|known| std::mem::replace(known, live.clone()) != live);

            match other {
                Some(Leader { address, .. }) if (LEADER_LEASE - HEARTBEAT..2 * LEADER_LEASE).contains(&silence) => {
                    let (raft, channel) = (raft.clone(), self.dialer.channel(address));
                    probing.get_or_insert_with(|| {
                        tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
                            if channel.open().await.is_err_and(|status| rpc::was_refused(&status)) {
                                sleep(LEADER_LEASE.saturating_sub(silence)).await;
                                stand_repeatedly(&raft).await;
                            }
                        }))
                    });
                }
                _ => probing = None,
            }
            let _ = tokio::time::timeout(HEARTBEAT / 2, changes.changed()).await;
        }
    }
}

/// The others' leases end a moment apart from this member's. A trial vote that they refuse changes nothing.
async fn stand_repeatedly(raft: &Raft) {
    let vote = raft.metrics().borrow_watched().vote;
    while raft.metrics().borrow_watched().vote == vote && raft.trigger().elect(true).await.is_ok() {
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
        scrape.gauge("muster_raft_log_bytes", "Entries that are kept for members that lag", self.log.bytes() as f64);
        let Some(metrics) = self.metrics() else { return };
        let voters = || metrics.membership_config.voter_ids();
        scrape.gauge("muster_raft_term", "Rises with each election", metrics.current_term as f64);
        scrape.gauge("muster_members", "Members with a vote", voters().count() as f64);
        if metrics.state.is_leader() {
            let in_touch = voters().filter(|id| roster::is_in_touch(&metrics, *id)).count();
            scrape.gauge("muster_members_in_touch", "Members with a vote that answer the leader", in_touch as f64);
            let everything = metrics.last_log_index.unwrap_or_default();
            let lags = metrics.membership_config.nodes().filter(|(id, _)| **id != metrics.id);
            let lags = lags.map(|(id, it)| (&it.address, roster::lag(&metrics, *id).unwrap_or(everything) as f64));
            scrape.gauges("muster_member_lag_entries", "Entries of the leader's that a member lacks", "member", lags);
        }
    }
}
