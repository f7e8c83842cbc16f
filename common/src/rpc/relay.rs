//! Passing a request on to another server as it is, with its caller's own credentials, and its answer back.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Reason, SendStream};
use http::header::{CONNECTION, TE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderValue};
use http_body::{Body as _, Frame};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tonic::body::Body;

use super::channel::Incoming;
use super::status::broken;
use super::{Channel, Request, Response, leader_changed};

impl Channel {
    /// Both bodies stream, each as fast as its reader reads.
    pub async fn relay(&self, request: Request) -> Result<Response, Status> {
        let (mut head, body) = request.into_parts();
        // These concern one hop of HTTP/1, and HTTP/2 forbids them.
        for name in
            [CONNECTION.as_str(), TRANSFER_ENCODING.as_str(), UPGRADE.as_str(), "keep-alive", "proxy-connection"]
        {
            head.headers.remove(name);
        }
        head.headers.insert(TE, HeaderValue::from_static("trailers"));
        head.version = http::Version::HTTP_2;
        let (connection, response, upstream) = self.send_head(http::Request::from_parts(head, ())).await?;
        let sending = AbortOnDropHandle::new(tokio::spawn(send(body, upstream)));
        let response = response.await.map_err(broken)?;
        let relayed =
            |stream| Relayed { incoming: Some(Incoming { stream, _connection: connection }), _sending: sending };
        Ok(response.map(|stream| Body::new(relayed(stream))))
    }
}

async fn send(mut body: Body, mut upstream: SendStream<Bytes>) -> Result<(), h2::Error> {
    while let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await {
        let Ok(frame) = frame else {
            upstream.send_reset(Reason::CANCEL);
            return Ok(());
        };
        let mut data = frame.into_data().unwrap_or_default();
        while !data.is_empty() {
            upstream.reserve_capacity(data.len());
            if upstream.capacity() == 0 {
                poll_fn(|context| upstream.poll_capacity(context)).await.ok_or(Reason::CANCEL)??;
            }
            upstream.send_data(data.split_to(upstream.capacity().min(data.len())), false)?;
        }
    }
    upstream.send_data(Bytes::new(), true)
}

/// An answer's body. If its server goes, it ends with a status that gRPC's clients retry, which a reset is not.
struct Relayed {
    incoming: Option<Incoming>,
    _sending: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl http_body::Body for Relayed {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(incoming) = &mut self.incoming else { return Poll::Ready(None) };
        Poll::Ready(match ready!(Pin::new(incoming).poll_frame(context)) {
            Some(Err(_)) => {
                self.incoming = None;
                let mut trailers = HeaderMap::new();
                Some(leader_changed().add_header(&mut trailers).map(|()| Frame::trailers(trailers)))
            }
            frame => frame,
        })
    }

    /// A refusal has its status among the headers, and must have no body at all.
    fn is_end_stream(&self) -> bool {
        self.incoming.as_ref().is_none_or(|incoming| incoming.stream.is_end_stream())
    }
}
