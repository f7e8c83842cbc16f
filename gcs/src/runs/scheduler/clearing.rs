//! Room that is about to be free, and is spoken for: by the work for which others are being preempted, or by a gang that
//! is restarting. Unlike a reservation, it binds all of its own priority, even those who are ahead in the order.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;
use muster_common::{NodeId, RunId, Time};

use crate::placement::{Assignment, CapacityIndex, Seq};
use crate::runs::run::RunShape;

/// Every placement looks at them all.
const MAX_CLEARINGS: usize = 64;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Beneficiary {
    /// Whatever waits with this shape. It lasts for as long as preemption is the way for that to start.
    Line(Arc<RunShape>),
    Gang(Seq),
}

#[derive(Clone)]
pub struct Clearing {
    /// To name in an explanation.
    pub run: RunId,
    pub shape: Arc<RunShape>,
    /// How many replicas each is kept for.
    pub nodes: BTreeMap<NodeId, u32>,
    pub until: Time,
}

/// A copy takes constant time.
#[derive(Clone, Default)]
pub struct Clearings(OrdMap<Beneficiary, Arc<Clearing>>);

impl Beneficiary {
    pub fn is(&self, seq: Seq, shape: &RunShape) -> bool {
        match self {
            Self::Line(own) => **own == *shape,
            Self::Gang(own) => *own == seq,
        }
    }
}

impl Clearings {
    pub fn iter(&self) -> impl Iterator<Item = (&Beneficiary, &Clearing)> {
        self.0.iter().map(|(beneficiary, clearing)| (beneficiary, &**clearing))
    }

    pub fn on(&self, node: &NodeId) -> impl Iterator<Item = (&Beneficiary, &Clearing)> {
        self.iter().filter(|(_, clearing)| clearing.nodes.contains_key(node))
    }

    pub fn has(&self, beneficiary: &Beneficiary) -> bool {
        self.0.contains_key(beneficiary)
    }

    pub fn has_room_for(&self, beneficiary: &Beneficiary) -> bool {
        self.0.len() < MAX_CLEARINGS || self.has(beneficiary)
    }

    /// Changes nothing if there is no room for it.
    pub fn set(&mut self, beneficiary: Beneficiary, clearing: Clearing, nodes: &mut CapacityIndex) {
        if self.0.get(&beneficiary).is_none_or(|old| old.nodes != clearing.nodes) {
            self.remove(&beneficiary, nodes);
            // A reservation may have kept the beneficiary from them.
            nodes.mark_grown(clearing.nodes.keys().copied());
        }
        if self.has_room_for(&beneficiary) {
            self.0.insert(beneficiary, Arc::new(clearing));
        }
    }

    /// Its nodes are swept again, since who may use them has changed.
    pub fn remove(&mut self, beneficiary: &Beneficiary, nodes: &mut CapacityIndex) {
        if let Some(clearing) = self.0.remove(beneficiary) {
            nodes.mark_grown(clearing.nodes.keys().copied());
        }
    }

    pub fn remove_where(&mut self, is_over: impl Fn(&Beneficiary, &Clearing) -> bool, nodes: &mut CapacityIndex) {
        for (beneficiary, _) in self.clone().iter().filter(|(beneficiary, clearing)| is_over(beneficiary, clearing)) {
            self.remove(beneficiary, nodes);
        }
    }

    /// The rest stays kept for those behind it in its line.
    pub fn on_placed(&mut self, shape: &Arc<RunShape>, assignments: &[Assignment], nodes: &mut CapacityIndex) {
        let Some(clearing) = self.0.get_mut(&Beneficiary::Line(shape.clone())).map(Arc::make_mut) else { return };
        for Assignment { node, .. } in assignments {
            if let Some(replicas) = clearing.nodes.remove(node) {
                clearing.nodes.extend((replicas > 1).then_some((*node, replicas - 1)));
                nodes.mark_grown([*node]);
            }
        }
    }
}
