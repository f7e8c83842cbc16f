//! Why an attempt must stop, and which of two reasons stands.

use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::{Cause, HeldLease, RunState};

use super::spec::Dependency;

const MAX_DETAIL_BYTES: usize = 512;
/// As a shell has for a command that it cannot run.
const CANNOT_START: i32 = 126;

#[derive(Clone)]
pub struct Ending {
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    /// With a code other than 0.
    Exited(i32),
    /// Its node has ended it with this code.
    TimeLimit(i32),
    /// To be made again, for a cause that [is an interruption](Cause::is_interruption).
    Interrupted(Cause),
    /// Too many nodes lack something that it needs.
    CannotStart,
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
        let of_rank = |code| match rank {
            Some(rank) if detail.is_empty() => format!("rank {rank} exited with {code}"),
            Some(rank) => format!("rank {rank}: {detail}"),
            None => detail.to_owned(),
        };
        let (reason, message) = match (lease.exit_code, lease.cause()) {
            _ if lease.never_started => (Reason::NeverStarted, format!("node {node_name} did not start it: {detail}")),
            _ if lease.evicted => (Reason::NodeGone, format!("node {node_name} shut down")),
            (None, _) => (Reason::Lost, format!("node {node_name} no longer has its lease")),
            (_, Cause::Lost) => (Reason::Lost, format!("on node {node_name}, {detail}")),
            (Some(0), _) => return None,
            (Some(code), Cause::TimeLimit) => (Reason::TimeLimit(code), of_rank(code)),
            (Some(code), _) => (Reason::Exited(code), of_rank(code)),
        };
        Some(Self { reason, message })
    }

    /// In a message of [`Ending::of_lease`], which is all that is stored of it.
    pub fn rank_named_in(message: &str) -> Option<u32> {
        message.strip_prefix("rank ")?.split([' ', ':']).next()?.parse().ok()
    }
}

impl Reason {
    pub fn state(self) -> RunState {
        match self {
            Self::Exited(_) | Self::TimeLimit(_) | Self::CannotStart => RunState::Failed,
            Self::Cancelled => RunState::Cancelled,
            Self::Expired => RunState::Expired,
            Self::NodeGone | Self::Lost | Self::NeverStarted | Self::Interrupted(_) => RunState::Lost,
        }
    }

    pub fn exit_code(self) -> Option<i32> {
        match self {
            Self::Exited(code) | Self::TimeLimit(code) => Some(code),
            Self::CannotStart => Some(CANNOT_START),
            _ => None,
        }
    }

    /// Unspecified for those that no attempt can follow.
    pub fn cause(self) -> Cause {
        match self {
            Self::Exited(_) => Cause::Failure,
            Self::TimeLimit(_) => Cause::TimeLimit,
            Self::Interrupted(cause) => cause,
            Self::NodeGone | Self::Lost | Self::NeverStarted => Cause::Lost,
            Self::Cancelled | Self::Expired | Self::CannotStart => Cause::Unspecified,
        }
    }

    /// Whether the attempt uses up no retry.
    pub fn is_free(self) -> bool {
        matches!(self, Self::NeverStarted | Self::Interrupted(_))
    }

    /// Whether it takes the place of the ending that a run is already being stopped for.
    pub fn overrides(self, first: RunState, is_cancelled: bool) -> bool {
        match (first, self) {
            // A loss could lead to a retry.
            (RunState::Lost, Self::Cancelled | Self::CannotStart) => true,
            // When a node or a GPU goes, the other replicas often fail before the GCS knows why.
            (RunState::Failed, Self::NodeGone | Self::Lost) => !is_cancelled,
            _ => false,
        }
    }
}
