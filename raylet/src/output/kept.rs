//! Which bytes of one stream are kept, and where. Offsets count every byte that the command ever wrote to it.

use std::collections::VecDeque;

use bytes::Bytes;

use super::CHUNK;

/// Consecutive bytes. A file is named by its `start` and only grows, so the directory alone says what is kept.
#[derive(Clone)]
pub struct Segment {
    pub start: u64,
    pub length: u64,
    pub medium: Medium,
}

#[derive(Clone, PartialEq)]
pub enum Medium {
    File,
    /// From this position in its lease's [`super::pack`].
    Pack(u64),
    /// The disk would not take them.
    Memory(Bytes),
}

impl Segment {
    pub fn end(&self) -> u64 {
        self.start + self.length
    }
}

#[derive(Default)]
pub struct Kept {
    /// In order, and perhaps with gaps.
    pub segments: VecDeque<Segment>,
    /// How far the attached reader has been sent.
    pub sent: u64,
    pub has_failed: bool,
}

impl Kept {
    pub fn end(&self) -> u64 {
        self.segments.back().map_or(0, Segment::end)
    }

    /// From the oldest byte that is kept to the end.
    pub fn span(&self) -> u64 {
        self.segments.front().map_or(0, |oldest| self.end() - oldest.start)
    }

    pub fn bytes_in_memory(&self) -> u64 {
        self.segments
            .iter()
            .filter(|segment| matches!(segment.medium, Medium::Memory(_)))
            .map(|segment| segment.length)
            .sum()
    }

    /// The one that has the byte at `offset`, or else the next.
    pub fn segment_from(&self, offset: u64) -> Option<&Segment> {
        self.segments.get(self.segments.partition_point(|segment| segment.end() <= offset))
    }

    /// The file to append to, and how much it may take. None is much over a sixteenth of the whole, so that cutting
    /// one loses little.
    pub fn next_append(&self) -> (Segment, u64) {
        let full = (self.span() / 16).max(CHUNK as u64);
        let open = self.segments.back().filter(|last| last.medium == Medium::File && last.length < full);
        let file = open.cloned().unwrap_or(Segment { start: self.end(), length: 0, medium: Medium::File });
        let space = (full - file.length).next_multiple_of(CHUNK as u64);
        (file, space)
    }

    /// The oldest segment, if at least `keep` bytes come after it.
    pub fn expendable(&self, keep: u64) -> Option<&Segment> {
        self.segments.front().filter(|oldest| self.end() - oldest.end() >= keep)
    }
}
