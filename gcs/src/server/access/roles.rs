//! What each role may do. What is not listed here is for admins alone.

use muster_common::rpc::Caller;
use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::*;
use tonic::Status;

use super::PageAuthenticator;
use crate::runs::Run;

const READING: [&str; 14] = [
    cluster::GET_STATUS.path,
    cluster::LIST_NODES.path,
    cluster::LIST_RAY_WORK.path,
    cluster::EXPLAIN.path,
    cluster::WATCH.path,
    runs::GET_RUN.path,
    runs::LIST_RUNS.path,
    runs::LIST_TASKS.path,
    runs::FOLLOW_RUN.path,
    runs::READ_OUTPUT.path,
    runs::GET_USAGE.path,
    kv::GET.path,
    kv::LIST.path,
    failover::LIST_MEMBERS.path,
];

/// The handlers of these keep a user to what is their own.
const WORKING: [&str; 7] = [
    runs::SUBMIT_RUN.path,
    runs::RERUN.path,
    runs::CANCEL_RUN.path,
    runs::RELEASE_RUNS.path,
    runs::WRITE_INPUT.path,
    kv::PUT.path,
    kv::DELETE.path,
];

pub(super) fn check(token: &TokenInfo, path: &str) -> Result<(), Status> {
    // Ray's services run any code on any of its nodes.
    if path.starts_with("/ray.") {
        return Err(Status::permission_denied("only the cluster's own token reaches Ray's services"));
    }
    let is_reading = READING.contains(&path) || path == "/metrics" || PageAuthenticator::is_page_data(path);
    let is_allowed = match token.role() {
        _ if path == failover::AWAIT_LEADER.path || path.starts_with("/grpc.") => true,
        Role::Admin => true,
        Role::User => is_reading || WORKING.contains(&path),
        Role::Viewer => is_reading,
        Role::Node => path.starts_with("/muster.v1.Membership/"),
        Role::Unspecified => false,
    };
    if is_allowed {
        return Ok(());
    }
    if token.role() == Role::Node {
        return Err(Status::permission_denied("this token has the role node, which is only for a raylet to join with"));
    }
    let (role, method) = (token.role().word(), text::excerpt(path.rsplit('/').next().unwrap_or_default()));
    Err(Status::permission_denied(format!(
        "the token of {} has the role {role}, which may not call {method}",
        token.user
    )))
}

/// The caller's token, unless that is an admin's.
pub fn limited(caller: &Caller) -> Option<&TokenInfo> {
    caller.as_ref().map(|token| &token.info).filter(|token| token.role() != Role::Admin)
}

pub fn require_owner(caller: &Caller, run: &Run) -> Result<(), Status> {
    let Some(token) = limited(caller).filter(|token| token.role() != Role::User || token.user != run.spec.owner) else {
        return Ok(());
    };
    let owner = if run.spec.owner.is_empty() { "an admin" } else { &run.spec.owner };
    Err(Status::permission_denied(format!(
        "run {:.8} belongs to {owner}, and this token of {} may only read it",
        run.id, token.user
    )))
}
