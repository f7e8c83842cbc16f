//! How raylets learn each other's resources.
//!
//! The newest message of each node stands once in a [`log`], and a stream is only a place in that log. So a slow reader
//! skips to the latest versions and costs no memory. The [`Relay`] decides when each stream moves on, and this file
//! gives it a lock and a clock.

mod framing;
mod log;
mod news;
mod outbound;
mod relay;

use std::sync::Arc;
use std::time::Duration;

use muster_common::{Resources, Time};
use muster_gcs::budget::Budget;
use muster_proto::ray::syncer::{CommandsSyncMessage, MessageType, RaySyncMessage, ResourceViewSyncMessage};
use muster_proto::ray::{RequestWorkerLeaseRequest, ResourcesData};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;

pub use framing::Framing;
pub use news::Change;
pub use relay::{Relay, Thinning};

use self::outbound::Outbound;
use crate::ids::NodeId;
use crate::overview::queued;

pub(crate) struct Syncer {
    relay: Mutex<Relay>,
    /// The relay's next time has come closer.
    sooner: Notify,
}

/// What the raylet must find a node for, if the request leaves the choice to it.
pub fn shape_to_place(request: &RequestWorkerLeaseRequest) -> Option<Resources> {
    let leaves_choice = !request.grant_or_reject && !request.is_selected_based_on_locality;
    let spec = request.lease_spec.as_ref().filter(|_| leaves_choice)?;
    let shape = [&spec.required_placement_resources, &spec.required_resources].into_iter().find(|it| !it.is_empty())?;
    Some(Resources::nearest(shape.clone()))
}

impl Syncer {
    pub fn start(framing: Framing, thinning: Thinning) -> Arc<Self> {
        let syncer = Arc::new(Self { relay: Mutex::new(Relay::new(framing, thinning)), sooner: Notify::new() });
        tokio::spawn(syncer.clone().keep_time());
        syncer
    }

    /// Replaces the node's earlier stream.
    pub fn open(self: &Arc<Self>, node: NodeId) -> Outbound {
        Outbound::new(self.clone(), node, self.change(|relay, _| relay.open(node)))
    }

    /// Whatever is then due is done at once.
    pub fn change<T>(&self, change: impl FnOnce(&mut Relay, Time) -> T) -> T {
        let (relay, now) = (&mut *self.relay.lock(), Time::now());
        let planned = relay.next_time();
        let outcome = change(relay, now);
        relay.on_time(now);
        if relay.next_time() < planned {
            self.sooner.notify_one();
        }
        outcome
    }

    /// Returns whether the stream is still the node's current one.
    pub fn on_heard(&self, node: &NodeId, number: u64) -> bool {
        self.relay.lock().on_heard(node, number, Time::now())
    }

    pub fn on_load(&self, node: &NodeId, load: &ResourcesData) {
        let demands = load.resource_load_by_shape.iter().flat_map(|load| &load.resource_demands);
        let movable = demands.filter(|it| queued(it) > 0 && !news::is_bound_to(&load.resources_total, &it.shape));
        let shapes = movable.map(|demand| Resources::nearest(demand.shape.clone())).collect();
        self.relay.lock().on_load(node, shapes, Time::now());
    }

    /// The time since the node's open stream last spoke.
    pub fn silence_of(&self, node: &NodeId) -> Option<Duration> {
        self.relay.lock().last_heard(node).map(|heard| Time::now() - heard)
    }

    pub fn is_news(&self, origin: NodeId, message: &RaySyncMessage) -> bool {
        self.relay.lock().is_news(origin, message)
    }

    pub fn view_of(&self, node: NodeId) -> Option<ResourceViewSyncMessage> {
        Message::decode(self.relay.lock().log.newest_of(node, MessageType::ResourceView)?).ok()
    }

    pub fn commands_of(&self, node: NodeId) -> Option<CommandsSyncMessage> {
        Message::decode(self.relay.lock().log.newest_of(node, MessageType::Commands)?).ok()
    }

    pub fn budget(&self) -> Budget {
        self.relay.lock().log.budget
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            let due = {
                let mut relay = self.relay.lock();
                relay.on_time(Time::now());
                relay.next_time()
            };
            match due {
                Time::NEVER => self.sooner.notified().await,
                _ => _ = tokio::time::timeout(due - Time::now(), self.sooner.notified()).await,
            }
        }
    }
}
