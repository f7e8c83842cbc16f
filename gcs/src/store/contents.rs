//! What goes into a store, and what comes out.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::Context;
use bytes::Bytes;
use muster_proto::store::{Change, LoggedBatch};
use prost::Message;

use super::{Table, is_cold};
use crate::budget::MIB;

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub table: Cow<'static, str>,
    pub key: Bytes,
    /// `None` deletes.
    pub value: Option<Bytes>,
}

impl From<Write> for Change {
    fn from(Write { table, key, value }: Write) -> Self {
        Self { table: table.into(), key, value }
    }
}

impl Write {
    /// The writes of an encoded [`LoggedBatch`]. Only what makes up most of it is not copied, or one small value that is
    /// kept would keep all of it in memory.
    pub(super) fn decode_batch(batch: Bytes) -> anyhow::Result<impl Iterator<Item = Self>> {
        let shared_from = (batch.len() / 2).max(MIB);
        let own = move |bytes: Bytes| if bytes.len() > shared_from { bytes } else { Bytes::copy_from_slice(&bytes) };
        let changes = LoggedBatch::decode(batch)?.changes.into_iter();
        Ok(changes.map(move |it| Self { table: it.table.into(), key: own(it.key), value: it.value.map(own) }))
    }

    pub(super) fn batch_of(writes: &[Self]) -> LoggedBatch {
        LoggedBatch { changes: writes.iter().cloned().map(Change::from).collect() }
    }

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

    pub fn table(&self, table: Table) -> BTreeMap<Bytes, Bytes> {
        self.0.get(table).cloned().unwrap_or_default()
    }

    pub fn take(&mut self, table: Table) -> BTreeMap<Bytes, Bytes> {
        self.0.remove(table).unwrap_or_default()
    }

    pub(super) fn take_cold(&mut self) -> Self {
        Self(self.0.extract_if(.., |table, _| is_cold(table)).collect())
    }

    /// Fails on a record that cannot be read, rather than start without it.
    pub fn take_records<M: Message + Default>(&mut self, table: Table) -> anyhow::Result<Vec<M>> {
        let records = self.take(table).into_values().map(M::decode);
        records.collect::<Result<_, _>>().with_context(|| format!("the store's table {table} is damaged"))
    }

    pub fn rows(&self) -> usize {
        self.0.values().map(BTreeMap::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.rows() == 0
    }

    /// Stops at the first row that cannot be read.
    pub(super) fn read(rows: impl Iterator<Item = anyhow::Result<Write>>) -> anyhow::Result<Self> {
        rows.collect()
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
