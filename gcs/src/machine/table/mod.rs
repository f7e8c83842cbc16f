//! A stored table: its live rows, the history of those that have ended, the limits on both, and their names.
//!
//! Every way of changing a row marks it, and [`Table::flush`] writes each marked row once, so no change can miss the
//! store. The maps share their structure, so a copy of the [`Rows`] costs nothing and never changes.

use std::collections::BTreeSet;
use std::fmt::{Debug, Display};
use std::ops::{Deref, RangeBounds, RangeInclusive};
use std::sync::Arc;

use bytes::Bytes;
use imbl::{OrdMap, OrdSet};
use muster_common::id::Id;

use super::Writes;
use crate::budget::Budget;
use crate::store;

pub trait Key: Ord + Copy + Debug + Display + AsRef<[u8]> {
    const ALL: RangeInclusive<Self>;

    fn starting_with(hex: &str) -> Option<RangeInclusive<Self>>;
}

impl<const LEN: usize, const KIND: char> Key for Id<LEN, KIND> {
    const ALL: RangeInclusive<Self> = Self::MIN..=Self::NIL;

    fn starting_with(hex: &str) -> Option<RangeInclusive<Self>> {
        Self::starting_with(hex)
    }
}

pub trait Row: Clone {
    /// The form in which it is stored.
    fn encode(&self) -> Bytes;

    /// An estimate of the memory that it holds.
    fn bytes(&self) -> usize;

    /// Its name, which may be empty, and a number that is higher for newer rows. Neither changes while it is live.
    fn name(&self) -> (&str, u64) {
        ("", 0)
    }
}

/// A record that is seldom read, and so kept encoded.
impl Row for Bytes {
    fn encode(&self) -> Bytes {
        self.clone()
    }

    fn bytes(&self) -> usize {
        self.len()
    }
}

/// The contents of a table. `V` is a live row, and `H` what history keeps of one.
#[derive(Clone)]
pub struct Rows<K: Key, V, H = V> {
    /// Each with the bytes that the budget counts for it.
    live: OrdMap<K, (Arc<V>, usize)>,
    /// Each with its rank. When history is full, the lowest ranks go.
    ended: OrdMap<K, (Arc<H>, u64)>,
    names: OrdSet<Name<K>>,
    pub budget: Budget,
    pub history: Budget,
    /// How many have made way for others since the start.
    crowded_out: usize,
}

/// In order, a name's ended rows come before its live ones, and older before newer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Name<K> {
    text: Arc<str>,
    is_live: bool,
    number: u64,
    key: K,
}

impl<K> Name<K> {
    fn of(key: K, row: &impl Row, is_live: bool) -> Option<Self> {
        let (text, number) = row.name();
        (!text.is_empty()).then(|| Self { text: text.into(), is_live, number, key })
    }
}

/// What a user's word for a row turns out to mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Found<K> {
    One(K),
    /// Two of the live rows that have that name.
    SharedName(K, K),
    /// Two of the rows whose ids start so.
    SharedPrefix(K, K),
    Nothing,
}

impl<K: Key, V: Row, H: Row> Rows<K, V, H> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.live.get(key).map(|(row, _)| &**row)
    }

    pub fn get_ended(&self, key: &K) -> Option<&H> {
        self.ended.get(key).map(|(row, _)| &**row)
    }

    /// Live or ended.
    pub fn knows(&self, key: &K) -> bool {
        self.live.contains_key(key) || self.ended.contains_key(key)
    }

    /// How many rows it has, live or ended.
    pub fn remembered(&self) -> usize {
        self.live.len() + self.ended.len()
    }

    pub fn live(&self, keys: impl RangeBounds<K>) -> impl Iterator<Item = (&K, &V)> {
        self.live.range(keys).map(|(key, (row, _))| (key, &**row))
    }

    pub fn ended(&self, keys: impl RangeBounds<K>) -> impl Iterator<Item = (&K, &H)> {
        self.ended.range(keys).map(|(key, (row, _))| (key, &**row))
    }

    /// Those in history, and those that it has had no room for.
    pub fn ever_ended(&self) -> usize {
        self.history.entries + self.crowded_out
    }

    pub fn budgets(&self) -> [Budget; 2] {
        [self.budget, self.history]
    }

    /// The live rows of this name, or the ended ones, newest first.
    pub fn named(&self, name: &str, is_live: bool) -> impl Iterator<Item = K> + use<'_, K, V, H> {
        let bound = |number, key: &K| Name { text: name.into(), is_live, number, key: *key };
        self.names.range(bound(0, K::ALL.start())..=bound(u64::MAX, K::ALL.end())).rev().map(|name| name.key)
    }

    /// The row with this whole id, or else with this name, or else whose id starts so. A name means the one live row
    /// that has it, and the newest once all have ended.
    pub fn find(&self, reference: &str) -> Found<K> {
        let ids = K::starting_with(reference);
        if let Some(ids) = &ids
            && ids.start() == ids.end()
            && self.knows(ids.start())
        {
            return Found::One(*ids.start());
        }
        let mut live = self.named(reference, true);
        match (live.next(), live.next()) {
            (Some(newer), Some(older)) => return Found::SharedName(older, newer),
            (Some(only), None) => return Found::One(only),
            (None, _) => {}
        }
        if let Some(newest) = self.named(reference, false).next() {
            return Found::One(newest);
        }
        let Some(ids) = ids else { return Found::Nothing };
        let mut matches = self.live(ids.clone()).map(|(key, _)| *key).chain(self.ended(ids).map(|(key, _)| *key));
        match (matches.next(), matches.next()) {
            (Some(first), Some(second)) => Found::SharedPrefix(first, second),
            (Some(only), None) => Found::One(only),
            (None, _) => Found::Nothing,
        }
    }
}

impl<K: Key, V: Row> Rows<K, V> {
    /// Live or ended.
    pub fn get_any(&self, key: &K) -> Option<&V> {
        self.get(key).or_else(|| self.get_ended(key))
    }

    /// The live rows, and then the ended ones.
    pub fn all(&self) -> impl Iterator<Item = &V> {
        self.live(..).chain(self.ended(..)).map(|(_, row)| row)
    }
}

/// It reads as its [`Rows`].
pub struct Table<K: Key, V, H = V> {
    rows: Rows<K, V, H>,
    /// `None` if its rows are stored by other means.
    stored_in: Option<store::Table>,
    by_rank: BTreeSet<(u64, K)>,
    /// Changed since the last flush.
    dirty: BTreeSet<K>,
}

impl<K: Key, V, H> Deref for Table<K, V, H> {
    type Target = Rows<K, V, H>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

impl<K: Key, V, H> AsRef<Rows<K, V, H>> for Table<K, V, H> {
    fn as_ref(&self) -> &Rows<K, V, H> {
        self
    }
}

impl<K: Key, V, H> AsRef<Self> for Rows<K, V, H> {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl<K: Key, V: Row, H: Row> Table<K, V, H> {
    pub fn new(stored_in: Option<store::Table>, budget: Budget, history: Budget) -> Self {
        let rows =
            Rows { live: OrdMap::new(), ended: OrdMap::new(), names: OrdSet::new(), budget, history, crowded_out: 0 };
        Self { rows, stored_in, by_rank: BTreeSet::new(), dirty: BTreeSet::new() }
    }

    pub fn snapshot(&self) -> Rows<K, V, H> {
        self.rows.clone()
    }

    /// Replaces any row of that key. A caller that may refuse asks the `budget` first.
    pub fn insert(&mut self, key: K, row: V) {
        self.load(key, row);
        self.dirty.insert(key);
    }

    /// Takes back a live row from the store. Limits do not apply: it was admitted once.
    pub fn load(&mut self, key: K, row: V) {
        self.unlink(&key);
        let bytes = row.bytes();
        self.rows.budget.add(bytes);
        self.rows.names.extend(Name::of(key, &row, true));
        self.rows.live.insert(key, (Arc::new(row), bytes));
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let (row, _) = self.rows.live.get_mut(key)?;
        self.dirty.insert(*key);
        Some(Arc::make_mut(row))
    }

    /// For changing only what [`Row::encode`] leaves out.
    pub fn get_mut_unstored(&mut self, key: &K) -> Option<&mut V> {
        self.rows.live.get_mut(key).map(|(row, _)| Arc::make_mut(row))
    }

    /// Takes a live row out. It is deleted from the store, unless [`Table::archive`] follows.
    pub fn remove(&mut self, key: &K) -> Option<V> {
        let row = self.unlink_live(key)?;
        self.dirty.insert(*key);
        Some(Arc::unwrap_or_clone(row))
    }

    /// Puts a row in history, in place of any of that key. Returns the rows that are forgotten to make room.
    pub fn archive(&mut self, key: K, row: H, rank: u64) -> Vec<(K, Arc<H>)> {
        self.dirty.insert(key);
        self.load_ended(key, row, rank)
    }

    /// Like [`Table::archive`], for a row that comes from the store.
    pub fn load_ended(&mut self, key: K, row: H, rank: u64) -> Vec<(K, Arc<H>)> {
        self.unlink(&key);
        self.rows.history.add(Self::history_bytes(&row));
        self.rows.names.extend(Name::of(key, &row, false));
        self.rows.ended.insert(key, (Arc::new(row), rank));
        self.by_rank.insert((rank, key));

        let mut forgotten = Vec::new();
        while self.rows.history.is_exceeded()
            && let Some(&(_, lowest)) = self.by_rank.first()
        {
            self.rows.crowded_out += 1;
            forgotten.push((lowest, self.unlink_ended(&lowest).expect("a rank has a row")));
            self.dirty.insert(lowest);
        }
        forgotten
    }

    /// Takes a row out of history.
    pub fn forget(&mut self, key: &K) -> Option<Arc<H>> {
        let row = self.unlink_ended(key)?;
        self.dirty.insert(*key);
        Some(row)
    }

    /// Stores what has changed, and counts its new size.
    pub fn flush(&mut self, writes: &mut Writes) {
        for key in std::mem::take(&mut self.dirty) {
            if let Some((row, counted)) = self.rows.live.get_mut(&key) {
                let bytes = row.bytes();
                self.rows.budget.resize(std::mem::replace(counted, bytes), bytes);
            }
            let Some(table) = self.stored_in else { continue };
            match (self.rows.get(&key), self.rows.get_ended(&key)) {
                (Some(row), _) => writes.put(table, key, || row.encode()),
                (_, Some(row)) => writes.put(table, key, || row.encode()),
                (None, None) => writes.delete(table, key),
            }
        }
    }

    pub fn check_invariants(&self) {
        let Rows { live, ended, names, budget, history, .. } = &self.rows;
        assert_eq!((budget.entries, budget.bytes), (live.len(), live.values().map(|(_, bytes)| bytes).sum()));
        let history_bytes = self.ended(..).map(|(_, row)| Self::history_bytes(row)).sum();
        assert_eq!((history.entries, history.bytes), (ended.len(), history_bytes));
        assert_eq!(self.by_rank, ended.iter().map(|(key, (_, rank))| (*rank, *key)).collect());
        assert!(live.keys().all(|key| !ended.contains_key(key)));
        let live_names = self.live(..).filter_map(|(key, row)| Name::of(*key, row, true));
        let ended_names = self.ended(..).filter_map(|(key, row)| Name::of(*key, row, false));
        assert_eq!(*names, live_names.chain(ended_names).collect());
    }

    fn history_bytes(row: &H) -> usize {
        row.bytes() + size_of::<(K, H, u64, u64, K)>()
    }

    fn unlink(&mut self, key: &K) {
        self.unlink_live(key);
        self.unlink_ended(key);
    }

    fn unlink_live(&mut self, key: &K) -> Option<Arc<V>> {
        // Looked for first, since even a removal that finds nothing copies the path that a snapshot shares.
        self.rows.live.get(key)?;
        let (row, bytes) = self.rows.live.remove(key)?;
        self.rows.budget.remove(bytes);
        if let Some(name) = Name::of(*key, &*row, true) {
            self.rows.names.remove(&name);
        }
        Some(row)
    }

    fn unlink_ended(&mut self, key: &K) -> Option<Arc<H>> {
        self.rows.ended.get(key)?;
        let (row, rank) = self.rows.ended.remove(key)?;
        self.rows.history.remove(Self::history_bytes(&row));
        self.by_rank.remove(&(rank, *key));
        if let Some(name) = Name::of(*key, &*row, false) {
            self.rows.names.remove(&name);
        }
        Some(row)
    }
}

#[cfg(test)]
mod tests;
