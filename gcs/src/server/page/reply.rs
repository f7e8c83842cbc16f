//! The form of every reply to the page.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
use serde::Serialize;
use tonic::{Code, Status};

use crate::blocking::run_blocking;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    frame-ancestors 'none'; require-trusted-types-for 'script'";

pub async fn json<T: Serialize>(read: impl FnOnce() -> Result<T, Status> + Send + 'static) -> Response {
    let response = run_blocking(move || read().map(|value| guarded(Json(value)))).await;
    response.flatten().unwrap_or_else(refusal)
}

pub fn refusal(status: Status) -> Response {
    let code = if status.code() == Code::Unavailable { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::NOT_FOUND };
    guarded((code, status.message().to_owned()))
}

pub fn guarded(body: impl IntoResponse) -> Response {
    ([(CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")], body)
        .into_response()
}
