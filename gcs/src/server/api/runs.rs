//! The `Runs` service.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use muster_common::rpc::{self, Routes};
use muster_common::{NodeId, RunId};
use muster_proto::v1::*;
use tonic::Status;

use crate::Gcs;
use crate::runs::Spec;

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        .unary(runs::SUBMIT_RUN, gcs, submit)
        .unary(runs::GET_RUN, gcs, get)
        .unary(runs::LIST_RUNS, gcs, list)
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
    let run = gcs.runs().read(|runs, _| runs.find(&run.id).map(|run| run.describe()))?;
    gcs.dispatcher.once_stored(run).await
}

async fn list(gcs: Arc<Gcs>, request: ListRunsRequest) -> Result<ListRunsReply, Status> {
    let revision = gcs.core.events.revision();
    let runs = gcs.runs().read(|runs, _| {
        let mut listed = Vec::from_iter(runs.all().filter(|run| request.include_finished || !run.state().is_final()));
        listed.sort_by_key(|run| run.ticket);
        listed.into_iter().map(|run| run.describe()).collect()
    });
    Ok(ListRunsReply { runs, revision })
}

async fn follow(gcs: Arc<Gcs>, run: RunRef) -> Result<impl Stream<Item = Result<Run, Status>>, Status> {
    let dispatcher = gcs.dispatcher.clone();
    let states =
        dispatcher.machine.read(|runs, _| runs.find(&run.id).map(|run| dispatcher.followers.follow(run.describe())))?;
    Ok(states.then(move |run| {
        let dispatcher = dispatcher.clone();
        async move { dispatcher.once_stored(run).await }
    }))
}

/// Output stays on its node. The GCS passes it through one chunk at a time, as fast as the client reads.
async fn read_output(
    gcs: Arc<Gcs>,
    request: ReadOutputRequest,
) -> Result<impl Stream<Item = Result<OutputChunk, Status>>, Status> {
    let (node, lease_id, channel) = gcs.runs().read(|runs, membership| {
        let run = runs.find(&request.id)?;
        run.output_of(0).ok_or_else(|| Status::failed_precondition("the run has not started"))?;
        let no_such_rank = || Status::invalid_argument(format!("the run has no rank {}", request.rank));
        let (node, lease) = run.output_of(request.rank as usize).ok_or_else(no_such_rank)?;
        Ok::<_, Status>((node, lease, gcs.dispatcher.channel_to(membership.live(&node).ok_or_else(lost)?)))
    })?;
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
