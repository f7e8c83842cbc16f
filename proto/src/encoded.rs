//! A reply that was encoded ahead of time, so that a large one costs the thread that sends it only a copy.

use std::marker::PhantomData;

use bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType, skip_field};
use prost::{DecodeError, Message};

use crate::Method;

/// On the wire it is an `M`. It is only ever sent.
pub struct Encoded<M>(Vec<u8>, PhantomData<M>);

impl<M: Message> Encoded<M> {
    pub fn new(message: &M) -> Self {
        Self(message.encode_to_vec(), PhantomData)
    }
}

impl<Request, Reply> Method<Request, Reply> {
    /// The same method, for a handler that encodes its own reply.
    pub const fn pre_encoded(&self) -> Method<Request, Encoded<Reply>> {
        Method::at(self.path)
    }
}

impl<M: Message> Message for Encoded<M> {
    fn encode_raw(&self, out: &mut impl BufMut) {
        out.put_slice(&self.0);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        input: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        skip_field(kind, tag, input, context)
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}
