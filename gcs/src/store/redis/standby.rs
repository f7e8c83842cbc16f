//! A GCS that watches another's lease on Redis, and takes over when it ends.
//!
//! No time counts against the leader unless Redis was answering, and so could have renewed it. And a Redis that has
//! forgotten something is not taken over: only the leader still has what it lost.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_common::rate::RateLimit;
use muster_common::{Address, Time};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::scripts::{Holder, Term};
use super::{NO_BATCH, OTHERS_LEASE, Redis, RedisLocation, rehearse_if};
use crate::store::{Contents, Election, Fenced, Journal, Leader, META, TOKENS, TOKENS_VERSION_KEY, Table, format};

const LOOK_PERIOD: Duration = Duration::from_millis(50);
/// A look that takes longer shows that Redis was busy, and may have kept a renewal waiting too.
const SLOW: Duration = Duration::from_millis(500);

const WENT_BACK: &str = "Redis has lost writes that it held, so this standby waits for the leader to fill it again; if \
    the leader is gone too, restart this GCS to go on from what is left";

type Won = anyhow::Result<(Redis, Contents)>;

pub struct Standby {
    location: RedisLocation,
    address: Address,
    leader: watch::Sender<Option<Leader>>,
    credentials: Mutex<Contents>,
    won: Mutex<Option<oneshot::Receiver<Won>>>,
    term: OnceLock<u64>,
}

impl Standby {
    /// Fails at once if this GCS could not take over, as `rehearse` finds on a copy of the store. Other standbys reach
    /// it at `address`.
    pub fn start(
        location: &RedisLocation,
        address: Address,
        rehearse: impl FnOnce(Contents) -> anyhow::Result<()>,
    ) -> anyhow::Result<Arc<Self>> {
        let look = || {
            let (mut store, seen) = Redis::connect(location)?;
            let unchanged_since = Time::now();
            let loaded = store.load()?;
            rehearse_if(seen.may_be_alive(), &loaded, rehearse)?;
            anyhow::Ok(Watcher { store, furthest: seen.progress(), seen, unchanged_since, loaded: Some(loaded) })
        };
        let watcher = look().with_context(|| format!("cannot open the store at {location}"))?;
        let (report, won) = oneshot::channel();
        let standby = Arc::new(Self {
            location: location.clone(),
            address,
            leader: watch::Sender::new(watcher.seen.leader()),
            credentials: Mutex::default(),
            won: Mutex::new(Some(won)),
            term: OnceLock::new(),
        });
        let this = Arc::downgrade(&standby);
        std::thread::Builder::new()
            .name("standby".into())
            .spawn(move || watcher.run(&this).map(|won| drop(report.send(won))))?;
        Ok(standby)
    }
}

impl Election for Standby {
    fn leader(&self) -> watch::Receiver<Option<Leader>> {
        self.leader.subscribe()
    }

    fn credentials(&self, table: Table) -> BTreeMap<Bytes, Bytes> {
        self.credentials.lock().table(table)
    }

    fn win(&self) -> BoxFuture<'_, anyhow::Result<(Journal, Contents)>> {
        let won = self.won.lock().take().expect("a GCS leads at most once");
        let win = async move {
            let (store, contents) =
                won.await?.with_context(|| format!("cannot open the store at {}", self.location))?;
            self.term.get_or_init(|| store.term.number);
            Ok((Journal::start(Box::new(store), self.location.to_string())?, format::without_mark(contents)))
        };
        win.boxed()
    }

    fn address(&self) -> Option<Address> {
        Some(self.address.clone())
    }

    fn term(&self) -> Option<u64> {
        self.term.get().copied()
    }
}

struct Watcher {
    store: Redis,
    seen: Holder,
    unchanged_since: Time,
    /// The most that Redis has been seen to hold.
    furthest: (u64, i64),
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
                Ok(true) => break,
                Ok(false) => {}
                // Another standby was quicker.
                Err(error) if error.is::<Fenced>() => {}
                Err(error) => {
                    // A leader that must fill Redis again renews nothing for a lease's length afterwards.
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
        let contents = self.loaded.take().map_or_else(|| self.store.load(), Ok);
        Some(contents.and_then(|contents| self.store.settle_on(contents)).map(|contents| (self.store, contents)))
    }

    /// Returns whether it has taken over.
    fn look(&mut self, standby: &Standby) -> anyhow::Result<bool> {
        let Redis { connection, layout, term, .. } = &mut self.store;
        let asked_at = Time::now();
        let holder = connection.run(0, |redis| Holder::read(redis, layout))?;
        if holder != self.seen {
            self.loaded = None;
        }
        if holder != self.seen || Time::now() - asked_at > SLOW {
            self.unchanged_since = self.unchanged_since.max(Time::now());
        }
        let progress @ (_, applied) = holder.progress();
        let has_gone_back = progress < self.furthest || (applied == NO_BATCH && self.loaded.is_none());
        self.seen = holder;
        anyhow::ensure!(!has_gone_back, WENT_BACK);
        self.furthest = progress;

        let has_lapsed = !self.seen.may_be_alive() || Time::now() - self.unchanged_since >= OTHERS_LEASE;
        let leader = self.seen.leader().filter(|leader| !has_lapsed && leader.address != standby.address);
        standby.leader.send_if_modified(|known| std::mem::replace(known, leader.clone()) != leader);
        if !has_lapsed {
            return Ok(false);
        }
        *term = Term::after(&self.seen, standby.address.to_string());
        connection.run(0, |redis| term.succeed(redis, layout, &self.seen))
    }

    fn copy_credentials(&mut self, standby: &Standby) -> anyhow::Result<()> {
        let Redis { connection, layout, .. } = &mut self.store;
        let mut read =
            |table: Table| anyhow::Ok((table.to_owned(), connection.run(0, |it| layout.load_whole(it, table))?));
        let mut copy = Contents([read(META)?].into());
        let version = copy.get(META, TOKENS_VERSION_KEY);
        if version.is_none() || version != standby.credentials.lock().get(META, TOKENS_VERSION_KEY) {
            copy.0.extend([read(TOKENS)?]);
        }
        standby.credentials.lock().0.append(&mut copy.0);
        Ok(())
    }
}
