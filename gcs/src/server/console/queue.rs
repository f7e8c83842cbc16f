//! All that waits, with the reasons.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::Response;
use muster_common::Time;
use muster_common::rpc::Caller;
use muster_proto::v1::Explanation;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::reply::read;
use super::runs::{PAGE_SIZE, Shown};
use crate::Gcs;
use crate::runs::Run;

/// It bounds the time under the lock.
const LAST_PLACE: usize = 10_000;
const LOOKS_OUTSIDE: usize = 100_000;
const MOST_OF_RAY: usize = 10;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Page {
    skip: usize,
}

#[derive(Serialize)]
struct Waiting {
    run: Shown,
    since_at_ms: u64,
    why: Explanation,
}

pub async fn list(State(gcs): State<Arc<Gcs>>, Query(Page { skip }): Query<Page>) -> Response {
    read(move || {
        let (size, skip) = (PAGE_SIZE as usize, skip.min(LAST_PLACE));
        let ids = Vec::from_iter(gcs.runs().latest().queue(Time::now()).skip(skip).take(size + 1));
        let catalog = gcs.catalog(&Caller::Anonymous);
        let runs = catalog.in_memory();
        let explain = |run: &Run| {
            let why = gcs.explain(&Caller::Anonymous, &run.id.to_string()).ok()?;
            Some(Waiting { run: run.describe().into(), since_at_ms: run.queued_at.unix_ms(), why })
        };
        let queued = ids.iter().take(size).filter_map(|id| explain(runs.rows.get(id)?));
        let outside = || runs.in_order(.., false).take(LOOKS_OUTSIDE).filter(|run| run.waits_outside_the_queue());
        Ok(json!({
            "queued": Vec::from_iter(queued),
            "skip": skip,
            "next": (ids.len() > size && skip < LAST_PLACE).then_some(skip + size),
            "outside": Vec::from_iter(outside().take(size).filter_map(explain)),
            "outside_in_all": outside().count(),
            "ray": Vec::from_iter(gcs.provider.iter().flat_map(|ray| ray.explain_waiting(MOST_OF_RAY))),
        }))
    })
    .await
}
