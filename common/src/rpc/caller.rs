//! Who makes a call, and the end of its calls when its token is revoked.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use muster_proto::v1::{Role, TokenInfo};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tonic::Status;
use tonic::body::Body;

pub struct NamedToken {
    pub info: TokenInfo,
    pub revoked: CancellationToken,
}

#[derive(Clone, Default)]
pub enum Caller {
    /// Has shown nothing, and so reaches only what is public.
    #[default]
    Anonymous,
    /// Holds the cluster's own token, or whatever Ray's settings take in its place.
    Cluster,
    Named(Arc<NamedToken>),
}

impl Caller {
    pub fn token(&self) -> Option<&NamedToken> {
        match self {
            Self::Named(token) => Some(token),
            Self::Anonymous | Self::Cluster => None,
        }
    }

    pub fn is_admin(&self) -> bool {
        match self {
            Self::Cluster => true,
            Self::Named(token) => token.info.role() == Role::Admin,
            Self::Anonymous => false,
        }
    }
}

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
