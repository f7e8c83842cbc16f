//! `WorkerInfoGcsService`.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::{worker_info_gcs_service as workers, *};

use super::Reply;
use super::listing::{self, page};
use crate::error::Error;
use crate::ids::WorkerId;
use crate::server::Ray;
use crate::state::Snapshot;
use crate::wire::decoded;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        workers::ADD_WORKER_INFO => add,
        workers::REPORT_WORKER_FAILURE => report_exit,
        workers::GET_WORKER_INFO => get,
        workers::UPDATE_WORKER_DEBUGGER_PORT => set_debugger_port,
        workers::UPDATE_WORKER_NUM_PAUSED_THREADS => add_paused_threads,
    }
    listing::route(routes, ray, workers::GET_ALL_WORKER_INFO, |stored, _| stored.workers.remembered(), list);
}

async fn add(ray: Arc<Ray>, request: AddWorkerInfoRequest) -> Reply<AddWorkerInfoReply> {
    ray.machine.request(|state, turn| state.add_worker(request.worker_data.unwrap_or_default(), turn)).await??;
    Ok(AddWorkerInfoReply::default())
}

async fn report_exit(ray: Arc<Ray>, request: ReportWorkerFailureRequest) -> Reply<ReportWorkerFailureReply> {
    ray.machine.request(|state, turn| state.on_worker_exit(request.worker_failure.unwrap_or_default(), turn)).await??;
    Ok(ReportWorkerFailureReply::default())
}

async fn get(ray: Arc<Ray>, request: GetWorkerInfoRequest) -> Reply<GetWorkerInfoReply> {
    let worker_table_data =
        WorkerId::parse(&request.worker_id).ok().and_then(|id| ray.machine.stored().workers.get(&id));
    Ok(GetWorkerInfoReply { status: None, worker_table_data })
}

fn list(_: &Ray, Snapshot { workers, .. }: &Snapshot, request: GetAllWorkerInfoRequest) -> GetAllWorkerInfoReply {
    let filters = request.filters.unwrap_or_default();
    let all = workers.living().map(|record| (true, record)).chain(workers.dead().map(|record| (false, record)));
    let page = page(all, request.limit, |(is_alive, record)| {
        (*is_alive || !filters.is_alive())
            && (!filters.exist_paused_threads() || decoded::<WorkerTableData>(record).num_paused_threads() > 0)
    });
    GetAllWorkerInfoReply {
        status: None,
        worker_table_data: page.items.into_iter().map(|(_, record)| record.clone()).collect(),
        total: workers.remembered() as i64,
        num_filtered: page.filtered,
    }
}

async fn set_debugger_port(
    ray: Arc<Ray>,
    request: UpdateWorkerDebuggerPortRequest,
) -> Reply<UpdateWorkerDebuggerPortReply> {
    let set = |worker: &mut WorkerTableData| worker.debugger_port = Some(request.debugger_port);
    ray.machine.request(|state, _| state.update_worker(&request.worker_id, set)).await??;
    Ok(UpdateWorkerDebuggerPortReply::default())
}

async fn add_paused_threads(
    ray: Arc<Ray>,
    request: UpdateWorkerNumPausedThreadsRequest,
) -> Reply<UpdateWorkerNumPausedThreadsReply> {
    let add = |worker: &mut WorkerTableData| {
        worker.num_paused_threads =
            Some(worker.num_paused_threads().saturating_add_signed(request.num_paused_threads_delta));
    };
    ray.machine.request(|state, _| state.update_worker(&request.worker_id, add)).await??;
    Ok(UpdateWorkerNumPausedThreadsReply::default())
}
