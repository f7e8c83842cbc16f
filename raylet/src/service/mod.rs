//! The calls of the `Raylet` service through which the GCS polls a node and sets its leases.

mod whole;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use futures_util::{Stream, stream};
use muster_common::rpc::{Admission, Authenticator, Caller, LARGEST_MESSAGE, Routes, TokenAuthenticator};
use muster_common::tls::Proof;
use muster_common::{Time, Token, process, require, time};
use muster_proto::v1::*;
use tonic::Status;

pub(crate) use self::whole::WholeService;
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

    pub fn add_routes(self: &Arc<Self>, routes: &mut Routes) {
        routes
            .unary(raylet::REQUEST_RESOURCE_REPORT, self, report)
            .stream(raylet::AWAIT_NEWS, self, await_news)
            .unary(raylet::NOTIFY, self, notify)
            .limit_requests(LARGEST_MESSAGE)
            .unary(raylet::SET_LEASES, self, set_leases);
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
    node.renew_permit(Duration::from_millis(request.vouched_at_ms));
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
