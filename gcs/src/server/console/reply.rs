//! The form of every reply to the console.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
use muster_common::Time;
use serde::Serialize;
use tonic::{Code, Status};

use crate::blocking::run_blocking;

/// `connect-src` is open because the console looks for another member when its own is lost.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src *; img-src data:; \
    form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
/// The GCS's time in Unix milliseconds, so that ages are right in a browser whose clock is wrong.
const NOW: &str = "muster-now";

/// For what takes too long for a serving thread.
pub async fn read<T: Serialize>(read: impl FnOnce() -> Result<T, Status> + Send + 'static) -> Response {
    run_blocking(move || answer(read())).await.unwrap_or_else(refusal)
}

pub fn answer(outcome: Result<impl Serialize, Status>) -> Response {
    outcome.map_or_else(refusal, |value| guarded(([(NOW, Time::now().unix_ms().to_string())], Json(value))))
}

/// Never 401 or 403, which mean that the key itself is no good.
pub fn refusal(status: Status) -> Response {
    let code = if status.code() == Code::Unavailable { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::NOT_FOUND };
    guarded((code, status.message().to_owned()))
}

pub fn guarded(body: impl IntoResponse) -> Response {
    ([(CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")], body)
        .into_response()
}
