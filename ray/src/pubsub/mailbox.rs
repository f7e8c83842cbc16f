//! What waits for one subscriber.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use muster_gcs::machine::MIB;

/// What one mailbox may hold before its oldest messages go.
#[derive(Clone, Copy)]
pub struct Allowance {
    messages: usize,
    bytes: usize,
}

impl Allowance {
    pub const USUAL: Self = Self { messages: 500_000, bytes: 32 * MIB };
    /// For when all mailboxes together pass their limit. It cuts those who have stalled, and no one who keeps up.
    pub const CROWDED: Self = Self { messages: 5_000, bytes: MIB };
}

pub struct SharedMessage {
    pub sequence: i64,
    pub bytes: Bytes,
    /// The bytes of all messages that some mailbox still holds.
    held: Arc<AtomicUsize>,
}

impl SharedMessage {
    pub fn new(sequence: i64, bytes: Bytes, held: Arc<AtomicUsize>) -> Arc<Self> {
        held.fetch_add(bytes.len(), Relaxed);
        Arc::new(Self { sequence, bytes, held })
    }
}

impl Drop for SharedMessage {
    fn drop(&mut self) {
        self.held.fetch_sub(self.bytes.len(), Relaxed);
    }
}

#[derive(Default)]
pub struct Mailbox {
    messages: VecDeque<Arc<SharedMessage>>,
    bytes: usize,
}

impl Mailbox {
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn oldest(&self) -> Option<i64> {
        self.messages.front().map(|message| message.sequence)
    }

    pub fn newest(&self) -> Option<i64> {
        self.messages.back().map(|message| message.sequence)
    }

    /// Returns how many were dropped to make space.
    pub fn push(&mut self, message: Arc<SharedMessage>, allowance: Allowance) -> usize {
        let lost = self.discard_while(|mailbox| mailbox.len() >= allowance.messages || mailbox.bytes > allowance.bytes);
        self.bytes += message.bytes.len();
        self.messages.push_back(message);
        lost
    }

    /// Returns how many went.
    pub fn acknowledge(&mut self, sequence: i64) -> usize {
        self.discard_while(|mailbox| mailbox.oldest() <= Some(sequence))
    }

    /// The oldest messages that fit, and always one. They stay until they are acknowledged.
    pub fn batch(&self, most: usize, most_bytes: usize) -> Vec<Bytes> {
        let mut batch = Vec::new();
        let mut bytes = 0;
        for message in self.messages.iter().take(most) {
            bytes += message.bytes.len();
            if bytes > most_bytes && !batch.is_empty() {
                break;
            }
            batch.push(message.bytes.clone());
        }
        batch
    }

    fn discard_while(&mut self, condition: impl Fn(&Self) -> bool) -> usize {
        let before = self.len();
        while condition(self)
            && let Some(oldest) = self.messages.pop_front()
        {
            self.bytes -= oldest.bytes.len();
        }
        if self.messages.is_empty() {
            self.messages.shrink_to(16);
        }
        before - self.len()
    }
}
