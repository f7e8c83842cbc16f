//! One codec for every message type, so that tonic's machinery is compiled once and not once for each RPC.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

pub(super) trait Outgoing: Send {
    fn write(&self, out: &mut EncodeBuf<'_>) -> Result<(), prost::EncodeError>;
}

impl<M: Message> Outgoing for M {
    fn write(&self, out: &mut EncodeBuf<'_>) -> Result<(), prost::EncodeError> {
        out.reserve(self.encoded_len());
        self.encode(out)
    }
}

/// Encodes any message, and leaves decoding to whoever knows the type.
pub(super) struct Erased;

/// Decoded fields are slices of their message, and keep all of its allocation alive. tonic's buffer can be twice as large
/// as the message, so up to this size it is copied out. Beyond it the spare part is never touched, and costs nothing.
const LARGEST_COPIED: usize = 64 << 10;

/// They start small and grow to fit: with tonic's 8 KiB, that much would be held for every call that waits.
fn buffers() -> BufferSettings {
    BufferSettings::new(64, 32 << 10)
}

impl Codec for Erased {
    type Encode = Box<dyn Outgoing>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Erased {
    type Item = Box<dyn Outgoing>;
    type Error = Status;

    fn encode(&mut self, message: Self::Item, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.write(out).map_err(|error| Status::internal(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffers()
    }
}

impl Decoder for Erased {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        let length = input.remaining();
        if length > LARGEST_COPIED {
            return Ok(Some(input.copy_to_bytes(length)));
        }
        let mut message = Vec::with_capacity(length);
        message.put(input);
        Ok(Some(message.into()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffers()
    }
}

pub(super) fn decode<M: Message + Default>(bytes: Bytes) -> Result<M, Status> {
    M::decode(bytes).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// What precedes an uncompressed message of `length` bytes on the wire.
pub const fn frame_header(length: usize) -> [u8; 5] {
    let [a, b, c, d] = (length as u32).to_be_bytes();
    [0, a, b, c, d]
}

/// A message as it travels.
pub fn frame(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut framed = BytesMut::with_capacity(5 + length);
    framed.put_slice(&frame_header(length));
    message.encode_raw(&mut framed);
    framed.freeze()
}
