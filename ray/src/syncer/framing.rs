//! How sync messages travel: many to a gRPC message, or in Ray 2.52 one.

use bytes::{Bytes, BytesMut};
use muster_common::rpc::{frame, frame_header};
use muster_proto::ray::syncer::{RaySyncMessage, RaySyncMessageBatch};
use prost::{DecodeError, Message};

use crate::Release;
use crate::wire::{decoded, encoded};

const HEADER: usize = frame_header(0).len();

#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    Batches,
    Singles,
}

impl Framing {
    pub fn of(release: Release) -> Self {
        if release.batches_sync_messages() { Self::Batches } else { Self::Singles }
    }

    /// What one of a raylet's gRPC messages holds.
    pub fn read(self, received: Bytes) -> Result<Vec<RaySyncMessage>, DecodeError> {
        match self {
            Self::Batches => RaySyncMessageBatch::decode(received).map(|batch| batch.messages),
            Self::Singles => RaySyncMessage::decode(received).map(|message| vec![message]),
        }
    }

    /// Any number of these can be sent end to end, after one [`Framing::header`].
    pub(super) fn piece(self, message: RaySyncMessage) -> Bytes {
        match self {
            Self::Batches => encoded(&RaySyncMessageBatch { messages: vec![message] }),
            Self::Singles => frame(&message),
        }
    }

    pub(super) fn message_in(self, piece: &Bytes) -> RaySyncMessage {
        match self {
            Self::Batches => decoded::<RaySyncMessageBatch>(piece).messages.remove(0),
            Self::Singles => decoded(&piece.slice(HEADER..)),
        }
    }

    /// For pieces of `length` bytes in all.
    pub(super) fn header(self, length: usize) -> Option<[u8; HEADER]> {
        (self == Self::Batches).then(|| frame_header(length))
    }

    pub(super) fn header_bytes(self) -> usize {
        self.header(0).map_or(0, |header| header.len())
    }

    pub(super) fn join<'a>(self, pieces: impl Iterator<Item = &'a [u8]> + Clone) -> Bytes {
        let length = pieces.clone().map(<[u8]>::len).sum();
        let mut framed = BytesMut::with_capacity(HEADER + length);
        framed.extend(self.header(length).into_iter().flatten());
        pieces.for_each(|piece| framed.extend_from_slice(piece));
        framed.freeze()
    }
}
