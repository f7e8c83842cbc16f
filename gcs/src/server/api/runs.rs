//! The `Runs` service, but for input, output and changes.

use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use itertools::Either;
use muster_common::rpc::{Caller, Routes};
use muster_common::{RunId, Time};
use muster_proto::Encoded;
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
        .stream_by(runs::FOLLOW_RUN, gcs, follow)
        .stream_by(runs::READ_OUTPUT, gcs, output::read)
        .stream_by(runs::READ_TASK_OUTPUTS, gcs, task_outputs::read)
        .unary_by(runs::WRITE_INPUT, gcs, input::write)
        .unary_by(runs::GET_USAGE, gcs, usage)
        .limit_requests(MAX_LINES_BYTES + MIB)
        .unary_by(runs::SUBMIT_RUN, gcs, submit);
}

async fn submit(gcs: Arc<Gcs>, caller: Caller, request: SubmitRunRequest) -> Result<Run, Status> {
    let mut spec = request.spec.unwrap_or_default();
    spec.owner = owner(&caller, std::mem::take(&mut spec.owner), request.on_behalf_of)?;
    spec.set_submitter(submitter(&caller));
    spec.submitted_by = submitted_by(&caller, &spec.owner);
    spec.completes.clear();
    if spec.on_drained && !caller.is_admin() {
        return Err(Status::permission_denied("only an admin may run on what is drained"));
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
    // A user's program, with their tools and variables, must not come to run as the admin who starts it again.
    let is_a_users = old.spec.submitter() == Submitter::User;
    if !request.on_behalf_of.is_empty() {
        request.owner = owner(&caller, request.owner, std::mem::take(&mut request.on_behalf_of))?;
    } else if is_a_users || caller.token().is_some() || request.owner.is_empty() {
        request.owner = old.spec.owner.clone();
    }
    let submitter =
        (if is_a_users { Submitter::User } else { submitter(&caller) }, submitted_by(&caller, &request.owner));
    let spec = run_blocking(move || catalog.spec_for_rerun(old, request, submitter)).await??;
    queue(&gcs, &caller, &id, spec).await
}

/// A token's name takes the place of the `claimed` one.
fn owner(caller: &Caller, claimed: String, on_behalf_of: String) -> Result<String, Status> {
    let own = caller.token().map_or(claimed, |token| token.info.user.clone());
    match on_behalf_of {
        other if other.is_empty() || other == own => Ok(own),
        other if caller.is_admin() => Ok(other),
        _ => Err(Status::permission_denied(format!("only an admin may name an owner, and this token is {own}'s"))),
    }
}

fn submitted_by(caller: &Caller, owner: &str) -> String {
    caller.token().map(|token| token.info.user.clone()).filter(|name| name != owner).unwrap_or_default()
}

fn submitter(caller: &Caller) -> Submitter {
    match caller {
        Caller::Cluster => Submitter::Cluster,
        _ if caller.is_admin() => Submitter::Admin,
        _ => Submitter::User,
    }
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

async fn usage(gcs: Arc<Gcs>, caller: Caller, request: GetUsageRequest) -> Result<GetUsageReply, Status> {
    Ok(GetUsageReply { owners: run_blocking(move || gcs.catalog(&caller).usage(request, Time::now())).await?? })
}
