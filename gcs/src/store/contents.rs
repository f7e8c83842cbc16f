//! What goes into a store, and what comes out.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::Context;
use bytes::Bytes;

use super::Table;
use super::cold::is_cold;

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub table: Cow<'static, str>,
    pub key: Bytes,
    /// `None` deletes.
    pub value: Option<Bytes>,
}

impl Write {
    pub fn put(table: Table, key: impl Into<Bytes>, value: impl Into<Bytes>) -> Self {
        Self { table: table.into(), key: key.into(), value: Some(value.into()) }
    }

    pub fn delete(table: Table, key: impl Into<Bytes>) -> Self {
        Self { table: table.into(), key: key.into(), value: None }
    }

    pub(super) fn bytes(&self) -> usize {
        self.key.len() + self.value.as_ref().map_or(0, Bytes::len)
    }
}

/// Everything in a store.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents(pub(super) BTreeMap<String, BTreeMap<Bytes, Bytes>>);

impl Contents {
    pub fn apply(&mut self, write: Write) {
        let table = self.0.entry(write.table.into_owned()).or_default();
        match write.value {
            Some(value) => table.insert(write.key, value),
            None => table.remove(&write.key),
        };
    }

    pub fn get(&self, table: Table, key: impl AsRef<[u8]>) -> Option<&Bytes> {
        self.0.get(table)?.get(key.as_ref())
    }

    pub fn text(&self, table: Table, key: &str) -> Option<&str> {
        str::from_utf8(self.get(table, key)?).ok()
    }

    pub fn take(&mut self, table: Table) -> BTreeMap<Bytes, Bytes> {
        self.0.remove(table).unwrap_or_default()
    }

    pub(super) fn take_cold(&mut self) -> Self {
        Self(self.0.extract_if(.., |table, _| is_cold(table)).collect())
    }

    /// Fails on a record that cannot be read, rather than start without it.
    pub fn take_records<M: prost::Message + Default>(&mut self, table: Table) -> anyhow::Result<Vec<M>> {
        let records = self.take(table).into_values().map(M::decode);
        records.collect::<Result<_, _>>().with_context(|| format!("the store's table {table} is damaged"))
    }

    pub fn rows(&self) -> usize {
        self.0.values().map(BTreeMap::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.rows() == 0
    }

    pub(super) fn into_writes(self) -> impl Iterator<Item = Write> {
        self.0.into_iter().flat_map(|(table, rows)| {
            rows.into_iter().map(move |(key, value)| Write { table: table.clone().into(), key, value: Some(value) })
        })
    }
}

impl FromIterator<Write> for Contents {
    fn from_iter<I: IntoIterator<Item = Write>>(writes: I) -> Self {
        let mut contents = Self::default();
        writes.into_iter().for_each(|write| contents.apply(write));
        contents
    }
}
