//! What the machine wants done, once its turn is stored.

use std::sync::Arc;
use std::time::Duration;

use muster_common::NodeId;
use muster_proto::v1::{self, SetLeasesRequest};

use super::run::Run;
use crate::nodes::NodeEntry;
use crate::nodes::reports::Report;

pub type Turn<'a> = crate::machine::Turn<'a, Effect>;

pub enum Effect {
    /// Start hearing from the node.
    Joined(Box<NodeEntry>, Arc<Report>),
    /// Call it at its new address.
    Moved(Box<NodeEntry>),
    /// Stop hearing from it. `dismiss` tells its raylet to exit.
    Gone {
        node: NodeId,
        dismiss: bool,
    },
    /// Send this, in place of any earlier list, until a report shows that the node has it.
    SetLeases {
        node: NodeId,
        request: SetLeasesRequest,
    },
    Changed(Box<v1::Run>),
    /// Some of an array's tasks have started or ended. Only its followers are told.
    Progressed(Box<Run>),
    /// A run has started, after this long in the queue.
    Waited(Duration),
}
