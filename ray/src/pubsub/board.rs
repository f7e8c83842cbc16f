//! Who subscribes to what, and what waits in each one's mailbox.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use muster_common::Time;
use muster_gcs::budget::Budget;
use tokio::sync::oneshot;

use crate::ids::SubscriberId;

/// A channel, and a key within it. The empty key is the whole channel.
pub type Topic = (i32, Bytes);

pub struct Message {
    pub sequence: i64,
    pub bytes: Bytes,
    /// The bytes of all messages that some mailbox still holds.
    pub held: Arc<AtomicUsize>,
}

impl Drop for Message {
    fn drop(&mut self) {
        self.held.fetch_sub(self.bytes.len(), Relaxed);
    }
}

#[derive(Default)]
pub struct Subscriber {
    pub mailbox: VecDeque<Arc<Message>>,
    pub bytes: usize,
    /// Messages up to this one are not held back.
    pub rushed: i64,
    pub is_held_back: bool,
    pub has_missed: bool,
    pub topics: BTreeSet<Topic>,
    /// The node or worker with whose death this subscriber goes.
    pub sender: Option<SubscriberId>,
    pub poll: Option<oneshot::Sender<()>>,
    pub last_seen: Time,
}

impl Subscriber {
    pub fn wake(&mut self) {
        self.is_held_back = false;
        if self.poll.take().is_some_and(|poll| poll.send(()).is_ok()) {
            self.last_seen = Time::now();
        }
    }

    /// Returns how many went.
    pub fn discard_while(&mut self, condition: impl Fn(&Self, &Message) -> bool) -> usize {
        let before = self.mailbox.len();
        while let Some(oldest) = self.mailbox.front().filter(|oldest| condition(self, oldest)) {
            self.bytes -= oldest.bytes.len();
            self.mailbox.pop_front();
        }
        if self.mailbox.is_empty() {
            self.mailbox.shrink_to(16);
        }
        before - self.mailbox.len()
    }
}

pub struct Board {
    pub subscribers: HashMap<SubscriberId, Subscriber>,
    pub topics: HashMap<Topic, HashSet<SubscriberId>>,
    pub by_sender: BTreeSet<(SubscriberId, SubscriberId)>,
    pub sequence: i64,
    /// Messages up to this one are not held back from anybody.
    pub released: i64,
    /// Subscribers that are polling, and whose first message is held back.
    pub held_back: Vec<SubscriberId>,
    /// Counts subscribers and their topics.
    pub subscriptions: Budget,
    /// Counts places in mailboxes.
    pub backlog: Budget,
    pub dropped: u64,
}

impl Board {
    pub fn enter(&mut self, id: SubscriberId) -> &mut Subscriber {
        let subscriber = self.subscribers.entry(id).or_insert_with(|| {
            self.subscriptions.add(size_of::<Subscriber>());
            Subscriber::default()
        });
        subscriber.last_seen = Time::now();
        subscriber
    }

    pub fn subscribe(&mut self, id: SubscriberId, topic: Topic) {
        if self.enter(id).topics.insert(topic.clone()) {
            self.subscriptions.add(2 * size_of::<Topic>() + topic.1.len());
            self.topics.entry(topic).or_default().insert(id);
        }
    }

    pub fn unsubscribe(&mut self, id: SubscriberId, topic: &Topic) {
        if self.enter(id).topics.remove(topic) {
            self.subscriptions.remove(2 * size_of::<Topic>() + topic.1.len());
            if self.topics.get_mut(topic).is_some_and(|audience| audience.remove(&id) && audience.is_empty()) {
                self.topics.remove(topic);
            }
        }
    }

    /// Returns whether the subscriber has a gap, and what to wait on unless it can be answered now.
    pub fn on_poll(&mut self, id: SubscriberId, acknowledged: Option<i64>) -> (bool, Option<oneshot::Receiver<()>>) {
        let (was_forgotten, released) = (acknowledged.is_some() && !self.subscribers.contains_key(&id), self.released);
        let subscriber = self.enter(id);
        let delivered = subscriber.discard_while(|_, oldest| Some(oldest.sequence) <= acknowledged);
        let has_gap = was_forgotten || std::mem::take(&mut subscriber.has_missed);
        let first = subscriber.mailbox.front().map(|message| message.sequence);
        let is_ready = first.is_some_and(|first| first <= released.max(subscriber.rushed));
        let (poll, woken) = (!is_ready).then(oneshot::channel).unzip();
        subscriber.poll = poll;
        if first.is_some() && !is_ready && !std::mem::replace(&mut subscriber.is_held_back, true) {
            self.held_back.push(id);
        }
        self.backlog.entries -= delivered;
        (has_gap, woken)
    }
}
