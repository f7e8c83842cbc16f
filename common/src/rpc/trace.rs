//! The tower layer that runs each request in a span, so that what it logs says who asked for what.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use tower::{Layer, Service};
use tracing::Instrument;
use tracing::instrument::Instrumented;

use super::routes::Request;
use crate::text;

/// These log nothing, and are so cheap and frequent that a span would show in their cost. Theirs are at debug level.
const HOT_PATHS: [&str; 6] = [
    "/muster.v1.Kv/",
    "/ray.rpc.InternalKVGcsService/",
    "/ray.rpc.ControlPlanePubSubGcsService/",
    "/muster.v1.Raylet/RequestResourceReport",
    "/muster.v1.Membership/PushResourceReport",
    "/grpc.health.",
];

/// For one connection.
#[derive(Clone)]
pub(super) struct TraceLayer {
    /// As text, which would otherwise be made for every request.
    peer: Arc<str>,
}

impl TraceLayer {
    pub fn new(peer: SocketAddr) -> Self {
        Self { peer: peer.to_string().into() }
    }
}

#[derive(Clone)]
pub(super) struct TraceService<S> {
    inner: S,
    peer: Arc<str>,
}

impl<S> Layer<S> for TraceLayer {
    type Service = TraceService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        TraceService { inner, peer: self.peer.clone() }
    }
}

impl<S: Service<Request>> Service<Request> for TraceService<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = Instrumented<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let path = text::clipped(request.uri().path(), 100);
        let span = if HOT_PATHS.iter().any(|hot| path.starts_with(hot)) {
            tracing::debug_span!("request", %path, from = %self.peer)
        } else {
            tracing::info_span!("request", %path, from = %self.peer)
        };
        span.in_scope(|| self.inner.call(request)).instrument(span)
    }
}
