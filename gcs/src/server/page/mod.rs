//! The status page: its assets, and the JSON that it reads.

mod runs;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use muster_common::Time;
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_proto::v1::ListNodesRequest;
use parking_lot::Mutex;
use serde::Serialize;
use tonic::{Code, Status};

use crate::Gcs;
use crate::blocking::run_blocking;

/// These hold no data, so they are public.
pub const ASSETS: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page.css", "text/css", include_str!("page.css")),
    ("/dom.js", "text/javascript", include_str!("dom.js")),
    ("/page.js", "text/javascript", include_str!("page.js")),
    ("/link.js", "text/javascript", include_str!("link.js")),
    ("/runs.js", "text/javascript", include_str!("runs.js")),
    ("/run.js", "text/javascript", include_str!("run.js")),
    ("/fleet.js", "text/javascript", include_str!("fleet.js")),
];
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    frame-ancestors 'none'; require-trusted-types-for 'script'";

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
    let members = match page.gcs.election.as_ref().and_then(|election| election.group()) {
        Some(group) => group.list().await,
        None => Vec::new(),
    };
    guarded(Json(members))
}

async fn json<T: Serialize>(read: impl FnOnce() -> Result<T, Status> + Send + 'static) -> Response {
    let response = run_blocking(move || read().map(|value| guarded(Json(value)))).await;
    response.flatten().unwrap_or_else(refusal)
}

fn refusal(status: Status) -> Response {
    let code = if status.code() == Code::Unavailable { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::NOT_FOUND };
    guarded((code, status.message().to_owned()))
}

fn guarded(body: impl IntoResponse) -> Response {
    ([(CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")], body)
        .into_response()
}
