//! One stream of a command's output, as the bytes that it wrote. The browser plays the part of its terminal.

use std::future::ready;
use std::sync::Arc;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::{Query, State};
use axum::response::Response;
use futures_util::TryStreamExt;
use http::header::CONTENT_TYPE;
use muster_common::rpc::Caller;
use muster_common::text;
use muster_proto::v1::{OutputChunk, OutputCursor, ReadOutputRequest};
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
    stream: Stream,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Stream {
    #[default]
    Stdout,
    Stderr,
}

pub async fn stream(
    State(gcs): State<Arc<Gcs>>,
    Extension(caller): Extension<Caller>,
    Query(Source { id, rank, task, attempt, tail_lines, follow, stream }): Query<Source>,
) -> Response {
    let cursor = Some(OutputCursor { tail_lines, follow, ..OutputCursor::default() });
    let request = ReadOutputRequest { id, rank, task, attempt, cursor, ..ReadOutputRequest::default() };
    output::read(gcs, caller, request).await.map_or_else(refusal, |chunks| {
        let chunks = chunks.try_filter(move |chunk| ready(chunk.is_stderr == (stream == Stream::Stderr)));
        let mut expected = tail_lines.is_none().then_some(0);
        let bytes = chunks.map_ok(move |chunk| with_gap_noted(chunk, &mut expected));
        guarded(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(bytes)))
    })
}

/// `expected` is the offset that follows the last chunk.
fn with_gap_noted(OutputChunk { offset, data, .. }: OutputChunk, expected: &mut Option<u64>) -> Bytes {
    let last_end = expected.replace(offset.saturating_add(data.len() as u64));
    match offset.saturating_sub(last_end.unwrap_or(offset)) {
        0 => data,
        gap => [format!("\n[muster: {} is no longer kept]\n", text::size(gap)).as_bytes(), &data].concat().into(),
    }
}
