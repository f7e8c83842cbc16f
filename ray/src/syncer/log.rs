//! The newest message of each node, and the batches that bring a stream up to date.
//!
//! Messages enter the log only at a release, so between two releases all streams at one place are sent the same bytes.
//! The urgent ones also go out in numbered *bulletins*, which a stream can take without the rest.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use muster_gcs::budget::{Budget, Full, MIB};
use muster_proto::ray::syncer::{MessageType, RaySyncMessage};

use super::Framing;
use crate::ids::NodeId;

/// Up to this size, one copy is cheaper than the further write that sharing around a gap needs.
const WORTH_COPYING: usize = 32 << 10;
const MOST_SHARED_BATCHES: usize = 32;
const TYPES: [MessageType; 2] = [MessageType::ResourceView, MessageType::Commands];

/// A position in the log.
pub type Position = u64;
type Key = (NodeId, MessageType);

/// What a stream has been sent: everything up to a position, and the bulletins up to a number.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Place {
    pub position: Position,
    bulletin: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    Bulletins,
    Everything,
}

/// One node's messages of one type.
#[derive(Default)]
struct Source {
    version: i64,
    released: Option<Position>,
    /// As [`Framing::piece`] makes it.
    unreleased: Option<Bytes>,
    /// The latest that it is in, or is to be in.
    bulletin: u64,
}

struct Entry {
    bytes: Bytes,
    /// Its source's. A stream that has yet to get that bulletin gets this message in it.
    bulletin: u64,
    /// Whether it came after that bulletin was issued.
    is_later: bool,
}

struct FramedBatch {
    /// With its gRPC header.
    framed: Bytes,
    /// Where each message is, in order, since none is echoed to its origin.
    parts: Vec<(Position, Range<usize>)>,
}

pub struct ViewLog {
    sources: HashMap<Key, Source>,
    /// Sources that have had an unreleased message since the latest release.
    arrived: Vec<Key>,
    entries: BTreeMap<Position, Entry>,
    /// The place of a stream that has everything that is released.
    end: Place,
    /// Made since the log last changed.
    batches: HashMap<(Place, Scope), FramedBatch>,
    framing: Framing,
    pub budget: Budget,
}

impl ViewLog {
    pub fn new(framing: Framing) -> Self {
        Self {
            framing,
            sources: HashMap::new(),
            arrived: Vec::new(),
            entries: BTreeMap::new(),
            end: Place::default(),
            batches: HashMap::new(),
            budget: Budget::new("ray_views", 400_000, 1024 * MIB),
        }
    }

    /// `None` if nothing of the kind is held.
    pub fn version_of(&self, origin: NodeId, kind: MessageType) -> Option<i64> {
        self.sources.get(&(origin, kind)).map(|source| source.version)
    }

    pub fn append(&mut self, origin: NodeId, message: RaySyncMessage, is_urgent: bool) -> Result<(), Full> {
        let (key, version) = ((origin, message.message_type()), message.version);
        let bytes = self.framing.piece(message);
        self.budget.check_fits(bytes.len())?;
        self.budget.add(bytes.len());
        let source = self.sources.entry(key).or_default();
        source.version = version;
        if is_urgent {
            source.bulletin = self.end.bulletin + 1;
        }
        match source.unreleased.replace(bytes) {
            Some(skipped) => self.budget.remove(skipped.len()),
            None => self.arrived.push(key),
        }
        Ok(())
    }

    pub fn forget(&mut self, node: NodeId) {
        for source in TYPES.into_iter().filter_map(|kind| self.sources.remove(&(node, kind))) {
            let released = source.released.and_then(|position| self.entries.remove(&position));
            let held = released.map(|entry| entry.bytes).into_iter().chain(source.unreleased);
            held.for_each(|bytes| self.budget.remove(bytes.len()));
            self.batches.clear();
        }
    }

    /// The payload of the node's newest message of this type.
    pub fn newest_of(&self, node: NodeId, kind: MessageType) -> Option<Bytes> {
        let source = self.sources.get(&(node, kind))?;
        let bytes = source.unreleased.as_ref().or_else(|| Some(&self.entries[&source.released?].bytes))?;
        Some(self.framing.message_in(bytes).sync_message)
    }

    pub fn end(&self) -> Position {
        self.end.position
    }

    pub fn has_unreleased(&self) -> bool {
        !self.arrived.is_empty()
    }

    /// Lets streams send all that has come.
    pub fn release(&mut self) {
        for key in self.arrived.drain(..) {
            let Some(source) = self.sources.get_mut(&key) else { continue };
            let Some(bytes) = source.unreleased.take() else { continue };
            self.end.position += 1;
            if let Some(old) = source.released.replace(self.end.position).and_then(|old| self.entries.remove(&old)) {
                self.budget.remove(old.bytes.len());
            }
            let is_later = source.bulletin <= self.end.bulletin;
            self.entries.insert(self.end.position, Entry { bytes, bulletin: source.bulletin, is_later });
        }
        self.batches.clear();
    }

    /// Follows a release.
    pub fn issue_bulletin(&mut self) {
        self.end.bulletin += 1;
    }

    pub fn bytes_after(&self, position: Position) -> usize {
        self.entries.range(position + 1..).map(|(_, entry)| entry.bytes.len()).sum()
    }

    /// Moves `place` on, and returns what takes `node` there: nothing, or whole gRPC messages in a few pieces.
    pub fn catch_up(&mut self, node: NodeId, place: &mut Place, scope: Scope) -> VecDeque<Bytes> {
        let from = *place;
        *place = if scope == Scope::Everything { self.end } else { Place { bulletin: self.end.bulletin, ..from } };
        if *place == from {
            return VecDeque::new();
        }
        let mut own = Vec::from_iter(TYPES.iter().filter_map(|kind| self.sources.get(&(node, *kind))?.released));
        own.sort_unstable();
        if let Some(batch) = self.batches.get(&(from, scope)) {
            return batch.without(&own, self.framing);
        }
        let batch = self.batch(from, scope);
        let pieces = batch.without(&own, self.framing);
        if self.batches.len() < MOST_SHARED_BATCHES {
            self.batches.insert((from, scope), batch);
        }
        pieces
    }

    fn batch(&self, from: Place, scope: Scope) -> FramedBatch {
        let is_wanted = |entry: &Entry| match scope {
            Scope::Bulletins => (from.bulletin + 1..=self.end.bulletin).contains(&entry.bulletin),
            Scope::Everything => entry.is_later || entry.bulletin > from.bulletin,
        };
        let wanted = Vec::from_iter(self.entries.range(from.position + 1..).filter(|(_, entry)| is_wanted(entry)));
        let mut end = self.framing.header_bytes();
        let parts = wanted.iter().map(|(position, entry)| {
            end += entry.bytes.len();
            (**position, end - entry.bytes.len()..end)
        });
        FramedBatch { parts: parts.collect(), framed: self.framing.join(wanted.iter().map(|(_, it)| &it.bytes[..])) }
    }
}

impl FramedBatch {
    /// `left_out` is in order.
    fn without(&self, left_out: &[Position], framing: Framing) -> VecDeque<Bytes> {
        let mut pieces = VecDeque::new();
        let mut start = framing.header_bytes();
        for index in left_out.iter().filter_map(|it| self.parts.binary_search_by_key(it, |part| part.0).ok()) {
            let (_, gap) = &self.parts[index];
            pieces.push_back(self.framed.slice(start..gap.start));
            start = gap.end;
        }
        pieces.push_back(self.framed.slice(start..));
        pieces.retain(|piece| !piece.is_empty());
        match pieces.iter().map(Bytes::len).sum() {
            0 => pieces,
            _ if start == framing.header_bytes() => [self.framed.clone()].into(),
            1..=WORTH_COPYING => [framing.join(pieces.iter().map(|piece| &piece[..]))].into(),
            length => {
                framing.header(length).into_iter().for_each(|header| pieces.push_front(header.to_vec().into()));
                pieces
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::ray::syncer::RaySyncMessageBatch;
    use prost::Message;

    use super::*;

    const URGENT: i64 = 7;

    fn append(log: &mut ViewLog, origin: NodeId, version: i64, bytes: usize) {
        let sync_message = vec![0; bytes].into();
        let message = RaySyncMessage { version, message_type: 0, sync_message, node_id: origin.bytes() };
        log.append(origin, message, version == URGENT).unwrap();
    }

    fn received(log: &mut ViewLog, node: NodeId, place: &mut Place, scope: Scope) -> Vec<(NodeId, i64)> {
        let framed = Vec::from(log.catch_up(node, place, scope)).concat();
        let (mut rest, mut messages) = (&framed[..], Vec::new());
        while let Some(([0, length @ ..], after)) = rest.split_first_chunk::<5>() {
            let body;
            (body, rest) = after.split_at(u32::from_be_bytes(*length) as usize);
            match log.framing {
                Framing::Batches => messages.extend(RaySyncMessageBatch::decode(body).unwrap().messages),
                Framing::Singles => messages.push(RaySyncMessage::decode(body).unwrap()),
            }
        }
        assert!(rest.is_empty());
        messages.iter().map(|message| (NodeId::parse(&message.node_id).unwrap(), message.version)).collect()
    }

    #[test]
    fn a_stream_gets_the_newest_of_every_other_node_however_far_behind_it_is() {
        let [a, b, c, quiet] = [(); 4].map(|()| NodeId::random());
        let framings = [Framing::Batches, Framing::Singles];
        for (framing, bytes) in framings.into_iter().flat_map(|it| [(it, 10), (it, WORTH_COPYING)]) {
            let mut log = ViewLog::new(framing);
            append(&mut log, a, 0, bytes);
            log.release();
            let everything = |log: &mut ViewLog, node, mut place| received(log, node, &mut place, Scope::Everything);
            assert_eq!(everything(&mut log, a, Place::default()), []);

            let kept_up = log.end;
            for (origin, version) in [(a, 1), (b, 0), (c, 0), (a, 2)] {
                append(&mut log, origin, version, bytes);
            }
            log.release();
            for place in [Place::default(), kept_up] {
                assert_eq!(everything(&mut log, quiet, place), [(a, 2), (b, 0), (c, 0)]);
                assert_eq!(everything(&mut log, b, place), [(a, 2), (c, 0)]);
            }
            let end = log.end;
            assert_eq!(everything(&mut log, c, end), []);
            assert_eq!(log.budget.entries, 3);
        }
    }

    #[test]
    fn a_bulletin_is_not_repeated_and_a_slow_stream_gets_what_replaced_it() {
        let [a, b, c, receiver] = [(); 4].map(|()| NodeId::random());
        let (mut log, [mut prompt, mut slow]) = (ViewLog::new(Framing::Batches), [Place::default(); 2]);
        for (origin, version) in [(a, URGENT), (b, URGENT), (c, 0)] {
            append(&mut log, origin, version, 10);
        }
        log.release();
        assert_eq!(received(&mut log, receiver, &mut prompt, Scope::Bulletins), []);
        log.issue_bulletin();
        assert_eq!(received(&mut log, receiver, &mut prompt, Scope::Bulletins), [(a, URGENT), (b, URGENT)]);

        append(&mut log, a, 8, 10);
        log.release();
        assert_eq!(received(&mut log, receiver, &mut slow, Scope::Bulletins), [(b, URGENT), (a, 8)]);
        assert_eq!(received(&mut log, receiver, &mut prompt, Scope::Everything), [(c, 0), (a, 8)]);
    }
}
