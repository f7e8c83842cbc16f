//! Choosing nodes for the groups that wait. Each is tried on its own, so one that does not fit holds up no other.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::labels::Term;
use muster_common::{Invalid, require};
use muster_gcs::nodes::Members;
use muster_gcs::placement::{Assignment, Basis, CapacityIndex, Demand, Request, Strategy, Veto};
use muster_proto::ray::PlacementStrategy;
use muster_proto::ray::placement_group_stats::SchedulingState;

use super::capacities::Standing;
use super::{Group, Groups};
use crate::ids::{GroupId, NODE_ID_LABEL, NodeId};
use crate::state::{RayNode, State, Turn};

/// Keeps one turn short.
const TRIES_PER_TURN: usize = 256;

/// A topology label and its value.
type TopologyValue = Option<(String, String)>;

/// One way to place a group's missing bundles: with a value for its topology label, if it has one.
pub struct Attempt {
    pub demands: Vec<Demand>,
    occupied: Vec<NodeId>,
    assignment: TopologyValue,
}

impl Group {
    /// The label whose value all bundles share. A strategy for the node's own id only repeats the group's.
    pub fn topology_label(&self) -> Option<&String> {
        self.record.topology_strategy.keys().find(|label| *label != NODE_ID_LABEL)
    }

    pub(super) fn check_topology(&self) -> Result<(), Invalid> {
        let further = Vec::from_iter(self.record.topology_strategy.iter().filter(|(label, _)| *label != NODE_ID_LABEL));
        let is_supported = further.len() <= 1
            && further.iter().all(|(_, strategy)| **strategy == PlacementStrategy::StrictPack as i32);
        require!(is_supported, "a topology strategy can have one label beside the node's, and only STRICT_PACK on it");
        Ok(())
    }

    /// A topology value is chosen anew only when every bundle is lost.
    pub fn attempts(&self, pool: &CapacityIndex) -> impl Iterator<Item = Attempt> {
        let occupied = Vec::from_iter(self.placed().into_keys());
        let assignments = match self.topology_label() {
            None => vec![None],
            Some(label) => {
                let kept = self.record.topology_assignments.get(label).filter(|_| !occupied.is_empty());
                let offered = pool.iter().filter_map(|(_, node)| node.labels.get(label)).filter(|_| kept.is_none());
                let values = BTreeSet::from_iter(offered.chain(kept));
                let values =
                    if values.is_empty() { vec![String::new()] } else { values.into_iter().cloned().collect() };
                values.into_iter().map(|value| Some((label.clone(), value))).collect()
            }
        };
        assignments.into_iter().map(move |assignment| {
            let term = assignment.clone().map(|(key, value)| Term::equal(key, value));
            let mut demands = Vec::from_iter(self.unplaced().map(|index| self.demands[index].clone()));
            demands.iter_mut().for_each(|demand| demand.selector.0.extend(term.clone()));
            Attempt { demands, occupied: occupied.clone(), assignment }
        })
    }

    pub fn request<'a>(&self, attempt: &'a Attempt, veto: Veto<'a>) -> Request<'a> {
        let strategy = match self.record.strategy() {
            PlacementStrategy::Pack => Strategy::Pack,
            PlacementStrategy::Spread => Strategy::Spread,
            PlacementStrategy::StrictPack => Strategy::StrictPack,
            PlacementStrategy::StrictSpread => Strategy::StrictSpread,
        };
        let preferred = NodeId::parse(&self.record.soft_target_node_id).ok();
        Request { demands: attempt.demands.iter().collect(), strategy, occupied: &attempt.occupied, preferred, veto }
    }

    fn place(&self, pool: &CapacityIndex, basis: Basis, veto: Veto) -> Option<(Vec<Assignment>, TopologyValue)> {
        self.attempts(pool)
            .find_map(|attempt| Some((pool.place(&self.request(&attempt, veto), basis)?, attempt.assignment)))
    }
}

impl Groups {
    pub(in crate::state) fn may_place(&self) -> bool {
        !self.untried.is_empty() || (!self.waiting.is_empty() && self.capacities.has_news())
    }
}

pub(in crate::state) fn standing<'a>(
    nodes: &'a BTreeMap<NodeId, RayNode>,
    membership: &'a Members,
) -> impl Fn(&NodeId) -> Standing {
    |node| Standing { is_ready: nodes[node].is_ready(), draining: membership.is_draining(node) }
}

impl State {
    pub(in crate::state) fn place_groups(&mut self, turn: &mut Turn) {
        if !self.groups.may_place() {
            return;
        }
        let Groups { capacities, waiting, untried, live, .. } = &mut self.groups;
        capacities.refresh(standing(&self.nodes, &turn.membership.snapshot()));
        // A group that did not fit can fit only if a node that has gained room takes one of its bundles.
        let grown = capacities.pool.take_grown();
        let gains = |group: &Group| {
            let mut rooms = grown.iter().filter_map(|node| capacities.pool.get(node));
            rooms.any(|node| group.unplaced().any(|index| node.free.fits(&group.demands[index].resources)))
        };
        if !grown.is_empty() {
            untried.extend(waiting.iter().filter(|(.., id)| gains(&live[id])));
        }
        for (.., id) in Vec::from_iter(std::iter::from_fn(|| untried.pop_first()).take(TRIES_PER_TURN)) {
            self.try_to_place(id, turn);
        }
    }

    fn try_to_place(&mut self, id: GroupId, turn: &mut Turn) {
        let Groups { capacities, unsettled, live, .. } = &mut self.groups;
        let group = live.get_mut(&id).expect("a waiting group is live");
        let veto = |node: &NodeId, _: &_, _: &_| unsettled.contains_key(&(id, *node));
        let stats = group.stats();
        stats.scheduling_attempt = stats.scheduling_attempt.saturating_add(1);
        stats.scheduling_started_time_ns = turn.now.unix_ns();
        let Some((spots, assignment)) = group.place(&capacities.pool, Basis::Free, &veto) else {
            let is_feasible = group.place(&capacities.pool, Basis::Total, &veto).is_some();
            let state = if is_feasible { SchedulingState::NoResources } else { SchedulingState::Infeasible };
            return group.stats().set_scheduling_state(state);
        };
        group.stats().set_scheduling_state(SchedulingState::SchedulingStarted);
        group.record.topology_assignments.extend(assignment);
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        group.unplaced().zip(spots).for_each(|(index, spot)| nodes.entry(spot.node).or_default().push(index));
        // Undoing a prepare makes a raylet kill all of the group's workers, whichever bundles they are in. So a node
        // that has surviving bundles gets a round of its own, which never needs undoing.
        if let Some(host) = group.placed().into_keys().find(|host| nodes.contains_key(host)) {
            nodes.retain(|node, _| *node == host);
        }
        self.begin_round(id, nodes, turn);
    }
}
