//! `ControlPlanePubSubGcsService` and `ObservabilityPubSubService`, or the one service that stood for both.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::{
    control_plane_pub_sub_gcs_service as control, internal_pub_sub_gcs_service as both,
    observability_pub_sub_service as observability, *,
};
use tonic::Status;

use super::Reply;
use crate::error::Error;
use crate::ids::{JobId, SubscriberId};
use crate::pubsub::Plane;
use crate::server::Ray;
use crate::wire::job_error;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    macro_rules! route_service {
        ($service:ident, $plane:expr) => {
            route! { routes, ray, $service::GCS_PUBLISH => async |ray, request| publish(ray, $plane, request), }
            routes.unary($service::GCS_SUBSCRIBER_POLL, ray, |ray, request| poll(ray, $plane, request));
            routes.unary($service::GCS_SUBSCRIBER_COMMAND_BATCH, ray, |ray, request| command(ray, $plane, request));
        };
    }
    if ray.config.release.has_one_pubsub_service() {
        route_service!(both, Plane::Control);
        route! { routes, ray, job_info_gcs_service::REPORT_JOB_ERROR => report_job_error, }
    } else {
        route_service!(control, Plane::Control);
        route_service!(observability, Plane::Observability);
        route! { routes, ray, observability::REPORT_JOB_ERROR => report_job_error, }
    }
}

fn publish(ray: Arc<Ray>, plane: Plane, request: GcsPublishRequest) -> Reply<GcsPublishReply> {
    ray.publishers.of(plane).publish_for_client(request)?;
    Ok(GcsPublishReply::default())
}

async fn poll(
    ray: Arc<Ray>,
    plane: Plane,
    request: GcsSubscriberPollRequest,
) -> Result<GcsSubscriberPollReply, Status> {
    let id = SubscriberId::parse(&request.subscriber_id).map_err(|invalid| Error::from(invalid).into_aborted())?;
    let on_gap = || ray.machine.on_event(|state, turn| state.resubscribe(id, turn));
    Ok(ray.publishers.of(plane).poll(id, request, on_gap).await)
}

async fn command(
    ray: Arc<Ray>,
    plane: Plane,
    request: GcsSubscriberCommandBatchRequest,
) -> Result<GcsSubscriberCommandBatchReply, Status> {
    if ray.publishers.of(plane).command(request).map_err(Error::into_aborted)? {
        ray.core.journal.flush().await?;
    }
    Ok(GcsSubscriberCommandBatchReply::default())
}

async fn report_job_error(ray: Arc<Ray>, request: ReportJobErrorRequest) -> Reply<ReportJobErrorReply> {
    let error = request.job_error.unwrap_or_default();
    let job = JobId::parse(&error.job_id).unwrap_or(JobId::NIL);
    ray.publishers.publish(job_error(job.to_string(), &error));
    Ok(ReportJobErrorReply::default())
}
