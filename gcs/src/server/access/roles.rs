//! What each role may do. What is not listed here is for admins alone.

use muster_common::rpc::Caller;
use muster_common::text;
use muster_proto::Word;
use muster_proto::v1::*;
use tonic::Status;

use super::page_keys::{SIGN_IN, is_console_data};
use crate::runs::Run;

const READING: [&str; 20] = [
    cluster::GET_STATUS.path,
    cluster::LIST_PROBLEMS.path,
    cluster::LIST_NODES.path,
    cluster::LIST_RAY_WORK.path,
    cluster::EXPLAIN.path,
    cluster::WATCH.path,
    runs::GET_RUN.path,
    runs::LIST_RUNS.path,
    runs::LIST_TASKS.path,
    runs::FOLLOW_RUN.path,
    runs::READ_OUTPUT.path,
    runs::READ_TASK_OUTPUTS.path,
    runs::GET_USAGE.path,
    runs::LIST_LIMITS.path,
    tokens::CREATE_PAGE_KEY.path,
    kv::GET.path,
    kv::LIST.path,
    failover::LIST_MEMBERS.path,
    "/metrics",
    SIGN_IN,
];

/// The handlers of these keep a user to what is their own.
const WORKING: [&str; 13] = [
    runs::SUBMIT_RUN.path,
    runs::RERUN.path,
    runs::UPDATE_RUN.path,
    runs::HOLD_RUN.path,
    runs::REQUEUE_RUN.path,
    runs::SIGNAL_RUN.path,
    runs::CANCEL_RUN.path,
    runs::CANCEL_RUNS.path,
    runs::CANCEL_TASK.path,
    runs::RELEASE_RUNS.path,
    runs::WRITE_INPUT.path,
    kv::PUT.path,
    kv::DELETE.path,
];

pub(super) fn check(token: &TokenInfo, path: &str) -> Result<(), Status> {
    if token.held {
        return Err(Status::permission_denied(format!(
            "this token is held, since the cluster was restored from a backup: an admin can run `muster token release {}`",
            token.id
        )));
    }
    // Ray's services run any code on any of its nodes.
    if path.starts_with("/ray.") {
        return Err(Status::permission_denied("only the cluster's own token reaches Ray's services"));
    }
    let is_reading = READING.contains(&path) || is_console_data(path);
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
    let needed = if WORKING.contains(&path) { "a user's" } else { "an admin's" };
    Err(Status::permission_denied(format!(
        "the token of {} has the role {role}, and {method} needs {needed}",
        token.user
    )))
}

/// Whose token it is, if it is a user's.
pub fn user_of(caller: &Caller) -> Option<&str> {
    caller.token().filter(|token| token.info.role() == Role::User).map(|token| &*token.info.user)
}

pub fn require_owner(caller: &Caller, run: &Run) -> Result<(), Status> {
    // The operator's login name is often root, and a user of that name is not the operator.
    let is_operators = run.spec.owner == "root" && run.spec.submitter() != Submitter::User;
    if caller.is_admin() || (user_of(caller) == Some(&*run.spec.owner) && !is_operators) {
        return Ok(());
    }
    let owner = if run.spec.owner.is_empty() { "an admin" } else { &run.spec.owner };
    let shown = caller.token().map_or("this key".into(), |token| format!("this token of {}", token.info.user));
    Err(Status::permission_denied(format!("run {:.8} belongs to {owner}, and {shown} may only see it listed", run.id)))
}
