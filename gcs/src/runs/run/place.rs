//! Where a run's leases are.

use muster_common::NodeId;
use muster_proto::store::ReplicaRecord;

/// One lease on one node.
#[derive(Clone)]
pub struct Place {
    pub node: NodeId,
    pub node_name: String,
    pub lease: u64,
    pub gpus: Vec<u32>,
}

/// Where an attempt runs.
#[derive(Clone, Default)]
pub struct Placement {
    /// By rank.
    pub replicas: Vec<Place>,
    /// Where rank 0 is reached.
    pub master_host: String,
    pub master_port: u32,
}

pub struct OutputLocation {
    pub node: NodeId,
    /// The node's successors have its output too.
    pub node_name: String,
    pub lease: u64,
}

impl Place {
    pub fn output(&self) -> OutputLocation {
        OutputLocation { node: self.node, node_name: self.node_name.clone(), lease: self.lease }
    }

    pub fn record(&self) -> ReplicaRecord {
        ReplicaRecord { node_id: self.node.bytes(), lease_id: self.lease, gpus: self.gpus.clone(), ended: false }
    }

    pub fn restore(record: ReplicaRecord, node_name: String) -> anyhow::Result<Self> {
        Ok(Self { node: NodeId::parse(&record.node_id)?, node_name, lease: record.lease_id, gpus: record.gpus })
    }
}
