//! Pubsub as Ray 2.56 and earlier number it. Everything inside, and what is stored, has the newer numbers.

use bytes::{BufMut, Bytes};
use muster_common::Invalid;
use muster_proto::ray::PubMessage;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field};
use prost::{DecodeError, Message};

use crate::Release;
use crate::wire::encoded;

const CHANNEL_FIELD: u32 = 1;
const KEY_FIELD: u32 = 2;

/// How much higher a release's channels are, and the fields of its `PubMessage` after the key.
#[derive(Clone, Copy, Default)]
pub struct Numbering(i32);

impl Numbering {
    pub fn of(release: Release) -> Self {
        Self(release.has_old_pubsub_numbers().into())
    }

    pub fn read_channel(self, channel: i32) -> i32 {
        channel.wrapping_sub(self.0)
    }

    pub fn read(self, message: Bytes) -> Result<PubMessage, Invalid> {
        let read = shifted(message, -self.0).and_then(PubMessage::decode);
        read.map_err(|error| Invalid(format!("a published message cannot be read: {error}")))
    }

    pub fn write(self, message: &PubMessage) -> Bytes {
        shifted(encoded(message), self.0).expect("it was just encoded")
    }
}

fn shifted(message: Bytes, by: i32) -> Result<Bytes, DecodeError> {
    if by == 0 {
        return Ok(message);
    }
    let (mut rest, mut out) = (&message[..], Vec::with_capacity(message.len() + 1));
    while !rest.is_empty() {
        let (field, kind) = decode_key(&mut rest)?;
        encode_key(if field > KEY_FIELD { field.saturating_add_signed(by) } else { field }, kind, &mut out);
        if (field, kind) == (CHANNEL_FIELD, WireType::Varint) {
            encode_varint(decode_varint(&mut rest)?.wrapping_add_signed(by.into()), &mut out);
        } else {
            let value = rest;
            skip_field(kind, field, &mut rest, DecodeContext::default())?;
            out.put_slice(&value[..value.len() - rest.len()]);
        }
    }
    Ok(out.into())
}
