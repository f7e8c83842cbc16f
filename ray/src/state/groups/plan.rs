//! A group's missing bundles, as a request to the core's placement.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::labels::Term;
use muster_gcs::placement::{Assignment, Basis, CapacityIndex, Demand, Request, Shape, Strategy, Veto};
use muster_proto::ray::PlacementStrategy;

use super::domains;
use super::group::Group;
use crate::ids::{GroupId, NodeId};

/// Groups of equal shape fit in the same places, so only the oldest of them is tried.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GroupShape {
    /// Set if where it fits also depends on its own past.
    only_for: Option<GroupId>,
    strategy: Strategy,
    topology_label: Option<String>,
    /// How many missing bundles have each demand.
    demands: BTreeMap<Demand, usize>,
}

impl Shape for GroupShape {
    type Lane = ();
    type Precedence = ();

    fn lane(&self) -> &() {
        &()
    }

    fn demands(&self) -> impl Iterator<Item = &Demand> {
        self.demands.keys()
    }
}

/// One way to place the missing bundles.
pub struct Plan {
    demands: Vec<Demand>,
    strategy: Strategy,
    occupied: Vec<NodeId>,
    preferred: Option<NodeId>,
    /// The value of its topology label that all of the group's nodes would have.
    topology_value: Option<String>,
}

pub(super) struct Placement {
    /// One for each missing bundle, in order.
    pub assignments: Vec<Assignment>,
    pub topology_value: Option<String>,
}

impl Plan {
    pub fn request<'a>(&'a self, veto: Veto<'a>) -> Request<'a> {
        let Self { demands, strategy, occupied, preferred, .. } = self;
        Request { occupied, preferred: *preferred, veto, ..Request::new(demands.iter().collect(), *strategy) }
    }
}

impl Group {
    pub(super) fn shape(&self, only_for: Option<GroupId>) -> GroupShape {
        let mut demands = BTreeMap::new();
        for index in self.unplaced() {
            *demands.entry(self.demands[index].clone()).or_default() += 1;
        }
        GroupShape { only_for, strategy: self.strategy(), topology_label: self.topology_label().cloned(), demands }
    }

    /// One, or one for each value that its topology label could take. With `using`, only those that may use that node.
    pub fn plans(&self, nodes: &CapacityIndex, using: Option<NodeId>) -> impl Iterator<Item = Plan> {
        let occupied = Vec::from_iter(self.placed().into_keys());
        let values = match self.topology_label() {
            None => vec![None],
            Some(label) => self.topology_values(label, !occupied.is_empty(), nodes, using).map(Some).collect(),
        };
        values.into_iter().map(move |topology_value| {
            let mut demands = Vec::from_iter(self.unplaced().map(|index| self.demands[index].clone()));
            if let (Some(label), Some(value)) = (self.topology_label(), &topology_value) {
                demands.iter_mut().for_each(|demand| demand.selector.0.push(Term::equal(label.clone(), value.clone())));
            }
            let preferred = NodeId::parse(&self.record.soft_target_node_id).ok();
            Plan { demands, strategy: self.strategy(), occupied: occupied.clone(), preferred, topology_value }
        })
    }

    pub(super) fn place(
        &self,
        nodes: &CapacityIndex,
        basis: Basis,
        using: Option<NodeId>,
        veto: Veto,
    ) -> Option<Placement> {
        self.plans(nodes, using).find_map(|plan| {
            let request = plan.request(veto);
            let mut assignments = nodes.place(&request, basis)?;
            if basis == Basis::Free && plan.strategy == Strategy::Pack {
                assignments = domains::tighten(assignments, &request, nodes);
            }
            Some(Placement { assignments, topology_value: plan.topology_value })
        })
    }

    pub(super) fn fits(&self, nodes: &CapacityIndex, basis: Basis) -> bool {
        self.place(nodes, basis, None, &|_, _| false).is_some()
    }

    /// A value is chosen anew only when every bundle is lost. There is always one, so that there is a plan to explain.
    fn topology_values(
        &self,
        label: &str,
        has_bundles: bool,
        nodes: &CapacityIndex,
        using: Option<NodeId>,
    ) -> impl Iterator<Item = String> + use<> {
        let mut values = match self.record.topology_assignments.get(label) {
            Some(kept) if has_bundles => BTreeSet::from([kept.clone()]),
            _ => {
                let range = using.map_or(NodeId::MIN..=NodeId::NIL, |node| node..=node);
                let offered = BTreeSet::from_iter(nodes.range(range).filter_map(|(_, node)| node.labels.get(label)));
                offered.into_iter().cloned().collect()
            }
        };
        if values.is_empty() {
            values.insert(String::new());
        }
        values.into_iter()
    }

    fn strategy(&self) -> Strategy {
        match self.record.strategy() {
            PlacementStrategy::Pack => Strategy::Pack,
            PlacementStrategy::Spread => Strategy::Spread,
            PlacementStrategy::StrictPack => Strategy::StrictPack,
            PlacementStrategy::StrictSpread => Strategy::StrictSpread,
        }
    }
}
