//! The `Membership` service, which raylets call.

use std::net::IpAddr;
use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_common::{NodeId, Time, require, text};
use muster_proto::v1::*;
use tonic::Status;

use crate::Gcs;
use crate::nodes::reports::{MAX_REPORT_BYTES, Report};
use crate::nodes::{Member, death};
use crate::runs::Predecessors;

const MAX_PREDECESSORS: usize = 64;

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        .limit_requests(MAX_REPORT_BYTES)
        .unary(membership::ISSUE_CERTIFICATE, gcs, issue_certificate)
        .unary(membership::REGISTER, gcs, register)
        .unary(membership::CHECK_IN, gcs, check_in)
        .unary(membership::PUSH_RESOURCE_REPORT, gcs, push)
        .unary(membership::LEAVE, gcs, leave);
}

async fn issue_certificate(gcs: Arc<Gcs>, request: IssueCertificateRequest) -> Result<IssueCertificateReply, Status> {
    let none = || {
        Status::failed_precondition(
            "this GCS issues no certificates: give the raylet --tls-cert and --tls-key, or --plaintext",
        )
    };
    let chain = gcs.authority.as_ref().ok_or_else(none)?.certify_raylet(&request.public_key_pem);
    Ok(IssueCertificateReply {
        certificate_pem: chain.map_err(|error| Status::invalid_argument(format!("bad public key: {error}")))?,
    })
}

async fn register(gcs: Arc<Gcs>, request: RegisterRequest) -> Result<Standing, Status> {
    text::check_name("a node's name", &request.name)?;
    let id = NodeId::parse(&request.node_id)?;
    if !request.cluster_id.is_empty() && request.cluster_id != gcs.core.cluster_id {
        return Ok(gcs.dispatcher.standing(&id));
    }
    let report = request.report.unwrap_or_default();
    if report.protocol != NODE_PROTOCOL {
        // The first release did not say.
        let release = if request.version.is_empty() { "0.1.0".into() } else { text::excerpt(&request.version) };
        let refusal = mismatch([(&release, report.protocol), (env!("CARGO_PKG_VERSION"), NODE_PROTOCOL)]);
        return Err(Status::failed_precondition(refusal));
    }
    let report = Report::parse(report)?;
    require!(request.predecessors.len() <= MAX_PREDECESSORS, "a node can name at most {MAX_PREDECESSORS} predecessors");
    let ids = request.predecessors.iter().map(|id| NodeId::parse(id)).collect::<Result<_, _>>()?;
    let predecessors = Predecessors { ids, was_reloaded: request.was_reloaded };
    let gcs_ip = request.gcs_ip.parse::<IpAddr>().ok().filter(|ip| !ip.to_canonical().is_loopback());
    let member = Member {
        tls: request.tls,
        gcs_ip,
        ..Member::joining(id, request.name, request.address.parse()?, &report, Time::now())
    };
    gcs.runs().request(|runs, turn| runs.join(member, Arc::new(report), predecessors, turn)).await??;
    gcs.dispatcher.vouching_standing(&id)
}

/// A node that can call is worth another try, however many others are failing too.
async fn check_in(gcs: Arc<Gcs>, request: NodeIdentity) -> Result<Standing, Status> {
    let node = NodeId::parse(&request.node_id)?;
    gcs.core.poller.favour(node);
    Ok(gcs.dispatcher.standing(&node))
}

async fn push(gcs: Arc<Gcs>, request: PushResourceReportRequest) -> Result<Standing, Status> {
    let node = NodeId::parse(&request.node_id)?;
    gcs.dispatcher.receive(node, request.report)?;
    gcs.dispatcher.vouching_standing(&node)
}

async fn leave(gcs: Arc<Gcs>, request: PushResourceReportRequest) -> Result<Standing, Status> {
    let node = NodeId::parse(&request.node_id)?;
    let last_report = request.report.map(Report::parse).transpose()?;
    let leaving = gcs.runs().request(|runs, turn| {
        if let Some(report) = last_report {
            runs.on_report(node, Arc::new(report), turn);
        }
        runs.mark_dead(node, death(DeathCause::Left, "it was shut down", turn.now), turn);
    });
    leaving.await?;
    Ok(gcs.dispatcher.standing(&node))
}
