//! The relay through which raylets learn each other's resources.
//!
//! The newest message of each node stands once in a log, and a stream is only a position in that log. So a slow
//! reader skips to the latest versions and costs no memory. What is new is released in batches: a batch is encoded
//! once, and every stream that has kept up sends those same bytes.
//!
//! After a release comes a pause in proportion to the work that it caused. A small or quiet cluster therefore never
//! waits, and a busy fleet gets fewer and larger batches for a steady share of a core.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::convert::Infallible;
use std::ops::{Bound, Range};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderValue};
use http_body::Frame;
use muster_common::Time;
use muster_common::rpc::frame_header;
use muster_gcs::budget::{Budget, MIB};
use muster_proto::ray::syncer::{MessageType, RaySyncMessage, RaySyncMessageBatch, ResourceViewSyncMessage};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;

use crate::ids::NodeId;
use crate::wire::{decoded, encoded};

/// The pause for each stream that a release wakes, and for each KiB that it sends to each. They are several times
/// what the write costs, which holds the relay to a fraction of one core.
const PAUSE_PER_STREAM: Duration = Duration::from_micros(100);
const PAUSE_PER_KIB: Duration = Duration::from_nanos(800);
/// A timer cannot wait for less.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Up to this size, one copy is cheaper than the further write that sharing around a gap needs.
const WORTH_COPYING: usize = 32 << 10;

/// A position in the log.
type Position = u64;

struct Entry {
    origin: NodeId,
    /// A `RaySyncMessageBatch` of this one message. Joined end to end, these make a larger batch.
    bytes: Bytes,
}

#[derive(Default)]
struct Batch {
    covers: Range<Position>,
    /// With its gRPC header.
    framed: Bytes,
    /// Where each node's own messages are, in order of node, since none is echoed to its origin.
    origins: Vec<(NodeId, Range<usize>)>,
}

struct Stream {
    /// Tells it from a later stream of the same node.
    number: u64,
    sent: Position,
    waker: Option<Waker>,
    last_heard: Option<Time>,
}

struct Relay {
    log: BTreeMap<Position, Entry>,
    /// The version and position of each node's newest message of each type.
    newest: HashMap<(NodeId, MessageType), (i64, Position)>,
    last: Position,
    /// The latest release. It ends at the position up to which streams may send.
    batch: Batch,
    quiet_until: Time,
    streams: HashMap<NodeId, Stream>,
    opened: u64,
    budget: Budget,
}

pub struct Syncer {
    relay: Mutex<Relay>,
    unreleased: Notify,
}

impl Syncer {
    pub fn start() -> Arc<Self> {
        let (log, newest, last, batch, quiet_until, streams, opened) = Default::default();
        let relay = Relay {
            log,
            newest,
            last,
            batch,
            quiet_until,
            streams,
            opened,
            budget: Budget::new("ray_views", 200_000, 1024 * MIB),
        };
        let syncer = Arc::new(Self { relay: Mutex::new(relay), unreleased: Notify::new() });
        tokio::spawn(syncer.clone().keep_releasing());
        syncer
    }

    /// Replaces the node's earlier stream. It starts with everything that is held.
    pub fn open(self: &Arc<Self>, node: NodeId) -> Outbound {
        let mut relay = self.relay.lock();
        relay.opened += 1;
        let number = relay.opened;
        let replaced = relay.streams.insert(node, Stream { number, sent: 0, waker: None, last_heard: None });
        replaced.and_then(|stream| stream.waker).inspect(|waker| waker.wake_by_ref());
        Outbound { syncer: self.clone(), node, number, frames: VecDeque::new(), has_ended: false }
    }

    /// Returns false, and does nothing, if the stream has been replaced or its node forgotten.
    pub fn close(&self, node: NodeId, number: u64) -> bool {
        let mut relay = self.relay.lock();
        let is_current = relay.streams.get(&node).is_some_and(|stream| stream.number == number);
        if is_current {
            relay.forget(node);
        }
        is_current
    }

    pub fn forget(&self, node: NodeId) {
        self.relay.lock().forget(node);
    }

    /// Returns whether the stream is still the node's current one.
    pub fn on_heard(&self, node: &NodeId, number: u64) -> bool {
        let mut relay = self.relay.lock();
        relay
            .streams
            .get_mut(node)
            .filter(|stream| stream.number == number)
            .map(|stream| stream.last_heard = Some(Time::now()))
            .is_some()
    }

    /// The time since the node's open stream last spoke.
    pub fn silence_of(&self, node: &NodeId) -> Option<Duration> {
        Some(Time::now() - self.relay.lock().streams.get(node)?.last_heard?)
    }

    pub fn is_news(&self, origin: NodeId, message: &RaySyncMessage) -> bool {
        self.relay.lock().is_news(origin, message)
    }

    /// An urgent message does not wait for the pause to end.
    pub fn relay(&self, origin: NodeId, message: RaySyncMessage, is_urgent: bool) {
        let (key, version) = ((origin, message.message_type()), message.version);
        let mut relay = self.relay.lock();
        if !relay.is_news(origin, &message) {
            return;
        }
        let bytes = encoded(&RaySyncMessageBatch { messages: vec![message] });
        relay.remove(key);
        if let Err(full) = relay.budget.room_for(bytes.len()) {
            return tracing::error!(%origin, "a view is not relayed: {full}");
        }
        relay.last += 1;
        let position = relay.last;
        relay.budget.add(bytes.len());
        relay.newest.insert(key, (version, position));
        relay.log.insert(position, Entry { origin, bytes });
        if is_urgent || Time::now() >= relay.quiet_until {
            relay.release();
        } else if position == relay.batch.covers.end + 1 {
            self.unreleased.notify_one();
        }
    }

    pub fn view_of(&self, node: NodeId) -> Option<ResourceViewSyncMessage> {
        let relay = self.relay.lock();
        let (_, position) = relay.newest.get(&(node, MessageType::ResourceView))?;
        let message = decoded::<RaySyncMessageBatch>(&relay.log[position].bytes).messages.pop()?;
        ResourceViewSyncMessage::decode(message.sync_message).ok()
    }

    pub fn budget(&self) -> Budget {
        self.relay.lock().budget
    }

    async fn keep_releasing(self: Arc<Self>) {
        loop {
            self.unreleased.notified().await;
            let pause = self.relay.lock().quiet_until - Time::now();
            tokio::time::sleep(pause).await;
            // If the pause has begun anew, a message came just in time to do this.
            let mut relay = self.relay.lock();
            if Time::now() >= relay.quiet_until {
                relay.release();
            } else if relay.last > relay.batch.covers.end {
                self.unreleased.notify_one();
            }
        }
    }
}

impl Relay {
    fn is_news(&self, origin: NodeId, message: &RaySyncMessage) -> bool {
        message.version > self.newest.get(&(origin, message.message_type())).map_or(-1, |(version, _)| *version)
    }

    fn remove(&mut self, key: (NodeId, MessageType)) {
        if let Some(entry) = self.newest.remove(&key).and_then(|(_, position)| self.log.remove(&position)) {
            self.budget.remove(entry.bytes.len());
        }
    }

    fn forget(&mut self, node: NodeId) {
        self.streams.remove(&node).and_then(|stream| stream.waker).inspect(|waker| waker.wake_by_ref());
        self.remove((node, MessageType::ResourceView));
        self.remove((node, MessageType::Commands));
    }

    fn entries(&self, after: Range<Position>) -> impl Iterator<Item = &Entry> + Clone {
        self.log.range((Bound::Excluded(after.start), Bound::Included(after.end))).map(|(_, entry)| entry)
    }

    fn release(&mut self) {
        let covers = self.batch.covers.end..self.last;
        if covers.is_empty() {
            return;
        }
        let mut end = frame_header(0).len();
        let spans = self.entries(covers.clone()).map(|entry| {
            end += entry.bytes.len();
            (entry.origin, end - entry.bytes.len()..end)
        });
        let mut origins = Vec::from_iter(spans);
        origins.sort_by_key(|(origin, _)| *origin);
        let framed = join(self.entries(covers.clone()).map(|entry| &entry.bytes[..]));

        let pause =
            (PAUSE_PER_STREAM + PAUSE_PER_KIB * (framed.len() / 1024) as u32).saturating_mul(self.streams.len() as u32);
        self.quiet_until = Time::now() + if pause < SHORTEST_PAUSE { Duration::ZERO } else { pause.min(LONGEST_PAUSE) };
        self.batch = Batch { covers, framed, origins };
        self.streams.values_mut().filter_map(|stream| stream.waker.take()).for_each(Waker::wake);
    }

    /// What takes `node` from `sent` to the latest release: nothing, or one gRPC message in a few pieces.
    fn catch_up(&self, node: NodeId, sent: Position) -> VecDeque<Bytes> {
        let Batch { covers, framed, origins } = &self.batch;
        let header = frame_header(0).len();
        if sent != covers.start {
            let others = self.entries(sent..covers.end).filter(|entry| entry.origin != node);
            return Some(join(others.map(|entry| &entry.bytes[..])))
                .filter(|framed| framed.len() > header)
                .into_iter()
                .collect();
        }
        let own = origins[origins.partition_point(|(origin, _)| *origin < node)..]
            .iter()
            .take_while(|(origin, _)| *origin == node);
        let (mut pieces, mut start) = (VecDeque::new(), header);
        for (_, gap) in own {
            pieces.push_back(framed.slice(start..gap.start));
            start = gap.end;
        }
        pieces.push_back(framed.slice(start..));
        pieces.retain(|piece| !piece.is_empty());
        match pieces.iter().map(Bytes::len).sum() {
            0 => pieces,
            _ if start == header => [framed.clone()].into(),
            1..=WORTH_COPYING => [join(pieces.iter().map(|piece| &piece[..]))].into(),
            length => {
                pieces.push_front(Bytes::copy_from_slice(&frame_header(length)));
                pieces
            }
        }
    }
}

/// One gRPC message.
fn join<'a>(pieces: impl Iterator<Item = &'a [u8]> + Clone) -> Bytes {
    let length = pieces.clone().map(<[u8]>::len).sum();
    let mut framed = BytesMut::with_capacity(frame_header(0).len() + length);
    framed.extend_from_slice(&frame_header(length));
    pieces.for_each(|piece| framed.extend_from_slice(piece));
    framed.freeze()
}

/// The body of a `StartSync` response. It is polled only when the connection can take more.
pub struct Outbound {
    syncer: Arc<Syncer>,
    node: NodeId,
    pub number: u64,
    frames: VecDeque<Bytes>,
    has_ended: bool,
}

impl http_body::Body for Outbound {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Self { syncer, node, number, frames, has_ended } = &mut *self;
        if frames.is_empty() {
            let mut relay = syncer.relay.lock();
            let released = relay.batch.covers.end;
            let Some(stream) = relay.streams.get_mut(node).filter(|stream| stream.number == *number) else {
                let trailers = HeaderMap::from_iter([(tonic::Status::GRPC_STATUS, HeaderValue::from_static("0"))]);
                return Poll::Ready((!std::mem::replace(has_ended, true)).then(|| Ok(Frame::trailers(trailers))));
            };
            stream.waker = Some(context.waker().clone());
            let sent = std::mem::replace(&mut stream.sent, released);
            if sent < released {
                *frames = relay.catch_up(*node, sent);
            }
        }
        frames.pop_front().map_or(Poll::Pending, |frame| Poll::Ready(Some(Ok(Frame::data(frame)))))
    }
}
