//! `AutoscalerStateService`. Its replies have no status, so a refusal travels as `ABORTED`.

use std::sync::Arc;
use std::time::Duration;

use muster_common::Time;
use muster_common::rpc::Routes;
use muster_gcs::kv::Key;
use muster_proto::ray::autoscaler::{autoscaler_state_service as service, *};
use muster_proto::ray::cancel_leases_with_resource_shapes_request::ResourceShape;
use muster_proto::ray::{
    CancelLeasesWithResourceShapesRequest, DrainRayletRequest, ResizeLocalResourceInstancesRequest,
    node_manager_service as raylet,
};
use tonic::Status;

use super::Reply;
use crate::driver::Ray;
use crate::ids::{JobId, NodeId};
use crate::refusal::{Code, Refusal};
use crate::state::warning;

/// The reports are small, and the last of each kind is kept.
const REQUEST_LIMIT: usize = 64 << 20;
const RAYLET_DEADLINE: Duration = Duration::from_secs(30);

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
    ray.owner.read(|state, membership| ray.autoscaler.snapshot(state, membership, &ray.syncer, &ray.session_name))
}

async fn report_state(
    ray: Arc<Ray>,
    request: ReportAutoscalingStateRequest,
) -> Result<ReportAutoscalingStateReply, Status> {
    let has_new_infeasible = ray.autoscaler.on_report(request.autoscaling_state.unwrap_or_default());
    if ray.config.infeasible_early_exit {
        for (channel, shapes) in ray
            .autoscaler
            .infeasible_shapes()
            .into_iter()
            .filter_map(|(node, shapes)| Some((ray.peers.raylet(&node)?, shapes)))
        {
            let request = CancelLeasesWithResourceShapesRequest {
                resource_shapes: shapes.into_iter().map(|resource_shape| ResourceShape { resource_shape }).collect(),
            };
            // If it fails, the next report sends it again.
            tokio::spawn(async move {
                tokio::time::timeout(
                    RAYLET_DEADLINE,
                    channel.call(raylet::CANCEL_LEASES_WITH_RESOURCE_SHAPES, &request),
                )
                .await
            });
        }
    } else if has_new_infeasible {
        let text = "There are tasks with infeasible resource requests: no node that the autoscaler can start has what they \
            ask for. Add such a node type, or set RAY_enable_infeasible_task_early_exit=true to make them fail instead of wait.";
        ray.publish(warning(
            ray.session_name.clone(),
            JobId::NIL,
            "infeasible_resource_requests",
            text.into(),
            Time::now(),
        ));
    }
    Ok(ReportAutoscalingStateReply {})
}

async fn report_config(ray: Arc<Ray>, request: ReportClusterConfigRequest) -> Reply<ReportClusterConfigReply> {
    ray.core
        .kv
        .put(
            Key::fixed("__autoscaler", "__autoscaler_cluster_config"),
            request.cluster_config.unwrap_or_default(),
            true,
        )
        .await??;
    Ok(ReportClusterConfigReply {})
}

/// The raylet decides. A node that is unknown or dead is as drained as it can be.
pub async fn drain(ray: Arc<Ray>, request: DrainNodeRequest) -> Reply<DrainNodeReply> {
    let DrainNodeRequest { reason, ref reason_message, deadline_timestamp_ms, .. } = request;
    if deadline_timestamp_ms < 0 {
        return Err(
            Code::Invalid.refuse(format!("Draining deadline must be non-negative, received {deadline_timestamp_ms}"))
        );
    }
    let node = NodeId::parse(&request.node_id)?;
    let Some(channel) = ray.peers.raylet(&node) else {
        return Ok(DrainNodeReply { is_accepted: true, ..Default::default() });
    };
    let question = DrainRayletRequest { reason, reason_message: reason_message.clone(), deadline_timestamp_ms };
    // In a task, so that a drain that the raylet accepts is recorded even if the caller has gone.
    let forward = tokio::spawn(async move {
        if request.reason() == DrainNodeReason::Preemption {
            ray.owner.commit(|state, turn| state.preempt_actors(node, turn)).await?;
        }
        let verdict = in_time(channel.call(raylet::DRAIN_RAYLET, &question)).await?;
        if verdict.is_accepted {
            ray.owner.commit(|state, turn| state.on_drain_accepted(node, request, turn)).await?;
        }
        Ok(DrainNodeReply {
            is_accepted: verdict.is_accepted,
            rejection_reason_message: verdict.rejection_reason_message,
        })
    });
    forward.await.map_err(|_| Status::unavailable("the GCS is stopping"))?
}

async fn resize(
    ray: Arc<Ray>,
    request: ResizeRayletResourceInstancesRequest,
) -> Reply<ResizeRayletResourceInstancesReply> {
    let node = NodeId::parse(&request.node_id)?;
    let channel =
        ray.peers.raylet(&node).ok_or_else(|| Code::NotFound.refuse(format!("Raylet {node} is not alive.")))?;
    let resized = in_time(channel.call(
        raylet::RESIZE_LOCAL_RESOURCE_INSTANCES,
        &ResizeLocalResourceInstancesRequest { resources: request.resources },
    ))
    .await?;
    Ok(ResizeRayletResourceInstancesReply { total_resources: resized.total_resources })
}

/// The raylet's own refusal is passed on as it is.
async fn in_time<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    tokio::time::timeout(RAYLET_DEADLINE, call)
        .await
        .unwrap_or_else(|_| Err(Status::unavailable("the raylet does not answer")))
}
