//! What a call gets back: a response's head and body, read as gRPC's messages and status.

use std::marker::PhantomData;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use prost::Message;
use tonic::{Code, Status};

use super::codec::{Erased, decode};

/// Dropping it cancels the call.
pub struct Replies<M> {
    messages: tonic::Streaming<Bytes>,
    of: PhantomData<fn() -> M>,
}

impl<M> Replies<M> {
    /// `limit` is of each message.
    pub(super) fn of<B>(response: http::Response<B>, limit: usize) -> Result<Self, Status>
    where
        B: http_body::Body<Data = Bytes, Error = Status> + Send + 'static,
    {
        Ok(Self { messages: messages(response, limit)?, of: PhantomData })
    }
}

impl<M: Message + Default> Replies<M> {
    pub async fn next(&mut self) -> Result<Option<M>, Status> {
        self.next_encoded().await?.map(decode).transpose()
    }

    pub async fn next_encoded(&mut self) -> Result<Option<Bytes>, Status> {
        self.messages.message().await
    }

    /// Of a unary call.
    pub(super) async fn only(mut self) -> Result<M, Status> {
        let reply = self.next().await?.ok_or_else(|| Status::unavailable("the call ended without a reply"))?;
        self.messages.trailers().await?;
        Ok(reply)
    }
}

fn messages<B>(response: http::Response<B>, limit: usize) -> Result<tonic::Streaming<Bytes>, Status>
where
    B: http_body::Body<Data = Bytes, Error = Status> + Send + 'static,
{
    let (head, body) = response.into_parts();
    if let Some(status) = Status::from_header_map(&defused(head.headers))
        && status.code() != Code::Ok
    {
        return Err(status);
    }
    let body = body.map_frame(|frame| match frame.into_trailers() {
        Ok(trailers) => http_body::Frame::trailers(defused(trailers)),
        Err(data) => data,
    });
    Ok(tonic::Streaming::new_response(Erased, body, head.status, None, Some(limit)))
}

/// tonic panics on status details that are not base64.
fn defused(mut headers: HeaderMap) -> HeaderMap {
    if let Some(details) = headers.remove(Status::GRPC_STATUS_DETAILS)
        && (STANDARD_NO_PAD.decode(&details).is_ok() || STANDARD.decode(&details).is_ok())
    {
        headers.insert(Status::GRPC_STATUS_DETAILS, details);
    }
    headers
}
