//! What each Ray node has free: its latest view, corrected for the bundles that the view does not know of yet.
//!
//! A raylet that commits a bundle adds a marker resource to its totals, so a view says which bundles it counts. A
//! correction lasts exactly until a view agrees with it, and so one that was already on its way cannot erase a
//! reservation.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use muster_common::{Labels, Quantity, Resources};
use muster_gcs::nodes::reports::Report;
use muster_gcs::placement::{Available, Capacity, CapacityIndex, Demand};
use muster_proto::ray::Bundle;

use super::group::as_ray_counts;
use crate::ids::{GroupId, NodeId};
use crate::state::step::ITEMS_PER_TURN;

/// Every node has one of each resource named so, without saying so.
const IMPLICIT: &str = "node:__internal_implicit_resource_";

/// Of every live node.
#[derive(Clone, Default)]
pub struct Views(OrdMap<NodeId, Arc<View>>);

#[derive(Clone)]
pub struct View {
    report: Arc<Report>,
    /// By marker: bundles that the view does not count yet.
    held: BTreeMap<String, Resources>,
    /// By marker: bundles that the view still counts, though they are gone.
    freed: BTreeMap<String, Resources>,
}

/// What a node's view does not say.
pub struct NodeFlags {
    pub is_ready: bool,
    pub is_draining: bool,
}

/// As Ray's clients see them.
#[derive(Default)]
pub struct NodeResources {
    pub total: Resources,
    pub available: Resources,
}

/// The views, and an index of them that is brought up to date only while a group waits. So a cluster without groups
/// does not pay for it.
#[derive(Default)]
pub(super) struct Capacities {
    views: Views,
    pub index: CapacityIndex,
    /// The keys of `views`, in a form that can become `stale` at no cost.
    nodes: OrdSet<NodeId>,
    /// Nodes that have changed since the last refresh began.
    stale: OrdSet<NodeId>,
    /// Nodes that the refresh under way has yet to reach.
    refreshing: OrdSet<NodeId>,
    /// The implicit resources that live groups ask for, and how many bundles do.
    implicit: BTreeMap<String, usize>,
}

impl NodeResources {
    pub fn of(report: &Report) -> Self {
        Self::new(report.total.clone(), report.available.clone())
    }

    fn new(mut total: Resources, mut available: Resources) -> Self {
        total.retain(|name| !name.starts_with(IMPLICIT));
        available.retain(|name| !name.starts_with(IMPLICIT));
        Self { total, available }
    }
}

impl Views {
    pub fn resources_of(&self, node: &NodeId) -> Option<NodeResources> {
        let view = self.0.get(node)?;
        Some(NodeResources::new(view.report.total.clone(), view.corrected(view.report.available.clone())))
    }

    pub fn get(&self, node: &NodeId) -> Option<&View> {
        self.0.get(node).map(|view| &**view)
    }

    /// Every node, beginning at `start`.
    pub fn around(&self, start: NodeId) -> impl Iterator<Item = (&NodeId, &View)> {
        self.0.range(start..).chain(self.0.range(..start)).map(|(node, view)| (node, &**view))
    }

    pub fn corrections(&self) -> usize {
        self.0.values().map(|view| view.held.len() + view.freed.len()).sum()
    }

    /// An index of a reader's own, in which to place `demands`.
    pub fn index(&self, nodes: impl Iterator<Item = (NodeId, NodeFlags)>, demands: &[Demand]) -> CapacityIndex {
        let implicit = Vec::from_iter(implicit_in(demands));
        let mut index = CapacityIndex::default();
        for (node, flags) in nodes {
            if let Some(view) = self.0.get(&node) {
                index.set(node, view.capacity(flags, implicit.iter().copied()));
            }
        }
        index
    }

    fn get_mut(&mut self, node: &NodeId) -> Option<&mut View> {
        self.0.get_mut(node).map(Arc::make_mut)
    }
}

impl View {
    pub fn labels(&self) -> &Labels {
        &self.report.labels
    }

    pub fn total(&self, name: &str) -> Quantity {
        self.report.total.get(name)
    }

    pub fn free(&self, name: &str) -> Quantity {
        if name.starts_with(IMPLICIT) && self.total(name) == Quantity::ZERO {
            return Quantity::ONE;
        }
        let with_freed = self.freed.values().fold(self.report.available.get(name), |sum, it| sum + it.get(name));
        self.held.values().fold(with_freed, |left, it| left - it.get(name))
    }

    fn corrected(&self, mut available: Resources) -> Resources {
        self.freed.values().for_each(|resources| available.add(resources));
        self.held.values().for_each(|resources| available.subtract(resources));
        available
    }

    fn capacity<'a>(&self, flags: NodeFlags, implicit: impl Iterator<Item = &'a str>) -> Capacity {
        let mut total = self.report.total.clone();
        let mut available = self.report.available.clone();
        for name in implicit {
            if total.get(name) == Quantity::ZERO {
                total.set(name, Quantity::ONE);
                available.set(name, Quantity::ONE);
            }
        }
        let slots = if flags.is_ready { usize::MAX } else { 0 };
        Capacity {
            total: Available { resources: total, gpus: None, slots: usize::MAX },
            free: Available { resources: self.corrected(available), gpus: None, slots },
            labels: self.report.labels.clone(),
            draining: flags.is_draining,
            ..Capacity::default()
        }
    }
}

impl Capacities {
    pub fn views(&self) -> &Views {
        &self.views
    }

    pub fn add_node(&mut self, node: NodeId, report: Arc<Report>) {
        self.views.0.insert(node, Arc::new(View { report, held: BTreeMap::new(), freed: BTreeMap::new() }));
        self.nodes.insert(node);
        self.mark_stale(node);
    }

    pub fn remove_node(&mut self, node: &NodeId) {
        self.views.0.remove(node);
        for nodes in [&mut self.nodes, &mut self.stale, &mut self.refreshing] {
            nodes.remove(node);
        }
        self.index.remove(node);
    }

    pub fn on_view(&mut self, node: NodeId, report: Arc<Report>) {
        let Some(view) = self.views.get_mut(&node) else { return };
        if report.version > view.report.version {
            view.held.retain(|marker, _| !counts(&report, marker));
            view.freed.retain(|marker, _| counts(&report, marker));
            view.report = report;
            self.mark_stale(node);
        }
    }

    pub fn mark_stale(&mut self, node: NodeId) {
        if !self.stale.contains(&node) && self.nodes.contains(&node) {
            self.stale.insert(node);
        }
    }

    pub fn hold(&mut self, node: NodeId, group: GroupId, bundle: &Bundle, resources: &Resources) {
        let Some(view) = self.views.get_mut(&node) else { return };
        self.index.take(node, resources, &[]);
        let marker = marker(group, bundle);
        if view.freed.remove(&marker).is_none() {
            view.held.insert(marker, resources.clone());
        }
    }

    /// The raylet has dropped the bundles, or never took them.
    pub fn release(&mut self, node: NodeId, group: GroupId, bundles: &[Bundle]) {
        let Some(view) = self.views.get_mut(&node) else { return };
        for bundle in bundles {
            let marker = marker(group, bundle);
            view.held.remove(&marker);
            if counts(&view.report, &marker) {
                view.freed.insert(marker, Resources::nearest(as_ray_counts(&bundle.unit_resources)));
            }
        }
        self.mark_stale(node);
    }

    pub fn add_implicit(&mut self, demands: &[Demand]) {
        for name in implicit_in(demands) {
            let bundles = self.implicit.entry(name.to_owned()).or_default();
            if *bundles == 0 {
                self.stale = self.nodes.clone();
                self.refreshing.clear();
            }
            *bundles += 1;
        }
    }

    pub fn remove_implicit(&mut self, demands: &[Demand]) {
        for name in implicit_in(demands) {
            let bundles = self.implicit.get_mut(name).expect("it was added");
            *bundles -= 1;
            if *bundles == 0 {
                self.implicit.remove(name);
            }
        }
    }

    pub fn is_stale(&self) -> bool {
        !self.stale.is_empty() || !self.refreshing.is_empty()
    }

    /// Does one turn's share. Returns whether the index now has all that was known when this refresh began; later
    /// changes wait for the next, so that a busy fleet cannot keep one from ending.
    pub fn refresh(&mut self, flags: impl Fn(&NodeId) -> NodeFlags) -> bool {
        if self.refreshing.is_empty() {
            std::mem::swap(&mut self.refreshing, &mut self.stale);
        }
        for _ in 0..ITEMS_PER_TURN {
            let Some(node) = self.refreshing.remove_min() else { break };
            let implicit = self.implicit.keys().map(String::as_str);
            self.index.set(node, self.views.0[&node].capacity(flags(&node), implicit));
        }
        self.refreshing.is_empty()
    }

    pub fn check_invariants(&self, live_nodes: impl Iterator<Item = NodeId>) {
        self.index.check_invariants();
        assert!(live_nodes.eq(self.nodes.iter().copied()));
        assert!(self.nodes.iter().eq(self.views.0.keys()));
        assert!(self.stale.iter().chain(&self.refreshing).all(|node| self.nodes.contains(node)));
    }
}

fn marker(group: GroupId, bundle: &Bundle) -> String {
    format!("bundle_group_{}_{group}", bundle.bundle_id.as_ref().map_or(0, |id| id.bundle_index))
}

fn counts(report: &Report, marker: &str) -> bool {
    report.total.get(marker) > Quantity::ZERO
}

fn implicit_in(demands: &[Demand]) -> impl Iterator<Item = &str> {
    let names = demands.iter().flat_map(|demand| demand.resources.iter()).map(|(name, _)| name);
    names.filter(|name| name.starts_with(IMPLICIT))
}
