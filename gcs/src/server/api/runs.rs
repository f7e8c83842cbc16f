//! The `Runs` service, but for input and output.

use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use itertools::Either;
use muster_common::rpc::{Caller, Routes};
use muster_common::{RunId, Time};
use muster_proto::Encoded;
use muster_proto::v1::release_runs_request::Runs as Which;
use muster_proto::v1::*;
use tonic::Status;

use super::{input, output, task_outputs};
use crate::Gcs;
use crate::blocking::run_blocking;
use crate::budget::MIB;
use crate::runs::Spec;
use crate::server::access::require_owner;

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        .unary_by(runs::RERUN, gcs, rerun)
        .unary_by(runs::GET_RUN, gcs, get)
        .unary(runs::LIST_RUNS.pre_encoded(), gcs, list)
        .unary_by(runs::LIST_TASKS.pre_encoded(), gcs, list_tasks)
        .unary_by(runs::RELEASE_RUNS, gcs, release)
        .stream_by(runs::FOLLOW_RUN, gcs, follow)
        .unary_by(runs::CANCEL_RUN, gcs, cancel)
        .stream_by(runs::READ_OUTPUT, gcs, output::read)
        .stream_by(runs::READ_TASK_OUTPUTS, gcs, task_outputs::read)
        .unary_by(runs::WRITE_INPUT, gcs, input::write)
        .unary(runs::GET_USAGE, gcs, usage)
        .limit_requests(MAX_LINES_BYTES + MIB)
        .unary_by(runs::SUBMIT_RUN, gcs, submit);
}

async fn submit(gcs: Arc<Gcs>, caller: Caller, request: SubmitRunRequest) -> Result<Run, Status> {
    let mut spec = request.spec.unwrap_or_default();
    if let Some(token) = caller.token() {
        spec.owner = token.info.user.clone();
    }
    let spec = match spec {
        array @ RunSpec { array: Some(_), .. } => run_blocking(move || Spec::parse(array)).await??,
        spec => Spec::parse(spec)?,
    };
    queue(&gcs, &caller, &request.id, spec).await
}

async fn rerun(gcs: Arc<Gcs>, caller: Caller, mut request: RerunRequest) -> Result<Run, Status> {
    let (id, catalog) = (std::mem::take(&mut request.new_id), gcs.catalog(&caller));
    // By now the old run's name may mean the new one.
    if let Ok(repeat) = catalog.fetch(&id).await
        && RunId::from_hex(&id) == Ok(repeat.id)
    {
        return Ok(repeat.describe());
    }
    let old = catalog.fetch(&request.id).await?;
    // The new run would be given the old one's variables.
    require_owner(&caller, &old)?;
    if let Some(token) = caller.token() {
        request.owner = token.info.user.clone();
    }
    let spec = run_blocking(move || catalog.spec_for_rerun(old, request)).await??;
    queue(&gcs, &caller, &id, spec).await
}

async fn queue(gcs: &Gcs, caller: &Caller, id: &str, spec: Spec) -> Result<Run, Status> {
    let id = if id.is_empty() { RunId::random() } else { RunId::from_hex(id)? };
    match gcs.catalog(caller).vet(id, spec).await? {
        Either::Left(repeat) => Ok(repeat.describe()),
        Either::Right(spec) => gcs.runs().request(|runs, turn| runs.submit(id, spec, turn)).await?,
    }
}

async fn get(gcs: Arc<Gcs>, caller: Caller, run: RunRef) -> Result<Run, Status> {
    let catalog = gcs.catalog(&caller);
    Ok(catalog.describe(&catalog.fetch(&run.id).await?, &gcs.core.reports))
}

async fn cancel(gcs: Arc<Gcs>, caller: Caller, run: RunRef) -> Result<Run, Status> {
    let run = gcs.catalog(&caller).fetch(&run.id).await?;
    require_owner(&caller, &run)?;
    let cancelled = gcs.runs().request(|runs, turn| runs.cancel(run.id, turn)).await?;
    Ok(cancelled.unwrap_or_else(|| run.describe()))
}

async fn list(gcs: Arc<Gcs>, request: ListRunsRequest) -> Result<Encoded<ListRunsReply>, Status> {
    run_blocking(move || gcs.list_runs(&request).map(|reply| Encoded::new(&reply))).await?
}

async fn list_tasks(
    gcs: Arc<Gcs>,
    caller: Caller,
    request: ListTasksRequest,
) -> Result<Encoded<ListTasksReply>, Status> {
    run_blocking(move || gcs.catalog(&caller).list_tasks(&request).map(|reply| Encoded::new(&reply))).await?
}

async fn follow(gcs: Arc<Gcs>, caller: Caller, run: RunRef) -> Result<impl Stream<Item = Result<Run, Status>>, Status> {
    let run = gcs.catalog(&caller).fetch(&run.id).await?.describe();
    let states = gcs.dispatcher.followers.follow(run.clone());
    if !run.state().is_final() {
        gcs.dispatcher.followers.tell(&gcs.catalog(&caller).fetch(&run.id).await?.describe());
    }
    Ok(states.map(Ok))
}

async fn release(gcs: Arc<Gcs>, caller: Caller, request: ReleaseRunsRequest) -> Result<ReleaseRunsReply, Status> {
    let mut released = 0;
    match request.runs {
        Some(Which::Id(reference)) => {
            let run = gcs.catalog(&caller).fetch(&reference).await?;
            require_owner(&caller, &run)?;
            gcs.runs().request(|runs, turn| runs.release(run.id, turn)).await??;
            released = 1;
        }
        Some(Which::All(true)) if !caller.is_admin() => {
            return Err(Status::permission_denied("only an admin may release every run: name your own"));
        }
        Some(Which::All(true)) => {
            while let more @ 1.. = gcs.runs().request(|runs, turn| runs.release_some(turn)).await? {
                released += more;
            }
        }
        _ => return Err(Status::invalid_argument("name a run, or ask for all")),
    }
    Ok(ReleaseRunsReply { released: released as u64 })
}

async fn usage(gcs: Arc<Gcs>, _: GetUsageRequest) -> Result<GetUsageReply, Status> {
    Ok(GetUsageReply { owners: gcs.runs().stored().usage(Time::now()) })
}
