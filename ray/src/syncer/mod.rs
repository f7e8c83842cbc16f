//! The relay through which raylets learn each other's resources.
//!
//! The newest message of each node stands once in a log, and a stream is only a position in that log. So a slow
//! reader skips to the latest versions and costs no memory. What is new is released in batches: a batch is encoded
//! once, and every stream that has kept up sends those same bytes.
//!
//! After a release comes a pause in proportion to the work that it caused. A small or quiet cluster therefore never
//! waits, and a busy fleet gets fewer and larger batches for a steady share of a core.

mod framing;
mod log;
mod outbound;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use muster_common::Time;
use muster_gcs::budget::Budget;
use muster_proto::ray::syncer::{CommandsSyncMessage, MessageType, RaySyncMessage, ResourceViewSyncMessage};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;

pub use framing::Framing;

use self::log::{Position, ViewLog};
use self::outbound::Outbound;
use crate::ids::NodeId;

/// The pause for each stream that a release wakes, and for each KiB that it sends to each. They are several times
/// what the write costs, which holds the relay to a fraction of one core.
const PAUSE_PER_STREAM: Duration = Duration::from_micros(100);
const PAUSE_PER_KIB: Duration = Duration::from_nanos(800);
/// A timer cannot wait for less.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

struct Stream {
    /// Tells it from a later stream of the same node.
    number: u64,
    sent: Position,
    waker: Option<Waker>,
    last_heard: Option<Time>,
}

struct SyncState {
    log: ViewLog,
    quiet_until: Time,
    streams: HashMap<NodeId, Stream>,
    opened: u64,
}

pub struct Syncer {
    state: Mutex<SyncState>,
    unreleased: Notify,
}

impl Syncer {
    pub fn start(framing: Framing) -> Arc<Self> {
        let state =
            SyncState { log: ViewLog::new(framing), quiet_until: Time::default(), streams: HashMap::new(), opened: 0 };
        let syncer = Arc::new(Self { state: Mutex::new(state), unreleased: Notify::new() });
        tokio::spawn(syncer.clone().keep_releasing());
        syncer
    }

    /// Replaces the node's earlier stream. It starts with everything that is held.
    pub fn open(self: &Arc<Self>, node: NodeId) -> Outbound {
        let mut state = self.state.lock();
        state.opened += 1;
        let number = state.opened;
        if let Some(mut replaced) =
            state.streams.insert(node, Stream { number, sent: 0, waker: None, last_heard: None })
        {
            replaced.wake();
        }
        Outbound::new(self.clone(), node, number)
    }

    /// Returns false, and does nothing, if the stream has been replaced or its node forgotten.
    pub fn close(&self, node: NodeId, number: u64) -> bool {
        let mut state = self.state.lock();
        let is_current = state.stream(&node, number).is_some();
        if is_current {
            state.forget(node);
        }
        is_current
    }

    pub fn forget(&self, node: NodeId) {
        self.state.lock().forget(node);
    }

    /// Returns whether the stream is still the node's current one.
    pub fn on_heard(&self, node: &NodeId, number: u64) -> bool {
        let mut state = self.state.lock();
        let Some(stream) = state.stream(node, number) else { return false };
        stream.last_heard = Some(Time::now());
        true
    }

    /// The time since the node's open stream last spoke.
    pub fn silence_of(&self, node: &NodeId) -> Option<Duration> {
        Some(Time::now() - self.state.lock().streams.get(node)?.last_heard?)
    }

    pub fn is_news(&self, origin: NodeId, message: &RaySyncMessage) -> bool {
        self.state.lock().log.is_news(origin, message)
    }

    /// An urgent message does not wait for the pause to end.
    pub fn relay(&self, origin: NodeId, message: RaySyncMessage, is_urgent: bool) {
        let mut state = self.state.lock();
        if !state.log.is_news(origin, &message) {
            return;
        }
        if let Err(full) = state.log.append(origin, message) {
            tracing::error!(%origin, "a view is not relayed: {full}");
        } else if is_urgent || Time::now() >= state.quiet_until {
            state.release();
        } else if state.log.unreleased() == 1 {
            self.unreleased.notify_one();
        }
    }

    pub fn view_of(&self, node: NodeId) -> Option<ResourceViewSyncMessage> {
        Message::decode(self.state.lock().log.newest_of(node, MessageType::ResourceView)?).ok()
    }

    pub fn commands_of(&self, node: NodeId) -> Option<CommandsSyncMessage> {
        Message::decode(self.state.lock().log.newest_of(node, MessageType::Commands)?).ok()
    }

    pub fn budget(&self) -> Budget {
        self.state.lock().log.budget
    }

    /// What the stream has yet to send, after which `waker` tells of more. `None` if the stream is to end.
    fn unsent(&self, node: NodeId, number: u64, waker: &Waker) -> Option<VecDeque<Bytes>> {
        let mut state = self.state.lock();
        let released = state.log.released();
        let stream = state.stream(&node, number)?;
        stream.waker = Some(waker.clone());
        let sent = std::mem::replace(&mut stream.sent, released);
        Some(state.log.catch_up(node, sent))
    }

    async fn keep_releasing(self: Arc<Self>) {
        loop {
            self.unreleased.notified().await;
            let pause = self.state.lock().quiet_until - Time::now();
            tokio::time::sleep(pause).await;
            // If the pause has begun anew, a message came just in time to do this.
            let mut state = self.state.lock();
            if Time::now() >= state.quiet_until {
                state.release();
            } else if state.log.unreleased() > 0 {
                self.unreleased.notify_one();
            }
        }
    }
}

impl SyncState {
    fn stream(&mut self, node: &NodeId, number: u64) -> Option<&mut Stream> {
        self.streams.get_mut(node).filter(|stream| stream.number == number)
    }

    fn forget(&mut self, node: NodeId) {
        if let Some(mut stream) = self.streams.remove(&node) {
            stream.wake();
        }
        self.log.forget(node);
    }

    fn release(&mut self) {
        if self.log.unreleased() == 0 {
            return;
        }
        let kib = (self.log.release() / 1024) as u32;
        let pause = (PAUSE_PER_STREAM + PAUSE_PER_KIB * kib).saturating_mul(self.streams.len() as u32);
        self.quiet_until = Time::now() + if pause < SHORTEST_PAUSE { Duration::ZERO } else { pause.min(LONGEST_PAUSE) };
        self.streams.values_mut().for_each(Stream::wake);
    }
}

impl Stream {
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
