//! Where a run's leases are.

use muster_common::NodeId;
use muster_proto::store::ReplicaRecord;
use muster_proto::v1::GrantedGpu;

/// One lease on one node.
#[derive(Clone)]
pub struct Place {
    pub node: NodeId,
    pub node_name: String,
    pub lease: u64,
    pub gpus: Vec<u32>,
    /// By `gpus`. Empty if the node has named none.
    pub gpu_uuids: Vec<String>,
    /// In bytes, once the attempt has ended.
    pub printed: u64,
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
    /// In bytes. 0 if that is not known.
    pub printed: u64,
}

impl Placement {
    pub fn node_names(&self) -> Vec<String> {
        self.replicas.iter().map(|replica| replica.node_name.clone()).collect()
    }
}

impl Place {
    pub fn granted_gpus(&self) -> impl Iterator<Item = GrantedGpu> {
        let uuids = self.gpu_uuids.iter().cloned().chain(std::iter::repeat(String::new()));
        self.gpus.iter().zip(uuids).map(|(index, uuid)| GrantedGpu {
            node_name: self.node_name.clone(),
            index: *index,
            uuid,
        })
    }

    pub fn output(&self) -> OutputLocation {
        OutputLocation { node: self.node, node_name: self.node_name.clone(), lease: self.lease, printed: self.printed }
    }

    pub fn record(&self) -> ReplicaRecord {
        ReplicaRecord {
            node_id: self.node.bytes(),
            lease_id: self.lease,
            gpus: self.gpus.clone(),
            gpu_uuids: self.gpu_uuids.clone(),
            printed: self.printed,
            ended: false,
        }
    }

    pub fn restore(record: ReplicaRecord, node_name: String) -> anyhow::Result<Self> {
        let ReplicaRecord { node_id, lease_id, gpus, gpu_uuids, printed, .. } = record;
        Ok(Self { node: NodeId::parse(&node_id)?, node_name, lease: lease_id, gpus, gpu_uuids, printed })
    }
}
