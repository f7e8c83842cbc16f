//! `Runs.ReadOutput`. Output stays on its node, and the GCS passes it through as fast as the client reads.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use muster_common::rpc::{self, Caller, Channel, Replies};
use muster_common::{NodeId, Time, require};
use muster_proto::v1::*;
use tonic::{Code, Status};

use crate::Gcs;
use crate::blocking::look_up;
use crate::nodes::NodeEntry;
use crate::runs::{OutputLocation, Run};
use crate::server::access::require_owner;

/// How many nodes of one name are asked.
const MAX_NAMESAKES: usize = 16;

struct Source {
    node: NodeId,
    channel: Channel,
    chunks: Replies<OutputChunk>,
}

pub async fn read(
    gcs: Arc<Gcs>,
    caller: Caller,
    request: ReadOutputRequest,
) -> Result<impl Stream<Item = Result<OutputChunk, Status>>, Status> {
    let source = match find(&gcs, &caller, &request).await {
        // The run may have moved on since it was looked up.
        Err(status) if status.code() == Code::DataLoss => find(&gcs, &caller, &request).await?,
        found => found?,
    };
    let chunks = stream::try_unfold((gcs, source), async |(gcs, source)| {
        let Some(mut source) = source else { return Ok(None) };
        let Some(chunk) = while_alive(&gcs, source.node, source.chunks.next()).await? else {
            gcs.dispatcher.return_channel(source.node, source.channel);
            return Ok(None);
        };
        Ok(Some((chunk, (gcs, Some(source)))))
    });
    Ok(chunks.boxed())
}

/// `None` if there is known to be no output.
async fn find(gcs: &Gcs, caller: &Caller, request: &ReadOutputRequest) -> Result<Option<Source>, Status> {
    let catalog = gcs.catalog(caller);
    let run = catalog.fetch(&request.id).await?;
    require_owner(caller, &run)?;
    let location = match request.task {
        Some(task) => {
            let (run, attempt) = (run.clone(), request.attempt);
            look_up(move || catalog.locate_task(&run, task, attempt)).await??
        }
        None => Some(locate_replica(&run, request)?),
    };
    let Some(OutputLocation { node, node_name, lease, printed }) = location else { return Ok(None) };

    let node_list = gcs.core.host.nodes();
    let candidates = match node_list.live(&node) {
        Some(entry) => vec![entry],
        None => node_list.live_named(&node_name).take(MAX_NAMESAKES).collect(),
    };
    let away = format!("the output is on node {node_name}, which is dead until its raylet is back");
    let is_awaited = candidates.is_empty() && node_list.get(&node).is_some_and(|entry| may_bring_back(entry, &run));
    let mut failure =
        if is_awaited || run.out_of_touch.is_some() { rpc::unavailable(away) } else { Status::data_loss(away) };
    for entry in candidates {
        let node = entry.id;
        let channel = gcs.dispatcher.borrow_channel(entry);
        let of_lease = ReadLeaseOutputRequest {
            node_id: node.bytes(),
            lease_id: lease,
            cursor: request.cursor,
            task: request.task,
            printed,
        };
        match while_alive(gcs, node, channel.stream(raylet::READ_LEASE_OUTPUT, &of_lease)).await {
            Ok(chunks) => return Ok(Some(Source { node, channel, chunks })),
            Err(status) if failure.code() == Code::DataLoss => failure = status,
            Err(_) => {}
        }
    }
    Err(failure)
}

/// The output of a command that ended just before its node went is waited for, as the command would have been.
fn may_bring_back(entry: &NodeEntry, run: &Run) -> bool {
    let Some(death) = &entry.death else { return false };
    death.was_unplanned()
        && matches!(run.state(), RunState::Succeeded | RunState::Failed)
        && Time::now() < Time::from_unix_ms(death.died_at_ms) + run.lost_after
}

fn locate_replica(run: &Run, request: &ReadOutputRequest) -> Result<OutputLocation, Status> {
    require!(run.spec.array.is_none(), "the run is an array, so name one of its tasks");
    let attempt = request.attempt.unwrap_or(run.attempt);
    if run.output_of(0, attempt).is_none() {
        return Err(Status::failed_precondition(match request.attempt {
            Some(attempt) => format!("the run has made no attempt {attempt}"),
            None => "the run has not started".into(),
        }));
    }
    if ![0, run.started_at_ms].contains(&request.started_at_ms) {
        return Err(Status::failed_precondition("the run has started again"));
    }
    let no_such_rank = || Status::invalid_argument(format!("the run has no rank {}", request.rank));
    run.output_of(request.rank as usize, attempt).ok_or_else(no_such_rank)
}

/// A hung node would otherwise hold the call for ever. Whether its output is lost, the caller's next try finds out.
pub(super) async fn while_alive<T>(
    gcs: &Gcs,
    node: NodeId,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    let gone = || rpc::unavailable("its raylet has gone, or is restarting");
    let death = async {
        while gcs.core.reports.get(&node).is_some() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let result = tokio::select! {
        biased;
        result = call => result,
        () = death => Err(gone()),
    };
    result.map_err(|status| if rpc::was_another_process(&status) { gone() } else { status })
}
