//! The tower layer that counts and times requests, by method and status.
//!
//! A method is a label only if it has a route, so no caller can add a series. A stream counts when it opens.

use std::collections::{BTreeMap, HashMap};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use http::StatusCode;
use parking_lot::Mutex;
use tonic::{Code, Status};
use tower::{Layer, Service};

use super::routes::{Request, Response};
use crate::metrics::{Histogram, Scrape, exponential_buckets};

/// Plain HTTP, gRPC health and reflection, and paths that lead nowhere.
const OTHER: &str = "other";
const CODES: usize = Code::Unauthenticated as usize + 1;

/// Of all the servers in this process, by path.
static METHODS: Mutex<BTreeMap<&'static str, &'static MethodMetrics>> = Mutex::new(BTreeMap::new());

struct MethodMetrics {
    by_code: [AtomicU64; CODES],
    seconds: Histogram,
}

impl MethodMetrics {
    fn of(path: &'static str) -> &'static Self {
        METHODS.lock().entry(path).or_insert_with(|| {
            let seconds = Histogram::new(exponential_buckets(0.000_062_5, 4.0, 10));
            Box::leak(Box::new(Self { by_code: Default::default(), seconds }))
        })
    }
}

/// Leaves out what has never happened.
pub(crate) fn scrape(scrape: &mut Scrape) {
    let (mut counts, mut latencies) = (Vec::new(), Vec::new());
    for (path, metrics) in METHODS.lock().iter() {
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
pub(super) struct MetricsLayer {
    routed: Arc<HashMap<&'static str, &'static MethodMetrics>>,
    other: &'static MethodMetrics,
}

impl MetricsLayer {
    pub fn new(paths: impl Iterator<Item = &'static str>) -> Self {
        let routed = paths.map(|path| (path, MethodMetrics::of(path))).collect();
        Self { routed: Arc::new(routed), other: MethodMetrics::of(OTHER) }
    }
}

#[derive(Clone)]
pub(super) struct MetricsService<S> {
    inner: S,
    layer: MetricsLayer,
}

impl<S> Layer<S> for MetricsLayer {
    type Service = MetricsService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        MetricsService { inner, layer: self.clone() }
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
        let metrics = self.layer.routed.get(request.uri().path()).copied().unwrap_or(self.layer.other);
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
