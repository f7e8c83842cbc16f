//! Who subscribes to what, and whose poll is to be answered when.
//!
//! Messages are numbered, and a mailbox is always delivered in order. A message for many subscribers is *held back*
//! until the next [`Subscriptions::release`]. One for a few is due at once, and takes with it whatever is ahead of it in
//! those mailboxes. So a message is due to a subscriber if its number is at most `released_up_to`, or at most that
//! subscriber's `deliver_now_up_to`.
//!
//! The invariant: a subscriber with an open poll has no message that is due, and is in `held_back` if it has any at
//! all. So a release wakes exactly the polls that have something to take.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use muster_common::Time;
use muster_gcs::budget::{Budget, MIB};
use muster_proto::ray::PubMessage;
use tokio::sync::oneshot;

use super::Plane;
use super::mailbox::{Allowance, Mailbox, SharedMessage, Shed};
use super::numbering::Numbering;
use crate::ids::{SubscriberId, under};

/// The most subscribers that a message may have and still never wait.
pub const FEW: usize = 16;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Topic {
    pub channel: i32,
    /// The empty key is the whole channel.
    pub key: Bytes,
}

pub struct PollOutcome {
    /// Whether the subscriber has missed messages, or has been forgotten.
    pub has_gap: bool,
    /// What to wait on, unless it can be answered now. It closes without a signal if the poll is to be answered empty.
    pub woken: Option<oneshot::Receiver<()>>,
}

#[derive(Default)]
struct Subscriber {
    mailbox: Mailbox,
    deliver_now_up_to: i64,
    /// Whether it is in `held_back`, and has not been woken since.
    is_held_back: bool,
    has_missed: bool,
    topics: BTreeSet<Topic>,
    /// The node or worker with whose death this subscriber goes.
    sender: Option<SubscriberId>,
    poll: Option<oneshot::Sender<()>>,
    last_seen: Time,
}

impl Subscriber {
    fn wake(&mut self) {
        self.is_held_back = false;
        let Some(poll) = self.poll.take() else { return };
        if poll.send(()).is_ok() {
            self.last_seen = Time::now();
        }
    }
}

pub struct Subscriptions {
    subscribers: HashMap<SubscriberId, Subscriber>,
    topics: HashMap<Topic, HashSet<SubscriberId>>,
    by_sender: BTreeSet<(SubscriberId, SubscriberId)>,
    sequence: i64,
    released_up_to: i64,
    held_back: Vec<SubscriberId>,
    /// Counts subscribers and their topics.
    pub budget: Budget,
    /// Counts places in mailboxes. Their bytes are in `held_bytes`, since mailboxes share messages.
    backlog: Budget,
    held_bytes: Arc<AtomicUsize>,
    pub dropped: Dropped,
    numbering: Numbering,
}

/// How many messages full mailboxes have lost.
#[derive(Clone, Copy, Default)]
pub struct Dropped {
    pub states: u64,
    pub logs: u64,
}

impl Subscriptions {
    /// Takes the names of its two budgets.
    pub fn new(subscriptions: &'static str, backlog: &'static str, numbering: Numbering) -> Self {
        Self {
            subscribers: HashMap::new(),
            topics: HashMap::new(),
            by_sender: BTreeSet::new(),
            sequence: 0,
            released_up_to: 0,
            held_back: Vec::new(),
            budget: Budget::new(subscriptions, 10_000_000, 1024 * MIB),
            backlog: Budget::new(backlog, 20_000_000, 128 * MIB),
            held_bytes: Arc::default(),
            dropped: Dropped::default(),
            numbering,
        }
    }

    /// Returns the subscriber's sender, which is the first that it named.
    pub fn introduce(&mut self, id: SubscriberId, sender: SubscriberId) -> SubscriberId {
        let sender = *self.enter(id).sender.get_or_insert(sender);
        self.by_sender.insert((sender, id));
        sender
    }

    pub fn subscribe(&mut self, id: SubscriberId, topic: Topic) {
        if self.enter(id).topics.insert(topic.clone()) {
            self.budget.add(cost(&topic));
            self.topics.entry(topic).or_default().insert(id);
        }
    }

    pub fn unsubscribe(&mut self, id: SubscriberId, topic: &Topic) {
        let Some(subscriber) = self.subscribers.get_mut(&id) else { return };
        if !subscriber.topics.remove(topic) {
            return;
        }
        self.budget.remove(cost(topic));
        let audience = self.topics.get_mut(topic).expect("a subscription is in both maps");
        audience.remove(&id);
        if audience.is_empty() {
            self.topics.remove(topic);
        }
    }

    /// Returns whether the message is held back until the next [`Subscriptions::release`].
    pub fn post(&mut self, mut message: PubMessage) -> bool {
        let audience_of = |key| self.topics.get(&Topic { channel: message.channel_type, key });
        let everyone = audience_of(Bytes::new());
        let by_key = if message.key_id.is_empty() { None } else { audience_of(message.key_id.clone()) };
        let audiences = [everyone, by_key].into_iter().flatten();
        let reach = audiences.clone().map(HashSet::len).sum::<usize>();
        if reach == 0 {
            return false;
        }
        let allowance = if self.backlog().is_exceeded() { Allowance::CROWDED } else { Allowance::USUAL };
        self.sequence += 1;
        message.sequence_id = self.sequence;
        let channel = message.channel_type;
        let entity =
            (Plane::of(channel) == Some(Plane::Control)).then(|| Topic { channel, key: message.key_id.clone() });
        let message =
            SharedMessage::new(self.sequence, self.numbering.write(&message), entity, self.held_bytes.clone());

        for id in audiences.flatten() {
            let subscriber = self.subscribers.get_mut(id).expect("a topic lists only subscribers");
            if subscriber.mailbox.newest() == Some(self.sequence) {
                continue;
            }
            let Shed { superseded, logs, states } = subscriber.mailbox.push(message.clone(), allowance);
            self.backlog.entries = self.backlog.entries + 1 - superseded - logs - states;
            self.dropped.logs += logs as u64;
            self.dropped.states += states as u64;
            subscriber.has_missed |= states > 0;
            if reach <= FEW {
                subscriber.deliver_now_up_to = self.sequence;
                subscriber.wake();
            } else if subscriber.poll.is_some() && !subscriber.is_held_back {
                subscriber.is_held_back = true;
                self.held_back.push(*id);
            }
        }
        reach > FEW
    }

    /// Returns how many subscribers it woke.
    pub fn release(&mut self) -> usize {
        self.released_up_to = self.sequence;
        let held_back = std::mem::take(&mut self.held_back);
        for id in &held_back {
            if let Some(subscriber) = self.subscribers.get_mut(id).filter(|subscriber| subscriber.is_held_back) {
                subscriber.wake();
            }
        }
        held_back.len()
    }

    /// It replaces the subscriber's earlier poll.
    pub fn on_poll(&mut self, id: SubscriberId, acknowledged: Option<i64>) -> PollOutcome {
        let was_forgotten = acknowledged.is_some() && !self.subscribers.contains_key(&id);
        let released_up_to = self.released_up_to;
        let subscriber = self.enter(id);
        let delivered = acknowledged.map_or(0, |sequence| subscriber.mailbox.acknowledge(sequence));
        let has_gap = was_forgotten || std::mem::take(&mut subscriber.has_missed);
        let first = subscriber.mailbox.oldest();
        let is_due = first.is_some_and(|first| first <= released_up_to.max(subscriber.deliver_now_up_to));
        let (poll, woken) = (!is_due).then(oneshot::channel).unzip();
        subscriber.poll = poll;
        if first.is_some() && !is_due && !subscriber.is_held_back {
            subscriber.is_held_back = true;
            self.held_back.push(id);
        }
        self.backlog.entries -= delivered;
        PollOutcome { has_gap, woken }
    }

    pub fn mailbox(&self, id: &SubscriberId) -> Option<&Mailbox> {
        self.subscribers.get(id).map(|subscriber| &subscriber.mailbox)
    }

    pub fn subscribers_of(&self, sender: SubscriberId) -> Vec<SubscriberId> {
        under(&self.by_sender, sender)
    }

    /// A subscriber that has been silent for `timeout` has its poll answered, to see whether it asks again. Returns
    /// those that hold none.
    pub fn sweep(&mut self, timeout: Duration, now: Time) -> Vec<SubscriberId> {
        let mut gone = Vec::new();
        for (id, subscriber) in &mut self.subscribers {
            if now - subscriber.last_seen >= timeout {
                subscriber.last_seen = now;
                if subscriber.poll.take().is_none_or(|poll| poll.is_closed()) {
                    gone.push(*id);
                }
            }
        }
        gone
    }

    /// Returns what it subscribed to.
    pub fn forget(&mut self, id: SubscriberId) -> BTreeSet<Topic> {
        let topics = self.subscribers[&id].topics.clone();
        for topic in &topics {
            self.unsubscribe(id, topic);
        }
        let subscriber = self.subscribers.remove(&id).expect("the caller found it");
        if let Some(sender) = subscriber.sender {
            self.by_sender.remove(&(sender, id));
        }
        self.backlog.entries -= subscriber.mailbox.len();
        self.budget.remove(size_of::<Subscriber>());
        topics
    }

    pub fn backlog(&self) -> Budget {
        Budget { bytes: self.held_bytes.load(Relaxed), ..self.backlog }
    }

    fn enter(&mut self, id: SubscriberId) -> &mut Subscriber {
        let subscriber = self.subscribers.entry(id).or_insert_with(|| {
            self.budget.add(size_of::<Subscriber>());
            Subscriber::default()
        });
        subscriber.last_seen = Time::now();
        subscriber
    }
}

fn cost(topic: &Topic) -> usize {
    2 * size_of::<Topic>() + topic.key.len()
}
