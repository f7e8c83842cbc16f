//! `JobInfoGcsService`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use muster_common::rpc::Routes;
use muster_gcs::store::kv::Key;
use muster_proto::ray::{job_info_gcs_service as jobs, *};
use serde_json::Value;

use super::Reply;
use super::listing::{self, page};
use crate::error::{Code, Error};
use crate::ids::JobId;
use crate::server::Ray;
use crate::state::{Snapshot, WorkerAddress, submission_id};

const DRIVER_DEADLINE: Duration = Duration::from_secs(1);
const DRIVERS_AT_ONCE: usize = 256;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    route! { routes, ray,
        jobs::GET_NEXT_JOB_ID => next_id,
        jobs::ADD_JOB => add,
        jobs::MARK_JOB_FINISHED => finish,
        jobs::GET_ALL_JOB_INFO => list,
    }
}

async fn next_id(ray: Arc<Ray>, _: GetNextJobIdRequest) -> Reply<GetNextJobIdReply> {
    Ok(GetNextJobIdReply { status: None, job_id: ray.machine.request(|state, turn| state.next_job_id(turn)).await?? })
}

async fn add(ray: Arc<Ray>, request: AddJobRequest) -> Reply<AddJobReply> {
    ray.machine.request(|state, turn| state.add_job(request.data.unwrap_or_default(), turn)).await??;
    Ok(AddJobReply::default())
}

async fn finish(ray: Arc<Ray>, request: MarkJobFinishedRequest) -> Reply<MarkJobFinishedReply> {
    if let Ok(job) = JobId::parse(&request.job_id) {
        ray.machine.request(|state, turn| state.finish_job(job, turn)).await?;
    }
    Ok(MarkJobFinishedReply::default())
}

async fn list(ray: Arc<Ray>, request: GetAllJobInfoRequest) -> Reply<GetAllJobInfoReply> {
    if request.limit() < 0 {
        return Err(Code::Invalid.error("Invalid limit: it must not be negative"));
    }
    let asks_drivers = !request.skip_is_running_tasks_field();
    let rows = ray.machine.stored().jobs.remembered();
    let mut jobs = listing::run(ray.clone(), rows, move |ray, stored| select(ray, stored, &request)).await?;
    if asks_drivers {
        stream::iter(&mut jobs).for_each_concurrent(DRIVERS_AT_ONCE, |job| note_running_tasks(&ray, job)).await;
    }
    Ok(GetAllJobInfoReply { status: None, job_info_list: jobs })
}

fn select(ray: &Ray, stored: &Snapshot, request: &GetAllJobInfoRequest) -> Vec<JobTableData> {
    let is_wanted = |job: &JobTableData| {
        let has_id = |wanted: &String| JobId::from_hex(wanted).is_ok_and(|id| job.job_id == id.as_ref());
        request.job_or_submission_id.as_ref().is_none_or(|wanted| has_id(wanted) || submission_id(job) == Some(wanted))
    };
    let mut jobs = page(stored.jobs.all(), request.limit.map(Into::into), is_wanted).items;
    if !request.skip_submission_job_info_field() {
        jobs.iter_mut().for_each(|job| job.job_info = submission_of(ray, job));
    }
    jobs
}

/// Left unset if the driver does not say.
async fn note_running_tasks(ray: &Ray, job: &mut JobTableData) {
    job.is_running_tasks = match WorkerAddress::parse(job.driver_address.as_ref()) {
        _ if job.is_dead => Some(false),
        Ok(driver) => {
            let channel = ray.peers.dialer.channel(driver.address);
            let reply = channel
                .call_within(DRIVER_DEADLINE, core_worker_service::NUM_PENDING_TASKS, &NumPendingTasksRequest {})
                .await;
            reply.ok().map(|reply| reply.num_pending_tasks > 0)
        }
        Err(_) => None,
    };
}

/// The dashboard keeps what it knows of a submitted job in the KV, as JSON.
fn submission_of(ray: &Ray, job: &JobTableData) -> Option<JobsApiInfo> {
    let key = Key::new(b"job", format!("_ray_internal_job_info_{}", submission_id(job)?).as_bytes()).ok()?;
    let json: Value = serde_json::from_slice(&ray.core.kv.get(&key)?).ok()?;
    let text = |name: &str| json[name].as_str().map(str::to_owned);
    let whole = |name: &str| json[name].as_f64().map(|number| number as u64);
    let pairs = |name: &str| json[name].as_object().into_iter().flatten();
    Some(JobsApiInfo {
        status: text("status").unwrap_or_default(),
        entrypoint: text("entrypoint").unwrap_or_default(),
        message: text("message"),
        error_type: text("error_type"),
        start_time: whole("start_time"),
        end_time: whole("end_time"),
        metadata: pairs("metadata")
            .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())))
            .collect(),
        runtime_env_json: text("runtime_env_json"),
        entrypoint_num_cpus: json["entrypoint_num_cpus"].as_f64(),
        entrypoint_num_gpus: json["entrypoint_num_gpus"].as_f64(),
        entrypoint_resources: pairs("entrypoint_resources")
            .filter_map(|(key, value)| Some((key.clone(), value.as_f64()?)))
            .collect(),
        driver_agent_http_address: text("driver_agent_http_address"),
        driver_node_id: text("driver_node_id"),
        driver_exit_code: json["driver_exit_code"].as_i64().map(|code| code as i32),
        entrypoint_memory: whole("entrypoint_memory"),
    })
}
