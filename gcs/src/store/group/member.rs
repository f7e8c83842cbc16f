//! What the parts of a member share: its stores, its Raft, and what it knows of the others.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use futures_util::future::join_all;
use itertools::Itertools;
use muster_common::rpc::{Channel, Dialer};
use muster_common::{Address, Addresses, Time};
use muster_proto::store::{IntroduceRequest, Introduction, MemberRecord, peer};
use openraft::LogIdOptionExt;
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{RwLock, watch};
use tonic::Status;

use super::health::{Ailment, Heard, wall_clock_ms};
use super::lease::Lease;
use super::log::Log;
use super::member_store::MemberStore;
use super::types::*;
use crate::budget::MIB;
use crate::store::embedded::Damaged;
use crate::store::space::Space;
use crate::store::{Format, Leader, META};

/// Within the data directory.
pub const LOG_DIRECTORY: &str = "raft";
pub const ADVICE_IF_DAMAGED: &str = "it is one member's copy, so once `muster members` shows a leader among the others, \
    move this directory aside and start the member again: it catches up from them";
/// Beyond the length of the lease, which allows for the distance.
const INTRODUCTION_MARGIN: Duration = Duration::from_millis(250);
/// On a small disk, a quarter of it.
const DISK_RESERVE: usize = 256 * MIB;
/// Above the members of any group. Only addresses that were mistyped, or have left, could make more.
const MAX_CHANNELS: usize = 32;

pub type Raft = openraft::Raft<Types, MemberStore>;

/// How much a member is wanted as the leader. One that wins hands over to one that is wanted more, if there is one.
#[derive(Clone, Copy, PartialEq)]
pub enum Preference {
    /// It leads only in a group whose members are all ordinary. In any other it only votes.
    Ordinary,
    /// Release 0.2.0 has a preference between the two.
    Preferred = 2,
}

/// What each of some addresses has said of itself.
pub struct Introductions(pub Vec<(Address, Result<Introduction, Status>)>);

impl Introductions {
    pub fn answers(&self) -> impl Iterator<Item = (&Address, &Introduction)> + Clone {
        self.0.iter().filter_map(|(address, answer)| Some((address, answer.as_ref().ok()?)))
    }
}

/// This GCS, as one of a group.
pub struct Member {
    pub(super) directory: PathBuf,
    pub(super) listed: Addresses,
    pub(super) preference: Preference,
    pub(super) lease: Lease,
    pub(super) process: u64,
    pub(super) dialer: Dialer,
    /// For introductions, by address.
    pub(super) channels: Mutex<BTreeMap<String, Channel>>,
    pub(super) heard: Mutex<Heard>,
    /// As [`Member::check_space`] last found.
    pub(super) is_disk_full: AtomicBool,
    pub(super) log: Log,
    pub(super) store: MemberStore,
    pub(super) runtime: Handle,
    /// Set once it has found itself among the members.
    pub(super) identity: OnceLock<MemberRecord>,
    /// Set once there is a group.
    pub(super) raft: OnceLock<Raft>,
    pub(super) has_started: watch::Sender<bool>,
    pub(super) other_leader: watch::Sender<Option<Leader>>,
    pub(super) leader_changes: AtomicU64,
    pub(super) successor: Mutex<Option<MemberId>>,
    pub(super) sending_snapshot: Arc<RwLock<()>>,
    /// Why it cannot go on as a member.
    pub(super) failure: watch::Sender<Option<String>>,
}

pub fn is_members_directory(directory: &Path) -> bool {
    directory.join(LOG_DIRECTORY).is_dir()
}

pub fn open_directory(directory: &Path) -> anyhow::Result<(MemberStore, Log)> {
    let open = || {
        let store = MemberStore::open(directory)?;
        let log = directory.join(LOG_DIRECTORY);
        // A recovery that was cut short leaves the log of a group that the data is no longer in.
        if store.has_own_data() && log.exists() {
            std::fs::remove_dir_all(&log)?;
        }
        anyhow::Ok((store, Log::open(&log)?))
    };
    open()
        .map_err(|error| Damaged::advise(error, ADVICE_IF_DAMAGED))
        .with_context(|| format!("cannot open the store at {}", directory.display()))
}

impl Member {
    /// Resolves if this GCS cannot go on as a member.
    pub async fn failure(&self) -> anyhow::Error {
        let mut failure = self.failure.subscribe();
        let cause = failure.wait_for(Option::is_some).await.expect("the sender is alive").clone();
        anyhow!(cause.unwrap_or_default())
    }

    pub fn address(&self) -> Option<Address> {
        self.identity.get()?.address.parse().ok()
    }

    /// `None` until it has founded a group or been sent a snapshot.
    pub fn group_id(&self) -> Option<String> {
        self.store.group_id()
    }

    /// The ids of those whose vote is settled: it is committed, and no change that is under way gave it.
    pub fn voters(&self) -> BTreeSet<MemberId> {
        let applied = self.store.applied().last_membership;
        let configs = applied.membership().get_joint_config();
        applied.voter_ids().filter(|id| configs.iter().all(|voters| voters.contains(id))).collect()
    }

    /// Raft cannot go on without writing, so a member calls its disk full while there is still room for that. It blocks.
    pub(super) fn check_space(&self) -> Option<Space> {
        let space = Space::of(&self.directory).ok()?;
        self.is_disk_full.store(!space.has_room(self.store.unflushed_bytes(), DISK_RESERVE, 4), Relaxed);
        Some(space)
    }

    /// Whether this member, or so many others that the rest are no majority, should take only deletions. It blocks.
    pub(super) fn is_group_full(&self, voters: usize) -> bool {
        self.check_space();
        self.is_disk_full.load(Relaxed) || 2 * self.heard.lock().full_disks() >= voters
    }

    pub(super) fn ailment(&self) -> Option<Ailment> {
        let of_disk = self.log.disk_watch.ailment().or_else(|| self.store.disk_watch().ailment());
        let of_disk = of_disk.or(self.is_disk_full.load(Relaxed).then_some(Ailment::DiskIsFull));
        let group_size = self.store.applied().last_membership.nodes().count();
        let heard = self.heard.lock();
        let of_clock = || heard.own_clock_ailment(group_size, wall_clock_ms(), Time::now());
        of_disk.or_else(of_clock).or_else(|| heard.own_link_ailment(group_size))
    }

    /// Asks every member, or until this is one of them, all of `--members`.
    pub async fn introduce_members(&self) -> Introductions {
        self.introduce_all(self.known_addresses()).await
    }

    pub(in crate::store) fn other_leader(&self) -> watch::Receiver<Option<Leader>> {
        self.other_leader.subscribe()
    }

    pub(in crate::store) fn meta(&self) -> BTreeMap<Bytes, Bytes> {
        self.store.table(META)
    }

    pub(in crate::store) fn take_changed_tokens(&self) -> Option<BTreeMap<Bytes, Bytes>> {
        self.store.take_changed_tokens()
    }

    /// A leader has applied every batch that it has acknowledged, so that is how far this member must get.
    pub(in crate::store) async fn catch_up(&self) {
        let leader = self.other_leader.borrow().clone();
        if let Some((raft, leader)) = self.raft.get().zip(leader)
            && let Ok(leader) = self.introduce(&leader.address).await
        {
            let has_caught_up = |metrics: &Metrics| metrics.last_applied.next_index() >= leader.applied;
            let _ = raft.wait(None).metrics(has_caught_up, "to catch up").await;
        }
    }

    pub(super) fn introduction(&self) -> Introduction {
        let metrics = self.metrics();
        let applied = self.store.applied();
        let members = metrics.as_ref().map_or(&applied.last_membership, |metrics| &metrics.membership_config);
        let ailment = self.ailment().map(|ailment| ailment.to_string());
        Introduction {
            member: self.identity.get().cloned(),
            process: self.process,
            listed: self.listed.iter().map(Address::to_string).sorted().collect(),
            group_id: self.store.group_id(),
            has_own_data: self.store.has_own_data(),
            member_ids: members.nodes().map(|(id, _)| *id).collect(),
            applied: applied.last_log_id.next_index(),
            leads_term: metrics.as_ref().filter(|it| Time::now() < self.lease.end(it)).map(|it| it.current_term),
            preference: self.preference as u32,
            version: env!("CARGO_PKG_VERSION").into(),
            format: self.store.format().map(Format::number),
            newest_format: Some(Format::NEWEST.number()),
            unix_ms: Some(wall_clock_ms()),
            ailment,
            is_disk_full: self.is_disk_full.load(Relaxed),
            is_log_stuck: self.log.disk_watch.ailment().is_some(),
            acknowledged: self.heard.lock().acknowledged.clone(),
        }
    }

    pub(super) async fn introduce(&self, address: &Address) -> Result<Introduction, Status> {
        let channel = self.channel_to(address);
        // Apart from the call, so that over a slow link a later call finds the connection made.
        let connecting = channel.clone();
        self.runtime.spawn(async move { connecting.open().await });
        let (asked_at, deadline) = (Time::now(), self.lease.length + INTRODUCTION_MARGIN);
        let other = channel.call_within(deadline, peer::INTRODUCE, &IntroduceRequest {}).await?;
        if other.member.as_ref().is_none_or(|member| member.address != address.to_string()) {
            // The name may be about to lead elsewhere.
            channel.disconnect();
        }
        let is_another = other.process != self.process;
        if is_another && let Some(member) = &other.member {
            self.heard.lock().note_round_trip(member.id, asked_at..Time::now(), self.lease.length);
        }
        if is_another && other.group_id.is_some() && other.group_id == self.group_id() {
            self.heard.lock().note(&other, Time::now());
        }
        Ok(other)
    }

    pub(super) fn channel_to(&self, address: &Address) -> Channel {
        let channels = &mut *self.channels.lock();
        if channels.len() >= MAX_CHANNELS {
            channels.clear();
        }
        channels.entry(address.to_string()).or_insert_with(|| self.dialer.channel(address.clone())).clone()
    }

    pub(super) async fn introduce_all(&self, addresses: impl IntoIterator<Item = Address>) -> Introductions {
        let ask = async |address| {
            let answer = self.introduce(&address).await;
            (address, answer)
        };
        Introductions(join_all(addresses.into_iter().map(ask)).await)
    }

    pub(super) fn metrics(&self) -> Option<Metrics> {
        Some(self.raft.get()?.metrics().borrow_watched().clone())
    }

    pub(super) fn has_leader(&self) -> bool {
        self.other_leader.borrow().is_some()
            || self.metrics().is_some_and(|metrics| Time::now() < self.lease.end(&metrics))
    }

    fn known_addresses(&self) -> Vec<Address> {
        let metrics = self.metrics().filter(|metrics| metrics.membership_config.get_node(&metrics.id).is_some());
        let Some(metrics) = metrics else { return self.listed.to_vec() };
        let addresses = metrics.membership_config.nodes().map(|(_, member)| &member.address);
        addresses.sorted().dedup().filter_map(|address| address.parse().ok()).collect()
    }

    /// `None` once the term of `leader` is over.
    pub(super) fn while_leading<T>(&self, leader: LeaderId, read: impl FnOnce(&Metrics) -> T) -> Option<T> {
        let metrics = self.raft.get()?.metrics();
        let metrics = metrics.borrow_watched();
        (metrics.running_state.is_ok() && metrics.state.is_leader() && metrics.vote.leader_id == leader)
            .then(|| read(&metrics))
    }

    pub(super) async fn until_deposed(&self, leader: LeaderId) {
        let Some(mut changes) = self.raft.get().map(Raft::server_metrics) else { return };
        while changes.borrow_and_update().vote.leader_id == leader && changes.changed().await.is_ok() {}
    }

    /// Gives up on a successor that takes long.
    pub(super) async fn hand_over(&self, leader: LeaderId, successor: MemberId) {
        let handing_over = async {
            if let Some(raft) = self.raft.get()
                && raft.trigger().transfer_leader(successor).await.is_ok()
            {
                self.until_deposed(leader).await;
            }
        };
        let _ = tokio::time::timeout(2 * self.lease.length, handing_over).await;
    }
}
