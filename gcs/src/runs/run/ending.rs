//! Why an attempt must stop, and which of two reasons stands.

use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::{HeldLease, RunState};

use super::spec::Dependency;

const MAX_DETAIL_BYTES: usize = 512;

pub struct Ending {
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    /// With a code other than 0.
    Exited(i32),
    Cancelled,
    Expired,
    /// Its node died, or shut down.
    NodeGone,
    /// Its node lives, and the replica is lost all the same.
    Lost,
    /// Its node could not start the replica, through no fault of the command's.
    NeverStarted,
}

impl Ending {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    /// What a dependency means for a run that waits for it: nothing, unless it has ended without success.
    pub fn of_dependency(Dependency { id, state }: Dependency) -> Option<Self> {
        let message = || format!("it did not start, since run {id:.8} ended as {}", state.word());
        (state.is_final() && state != RunState::Succeeded).then(|| Self::new(Reason::Cancelled, message()))
    }

    /// What an ended lease means for its run: nothing, if it succeeded. `rank` is given for a gang.
    pub fn of_lease(lease: &HeldLease, node_name: &str, rank: Option<usize>) -> Option<Self> {
        let detail = text::clipped(&lease.message, MAX_DETAIL_BYTES);
        let (reason, message) = match (lease.exit_code, rank) {
            _ if lease.never_started => (Reason::NeverStarted, format!("node {node_name} did not start it: {detail}")),
            _ if lease.evicted => (Reason::NodeGone, format!("node {node_name} shut down")),
            (None, _) => (Reason::Lost, format!("node {node_name} no longer has its lease")),
            (Some(0), _) => return None,
            (Some(code), Some(rank)) if detail.is_empty() => {
                (Reason::Exited(code), format!("rank {rank} exited with {code}"))
            }
            (Some(code), Some(rank)) => (Reason::Exited(code), format!("rank {rank}: {detail}")),
            (Some(code), None) => (Reason::Exited(code), detail.to_owned()),
        };
        Some(Self { reason, message })
    }
}

impl Reason {
    pub fn state(self) -> RunState {
        match self {
            Self::Exited(_) => RunState::Failed,
            Self::Cancelled => RunState::Cancelled,
            Self::Expired => RunState::Expired,
            Self::NodeGone | Self::Lost | Self::NeverStarted => RunState::Lost,
        }
    }

    pub fn exit_code(self) -> Option<i32> {
        if let Self::Exited(code) = self { Some(code) } else { None }
    }

    /// Whether it takes the place of the ending that a run is already being stopped for.
    pub fn overrides(self, first: RunState, is_cancelled: bool) -> bool {
        match (first, self) {
            // A loss could lead to a retry.
            (RunState::Lost, Self::Cancelled) => true,
            // When a node goes, the other replicas often fail before the GCS knows why.
            (RunState::Failed, Self::NodeGone) => !is_cancelled,
            _ => false,
        }
    }
}
