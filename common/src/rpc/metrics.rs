//! The tower layer that counts and times requests, by method and status.
//!
//! A method is a label only if it has a route, so no caller can add a series. A stream counts when it opens.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use arc_swap::ArcSwap;
use http::StatusCode;
use tonic::{Code, Status};
use tower::{Layer, Service};

use super::routes::{ByPath, Request, Response};
use crate::metrics::{Histogram, Scrape, exponential_buckets};

/// Plain HTTP, gRPC health and reflection, and paths that lead nowhere.
const OTHER: &str = "other";
const CODES: usize = Code::Unauthenticated as usize + 1;

/// Of all the servers in this process, by path. A GCS gains routes when it is elected.
static ROUTED: LazyLock<ArcSwap<ByPath<&'static MethodMetrics>>> = LazyLock::new(ArcSwap::default);
static UNROUTED: LazyLock<MethodMetrics> = LazyLock::new(MethodMetrics::new);

struct MethodMetrics {
    by_code: [AtomicU64; CODES],
    seconds: Histogram,
}

impl MethodMetrics {
    fn new() -> Self {
        Self { by_code: Default::default(), seconds: Histogram::new(exponential_buckets(0.000_062_5, 4.0, 10)) }
    }
}

pub(super) fn register(path: &'static str) {
    if !ROUTED.load().contains_key(path) {
        let metrics = &*Box::leak(Box::new(MethodMetrics::new()));
        ROUTED.rcu(|routed| {
            let mut routed = ByPath::clone(routed);
            routed.entry(path).or_insert(metrics);
            routed
        });
    }
}

/// Leaves out what has never happened.
pub(crate) fn scrape(scrape: &mut Scrape) {
    let (mut counts, mut latencies) = (Vec::new(), Vec::new());
    let mut methods = BTreeMap::from_iter(ByPath::clone(&ROUTED.load()));
    methods.insert(OTHER, &UNROUTED);
    for (path, metrics) in methods {
        let method = ("method", path.trim_start_matches('/').to_owned());
        let before = counts.len();
        for (code, count) in metrics.by_code.iter().map(|count| count.load(Relaxed)).enumerate() {
            if count > 0 {
                counts.push(([method.clone(), ("code", format!("{:?}", Code::from_i32(code as i32)))], count));
            }
        }
        if counts.len() > before {
            latencies.push(([method], metrics.seconds.clone()));
        }
    }
    scrape.counters("muster_requests", "Requests that have been answered or given up", counts);
    scrape.histograms("muster_request_duration_seconds", "From a request's headers to its answer's", latencies);
}

#[derive(Clone)]
pub(super) struct MetricsLayer;

#[derive(Clone)]
pub(super) struct MetricsService<S> {
    inner: S,
}

impl<S> Layer<S> for MetricsLayer {
    type Service = MetricsService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        MetricsService { inner }
    }
}

impl<S: Service<Request, Response = Response, Future: Unpin>> Service<Request> for MetricsService<S> {
    type Response = Response;
    type Error = S::Error;
    type Future = Measured<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let metrics = ROUTED.load().get(request.uri().path()).copied().unwrap_or_else(|| &UNROUTED);
        Measured { began: Instant::now(), metrics, code: Code::Cancelled, answer: self.inner.call(request) }
    }
}

/// Counts its request when dropped, which is also how a caller's going away shows.
pub(super) struct Measured<F> {
    answer: F,
    metrics: &'static MethodMetrics,
    began: Instant,
    code: Code,
}

impl<E, F: Future<Output = Result<Response, E>> + Unpin> Future for Measured<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let answer = ready!(Pin::new(&mut self.answer).poll(context));
        self.code = answer.as_ref().map_or(Code::Internal, code_of);
        Poll::Ready(answer)
    }
}

impl<F> Drop for Measured<F> {
    fn drop(&mut self) {
        self.metrics.by_code[self.code as usize].fetch_add(1, Relaxed);
        self.metrics.seconds.observe(self.began.elapsed().as_secs_f64());
    }
}

/// A gRPC call that fails before its first reply has its status among the headers.
fn code_of(response: &Response) -> Code {
    match (response.headers().get(Status::GRPC_STATUS), response.status()) {
        (Some(code), _) => Code::from_bytes(code.as_bytes()),
        (None, StatusCode::OK) => Code::Ok,
        (None, StatusCode::UNAUTHORIZED) => Code::Unauthenticated,
        (None, StatusCode::NOT_FOUND) => Code::Unimplemented,
        (None, _) => Code::Unknown,
    }
}
