//! `AutoscalerStateService`, and the first autoscaler's `GetAllResourceUsage`. The former's replies have no status, so an error travels as `ABORTED`.

use std::sync::Arc;

use muster_common::Time;
use muster_common::rpc::Routes;
use muster_gcs::store::kv::Key;
use muster_proto::ray::autoscaler::{autoscaler_state_service as service, *};
use muster_proto::ray::cancel_leases_with_resource_shapes_request::ResourceShape;
use muster_proto::ray::{
    CancelLeasesWithResourceShapesRequest, GetAllResourceUsageReply, ResizeLocalResourceInstancesRequest,
    node_manager_service as raylet, node_resource_info_gcs_service,
};
use tonic::Status;

use super::{Reply, listing};
use crate::autoscaler::Sources;
use crate::drain::drain;
use crate::error::{Code, Error};
use crate::ids::{JobId, NodeId};
use crate::peers::in_time;
use crate::server::Ray;
use crate::state::{Drainer, Snapshot};
use crate::wire::warning;

/// The reports are small, and the last of each kind is kept.
const REQUEST_LIMIT: usize = 64 << 20;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    routes.limit_requests(REQUEST_LIMIT);
    listing::route(routes, ray, service::GET_CLUSTER_RESOURCE_STATE, rows, |ray, stored, _| {
        GetClusterResourceStateReply { cluster_resource_state: Some(cluster_state(ray, stored)) }
    });
    listing::route(routes, ray, service::GET_CLUSTER_STATUS, rows, |ray, stored, _| GetClusterStatusReply {
        autoscaling_state: ray.autoscaler.reported(),
        cluster_resource_state: Some(cluster_state(ray, stored)),
    });
    listing::route(routes, ray, node_resource_info_gcs_service::GET_ALL_RESOURCE_USAGE, rows, |ray, stored, _| {
        let usage = with_sources(ray, stored, |sources| ray.autoscaler.usage(sources, &ray.core.reports));
        GetAllResourceUsageReply { status: None, resource_usage_data: Some(usage) }
    });
    routes
        .unary(service::REQUEST_CLUSTER_RESOURCE_CONSTRAINT, ray, async |ray, request| {
            ray.autoscaler.set_constraint(request.cluster_resource_constraint.unwrap_or_default());
            Ok(RequestClusterResourceConstraintReply {})
        })
        .unary(service::REPORT_AUTOSCALING_STATE, ray, report_state)
        .unary(service::REPORT_CLUSTER_CONFIG, ray, async |ray, request| {
            report_config(ray, request).await.map_err(Error::into_aborted)
        })
        .unary(service::DRAIN_NODE, ray, async |ray, request| {
            drain(ray, request, Drainer::Ray).await.map_err(Error::into_aborted)
        })
        .unary(service::RESIZE_RAYLET_RESOURCE_INSTANCES, ray, async |ray, request| {
            resize(ray, request).await.map_err(Error::into_aborted)
        })
        .limit_requests(ray.config.largest_message);
}

fn rows<Request>(stored: &Snapshot, _: &Request) -> usize {
    stored.nodes.remembered() + stored.groups.remembered()
}

fn cluster_state(ray: &Ray, stored: &Snapshot) -> ClusterResourceState {
    with_sources(ray, stored, |sources| ray.autoscaler.cluster_state(sources, &ray.session_name))
}

fn with_sources<T>(ray: &Ray, stored: &Snapshot, read: impl FnOnce(Sources) -> T) -> T {
    read(Sources { stored, seen: &ray.observations(), node_list: &ray.core.host.nodes(), syncer: &ray.syncer })
}

async fn report_state(
    ray: Arc<Ray>,
    request: ReportAutoscalingStateRequest,
) -> Result<ReportAutoscalingStateReply, Status> {
    const WARNING: &str = "There are tasks with infeasible resource requests: no node that the autoscaler can start \
        has what they ask for. Add such a node type, or set RAY_enable_infeasible_task_early_exit=true to make them \
        fail instead of wait.";
    let has_new_infeasible = ray.autoscaler.on_report(request.autoscaling_state.unwrap_or_default());
    if ray.config.infeasible_early_exit {
        let nodes = ray.machine.stored().nodes.remembered();
        listing::run(ray, nodes, |ray, _| cancel_infeasible_leases(ray)).await?;
    } else if has_new_infeasible {
        let session = ray.session_name.clone();
        ray.publishers.publish(warning(
            session,
            JobId::NIL,
            "infeasible_resource_requests",
            WARNING.into(),
            Time::now(),
        ));
    }
    Ok(ReportAutoscalingStateReply {})
}

/// What fails is sent again after the next report.
fn cancel_infeasible_leases(ray: &Ray) {
    for (node, shapes) in ray.autoscaler.infeasible_shapes() {
        let Some(channel) = ray.peers.raylet(&node) else { continue };
        let resource_shapes = shapes.into_iter().map(|resource_shape| ResourceShape { resource_shape }).collect();
        let request = CancelLeasesWithResourceShapesRequest { resource_shapes };
        tokio::spawn(async move { in_time(channel.call(raylet::CANCEL_LEASES_WITH_RESOURCE_SHAPES, &request)).await });
    }
}

async fn report_config(ray: Arc<Ray>, request: ReportClusterConfigRequest) -> Reply<ReportClusterConfigReply> {
    let key = Key::fixed("__autoscaler", "__autoscaler_cluster_config");
    ray.core.kv.put(key, request.cluster_config.unwrap_or_default(), true).await??;
    Ok(ReportClusterConfigReply {})
}

async fn resize(
    ray: Arc<Ray>,
    request: ResizeRayletResourceInstancesRequest,
) -> Reply<ResizeRayletResourceInstancesReply> {
    let node = NodeId::parse(&request.node_id)?;
    let channel =
        ray.peers.raylet(&node).ok_or_else(|| Code::NotFound.error(format!("Raylet {node} is not alive.")))?;
    let request = ResizeLocalResourceInstancesRequest { resources: request.resources };
    let resized = in_time(channel.call(raylet::RESIZE_LOCAL_RESOURCE_INSTANCES, &request)).await?;
    Ok(ResizeRayletResourceInstancesReply { total_resources: resized.total_resources })
}
