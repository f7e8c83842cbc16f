//! What the GCS sends on one raylet's stream.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use http_body::Frame;

use super::Syncer;
use crate::ids::NodeId;

/// The body of a `StartSync` response. It is polled only when the connection can take more.
pub(crate) struct Outbound {
    syncer: Arc<Syncer>,
    node: NodeId,
    pub number: u64,
    frames: VecDeque<Bytes>,
    has_ended: bool,
}

impl Outbound {
    pub(super) fn new(syncer: Arc<Syncer>, node: NodeId, number: u64) -> Self {
        Self { syncer, node, number, frames: VecDeque::new(), has_ended: false }
    }
}

impl http_body::Body for Outbound {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.frames.is_empty() {
            let unsent = self.syncer.relay.lock().unsent(self.node, self.number, context.waker());
            match unsent {
                Some(frames) => self.frames = frames,
                None if self.has_ended => return Poll::Ready(None),
                None => {
                    self.has_ended = true;
                    let ok = HeaderMap::from_iter([(tonic::Status::GRPC_STATUS, HeaderValue::from_static("0"))]);
                    return Poll::Ready(Some(Ok(Frame::trailers(ok))));
                }
            }
        }
        self.frames.pop_front().map_or(Poll::Pending, |frame| Poll::Ready(Some(Ok(Frame::data(frame)))))
    }
}
