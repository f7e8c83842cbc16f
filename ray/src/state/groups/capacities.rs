//! What each Ray node has free: its latest view, corrected for the bundles that the view does not know of yet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_common::{Quantity, Resources};
use muster_gcs::nodes::reports::Report;
use muster_gcs::placement::{Available, Capacity, CapacityIndex, Demand};
use muster_proto::ray::Bundle;

use crate::ids::{GroupId, NodeId};

/// Every node has one of each resource named so, without saying so.
const IMPLICIT: &str = "node:__internal_implicit_resource_";

#[derive(Default)]
pub struct Capacities {
    nodes: BTreeMap<NodeId, View>,
    /// Brought up to date only when a group waits, so that a cluster without groups does not pay for it.
    pub(super) pool: CapacityIndex,
    stale: BTreeSet<NodeId>,
    /// The implicit resources that live groups ask for, and how many bundles do.
    implicit: BTreeMap<String, usize>,
}

/// What a node's view does not say.
pub struct Standing {
    pub is_ready: bool,
    pub draining: bool,
}

/// A raylet that commits a bundle adds a marker resource to its totals. So a view says which bundles it counts, and
/// one that was already on its way cannot erase a reservation.
struct View {
    report: Arc<Report>,
    /// By marker: bundles that the view does not count yet.
    held: BTreeMap<String, Resources>,
    /// By marker: bundles that the view still counts, though they are gone.
    freed: BTreeMap<String, Resources>,
}

fn marker(group: GroupId, bundle: &Bundle) -> String {
    format!("bundle_group_{}_{group}", bundle.bundle_id.as_ref().map_or(0, |id| id.bundle_index))
}

fn implicit_in(demands: &[Demand]) -> impl Iterator<Item = &str> {
    let names = demands.iter().flat_map(|demand| demand.resources.iter()).map(|(name, _)| name);
    names.filter(|name| name.starts_with(IMPLICIT))
}

impl View {
    fn counts(&self, marker: &str) -> bool {
        self.report.total.get(marker) > Quantity::ZERO
    }

    fn correct(&self, mut available: Resources) -> Resources {
        self.freed.values().for_each(|resources| available.add(resources));
        self.held.values().for_each(|resources| available.subtract(resources));
        available
    }
}

impl Capacities {
    /// The total and the available resources, as Ray's clients see them.
    pub fn of_live_nodes(&self) -> impl Iterator<Item = (&NodeId, Resources, Resources)> {
        self.nodes.iter().map(|(node, view)| {
            let mut total = view.report.total.clone();
            let mut available = view.correct(view.report.available.clone());
            total.retain(|name| !name.starts_with(IMPLICIT));
            available.retain(|name| !name.starts_with(IMPLICIT));
            (node, total, available)
        })
    }

    pub(in crate::state) fn open(&mut self, node: NodeId, report: Arc<Report>) {
        self.nodes.insert(node, View { report, held: BTreeMap::new(), freed: BTreeMap::new() });
        self.touch(node);
    }

    pub(super) fn close(&mut self, node: &NodeId) {
        self.nodes.remove(node);
        self.stale.remove(node);
        self.pool.remove(node);
    }

    pub(in crate::state) fn on_view(&mut self, node: NodeId, report: Arc<Report>) {
        let Some(view) = self.nodes.get_mut(&node).filter(|view| report.version > view.report.version) else { return };
        view.held.retain(|marker, _| report.total.get(marker) == Quantity::ZERO);
        view.freed.retain(|marker, _| report.total.get(marker) > Quantity::ZERO);
        view.report = report;
        self.touch(node);
    }

    pub(in crate::state) fn touch(&mut self, node: NodeId) {
        self.stale.insert(node);
    }

    pub(super) fn hold(&mut self, node: NodeId, group: GroupId, bundle: &Bundle, resources: &Resources) {
        let (Some(view), marker) = (self.nodes.get_mut(&node), marker(group, bundle)) else { return };
        self.pool.take(node, resources, &[]);
        if view.freed.remove(&marker).is_none() {
            view.held.insert(marker, resources.clone());
        }
    }

    /// The raylet has dropped the bundle, or never took it.
    pub(super) fn release(&mut self, node: NodeId, group: GroupId, bundle: &Bundle) {
        let (Some(view), marker) = (self.nodes.get_mut(&node), marker(group, bundle)) else { return };
        view.held.remove(&marker);
        if view.counts(&marker) {
            view.freed.insert(marker, Resources::nearest(super::as_ray_counts(&bundle.unit_resources)));
        }
        self.touch(node);
    }

    pub(super) fn add_implicit(&mut self, demands: &[Demand]) {
        for name in implicit_in(demands) {
            let bundles = self.implicit.entry(name.to_owned()).or_default();
            if *bundles == 0 {
                self.stale.extend(self.nodes.keys());
            }
            *bundles += 1;
        }
    }

    pub(super) fn remove_implicit(&mut self, demands: &[Demand]) {
        for name in implicit_in(demands) {
            *self.implicit.get_mut(name).expect("it was added") -= 1;
        }
        self.implicit.retain(|_, bundles| *bundles > 0);
    }

    pub(super) fn has_news(&self) -> bool {
        !self.stale.is_empty() || self.pool.has_grown()
    }

    pub(super) fn refresh(&mut self, standing: impl Fn(&NodeId) -> Standing) {
        for node in std::mem::take(&mut self.stale) {
            self.pool.set(node, self.capacity(&self.nodes[&node], standing(&node), &[]));
        }
    }

    /// A pool that is up to date, for a reader. `demands` may name further implicit resources.
    pub(in crate::state) fn snapshot(
        &self,
        standing: impl Fn(&NodeId) -> Standing,
        demands: &[Demand],
    ) -> CapacityIndex {
        let mut pool = CapacityIndex::default();
        self.nodes.iter().for_each(|(node, view)| pool.set(*node, self.capacity(view, standing(node), demands)));
        pool
    }

    fn capacity(&self, view: &View, Standing { is_ready, draining }: Standing, demands: &[Demand]) -> Capacity {
        let mut total = view.report.total.clone();
        let mut available = view.report.available.clone();
        for name in self.implicit.keys().map(String::as_str).chain(implicit_in(demands)) {
            if total.get(name) == Quantity::ZERO {
                total.set(name, Quantity::ONE);
                available.set(name, Quantity::ONE);
            }
        }
        let room =
            |resources, is_open| Available { resources, gpus: None, slots: if is_open { usize::MAX } else { 0 } };
        Capacity {
            total: room(total, true),
            free: room(view.correct(available), is_ready),
            labels: view.report.labels.clone(),
            draining,
            ..Capacity::default()
        }
    }

    pub(super) fn check_invariants<'a>(&'a self, live_nodes: impl Iterator<Item = &'a NodeId>) {
        self.pool.check_invariants();
        assert!(live_nodes.eq(self.nodes.keys()));
    }

    /// How many corrections are in force. None should be once the cluster is at rest.
    pub fn corrections(&self) -> usize {
        self.nodes.values().map(|view| view.held.len() + view.freed.len()).sum()
    }
}
