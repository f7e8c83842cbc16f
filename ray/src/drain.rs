//! Draining a node, for Ray's autoscaler and for `muster drain` alike.

use std::sync::Arc;

use muster_proto::ray::autoscaler::{DrainNodeReason, DrainNodeReply, DrainNodeRequest};
use muster_proto::ray::{DrainRayletRequest, node_manager_service};
use tonic::Status;

use crate::error::{Code, Error};
use crate::ids::NodeId;
use crate::peers::in_time;
use crate::server::Ray;
use crate::state::Drainer;

/// The raylet decides. A node that is unknown or dead is as drained as it can be.
pub async fn drain(ray: Arc<Ray>, request: DrainNodeRequest, by: Drainer) -> Result<DrainNodeReply, Error> {
    let deadline_timestamp_ms = request.deadline_timestamp_ms;
    if deadline_timestamp_ms < 0 {
        let fault = format!("Draining deadline must be non-negative, received {deadline_timestamp_ms}");
        return Err(Code::Invalid.error(fault));
    }
    let node = NodeId::parse(&request.node_id)?;
    let Some(raylet) = ray.peers.raylet(&node) else {
        return Ok(DrainNodeReply { is_accepted: true, ..Default::default() });
    };
    let question = DrainRayletRequest {
        reason: request.reason,
        reason_message: request.reason_message.clone(),
        deadline_timestamp_ms,
    };
    // In a task, so that a drain that the raylet accepts is recorded even if the caller has gone.
    let forward = tokio::spawn(async move {
        if request.reason() == DrainNodeReason::Preemption {
            ray.machine.request(|state, turn| state.preempt_actors(node, turn)).await?;
        }
        let verdict = in_time(raylet.call(node_manager_service::DRAIN_RAYLET, &question)).await?;
        if verdict.is_accepted {
            ray.machine.request(|state, turn| state.on_drain_accepted(node, request, by, turn)).await?;
        }
        Ok(DrainNodeReply {
            is_accepted: verdict.is_accepted,
            rejection_reason_message: verdict.rejection_reason_message,
        })
    });
    forward.await.map_err(|_| Status::unavailable("the GCS is stopping"))?
}
