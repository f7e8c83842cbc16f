//! One pubsub service: its calls, its stored subscriptions, and its pace.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use muster_common::{Time, require};
use muster_gcs::budget::{Budget, MIB};
use muster_gcs::store::{Contents, Journal, Table, Write};
use muster_proto::ray::command::CommandMessageOneOf;
use muster_proto::ray::{
    ChannelType, Command, GcsPublishRequest, GcsSubscriberCommandBatchRequest, GcsSubscriberPollReply,
    GcsSubscriberPollRequest, PubMessage,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Plane;
use super::numbering::Numbering;
use super::subscriptions::{Dropped, PollOutcome, Subscriptions, Topic};
use crate::config::Config;
use crate::error::Error;
use crate::ids::SubscriberId;

/// The pause after waking many subscribers, for each of them. A poll costs a small part of this.
const PAUSE_PER_SUBSCRIBER: Duration = Duration::from_micros(300);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

fn table_of(plane: Plane) -> Table {
    if plane == Plane::Control { "MUSTER_RAY_CONTROL_TOPIC" } else { "MUSTER_RAY_LOG_TOPIC" }
}

/// Ray's C++ clients subscribe again after a restart. Its Python clients, the drivers' log readers and the
/// dashboard, do not; these are the topics that they use, so these are stored.
fn is_stored(Topic { channel, key }: &Topic) -> bool {
    key.is_empty() && *channel != ChannelType::GcsNodeAddressAndLivenessChannel as i32
}

pub struct Publisher {
    planes: &'static [Plane],
    numbering: Numbering,
    id: Bytes,
    pub(super) subscriptions: Mutex<Subscriptions>,
    release: Notify,
    journal: Journal,
    batch: usize,
    batch_bytes: usize,
}

impl Publisher {
    pub(super) fn start(
        planes: &'static [Plane],
        config: &Config,
        journal: Journal,
        contents: &mut Contents,
    ) -> Arc<Self> {
        let numbering = Numbering::of(config.release);
        let mut subscriptions = match planes {
            [Plane::Observability] => Subscriptions::new("ray_log_subscriptions", "ray_log_backlog", numbering),
            _ => Subscriptions::new("ray_subscriptions", "ray_backlog", numbering),
        };
        for (key, sender) in planes.iter().flat_map(|plane| contents.take(table_of(*plane))) {
            let Some((channel, id)) = key.split_last() else { continue };
            let Ok(id) = SubscriberId::parse(id) else { continue };
            subscriptions.introduce(id, SubscriberId::parse(&sender).unwrap_or(id));
            subscriptions.subscribe(id, Topic { channel: i32::from(*channel), key: Bytes::new() });
        }
        let publisher = Arc::new(Self {
            planes,
            numbering,
            id: SubscriberId::random().bytes(),
            subscriptions: Mutex::new(subscriptions),
            release: Notify::new(),
            journal,
            batch: config.publish_batch,
            batch_bytes: (config.largest_message / 2).min(4 * MIB),
        });
        tokio::spawn(publisher.clone().keep_releasing());
        tokio::spawn(publisher.clone().keep_sweeping(config.subscriber_timeout));
        publisher
    }

    pub(super) fn serves(&self, plane: Plane) -> bool {
        self.planes.contains(&plane)
    }

    fn check_channel(&self, channel: i32) -> Result<(), Error> {
        let is_served = Plane::of(channel).is_some_and(|plane| self.serves(plane));
        require!(is_served, "channel {channel} is not served by this publisher");
        Ok(())
    }

    /// All of the messages, or none.
    pub fn publish_for_client(&self, request: GcsPublishRequest) -> Result<(), Error> {
        let messages = request.pub_messages.into_iter().map(|message| self.numbering.read(message));
        let messages = messages.collect::<Result<Vec<_>, _>>()?;
        messages.iter().try_for_each(|message| self.check_channel(message.channel_type))?;
        messages.into_iter().for_each(|message| self.publish(message));
        Ok(())
    }

    pub fn publish(&self, message: PubMessage) {
        if self.subscriptions.lock().post(message) {
            self.release.notify_one();
        }
    }

    /// Applies all of the commands, or none. Returns whether any of them must reach the store.
    pub fn command(&self, request: GcsSubscriberCommandBatchRequest) -> Result<bool, Error> {
        let id = SubscriberId::parse(&request.subscriber_id)?;
        let (sender, mut commands) = (SubscriberId::parse(&request.sender_id).unwrap_or(id), request.commands);
        for command in &mut commands {
            command.channel_type = self.numbering.read_channel(command.channel_type);
            self.check_channel(command.channel_type)?;
            require!(command.command_message_one_of.is_some(), "a command must subscribe or unsubscribe");
            require!(command.key_id.len() <= 4096, "a key can have at most 4096 bytes");
        }
        let is_subscribing = |command: &Command| {
            matches!(command.command_message_one_of, Some(CommandMessageOneOf::SubscribeMessage(_)))
        };
        let mut subscriptions = self.subscriptions.lock();
        if commands.iter().any(is_subscribing) {
            subscriptions.budget.check_fits(0).map_err(|full| tonic::Status::unavailable(full.to_string()))?;
        }
        let mut writes = Vec::new();
        for command in &commands {
            // Copied, so that one key does not keep the whole batch alive.
            let topic = Topic { channel: command.channel_type, key: Bytes::copy_from_slice(&command.key_id) };
            let sender = if is_subscribing(command) { Some(subscriptions.introduce(id, sender)) } else { None };
            if let Some(write) = self.record(id, &topic, sender) {
                writes.push(write);
            }
            if is_subscribing(command) {
                subscriptions.subscribe(id, topic)
            } else {
                subscriptions.unsubscribe(id, &topic)
            }
        }
        let is_stored = !writes.is_empty();
        self.store(writes);
        Ok(is_stored)
    }

    /// Held until there is something to say, or a second poll replaces it. `on_gap` is called if the subscriber has
    /// missed an entity's state, or has been forgotten, which the protocol has no way to tell it.
    pub async fn poll(
        &self,
        id: SubscriberId,
        request: GcsSubscriberPollRequest,
        on_gap: impl FnOnce(),
    ) -> GcsSubscriberPollReply {
        let acknowledged = (request.publisher_id == self.id).then_some(request.max_processed_sequence_id);
        let PollOutcome { has_gap, woken } = self.subscriptions.lock().on_poll(id, acknowledged);
        if has_gap && self.serves(Plane::Control) {
            on_gap();
        }
        let is_answered = match woken {
            Some(woken) => woken.await.is_ok(),
            None => true,
        };
        let pub_messages = match self.subscriptions.lock().mailbox(&id) {
            Some(mailbox) if is_answered => mailbox.batch(self.batch, self.batch_bytes),
            _ => Vec::new(),
        };
        GcsSubscriberPollReply { pub_messages, publisher_id: self.id.clone(), status: None }
    }

    pub fn forget_sender(&self, sender: SubscriberId) {
        let mut subscriptions = self.subscriptions.lock();
        for id in subscriptions.subscribers_of(sender) {
            self.forget(&mut subscriptions, id);
        }
    }

    pub fn budgets(&self) -> [Budget; 2] {
        let subscriptions = self.subscriptions.lock();
        [subscriptions.budget, subscriptions.backlog()]
    }

    pub fn dropped(&self) -> Dropped {
        self.subscriptions.lock().dropped
    }

    fn forget(&self, subscriptions: &mut Subscriptions, id: SubscriberId) {
        self.store(subscriptions.forget(id).iter().filter_map(|topic| self.record(id, topic, None)).collect());
    }

    /// The write for a subscription that begins, with its sender, or ends.
    fn record(&self, id: SubscriberId, topic: &Topic, sender: Option<SubscriberId>) -> Option<Write> {
        let key = || [&id.0[..], &[topic.channel as u8]].concat().into();
        let table = table_of(Plane::of(topic.channel)?);
        (self.journal.is_durable() && is_stored(topic)).then(|| Write {
            table: table.into(),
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
            let woken = self.subscriptions.lock().release();
            tokio::time::sleep((PAUSE_PER_SUBSCRIBER * woken as u32).min(LONGEST_PAUSE)).await;
        }
    }

    async fn keep_sweeping(self: Arc<Self>, timeout: Duration) {
        loop {
            tokio::time::sleep(timeout).await;
            let mut subscriptions = self.subscriptions.lock();
            for id in subscriptions.sweep(timeout, Time::now()) {
                self.forget(&mut subscriptions, id);
            }
        }
    }
}
