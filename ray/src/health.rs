//! Asking one of Ray's raylets whether it lives.

use std::time::Duration;

use muster_common::rpc::Channel;
use muster_proto::Method;
use tonic::Status;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::ids::NodeId;

const CHECK: Method<HealthCheckRequest, HealthCheckResponse> = Method::at("/grpc.health.v1.Health/Check");

pub async fn raylet_is_serving(raylet: &Channel, node: NodeId, deadline: Duration) -> Result<bool, Status> {
    // A raylet serves only the name that is its own id.
    let request = HealthCheckRequest { service: node.to_string() };
    Ok(raylet.call_within(deadline, CHECK, &request).await?.status() == ServingStatus::Serving)
}
