//! The `Runs` service.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use muster_common::rpc::{self, Routes};
use muster_common::{NodeId, RunId};
use muster_proto::Encoded;
use muster_proto::v1::release_runs_request::Runs as Which;
use muster_proto::v1::*;
use tonic::Status;

use crate::Gcs;
use crate::machine::run_blocking;
use crate::runs::Spec;

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        .unary(runs::SUBMIT_RUN, gcs, submit)
        .unary(runs::GET_RUN, gcs, get)
        .unary(runs::LIST_RUNS.pre_encoded(), gcs, list)
        .unary(runs::RELEASE_RUNS, gcs, release)
        .stream(runs::FOLLOW_RUN, gcs, follow)
        .unary(runs::CANCEL_RUN, gcs, async |gcs, run| {
            gcs.runs().request(|runs, turn| runs.cancel(&run.id, turn)).await?
        })
        .stream(runs::READ_OUTPUT, gcs, read_output);
}

async fn submit(gcs: Arc<Gcs>, request: SubmitRunRequest) -> Result<Run, Status> {
    let id = if request.id.is_empty() { RunId::random() } else { RunId::from_hex(&request.id)? };
    let spec = Spec::parse(request.spec.unwrap_or_default())?;
    gcs.runs().request(|runs, turn| runs.submit(id, spec, turn)).await?
}

async fn get(gcs: Arc<Gcs>, run: RunRef) -> Result<Run, Status> {
    Ok(gcs.runs().stored().find(&run.id)?.describe())
}

async fn list(gcs: Arc<Gcs>, request: ListRunsRequest) -> Result<Encoded<ListRunsReply>, Status> {
    run_blocking(move || gcs.list_runs(&request).map(|reply| Encoded::new(&reply))).await?
}

async fn follow(gcs: Arc<Gcs>, run: RunRef) -> Result<impl Stream<Item = Result<Run, Status>>, Status> {
    let run = gcs.runs().stored().find(&run.id)?.describe();
    let states = gcs.dispatcher.followers.follow(run.clone());
    gcs.dispatcher.followers.tell(&gcs.runs().stored().find(&run.id)?.describe());
    Ok(states.map(Ok))
}

async fn release(gcs: Arc<Gcs>, request: ReleaseRunsRequest) -> Result<ReleaseRunsReply, Status> {
    let mut released = 0;
    match request.runs {
        Some(Which::Id(id)) => released = gcs.runs().request(|runs, turn| runs.release(Some(&id), turn)).await??,
        Some(Which::All(true)) => {
            while let more @ 1.. = gcs.runs().request(|runs, turn| runs.release(None, turn)).await?? {
                released += more;
            }
        }
        _ => return Err(Status::invalid_argument("name a run, or ask for all")),
    }
    Ok(ReleaseRunsReply { released: released as u64 })
}

/// Output stays on its node. The GCS passes it through one chunk at a time, as fast as the client reads.
async fn read_output(
    gcs: Arc<Gcs>,
    request: ReadOutputRequest,
) -> Result<impl Stream<Item = Result<OutputChunk, Status>>, Status> {
    let (node, lease_id) = locate_output(gcs.runs().stored().find(&request.id)?, &request)?;
    let channel = gcs.dispatcher.channel_to(gcs.core.host.members().live(&node).ok_or_else(lost)?);
    let request = ReadLeaseOutputRequest { node_id: node.bytes(), lease_id, cursor: request.cursor };
    let chunks = while_alive(&gcs, node, channel.stream(raylet::READ_LEASE_OUTPUT, &request)).await?;
    Ok(stream::try_unfold((gcs, chunks), move |(gcs, mut chunks)| async move {
        let chunk = while_alive(&gcs, node, chunks.next()).await?;
        if chunk.is_none() {
            // The command has probably ended, and its client is waiting for the exit code.
            gcs.core.poller.poke(node);
        }
        Ok(chunk.map(|chunk| (chunk, (gcs, chunks))))
    }))
}

/// The node that has it, and the lease.
fn locate_output(run: &crate::runs::Run, request: &ReadOutputRequest) -> Result<(NodeId, u64), Status> {
    if run.output_of(0).is_none() {
        return Err(Status::failed_precondition("the run has not started"));
    }
    if ![0, run.started_at_ms].contains(&request.started_at_ms) {
        return Err(Status::failed_precondition("the run has started again"));
    }
    let no_such_rank = || Status::invalid_argument(format!("the run has no rank {}", request.rank));
    run.output_of(request.rank as usize).ok_or_else(no_such_rank)
}

/// A hung node would otherwise hold the call for ever.
async fn while_alive<T>(gcs: &Gcs, node: NodeId, call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let death = async {
        while gcs.core.reports.get(&node).is_some() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let result = tokio::select! {
        biased;
        result = call => result,
        () = death => Err(lost()),
    };
    result.map_err(|status| if rpc::was_another_process(&status) { lost() } else { status })
}

fn lost() -> Status {
    Status::data_loss("the output was kept on a node that is now dead")
}
