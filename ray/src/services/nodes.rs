//! `NodeInfoGcsService` and `NodeResourceInfoGcsService`.

use std::sync::Arc;
use std::time::Duration;

use muster_common::Address;
use muster_common::rpc::{FromAnotherMachine, Routes};
use muster_proto::Method;
use muster_proto::ray::gcs_node_info::GcsNodeState;
use muster_proto::ray::get_all_node_info_request::node_selector::NodeSelector;
use muster_proto::ray::{node_info_gcs_service as info, node_resource_info_gcs_service as resources, *};

use super::Reply;
use super::listing::{self, page};
use crate::error::{Code, Error};
use crate::ids::NodeId;
use crate::server::Ray;
use crate::state::{RayNode, Snapshot};

/// A raylet registers once its agents, which are Python programs, have started. That takes seconds on a busy machine,
/// and those who ask allow 30.
const RAYLETS_START: Duration = Duration::from_secs(10);

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        info::GET_CLUSTER_ID => cluster_id,
        info::UNREGISTER_NODE => unregister,
        info::DRAIN_NODE => shut_down,
        info::CHECK_ALIVE => check_alive,
    }
    let [mut near, mut far] = [(); 2].map(|()| Routes::default());
    route! { near, ray, info::REGISTER_NODE => register, }
    route! { far, ray, info::REGISTER_NODE => register_from_afar, }
    routes.pass(info::REGISTER_NODE.path, move |request| match request.extensions().get::<FromAnotherMachine>() {
        Some(_) => far.answer(request),
        None => near.answer(request),
    });
    routes.unary(Method::at(info::GET_ALL_NODE_INFO.path), ray, async |ray, request| {
        wait_for_starting_node(&ray, &request).await;
        listing::reply(ray, request, every_node, list).await
    });
    listing::route(routes, ray, info::GET_ALL_NODE_ADDRESS_AND_LIVENESS, named_nodes, list_briefly);
    listing::route(routes, ray, resources::GET_ALL_AVAILABLE_RESOURCES, every_node, available);
    listing::route(routes, ray, resources::GET_ALL_TOTAL_RESOURCES, every_node, total);
    listing::route(routes, ray, resources::GET_DRAINING_NODES, every_node, draining);
}

fn every_node<Request>(stored: &Snapshot, _: &Request) -> usize {
    stored.nodes.remembered()
}

fn named_nodes(stored: &Snapshot, request: &GetAllNodeAddressAndLivenessRequest) -> usize {
    if request.node_ids.is_empty() { stored.nodes.remembered() } else { request.node_ids.len() }
}

/// Takes no lock, so it waits behind nothing.
async fn cluster_id(ray: Arc<Ray>, _: GetClusterIdRequest) -> Reply<GetClusterIdReply> {
    Ok(GetClusterIdReply { status: None, cluster_id: ray.cluster_id.bytes() })
}

async fn register(ray: Arc<Ray>, request: RegisterNodeRequest) -> Reply<RegisterNodeReply> {
    ray.machine.request(|state, turn| state.register_node(request.node_info.unwrap_or_default(), turn)).await??;
    Ok(RegisterNodeReply::default())
}

/// Ray takes a node's address from its route to `--address`, which through `muster forward` is loopback.
async fn register_from_afar(ray: Arc<Ray>, request: RegisterNodeRequest) -> Reply<RegisterNodeReply> {
    let host = request.node_info.as_ref().map_or("", |info| &info.node_manager_address);
    if Address::new(host, 1).is_ok_and(|address| address.is_plainly_loopback()) {
        let refusal = format!(
            "this node gives its address as {host}, where the GCS and the other nodes cannot reach it: give `ray start` \
             the machine's own address with --node-ip-address"
        );
        tracing::warn!(address = host, "refused a node on another machine, which needs --node-ip-address");
        return Err(Code::InvalidArgument.error(refusal));
    }
    register(ray, request).await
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
    ray.machine.request(|state, turn| nodes.iter().for_each(|node| state.shut_down_node(*node, turn))).await?;
    Ok(DrainNodeReply {
        status: None,
        drain_node_status: nodes.iter().map(|node| DrainNodeStatus { node_id: node.bytes() }).collect(),
    })
}

/// `ray.init()` and `ray start` ask for their own node in this way while its raylet starts, and sleep for a whole second
/// each time that it is not there.
async fn wait_for_starting_node(ray: &Ray, request: &GetAllNodeInfoRequest) {
    if let [selector] = &request.node_selectors[..]
        && let Some(NodeSelector::NodeId(id)) = &selector.node_selector
        && let Ok(id) = NodeId::parse(id)
        && request.state_filter == Some(GcsNodeState::Alive.into())
    {
        let registration = ray.node_waits.enter(id);
        if ray.machine.stored().nodes.get(&id).is_none() {
            let _ = tokio::time::timeout(RAYLETS_START, registration.answer()).await;
        }
    }
}

fn list(ray: &Ray, stored: &Snapshot, request: GetAllNodeInfoRequest) -> GetAllNodeInfoReply {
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
    let page = page(stored.nodes.head_first(), request.limit.filter(|limit| *limit > 0), passes);
    GetAllNodeInfoReply {
        status: None,
        node_info_list: page.items.into_iter().map(with_snapshot).collect(),
        total: stored.nodes.remembered() as i64,
        num_filtered: page.filtered,
    }
}

fn list_briefly(
    _: &Ray,
    Snapshot { nodes, .. }: &Snapshot,
    request: GetAllNodeAddressAndLivenessRequest,
) -> GetAllNodeAddressAndLivenessReply {
    let limit = request.limit.filter(|limit| *limit > 0);
    let in_state = |node: &&RayNode| request.state_filter.is_none_or(|state| state == node.info.state);
    let page = if request.node_ids.is_empty() {
        page(nodes.all().map(|(_, node)| node), limit, in_state)
    } else {
        page(request.node_ids.iter().filter_map(|id| nodes.get(&NodeId::parse(id).ok()?)), limit, in_state)
    };
    let node_info_list = page.items.into_iter().map(|node| node.brief.clone()).collect();
    GetAllNodeAddressAndLivenessReply { status: None, node_info_list }
}

/// A raylet that is told "no" aborts.
async fn check_alive(ray: Arc<Ray>, request: CheckAliveRequest) -> Reply<CheckAliveReply> {
    let nodes = &ray.machine.stored().nodes;
    let is_alive = |id: &[u8]| NodeId::parse(id).is_ok_and(|id| nodes.get(&id).is_some_and(RayNode::is_alive));
    let raylet_alive = request.node_ids.iter().map(|id| is_alive(id)).collect();
    Ok(CheckAliveReply {
        status: None,
        ray_version: ray.config.release.to_string(),
        raylet_alive,
        is_leader: Some(true),
    })
}

fn available(ray: &Ray, stored: &Snapshot, _: GetAllAvailableResourcesRequest) -> GetAllAvailableResourcesReply {
    let seen = ray.observations();
    let resources = stored.nodes.live().map(|(node, _)| AvailableResources {
        node_id: node.bytes(),
        resources_available: seen.resources_of(node, &ray.core.reports).available.to_map(),
    });
    GetAllAvailableResourcesReply { status: None, resources_list: resources.collect() }
}

fn total(ray: &Ray, stored: &Snapshot, _: GetAllTotalResourcesRequest) -> GetAllTotalResourcesReply {
    let seen = ray.observations();
    let resources = stored.nodes.live().map(|(node, _)| TotalResources {
        node_id: node.bytes(),
        resources_total: seen.resources_of(node, &ray.core.reports).total.to_map(),
    });
    GetAllTotalResourcesReply { status: None, resources_list: resources.collect() }
}

fn draining(_: &Ray, stored: &Snapshot, _: GetDrainingNodesRequest) -> GetDrainingNodesReply {
    let draining_nodes = stored.nodes.drain_deadlines().map(|(node, draining_deadline_timestamp_ms)| DrainingNode {
        node_id: node.bytes(),
        draining_deadline_timestamp_ms,
    });
    GetDrainingNodesReply { status: None, draining_nodes: draining_nodes.collect() }
}
