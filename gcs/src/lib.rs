//! Muster's control plane. docs/development/architecture.md is the map.
//!
//! A request enters through `server`, and is decided by the state machine in [`runs`], which chooses among [`nodes`]
//! with [`placement`]. [`machine`] runs it, and tells nobody of the outcome until it is in the [`store`].

pub mod blocking;
pub mod budget;
pub mod machine;
pub mod nodes;
pub mod placement;
pub mod runs;
mod server;
mod settings;
pub mod store;

use std::sync::Arc;

use muster_common::id::Id;
use muster_common::{NodeId, Time};

pub use server::{
    Additions, Departure, Front, Gcs, NodeProvider, Plan, Scope, Standalone, Started, Startup, Takeover,
    is_console_data, sign_in_link,
};
pub use settings::{Mode, Settings, StoreSettings};

use machine::Host;
use nodes::poller::{Policy, Poller, Probe, Purpose};
use nodes::reports::{Report, Reports};
use store::events::Events;
use store::kv::Kv;
use store::{CLUSTER_KEY, Contents, Journal, KV, KV_RECEIPTS, META, Write};

/// What there is one of, whichever kinds of node the cluster has.
pub struct Core {
    /// Made with the store, so that a GCS on another store is of another cluster.
    pub cluster_id: String,
    /// The Unix time of this start in microseconds, and later than every earlier start even if the clock went back.
    /// Revisions and sequence numbers count up from it.
    pub epoch: u64,
    pub store_was_empty: bool,
    pub journal: Journal,
    pub host: Arc<Host>,
    pub reports: Reports,
    pub poller: Poller,
    pub kv: Kv,
    pub events: Arc<Events>,
}

impl Core {
    /// Takes its own tables from `contents`, and leaves the rest for the state machines.
    pub fn new(settings: &Settings, journal: Journal, contents: &mut Contents) -> anyhow::Result<Arc<Self>> {
        const EPOCH_KEY: &str = "epoch";
        const MORE_THAN_ONE_START_COUNTS: u64 = 1_000_000;
        let cluster_id =
            contents.text(META, CLUSTER_KEY).map_or_else(|| Id::<8, 'c'>::random().to_string(), Into::into);
        let previous = contents.text(META, EPOCH_KEY).and_then(|epoch| epoch.parse::<u64>().ok()).unwrap_or_default();
        let epoch = Time::now().unix_us().max(previous + MORE_THAN_ONE_START_COUNTS);
        let identity =
            vec![Write::put(META, CLUSTER_KEY, cluster_id.clone()), Write::put(META, EPOCH_KEY, epoch.to_string())];
        journal.submit(identity, || ());
        journal.load_cold(contents);

        let events = Arc::new(Events::resume(epoch, contents, &journal)?);
        let core = Self {
            cluster_id,
            epoch,
            store_was_empty: contents.is_empty(),
            host: Host::new(journal.clone(), events.clone(), settings.max_dead_nodes, Time::now),
            reports: Reports::default(),
            poller: Poller::start(settings.poll_limits(), settings.poll_tick, settings.poller_threads())?,
            kv: Kv::new(contents.take(KV), settings.max_kv_size as usize, journal.clone(), events.clone())
                .with_receipts(contents.take(KV_RECEIPTS))?,
            journal,
            events,
        };
        Ok(Arc::new(core))
    }

    /// Starts hearing from a node of either kind, once its joining is durable.
    pub fn connect_node(
        &self,
        node: NodeId,
        report: Arc<Report>,
        probes: impl IntoIterator<Item = (Purpose, Policy, Arc<dyn Probe>)>,
    ) {
        self.reports.open(node, report);
        for (purpose, policy, probe) in probes {
            self.poller.add((node, purpose), policy, probe);
        }
    }

    /// Stops its polls, those in flight included, and drops its report.
    pub fn disconnect_node(&self, node: NodeId) {
        self.poller.remove(node);
        self.reports.close(&node);
    }
}
