//! Tables that are too large to load, and so are read where they are stored, a range at a time.

use std::cmp::Ordering;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytes::Bytes;
use imbl::OrdMap;
use itertools::{Either, EitherOrBoth, Itertools};

use super::{Table, Write, is_cold};

pub type Keys = (Bound<Bytes>, Bound<Bytes>);
pub type Scanned = anyhow::Result<(Bytes, Bytes)>;

/// A store's own copy of the cold tables, which may lack its newest writes.
pub trait ColdBase: Send + Sync {
    fn scan(&self, table: Table, keys: &Keys) -> anyhow::Result<Box<dyn DoubleEndedIterator<Item = Scanned>>>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Ascending,
    Descending,
}

impl Direction {
    /// Turns the order of two keys into the order in which they are met.
    pub fn order(self, of_keys: Ordering) -> Ordering {
        if self == Self::Ascending { of_keys } else { of_keys.reverse() }
    }
}

/// All that was durable when this was cloned, and perhaps what has become so since. Reading it may wait for the disk.
#[derive(Clone, Default)]
pub struct Cold {
    /// `None` if the store cannot be read in ranges, so that every row is in `recent`.
    base: Option<Arc<dyn ColdBase>>,
    /// By table, what the base may lack. `None` is a deletion.
    recent: OrdMap<String, OrdMap<Bytes, Option<Bytes>>>,
}

impl Cold {
    pub(super) fn on(base: Option<Arc<dyn ColdBase>>) -> Self {
        Self { base, recent: OrdMap::new() }
    }

    pub(super) fn has_base(&self) -> bool {
        self.base.is_some()
    }

    /// Passes over writes to other tables.
    pub(super) fn apply(&mut self, writes: &[Write]) {
        for Write { table, key, value } in writes.iter().filter(|write| is_cold(&write.table)) {
            let rows = self.recent.entry(table.to_string()).or_default();
            if value.is_some() || self.base.is_some() {
                rows.insert(key.clone(), value.clone());
            } else {
                rows.remove(key);
            }
        }
    }

    pub(super) fn on_base_caught_up(&mut self) {
        self.recent.clear();
    }

    pub fn get(&self, table: Table, key: impl Into<Bytes>) -> anyhow::Result<Option<Bytes>> {
        let key = key.into();
        let row = self.scan(table, key.clone()..=key, Direction::Ascending)?.next().transpose()?;
        Ok(row.map(|(_, value)| value))
    }

    pub fn scan<K: RangeBounds<Bytes>>(
        &self,
        table: Table,
        keys: K,
        direction: Direction,
    ) -> anyhow::Result<impl Iterator<Item = Scanned> + use<'_, K>> {
        let keys: Keys = (keys.start_bound().cloned(), keys.end_bound().cloned());
        let base = self.base.as_ref().map(|base| base.scan(table, &keys)).transpose()?;
        let recent = self.recent.get(table).map(|rows| rows.range(keys));
        let base = in_direction(base.into_iter().flatten(), direction);
        let recent = in_direction(recent.into_iter().flatten(), direction);
        let merged = base.merge_join_by(recent, move |stored, (key, _)| {
            stored.as_ref().map_or(Ordering::Less, |(stored, _)| direction.order(stored.cmp(key)))
        });
        Ok(merged.filter_map(|row| match row {
            EitherOrBoth::Left(stored) => Some(stored),
            EitherOrBoth::Right((key, value)) | EitherOrBoth::Both(_, (key, value)) => {
                value.clone().map(|value| Ok((key.clone(), value)))
            }
        }))
    }
}

pub fn in_direction<I: DoubleEndedIterator>(rows: I, direction: Direction) -> impl Iterator<Item = I::Item> {
    match direction {
        Direction::Ascending => Either::Left(rows),
        Direction::Descending => Either::Right(rows.rev()),
    }
}
