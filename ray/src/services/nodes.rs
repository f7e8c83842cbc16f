//! `NodeInfoGcsService` and `NodeResourceInfoGcsService`.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::get_all_node_info_request::node_selector::NodeSelector;
use muster_proto::ray::{node_info_gcs_service as info, node_resource_info_gcs_service as resources, *};

use super::{Reply, page};
use crate::RAY_VERSION;
use crate::ids::NodeId;
use crate::refusal::Refusal;
use crate::server::Ray;
use crate::state::{RayNode, State};

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        info::GET_CLUSTER_ID => cluster_id,
        info::REGISTER_NODE => register,
        info::UNREGISTER_NODE => unregister,
        info::DRAIN_NODE => shut_down,
        info::GET_ALL_NODE_INFO => list,
        info::GET_ALL_NODE_ADDRESS_AND_LIVENESS => list_briefly,
        info::CHECK_ALIVE => check_alive,
        resources::GET_ALL_AVAILABLE_RESOURCES => available,
        resources::GET_ALL_TOTAL_RESOURCES => total,
        resources::GET_ALL_RESOURCE_USAGE => usage,
        resources::GET_DRAINING_NODES => draining,
    }
}

/// Takes no lock, so it waits behind nothing.
async fn cluster_id(ray: Arc<Ray>, _: GetClusterIdRequest) -> Reply<GetClusterIdReply> {
    Ok(GetClusterIdReply { status: None, cluster_id: ray.cluster_id.bytes() })
}

async fn register(ray: Arc<Ray>, request: RegisterNodeRequest) -> Reply<RegisterNodeReply> {
    ray.machine.request(|state, turn| state.register_node(request.node_info.unwrap_or_default(), turn)).await??;
    Ok(RegisterNodeReply::default())
}

async fn unregister(ray: Arc<Ray>, request: UnregisterNodeRequest) -> Reply<UnregisterNodeReply> {
    let node = NodeId::parse(&request.node_id)?;
    ray.machine
        .request(|state, turn| state.unregister_node(node, request.node_death_info.unwrap_or_default(), turn))
        .await?;
    Ok(UnregisterNodeReply::default())
}

/// The first autoscaler's way of draining.
async fn shut_down(ray: Arc<Ray>, request: DrainNodeRequest) -> Reply<DrainNodeReply> {
    let nodes =
        request.drain_node_data.iter().map(|node| NodeId::parse(&node.node_id)).collect::<Result<Vec<_>, _>>()?;
    ray.machine.request(|state, turn| nodes.iter().for_each(|node| state.shut_down(*node, turn))).await?;
    Ok(DrainNodeReply {
        status: None,
        drain_node_status: nodes.iter().map(|node| DrainNodeStatus { node_id: node.bytes() }).collect(),
    })
}

/// Live nodes first, so that a limit does not hide them.
fn all_nodes(state: &State) -> impl Iterator<Item = (&NodeId, &RayNode)> {
    state.live_nodes().chain(state.nodes.iter().filter(|(_, node)| !node.is_alive()))
}

async fn list(ray: Arc<Ray>, request: GetAllNodeInfoRequest) -> Reply<GetAllNodeInfoReply> {
    let selectors =
        Vec::from_iter(request.node_selectors.iter().filter_map(|selector| selector.node_selector.as_ref()));
    let passes = |(_, RayNode { info, .. }): &(&NodeId, &RayNode)| {
        let selects = |selector: &&NodeSelector| match selector {
            NodeSelector::NodeId(id) => *id == info.node_id,
            NodeSelector::NodeName(name) => *name == info.node_name,
            NodeSelector::NodeIpAddress(address) => *address == info.node_manager_address,
            NodeSelector::IsHeadNode(is_head) => *is_head == info.is_head_node,
        };
        request.state_filter.is_none_or(|state| state == info.state)
            && (selectors.is_empty() || selectors.iter().any(selects))
    };
    let with_snapshot = |(id, node): (&NodeId, &RayNode)| {
        let state_snapshot = ray.syncer.view_of(*id).map(|view| {
            let (state, idle_duration_ms, node_activity) = match view.idle_duration_ms {
                ..=0 => (node_snapshot::State::Active, 0, view.node_activity),
                idle => (node_snapshot::State::Idle, idle, Vec::new()),
            };
            NodeSnapshot {
                state: if view.is_draining { node_snapshot::State::Draining } else { state }.into(),
                idle_duration_ms,
                node_activity,
            }
        });
        GcsNodeInfo { state_snapshot, ..node.info.clone() }
    };
    Ok(ray.machine.read(|state, _| {
        let (nodes, num_filtered) = page(all_nodes(state), request.limit.filter(|limit| *limit > 0), passes);
        GetAllNodeInfoReply {
            status: None,
            node_info_list: nodes.into_iter().map(with_snapshot).collect(),
            total: state.nodes.len() as i64,
            num_filtered,
        }
    }))
}

async fn list_briefly(
    ray: Arc<Ray>,
    request: GetAllNodeAddressAndLivenessRequest,
) -> Reply<GetAllNodeAddressAndLivenessReply> {
    let node_info_list = ray.machine.read(|state, _| {
        let named = request.node_ids.iter().filter_map(|id| state.nodes.get(&NodeId::parse(id).ok()?));
        let everyone = request.node_ids.is_empty().then(|| all_nodes(state).map(|(_, node)| node));
        let in_state = |node: &&RayNode| request.state_filter.is_none_or(|state| state == node.info.state);
        let (nodes, _) =
            page(named.chain(everyone.into_iter().flatten()), request.limit.filter(|limit| *limit > 0), in_state);
        nodes.into_iter().map(|node| node.brief.clone()).collect()
    });
    Ok(GetAllNodeAddressAndLivenessReply { status: None, node_info_list })
}

/// A raylet that is told "no" aborts, so the answer comes from the connections, which close once a death is durable.
async fn check_alive(ray: Arc<Ray>, request: CheckAliveRequest) -> Reply<CheckAliveReply> {
    let is_alive = |id: &_| NodeId::parse(id).is_ok_and(|node| ray.peers.raylet(&node).is_some());
    let raylet_alive = request.node_ids.iter().map(|id| is_alive(&id[..])).collect();
    Ok(CheckAliveReply { status: None, ray_version: RAY_VERSION.into(), raylet_alive, is_leader: Some(true) })
}

async fn available(ray: Arc<Ray>, _: GetAllAvailableResourcesRequest) -> Reply<GetAllAvailableResourcesReply> {
    let resources_list = ray.machine.read(|state, _| {
        let nodes = state.groups.capacities.of_live_nodes();
        nodes
            .map(|(node, _, available)| AvailableResources {
                node_id: node.bytes(),
                resources_available: available.to_map(),
            })
            .collect()
    });
    Ok(GetAllAvailableResourcesReply { status: None, resources_list })
}

async fn total(ray: Arc<Ray>, _: GetAllTotalResourcesRequest) -> Reply<GetAllTotalResourcesReply> {
    let resources_list = ray.machine.read(|state, _| {
        let nodes = state.groups.capacities.of_live_nodes();
        nodes
            .map(|(node, total, _)| TotalResources { node_id: node.bytes(), resources_total: total.to_map() })
            .collect()
    });
    Ok(GetAllTotalResourcesReply { status: None, resources_list })
}

async fn usage(ray: Arc<Ray>, _: GetAllResourceUsageRequest) -> Reply<GetAllResourceUsageReply> {
    Ok(GetAllResourceUsageReply {
        status: None,
        resource_usage_data: Some(ray.machine.read(|state, _| ray.autoscaler.usage(state, &ray.syncer))),
    })
}

async fn draining(ray: Arc<Ray>, _: GetDrainingNodesRequest) -> Reply<GetDrainingNodesReply> {
    let draining_nodes = ray.machine.read(|state, membership| {
        let deadlines = state.nodes.keys().filter_map(|node| Some((node, membership.live(node)?.drain?.deadline)));
        deadlines
            .map(|(node, deadline)| DrainingNode {
                node_id: node.bytes(),
                draining_deadline_timestamp_ms: deadline.deadline_ms() as i64,
            })
            .collect()
    });
    Ok(GetDrainingNodesReply { status: None, draining_nodes })
}
