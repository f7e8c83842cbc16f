//! The accounting behind "nothing grows without a limit".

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

    pub fn check_fits(&self, bytes: usize) -> Result<(), Full> {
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
        let bytes = text::size(bytes as u64);
        let max_bytes = text::size(max_bytes as u64);
        write!(f, "the GCS's table `{name}` is full, at {entries} of {max_entries} entries and {bytes} of {max_bytes}")
    }
}

impl From<Full> for tonic::Status {
    fn from(full: Full) -> Self {
        Self::resource_exhausted(format!("{full}: free some, or see docs/limits.md"))
    }
}
