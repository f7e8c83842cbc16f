//! `WorkerInfoGcsService`.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_proto::ray::{worker_info_gcs_service as workers, *};

use super::{Reply, page};
use crate::ids::WorkerId;
use crate::refusal::Refusal;
use crate::server::Ray;
use crate::wire::decoded;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        workers::ADD_WORKER_INFO => add,
        workers::REPORT_WORKER_FAILURE => report_exit,
        workers::GET_WORKER_INFO => get,
        workers::GET_ALL_WORKER_INFO => list,
        workers::UPDATE_WORKER_DEBUGGER_PORT => set_debugger_port,
        workers::UPDATE_WORKER_NUM_PAUSED_THREADS => add_paused_threads,
    }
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
        WorkerId::parse(&request.worker_id).ok().and_then(|id| ray.machine.read(|state, _| state.workers.get(&id)));
    Ok(GetWorkerInfoReply { status: None, worker_table_data })
}

async fn list(ray: Arc<Ray>, request: GetAllWorkerInfoRequest) -> Reply<GetAllWorkerInfoReply> {
    let filters = request.filters.unwrap_or_default();
    let all = ray.machine.read(|state, _| {
        let living = state.workers.living().map(|record| (true, record));
        let dead = state.workers.dead().map(|record| (false, record));
        Vec::from_iter(living.chain(dead).map(|(is_alive, record)| (is_alive, record.clone())))
    });
    let total = all.len() as i64;
    let (listed, num_filtered) = page(all.into_iter(), request.limit, |(is_alive, record)| {
        (*is_alive || !filters.is_alive())
            && (!filters.exist_paused_threads() || decoded::<WorkerTableData>(record).num_paused_threads() > 0)
    });
    Ok(GetAllWorkerInfoReply {
        status: None,
        worker_table_data: listed.into_iter().map(|(_, record)| record).collect(),
        total,
        num_filtered,
    })
}

async fn set_debugger_port(
    ray: Arc<Ray>,
    request: UpdateWorkerDebuggerPortRequest,
) -> Reply<UpdateWorkerDebuggerPortReply> {
    let set = |worker: &mut WorkerTableData| worker.debugger_port = Some(request.debugger_port);
    ray.machine.request(|state, turn| state.update_worker(&request.worker_id, set, turn)).await??;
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
    ray.machine.request(|state, turn| state.update_worker(&request.worker_id, add, turn)).await??;
    Ok(UpdateWorkerNumPausedThreadsReply::default())
}
