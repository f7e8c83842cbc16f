//! The `Raylet` service, and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use futures_util::{Stream, StreamExt, stream};
use muster_common::metrics::Scrape;
use muster_common::rpc::{Admission, Authenticator, Caller, LARGEST_MESSAGE, Routes, TokenAuthenticator};
use muster_common::tls::Proof;
use muster_common::{Time, Token, process, require, time};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::*;
use tonic::Status;

use crate::node::Node;

pub struct Service {
    pub node: Arc<Node>,
    /// The raylet's own.
    own: TokenAuthenticator,
    report_requests: AtomicU64,
}

impl Service {
    pub fn new(node: Arc<Node>, token: Token) -> Arc<Self> {
        Arc::new(Self { node, own: TokenAuthenticator(token), report_requests: AtomicU64::new(0) })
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
            .unary(raylet::WRITE_LEASE_INPUT, self, write_input)
            .limit_requests(LARGEST_MESSAGE)
            .unary(raylet::SET_LEASES, self, set_leases);
        routes
    }

    /// A raylet answers only for its own id, so a new process on an old address keeps no old node alive.
    fn addressed(&self, id: &[u8]) -> Result<&Arc<Node>, Status> {
        let node = &self.node;
        if node.id().0 != id {
            return Err(Status::not_found(format!("another node, {:.8}, now has this address", node.id())));
        }
        *node.last_called.lock() = Some(Time::now());
        Ok(node)
    }

    fn scrape(&self) -> Scrape {
        let node = &self.node;
        let mut scrape = Scrape::of_this_process();
        scrape.counter("muster_raylet_report_requests", "Polls answered", self.report_requests.load(Relaxed));
        scrape.counter("muster_raylet_tasks", "Tasks of arrays that have ended", node.tasks_ended.load(Relaxed));
        let leases = [("reserved", State::Reserved), ("running", State::Running), ("ended", State::Ended)];
        let leases = leases.into_iter().map(|(word, state)| (word, node.ledger().count(state) as f64));
        scrape.gauges("muster_raylet_leases", "Leases, by state", "state", leases);
        let (logs, bytes) = node.launcher.as_ref().map(|launcher| launcher.outputs.size()).unwrap_or_default();
        scrape.gauge("muster_raylet_outputs", "Leases whose output is kept", logs as f64);
        scrape.gauge("muster_raylet_output_bytes", "Output kept on disk", bytes as f64);
        scrape
    }
}

impl Authenticator for Service {
    fn is_public(&self, path: &str) -> bool {
        self.own.is_public(path)
    }

    fn check(&self, path: &str, headers: &HeaderMap) -> Result<Admission, Status> {
        let shown = self.node.token.load();
        if headers.get(AUTHORIZATION).zip(shown.as_ref()).is_some_and(|(header, token)| token.is_in(header)) {
            return Ok(Admission::Granted(Caller::Cluster));
        }
        let admission = self.own.check(path, headers)?;
        // Other nodes may have the same token, and commands can read it.
        if self.own.0.is_named() && path.starts_with("/muster.") {
            return Err(Status::permission_denied("only the GCS may call a raylet"));
        }
        Ok(admission)
    }

    fn proof(&self, name: &str) -> Option<Proof> {
        self.node.token.load().as_ref().and_then(|token| token.proof(name)).or_else(|| self.own.proof(name))
    }
}

async fn report(service: Arc<Service>, request: ResourceReportRequest) -> Result<ResourceReportReply, Status> {
    let node = service.addressed(&request.node_id)?;
    node.check_epoch(request.epoch)?;
    service.report_requests.fetch_add(1, Relaxed);
    node.check_in_after_ms.store(request.check_in_after_ms, Relaxed);
    node.vouch(Duration::from_millis(request.vouched_at_ms));
    Ok(reply(node, request.known_version))
}

fn reply(node: &Node, known_version: u64) -> ResourceReportReply {
    ResourceReportReply {
        report: node.report_unless(known_version),
        clock_ms: time::millis(process::time_since_boot()),
    }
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

async fn set_leases(service: Arc<Service>, request: SetLeasesRequest) -> Result<ResourceReportReply, Status> {
    require!(request.leases.len() <= MAX_LEASES, "a node holds at most {MAX_LEASES} leases");
    let node = service.addressed(&request.node_id)?;
    node.check_epoch(request.sequence.unwrap_or_default().epoch)?;
    node.set_leases(request);
    Ok(reply(node, 0))
}

async fn write_input(service: Arc<Service>, request: WriteLeaseInputRequest) -> Result<WriteInputReply, Status> {
    let node = service.addressed(&request.node_id)?;
    let input = request.input.unwrap_or_default();
    match crate::shim::input::write(request.lease_id, &input).await {
        Ok(reply) => Ok(reply),
        Err(_) if node.ledger().state_of(request.lease_id) == Some(State::Ended) => {
            Ok(WriteInputReply { taken: input.offset, closed: true })
        }
        Err(_) => Err(Status::failed_precondition("the command is not running")),
    }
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
    let missing =
        || Status::data_loss("the node does not have the output: newer output took its place, or it was deleted");
    let outputs = &node.launcher.as_ref().ok_or_else(missing)?.outputs;
    let (open, is_held) = {
        let ledger = node.ledger();
        if let Some(task) = request.task.filter(|task| ledger.has_not_started(lease, *task)) {
            return Err(Status::failed_precondition(format!("task {task} has not started")));
        }
        (outputs.get(lease, request.task), ledger.state_of(lease).is_some())
    };
    let was_cut_short = open.is_none() && !is_held && outputs.was_cut_short(lease);
    let warning =
        was_cut_short.then(|| Err(Status::data_loss("its raylet was away when it ended, and missed its last output")));
    let log = match open {
        Some(log) => Some(log),
        None => outputs.load(lease, request.task).await.ok(),
    };
    match log {
        Some(log) => Ok(outputs.read(log, cursor).chain(stream::iter(warning)).left_stream()),
        // It was never started.
        None if is_held => Ok(stream::empty().right_stream()),
        None => Err(missing()),
    }
}
