//! `Runs.WriteInput`. The GCS keeps none of it, and passes it on to the command's node.

use std::sync::Arc;
use std::time::Duration;

use muster_common::rpc::{self, Caller};
use muster_common::{require, text};
use muster_proto::v1::*;
use tonic::Status;

use crate::Gcs;
use crate::server::access::require_owner;

const DEADLINE: Duration = Duration::from_secs(5);

pub async fn write(gcs: Arc<Gcs>, caller: Caller, request: WriteInputRequest) -> Result<WriteInputReply, Status> {
    let run = gcs.catalog(&caller).fetch(&request.id).await?;
    require_owner(&caller, &run)?;
    require!(run.spec.stdin || run.spec.terminal.is_some(), "the run was started with neither --stdin nor --tty");
    let input = request.input.unwrap_or_default();
    require!(input.data.len() <= MAX_INPUT_BYTES, "one write has at most {}", text::size(MAX_INPUT_BYTES as u64));
    if run.state().is_final() {
        return Ok(WriteInputReply { taken: input.offset, closed: true });
    }
    let place = run.output_of(0, run.attempt).ok_or_else(|| Status::failed_precondition("the run has not started"))?;
    let (node, node_list) = (place.node, gcs.core.host.nodes());
    let entry = node_list.live(&node).ok_or_else(|| rpc::unavailable("the run's node is out of touch"))?;
    let channel = gcs.dispatcher.borrow_channel(entry);
    let of_lease = WriteLeaseInputRequest { node_id: node.bytes(), lease_id: place.lease, input: Some(input) };
    let reply = channel.call_within(DEADLINE, raylet::WRITE_LEASE_INPUT, &of_lease).await;
    gcs.dispatcher.return_channel(node, channel);
    reply.map_err(
        |status| if rpc::was_another_process(&status) { rpc::unavailable("its raylet is restarting") } else { status },
    )
}
