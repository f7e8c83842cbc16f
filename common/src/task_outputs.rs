//! The output of many tasks, in few messages.

use futures_util::{FutureExt, Stream, StreamExt, stream};
use muster_proto::v1::{TaskOutput, TaskOutputs};
use prost::Message;
use tonic::Status;

/// A message takes no further piece once it has this much.
const MESSAGE_BYTES: usize = 64 << 10;

/// Each message has the pieces that are ready, so none waits for another.
pub fn in_messages(
    pieces: impl Stream<Item = TaskOutput> + Send + 'static,
) -> impl Stream<Item = Result<TaskOutputs, Status>> {
    stream::unfold(pieces.fuse().boxed(), async |mut rest| {
        let first = rest.next().await?;
        let (mut bytes, mut pieces) = (first.encoded_len(), vec![first]);
        while bytes < MESSAGE_BYTES
            && let Some(Some(piece)) = rest.next().now_or_never()
        {
            bytes += pieces.push_mut(piece).encoded_len();
        }
        Some((Ok(TaskOutputs { pieces }), rest))
    })
}
