//! Placement groups that wait, as demand for the autoscalers.

use std::collections::BTreeMap;

use muster_common::Selector;
use muster_common::labels::Term;
use muster_proto::ray::autoscaler::*;
use muster_proto::ray::*;

use crate::ids::{GroupId, NodeId};
use crate::state::{Group, Observations, Snapshot};

const MOST_GROUPS: usize = 1000;

pub fn load(stored: &Snapshot, seen: &Observations) -> PlacementGroupLoad {
    let waiting = stored.unsatisfied_groups(seen).take(MOST_GROUPS);
    PlacementGroupLoad { placement_group_data: waiting.map(|(_, group)| group.record.clone()).collect() }
}

pub fn requests(stored: &Snapshot, seen: &Observations) -> Vec<GangResourceRequest> {
    stored.unsatisfied_groups(seen).take(MOST_GROUPS).map(|(id, group)| request(id, group)).collect()
}

/// For each node, the labels of the groups that have bundles on it.
pub fn labels_by_node(stored: &Snapshot) -> BTreeMap<NodeId, BTreeMap<String, String>> {
    let mut labels = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (id, group) in stored.groups.live() {
        for node in group.placed().into_keys() {
            labels.entry(node).or_default().insert(label(id), String::new());
        }
    }
    labels
}

/// The label that a node is shown with while it holds a bundle of the group, and that the group's constraints name.
fn label(group: &GroupId) -> String {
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
        label_selectors: to_wire(group.demands[index].selector.clone()).into_iter().collect(),
    }));
    let locality_requirement = group.topology_label().map(|label| {
        // The value that was chosen binds the rest only while some bundle is still placed.
        let has_placed_bundles = requests.len() < record.bundles.len();
        let assigned = record.topology_assignments.iter().map(|(key, value)| Term::equal(key.clone(), value.clone()));
        LocalityRequirement {
            locality_constraint: Some(LocalityConstraint {
                label_name: label.clone(),
                placement_strategy: PlacementStrategy::StrictPack.into(),
            }),
            label_selector: if has_placed_bundles { to_wire(Selector(assigned.collect())) } else { None },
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
