//! The key-value store. It is held in memory, apart from the state machines, and readers see only what is durable.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use muster_common::{Invalid, require, rpc};
use muster_proto::v1::KeyChange;
use muster_proto::v1::event::Change;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tonic::Status;

use crate::machine::{Budget, Full};
use crate::store::events::Events;
use crate::store::{Journal, KV, Write};

/// Keys outside the default namespace are stored as `@namespace_<namespace>:<key>`, which is Ray's layout.
const MARK: &[u8] = b"@namespace_";
const MAX_KEY_BYTES: usize = 64 << 10;
const MAX_KEYS: usize = 10_000_000;
const ENTRY_OVERHEAD: usize = 128;

/// A key, or the start of one, within its namespace.
pub struct Key {
    stored: Bytes,
    namespace_len: usize,
}

impl Key {
    pub fn new(namespace: &[u8], key: &[u8]) -> Result<Self, Invalid> {
        require!(!key.starts_with(MARK), "a key cannot start with @namespace_");
        require!(namespace.len() + key.len() <= MAX_KEY_BYTES, "a key can have at most 64 KiB");
        let stored = if namespace.is_empty() { key.to_vec() } else { [MARK, namespace, b":", key].concat() };
        Ok(Self { namespace_len: stored.len() - key.len(), stored: stored.into() })
    }

    /// For names that the program itself chose.
    pub fn fixed(namespace: &str, key: &str) -> Self {
        Self::new(namespace.as_bytes(), key.as_bytes()).expect("the program's own keys are valid")
    }

    fn entries<'a, V>(&'a self, map: &'a BTreeMap<Bytes, V>) -> impl Iterator<Item = (&'a Bytes, &'a V)> {
        map.range::<Bytes, _>((Bound::Included(&self.stored), Bound::Unbounded))
            .take_while(|(key, _)| key.starts_with(&self.stored))
            .filter(|(key, _)| self.namespace_len > 0 || !key.starts_with(MARK))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Match {
    Exact,
    Prefix,
}

#[derive(Clone)]
pub struct Kv {
    tables: Arc<Mutex<Tables>>,
    journal: Journal,
    events: Arc<Events>,
}

struct Tables {
    durable: BTreeMap<Bytes, Bytes>,
    /// The newest value of each key with writes on their way to the store, and how many those are.
    unstored: BTreeMap<Bytes, (Option<Bytes>, usize)>,
    /// Of the newest values.
    budget: Budget,
}

impl Kv {
    pub fn new(durable: BTreeMap<Bytes, Bytes>, max_bytes: usize, journal: Journal, events: Arc<Events>) -> Self {
        let mut budget = Budget::new("kv", MAX_KEYS, max_bytes);
        durable.iter().for_each(|(key, value)| budget.add(cost(key, value)));
        Self { tables: Arc::new(Mutex::new(Tables { durable, unstored: BTreeMap::new(), budget })), journal, events }
    }

    pub fn get(&self, key: &Key) -> Option<Bytes> {
        self.tables.lock().durable.get(&key.stored).cloned()
    }

    pub fn keys(&self, prefix: &Key) -> Vec<Bytes> {
        prefix.entries(&self.tables.lock().durable).map(|(key, _)| key.slice(prefix.namespace_len..)).collect()
    }

    /// Returns whether the key was new.
    pub async fn put(&self, key: Key, value: Bytes, overwrite: bool) -> Result<Result<bool, Full>, Status> {
        self.journal.admit(value.len()).await?;
        let (added, durable) = self.change(|tables| {
            let old = tables.newest(&key.stored).map(|old| cost(&key.stored, old));
            if old.is_some() && !overwrite {
                return (Ok(false), Vec::new());
            }
            match tables.room_to_replace(old, cost(&key.stored, &value)) {
                Ok(()) => (Ok(old.is_none()), vec![Write::put(KV, key.stored, value)]),
                Err(full) => (Err(full), Vec::new()),
            }
        });
        if !overwrite {
            // Told to try again, the caller would find its own write, and take it for another's.
            return durable.await.map(|()| added).map_err(|_| rpc::unavailable("the GCS is stopping"));
        }
        self.journal.wait(durable).await.map(|()| added)
    }

    /// Returns how many keys went.
    pub async fn delete(&self, key: &Key, matching: Match) -> Result<usize, Status> {
        self.journal.admit_deletion().await?;
        let (count, durable) = self.change(|tables| tables.deletions(key, matching));
        self.journal.wait(durable).await.map(|()| count)
    }

    /// For cleaning up, where nobody waits for the outcome.
    pub fn discard(&self, key: &Key, matching: Match) {
        self.change(|tables| tables.deletions(key, matching));
    }

    pub fn budget(&self) -> Budget {
        self.tables.lock().budget
    }

    /// Even a change that writes nothing must wait its turn: what it decided may rest on an unstored write.
    fn change<T>(&self, decide: impl FnOnce(&Tables) -> (T, Vec<Write>)) -> (T, oneshot::Receiver<()>) {
        let (done, durable) = oneshot::channel();
        let mut tables = self.tables.lock();
        let (result, writes) = decide(&tables);
        writes.iter().for_each(|write| tables.account(write));
        if writes.is_empty() || !self.journal.is_durable() {
            writes.into_iter().for_each(|write| tables.reveal(write, &self.events));
            self.journal.submit(Vec::new(), move || _ = done.send(()));
            return (result, durable);
        }
        for Write { key, value, .. } in &writes {
            let (newest, count) = tables.unstored.entry(key.clone()).or_default();
            *newest = value.clone();
            *count += 1;
        }
        let shared = self.tables.clone();
        let events = self.events.clone();
        self.journal.submit(writes.clone(), move || {
            let mut tables = shared.lock();
            writes.into_iter().for_each(|write| tables.reveal(write, &events));
            let _ = done.send(());
        });
        (result, durable)
    }
}

impl Tables {
    fn newest(&self, key: &Bytes) -> Option<&Bytes> {
        self.unstored.get(key).map_or_else(|| self.durable.get(key), |(value, _)| value.as_ref())
    }

    fn deletions(&self, key: &Key, matching: Match) -> (usize, Vec<Write>) {
        let mut keys = match matching {
            Match::Exact => vec![&key.stored],
            Match::Prefix => {
                let unstored = key.entries(&self.unstored).map(|(key, _)| key);
                let new = unstored.filter(|key| !self.durable.contains_key(*key));
                key.entries(&self.durable).map(|(key, _)| key).chain(new).collect()
            }
        };
        keys.retain(|key| self.newest(key).is_some());
        (keys.len(), keys.into_iter().map(|key| Write::delete(KV, key.clone())).collect())
    }

    /// A value may always shrink, even in a KV that is past a limit that has since been lowered.
    fn room_to_replace(&self, old: Option<usize>, new: usize) -> Result<(), Full> {
        let mut without = self.budget;
        match old {
            Some(old) if new <= old => return Ok(()),
            Some(old) => without.remove(old),
            None => {}
        }
        without.check_fits(new).map_err(|_| Full(self.budget))
    }

    fn account(&mut self, Write { key, value, .. }: &Write) {
        if let Some(old) = self.newest(key).map(|old| cost(key, old)) {
            self.budget.remove(old);
        }
        if let Some(new) = value {
            self.budget.add(cost(key, new));
        }
    }

    fn reveal(&mut self, Write { key, value, .. }: Write, events: &Events) {
        match self.unstored.get_mut(&key) {
            Some((_, 1)) => drop(self.unstored.remove(&key)),
            Some((_, count)) => *count -= 1,
            None => {}
        }
        if !key.starts_with(MARK) {
            events.publish(Change::Key(KeyChange { key: key.clone(), deleted: value.is_none() }));
        }
        match value {
            Some(value) => self.durable.insert(key, value),
            None => self.durable.remove(&key),
        };
    }
}

fn cost(key: &Bytes, value: &Bytes) -> usize {
    key.len() + value.len() + ENTRY_OVERHEAD
}
