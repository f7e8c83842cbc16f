//! How far the placing of a group has got. None of this is stored: after a restart the record says where to go on.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_common::Time;
use muster_gcs::placement::Seq;

use super::group::BundlesByNode;
use super::plan::GroupShape;
use crate::ids::NodeId;

pub(super) struct Scheduling {
    pub progress: Progress,
    /// Higher for newer groups.
    pub arrival: u64,
    /// Tries that the record does not count yet. To store each would make waiting groups write without end.
    pub uncounted_attempts: u32,
    pub last_attempt_at: Option<Time>,
    /// Rounds that a raylet has refused, since the group was last ready.
    pub refusals: u32,
    /// Rounds that a raylet has not answered in time, likewise.
    pub timeouts: u32,
}

pub(super) enum Progress {
    Queued {
        seq: Seq,
        shape: Arc<GroupShape>,
        /// The generation of the index in which no cluster of these nodes could hold it, however empty.
        infeasible_in: Option<u64>,
    },
    /// A raylet refused, and the next try is at this time.
    BackingOff(Time),
    /// The first phase of a round. The record does not have these bundles yet.
    Preparing { round: u64, bundles: BundlesByNode, unanswered: BTreeSet<NodeId> },
    /// The second phase. The record has the bundles.
    Committing { round: u64, unanswered: BTreeSet<NodeId> },
    /// Nothing is under way. At the end of a turn, that means that the group is ready.
    Idle,
}

impl Scheduling {
    pub fn new(arrival: u64) -> Self {
        Self {
            progress: Progress::Idle,
            arrival,
            uncounted_attempts: 0,
            last_attempt_at: None,
            refusals: 0,
            timeouts: 0,
        }
    }
}

impl Progress {
    pub fn is_in_round(&self) -> bool {
        matches!(self, Self::Preparing { .. } | Self::Committing { .. })
    }

    pub fn awaits(&self, number: u64, node: &NodeId) -> bool {
        match self {
            Self::Preparing { round, unanswered, .. } | Self::Committing { round, unanswered } => {
                *round == number && unanswered.contains(node)
            }
            _ => false,
        }
    }

    /// Returns whether that completes the phase.
    pub fn note_answer(&mut self, node: &NodeId) -> bool {
        match self {
            Self::Preparing { unanswered, .. } | Self::Committing { unanswered, .. } => {
                unanswered.remove(node) && unanswered.is_empty()
            }
            _ => false,
        }
    }
}
