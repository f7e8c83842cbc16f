//! What Ray's autoscalers and `ray status` are told: each node's load, and the demand that is not met.

mod gangs;

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;
use muster_common::{Resources, Time, time};
use muster_gcs::nodes::NodeList;
use muster_gcs::nodes::reports::Reports;
use muster_proto::ray::autoscaler::*;
use muster_proto::ray::*;
use parking_lot::Mutex;
use prost::Message;

use crate::ids::NodeId;
use crate::state::{NodeResources, Observations, RayNode, Snapshot};
use crate::syncer::Syncer;

#[derive(Default)]
pub struct Autoscaler(Mutex<Known>);

/// A copy takes constant time, so a reader makes one and holds up no poll.
#[derive(Clone, Default)]
struct Known {
    /// Of each live node.
    loads: OrdMap<NodeId, Arc<NodeLoad>>,
    version: i64,
    reported: Option<Arc<AutoscalingState>>,
    constraint: Option<Arc<ClusterResourceConstraint>>,
}

/// What is used of the latest answer to `GetResourceLoad`. A map would take three times the memory of these lists.
struct NodeLoad {
    total: Vec<(String, f64)>,
    available: Resources,
    queued: Option<ResourceLoad>,
    idle_ms: i64,
    heard_at: Time,
}

/// What the autoscalers' replies are made from, beside what they have been told.
pub struct Sources<'a> {
    pub stored: &'a Snapshot,
    pub seen: &'a Observations,
    pub node_list: &'a NodeList,
    pub syncer: &'a Syncer,
}

impl Autoscaler {
    pub fn on_load(&self, node: NodeId, load: ResourcesData, live: &Reports) {
        let load = Arc::new(NodeLoad {
            total: Vec::from_iter(load.resources_total),
            available: Resources::nearest(load.resources_available),
            queued: load.resource_load_by_shape,
            idle_ms: load.idle_duration_ms,
            heard_at: Time::now(),
        });
        let mut known = self.0.lock();
        // Under the lock, so that an answer that races with the node's death cannot stay behind.
        if live.get(&node).is_some() {
            known.loads.insert(node, load);
        }
    }

    pub fn forget(&self, node: &NodeId) {
        self.0.lock().loads.remove(node);
    }

    pub fn set_constraint(&self, constraint: ClusterResourceConstraint) {
        self.0.lock().constraint = Some(Arc::new(constraint));
    }

    pub fn reported(&self) -> Option<AutoscalingState> {
        self.known().reported.as_deref().cloned()
    }

    /// Keeps the state unless it is older than the last. Returns whether it has more infeasible requests.
    pub fn on_report(&self, state: AutoscalingState) -> bool {
        let reported = &mut self.0.lock().reported;
        if reported.as_ref().is_some_and(|old| old.autoscaler_state_version > state.autoscaler_state_version) {
            return false;
        }
        let infeasible = state.infeasible_resource_requests.len();
        infeasible > reported.replace(Arc::new(state)).map_or(0, |old| old.infeasible_resource_requests.len())
    }

    /// For each node, the shapes queued there that the autoscaler has called infeasible.
    pub fn infeasible_shapes(&self) -> Vec<(NodeId, Vec<BTreeMap<String, f64>>)> {
        let known = self.known();
        let hopeless = known.reported.as_ref().map_or(&[][..], |state| &state.infeasible_resource_requests);
        let is_stuck = |demand: &&ResourceDemand| {
            demand.num_infeasible_requests_queued > 0
                && hopeless.iter().any(|request| request.resources_bundle == demand.shape)
        };
        let by_node = known.loads.iter().map(|(node, load)| {
            (*node, Vec::from_iter(demands(load).filter(is_stuck).map(|demand| demand.shape.clone())))
        });
        by_node.filter(|(_, shapes)| !shapes.is_empty()).collect()
    }

    pub fn usage(&self, Sources { stored, seen, syncer, .. }: Sources, reports: &Reports) -> ResourceUsageBatchData {
        let known = self.known();
        let batch = stored.nodes.live().map(|(id, RayNode { info, .. })| {
            let NodeResources { total, available } = seen.resources_of(id, reports);
            let view = syncer.view_of(*id).unwrap_or_default();
            ResourcesData {
                node_id: id.bytes(),
                resources_available: available.to_map(),
                resources_total: total.to_map(),
                resource_load_by_shape: known.loads.get(id).and_then(|load| load.queued.clone()),
                node_manager_address: info.node_manager_address.clone(),
                idle_duration_ms: view.idle_duration_ms,
                is_draining: view.is_draining,
                labels: info.labels.clone(),
                cluster_full_of_actors_detected: syncer
                    .commands_of(*id)
                    .is_some_and(|it| it.cluster_full_of_actors_detected),
            }
        });
        ResourceUsageBatchData {
            batch: batch.collect(),
            resource_load_by_shape: Some(ResourceLoad { resource_demands: known.summed_demand() }),
            placement_group_load: Some(gangs::load(stored, seen)),
        }
    }

    /// Each has a higher version than the last.
    pub fn cluster_state(&self, sources: Sources, session_name: &str) -> ClusterResourceState {
        let Sources { stored, seen, node_list, syncer } = sources;
        let known = {
            let mut known = self.0.lock();
            known.version += 1;
            known.clone()
        };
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
        let mut group_labels = gangs::labels_by_node(stored);
        let node_state = |(id, node): (&NodeId, &RayNode)| NodeState {
            dynamic_labels: group_labels.remove(id).unwrap_or_default(),
            node_activity: syncer.view_of(*id).unwrap_or_default().node_activity,
            ..known.node_state(id, node, node_list.is_draining(id))
        };
        let last_seen = known.reported.as_ref().map_or(0, |state| state.autoscaler_state_version);
        ClusterResourceState {
            cluster_resource_state_version: known.version,
            last_seen_autoscaler_state_version: last_seen,
            node_states: stored.nodes.all().map(node_state).collect(),
            pending_resource_requests: requests.collect(),
            pending_gang_resource_requests: gangs::requests(stored, seen),
            cluster_resource_constraints: known.constraint.as_deref().into_iter().cloned().collect(),
            cluster_session_name: session_name.into(),
            placement_group_load: Some(gangs::load(stored, seen)),
        }
    }

    /// The work that is queued at raylets, by shape.
    pub fn demand(&self) -> Vec<ResourceDemand> {
        self.known().summed_demand()
    }

    fn known(&self) -> Known {
        self.0.lock().clone()
    }
}

impl Known {
    /// By shape and selectors.
    fn summed_demand(&self) -> Vec<ResourceDemand> {
        let mut sums = BTreeMap::<_, ResourceDemand>::new();
        for demand in self.loads.values().flat_map(|load| demands(load)) {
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
        let idle_ms = load.map_or(0, |load| load.idle_ms_by_now());
        let status = if !node.is_alive() {
            NodeStatus::Dead
        } else if is_draining {
            NodeStatus::Draining
        } else if idle_ms > 0 {
            NodeStatus::Idle
        } else {
            NodeStatus::Running
        };
        let (total, available) = match load {
            Some(load) => (BTreeMap::from_iter(load.total.clone()), load.available.to_map()),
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

impl NodeLoad {
    /// 0 unless it was idle when it answered.
    fn idle_ms_by_now(&self) -> i64 {
        match self.idle_ms {
            ..=0 => 0,
            reported => reported.saturating_add_unsigned(time::millis(Time::now() - self.heard_at)),
        }
    }
}

fn demands(load: &NodeLoad) -> impl Iterator<Item = &ResourceDemand> {
    load.queued.iter().flat_map(|load| &load.resource_demands)
}
