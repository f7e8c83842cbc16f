//! A GCS that watches another's lease on Redis, and takes over when it ends.
//!
//! No time counts against the leader unless Redis was answering, and so could have renewed it. And a Redis that has
//! forgotten something is not taken over: only the leader still has what it lost.
//!
//! Standbys do not know of each other. So while the store has an older format, this one lets an ended lease lie for a
//! moment. A standby of the older release takes it meanwhile. If none does there is none, and the store may be upgraded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use muster_common::rate::RateLimit;
use muster_common::{Address, Time};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::location::{NotUp, RedisLocation};
use super::scripts::{Applied, Term, WriterRecord};
use super::store::{OTHERS_LEASE, Redis};
use crate::store::{Contents, Fenced, Format, Journal, Leader, META, TOKENS, TOKENS_VERSION_KEY};

const LOOK_PERIOD: Duration = Duration::from_millis(50);
/// A look that takes longer shows that Redis was busy, and may have kept a renewal waiting too.
const SLOW: Duration = Duration::from_millis(500);
const OLDER_RELEASES_HEAD_START: Duration = Duration::from_secs(1);

const WENT_BACK: &str = "Redis has lost writes that it held, so this standby waits for the leader to fill it again; if \
    the leader is gone too, restart this GCS to go on from what is left";

type Won = anyhow::Result<(Redis, Contents)>;

pub struct Standby {
    location: RedisLocation,
    pub address: Address,
    leader: watch::Sender<Option<Leader>>,
    /// Only the table [`META`].
    meta: Mutex<Contents>,
    changed_tokens: Mutex<Option<BTreeMap<Bytes, Bytes>>>,
    /// When the last look that copied those two began.
    copied_at: watch::Sender<Time>,
    won: Mutex<Option<oneshot::Receiver<Won>>>,
}

impl Standby {
    /// Fails at once if this GCS could not take over, as `rehearse` finds on a copy of the store. Other standbys reach
    /// it at `address`.
    pub fn start(
        location: &RedisLocation,
        address: Address,
        backups: &Path,
        rehearse: impl Fn(Contents) -> anyhow::Result<()>,
    ) -> anyhow::Result<Arc<Self>> {
        let look = || {
            let (mut store, seen) = Redis::connect(location)?;
            let unchanged_since = Time::now();
            let (loaded, doubt) = store.load_and_rehearse(seen.may_be_alive(), rehearse)?;
            if let Some(error) = doubt {
                tracing::warn!("the store changes too fast to check that this GCS can start on it: {error:#}");
            }
            let (furthest, backups) = (seen.progress(), backups.to_owned());
            let (meta, tokens) = (only_meta(loaded.table(META)), loaded.table(TOKENS));
            anyhow::Ok((
                Watcher { store, backups, seen, unchanged_since, furthest, loaded: Some(loaded) },
                meta,
                tokens,
            ))
        };
        let (watcher, meta, tokens) = look().with_context(|| format!("cannot open the store at {location}"))?;
        let (report, won) = oneshot::channel();
        let standby = Arc::new(Self {
            location: location.clone(),
            address,
            leader: watch::Sender::new(watcher.seen.leader()),
            meta: Mutex::new(meta),
            changed_tokens: Mutex::new(Some(tokens)),
            copied_at: watch::Sender::default(),
            won: Mutex::new(Some(won)),
        });
        let this = Arc::downgrade(&standby);
        std::thread::Builder::new()
            .name("standby".into())
            .spawn(move || watcher.run(&this).map(|won| drop(report.send(won))))?;
        Ok(standby)
    }

    pub(in crate::store) fn other_leader(&self) -> watch::Receiver<Option<Leader>> {
        self.leader.subscribe()
    }

    pub(in crate::store) fn meta(&self) -> BTreeMap<Bytes, Bytes> {
        self.meta.lock().table(META)
    }

    pub(in crate::store) fn take_changed_tokens(&self) -> Option<BTreeMap<Bytes, Bytes>> {
        self.changed_tokens.lock().take()
    }

    /// It waits for the next look, and so costs Redis nothing.
    pub(in crate::store) async fn catch_up(&self) {
        let asked_at = Time::now();
        let _ = self.copied_at.subscribe().wait_for(|began| *began > asked_at).await;
    }

    pub(in crate::store) async fn win(&self) -> anyhow::Result<(Leader, Journal, Contents)> {
        let won = self.won.lock().take().expect("a GCS leads at most once");
        let (store, contents) = won.await?.with_context(|| format!("cannot open the store at {}", self.location))?;
        let leader = Leader { address: self.address.clone(), term: store.term.number };
        let (journal, contents) = Journal::open(Box::new(store), self.location.to_string(), contents)?;
        Ok((leader, journal, contents))
    }
}

fn only_meta(rows: BTreeMap<Bytes, Bytes>) -> Contents {
    Contents([(META.to_owned(), rows)].into())
}

struct Watcher {
    store: Redis,
    backups: PathBuf,
    seen: WriterRecord,
    unchanged_since: Time,
    /// The most that Redis has been seen to hold.
    furthest: (u64, Applied),
    /// What the store held when `seen` was read, unless that has changed.
    loaded: Option<Contents>,
}

impl Watcher {
    /// `None` if the standby is dropped first.
    fn run(mut self, standby: &Weak<Standby>) -> Option<Won> {
        let mut complaints = RateLimit::every(Duration::from_secs(30));
        let mut last_complaint = String::new();
        loop {
            let standby = standby.upgrade()?;
            match self.copy_credentials(&standby).and_then(|()| self.look(&standby)) {
                Ok(true) => match self.settle() {
                    // Its own lease then ends like any other's.
                    Err(error) if error.is::<NotUp>() => tracing::error!("this standby cannot take over: {error:#}"),
                    settled => return Some(settled.map(|contents| (self.store, contents))),
                },
                Ok(false) => {}
                // Another standby was quicker.
                Err(error) if error.is::<Fenced>() => {}
                Err(error) => {
                    // A leader of 0.2.0 that must fill Redis again renews nothing for a lease's length afterwards.
                    self.unchanged_since = Time::now() + OTHERS_LEASE;
                    let complaint = format!("{error:#}");
                    if complaints.allows(Time::now()) || complaint != last_complaint {
                        tracing::error!("this standby cannot take over: {complaint}");
                    }
                    last_complaint = complaint;
                }
            }
            std::thread::sleep(LOOK_PERIOD);
        }
    }

    /// For when it has taken over. Returns what to serve from.
    fn settle(&mut self) -> anyhow::Result<Contents> {
        let contents = self.loaded.take().map_or_else(|| self.store.while_renewing(Redis::load), Ok)?;
        self.store.settle_on(contents, &self.backups)
    }

    /// Returns whether it has taken over.
    fn look(&mut self, standby: &Standby) -> anyhow::Result<bool> {
        let Redis { connection, layout, .. } = &mut self.store;
        let asked_at = Time::now();
        let writer = connection.run(0, |redis| WriterRecord::read(redis, layout))?;
        if writer != self.seen {
            self.loaded = None;
        }
        if writer != self.seen || Time::now() - asked_at > SLOW {
            self.unchanged_since = self.unchanged_since.max(Time::now());
        }
        let progress @ (_, applied) = writer.progress();
        let has_gone_back = progress < self.furthest || (applied == Applied::Refilling && self.loaded.is_none());
        self.seen = writer;
        anyhow::ensure!(!has_gone_back, WENT_BACK);
        self.furthest = progress;

        let has_lapsed = !self.seen.may_be_alive() || Time::now() - self.unchanged_since >= OTHERS_LEASE;
        let leader = self.seen.leader().filter(|leader| !has_lapsed && leader.address != standby.address);
        standby.leader.send_if_modified(|known| std::mem::replace(known, leader.clone()) != leader);
        if !has_lapsed || self.gives_way_to_older_releases(standby)? {
            return Ok(false);
        }
        let Redis { connection, layout, term, .. } = &mut self.store;
        *term = Term::after(&self.seen, Some(standby.address.clone()));
        connection.run(0, |redis| term.succeed(redis, layout, &self.seen))
    }

    /// For when the lease has ended. Fails if the store has moved to a format that this release cannot read.
    fn gives_way_to_older_releases(&self, standby: &Standby) -> anyhow::Result<bool> {
        let lapsed_at =
            if self.seen.may_be_alive() { self.unchanged_since + OTHERS_LEASE } else { self.unchanged_since };
        let is_older = Format::of(&standby.meta.lock())?.is_some_and(|format| format < Format::NEWEST);
        Ok(is_older && Time::now() < lapsed_at + OLDER_RELEASES_HEAD_START)
    }

    fn copy_credentials(&mut self, standby: &Standby) -> anyhow::Result<()> {
        let Redis { connection, layout, .. } = &mut self.store;
        let began = Time::now();
        let meta = only_meta(connection.run(0, |redis| layout.load_hash(redis, META))?);
        if meta.get(META, TOKENS_VERSION_KEY) != standby.meta.lock().get(META, TOKENS_VERSION_KEY) {
            let tokens = connection.run(0, |redis| layout.load_hash(redis, TOKENS))?;
            *standby.changed_tokens.lock() = Some(tokens);
        }
        *standby.meta.lock() = meta;
        standby.copied_at.send_replace(began);
        Ok(())
    }
}
