//! The leases of all of Muster's own live nodes, and which of them have changed in this turn.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::NodeId;
use muster_proto::v1::Goal;

use super::leases::NodeLeases;
use super::run::Replica;

#[derive(Default)]
pub(super) struct Fleet {
    nodes: BTreeMap<NodeId, NodeLeases>,
    changed: BTreeSet<NodeId>,
}

impl Fleet {
    pub fn insert(&mut self, node: NodeId, leases: NodeLeases) {
        self.nodes.insert(node, leases);
        self.changed.insert(node);
    }

    pub fn remove(&mut self, node: &NodeId) {
        self.nodes.remove(node);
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

    /// Replicas that have ended are passed over.
    pub fn set_goal<'a>(&mut self, replicas: impl IntoIterator<Item = &'a Replica>, goal: Goal) {
        for replica in replicas {
            if let Some(leases) = self.get_mut(&replica.node) {
                leases.set_goal(replica.lease, goal);
            }
        }
    }

    pub fn release(&mut self, replica: &Replica) {
        if let Some(leases) = self.get_mut(&replica.node) {
            leases.release(replica.lease);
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
}
