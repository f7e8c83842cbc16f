//! Which live nodes may be given work. A node can pass its health checks and still not do its part.

use std::collections::BTreeMap;

use imbl::OrdMap;
use muster_gcs::machine::Transition;

use super::Nodes;
use crate::ids::NodeId;
use crate::state::step::{Event, Step};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    Ready,
    /// The GCS has restarted, and expects its answers in a moment. It is worth waiting for.
    Recovering,
    /// Unresponsive, dead or unknown.
    Unavailable,
}

/// Why a live node takes no work.
#[derive(Clone, Copy, Default)]
pub struct Impairment {
    /// How many calls must still return after a restart of the GCS.
    pub(super) recovery_calls: u8,
    overdue_calls: usize,
    /// What the first of those asked.
    first_overdue: &'static str,
}

impl Impairment {
    /// A request that the node has left unanswered for too long, in words.
    pub fn unanswered(&self) -> Option<&'static str> {
        (self.overdue_calls > 0).then_some(self.first_overdue)
    }
}

impl Nodes {
    pub fn readiness(&self, id: &NodeId) -> Readiness {
        if !self.responsive.contains(id) {
            Readiness::Unavailable
        } else if self.impaired.contains_key(id) {
            Readiness::Recovering
        } else {
            Readiness::Ready
        }
    }

    /// Any node that is ready or recovering.
    pub fn choose(&self, rng: &mut fastrand::Rng) -> Option<NodeId> {
        rng.choice(&self.responsive.node_list).copied()
    }

    pub fn impaired(&self) -> OrdMap<NodeId, Impairment> {
        self.impaired.clone()
    }

    pub fn on_unanswered(&mut self, id: NodeId, request: &'static str, step: &mut Step) {
        if !step.is_alive(&id) {
            return;
        }
        let impairment = self.impaired.entry(id).or_default();
        impairment.overdue_calls += 1;
        if impairment.overdue_calls == 1 {
            impairment.first_overdue = request;
            self.responsive.remove(&id);
            let cause = format!("it has not answered {request}, and takes no work until it does");
            step.log("node", || Transition { is_failure: true, ..self.transition(id, "unresponsive", cause) });
            step.raise(Event::NodeChanged(id));
        }
    }

    pub fn on_answered(&mut self, id: NodeId, step: &mut Step) {
        let Some(impairment) = self.impaired.get_mut(&id) else { return };
        impairment.overdue_calls = impairment.overdue_calls.saturating_sub(1);
        if impairment.overdue_calls == 0 && self.responsive.insert(id) {
            step.log("node", || self.transition(id, "responsive", "it has answered every overdue request".into()));
            self.on_impairment_eased(id, step);
        }
    }

    pub fn on_recovery_call_ended(&mut self, id: NodeId, step: &mut Step) {
        let Some(impairment) = self.impaired.get_mut(&id) else { return };
        impairment.recovery_calls = impairment.recovery_calls.saturating_sub(1);
        self.on_impairment_eased(id, step);
    }

    fn on_impairment_eased(&mut self, id: NodeId, step: &mut Step) {
        if matches!(self.impaired.get(&id), Some(Impairment { recovery_calls: 0, overdue_calls: 0, .. })) {
            self.impaired.remove(&id);
        }
        step.raise(Event::NodeChanged(id));
    }

    fn transition(&self, id: NodeId, state: &str, cause: String) -> Transition {
        let name = self.records.get(&id).map(|node| node.name().to_owned()).unwrap_or_default();
        Transition { id: id.to_string(), name, state: state.into(), cause, owner: None, is_failure: false }
    }
}

/// A set of nodes, of which a random one is found without a scan.
#[derive(Default)]
pub(super) struct RandomSet {
    node_list: Vec<NodeId>,
    positions: BTreeMap<NodeId, usize>,
}

impl RandomSet {
    /// Returns whether it is new.
    pub fn insert(&mut self, id: NodeId) -> bool {
        if self.contains(&id) {
            return false;
        }
        self.positions.insert(id, self.node_list.len());
        self.node_list.push(id);
        true
    }

    pub fn remove(&mut self, id: &NodeId) {
        let Some(position) = self.positions.remove(id) else { return };
        self.node_list.swap_remove(position);
        if let Some(moved) = self.node_list.get(position) {
            self.positions.insert(*moved, position);
        }
    }

    pub fn contains(&self, id: &NodeId) -> bool {
        self.positions.contains_key(id)
    }

    /// In order.
    pub fn iter(&self) -> impl Iterator<Item = &NodeId> {
        self.positions.values().map(|position| &self.node_list[*position])
    }
}
