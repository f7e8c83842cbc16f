//! One of Ray's nodes.

use bytes::Bytes;
use muster_common::{Address, Invalid, Resources, Time};
use muster_gcs::nodes::{self, Member};
use muster_proto::ray::autoscaler::DrainNodeRequest;
use muster_proto::ray::gcs_node_info::GcsNodeState;
use muster_proto::ray::node_death_info::Reason;
use muster_proto::ray::{GcsNodeAddressAndLiveness, GcsNodeInfo};
use muster_proto::v1::{DeathCause, NodeKind};

use crate::ids::NodeId;
use crate::wire::{deadline, encoded};

/// The reason given for `muster drain`. To Ray a deadline is only a forecast; for these drains the GCS enforces it.
pub const OPERATORS_DRAIN: &str = "drained by an operator";

pub struct RayNode {
    pub info: GcsNodeInfo,
    /// Its `GcsNodeAddressAndLiveness`, encoded once, since every new raylet asks for every node's.
    pub brief: Bytes,
    /// The drain that its raylet accepted.
    pub drain: Option<DrainNodeRequest>,
    /// How many calls must return, after a restart of the GCS, before the node gets new work.
    pub(super) recovery_steps: u8,
}

impl RayNode {
    pub(super) fn new(info: GcsNodeInfo) -> Self {
        Self { brief: brief_of(&info), info, drain: None, recovery_steps: 0 }
    }

    pub fn is_alive(&self) -> bool {
        self.info.state() == GcsNodeState::Alive
    }

    pub fn is_ready(&self) -> bool {
        self.is_alive() && self.recovery_steps == 0
    }

    /// When the GCS is to shut the node down, which may be [`Time::NEVER`].
    pub(super) fn end_of_drain(&self) -> Time {
        let enforced = self.drain.as_ref().filter(|drain| drain.reason_message == OPERATORS_DRAIN);
        enforced.map_or(Time::NEVER, |drain| deadline(drain.deadline_timestamp_ms))
    }
}

/// The node as the membership table has it.
pub(super) fn member_of(info: &GcsNodeInfo) -> Result<Member, Invalid> {
    let port =
        u16::try_from(info.node_manager_port).map_err(|_| Invalid("the node manager's port is not a port".into()))?;
    let death = (info.state() == GcsNodeState::Dead).then(|| {
        let cause = info.death_info.clone().unwrap_or_default();
        let kind =
            if cause.reason() == Reason::UnexpectedTermination { DeathCause::Unspecified } else { DeathCause::Left };
        nodes::death(kind, &cause.reason_message, Time::from_unix_ms(info.end_time_ms))
    });
    Ok(Member {
        id: NodeId::parse(&info.node_id)?,
        name: if info.node_name.is_empty() { &info.node_manager_address } else { &info.node_name }.clone(),
        kind: NodeKind::Ray,
        address: Address::new(&info.node_manager_address, port)?,
        tls: false,
        gcs_ip: None,
        total: Resources::nearest(info.resources_total.clone()),
        labels: info.labels.clone(),
        joined_at_ms: info.start_time_ms,
        drain: None,
        death,
    })
}

pub(super) fn brief_of(info: &GcsNodeInfo) -> Bytes {
    encoded(&GcsNodeAddressAndLiveness {
        node_id: info.node_id.clone(),
        node_manager_address: info.node_manager_address.clone(),
        node_manager_port: info.node_manager_port,
        object_manager_port: info.object_manager_port,
        state: info.state,
        death_info: info.death_info.clone(),
    })
}
