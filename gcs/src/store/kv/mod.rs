//! The key-value store. It is held in memory, apart from the state machines, and readers see only what is durable.

mod receipts;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use imbl::OrdMap;
use muster_common::{Invalid, require, rpc};
use muster_proto::v1::event::Change;
use muster_proto::v1::{CallId, KeyChange};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tonic::Status;

use self::receipts::Receipts;
use crate::budget::{Budget, Full};
use crate::store::events::{Announcement, Events};
use crate::store::{Format, Journal, KV, Write};

/// Keys outside the default namespace are stored as `@namespace_<namespace>:<key>`, which is Ray's layout.
const MARK: &[u8] = b"@namespace_";
/// The least key that is greater than all that start with [`MARK`].
const AFTER_MARK: &[u8] = b"@namespace`";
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

    /// The stored keys in `map` that have this prefix, from the key `first` of its namespace on.
    fn matches<'a, V>(
        &'a self,
        map: &'a OrdMap<Bytes, V>,
        first: &[u8],
    ) -> impl Iterator<Item = &'a Bytes> + use<'a, V> {
        let start = Bytes::from([&self.stored[..self.namespace_len], first].concat()).max(self.stored.clone());
        // The default namespace lies on both sides of the others.
        let is_default = self.namespace_len == 0;
        let resume = if is_default { start.clone().max(Bytes::from_static(AFTER_MARK)) } else { start.clone() };
        let before = map.range(start..).take_while(move |(key, _)| is_default && &key[..] < MARK);
        before.chain(map.range(resume..)).map(|(key, _)| key).take_while(|key| key.starts_with(&self.stored))
    }
}

/// The KV at one moment. Reading it holds up nobody.
pub struct KvSnapshot(OrdMap<Bytes, Bytes>);

impl KvSnapshot {
    /// In order and without their namespace, from `first` on.
    pub fn keys<'a>(&'a self, prefix: &'a Key, first: &[u8]) -> impl Iterator<Item = Bytes> + use<'a> {
        prefix.matches(&self.0, first).map(|key| key.slice(prefix.namespace_len..))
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
    durable: OrdMap<Bytes, Bytes>,
    unstored: OrdMap<Bytes, Unstored>,
    /// Of the newest values.
    budget: Budget,
    receipts: Receipts,
}

/// A key's writes that are on their way to the store.
#[derive(Clone, Default)]
struct Unstored {
    newest: Option<Bytes>,
    writes: usize,
}

impl Kv {
    pub fn new(durable: BTreeMap<Bytes, Bytes>, max_bytes: usize, journal: Journal, events: Arc<Events>) -> Self {
        let mut budget = Budget::new("kv", MAX_KEYS, max_bytes);
        durable.iter().for_each(|(key, value)| budget.add(cost(key, value)));
        let tables = Tables {
            durable: durable.into_iter().collect(),
            unstored: OrdMap::new(),
            budget,
            receipts: Receipts::default(),
        };
        Self { tables: Arc::new(Mutex::new(tables)), journal, events }
    }

    pub fn with_receipts(self, rows: BTreeMap<Bytes, Bytes>) -> anyhow::Result<Self> {
        self.tables.lock().receipts = Receipts::restore(rows)?;
        Ok(self)
    }

    pub fn get(&self, key: &Key) -> Option<Bytes> {
        self.tables.lock().durable.get(&key.stored).cloned()
    }

    pub fn keys(&self, prefix: &Key) -> Vec<Bytes> {
        self.snapshot().keys(prefix, b"").collect()
    }

    pub fn snapshot(&self) -> KvSnapshot {
        KvSnapshot(self.tables.lock().durable.clone())
    }

    /// Returns whether the key was new.
    pub async fn put(&self, key: Key, value: Bytes, overwrite: bool) -> Result<Result<bool, Full>, Status> {
        self.put_once(key, value, overwrite, None).await
    }

    /// Like [`Kv::put`]. A repeat of the `call` changes nothing.
    pub async fn put_once(
        &self,
        key: Key,
        value: Bytes,
        overwrite: bool,
        call: Option<&CallId>,
    ) -> Result<Result<bool, Full>, Status> {
        call.map(receipts::check).transpose()?;
        self.journal.admit(value.len()).await?;
        let (added, durable) = self.decide(call, |tables| {
            let old = tables.newest(&key.stored).map(|old| cost(&key.stored, old));
            if old.is_some() && !overwrite {
                return Ok((0, Vec::new()));
            }
            tables.check_replacement(old, cost(&key.stored, &value))?;
            Ok((old.is_none().into(), vec![Write::put(KV, key.stored, value)]))
        });
        let added = added.map(|count| count > 0);
        if !overwrite && call.is_none() {
            // Told to try again, the caller would find its own write, and take it for another's.
            return durable.await.map(|()| added).map_err(|_| rpc::unavailable("the GCS is stopping"));
        }
        self.journal.wait(durable).await.map(|()| added)
    }

    /// Returns how many keys went.
    pub async fn delete(&self, key: &Key, matching: Match) -> Result<usize, Status> {
        self.delete_once(key, matching, None).await
    }

    /// Like [`Kv::delete`]. A repeat of the `call` changes nothing.
    pub async fn delete_once(&self, key: &Key, matching: Match, call: Option<&CallId>) -> Result<usize, Status> {
        call.map(receipts::check).transpose()?;
        self.journal.admit_deletion().await?;
        let (count, durable) = self.decide(call, |tables| {
            let deletions = tables.deletions(key, matching);
            Ok((deletions.len() as u64, deletions))
        });
        self.journal.wait(durable).await?;
        Ok(count? as usize)
    }

    /// For the GCS's own keys, where nobody waits for the outcome.
    pub fn set(&self, key: Key, value: Bytes) -> Result<(), Full> {
        let tables = &mut *self.tables.lock();
        tables.check_replacement(
            tables.newest(&key.stored).map(|old| cost(&key.stored, old)),
            cost(&key.stored, &value),
        )?;
        self.submit(tables, vec![Write::put(KV, key.stored, value)], Vec::new());
        Ok(())
    }

    /// For cleaning up, where nobody waits for the outcome.
    pub fn discard(&self, key: &Key, matching: Match) {
        let tables = &mut *self.tables.lock();
        let deletions = tables.deletions(key, matching);
        self.submit(tables, deletions, Vec::new());
    }

    pub fn budget(&self) -> Budget {
        self.tables.lock().budget
    }

    /// Submits the writes that `change` returns with its outcome, unless the `call` has had its outcome already.
    fn decide(
        &self,
        call: Option<&CallId>,
        change: impl FnOnce(&Tables) -> Result<(u64, Vec<Write>), Full>,
    ) -> (Result<u64, Full>, oneshot::Receiver<()>) {
        let tables = &mut *self.tables.lock();
        let (outcome, writes, mut receipt) = match call.and_then(|call| tables.receipts.outcome_of(call)) {
            Some(first) => (Ok(first), Vec::new(), Vec::new()),
            None => match change(tables) {
                Ok((outcome, writes)) => {
                    (Ok(outcome), writes, call.map(|call| tables.receipts.add(call, outcome)).unwrap_or_default())
                }
                Err(full) => (Err(full), Vec::new(), Vec::new()),
            },
        };
        receipt.retain(|_| self.journal.is_durable() && self.journal.format() >= Format::V3);
        (outcome, self.submit(tables, writes, receipt))
    }

    /// Submits what was decided under the lock that the caller holds. Even a change that writes nothing waits its turn:
    /// what it decided may rest on an unstored write.
    fn submit(&self, tables: &mut Tables, writes: Vec<Write>, receipt: Vec<Write>) -> oneshot::Receiver<()> {
        let (done, durable) = oneshot::channel();
        writes.iter().for_each(|write| tables.account(write));
        let changes = Vec::from_iter(writes.iter().filter_map(announcement));
        if writes.is_empty() || !self.journal.is_durable() {
            writes.into_iter().for_each(|write| tables.reveal(write));
            self.events.publish(changes);
            self.journal.submit(receipt, move || _ = done.send(()));
            return durable;
        }
        for Write { key, value, .. } in &writes {
            let unstored = tables.unstored.entry(key.clone()).or_default();
            unstored.newest = value.clone();
            unstored.writes += 1;
        }
        let shared = self.tables.clone();
        let events = self.events.clone();
        self.journal.submit_announcing(writes.iter().cloned().chain(receipt).collect(), changes, move |changes| {
            let mut tables = shared.lock();
            writes.into_iter().for_each(|write| tables.reveal(write));
            events.publish(changes);
            let _ = done.send(());
        });
        durable
    }
}

impl Tables {
    fn newest(&self, key: &Bytes) -> Option<&Bytes> {
        self.unstored.get(key).map_or_else(|| self.durable.get(key), |unstored| unstored.newest.as_ref())
    }

    fn deletions(&self, key: &Key, matching: Match) -> Vec<Write> {
        let mut keys = match matching {
            Match::Exact => vec![&key.stored],
            Match::Prefix => {
                let new = key.matches(&self.unstored, b"").filter(|key| !self.durable.contains_key(*key));
                key.matches(&self.durable, b"").chain(new).collect()
            }
        };
        keys.retain(|key| self.newest(key).is_some());
        keys.into_iter().map(|key| Write::delete(KV, key.clone())).collect()
    }

    /// A value may always shrink, even in a KV that is past a limit that has since been lowered.
    fn check_replacement(&self, old: Option<usize>, new: usize) -> Result<(), Full> {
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

    fn reveal(&mut self, Write { key, value, .. }: Write) {
        match self.unstored.get_mut(&key) {
            Some(Unstored { writes: 1, .. }) => drop(self.unstored.remove(&key)),
            Some(Unstored { writes, .. }) => *writes -= 1,
            None => {}
        }
        match value {
            Some(value) => self.durable.insert(key, value),
            None => self.durable.remove(&key),
        };
    }
}

/// Only the default namespace is watched.
fn announcement(Write { key, value, .. }: &Write) -> Option<Announcement> {
    (!key.starts_with(MARK)).then(|| Change::Key(KeyChange { key: key.clone(), deleted: value.is_none() }).into())
}

fn cost(key: &Bytes, value: &Bytes) -> usize {
    key.len() + value.len() + ENTRY_OVERHEAD
}
