//! Placement groups that wait, as demand for the autoscalers.

use muster_common::Selector;
use muster_proto::ray::autoscaler::*;
use muster_proto::ray::*;

use crate::ids::GroupId;
use crate::state::{Group, State};

const MOST_GROUPS: usize = 1000;

pub fn load(state: &State) -> PlacementGroupLoad {
    let waiting = state.groups.unsatisfied().take(MOST_GROUPS);
    PlacementGroupLoad { placement_group_data: waiting.map(|(_, group)| group.record.clone()).collect() }
}

pub fn requests(state: &State) -> Vec<GangResourceRequest> {
    state.groups.unsatisfied().take(MOST_GROUPS).map(|(id, group)| request(id, group)).collect()
}

/// The label that a node is shown with while it holds a bundle of the group, and that the group's constraints name.
pub fn label(group: &GroupId) -> String {
    format!("_PG_{group}")
}

fn request(id: &GroupId, group: &Group) -> GangResourceRequest {
    let record = &group.record;
    let label_name = label(id);
    let label_value = String::new();
    let constraint = match record.strategy() {
        PlacementStrategy::StrictPack => Some(PlacementConstraint {
            affinity: Some(AffinityConstraint { label_name, label_value }),
            anti_affinity: None,
        }),
        PlacementStrategy::StrictSpread => Some(PlacementConstraint {
            anti_affinity: Some(AntiAffinityConstraint { label_name, label_value }),
            affinity: None,
        }),
        PlacementStrategy::Pack | PlacementStrategy::Spread => None,
    };
    let requests = Vec::from_iter(group.unplaced().map(|index| ResourceRequest {
        resources_bundle: record.bundles[index].unit_resources.clone(),
        placement_constraints: constraint.iter().cloned().collect(),
        label_selectors:
            Selector::parse(&record.bundles[index].label_selector).into_iter().filter_map(to_wire).collect(),
    }));
    let locality_requirement = group.topology_label().map(|label| {
        let assigned = record.topology_assignments.iter().filter(|_| requests.len() < record.bundles.len());
        LocalityRequirement {
            locality_constraint: Some(LocalityConstraint {
                label_name: label.clone(),
                placement_strategy: PlacementStrategy::StrictPack.into(),
            }),
            label_selector: Selector::parse(&assigned.map(|(key, value)| (key.clone(), value.clone())).collect())
                .ok()
                .and_then(to_wire),
        }
    });
    GangResourceRequest {
        details: format!("{id}:{}|{}", record.strategy().as_str_name(), record.state().as_str_name()),
        bundle_selectors: vec![BundleSelector { resource_requests: requests.clone(), locality_requirement }],
        requests,
    }
}

fn to_wire(selector: Selector) -> Option<LabelSelector> {
    use LabelSelectorOperator::{LabelOperatorIn, LabelOperatorNotIn};
    let label_constraints = Vec::from_iter(selector.0.into_iter().map(|term| LabelSelectorConstraint {
        label_key: term.key,
        operator: if term.negated { LabelOperatorNotIn } else { LabelOperatorIn }.into(),
        label_values: term.values.into_iter().collect(),
    }));
    (!label_constraints.is_empty()).then_some(LabelSelector { label_constraints })
}
