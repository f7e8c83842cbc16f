//! One of Ray's nodes, as Ray's clients see it.

use bytes::Bytes;
use muster_common::{Address, Invalid, Resources, Time};
use muster_gcs::machine::Row;
use muster_gcs::nodes::{self, NodeEntry};
use muster_proto::ray::gcs_node_info::GcsNodeState;
use muster_proto::ray::node_death_info::Reason;
use muster_proto::ray::{GcsNodeAddressAndLiveness, GcsNodeInfo};
use muster_proto::v1::{Death, DeathCause, NodeKind};
use prost::Message;

use crate::ids::NodeId;
use crate::wire::{encoded, stored_address};

#[derive(Clone)]
pub struct RayNode {
    pub info: GcsNodeInfo,
    /// Its `GcsNodeAddressAndLiveness`, encoded once, since every new raylet asks for every node's.
    pub brief: Bytes,
}

impl RayNode {
    pub(super) fn new(info: GcsNodeInfo) -> Self {
        Self { brief: brief_of(&info), info }
    }

    pub fn is_alive(&self) -> bool {
        self.info.state() == GcsNodeState::Alive
    }

    pub fn name(&self) -> &str {
        name_of(&self.info)
    }
}

impl Row for RayNode {
    fn encode(&self) -> Bytes {
        encoded(&self.info)
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.info.encoded_len() + self.brief.len()
    }
}

/// What the GCS saw of a node's death, for which stock's record has no room.
#[derive(Clone)]
pub(super) struct DeathRecord(pub Death);

impl Row for DeathRecord {
    fn encode(&self) -> Bytes {
        encoded(&self.0)
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.0.encoded_len()
    }
}

/// For a node that registers.
pub(super) fn check_address(info: &GcsNodeInfo) -> Result<(), Invalid> {
    let port =
        u16::try_from(info.node_manager_port).map_err(|_| Invalid("the node manager's port is not a port".into()))?;
    Address::new(&info.node_manager_address, port).map(drop)
}

/// The node as the membership table has it.
pub(super) fn entry_of(id: NodeId, info: &GcsNodeInfo) -> NodeEntry {
    let death = (info.state() == GcsNodeState::Dead).then(|| {
        let cause = info.death_info.clone().unwrap_or_default();
        let kind =
            if cause.reason() == Reason::UnexpectedTermination { DeathCause::Unspecified } else { DeathCause::Left };
        nodes::death(kind, &cause.reason_message, Time::from_unix_ms(info.end_time_ms))
    });
    NodeEntry {
        id,
        name: name_of(info).into(),
        kind: NodeKind::Ray,
        version: String::new(),
        address: stored_address(&info.node_manager_address, info.node_manager_port),
        tls: false,
        certificate_names_the_node: false,
        maintenance: Default::default(),
        gcs_ip: None,
        token_id: String::new(),
        total: Resources::nearest(info.resources_total.clone()),
        labels: info.labels.clone(),
        joined_at_ms: info.start_time_ms,
        drain: None,
        death,
    }
}

pub fn brief_of(info: &GcsNodeInfo) -> Bytes {
    encoded(&GcsNodeAddressAndLiveness {
        node_id: info.node_id.clone(),
        node_manager_address: info.node_manager_address.clone(),
        node_manager_port: info.node_manager_port,
        object_manager_port: info.object_manager_port,
        state: info.state,
        death_info: info.death_info.clone(),
    })
}

fn name_of(info: &GcsNodeInfo) -> &str {
    if info.node_name.is_empty() { &info.node_manager_address } else { &info.node_name }
}
