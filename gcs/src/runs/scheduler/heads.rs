//! Finding the runs that no node could ever fit.

use std::sync::Arc;

use muster_common::RunId;

use super::order::RunQueue;
use crate::placement::{Basis, CapacityIndex};
use crate::runs::run::RunShape;

/// It bounds the time under the lock.
const MOST_HEADS: usize = 1024;

/// The first waiting run of each shape. It is quick to copy under the lock, and can be judged at leisure.
pub struct Heads {
    runs: Vec<(RunId, Arc<RunShape>)>,
    nodes: CapacityIndex,
}

impl Heads {
    pub(super) fn of(queue: &RunQueue, nodes: &CapacityIndex) -> Self {
        let heads = queue.lanes().flat_map(|lane| queue.heads(lane, 0)).take(MOST_HEADS);
        Self { runs: heads.map(|(_, waiter, shape)| (waiter.run, shape.clone())).collect(), nodes: nodes.snapshot() }
    }

    /// Those that today's nodes could not hold even if they were empty.
    pub fn infeasible(&self) -> impl Iterator<Item = RunId> {
        let fits = |shape: &RunShape| self.nodes.place(&shape.request(&|_, _| false), Basis::Total).is_some();
        self.runs.iter().filter(move |(_, shape)| !fits(shape)).map(|(run, _)| *run)
    }
}
