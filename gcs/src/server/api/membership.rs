//! The `Membership` service, which raylets call.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use muster_common::rpc::{self, Caller, Routes};
use muster_common::{Address, NodeId, Time, require, text};
use muster_proto::v1::*;
use subtle::ConstantTimeEq;
use tonic::Status;

use crate::Gcs;
use crate::nodes::reports::{MAX_REPORT_BYTES, Report};
use crate::nodes::{NodeEntry, death};
use crate::runs::Predecessors;

const MAX_PREDECESSORS: usize = 64;
const MAX_PUBLIC_REQUEST_BYTES: usize = 256;
const PROBE_DEADLINE: Duration = Duration::from_secs(2);

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        .limit_requests(MAX_PUBLIC_REQUEST_BYTES)
        .unary(membership::CHECK_REFUSAL, gcs, check_refusal)
        .limit_requests(MAX_REPORT_BYTES)
        .unary_by(membership::ENROLL, gcs, enroll)
        .unary_by(membership::ISSUE_CERTIFICATE, gcs, issue_certificate)
        .unary_by(membership::REGISTER, gcs, register)
        .unary_by(membership::CHECK_IN, gcs, check_in)
        .unary_by(membership::PUSH_RESOURCE_REPORT, gcs, push)
        .unary_by(membership::LEAVE, gcs, leave);
}

/// With a node's token, an id comes with its secret.
fn own_id(caller: &Caller, id: &[u8], secrets: &[Bytes]) -> Result<NodeId, Status> {
    let id = NodeId::parse(id)?;
    if !caller.is_admin() && !secrets.iter().any(|secret| NodeId::of_secret(secret) == id) {
        return Err(Status::permission_denied(format!("only its own raylet may speak for node {id:.8}")));
    }
    Ok(id)
}

async fn enroll(gcs: Arc<Gcs>, caller: Caller, request: NodeIdentity) -> Result<EnrollReply, Status> {
    let node = own_id(&caller, &request.node_id, &[request.secret])?;
    let cluster = gcs.token.as_ref().ok_or_else(|| Status::failed_precondition("the cluster has no token"))?;
    Ok(EnrollReply { token: cluster.for_node(&node).secret().into() })
}

async fn issue_certificate(
    gcs: Arc<Gcs>,
    caller: Caller,
    request: IssueCertificateRequest,
) -> Result<IssueCertificateReply, Status> {
    let none = || {
        Status::failed_precondition(
            "this GCS issues no certificates: give the raylet --tls-cert and --tls-key, or --plaintext",
        )
    };
    let node = request.node.map(|node| own_id(&caller, &node.node_id, &[node.secret])).transpose()?;
    let chain = gcs.authority.as_ref().ok_or_else(none)?.certify_raylet(&request.public_key_pem, node);
    Ok(IssueCertificateReply {
        certificate_pem: chain.map_err(|error| Status::invalid_argument(format!("bad public key: {error}")))?,
        names_the_node: node.is_some(),
    })
}

async fn check_refusal(gcs: Arc<Gcs>, request: CheckRefusalRequest) -> Result<CheckRefusalReply, Status> {
    let node = NodeId::parse(&request.node_id)?;
    let proofs = gcs.token.as_ref().map(|cluster| cluster.for_node(&node).proofs_of_dismissal());
    let proofs = proofs.filter(|[question, _]| question.ct_eq(&request.proof).into());
    let is_gone = request.cluster_id == gcs.core.cluster_id && gcs.tokens.with_digest(&request.token_digest).is_none();
    let proof = proofs.filter(|_| is_gone).map(|[_, dismissal]| dismissal.to_vec().into());
    Ok(CheckRefusalReply { proof_of_dismissal: proof.unwrap_or_default() })
}

/// Whether one of them still answers, and so has had its data directory copied to the raylet that joins at `address`.
async fn is_any_running(gcs: &Gcs, predecessors: &[NodeId], address: &Address) -> Result<bool, Status> {
    let entries = {
        let nodes = gcs.core.host.nodes();
        let is_elsewhere = |entry: &&NodeEntry| entry.death.is_none() && entry.address != *address;
        Vec::from_iter(predecessors.iter().filter_map(|id| nodes.get(id)).filter(is_elsewhere).cloned())
    };
    let probe = async |entry: &NodeEntry| {
        let request = NotifyRequest { node_id: entry.id.bytes(), standing: Some(gcs.dispatcher.standing(&entry.id)) };
        match gcs.dispatcher.borrow_channel(entry).call_within(PROBE_DEADLINE, raylet::NOTIFY, &request).await {
            Ok(_) => Ok(true),
            Err(status) if rpc::was_refused(&status) || rpc::was_another_process(&status) => Ok(false),
            Err(_) => Err(rpc::unavailable(format!(
                "the raylet that had this data directory may still run at {}; this one joins once that is found dead",
                entry.address
            ))),
        }
    };
    for entry in &entries {
        if probe(entry).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn register(gcs: Arc<Gcs>, caller: Caller, request: RegisterRequest) -> Result<Standing, Status> {
    text::check_name("a node's name", &request.name)?;
    require!(
        request.predecessors.len() <= MAX_PREDECESSORS && request.secrets.len() <= MAX_PREDECESSORS + 1,
        "a node can name at most {MAX_PREDECESSORS} predecessors"
    );
    let id = own_id(&caller, &request.node_id, &request.secrets)?;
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
    let ids =
        request.predecessors.iter().map(|id| own_id(&caller, id, &request.secrets)).collect::<Result<Vec<_>, _>>()?;
    let address = request.address.parse()?;
    let is_copy = is_any_running(&gcs, &ids, &address).await?;
    let predecessors = Predecessors {
        ids: if is_copy { Vec::new() } else { ids },
        was_reloaded: request.was_reloaded && !is_copy,
        unreached_for: Duration::from_millis(request.unreached_for_ms),
    };
    let gcs_ip = request.gcs_ip.parse::<IpAddr>().ok().filter(|ip| !ip.to_canonical().is_loopback());
    let entry = NodeEntry {
        version: text::clipped(&request.version, 32).into(),
        tls: request.tls,
        certificate_names_the_node: request.certificate_names_the_node,
        gcs_ip,
        token_id: caller.token().map(|token| token.info.id.clone()).unwrap_or_default(),
        ..NodeEntry::joining(id, request.name, address, &report, Time::now())
    };
    let joining = gcs.runs().request(|runs, turn| {
        if caller.token().is_some_and(|token| gcs.tokens.is_revoked(token)) {
            return Err(rpc::revoked());
        }
        let is_anothers = |other: &NodeEntry| other.token_id != entry.token_id && !predecessors.ids.contains(&other.id);
        if !caller.is_admin() && turn.membership.live_named(&entry.name).any(is_anothers) {
            let refusal = format!("a node that joined with another token is named {}: pass another --name", entry.name);
            return Err(Status::permission_denied(refusal));
        }
        Ok(runs.join(entry, Arc::new(report), predecessors, turn)?)
    });
    joining.await??;
    Ok(Standing { is_copy, ..gcs.dispatcher.renewing_standing(&id)? })
}

/// A node that can call is worth another try, however many others are failing too.
async fn check_in(gcs: Arc<Gcs>, caller: Caller, request: NodeIdentity) -> Result<Standing, Status> {
    let node = own_id(&caller, &request.node_id, &[request.secret])?;
    gcs.core.poller.favour(node);
    Ok(gcs.dispatcher.standing(&node))
}

async fn push(gcs: Arc<Gcs>, caller: Caller, request: PushResourceReportRequest) -> Result<Standing, Status> {
    let node = own_id(&caller, &request.node_id, &[request.secret])?;
    gcs.dispatcher.receive(node, request.report)?;
    gcs.dispatcher.renewing_standing(&node)
}

async fn leave(gcs: Arc<Gcs>, caller: Caller, request: PushResourceReportRequest) -> Result<Standing, Status> {
    let node = own_id(&caller, &request.node_id, &[request.secret])?;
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
