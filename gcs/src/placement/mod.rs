//! Where work fits. Runs and Ray's placement groups are placed, and explained, by this same code.

mod explain;
mod pool;
mod strategy;

use muster_common::{NodeId, Resources, Selector};
pub use muster_proto::v1::Strategy;

pub use pool::{Capacity, Pool, Room};

/// What one replica or bundle needs of its node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub resources: Resources,
    pub selector: Selector,
}

/// Says whether a node with this much room is being kept from a demand, for someone else.
pub type Hold<'a> = &'a dyn Fn(&NodeId, &Room, &Resources) -> bool;

/// Demands that are placed all together or not at all.
#[derive(Clone)]
pub struct Request<'a> {
    pub demands: Vec<&'a Demand>,
    pub strategy: Strategy,
    /// Nodes that already hold other parts of the same group.
    pub occupied: &'a [NodeId],
    /// Tried first, when everything can go on one node.
    pub preferred: Option<NodeId>,
    pub hold: Hold<'a>,
}

impl<'a> Request<'a> {
    pub fn new(demands: Vec<&'a Demand>, strategy: Strategy) -> Self {
        Self { demands, strategy, occupied: &[], preferred: None, hold: &|_, _, _| false }
    }
}

/// The place of one demand.
#[derive(Clone, Debug, PartialEq)]
pub struct Spot {
    pub node: NodeId,
    pub gpus: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Basis {
    /// What is free now.
    Free,
    /// What there would be if every node were empty and undrained.
    Total,
}
