//! What waits for one subscriber.
//!
//! The protocol cannot tell a subscriber that it has missed something. So a mailbox that fills first sheds what does not
//! matter: messages about an entity that a later one describes anew, and then logs.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use muster_gcs::budget::MIB;

use super::subscriptions::Topic;

/// What one mailbox may hold before it sheds.
#[derive(Clone, Copy)]
pub struct Allowance {
    messages: usize,
    bytes: usize,
}

impl Allowance {
    pub const USUAL: Self = Self { messages: 500_000, bytes: 32 * MIB };
    /// For when all mailboxes together pass their limit. It cuts those who have stalled, and no one who keeps up.
    pub const CROWDED: Self = Self { messages: 5_000, bytes: MIB };
    /// Past this even an entity's latest state goes.
    const UTMOST: Self = Self { messages: 2_000_000, bytes: 1024 * MIB };
}

pub struct SharedMessage {
    pub sequence: i64,
    pub bytes: Bytes,
    /// Whose state it tells. `None` for a log, which tells none.
    entity: Option<Topic>,
    /// The bytes of all messages that some mailbox still holds.
    held: Arc<AtomicUsize>,
}

impl SharedMessage {
    pub fn new(sequence: i64, bytes: Bytes, entity: Option<Topic>, held: Arc<AtomicUsize>) -> Arc<Self> {
        held.fetch_add(bytes.len(), Relaxed);
        Arc::new(Self { sequence, bytes, entity, held })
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
    /// How many were left when it last shed. It sheds again at twice that, so each message pays for a constant share.
    left_by_shedding: usize,
}

/// How many messages went, to make space for another.
#[derive(Default)]
pub struct Shed {
    pub superseded: usize,
    pub logs: usize,
    /// The subscriber will not learn these.
    pub states: usize,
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

    pub fn push(&mut self, message: Arc<SharedMessage>, allowance: Allowance) -> Shed {
        let is_oldest_a_log = |it: &Self| it.messages.front().is_some_and(|oldest| oldest.entity.is_none());
        let logs = self.discard_while(|mailbox| mailbox.exceeds(allowance) && is_oldest_a_log(mailbox));
        let mut shed = Shed { logs, ..Shed::default() };
        if self.exceeds(allowance) && self.len() >= 2 * self.left_by_shedding {
            self.keep_only_latest_states(&mut shed);
        }
        shed.states = self.discard_while(|mailbox| mailbox.exceeds(Allowance::UTMOST));
        self.bytes += message.bytes.len();
        self.messages.push_back(message);
        shed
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

    fn exceeds(&self, allowance: Allowance) -> bool {
        self.len() >= allowance.messages || self.bytes > allowance.bytes
    }

    /// An entity's first message stays too: only it has the whole record, which later ones amend.
    fn keep_only_latest_states(&mut self, shed: &mut Shed) {
        let ends = |messages: &mut dyn Iterator<Item = &Arc<SharedMessage>>| {
            let mut seen = HashSet::new();
            let is_end =
                |it: &&Arc<SharedMessage>| it.entity.as_ref().is_some_and(|entity| seen.insert(entity.clone()));
            Vec::from_iter(messages.filter(is_end).map(|message| message.sequence))
        };
        let kept = HashSet::<i64>::from_iter(
            [ends(&mut self.messages.iter()), ends(&mut self.messages.iter().rev())].concat(),
        );
        self.messages.retain(|message| {
            let is_kept = kept.contains(&message.sequence);
            if !is_kept {
                self.bytes -= message.bytes.len();
                *if message.entity.is_some() { &mut shed.superseded } else { &mut shed.logs } += 1;
            }
            is_kept
        });
        self.left_by_shedding = self.len();
    }

    fn discard_while(&mut self, condition: impl Fn(&Self) -> bool) -> usize {
        let before = self.len();
        while condition(self)
            && let Some(oldest) = self.messages.pop_front()
        {
            self.bytes -= oldest.bytes.len();
        }
        self.left_by_shedding = self.left_by_shedding.min(self.len());
        if self.messages.is_empty() {
            self.messages.shrink_to(16);
        }
        before - self.len()
    }
}
