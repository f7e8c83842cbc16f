//! What the state machines of one GCS share.

use std::sync::Arc;

use arc_swap::ArcSwap;
use muster_common::metrics::{Histogram, Scrape, exponential_buckets};
use muster_common::{Time, time};
use parking_lot::Mutex;

use crate::nodes::{Membership, NodeList};
use crate::store::Journal;
use crate::store::events::Events;

pub struct Host {
    pub journal: Journal,
    pub(super) events: Arc<Events>,
    /// Every turn holds this, after its machine's own lock, so turns are stored in the order of their decisions.
    pub(super) membership: Mutex<Membership>,
    pub(super) stored_nodes: ArcSwap<NodeList>,
    pub(super) clock: Box<dyn Fn() -> Time + Send + Sync>,
    /// Of [`time::follow_wall_clock`], before any machine read its deadlines. A follower does not follow the clock.
    pub(super) first_clock_step: i64,
    pub(super) turn_seconds: Histogram,
}

impl Host {
    pub fn new(
        journal: Journal,
        events: Arc<Events>,
        max_dead_nodes: usize,
        clock: impl Fn() -> Time + Send + Sync + 'static,
    ) -> Arc<Self> {
        let membership = Membership::new(max_dead_nodes);
        Arc::new(Self {
            journal,
            events,
            stored_nodes: ArcSwap::from_pointee(membership.snapshot()),
            membership: Mutex::new(membership),
            clock: Box::new(clock),
            first_clock_step: time::follow_wall_clock(),
            turn_seconds: Histogram::new(exponential_buckets(0.000_004, 4.0, 10)),
        })
    }

    /// The nodes as they are stored. It takes no lock.
    pub fn nodes(&self) -> Arc<NodeList> {
        self.stored_nodes.load_full()
    }

    pub fn scrape(&self, scrape: &mut Scrape) {
        scrape.histogram("muster_turn_duration_seconds", "How long decisions held the lock", &self.turn_seconds);
    }
}
