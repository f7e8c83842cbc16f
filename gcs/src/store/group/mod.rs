//! The embedded store, replicated among three or five GCSs by openraft.
//!
//! What is replicated is the journal's batches, not the inputs that led to them, so only the leader runs the state
//! machines. A member that wins an election starts them on its [`Replica`], as after a restart. Their memory cannot be
//! taken back, so one that is deposed starts its process anew.
//!
//! **The lease.** A member that has heard from a leader votes for no other until [`LEASE`] has passed. So a leader that
//! a majority answered knows that it is the only one for that long from when it asked, and serves only meanwhile.
//!
//! Raft has a thread of its own, so that no turn, however long, delays a heartbeat.

mod forming;
mod log;
mod network;
mod proposer;
mod replica;
mod roster;
mod service;
#[cfg(test)]
mod tests;
mod types;
mod upkeep;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt, select_ok};
use itertools::Itertools;
use muster_common::rpc::Dialer;
use muster_common::{Address, Addresses, Time, Token, time};
use muster_proto::store::MemberRecord;
use openraft::async_runtime::WatchReceiver;
use openraft::{Instant, LogIdOptionExt, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{RwLock, watch};

use self::log::Log;
use self::network::Network;
use self::proposer::Proposer;
use self::replica::Replica;
use self::types::*;
use super::{Contents, Election, Journal, Leader, META, RESTORED_KEY, Table, Write};

const HEARTBEAT: Duration = Duration::from_millis(60);
const LEASE: Duration = Duration::from_millis(450);
/// The part of a lease that the leader leaves unused, since clocks run at slightly different rates.
const CLOCK_MARGIN: Duration = Duration::from_millis(30);
/// Once the lease has ended, a member waits from this long up to [`LEASE`] before it stands.
const SHORTEST_ELECTION_WAIT: Duration = Duration::from_millis(350);
/// Within the data directory.
const LOG_DIRECTORY: &str = "raft";

/// How well a member could serve a cluster of Ray's. One that wins hands over to a better one, if there is one.
#[derive(Clone, Copy, PartialEq)]
pub enum Preference {
    /// Ray did not start it, so among members that Ray did, it only votes.
    NotRays,
    /// Its head has been active before, and cannot be again.
    RetiredHead,
    Head,
}

impl Preference {
    fn serves_ray(self) -> bool {
        self != Self::NotRays
    }
}

/// This GCS's part in its group.
pub struct Group(Arc<Member>);

struct Member {
    directory: PathBuf,
    listed: Addresses,
    preference: Preference,
    process: u64,
    dialer: Dialer,
    log: Log,
    replica: Replica,
    runtime: Handle,
    /// Set once it has found itself among the members.
    identity: OnceLock<MemberRecord>,
    /// Set once there is a group.
    raft: OnceLock<Raft>,
    has_started: watch::Sender<bool>,
    other_leader: watch::Sender<Option<Leader>>,
    leader_changes: AtomicU64,
    term_served: OnceLock<u64>,
    successor: Mutex<Option<MemberId>>,
    transfer: Mutex<service::Transfer>,
    sending_snapshot: Arc<RwLock<()>>,
    /// Why it cannot go on as a member.
    failure: watch::Sender<Option<String>>,
}

impl Group {
    /// The others can find it only once [`Group::route`] is being served.
    pub fn start(directory: &Path, listed: Addresses, token: Token, preference: Preference) -> anyhow::Result<Self> {
        let (replica, log) = open(directory)?;
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let member = Arc::new(Member {
            directory: directory.to_owned(),
            listed,
            preference,
            process: fastrand::u64(..),
            dialer: Dialer::between_members(token),
            log,
            replica,
            runtime: runtime.handle().clone(),
            identity: OnceLock::new(),
            raft: OnceLock::new(),
            has_started: watch::Sender::new(false),
            other_leader: watch::Sender::new(None),
            leader_changes: AtomicU64::new(0),
            term_served: OnceLock::new(),
            successor: Mutex::default(),
            transfer: Mutex::default(),
            sending_snapshot: Arc::default(),
            failure: watch::Sender::new(None),
        });
        let this = member.clone();
        std::thread::Builder::new().name("raft".into()).spawn(move || {
            runtime.block_on(async {
                let error = this.run().await;
                this.failure.send_replace(Some(format!("{error:#}")));
                // Timers must go on firing for the journal, until the process ends.
                std::future::pending::<()>().await;
            });
        })?;
        Ok(Self(member))
    }

    /// Resolves if this GCS cannot go on as a member.
    pub async fn failure(&self) -> anyhow::Error {
        let mut failure = self.0.failure.subscribe();
        let cause = failure.wait_for(Option::is_some).await.expect("the sender is alive").clone();
        anyhow!(cause.unwrap_or_default())
    }

    /// Turns a stopped member's data directory into a lone GCS's. The others may have acknowledged more than it holds,
    /// so it is treated as a backup is.
    pub fn recover(directory: &Path) -> anyhow::Result<()> {
        let not_a_member = || format!("{} is not the data directory of a member", directory.display());
        ensure!(directory.join(LOG_DIRECTORY).is_dir(), not_a_member());
        let (replica, log) = open(directory)?;
        ensure!(!replica.group_id().is_empty(), not_a_member());
        let unapplied = log.entries(replica.applied().last_log_id.next_index()..);
        replica.leave_group(unapplied, vec![Write::put(META, RESTORED_KEY, "")])?;
        Ok(std::fs::remove_dir_all(directory.join(LOG_DIRECTORY))?)
    }
}

fn open(directory: &Path) -> anyhow::Result<(Replica, Log)> {
    let open = || {
        let replica = Replica::open(directory)?;
        let log = directory.join(LOG_DIRECTORY);
        // A recovery that was cut short leaves the log of a group that the data is no longer in.
        if replica.has_own_data() && log.exists() {
            std::fs::remove_dir_all(&log)?;
        }
        anyhow::Ok((replica, Log::open(&log)?))
    };
    open().with_context(|| format!("cannot open the store at {}", directory.display()))
}

fn raft_config() -> anyhow::Result<openraft::Config> {
    let config = openraft::Config {
        heartbeat_interval: time::millis(HEARTBEAT),
        election_timeout_min: time::millis(SHORTEST_ELECTION_WAIT),
        // openraft takes this as the lease too.
        election_timeout_max: time::millis(LEASE),
        // A member that was cut off must not depose the leader when it returns.
        enable_pre_vote: Some(true),
        // Nor must a leader that hears nobody keep the others from electing another.
        quorum_loss_probe_interval: Some(2 * time::millis(LEASE) + 100),
        // Otherwise a member that was put back to an older copy of itself would crash the leader.
        allow_log_reversion: Some(true),
        // `upkeep` purges, by age and size.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        backoff: Some("20ms 40ms 80ms ...100ms".into()),
        ..openraft::Config::default()
    };
    Ok(config.validate()?)
}

/// Until when this member is the only leader. In the past, if it is none.
fn lease_end(metrics: &Metrics) -> Time {
    let now = Time::now();
    let is_alone = metrics.membership_config.voter_ids().eq([metrics.id]);
    let age =
        if is_alone { Some(Duration::ZERO) } else { metrics.last_quorum_acked.map(|asked_at| asked_at.elapsed()) };
    match age.and_then(|age| (LEASE - CLOCK_MARGIN).checked_sub(age)) {
        Some(left) if metrics.state.is_leader() => now + left,
        _ => Time::default(),
    }
}

impl Member {
    async fn run(self: &Arc<Self>) -> anyhow::Error {
        let start = async {
            let id = self.form().await?;
            let (replica, sending_snapshot) = (self.replica.clone(), self.sending_snapshot.clone());
            let network = Network { dialer: self.dialer.clone(), replica: replica.clone(), sending_snapshot };
            anyhow::Ok(Raft::new(id, raft_config()?.into(), network, self.log.clone(), replica).await?)
        };
        let raft = match start.await {
            Ok(raft) => self.raft.get_or_init(|| raft),
            Err(error) => return error,
        };
        self.has_started.send_replace(true);
        tokio::select! {
            error = self.keep_diagnosing() => error,
            error = self.keep_up(raft) => error.context("this member's store has failed"),
        }
    }

    fn metrics(&self) -> Option<Metrics> {
        Some(self.raft.get()?.metrics().borrow_watched().clone())
    }

    fn has_leader(&self) -> bool {
        self.other_leader.borrow().is_some() || self.metrics().is_some_and(|metrics| Time::now() < lease_end(&metrics))
    }

    /// The members', or until it is one of them, those of `--members`.
    fn known_addresses(&self) -> Vec<Address> {
        let metrics = self.metrics().filter(|metrics| metrics.membership_config.get_node(&metrics.id).is_some());
        let Some(metrics) = metrics else { return self.listed.to_vec() };
        let addresses = metrics.membership_config.nodes().map(|(_, member)| &member.address);
        addresses.sorted().dedup().filter_map(|address| address.parse().ok()).collect()
    }

    /// `None` once the term of `leader` is over.
    fn while_leading<T>(&self, leader: LeaderId, read: impl FnOnce(&Metrics) -> T) -> Option<T> {
        let metrics = self.raft.get()?.metrics();
        let metrics = metrics.borrow_watched();
        (metrics.running_state.is_ok() && metrics.state.is_leader() && metrics.vote.leader_id == leader)
            .then(|| read(&metrics))
    }

    async fn until_deposed(&self, leader: LeaderId) {
        let Some(mut changes) = self.raft.get().map(Raft::server_metrics) else { return };
        while changes.borrow_and_update().vote.leader_id == leader && changes.changed().await.is_ok() {}
    }

    async fn hand_over(&self, leader: LeaderId, successor: MemberId) {
        if let Some(raft) = self.raft.get()
            && raft.trigger().transfer_leader(successor).await.is_ok()
        {
            self.until_deposed(leader).await;
        }
    }

    /// Returns once this member leads, has applied all that earlier leaders committed, and is the one to serve.
    async fn until_elected(&self) -> anyhow::Result<(Raft, LeaderId)> {
        self.has_started.subscribe().wait_for(|has_started| *has_started).await?;
        let raft = self.raft.get().expect("it has started");
        loop {
            let is_elected = |it: &Metrics| {
                it.state.is_leader() && it.last_applied.is_some_and(|applied| applied.leader_id == it.vote.leader_id)
            };
            let metrics = raft.wait(None).metrics(is_elected, "to be elected").await?;
            let leader = metrics.vote.leader_id;
            let has_heads = metrics.membership_config.nodes().any(|(_, member)| member.serves_ray);
            let better = if has_heads { self.better_leader(&metrics).await } else { None };
            match better {
                Some(better) => _ = tokio::time::timeout(2 * LEASE, self.hand_over(leader, better)).await,
                None if has_heads && !self.preference.serves_ray() => tokio::time::sleep(HEARTBEAT).await,
                None => return Ok((raft.clone(), leader)),
            }
        }
    }

    async fn better_leader(&self, metrics: &Metrics) -> Option<MemberId> {
        if self.preference == Preference::Head {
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
                Ok(id)
            }
            .boxed()
        };
        let answers = Vec::from_iter(voters.map(ask));
        select_ok(answers).await.ok().map(|(id, _)| id)
    }
}

impl Election for Group {
    fn leader(&self) -> watch::Receiver<Option<Leader>> {
        self.0.other_leader.subscribe()
    }

    fn credentials(&self, table: Table) -> BTreeMap<Bytes, Bytes> {
        self.0.replica.table(table)
    }

    fn win(&self) -> BoxFuture<'_, anyhow::Result<(Journal, Contents)>> {
        let member = &self.0;
        let win = async move {
            let (raft, leader) = member.until_elected().await?;
            member.term_served.get_or_init(|| leader.term);
            let cold_base = member.replica.blocking(Replica::caught_up_cold_base).await?;
            let proposer = Proposer { member: member.clone(), raft, leader, cold_base, recent_cold_bytes: 0 };
            let location = format!("{} (replicated)", member.directory.display());
            let journal = Journal::start(Box::new(proposer), location)?;
            member.runtime.spawn(member.clone().keep_lease(leader, journal.clone()));
            Ok((journal, member.replica.take_tables()))
        };
        win.boxed()
    }

    fn address(&self) -> Option<Address> {
        self.0.identity.get()?.address.parse().ok()
    }

    fn term(&self) -> Option<u64> {
        self.0.term_served.get().copied()
    }

    fn group(&self) -> Option<&Group> {
        Some(self)
    }
}
