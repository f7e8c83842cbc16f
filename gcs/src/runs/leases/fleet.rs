//! The leases of all of Muster's own live nodes, what they add up to, and which nodes have changed in this turn.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::NodeId;

use super::accounts::Accounts;
use super::lease::Lease;
use super::node::NodeLeases;

pub struct Fleet {
    nodes: BTreeMap<NodeId, NodeLeases>,
    changed: BTreeSet<NodeId>,
    pub accounts: Accounts,
}

impl Fleet {
    pub fn new(accounts: Accounts) -> Self {
        Self { nodes: BTreeMap::new(), changed: BTreeSet::new(), accounts }
    }

    pub fn insert(&mut self, node: NodeId, leases: NodeLeases) {
        self.accounts.on_node_joined(&leases.offered);
        self.nodes.insert(node, leases);
        self.changed.insert(node);
    }

    pub fn remove(&mut self, node: &NodeId) -> Option<NodeLeases> {
        let leases = self.nodes.remove(node)?;
        self.accounts.on_node_left(&leases.offered);
        leases.wanted().values().for_each(|lease| self.accounts.count(lease, -1));
        self.changed.remove(node);
        Some(leases)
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

    /// For a live node.
    pub fn want(&mut self, node: &NodeId, lease: Lease) {
        self.accounts.count(&lease, 1);
        self.get_mut(node).expect("the node is alive").want(lease);
    }

    /// Changes nothing for a lease that has been released.
    pub fn release(&mut self, node: &NodeId, lease: u64) {
        if let Some(lease) = self.get_mut(node).and_then(|leases| leases.release(lease)) {
            self.accounts.count(&lease, -1);
        }
    }

    /// Changes nothing for a lease that has been released.
    pub fn change(&mut self, node: &NodeId, lease: u64, change: impl FnOnce(&mut Lease)) {
        if let Some(lease) = self.nodes.get_mut(node).and_then(|leases| leases.change(lease)) {
            self.changed.insert(*node);
            self.accounts.count(lease, -1);
            change(lease);
            self.accounts.count(lease, 1);
        }
    }

    pub fn changed(&self) -> impl Iterator<Item = (&NodeId, &NodeLeases)> {
        self.changed.iter().map(|node| (node, &self.nodes[node]))
    }

    /// Unmarks each.
    pub fn for_each_changed(&mut self, mut visit: impl FnMut(NodeId, &mut NodeLeases)) {
        for node in std::mem::take(&mut self.changed) {
            visit(node, self.nodes.get_mut(&node).expect("removing a node unmarks it"));
        }
    }
}
