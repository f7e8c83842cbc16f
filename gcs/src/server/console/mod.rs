//! The console. `web` has what the browser runs, and the rest is the JSON that it reads.
//!
//! The GCS searches, sorts and pages every list, so a browser holds one screenful whatever the cluster's size.

pub mod assets;
mod fleet;
mod output;
mod queue;
mod ray;
mod reply;
mod run;
mod runs;
mod search;
mod trends;

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use muster_common::Time;
use muster_common::rpc::Caller;
use muster_proto::v1::{CreatePageKeyRequest, GetUsageRequest};
use serde::Deserialize;
use serde_json::json;

use self::reply::{answer, guarded, read};
use self::trends::Trends;
use super::access::SIGN_IN;
use super::api::tokens::create_page_key;
use super::role::Succession;
use super::{Gcs, problems};

/// Every GCS answers this one itself, with or without a leader.
pub const MEMBERS: &str = "/api/members";

pub fn router(gcs: &Arc<Gcs>) -> Router {
    Router::new()
        .route(SIGN_IN, post(sign_in))
        .route("/api/problems", get(async |State(gcs)| answer(problems::list(gcs).await)))
        .route("/api/overview", get(overview))
        .route("/api/owners", get(owners))
        .route("/api/nodes", get(fleet::nodes))
        .route("/api/node", get(fleet::node))
        .route("/api/gpus", get(fleet::gpus))
        .route("/api/runs", get(runs::list))
        .route("/api/queue", get(queue::list))
        .route("/api/run", get(run::one))
        .route("/api/failures", get(run::failures))
        .route("/api/output", get(output::stream))
        .route("/api/ray", get(ray::list))
        .route("/api/ray-work", get(ray::one))
        .layer(Extension(Trends::start(gcs.clone())))
        .with_state(gcs.clone())
}

pub async fn members(succession: Arc<Succession>) -> Response {
    guarded(Json(super::members::list(&succession).await))
}

async fn sign_in(State(gcs): State<Arc<Gcs>>, Extension(caller): Extension<Caller>) -> Response {
    answer(create_page_key(gcs, caller, CreatePageKeyRequest::default()).await)
}

async fn overview(State(gcs): State<Arc<Gcs>>, Extension(trends): Extension<Arc<Trends>>) -> Response {
    read(move || Ok(json!({ "status": gcs.status(), "history": trends.of_cluster() }))).await
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Period {
    since_at_ms: u64,
    until_at_ms: u64,
}

async fn owners(State(gcs): State<Arc<Gcs>>, Query(Period { since_at_ms, until_at_ms }): Query<Period>) -> Response {
    read(move || {
        let usage = gcs.catalog(&Caller::Anonymous).usage(GetUsageRequest { since_at_ms, until_at_ms }, Time::now())?;
        Ok(json!({ "usage": usage, "limits": gcs.runs().stored().limits() }))
    })
    .await
}
