//! History: what has ended, and is remembered for as long as there is room.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;

use crate::machine::Budget;

/// When it is full, the entries of lowest rank go.
pub struct Archive<K, V, Rank = u64> {
    entries: BTreeMap<K, (V, Rank, usize)>,
    order: BTreeSet<(Rank, K)>,
    pub budget: Budget,
}

impl<K: Ord + Copy, V, Rank: Ord + Copy> Archive<K, V, Rank> {
    pub fn new(budget: Budget) -> Self {
        Self { entries: BTreeMap::new(), order: BTreeSet::new(), budget }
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

    pub fn contains(&self, key: &K) -> bool {
        self.entries.contains_key(key)
    }

    pub fn range(&self, keys: impl RangeBounds<K>) -> impl Iterator<Item = (&K, &V)> {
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
