//! Which raylet is asked first for an actor's worker.
//!
//! A raylet can only send an actor to a node of which it has a view, and rescans the fleet for each one that waits. So
//! an actor whose node is known goes straight there. For the rest, the owner's raylet chooses: programs count on its
//! keeping their actors close.

use muster_proto::ray::scheduling_strategy::SchedulingStrategy as Scheduling;
use muster_proto::ray::{LabelSelectorOperator, TaskSpec};

use super::Step;
use crate::ids::{GroupId, NODE_ID_LABEL, NodeId};
use crate::state::nodes::Readiness;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    /// To the node where it belongs.
    Straight(NodeId),
    /// Its node is about to be known, or to answer again.
    Later,
    /// Through a raylet that chooses.
    Indirect,
}

pub(super) fn route(spec: &TaskSpec, step: &Step) -> Route {
    let nodes = match strategy(spec) {
        Some(Scheduling::NodeAffinitySchedulingStrategy(affinity)) => Vec::from_iter(NodeId::parse(&affinity.node_id)),
        Some(Scheduling::PlacementGroupSchedulingStrategy(inside)) => {
            let Ok(group) = GroupId::parse(&inside.placement_group_id) else { return Route::Indirect };
            let bundle = usize::try_from(inside.placement_group_bundle_index).ok();
            match step.others.groups.host_of(&group, bundle) {
                None if step.others.groups.is_being_placed(&group) => return Route::Later,
                host => Vec::from_iter(host),
            }
        }
        _ => selected_nodes(spec),
    };
    let living = Vec::from_iter(nodes.into_iter().filter(|node| step.is_alive(node)));
    let answering = living.iter().filter(|node| step.others.nodes.readiness(node) != Readiness::Unavailable);
    match answering.min_by_key(|node| step.membership.is_draining(node)) {
        Some(node) => Route::Straight(*node),
        None if living.is_empty() => Route::Indirect,
        None => Route::Later,
    }
}

pub(super) fn strategy(spec: &TaskSpec) -> Option<&Scheduling> {
    spec.scheduling_strategy.as_ref()?.scheduling_strategy.as_ref()
}

/// Those that its label selector names by id.
fn selected_nodes(spec: &TaskSpec) -> Vec<NodeId> {
    let mut constraints = spec.label_selector.iter().flat_map(|selector| &selector.label_constraints);
    let by_id =
        constraints.find(|it| it.label_key == NODE_ID_LABEL && it.operator() == LabelSelectorOperator::LabelOperatorIn);
    by_id.into_iter().flat_map(|it| &it.label_values).filter_map(|id| NodeId::from_hex(id).ok()).collect()
}
