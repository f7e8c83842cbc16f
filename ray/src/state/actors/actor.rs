//! One actor, where it is, and the rows that are stored beside its own.

use bytes::Bytes;
use muster_common::Time;
use muster_common::id::Id;
use muster_gcs::machine::Row;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::{ActorTableData, TaskSpec};
use prost::Message;

use crate::ids::{ActorId, GroupId, LeaseId, NodeId, WorkerId};
use crate::state::calls::WorkerAddress;
use crate::state::tables::QualifiedName;
use crate::wire::encoded;

/// Follows the node's id in a stored lease.
const UNKNOWN_STAGE: u8 = b'?';

#[derive(Clone)]
pub struct Actor {
    pub record: ActorTableData,
    pub(super) owner: WorkerAddress,
    pub(super) placement: Placement,
    /// How often it has been refused since it last had a worker.
    pub(super) refusals: u32,
    /// What the constructor still borrows, for the owner.
    pub(super) borrowed_refs: Vec<Bytes>,
    /// Held by a detached actor.
    pub(super) packages: Vec<String>,
    /// The size of its creation task, which counts towards the actors' budget.
    pub(super) task_bytes: usize,
}

/// Where an actor is, which is finer than the state that Ray's clients see.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Placement {
    /// Its arguments are unresolved, or it is dead.
    Nowhere,
    /// Until this node is ready to be asked for a lease. It is nil if there was none to choose.
    AwaitingNode(NodeId),
    /// Until it looks again for the node where it belongs.
    Paused(Time),
    Leasing {
        node: NodeId,
        lease: LeaseId,
    },
    /// The lease is `None` if stock's GCS obtained it.
    Constructing {
        worker: WorkerAddress,
        lease: Option<LeaseId>,
    },
    Running {
        worker: WorkerAddress,
    },
}

#[derive(Clone)]
pub(super) struct CreationTask {
    /// A `TaskSpec`, as it arrived.
    pub spec: Bytes,
    /// How often the actor has restarted, if `spec` says otherwise. Its worker, and stock's GCS, read that from the task.
    pub attempt: Option<i64>,
}

/// A lease that a raylet may have queued or granted.
#[derive(Clone)]
pub(super) struct Lease {
    pub node: NodeId,
    pub stage: LeaseStage,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LeaseStage {
    /// No constructor has been sent under it.
    Requested,
    Granted {
        worker: WorkerId,
        actor: ActorId,
    },
    /// It was requested before a backup, and anything may have happened since.
    Unknown,
}

impl Actor {
    pub fn group(&self) -> Option<GroupId> {
        GroupId::parse(self.record.placement_group_id.as_ref()?).ok()
    }

    /// Whether it waits for a raylet to find it a worker.
    pub fn is_waiting(&self) -> bool {
        self.placement.worker().is_none()
            && matches!(self.record.state(), ActorState::PendingCreation | ActorState::Restarting)
    }

    pub(super) fn qualified_name(&self) -> Option<QualifiedName> {
        QualifiedName::new(&self.record.ray_namespace, &self.record.name)
    }

    /// A detached actor needs its owner only to resolve its arguments.
    pub(super) fn depends_on_owner(&self) -> bool {
        !self.record.is_detached || self.record.state() == ActorState::DependenciesUnready
    }
}

impl Row for Actor {
    fn encode(&self) -> Bytes {
        encoded(&self.record)
    }

    /// The record shares bytes with the first form of the task, which so stays beside the second.
    fn bytes(&self) -> usize {
        size_of::<Self>() + 2 * self.task_bytes + self.record.encoded_len()
    }

    fn name(&self) -> (&str, u64) {
        (&self.record.name, 0)
    }
}

impl Placement {
    pub fn worker(&self) -> Option<&WorkerAddress> {
        match self {
            Self::Constructing { worker, .. } | Self::Running { worker } => Some(worker),
            _ => None,
        }
    }

    /// Where it has its worker, or has asked for one.
    pub fn node(&self) -> Option<NodeId> {
        match self {
            Self::Leasing { node, .. } => Some(*node),
            _ => self.worker().map(|worker| worker.node),
        }
    }

    pub fn paused_until(&self) -> Option<Time> {
        match self {
            Self::Paused(until) => Some(*until),
            _ => None,
        }
    }

    pub fn awaited(&self) -> Option<NodeId> {
        match self {
            Self::AwaitingNode(node) => Some(*node),
            _ => None,
        }
    }
}

impl Row for CreationTask {
    /// In protobuf the last value of a field wins, so one can be set without knowing the others.
    fn encode(&self) -> Bytes {
        let Some(attempt) = self.attempt else { return self.spec.clone() };
        let setting = TaskSpec { attempt_number: attempt as i32, ..TaskSpec::default() }.encode_to_vec();
        [&self.spec, &setting[..]].concat().into()
    }

    fn bytes(&self) -> usize {
        self.spec.len()
    }
}

impl Lease {
    /// The inverse of [`Row::encode`].
    pub fn decode(stored: &[u8]) -> Option<Self> {
        let (node, rest) = stored.split_first_chunk()?;
        let stage = match rest {
            [] => LeaseStage::Requested,
            [UNKNOWN_STAGE] => LeaseStage::Unknown,
            grant => {
                let (worker, actor) = grant.split_first_chunk()?;
                LeaseStage::Granted { worker: Id(*worker), actor: Id(actor.try_into().ok()?) }
            }
        };
        Some(Self { node: Id(*node), stage })
    }
}

impl Row for Lease {
    fn encode(&self) -> Bytes {
        match &self.stage {
            LeaseStage::Requested => self.node.bytes(),
            LeaseStage::Granted { worker, actor } => [&self.node.0[..], &worker.0, &actor.0].concat().into(),
            LeaseStage::Unknown => [&self.node.0[..], &[UNKNOWN_STAGE]].concat().into(),
        }
    }

    fn bytes(&self) -> usize {
        size_of::<Self>()
    }
}
