//! `Runs.ReadOutput`. Output stays on its node, and the GCS passes it through as fast as the client reads.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use muster_common::{NodeId, require, rpc};
use muster_proto::v1::*;
use tonic::Status;

use crate::Gcs;
use crate::machine::look_up;
use crate::runs::Whereabouts;

pub async fn read(
    gcs: Arc<Gcs>,
    request: ReadOutputRequest,
) -> Result<impl Stream<Item = Result<OutputChunk, Status>>, Status> {
    let Some(Whereabouts { node, lease }) = locate(&gcs, &request).await? else {
        return Ok(stream::empty().left_stream());
    };
    let members = gcs.core.host.members();
    let member = members.live(&node).ok_or_else(lost)?;
    let channel = gcs.dispatcher.idle_channels.take(node).unwrap_or_else(|| gcs.dispatcher.channel_to(member));
    let of_lease =
        ReadLeaseOutputRequest { node_id: node.bytes(), lease_id: lease, cursor: request.cursor, task: request.task };
    let chunks = match while_alive(&gcs, node, channel.stream(raylet::READ_LEASE_OUTPUT, &of_lease)).await {
        Ok(chunks) => chunks,
        // A task that printed nothing leaves no trace on its node, and may have ended since it was located.
        Err(_) if locate(&gcs, &request).await?.is_none() => return Ok(stream::empty().left_stream()),
        Err(status) => return Err(status),
    };
    let chunks = stream::try_unfold((gcs, channel, chunks), move |(gcs, channel, mut chunks)| async move {
        let Some(chunk) = while_alive(&gcs, node, chunks.next()).await? else {
            gcs.dispatcher.idle_channels.give_back(node, channel);
            return Ok(None);
        };
        Ok(Some((chunk, (gcs, channel, chunks))))
    });
    Ok(chunks.right_stream())
}

/// `None` if there is known to be no output.
async fn locate(gcs: &Gcs, request: &ReadOutputRequest) -> Result<Option<Whereabouts>, Status> {
    let catalog = gcs.catalog();
    let run = catalog.fetch(&request.id).await?;
    if let Some(task) = request.task {
        return look_up(move || catalog.locate_task(&run, task)).await?;
    }
    require!(run.spec.array.is_none(), "the run is an array, so name one of its tasks");
    if run.output_of(0).is_none() {
        return Err(Status::failed_precondition("the run has not started"));
    }
    if ![0, run.started_at_ms].contains(&request.started_at_ms) {
        return Err(Status::failed_precondition("the run has started again"));
    }
    let no_such_rank = || Status::invalid_argument(format!("the run has no rank {}", request.rank));
    run.output_of(request.rank as usize).map(Some).ok_or_else(no_such_rank)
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
