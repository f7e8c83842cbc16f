//! The newest message of each node, in the order of arrival, and the batches in which they are released.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::{Bound, Range};

use bytes::Bytes;
use muster_gcs::budget::{Budget, Full, MIB};
use muster_proto::ray::syncer::{MessageType, RaySyncMessage};

use super::Framing;
use crate::ids::NodeId;

/// Up to this size, one copy is cheaper than the further write that sharing around a gap needs.
const WORTH_COPYING: usize = 32 << 10;

/// A position in the log.
pub type Position = u64;

struct Entry {
    origin: NodeId,
    /// As [`Framing::piece`] makes it.
    bytes: Bytes,
}

#[derive(Default)]
struct FramedBatch {
    covers: Range<Position>,
    /// With its gRPC header.
    framed: Bytes,
    /// Where each node's own messages are, in order of node, since none is echoed to its origin.
    origins: Vec<(NodeId, Range<usize>)>,
}

pub struct ViewLog {
    entries: BTreeMap<Position, Entry>,
    /// The version and position of each node's newest message of each type.
    newest: HashMap<(NodeId, MessageType), (i64, Position)>,
    last: Position,
    /// The latest release.
    batch: FramedBatch,
    framing: Framing,
    pub budget: Budget,
}

impl ViewLog {
    pub fn new(framing: Framing) -> Self {
        Self {
            framing,
            entries: BTreeMap::new(),
            newest: HashMap::new(),
            last: 0,
            batch: FramedBatch::default(),
            budget: Budget::new("ray_views", 200_000, 1024 * MIB),
        }
    }

    pub fn is_news(&self, origin: NodeId, message: &RaySyncMessage) -> bool {
        message.version > self.newest.get(&(origin, message.message_type())).map_or(-1, |(version, _)| *version)
    }

    /// The origin's earlier message of the same type goes, even if this one does not fit.
    pub fn append(&mut self, origin: NodeId, message: RaySyncMessage) -> Result<(), Full> {
        let key = (origin, message.message_type());
        let version = message.version;
        let bytes = self.framing.piece(message);
        self.remove(key);
        self.budget.check_fits(bytes.len())?;
        self.budget.add(bytes.len());
        self.last += 1;
        self.newest.insert(key, (version, self.last));
        self.entries.insert(self.last, Entry { origin, bytes });
        Ok(())
    }

    pub fn forget(&mut self, node: NodeId) {
        self.remove((node, MessageType::ResourceView));
        self.remove((node, MessageType::Commands));
    }

    /// The payload of the node's newest message of this type.
    pub fn newest_of(&self, node: NodeId, kind: MessageType) -> Option<Bytes> {
        let (_, position) = self.newest.get(&(node, kind))?;
        Some(self.framing.message_in(&self.entries[position].bytes).sync_message)
    }

    /// The position up to which streams may send.
    pub fn released(&self) -> Position {
        self.batch.covers.end
    }

    /// How many messages have come since the latest release.
    pub fn unreleased(&self) -> u64 {
        self.last - self.released()
    }

    /// Makes a batch of all that has come since the last, and returns its size in bytes.
    pub fn release(&mut self) -> usize {
        let covers = self.released()..self.last;
        let mut origins = Vec::new();
        let mut end = self.framing.header_bytes();
        for entry in self.after(covers.clone()) {
            origins.push((entry.origin, end..end + entry.bytes.len()));
            end += entry.bytes.len();
        }
        origins.sort_by_key(|(origin, _)| *origin);
        let framed = self.framing.join(self.after(covers.clone()).map(|entry| &entry.bytes[..]));
        self.batch = FramedBatch { covers, framed, origins };
        end
    }

    /// What takes `node` from `sent` to the latest release: nothing, or whole gRPC messages in a few pieces.
    pub fn catch_up(&self, node: NodeId, sent: Position) -> VecDeque<Bytes> {
        if sent == self.released() {
            return VecDeque::new();
        }
        if sent == self.batch.covers.start {
            return self.batch.without(node, self.framing);
        }
        let others = self.after(sent..self.released()).filter(|entry| entry.origin != node);
        let framed = self.framing.join(others.map(|entry| &entry.bytes[..]));
        if framed.len() > self.framing.header_bytes() { [framed].into() } else { VecDeque::new() }
    }

    /// The entries after the range's start, up to and including its end.
    fn after(&self, positions: Range<Position>) -> impl Iterator<Item = &Entry> + Clone {
        self.entries.range((Bound::Excluded(positions.start), Bound::Included(positions.end))).map(|(_, entry)| entry)
    }

    fn remove(&mut self, key: (NodeId, MessageType)) {
        if let Some(entry) = self.newest.remove(&key).and_then(|(_, position)| self.entries.remove(&position)) {
            self.budget.remove(entry.bytes.len());
        }
    }
}

impl FramedBatch {
    fn without(&self, node: NodeId, framing: Framing) -> VecDeque<Bytes> {
        let first = self.origins.partition_point(|(origin, _)| *origin < node);
        let mut pieces = VecDeque::new();
        let mut start = framing.header_bytes();
        for (_, gap) in self.origins[first..].iter().take_while(|(origin, _)| *origin == node) {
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

    fn append(log: &mut ViewLog, origin: NodeId, version: i64, bytes: usize) {
        let sync_message = vec![0; bytes].into();
        log.append(origin, RaySyncMessage { version, message_type: 0, sync_message, node_id: origin.bytes() }).unwrap();
    }

    fn received(log: &ViewLog, node: NodeId, sent: Position) -> Vec<(NodeId, i64)> {
        let framed = Vec::from(log.catch_up(node, sent)).concat();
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
            assert_eq!(received(&log, a, 0), []);

            let kept_up = log.released();
            for (origin, version) in [(a, 1), (b, 0), (c, 0), (a, 2)] {
                append(&mut log, origin, version, bytes);
            }
            log.release();
            for sent in [0, kept_up] {
                assert_eq!(received(&log, quiet, sent), [(b, 0), (c, 0), (a, 2)]);
                assert_eq!(received(&log, c, sent), [(b, 0), (a, 2)]);
            }
            assert_eq!(received(&log, c, log.released()), []);
            assert_eq!(log.budget.entries, 3);
        }
    }
}
