//! Which raylet is sent what, and when. It does no I/O, and is given the time.
//!
//! Views serve only to choose a node for a lease. So in a large fleet they are *thinned*:
//!
//! - A raylet that is *deciding* gets every newest view, in batches.
//! - Every raylet gets bulletins, with the views that must not wait.
//! - A *sweep* brings the rest up to date, one cohort after another. That bounds every error of the other two.
//!
//! No view is left out for being like the last, since it is what undoes a raylet's own edits to its copy. After each
//! kind of sending comes a pause in proportion to the work that it caused, so a small or quiet cluster never waits.

use std::collections::{HashMap, HashSet, VecDeque};
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use muster_common::{Resources, Time};
use muster_proto::ray::syncer::{MessageType, RaySyncMessage};

use super::Framing;
use super::log::{Place, Position, Scope, ViewLog};
use super::news::{Change, Shapes};
use crate::ids::NodeId;

/// The pause for each stream that a batch wakes, and for each KiB that it sends to each. They are several times what
/// the write costs, which holds the relay to a fraction of one core.
const PAUSE_PER_STREAM: Duration = Duration::from_micros(80);
const PAUSE_PER_KIB: Duration = Duration::from_nanos(800);
/// A timer cannot wait for less.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const SHORTEST_THINNED_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// At each batch a raylet scans the fleet for each shape that waits. This is several times one step of that.
const REST_PER_SHAPE_AND_NODE: Duration = Duration::from_micros(4);

/// In a smaller fleet, a batch for everyone costs a pause of less than a raylet's own 100 ms between views.
const THINNED_FROM: usize = 256;
const STAYS_DECIDING: Duration = Duration::from_secs(30);
const COHORTS: usize = 16;
/// It leaves a second for delivery, so that no raylet's copy is 10 s old.
const LONGEST_SWEEP: Duration = Duration::from_secs(9);
/// How many times longer the sweep pauses than a batch of the same size.
const SWEEP_THRIFT: u32 = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Thinning {
    InLargeFleets,
    /// For tests: a fleet of any size is treated as the largest and busiest.
    Always,
}

#[derive(Default)]
struct Stream {
    /// Tells it from a later stream of the same node.
    number: u64,
    place: Place,
    /// What it may send when it is next polled.
    due: Option<Scope>,
    waker: Option<Waker>,
    last_heard: Option<Time>,
    decides_until: Time,
    /// As of its last report of its load.
    waiting_shapes: usize,
    rests_until: Time,
    /// Until then, its own bad news waits for the sweep. A node that keeps filling and emptying would flood the fleet.
    has_warned_until: Time,
}

pub struct Relay {
    pub(super) log: ViewLog,
    streams: HashMap<NodeId, Stream>,
    opened: u64,
    thinning: Thinning,
    hosts_of_drivers: HashSet<NodeId>,
    in_demand: Shapes,

    next_batch: Time,
    /// The end of the log at the latest batch.
    batched: Position,
    /// When a deciding raylet that has missed a release may be sent it.
    owed_at: Time,
    next_bulletin: Time,
    /// Of what is to be in the next bulletin. `None` if nothing is.
    urgent_bytes: Option<usize>,
    sweep: Sweep,
}

#[derive(Default)]
struct Sweep {
    next_turn: Time,
    next_cohort: usize,
    /// The end of the log at each cohort's latest turn.
    swept: [Position; COHORTS],
    /// How many turns it takes until every stream has all that is released.
    turns_left: usize,
}

impl Relay {
    pub fn new(framing: Framing, thinning: Thinning) -> Self {
        Self {
            log: ViewLog::new(framing),
            streams: HashMap::new(),
            opened: 0,
            thinning,
            hosts_of_drivers: HashSet::new(),
            in_demand: Shapes::default(),
            next_batch: Time::AT_ONCE,
            batched: 0,
            owed_at: Time::NEVER,
            next_bulletin: Time::AT_ONCE,
            urgent_bytes: None,
            sweep: Sweep::default(),
        }
    }

    /// Replaces the node's earlier stream, and returns the new one's number. It starts with all that is released.
    pub fn open(&mut self, node: NodeId) -> u64 {
        self.opened += 1;
        let stream = Stream { number: self.opened, due: Some(Scope::Everything), ..Stream::default() };
        if let Some(mut replaced) = self.streams.insert(node, stream) {
            replaced.wake();
        }
        self.opened
    }

    /// Returns false, and does nothing, if the stream has been replaced or its node forgotten.
    pub fn close(&mut self, node: NodeId, number: u64) -> bool {
        let is_current = self.stream(&node, number).is_some();
        if is_current {
            self.forget(node);
        }
        is_current
    }

    pub fn forget(&mut self, node: NodeId) {
        if let Some(mut stream) = self.streams.remove(&node) {
            stream.wake();
        }
        self.log.forget(node);
    }

    /// Returns whether the stream is still the node's current one.
    pub fn on_heard(&mut self, node: &NodeId, number: u64, now: Time) -> bool {
        self.stream(node, number).map(|stream| stream.last_heard = Some(now)).is_some()
    }

    /// When the node's open stream last spoke.
    pub fn last_heard(&self, node: &NodeId) -> Option<Time> {
        self.streams.get(node)?.last_heard
    }

    pub fn is_news(&self, origin: NodeId, message: &RaySyncMessage) -> bool {
        message.version > self.log.version_of(origin, message.message_type()).unwrap_or(-1)
    }

    pub fn on_message(&mut self, origin: NodeId, message: RaySyncMessage, change: Option<Change>, now: Time) {
        if !self.is_news(origin, &message) {
            return;
        }
        let is_urgent = message.message_type() == MessageType::Commands
            || self.log.version_of(origin, MessageType::ResourceView).is_none()
            || change.is_some_and(|change| self.is_urgent(origin, &change, now));
        let bytes = message.sync_message.len();
        match self.log.append(origin, message, is_urgent) {
            Ok(()) if is_urgent => *self.urgent_bytes.get_or_insert(0) += bytes,
            Ok(()) => {}
            Err(full) => tracing::error!(%origin, "a view is not relayed: {full}"),
        }
    }

    pub fn set_hosts_drivers(&mut self, node: NodeId, hosts_drivers: bool) {
        if hosts_drivers {
            self.hosts_of_drivers.insert(node);
            self.refresh(&node);
        } else {
            self.hosts_of_drivers.remove(&node);
        }
    }

    /// The raylet is about to be asked to find a node for this.
    pub fn on_asked(&mut self, node: &NodeId, shape: Resources, now: Time) {
        self.in_demand.note(shape, now + STAYS_DECIDING);
        let Some(stream) = self.streams.get_mut(node) else { return };
        let was_deciding = std::mem::replace(&mut stream.decides_until, now + STAYS_DECIDING) > now;
        if !was_deciding {
            self.refresh(node);
        }
    }

    /// `waiting` are the shapes of the work that the raylet could send elsewhere.
    pub fn on_load(&mut self, node: &NodeId, waiting: Vec<Resources>, now: Time) {
        if let Some(stream) = self.streams.get_mut(node) {
            stream.waiting_shapes = waiting.len();
        }
        waiting.into_iter().for_each(|shape| self.on_asked(node, shape, now));
    }

    /// Sends the raylet all that it lacks, once. For one that has refused a lease, and so believes another node free.
    pub fn refresh(&mut self, node: &NodeId) {
        if let Some(stream) = self.streams.get_mut(node).filter(|it| it.place.position < self.log.end()) {
            stream.let_send(Scope::Everything);
        }
    }

    /// What the stream has yet to send, after which `waker` tells of more. `None` if the stream is to end.
    pub fn unsent(&mut self, node: NodeId, number: u64, waker: &Waker) -> Option<VecDeque<Bytes>> {
        let stream = self.streams.get_mut(&node).filter(|stream| stream.number == number)?;
        stream.waker = Some(waker.clone());
        Some(stream.due.take().map(|scope| self.log.catch_up(node, &mut stream.place, scope)).unwrap_or_default())
    }

    pub fn next_time(&self) -> Time {
        self.batch_time().min(self.bulletin_time()).min(self.sweep_time())
    }

    pub fn on_time(&mut self, now: Time) {
        if now < self.next_time() {
            return;
        }
        let (is_thinned, fleet) = (self.is_thinned(), self.streams.len());
        let has_bulletin = now >= self.bulletin_time();
        let has_batch = now >= self.batch_time() || !is_thinned;
        let cohort = (now >= self.sweep_time()).then_some(self.sweep.next_cohort);
        if is_thinned && self.log.has_unreleased() {
            self.sweep.turns_left = COHORTS;
        }
        self.log.release();
        self.in_demand.expire(now);
        if has_bulletin {
            self.log.issue_bulletin();
        }

        let (mut batched, mut swept) = (0, 0);
        self.owed_at = Time::NEVER;
        for (node, stream) in self.streams.iter_mut().filter(|(_, it)| it.place.position < self.log.end()) {
            let is_deciding = !is_thinned || now < stream.decides_until || self.hosts_of_drivers.contains(node);
            if is_deciding && has_batch && now >= stream.rests_until {
                batched += 1;
                let steps = if is_thinned { stream.waiting_shapes.saturating_mul(fleet) } else { 0 };
                stream.rests_until = now + times(REST_PER_SHAPE_AND_NODE, steps).min(LONGEST_PAUSE);
                stream.let_send(Scope::Everything);
            } else if cohort == Some(stream.number as usize % COHORTS) {
                swept += 1;
                stream.let_send(Scope::Everything);
            } else {
                if is_deciding {
                    self.owed_at = self.owed_at.min(stream.rests_until);
                }
                if has_bulletin {
                    stream.let_send(Scope::Bulletins);
                }
            }
        }

        if has_batch {
            let bytes = self.log.bytes_after(std::mem::replace(&mut self.batched, self.log.end()));
            self.next_batch = now + self.bounded(cost(batched, bytes));
        }
        if has_bulletin {
            let cost = cost(fleet, self.urgent_bytes.take().unwrap_or(0));
            // Where everyone gets every batch, a bulletin is only a batch that comes early.
            self.next_bulletin = now + self.bounded(if is_thinned { cost } else { cost / 4 });
        }
        if cohort.is_some() {
            self.end_turn_of_sweep(swept, now);
        }
    }

    fn end_turn_of_sweep(&mut self, streams: usize, now: Time) {
        let Sweep { next_turn, next_cohort, swept, turns_left } = &mut self.sweep;
        let bytes = self.log.bytes_after(std::mem::replace(&mut swept[*next_cohort], self.log.end()));
        let longest = LONGEST_SWEEP / COHORTS as u32;
        let pause = match self.thinning {
            Thinning::InLargeFleets => (cost(streams, bytes) * SWEEP_THRIFT).clamp(SHORTEST_THINNED_PAUSE, longest),
            Thinning::Always => longest,
        };
        // A late turn does not delay the later ones.
        *next_turn = now + pause.saturating_sub(now - *next_turn);
        *next_cohort = (*next_cohort + 1) % COHORTS;
        *turns_left = turns_left.saturating_sub(1);
    }

    fn batch_time(&self) -> Time {
        if self.log.has_unreleased() { self.next_batch } else { self.next_batch.max(self.owed_at) }
    }

    fn bulletin_time(&self) -> Time {
        self.urgent_bytes.map_or(Time::NEVER, |_| self.next_bulletin)
    }

    fn sweep_time(&self) -> Time {
        let is_wanted = self.sweep.turns_left > 0 || (self.is_thinned() && self.log.has_unreleased());
        if is_wanted { self.sweep.next_turn } else { Time::NEVER }
    }

    fn is_thinned(&self) -> bool {
        self.thinning == Thinning::Always || self.streams.len() >= THINNED_FROM
    }

    /// Work for a bundle waits until it is in its node's totals, but in a large fleet that makes its raylet a deciding
    /// one. Bad news keeps full nodes from passing a lease around, each in the belief that another is free.
    fn is_urgent(&mut self, origin: NodeId, change: &Change, now: Time) -> bool {
        if change.is_of_the_machine() {
            return true;
        }
        if !self.is_thinned() {
            return change.is_of_totals();
        }
        let may_warn = self.streams.get_mut(&origin).filter(|stream| stream.has_warned_until <= now);
        let warns = may_warn.filter(|_| self.in_demand.is_bad_news(change));
        warns.map(|stream| stream.has_warned_until = now + LONGEST_SWEEP).is_some()
    }

    fn bounded(&self, pause: Duration) -> Duration {
        match pause {
            _ if self.is_thinned() => pause.clamp(SHORTEST_THINNED_PAUSE, LONGEST_PAUSE),
            _ if pause < SHORTEST_PAUSE => Duration::ZERO,
            _ => pause.min(LONGEST_PAUSE),
        }
    }

    fn stream(&mut self, node: &NodeId, number: u64) -> Option<&mut Stream> {
        self.streams.get_mut(node).filter(|stream| stream.number == number)
    }
}

impl Stream {
    fn let_send(&mut self, scope: Scope) {
        self.due = self.due.max(Some(scope));
        self.wake();
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// The pause that is due for sending so many bytes on each of so many streams.
fn cost(streams: usize, bytes: usize) -> Duration {
    times(PAUSE_PER_STREAM + times(PAUSE_PER_KIB, bytes / 1024), streams)
}

fn times(duration: Duration, count: usize) -> Duration {
    duration.saturating_mul(count.try_into().unwrap_or(u32::MAX))
}
