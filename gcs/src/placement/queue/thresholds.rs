//! Numbers in order, each with a threshold, searched for the first whose threshold is met.

use std::collections::BTreeMap;

use muster_common::Quantity;

use super::Seq;

const BITS_PER_LEVEL: u32 = 4;
const LEVELS: u32 = Seq::BITS / BITS_PER_LEVEL;

/// A sparse tree. Level 0 has the thresholds, and each entry above has the least of the sixteen below it.
#[derive(Default)]
pub struct Thresholds(BTreeMap<(u32, Seq), Quantity>);

impl Thresholds {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` removes it.
    pub fn set(&mut self, seq: Seq, threshold: Option<Quantity>) {
        let (mut index, mut least) = (seq, threshold);
        for level in 0..LEVELS {
            let before = match least {
                Some(least) => self.0.insert((level, index), least),
                None => self.0.remove(&(level, index)),
            };
            if before == least {
                return;
            }
            index >>= BITS_PER_LEVEL;
            least = self.children(level, index).map(|(_, threshold)| threshold).min();
        }
    }

    /// The lowest number, from `from` on, whose threshold is at most `amount`.
    pub fn first_within(&self, amount: Quantity, from: Seq) -> Option<Seq> {
        // Most often the very first will do, which is far quicker to find.
        let ((_, first), threshold) = self.0.range((0, from)..(1, 0)).next()?;
        if *threshold <= amount { Some(*first) } else { self.search(LEVELS - 1, 0, amount, from) }
    }

    fn search(&self, level: u32, parent: Seq, amount: Quantity, from: Seq) -> Option<Seq> {
        let first = from >> (level * BITS_PER_LEVEL);
        let mut promising = self.children(level, parent).filter(|(index, least)| *index >= first && *least <= amount);
        promising
            .find_map(|(index, _)| if level == 0 { Some(index) } else { self.search(level - 1, index, amount, from) })
    }

    /// The entries of `level` that lie under `parent` of the level above.
    fn children(&self, level: u32, parent: Seq) -> impl Iterator<Item = (Seq, Quantity)> {
        let first = parent << BITS_PER_LEVEL;
        let last = first | ((1 << BITS_PER_LEVEL) - 1);
        self.0.range((level, first)..=(level, last)).map(|((_, index), threshold)| (*index, *threshold))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_scan_finds() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut seq = move || rng.u64(..40) << rng.choice([0, 3, 20, 58]).unwrap();
        let mut rng = fastrand::Rng::with_seed(2);
        let (mut tree, mut plain) = (Thresholds::default(), BTreeMap::new());
        for _ in 0..5000 {
            let (key, threshold) = (seq(), rng.bool().then(|| Quantity::whole(rng.u64(..50))));
            tree.set(key, threshold);
            plain.insert(key, threshold);
            let (from, amount) = (seq(), Quantity::whole(rng.u64(..10)));
            let scanned = plain.range(from..).find(|(_, threshold)| threshold.is_some_and(|needed| needed <= amount));
            assert_eq!(tree.first_within(amount, from), scanned.map(|(key, _)| *key));
        }
        plain.into_keys().for_each(|key| tree.set(key, None));
        assert!(tree.is_empty());
    }
}
