//! Where work fits, and in which order it is tried. Runs and Ray's placement groups wait in the same kind of
//! [`Queue`], and are placed and explained by the same code.

mod capacity;
mod explain;
mod index;
mod queue;
mod strategy;
#[cfg(test)]
mod tests;

use muster_common::labels::Term;
use muster_common::{NodeId, Resources, Selector};
pub use muster_proto::v1::Strategy;

pub use capacity::{Available, Capacity};
pub use index::CapacityIndex;
pub use queue::{Candidate, Pass, Queue, Seq, Shape};

/// What one replica or bundle needs of its node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub resources: Resources,
    pub selector: Selector,
}

/// Says whether a request must not have what a node has available, though it fits.
pub type Veto<'a> = &'a dyn Fn(&NodeId, &Available) -> bool;

/// Demands that are placed all together or not at all.
#[derive(Clone)]
pub struct Request<'a> {
    pub demands: Vec<&'a Demand>,
    pub strategy: Strategy,
    /// Nodes that already hold other parts of the same group.
    pub occupied: &'a [NodeId],
    /// Tried first, when everything can go on one node.
    pub preferred: Option<NodeId>,
    pub veto: Veto<'a>,
    /// Leaves out the nodes that have a GPU free.
    pub spares_gpus: bool,
    /// Takes the fullest node that fits, so that large holes stay open. Otherwise it takes the emptiest.
    pub packs: bool,
    /// The key of a label, of which all of its nodes have one value.
    pub same: Option<&'a str>,
    /// By demand, the node that is tried first. It may be empty.
    pub homes: &'a [Option<NodeId>],
    /// Devices that it must not have, on the nodes that match the term.
    pub barred_gpus: &'a [(Term, Vec<u32>)],
}

impl<'a> Request<'a> {
    pub fn new(demands: Vec<&'a Demand>, strategy: Strategy) -> Self {
        Self {
            demands,
            strategy,
            occupied: &[],
            preferred: None,
            veto: &|_, _| false,
            spares_gpus: false,
            packs: false,
            same: None,
            homes: &[],
            barred_gpus: &[],
        }
    }
}

/// The place of one demand.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub node: NodeId,
    pub gpus: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Basis {
    /// What is free now.
    Free,
    /// What there would be if every node were empty and undrained.
    Total,
}
