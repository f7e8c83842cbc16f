//! Muster's control plane. docs/architecture.md is the map.

pub mod alarms;
mod api;
pub mod archive;
pub mod budget;
pub mod events;
mod guest;
pub mod kv;
pub mod membership;
mod metrics;
pub mod owner;
mod page;
pub mod placement;
pub mod poller;
mod raylets;
pub mod reports;
pub mod runs;
mod server;
mod settings;
pub mod standalone;
pub mod store;
mod views;

use std::sync::Arc;

use muster_common::Time;
use parking_lot::Mutex;

pub use guest::Guest;
pub use page::{PageGuard, sign_in_link};
pub use server::Gcs;
pub use settings::{Mode, Settings, StoreSettings};

use events::Events;
use kv::Kv;
use membership::Membership;
use poller::Poller;
use reports::Reports;
use store::{Contents, Journal, KV, Location, META, Write};

/// What there is one of, whichever kinds of node the cluster has.
pub struct Core {
    /// The Unix time of this start in microseconds, and later than every earlier start even if the clock went back.
    /// Revisions and sequence numbers count up from it.
    pub epoch: u64,
    pub journal: Journal,
    pub membership: Mutex<Membership>,
    pub reports: Reports,
    pub poller: Poller,
    pub kv: Kv,
    pub events: Arc<Events>,
}

impl Core {
    /// Also returns what the store holds, for the state machines to take their tables from.
    pub fn open(settings: &Settings, store: &Location) -> anyhow::Result<(Arc<Self>, Contents)> {
        const EPOCH_KEY: &str = "epoch";
        const MORE_THAN_ONE_START_COUNTS: u64 = 1_000_000;
        let (journal, mut contents) = store.open()?;
        let previous = contents.text(META, EPOCH_KEY).and_then(|epoch| epoch.parse::<u64>().ok()).unwrap_or_default();
        let epoch = Time::now().unix_us().max(previous + MORE_THAN_ONE_START_COUNTS);
        journal.submit(vec![Write::put(META, EPOCH_KEY, epoch.to_string())], || ());

        let events = Arc::new(Events::new(epoch));
        let core = Self {
            epoch,
            membership: Mutex::new(Membership::new(settings.max_dead_nodes)),
            reports: Reports::default(),
            poller: Poller::start(settings.poll_limits(), settings.poll_tick)?,
            kv: Kv::new(contents.take(KV), settings.max_kv_size as usize, journal.clone(), events.clone()),
            journal,
            events,
        };
        Ok((Arc::new(core), contents))
    }
}
