//! `TaskInfoGcsService` and `RayEventExportGcsService`.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::events::AddEventsReply;
use muster_proto::ray::*;

use super::Reply;
use crate::driver::Ray;
use crate::refusal::Refusal;
use crate::tasks::from_ray_events;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        task_info_gcs_service::ADD_TASK_EVENT_DATA => add,
        task_info_gcs_service::GET_TASK_EVENTS => get,
    }
    routes.unary(ray_event_export_gcs_service::ADD_EVENTS, ray, async |ray, request| {
        store(ray, from_ray_events(request.events_data.unwrap_or_default())).await.map(|()| AddEventsReply::default())
    });
}

async fn add(ray: Arc<Ray>, request: AddTaskEventDataRequest) -> Reply<AddTaskEventDataReply> {
    store(ray, request.data.unwrap_or_default()).await?;
    Ok(AddTaskEventDataReply::default())
}

async fn store(ray: Arc<Ray>, data: TaskEventData) -> Result<(), tonic::Status> {
    aside(move || ray.tasks.add(data)).await
}

async fn get(ray: Arc<Ray>, request: GetTaskEventsRequest) -> Reply<GetTaskEventsReply> {
    Ok(aside(move || ray.tasks.query(request)).await??)
}

/// A batch has up to 10,000 events and a query reads up to 100,000, which no other call should wait for. One at a
/// time, since they would only queue for the store's lock.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, tonic::Status> {
    static TURN: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(1);
    let turn = TURN.acquire().await;
    tokio::task::spawn_blocking(move || (work(), turn).0)
        .await
        .map_err(|_| tonic::Status::unavailable("the GCS is stopping"))
}
