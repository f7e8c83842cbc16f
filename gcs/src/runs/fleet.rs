//! The leases of all of Muster's own live nodes, whose they are, and which nodes have changed in this turn.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::NodeId;
use muster_proto::v1::Goal;

use super::accounts::{Accounts, Amounts, amounts};
use super::leases::{Lease, NodeLeases};
use super::run::Replica;

#[derive(Default)]
pub(super) struct Fleet {
    nodes: BTreeMap<NodeId, NodeLeases>,
    changed: BTreeSet<NodeId>,
    pub accounts: Accounts,
    /// What the nodes offered when they joined.
    pub total: Amounts,
}

impl Fleet {
    pub fn insert(&mut self, node: NodeId, leases: NodeLeases) {
        self.total.iter_mut().zip(amounts(&leases.offered)).for_each(|(total, more)| *total += more);
        self.nodes.insert(node, leases);
        self.changed.insert(node);
    }

    pub fn remove(&mut self, node: &NodeId) {
        let Some(leases) = self.nodes.remove(node) else { return };
        self.total.iter_mut().zip(amounts(&leases.offered)).for_each(|(total, less)| *total -= less);
        leases.wanted().values().for_each(|lease| self.on_released(lease));
        self.changed.remove(node);
    }

    pub fn get(&self, node: &NodeId) -> Option<&NodeLeases> {
        self.nodes.get(node)
    }

    pub fn get_mut(&mut self, node: &NodeId) -> Option<&mut NodeLeases> {
        let leases = self.nodes.get_mut(node)?;
        self.changed.insert(*node);
        Some(leases)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&NodeId, &NodeLeases)> {
        self.nodes.iter()
    }

    pub fn want(&mut self, place: &Replica, lease: Lease) {
        self.accounts.on_lease_wanted(&lease.shape.lane.owner, &lease.shape.demand.resources);
        self.get_mut(&place.node).expect("a node's death ends its replicas").want(place.lease, lease);
    }

    /// Replicas that have ended are passed over.
    pub fn set_goal<'a>(&mut self, replicas: impl IntoIterator<Item = &'a Replica>, goal: Goal) {
        for replica in replicas {
            if let Some(leases) = self.get_mut(&replica.node) {
                leases.set_goal(replica.lease, goal);
            }
        }
    }

    pub fn release(&mut self, replica: &Replica) {
        if let Some(lease) = self.get_mut(&replica.node).and_then(|leases| leases.release(replica.lease)) {
            self.on_released(&lease);
        }
    }

    pub fn changed(&self) -> impl Iterator<Item = (&NodeId, &NodeLeases)> {
        self.changed.iter().map(|node| (node, &self.nodes[node]))
    }

    pub fn for_each_changed(&mut self, mut visit: impl FnMut(NodeId, &mut NodeLeases)) {
        for node in std::mem::take(&mut self.changed) {
            visit(node, self.nodes.get_mut(&node).expect("removing a node unmarks it"));
        }
    }

    fn on_released(&mut self, lease: &Lease) {
        self.accounts.on_lease_released(&lease.shape.lane.owner, &lease.shape.demand.resources);
    }
}
