//! The page's data about runs.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Router};
use futures_util::TryStreamExt;
use muster_common::rpc::Caller;
use muster_proto::Word;
use muster_proto::v1::*;
use serde::Deserialize;
use tonic::Status;

use super::reply::{guarded, json, refusal};
use crate::Gcs;
use crate::runs::Run;
use crate::server::api::output;

const PAGE_SIZE: u32 = 25;
const TAIL_LINES: u32 = 100;
const TAIL_BYTES: usize = 64 << 10;

pub fn router(gcs: &Arc<Gcs>) -> Router {
    let routes =
        Router::new().route("/api/runs", get(list)).route("/api/run", get(one)).route("/api/output", get(tail));
    routes.with_state(gcs.clone())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Search {
    /// Each must be in the name or the owner, or start the id. `owner=NAME` matches that owner alone.
    words: String,
    /// A run's state, or `unfinished` or `finished`.
    state: String,
    node: String,
    page: String,
}

#[derive(Deserialize)]
struct Part {
    id: String,
    /// A rank, or a task of an array.
    #[serde(default)]
    part: u32,
}

async fn list(State(gcs): State<Arc<Gcs>>, Query(search): Query<Search>) -> Response {
    let is_meant = |state: &RunState| match &*search.state {
        "unfinished" => !state.is_final(),
        "finished" => state.is_final(),
        word => word == state.word(),
    };
    let states = (1..).map_while(|number| RunState::try_from(number).ok()).filter(is_meant).map(Into::into).collect();
    let request = ListRunsRequest {
        states,
        include_finished: true,
        newest_first: true,
        node: search.node,
        page_size: PAGE_SIZE,
        page_token: search.page,
        ..ListRunsRequest::default()
    };
    let words = search.words.to_lowercase();
    json(move || gcs.search_runs(&request, |run| words.split_whitespace().all(|word| matches(run, word)))).await
}

fn matches(run: &Run, word: &str) -> bool {
    let [name, owner] = [&run.spec.name, &run.spec.owner].map(|text| text.to_lowercase());
    match word.strip_prefix("owner=") {
        Some(wanted) => owner == wanted,
        None => {
            name.contains(word) || owner.contains(word) || (word.len() >= 3 && run.id.to_string().starts_with(word))
        }
    }
}

async fn one(
    State(gcs): State<Arc<Gcs>>,
    Extension(caller): Extension<Caller>,
    Query(Part { id, .. }): Query<Part>,
) -> Response {
    json(move || {
        let catalog = gcs.catalog(&caller);
        let run = catalog.describe(&catalog.find(&id)?, &gcs.core.reports);
        let unsuccessful = [RunState::Failed, RunState::Lost];
        let has_failures =
            unsuccessful.iter().any(|state| run.tasks.get(&state.word()).is_some_and(|count| *count > 0));
        let states = unsuccessful.map(Into::into).into();
        let failures = ListTasksRequest { id: run.id.clone(), states, page_size: PAGE_SIZE, ..Default::default() };
        let first = ListTasksRequest { id: run.id.clone(), placed_only: true, ..Default::default() };
        let placed = (!run.tasks.is_empty()).then(|| catalog.list_tasks(&first)).transpose()?.unwrap_or_default();
        Ok(serde_json::json!({
            "task_nodes": BTreeSet::from_iter(placed.tasks.iter().map(|task| &task.node_name).filter(|it| !it.is_empty())),
            "why": (run.state() == RunState::Pending).then(|| gcs.explain(&caller, &run.id)).transpose()?,
            "failures": has_failures.then(|| catalog.list_tasks(&failures)).transpose()?.unwrap_or_default().tasks,
            "run": run,
        }))
    })
    .await
}

async fn tail(
    State(gcs): State<Arc<Gcs>>,
    Extension(caller): Extension<Caller>,
    Query(Part { id, part }): Query<Part>,
) -> Response {
    let read = async {
        let task = gcs.catalog(&caller).fetch(&id).await?.spec.array.as_ref().map(|_| part);
        let cursor = Some(OutputCursor { tail_lines: Some(TAIL_LINES), ..OutputCursor::default() });
        let request = ReadOutputRequest { id, task, rank: task.map_or(part, |_| 0), cursor, ..Default::default() };
        let keep_the_end = async |mut text: Vec<u8>, chunk: OutputChunk| {
            text.extend(chunk.data);
            text.drain(..text.len().saturating_sub(TAIL_BYTES));
            Ok::<_, Status>(text)
        };
        output::read(gcs, caller, request).await?.try_fold(Vec::new(), keep_the_end).await
    };
    read.await.map_or_else(refusal, |text| guarded(axum::Json(String::from_utf8_lossy(&text))))
}
