//! Ray's long-poll publishers. A message is encoded once, and every mailbox that gets it holds a pointer.
//!
//! A message for a few subscribers is delivered at once. One for the whole fleet is too, unless another went out a
//! moment ago: then the two travel together, so a thousand joining nodes do not cost a million polls.

mod board;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use muster_common::{Time, require};
use muster_gcs::budget::{Budget, MIB};
use muster_gcs::store::{Contents, Journal, Table, Write};
use muster_proto::ray::command::CommandMessageOneOf;
use muster_proto::ray::{ChannelType, Command, GcsSubscriberPollReply, GcsSubscriberPollRequest, PubMessage};
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::board::{Board, Message, Subscriber, Topic};
use crate::config::Config;
use crate::ids::{SubscriberId, under};
use crate::refusal::Refusal;
use crate::wire::encoded;

/// The most subscribers that a message may have and still never wait.
const FEW: usize = 16;
/// The pause after waking many subscribers, for each of them. A poll costs a small part of this.
const PAUSE_PER_SUBSCRIBER: Duration = Duration::from_micros(300);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// What one mailbox may hold, in messages and bytes, before its oldest go. When all of them together pass the
/// publisher's limit, the smaller allowance applies: that cuts those who have stalled, and no one who keeps up.
const MAILBOX: (usize, usize) = (500_000, 32 * MIB);
const CROWDED_MAILBOX: (usize, usize) = (5_000, MIB);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plane {
    Control,
    Observability,
}

impl Plane {
    pub fn of(channel: i32) -> Option<Self> {
        use ChannelType::*;
        match ChannelType::try_from(channel).ok()? {
            WorkerRefRemovedChannel | WorkerObjectLocationsChannel => None,
            RayErrorInfoChannel | RayLogChannel | RayNodeResourceUsageChannel => Some(Self::Observability),
            _ => Some(Self::Control),
        }
    }

    fn table(self) -> Table {
        if self == Self::Control { "MUSTER_RAY_CONTROL_TOPIC" } else { "MUSTER_RAY_LOG_TOPIC" }
    }
}

/// Ray's C++ clients subscribe again after a restart. Its Python clients, the drivers' log readers and the
/// dashboard, do not; these are the topics that they use, so these are stored.
fn is_stored((channel, key): &Topic) -> bool {
    key.is_empty() && *channel != ChannelType::GcsNodeAddressAndLivenessChannel as i32
}

pub struct Publisher {
    plane: Plane,
    id: Bytes,
    board: Mutex<Board>,
    held: Arc<AtomicUsize>,
    release: Notify,
    journal: Journal,
    batch: usize,
    batch_bytes: usize,
}

impl Publisher {
    pub fn start(plane: Plane, config: &Config, journal: Journal, contents: &mut Contents) -> Arc<Self> {
        let names = if plane == Plane::Control {
            ["ray_subscriptions", "ray_backlog"]
        } else {
            ["ray_log_subscriptions", "ray_log_backlog"]
        };
        let (subscribers, topics, by_sender, sequence, released, held_back, dropped) = Default::default();
        let (subscriptions, backlog) =
            (Budget::new(names[0], 10_000_000, 1024 * MIB), Budget::new(names[1], 20_000_000, 128 * MIB));
        let mut board =
            Board { subscribers, topics, by_sender, sequence, released, held_back, subscriptions, backlog, dropped };
        for (key, sender) in contents.take(plane.table()) {
            if let Some((channel, Ok(id))) = key.split_last().map(|(channel, id)| (channel, SubscriberId::parse(id))) {
                board.enter(id).sender = SubscriberId::parse(&sender).ok();
                board.by_sender.extend(SubscriberId::parse(&sender).map(|sender| (sender, id)));
                board.subscribe(id, (i32::from(*channel), Bytes::new()));
            }
        }
        let publisher = Arc::new(Self {
            plane,
            id: SubscriberId::random().bytes(),
            board: Mutex::new(board),
            held: Arc::default(),
            release: Notify::new(),
            journal,
            batch: config.publish_batch,
            batch_bytes: (config.largest_message / 2).min(4 * MIB),
        });
        tokio::spawn(publisher.clone().keep_releasing());
        tokio::spawn(publisher.clone().keep_sweeping(config.subscriber_timeout));
        publisher
    }

    pub fn check_channel(&self, channel: i32) -> Result<(), Refusal> {
        require!(Plane::of(channel) == Some(self.plane), "channel {channel} is not served by this publisher");
        Ok(())
    }

    pub fn publish(&self, mut message: PubMessage) {
        let Board { subscribers, topics, sequence, held_back, backlog, dropped, .. } = &mut *self.board.lock();
        let everyone = topics.get(&(message.channel_type, Bytes::new()));
        let by_key = topics.get(&(message.channel_type, message.key_id.clone())).filter(|_| !message.key_id.is_empty());
        let audience = [everyone, by_key].into_iter().flatten();
        if audience.clone().next().is_none() {
            return;
        }
        let is_rushed = audience.clone().map(HashSet::len).sum::<usize>() <= FEW;
        *sequence += 1;
        message.sequence_id = *sequence;
        let message = Arc::new(Message { sequence: *sequence, bytes: encoded(&message), held: self.held.clone() });
        backlog.bytes = self.held.fetch_add(message.bytes.len(), Relaxed);
        let (most, most_bytes) = if backlog.is_exceeded() { CROWDED_MAILBOX } else { MAILBOX };

        for id in audience.flatten() {
            let subscriber = subscribers.get_mut(id).expect("a topic lists only subscribers");
            if subscriber.mailbox.back().is_some_and(|last| last.sequence == *sequence) {
                continue;
            }
            let lost = subscriber
                .discard_while(|subscriber, _| subscriber.mailbox.len() >= most || subscriber.bytes > most_bytes);
            (backlog.entries, *dropped) = (backlog.entries + 1 - lost, *dropped + lost as u64);
            subscriber.has_missed |= lost > 0;
            subscriber.bytes += message.bytes.len();
            subscriber.mailbox.push_back(message.clone());
            if is_rushed {
                subscriber.rushed = *sequence;
                subscriber.wake();
            } else if subscriber.poll.is_some() && !std::mem::replace(&mut subscriber.is_held_back, true) {
                held_back.push(*id);
            }
        }
        if !is_rushed {
            self.release.notify_one();
        }
    }

    /// Applies all of the commands, or none. Returns whether any of them must reach the store.
    pub fn command(&self, id: SubscriberId, sender: SubscriberId, commands: Vec<Command>) -> Result<bool, Refusal> {
        for command in &commands {
            self.check_channel(command.channel_type)?;
            require!(command.command_message_one_of.is_some(), "a command must subscribe or unsubscribe");
            require!(command.key_id.len() <= 4096, "a key can have at most 4096 bytes");
        }
        let mut board = self.board.lock();
        board.subscriptions.room_for(0).map_err(|full| tonic::Status::unavailable(full.to_string()))?;
        let sender = *board.enter(id).sender.get_or_insert(sender);
        board.by_sender.insert((sender, id));
        let mut writes = Vec::new();
        for Command { channel_type, key_id, command_message_one_of } in commands {
            // Copied, so that one key does not keep the whole batch alive.
            let topic = (channel_type, Bytes::copy_from_slice(&key_id));
            let is_subscribing = matches!(command_message_one_of, Some(CommandMessageOneOf::SubscribeMessage(_)));
            writes.extend(self.record(id, &topic, is_subscribing.then_some(sender)));
            if is_subscribing { board.subscribe(id, topic) } else { board.unsubscribe(id, &topic) }
        }
        let is_stored = !writes.is_empty();
        self.store(writes);
        Ok(is_stored)
    }

    /// Held until there is something to say, or a second poll replaces it. `on_gap` is called if the subscriber has
    /// missed messages, or has been forgotten, which the protocol has no way to tell it.
    pub async fn poll(
        &self,
        id: SubscriberId,
        request: GcsSubscriberPollRequest,
        on_gap: impl FnOnce(),
    ) -> GcsSubscriberPollReply {
        let acknowledged = (request.publisher_id == self.id).then_some(request.max_processed_sequence_id);
        let (has_gap, woken) = self.board.lock().on_poll(id, acknowledged);
        if has_gap {
            on_gap();
        }
        let is_answered = match woken {
            Some(woken) => woken.await.is_ok(),
            None => true,
        };
        let (board, mut bytes) = (self.board.lock(), 0);
        let mailbox =
            board.subscribers.get(&id).filter(|_| is_answered).into_iter().flat_map(|subscriber| &subscriber.mailbox);
        let fitting = mailbox.take(self.batch).map(|message| message.bytes.clone()).take_while(|message| {
            bytes += message.len();
            bytes == message.len() || bytes <= self.batch_bytes
        });
        GcsSubscriberPollReply { pub_messages: fitting.collect(), publisher_id: self.id.clone(), status: None }
    }

    pub fn forget_sender(&self, sender: SubscriberId) {
        let mut board = self.board.lock();
        for id in under(&board.by_sender, sender) {
            self.forget(&mut board, id);
        }
    }

    pub fn budgets(&self) -> [Budget; 2] {
        let board = self.board.lock();
        [board.subscriptions, Budget { bytes: self.held.load(Relaxed), ..board.backlog }]
    }

    pub fn dropped(&self) -> u64 {
        self.board.lock().dropped
    }

    fn forget(&self, board: &mut Board, id: SubscriberId) {
        let topics = board.subscribers[&id].topics.clone();
        self.store(topics.iter().filter_map(|topic| self.record(id, topic, None)).collect());
        topics.iter().for_each(|topic| board.unsubscribe(id, topic));
        let subscriber = board.subscribers.remove(&id).expect("the caller found it");
        subscriber.sender.map(|sender| board.by_sender.remove(&(sender, id)));
        board.backlog.entries -= subscriber.mailbox.len();
        board.subscriptions.remove(size_of::<Subscriber>());
    }

    /// The write for a subscription that begins, with its sender, or ends.
    fn record(&self, id: SubscriberId, topic: &Topic, sender: Option<SubscriberId>) -> Option<Write> {
        let key = || [&id.0[..], &[topic.0 as u8]].concat().into();
        (self.journal.is_durable() && is_stored(topic)).then(|| Write {
            table: self.plane.table().into(),
            key: key(),
            value: sender.map(|sender| sender.bytes()),
        })
    }

    fn store(&self, writes: Vec<Write>) {
        if !writes.is_empty() {
            self.journal.submit(writes, || ());
        }
    }

    async fn keep_releasing(self: Arc<Self>) {
        loop {
            self.release.notified().await;
            let woken = {
                let Board { subscribers, held_back, released, sequence, .. } = &mut *self.board.lock();
                *released = *sequence;
                for id in &*held_back {
                    subscribers
                        .get_mut(id)
                        .into_iter()
                        .filter(|subscriber| subscriber.is_held_back)
                        .for_each(Subscriber::wake);
                }
                std::mem::take(held_back).len()
            };
            tokio::time::sleep((PAUSE_PER_SUBSCRIBER * woken as u32).min(LONGEST_PAUSE)).await;
        }
    }

    /// A subscriber that has been silent for a whole period has its poll answered, to see whether it asks again. If
    /// it holds none, it is forgotten.
    async fn keep_sweeping(self: Arc<Self>, timeout: Duration) {
        loop {
            tokio::time::sleep(timeout).await;
            let (mut board, now) = (self.board.lock(), Time::now());
            let mut gone = Vec::new();
            for (id, subscriber) in
                board.subscribers.iter_mut().filter(|(_, subscriber)| now - subscriber.last_seen >= timeout)
            {
                subscriber.last_seen = now;
                gone.extend(subscriber.poll.take().is_none_or(|poll| poll.is_closed()).then_some(*id));
            }
            gone.into_iter().for_each(|id| self.forget(&mut board, id));
        }
    }
}
