//! `AutoscalerStateService`. Its replies have no status, so a refusal travels as `ABORTED`.

use std::sync::Arc;

use muster_common::Time;
use muster_common::rpc::Routes;
use muster_gcs::store::kv::Key;
use muster_proto::ray::autoscaler::{autoscaler_state_service as service, *};
use muster_proto::ray::cancel_leases_with_resource_shapes_request::ResourceShape;
use muster_proto::ray::{
    CancelLeasesWithResourceShapesRequest, ResizeLocalResourceInstancesRequest, node_manager_service as raylet,
};
use tonic::Status;

use super::Reply;
use crate::drain::drain;
use crate::ids::{JobId, NodeId};
use crate::peers::in_time;
use crate::refusal::{Code, Refusal};
use crate::server::Ray;
use crate::wire::warning;

/// The reports are small, and the last of each kind is kept.
const REQUEST_LIMIT: usize = 64 << 20;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    routes
        .limit_requests(REQUEST_LIMIT)
        .unary(service::GET_CLUSTER_RESOURCE_STATE, ray, async |ray, _| {
            Ok(GetClusterResourceStateReply { cluster_resource_state: Some(snapshot(&ray)) })
        })
        .unary(service::GET_CLUSTER_STATUS, ray, async |ray, _| {
            Ok(GetClusterStatusReply {
                autoscaling_state: ray.autoscaler.reported(),
                cluster_resource_state: Some(snapshot(&ray)),
            })
        })
        .unary(service::REQUEST_CLUSTER_RESOURCE_CONSTRAINT, ray, async |ray, request| {
            ray.autoscaler.set_constraint(request.cluster_resource_constraint.unwrap_or_default());
            Ok(RequestClusterResourceConstraintReply {})
        })
        .unary(service::REPORT_AUTOSCALING_STATE, ray, report_state)
        .unary(service::REPORT_CLUSTER_CONFIG, ray, async |ray, request| {
            report_config(ray, request).await.map_err(Refusal::into_aborted)
        })
        .unary(service::DRAIN_NODE, ray, async |ray, request| drain(ray, request).await.map_err(Refusal::into_aborted))
        .unary(service::RESIZE_RAYLET_RESOURCE_INSTANCES, ray, async |ray, request| {
            resize(ray, request).await.map_err(Refusal::into_aborted)
        })
        .limit_requests(ray.config.largest_message);
}

fn snapshot(ray: &Ray) -> ClusterResourceState {
    ray.machine.read(|state, membership| ray.autoscaler.snapshot(state, membership, &ray.syncer, &ray.session_name))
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
        cancel_infeasible_leases(&ray);
    } else if has_new_infeasible {
        let session = ray.session_name.clone();
        ray.publish(warning(session, JobId::NIL, "infeasible_resource_requests", WARNING.into(), Time::now()));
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
        ray.peers.raylet(&node).ok_or_else(|| Code::NotFound.refuse(format!("Raylet {node} is not alive.")))?;
    let request = ResizeLocalResourceInstancesRequest { resources: request.resources };
    let resized = in_time(channel.call(raylet::RESIZE_LOCAL_RESOURCE_INSTANCES, &request)).await?;
    Ok(ResizeRayletResourceInstancesReply { total_resources: resized.total_resources })
}
