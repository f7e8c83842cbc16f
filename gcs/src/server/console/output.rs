//! A command's output, as the bytes that it wrote. The browser plays the part of its terminal.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::response::Response;
use futures_util::TryStreamExt;
use http::header::CONTENT_TYPE;
use muster_common::rpc::Caller;
use muster_proto::v1::{OutputCursor, ReadOutputRequest};
use serde::Deserialize;

use super::reply::{guarded, refusal};
use crate::Gcs;
use crate::server::api::output;

/// As in a [`ReadOutputRequest`].
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Source {
    id: String,
    rank: u32,
    task: Option<u32>,
    attempt: Option<u32>,
    tail_lines: Option<u32>,
    follow: bool,
}

pub async fn stream(
    State(gcs): State<Arc<Gcs>>,
    Extension(caller): Extension<Caller>,
    Query(Source { id, rank, task, attempt, tail_lines, follow }): Query<Source>,
) -> Response {
    let cursor = Some(OutputCursor { tail_lines, follow, ..OutputCursor::default() });
    let request = ReadOutputRequest { id, rank, task, attempt, cursor, ..ReadOutputRequest::default() };
    output::read(gcs, caller, request).await.map_or_else(refusal, |chunks| {
        guarded(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(chunks.map_ok(|chunk| chunk.data))))
    })
}
