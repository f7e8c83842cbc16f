//! One actor, and where it is.

use bytes::Bytes;
use muster_proto::ray::ActorTableData;
use muster_proto::ray::actor_table_data::ActorState;

use crate::ids::{GroupId, LeaseId, NodeId};
use crate::state::calls::Peer;

/// Where an actor is, which is finer than the state that Ray's clients see.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Site {
    /// Its arguments are unresolved, it is dead, or there is no node to ask.
    Nowhere,
    Leasing {
        node: NodeId,
        lease: LeaseId,
    },
    /// The lease is `None` if stock's GCS obtained it.
    Constructing {
        worker: Peer,
        lease: Option<LeaseId>,
    },
    Running {
        worker: Peer,
    },
}

impl Site {
    pub(super) fn worker(&self) -> Option<&Peer> {
        if let Self::Constructing { worker, .. } | Self::Running { worker } = self { Some(worker) } else { None }
    }

    pub(super) fn node(&self) -> Option<NodeId> {
        if let Self::Leasing { node, .. } = self { Some(*node) } else { self.worker().map(|worker| worker.node) }
    }
}

pub struct Actor {
    pub record: ActorTableData,
    /// The creation task, as it arrived.
    pub task: Bytes,
    pub(super) owner: Peer,
    pub(super) site: Site,
    /// What the constructor still borrows, for the owner.
    pub(super) borrowed_refs: Vec<Bytes>,
    /// Held by a detached actor.
    pub(super) packages: Vec<String>,
    pub(super) bytes: usize,
}

impl Actor {
    pub(in crate::state) fn group(&self) -> Option<GroupId> {
        GroupId::parse(self.record.placement_group_id.as_ref()?).ok()
    }

    /// Whether it waits for a raylet to find it a worker.
    pub(in crate::state) fn is_waiting(&self) -> bool {
        self.site.worker().is_none()
            && matches!(self.record.state(), ActorState::PendingCreation | ActorState::Restarting)
    }

    pub(super) fn name(&self) -> Option<(String, String)> {
        (!self.record.name.is_empty()).then(|| (self.record.ray_namespace.clone(), self.record.name.clone()))
    }

    /// A detached actor needs its owner only to resolve its arguments.
    pub(super) fn depends_on_owner(&self) -> bool {
        !self.record.is_detached || self.record.state() == ActorState::DependenciesUnready
    }
}
