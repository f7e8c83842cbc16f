//! What Redis should hold. It can restart empty, go back to a snapshot or evict a table, and is then filled from this.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::scripts::Size;
use crate::store::{Contents, JOB_COUNTER, Table, Write};

/// A clone shares its rows, so it costs next to nothing.
#[derive(Clone, Default)]
pub struct Mirror(BTreeMap<String, imbl::OrdMap<Bytes, Bytes>>);

impl Mirror {
    pub fn of(contents: Contents) -> Self {
        Self(contents.0.into_iter().map(|(table, rows)| (table, rows.into_iter().collect())).collect())
    }

    pub fn apply(&mut self, write: Write) {
        let rows = self.0.entry(write.table.into_owned()).or_default();
        match write.value {
            Some(value) => rows.insert(write.key, value),
            None => rows.remove(&write.key),
        };
    }

    /// Those with rows: Redis has no empty hash.
    pub fn tables(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, rows)| !rows.is_empty()).map(|(table, _)| table.as_str())
    }

    pub fn rows(&self, table: Table) -> impl Iterator<Item = Write> {
        self.0.get(table).into_iter().flatten().map(move |(key, value)| Write::put(table, key.clone(), value.clone()))
    }

    /// `key_of` names the key that holds a table.
    pub fn sizes(&self, key_of: impl Fn(&str) -> String) -> Vec<Size> {
        let size = |table| Size { key: key_of(table), is_hash: table != JOB_COUNTER, rows: self.0[table].len() };
        self.tables().map(size).collect()
    }

    pub fn into_writes(self) -> impl Iterator<Item = Write> {
        self.0.into_iter().flat_map(|(table, rows)| {
            rows.into_iter().map(move |(key, value)| Write { table: table.clone().into(), key, value: Some(value) })
        })
    }
}
