//! What Ray's autoscalers and `ray status` are told: each node's load, and the demand that is not met.

mod gangs;

use std::collections::{BTreeMap, HashMap};

use muster_common::{Resources, Time, time};
use muster_gcs::nodes::Members;
use muster_gcs::nodes::reports::Reports;
use muster_proto::ray::autoscaler::*;
use muster_proto::ray::*;
use parking_lot::Mutex;
use prost::Message;

use crate::ids::NodeId;
use crate::state::{RayNode, State};
use crate::syncer::Syncer;

#[derive(Default)]
pub struct Autoscaler(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// The latest answer to `GetResourceLoad` of each live node, and when it came.
    loads: HashMap<NodeId, (ResourcesData, Time)>,
    version: i64,
    reported: Option<AutoscalingState>,
    constraint: Option<ClusterResourceConstraint>,
}

impl Autoscaler {
    pub fn on_load(&self, node: NodeId, load: ResourcesData, live: &Reports) {
        let mut known = self.0.lock();
        // Under the lock, so that an answer that races with the node's death cannot stay behind.
        if live.get(&node).is_some() {
            known.loads.insert(node, (load, Time::now()));
        }
    }

    pub fn forget(&self, node: &NodeId) {
        self.0.lock().loads.remove(node);
    }

    pub fn set_constraint(&self, constraint: ClusterResourceConstraint) {
        self.0.lock().constraint = Some(constraint);
    }

    pub fn reported(&self) -> Option<AutoscalingState> {
        self.0.lock().reported.clone()
    }

    /// Keeps the state unless it is older than the last. Returns whether it has more infeasible requests.
    pub fn on_report(&self, state: AutoscalingState) -> bool {
        let reported = &mut self.0.lock().reported;
        if reported.as_ref().is_some_and(|old| old.autoscaler_state_version > state.autoscaler_state_version) {
            return false;
        }
        let infeasible = state.infeasible_resource_requests.len();
        infeasible > reported.replace(state).map_or(0, |old| old.infeasible_resource_requests.len())
    }

    /// For each node, the shapes queued there that the autoscaler has called infeasible.
    pub fn infeasible_shapes(&self) -> Vec<(NodeId, Vec<BTreeMap<String, f64>>)> {
        let known = self.0.lock();
        let hopeless = known.reported.as_ref().map_or(&[][..], |state| &state.infeasible_resource_requests);
        let is_stuck = |demand: &&ResourceDemand| {
            demand.num_infeasible_requests_queued > 0
                && hopeless.iter().any(|request| request.resources_bundle == demand.shape)
        };
        let by_node = known.loads.iter().map(|(node, (load, _))| {
            (*node, Vec::from_iter(demands(load).filter(is_stuck).map(|demand| demand.shape.clone())))
        });
        by_node.filter(|(_, shapes)| !shapes.is_empty()).collect()
    }

    pub fn usage(&self, state: &State, syncer: &Syncer) -> ResourceUsageBatchData {
        let known = self.0.lock();
        let batch = state.groups.capacities.of_live_nodes().map(|(id, total, available)| {
            let info = &state.nodes[id].info;
            let view = syncer.view_of(*id).unwrap_or_default();
            ResourcesData {
                node_id: id.bytes(),
                resources_available: available.to_map(),
                resources_total: total.to_map(),
                resource_load_by_shape: known.loads.get(id).and_then(|(load, _)| load.resource_load_by_shape.clone()),
                node_manager_address: info.node_manager_address.clone(),
                idle_duration_ms: view.idle_duration_ms,
                is_draining: view.is_draining,
                labels: info.labels.clone(),
            }
        });
        ResourceUsageBatchData {
            batch: batch.collect(),
            resource_load_by_shape: Some(ResourceLoad { resource_demands: known.summed_demand() }),
            placement_group_load: Some(gangs::load(state)),
        }
    }

    pub fn snapshot(
        &self,
        state: &State,
        membership: &Members,
        syncer: &Syncer,
        session_name: &str,
    ) -> ClusterResourceState {
        let mut known = self.0.lock();
        known.version += 1;
        let requests = known.summed_demand().into_iter().filter_map(|demand| {
            let queued = demand.num_ready_requests_queued.saturating_add(demand.num_infeasible_requests_queued);
            let count = demand.backlog_size.saturating_add_unsigned(queued);
            let request = ResourceRequest {
                resources_bundle: demand.shape,
                label_selectors: demand.label_selectors,
                ..Default::default()
            };
            (count > 0).then_some(ResourceRequestByCount { request: Some(request), count })
        });
        let node_state = |(id, node): (&NodeId, &RayNode)| {
            let is_draining = membership.is_draining(id);
            let hosted = state.groups.on(*id).map(|(group, _)| (gangs::label(&group), String::new()));
            let node_activity = syncer.view_of(*id).unwrap_or_default().node_activity;
            NodeState { dynamic_labels: hosted.collect(), node_activity, ..known.node_state(id, node, is_draining) }
        };
        let last_seen = known.reported.as_ref().map_or(0, |state| state.autoscaler_state_version);
        ClusterResourceState {
            cluster_resource_state_version: known.version,
            last_seen_autoscaler_state_version: last_seen,
            node_states: state.nodes.iter().map(node_state).collect(),
            pending_resource_requests: requests.collect(),
            pending_gang_resource_requests: gangs::requests(state),
            cluster_resource_constraints: known.constraint.iter().cloned().collect(),
            cluster_session_name: session_name.into(),
            placement_group_load: Some(gangs::load(state)),
        }
    }
}

impl Known {
    /// By shape and selectors.
    fn summed_demand(&self) -> Vec<ResourceDemand> {
        let mut sums = BTreeMap::<_, ResourceDemand>::new();
        for demand in self.loads.values().flat_map(|(load, _)| demands(load)) {
            let kind = ResourceDemand {
                shape: demand.shape.clone(),
                label_selectors: demand.label_selectors.clone(),
                ..Default::default()
            };
            let sum = sums.entry(kind.encode_to_vec()).or_insert(kind);
            sum.num_ready_requests_queued =
                sum.num_ready_requests_queued.saturating_add(demand.num_ready_requests_queued);
            sum.num_infeasible_requests_queued =
                sum.num_infeasible_requests_queued.saturating_add(demand.num_infeasible_requests_queued);
            sum.backlog_size = sum.backlog_size.saturating_add(demand.backlog_size);
        }
        sums.into_values().collect()
    }

    fn node_state(&self, id: &NodeId, node: &RayNode, is_draining: bool) -> NodeState {
        let info = &node.info;
        let load = self.loads.get(id);
        let idle = load.filter(|(load, _)| load.idle_duration_ms > 0);
        let idle_ms =
            idle.map_or(0, |(load, at)| load.idle_duration_ms.saturating_add_unsigned(time::millis(Time::now() - *at)));
        let status = match () {
            () if !node.is_alive() => NodeStatus::Dead,
            () if is_draining => NodeStatus::Draining,
            () if idle_ms > 0 => NodeStatus::Idle,
            () => NodeStatus::Running,
        };
        let (total, available) = match load {
            Some((load, _)) => {
                (load.resources_total.clone(), Resources::nearest(load.resources_available.clone()).to_map())
            }
            None if node.is_alive() => (info.resources_total.clone(), info.resources_total.clone()),
            None => Default::default(),
        };
        NodeState {
            node_id: id.bytes(),
            instance_id: info.instance_id.clone(),
            ray_node_type_name: info.node_type_name.clone(),
            instance_type_name: info.instance_type_name.clone(),
            node_ip_address: info.node_manager_address.clone(),
            labels: info.labels.clone(),
            total_resources: total,
            available_resources: available,
            node_state_version: self.version,
            status: status.into(),
            idle_duration_ms: if status == NodeStatus::Idle { idle_ms } else { 0 },
            ..NodeState::default()
        }
    }
}

fn demands(load: &ResourcesData) -> impl Iterator<Item = &ResourceDemand> {
    load.resource_load_by_shape.iter().flat_map(|load| &load.resource_demands)
}
