//! Which bytes of one stream are kept, and where. Offsets count every byte that the command ever wrote to it.

use std::collections::VecDeque;

use super::{CHUNK, SMALLEST_RING};

/// A file that grows to its limit, or until the disk is full, and then wraps over its oldest bytes.
#[derive(Clone, Copy, Default)]
pub struct Ring {
    /// The offset that was written first, at the file's beginning.
    pub base: u64,
    /// Raised before bytes are overwritten, so a reader can tell afterwards whether what it read was sound.
    pub start: u64,
    pub end: u64,
    pub size: u64,
    /// Once it has wrapped, its size is fixed.
    pub has_wrapped: bool,
}

impl Ring {
    pub fn empty_at(offset: u64) -> Self {
        Self { base: offset, start: offset, end: offset, size: 0, has_wrapped: false }
    }

    /// Where `offset` is in the file, and how many of `length` bytes lie before the file's end.
    pub fn locate(&self, offset: u64, length: u64) -> (u64, usize) {
        let position = (offset - self.base) % self.size;
        (position, length.min(self.size - position) as usize)
    }
}

/// The latest stretch that the disk would not take, in memory. It is older than whatever the ring holds.
pub struct Overflow {
    start: u64,
    bytes: VecDeque<u8>,
}

impl Overflow {
    pub fn starting_at(start: u64) -> Self {
        Self { start, bytes: VecDeque::new() }
    }

    pub fn end(&self) -> u64 {
        self.start + self.size()
    }

    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Keeps the last [`SMALLEST_RING`] bytes, and all from the offset `needed_from`.
    pub fn push(&mut self, data: &[u8], needed_from: u64) {
        self.bytes.extend(data);
        let start = self.end().saturating_sub(SMALLEST_RING).min(needed_from).max(self.start);
        self.bytes.drain(..(start - self.start) as usize);
        self.start = start;
    }

    /// A chunk from `offset`, or from the oldest byte if that is later, and where it starts.
    pub fn read(&self, offset: u64) -> (u64, Vec<u8>) {
        let offset = offset.max(self.start);
        (offset, self.bytes.range((offset - self.start) as usize..).take(CHUNK).copied().collect())
    }
}

#[derive(Default)]
pub struct Kept {
    pub ring: Ring,
    pub overflow: Option<Overflow>,
    /// How far the attached reader has been sent.
    pub sent: u64,
    pub has_failed: bool,
}

impl Kept {
    pub fn end(&self) -> u64 {
        self.ring.end
    }
}
