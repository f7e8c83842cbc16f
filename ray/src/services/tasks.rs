//! `TaskInfoGcsService` and `RayEventExportGcsService`.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::events::AddEventsReply;
use muster_proto::ray::*;

use super::Reply;
use crate::error::Error;
use crate::server::Ray;
use crate::tasks::from_ray_events;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        task_info_gcs_service::ADD_TASK_EVENT_DATA => add,
        task_info_gcs_service::GET_TASK_EVENTS => get,
    }
    routes.unary(ray_event_export_gcs_service::ADD_EVENTS, ray, async |ray, request| {
        ray.tasks
            .add(from_ray_events(request.events_data.unwrap_or_default()))
            .await
            .map(|()| AddEventsReply::default())
    });
}

async fn add(ray: Arc<Ray>, request: AddTaskEventDataRequest) -> Reply<AddTaskEventDataReply> {
    ray.tasks.add(request.data.unwrap_or_default()).await?;
    Ok(AddTaskEventDataReply::default())
}

async fn get(ray: Arc<Ray>, request: GetTaskEventsRequest) -> Reply<GetTaskEventsReply> {
    ray.tasks.query(request).await
}
