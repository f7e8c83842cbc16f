//! A GCS that another may have replaced answers nothing, except to say so.
//!
//! The leader lease is checked after the handler has run. If it holds then, no other GCS had written when the handler read,
//! however long this process was paused in between.

use futures_util::FutureExt;
use muster_common::rpc::Routes;
use muster_proto::v1::{cluster, membership};
use tonic::{Code, Status};

use crate::store::Journal;

const NO_LEASE: &str = "alive, but serving nothing: its store is away, and another GCS may have taken over\n";

/// Covers every RPC that has been routed but those that say what is wrong. `/metrics` and the console stay open too.
pub fn require(routes: &mut Routes, journal: &Journal) {
    if !journal.is_durable() {
        return;
    }
    let watched = journal.clone();
    routes.health(move || if watched.holds_leader_lease() { "ok\n" } else { NO_LEASE });

    let journal = journal.clone();
    routes.wrap_answers(move |path, answer| {
        if [cluster::GET_STATUS.path, cluster::LIST_PROBLEMS.path].contains(&path) {
            return answer;
        }
        let journal = journal.clone();
        let checked = async move {
            let response = answer.await?;
            if journal.holds_leader_lease() {
                return Ok(response);
            }
            let code = response.headers().get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()));
            if code == Some(Code::Unavailable) {
                // It tells nothing of the state, and says better what became of a write.
                return Ok(response);
            }
            // A raylet pushes its next report only once this one is answered, and would seem to have fallen silent.
            let may_wait = path != membership::PUSH_RESOURCE_REPORT.path;
            let confirmed = Box::pin(journal.confirm_leader_lease(may_wait)).await;
            Ok(confirmed.map_or_else(Status::into_http, |()| response))
        };
        checked.boxed()
    });
}
