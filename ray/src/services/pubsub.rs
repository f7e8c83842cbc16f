//! `ControlPlanePubSubGcsService` and `ObservabilityPubSubService`.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::{
    control_plane_pub_sub_gcs_service as control, observability_pub_sub_service as observability, *,
};

use super::Reply;
use crate::error::Error;
use crate::ids::{JobId, SubscriberId};
use crate::pubsub::Publisher;
use crate::server::Ray;
use crate::wire::job_error;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        control::GCS_PUBLISH => async |ray: Arc<Ray>, request| publish(&ray.control, request),
        observability::GCS_PUBLISH => async |ray: Arc<Ray>, request| publish(&ray.observability, request),
        observability::REPORT_JOB_ERROR => report_job_error,
    }
    routes
        .unary(control::GCS_SUBSCRIBER_POLL, ray, async |ray, request| {
            let id = subscriber_of(&request)?;
            Ok(ray.control.poll(id, request, || ray.machine.on_event(|state, turn| state.resubscribe(id, turn))).await)
        })
        .unary(observability::GCS_SUBSCRIBER_POLL, ray, async |ray, request| {
            Ok(ray.observability.poll(subscriber_of(&request)?, request, || ()).await)
        })
        .unary(control::GCS_SUBSCRIBER_COMMAND_BATCH, ray, async |ray, request| {
            command(&ray, &ray.control, request).await.map_err(Error::into_aborted)
        })
        .unary(observability::GCS_SUBSCRIBER_COMMAND_BATCH, ray, async |ray, request| {
            command(&ray, &ray.observability, request).await.map_err(Error::into_aborted)
        });
}

fn subscriber_of(request: &GcsSubscriberPollRequest) -> Result<SubscriberId, tonic::Status> {
    SubscriberId::parse(&request.subscriber_id).map_err(|invalid| Error::from(invalid).into_aborted())
}

fn publish(publisher: &Publisher, request: GcsPublishRequest) -> Reply<GcsPublishReply> {
    request.pub_messages.iter().try_for_each(|message| publisher.check_channel(message.channel_type))?;
    request.pub_messages.into_iter().for_each(|message| publisher.publish(message));
    Ok(GcsPublishReply::default())
}

async fn command(
    ray: &Ray,
    publisher: &Publisher,
    request: GcsSubscriberCommandBatchRequest,
) -> Reply<GcsSubscriberCommandBatchReply> {
    if publisher.command(request)? {
        ray.core.journal.flush().await?;
    }
    Ok(GcsSubscriberCommandBatchReply::default())
}

async fn report_job_error(ray: Arc<Ray>, request: ReportJobErrorRequest) -> Reply<ReportJobErrorReply> {
    let error = request.job_error.unwrap_or_default();
    let job = JobId::parse(&error.job_id).unwrap_or(JobId::NIL);
    ray.publish(job_error(job.to_string(), &error));
    Ok(ReportJobErrorReply::default())
}
