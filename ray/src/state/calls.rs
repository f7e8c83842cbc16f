//! The calls that the machine makes to raylets and workers.

use std::time::Duration;

use muster_common::{Address, Invalid};
use muster_proto::ray::{self, Bundle, KillLocalActorRequest, PushTaskReply, PushTaskRequest};
use muster_proto::ray::{RequestWorkerLeaseReply, RequestWorkerLeaseRequest};

use crate::ids::{ActorId, GroupId, LeaseId, NodeId, WorkerId};
use crate::wire::stored_address;

/// How long a raylet may take over a call that needs nothing but its attention.
pub const PROMPT_ANSWER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub struct WorkerAddress {
    pub id: WorkerId,
    pub node: NodeId,
    pub address: Address,
}

impl WorkerAddress {
    pub fn parse(address: Option<&ray::Address>) -> Result<Self, Invalid> {
        let ray::Address { node_id, ip_address, port, worker_id } =
            address.ok_or_else(|| Invalid("the worker's address is missing".into()))?;
        let port = u16::try_from(*port).map_err(|_| Invalid(format!("{port} is not a port")))?;
        Ok(Self {
            id: WorkerId::parse(worker_id)?,
            node: NodeId::parse(node_id)?,
            address: Address::new(ip_address, port)?,
        })
    }

    /// Whatever a stored address lacks is nil, or cannot be reached, so that worker is found to be gone.
    pub(super) fn stored(address: Option<&ray::Address>) -> Self {
        let ray::Address { node_id, ip_address, port, worker_id } = address.cloned().unwrap_or_default();
        Self {
            id: WorkerId::parse(&worker_id).unwrap_or(WorkerId::NIL),
            node: NodeId::parse(&node_id).unwrap_or(NodeId::NIL),
            address: stored_address(&ip_address, port),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Call {
    /// The raylet to call, or the node of the worker to call.
    pub node: NodeId,
    pub rpc: Rpc,
    /// How long to wait before making it.
    pub delay: Duration,
    /// Set by whoever has passed it to `RayState::on_overdue`.
    pub is_overdue: bool,
    pub(super) failures: u32,
}

#[derive(Clone, Debug)]
pub enum Rpc {
    Lease(ActorId, LeaseId, Box<RequestWorkerLeaseRequest>),
    CancelLease(LeaseId),
    /// Cancels the lease, and gives back the worker that it may have been granted. A worker that is `spoiled` may have
    /// been sent a constructor, and must not be used again.
    ReturnLease {
        lease: LeaseId,
        spoiled: bool,
    },
    /// With the lease that the worker was granted under, if that is still on record.
    Kill(Box<KillLocalActorRequest>, Option<LeaseId>),
    IsWorkerDead(WorkerId),
    Prepare {
        group: GroupId,
        round: u64,
        bundles: Vec<Bundle>,
        timeout: Duration,
    },
    Commit {
        group: GroupId,
        round: u64,
        bundles: Vec<Bundle>,
    },
    RemoveBundles {
        group: GroupId,
        bundles: Vec<Bundle>,
    },
    NotifyRestart,
    KeepOnlyWorkers(Vec<WorkerId>),
    KeepOnlyBundles(Vec<Bundle>),
    Shutdown,
    /// To a worker: run the actor's constructor.
    Push(WorkerAddress, ActorId, Box<PushTaskRequest>),
    /// To an actor's owner, which answers when nothing refers to the actor any more.
    AwaitRefDeleted(WorkerAddress, ActorId),
}

#[derive(Clone, Debug)]
pub enum Answer {
    Done,
    Verdict(bool),
    Lease(Box<RequestWorkerLeaseReply>),
    Pushed(Box<PushTaskReply>),
    /// The raylet does not have the call, so it is of no use to make it again.
    Unimplemented,
}

impl Call {
    pub(super) fn new(node: NodeId, rpc: Rpc) -> Self {
        Self { node, rpc, delay: Duration::ZERO, is_overdue: false, failures: 0 }
    }

    pub(super) fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// After how long without an answer it is overdue. `None` if it already is, or may rightly stay open.
    pub fn overdue_after(&self) -> Option<Duration> {
        match &self.rpc {
            _ if self.is_overdue => None,
            Rpc::Prepare { timeout, .. } => Some(*timeout),
            rpc => rpc.prompt_request().map(|_| PROMPT_ANSWER),
        }
    }
}

impl Rpc {
    /// `None` if it is to a raylet.
    pub fn worker(&self) -> Option<&WorkerAddress> {
        match self {
            Self::Push(worker, ..) | Self::AwaitRefDeleted(worker, _) => Some(worker),
            _ => None,
        }
    }

    /// What it asks, in words, if a sound raylet answers it at once.
    pub(super) fn prompt_request(&self) -> Option<&'static str> {
        match self {
            Self::Prepare { .. } => Some("a request to prepare bundles"),
            Self::Commit { .. } => Some("a request to commit bundles"),
            Self::RemoveBundles { .. } => Some("a request to free bundles"),
            Self::CancelLease(_) | Self::ReturnLease { .. } => Some("a request to cancel a lease"),
            Self::KeepOnlyWorkers(_) | Self::KeepOnlyBundles(_) => Some("the news of the GCS's restart"),
            Self::Lease(..)
            | Self::Kill(..)
            | Self::IsWorkerDead(_)
            | Self::NotifyRestart
            | Self::Shutdown
            | Self::Push(..)
            | Self::AwaitRefDeleted(..) => None,
        }
    }
}
