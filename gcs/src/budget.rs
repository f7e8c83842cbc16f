//! The accounting behind "nothing grows without a limit".

use std::collections::BTreeMap;

use muster_common::text;
use muster_proto::v1::TableUse;

pub const MIB: usize = 1 << 20;

/// What one table holds, against what it may.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub name: &'static str,
    pub entries: usize,
    pub bytes: usize,
    pub max_entries: usize,
    pub max_bytes: usize,
}

impl Budget {
    pub const fn new(name: &'static str, max_entries: usize, max_bytes: usize) -> Self {
        Self { name, entries: 0, bytes: 0, max_entries, max_bytes }
    }

    pub fn add(&mut self, bytes: usize) {
        self.entries += 1;
        self.bytes += bytes;
    }

    pub fn remove(&mut self, bytes: usize) {
        self.entries -= 1;
        self.bytes -= bytes;
    }

    pub fn resize(&mut self, from: usize, to: usize) {
        self.bytes = self.bytes + to - from;
    }

    pub fn is_exceeded(&self) -> bool {
        self.entries > self.max_entries || self.bytes > self.max_bytes
    }

    pub fn room_for(&self, bytes: usize) -> Result<(), Full> {
        if self.entries < self.max_entries && self.bytes + bytes <= self.max_bytes { Ok(()) } else { Err(Full(*self)) }
    }

    pub fn report(&self) -> TableUse {
        TableUse {
            name: self.name.into(),
            entries: self.entries as u64,
            bytes: self.bytes as u64,
            max_entries: self.max_entries as u64,
            max_bytes: self.max_bytes as u64,
        }
    }
}

/// A table of live state has no room for more.
#[derive(Debug)]
pub struct Full(pub Budget);

impl std::fmt::Display for Full {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Budget { name, entries, bytes, max_entries, max_bytes } = self.0;
        let (bytes, max_bytes) = (text::size(bytes as u64), text::size(max_bytes as u64));
        write!(f, "the GCS's table `{name}` is full, at {entries} of {max_entries} entries and {bytes} of {max_bytes}")
    }
}

impl From<Full> for tonic::Status {
    fn from(full: Full) -> Self {
        Self::resource_exhausted(format!("{full}: free some, or see docs/limits.md"))
    }
}

/// History: what has ended but is still remembered. When it is full, the entries of lowest rank go.
pub struct Archive<K, V, Rank = u64> {
    entries: BTreeMap<K, (V, Rank, usize)>,
    order: std::collections::BTreeSet<(Rank, K)>,
    pub budget: Budget,
}

impl<K: Ord + Copy, V, Rank: Ord + Copy> Archive<K, V, Rank> {
    pub fn new(budget: Budget) -> Self {
        Self { entries: BTreeMap::new(), order: Default::default(), budget }
    }

    /// Returns what had to go, which the caller must delete from the store and from its other tables.
    #[must_use]
    pub fn insert(&mut self, key: K, value: V, rank: Rank, bytes: usize) -> Vec<(K, V)> {
        self.remove(&key);
        let bytes = bytes + size_of::<(K, V, Rank, usize, Rank, K)>();
        self.entries.insert(key, (value, rank, bytes));
        self.order.insert((rank, key));
        self.budget.add(bytes);
        let mut evicted = Vec::new();
        while let Some(&(_, oldest)) = self.order.first().filter(|_| self.budget.is_exceeded()) {
            evicted.extend(self.remove(&oldest).map(|value| (oldest, value)));
        }
        evicted
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (value, rank, bytes) = self.entries.remove(key)?;
        self.order.remove(&(rank, *key));
        self.budget.remove(bytes);
        Some(value)
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key).map(|(value, ..)| value)
    }

    pub fn range(&self, keys: impl std::ops::RangeBounds<K>) -> impl Iterator<Item = (&K, &V)> {
        self.entries.range(keys).map(|(key, (value, ..))| (key, value))
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.range(..).map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_sheds_its_lowest_ranks_for_either_limit() {
        let mut archive = Archive::new(Budget::new("test", 2, 1000));
        assert_eq!(archive.insert('b', (), 2, 10), []);
        assert_eq!(archive.insert('a', (), 3, 10), []);
        assert_eq!(archive.insert('c', (), 4, 10), [('b', ())]);
        assert_eq!(archive.insert('d', (), 5, 960), [('a', ()), ('c', ())]);
        archive.remove(&'d');
        assert_eq!((archive.budget.entries, archive.budget.bytes), (0, 0));
    }
}
