//! A map that stays within a budget by dropping its entries of lowest rank. Nothing in it is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;

use muster_gcs::budget::Budget;

pub struct RankedCache<K, V, Rank = u64> {
    entries: BTreeMap<K, Entry<V, Rank>>,
    by_rank: BTreeSet<(Rank, K)>,
    pub budget: Budget,
}

struct Entry<V, Rank> {
    value: V,
    rank: Rank,
    bytes: usize,
}

impl<K: Ord + Copy, V, Rank: Ord + Copy> RankedCache<K, V, Rank> {
    pub fn new(budget: Budget) -> Self {
        Self { entries: BTreeMap::new(), by_rank: BTreeSet::new(), budget }
    }

    /// `heap_bytes` is what the value holds beyond its own size. Returns the entries that had to go.
    pub fn insert(&mut self, key: K, value: V, rank: Rank, heap_bytes: usize) -> Vec<(K, V)> {
        self.remove(&key);
        let bytes = heap_bytes + size_of::<(K, Entry<V, Rank>)>() + size_of::<(Rank, K)>();
        self.entries.insert(key, Entry { value, rank, bytes });
        self.by_rank.insert((rank, key));
        self.budget.add(bytes);
        let mut evicted = Vec::new();
        while self.budget.is_exceeded()
            && let Some(&(_, lowest)) = self.by_rank.first()
        {
            evicted.push((lowest, self.remove(&lowest).expect("a rank has an entry")));
        }
        evicted
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let Entry { value, rank, bytes } = self.entries.remove(key)?;
        self.by_rank.remove(&(rank, *key));
        self.budget.remove(bytes);
        Some(value)
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    pub fn contains(&self, key: &K) -> bool {
        self.entries.contains_key(key)
    }

    pub fn range(&self, keys: impl RangeBounds<K>) -> impl Iterator<Item = (&K, &V)> {
        self.entries.range(keys).map(|(key, entry)| (key, &entry.value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_sheds_its_lowest_ranks_for_either_limit() {
        let mut cache = RankedCache::new(Budget::new("test", 2, 1000));
        assert_eq!(cache.insert('b', (), 2, 10), []);
        assert_eq!(cache.insert('a', (), 3, 10), []);
        assert_eq!(cache.insert('c', (), 4, 10), [('b', ())]);
        assert_eq!(cache.insert('d', (), 5, 960), [('a', ()), ('c', ())]);
        cache.remove(&'d');
        assert_eq!((cache.budget.entries, cache.budget.bytes), (0, 0));
    }
}
