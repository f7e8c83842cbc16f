//! The status page: its assets, and the JSON that it reads.

mod reply;
mod runs;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use http::header::CONTENT_TYPE;
use muster_common::Time;
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_proto::v1::ListNodesRequest;
use parking_lot::Mutex;
use serde::Serialize;

use self::reply::{guarded, json};
use super::members::list_members;
use super::public::ASSETS;
use crate::Gcs;
use crate::blocking::run_blocking;
use crate::store::Election;

const SAMPLE_PERIOD: Duration = Duration::from_secs(5);
const SAMPLES: usize = 180;
const EXPLAINED: usize = 10;
const MOST_OF_RAY: usize = 100;

/// The share of CPUs, memory and GPUs that is taken.
#[derive(Clone, Serialize)]
struct Sample {
    at_ms: u64,
    used: [f64; 3],
}

struct Page {
    gcs: Arc<Gcs>,
    history: Mutex<VecDeque<Sample>>,
}

pub fn router(gcs: &Arc<Gcs>) -> Router {
    let page = Arc::new(Page { gcs: gcs.clone(), history: Mutex::default() });
    tokio::spawn(page.clone().keep_history());
    let data = Router::new()
        .route("/api/overview", get(overview))
        .route("/api/nodes", get(nodes))
        .route("/api/members", get(members))
        .with_state(page)
        .merge(runs::router(gcs));
    ASSETS.into_iter().fold(data, |router, (path, kind, text)| {
        router.route(path, get(async move || guarded(([(CONTENT_TYPE, kind)], text))))
    })
}

impl Page {
    fn history(&self) -> VecDeque<Sample> {
        self.history.lock().clone()
    }

    async fn keep_history(self: Arc<Self>) {
        loop {
            let core = self.gcs.core.clone();
            if let Ok(used) = run_blocking(move || core.reports.shares_taken([CPU, MEMORY, GPU])).await {
                let mut history = self.history.lock();
                if history.len() == SAMPLES {
                    history.pop_front();
                }
                history.push_back(Sample { at_ms: Time::now().unix_ms(), used });
            }
            tokio::time::sleep(SAMPLE_PERIOD).await;
        }
    }
}

async fn overview(State(page): State<Arc<Page>>) -> Response {
    json(move || {
        let gcs = &page.gcs;
        Ok(serde_json::json!({
            "now_ms": Time::now().unix_ms(),
            "status": gcs.status(),
            "waiting": gcs.explain_waiting(EXPLAINED),
            "ray": gcs.provider.as_ref().map(|ray| ray.work(MOST_OF_RAY)),
            "history": page.history(),
        }))
    })
    .await
}

async fn nodes(State(page): State<Arc<Page>>) -> Response {
    json(move || Ok(page.gcs.list_nodes(&ListNodesRequest::default())?.nodes)).await
}

async fn members(State(page): State<Arc<Page>>) -> Response {
    let members = match page.gcs.election.as_ref().and_then(Election::member) {
        Some(member) => list_members(member).await,
        None => Vec::new(),
    };
    guarded(Json(members))
}
