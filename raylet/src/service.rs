//! The `Raylet` service, and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use futures_util::{Stream, StreamExt, stream};
use muster_common::metrics::Scrape;
use muster_common::rpc::{Authenticator, LARGEST_MESSAGE, Routes, TokenAuthenticator};
use muster_common::{Time, Token, require};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::*;
use tonic::Status;

use crate::node::Node;
use crate::output::OutputKey;

pub struct Service {
    current: ArcSwap<Identity>,
    cluster: TokenAuthenticator,
    report_requests: AtomicU64,
}

/// A node, and the token that the GCS shows to it alone.
struct Identity {
    node: Arc<Node>,
    token: Token,
}

impl Identity {
    fn new(node: Arc<Node>, cluster: &Token) -> Arc<Self> {
        Arc::new(Self { token: cluster.for_node(&node.id), node })
    }
}

impl Service {
    pub fn new(node: Arc<Node>, token: Token) -> Arc<Self> {
        let current = ArcSwap::new(Identity::new(node, &token));
        Arc::new(Self { current, cluster: TokenAuthenticator(token), report_requests: AtomicU64::new(0) })
    }

    pub fn node(&self) -> Arc<Node> {
        self.current.load().node.clone()
    }

    pub(crate) fn replace(&self, node: Arc<Node>) {
        self.current.store(Identity::new(node, &self.cluster.0));
    }

    pub fn routes(self: &Arc<Self>) -> Routes {
        let mut routes = self.grpc_routes();
        let service = self.clone();
        routes
            .http(axum::Router::new().route("/metrics", axum::routing::get(async move || service.scrape())))
            .standard_services();
        routes
    }

    /// Only what the GCS calls.
    pub fn grpc_routes(self: &Arc<Self>) -> Routes {
        let mut routes = Routes::default();
        routes
            .unary(raylet::REQUEST_RESOURCE_REPORT, self, report)
            .stream(raylet::AWAIT_NEWS, self, await_news)
            .unary(raylet::NOTIFY, self, notify)
            .stream(raylet::READ_LEASE_OUTPUT, self, read_output)
            .limit_requests(LARGEST_MESSAGE)
            .unary(raylet::SET_LEASES, self, set_leases);
        routes
    }

    /// A raylet answers only for its own id, so a new process on an old address keeps no old node alive.
    fn addressed(&self, id: &[u8]) -> Result<Arc<Node>, Status> {
        let node = self.node();
        if node.id.0 != id {
            return Err(Status::not_found(format!("another node, {:.8}, now has this address", node.id)));
        }
        *node.last_called.lock() = Some(Time::now());
        Ok(node)
    }

    fn scrape(&self) -> Scrape {
        let node = self.node();
        let mut scrape = Scrape::of_this_process();
        scrape.counter("muster_raylet_report_requests", "Polls answered", self.report_requests.load(Relaxed));
        scrape.counter("muster_raylet_tasks", "Tasks of arrays that have ended", node.tasks_ended.load(Relaxed));
        let leases = [("reserved", State::Reserved), ("running", State::Running), ("ended", State::Ended)];
        let leases = leases.into_iter().map(|(word, state)| (word, node.ledger().count(state) as f64));
        scrape.gauges("muster_raylet_leases", "Leases, by state", "state", leases);
        let (logs, bytes) = node.launcher.as_ref().map(|launcher| launcher.outputs.size()).unwrap_or_default();
        scrape.gauge("muster_raylet_outputs", "Commands whose output is kept", logs as f64);
        scrape.gauge("muster_raylet_output_bytes", "Output kept on disk", bytes as f64);
        scrape
    }
}

impl Authenticator for Service {
    fn is_public(&self, path: &str) -> bool {
        self.cluster.is_public(path)
    }

    fn check(&self, path: &str, headers: &HeaderMap) -> Result<(), Status> {
        let is_the_gcs = headers.get(AUTHORIZATION).is_some_and(|header| self.current.load().token.is_in(header));
        if is_the_gcs { Ok(()) } else { self.cluster.check(path, headers) }
    }

    fn tokens(&self) -> Vec<Token> {
        vec![self.current.load().token.clone(), self.cluster.0.clone()]
    }
}

async fn report(service: Arc<Service>, request: ResourceReportRequest) -> Result<ResourceReportReply, Status> {
    let node = service.addressed(&request.node_id)?;
    service.report_requests.fetch_add(1, Relaxed);
    Ok(ResourceReportReply { report: node.report_unless(request.known_version) })
}

async fn await_news(
    service: Arc<Service>,
    request: NodeIdentity,
) -> Result<impl Stream<Item = Result<Ring, Status>>, Status> {
    let mut has_news = service.addressed(&request.node_id)?.has_news.subscribe();
    if *has_news.borrow() {
        has_news.mark_changed();
    }
    Ok(stream::unfold(has_news, async |mut has_news| has_news.changed().await.ok().map(|()| (Ok(Ring {}), has_news))))
}

async fn notify(service: Arc<Service>, request: NotifyRequest) -> Result<NotifyReply, Status> {
    service.addressed(&request.node_id)?.on_standing(request.standing.unwrap_or_default());
    Ok(NotifyReply {})
}

async fn set_leases(service: Arc<Service>, request: SetLeasesRequest) -> Result<ResourceReport, Status> {
    require!(request.leases.len() <= MAX_LEASES, "a node holds at most {MAX_LEASES} leases");
    let node = service.addressed(&request.node_id)?;
    node.set_leases(request.sequence.unwrap_or_default(), request.leases);
    Ok(node.report_unless(0).expect("versions start at 1"))
}

async fn read_output(
    service: Arc<Service>,
    request: ReadLeaseOutputRequest,
) -> Result<impl Stream<Item = Result<OutputChunk, Status>>, Status> {
    let node = service.addressed(&request.node_id)?;
    let lease = request.lease_id;
    let cursor = request.cursor.unwrap_or_default();
    // A client can hear of the start a moment before this node does.
    node.until(|ledger| !cursor.follow || ledger.state_of(lease) != Some(State::Reserved)).await;
    let ledger = node.ledger();
    if let Some(task) = request.task.filter(|task| ledger.has_not_started(lease, *task)) {
        return Err(Status::failed_precondition(format!("task {task} has not started")));
    }
    let printed_nothing = match (ledger.state_of(lease), request.task) {
        (state, Some(_)) => state.is_some(),
        (state, None) => state.is_some_and(|state| state != State::Running),
    };
    match node.launcher.as_ref().and_then(|launcher| launcher.outputs.get(OutputKey { lease, task: request.task })) {
        Some(log) => Ok(log.read(cursor).left_stream()),
        None if printed_nothing => Ok(stream::empty().right_stream()),
        None => Err(Status::data_loss(
            "the node does not have the output: it made room for newer output, or the command never started",
        )),
    }
}
