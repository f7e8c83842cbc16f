//! A caller whose token has a name, and the end of its calls when that is revoked.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use muster_proto::v1::TokenInfo;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tonic::Status;
use tonic::body::Body;

pub struct NamedToken {
    pub info: TokenInfo,
    pub revoked: CancellationToken,
}

/// Who makes a call. `None` is whoever holds the cluster's own token.
pub type Caller = Option<Arc<NamedToken>>;

pub fn revoked() -> Status {
    Status::unauthenticated("the token has been revoked")
}

/// A reply that stops where it is, with [`revoked`] as its status.
pub(super) struct Revocable {
    body: Body,
    revoked: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
}

impl Revocable {
    pub fn wrap(body: Body, token: &NamedToken) -> Body {
        Body::new(Self { body, revoked: Some(Box::pin(token.revoked.clone().cancelled_owned())) })
    }
}

impl http_body::Body for Revocable {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.revoked.take_if(|revoked| revoked.as_mut().poll(context).is_ready()).is_none() {
            return Pin::new(&mut self.body).poll_frame(context);
        }
        self.body = Body::empty();
        let mut trailers = HeaderMap::new();
        Poll::Ready(Some(revoked().add_header(&mut trailers).map(|()| Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
