//! The `Failover` service.

use std::sync::Arc;
use std::time::Duration;

use muster_common::Address;
use muster_common::rpc::leader::{ELECTION_PATIENCE, SUCCESSION_PATIENCE};
use muster_common::rpc::{self, Routes};
use muster_proto::v1::*;
use tonic::Status;

use crate::server::members;
use crate::server::role::{GcsRole, Succession};
use crate::store::Leader;
use crate::store::group::Member;

/// Longer than the leader takes to answer, so that a client that can reach it does not settle for a follower.
const LEADERS_HEAD_START: Duration = Duration::from_millis(400);

pub fn route_for_any_member(routes: &mut Routes, succession: &Arc<Succession>) {
    routes.unary(failover::LIST_MEMBERS, succession, list).unary(failover::AWAIT_LEADER, succession, await_leader);
}

pub fn route_for_leader(routes: &mut Routes, succession: &Arc<Succession>) {
    routes.unary(failover::ADD_MEMBER, succession, add).unary(failover::REMOVE_MEMBER, succession, remove).unary(
        failover::HAND_OVER,
        succession,
        hand_over,
    );
}

async fn await_leader(succession: Arc<Succession>, request: AwaitLeaderRequest) -> Result<Leadership, Status> {
    let patience = if request.other_than_term == 0 { ELECTION_PATIENCE } else { SUCCESSION_PATIENCE };
    let is_news = |role: &GcsRole| role.leader().is_some_and(|leader| leader.term != request.other_than_term);
    loop {
        let role = succession.await_role(patience, is_news).await?;
        match &role {
            GcsRole::Leading(.., journal) => journal.confirm_leader_lease(true).await?,
            _ => tokio::time::sleep(LEADERS_HEAD_START).await,
        }
        if let Some(leader @ Leader { address, term }) = role.leader()
            && succession.role.borrow().leader() == Some(leader)
        {
            return Ok(Leadership { address: address.to_string(), term: *term });
        }
    }
}

async fn list(succession: Arc<Succession>, _: ListMembersRequest) -> Result<ListMembersReply, Status> {
    Ok(ListMembersReply { members: members::list(&succession).await })
}

fn member_of(succession: &Succession) -> Result<&Arc<Member>, Status> {
    succession.member().ok_or_else(|| {
        Status::failed_precondition(match succession.election {
            Some(_) => "on Redis a standby needs no adding: start it. To hand over to it, stop the leader",
            None => "this GCS is alone: to make it one of three, start it and two new ones with --members",
        })
    })
}

async fn add(succession: Arc<Succession>, request: MemberRef) -> Result<MemberRef, Status> {
    let address = Address::of_gcs(&request.address)?;
    member_of(&succession)?.add(&address).await?;
    Ok(MemberRef { address: address.to_string() })
}

async fn remove(succession: Arc<Succession>, request: MemberRef) -> Result<MemberRef, Status> {
    let address = Address::of_gcs(&request.address)?;
    if is_own(&succession, &address) {
        hand_over(succession, MemberRef::default()).await?;
        return Err(rpc::leader_changed());
    }
    member_of(&succession)?.remove(&address).await?;
    Ok(MemberRef { address: address.to_string() })
}

async fn hand_over(succession: Arc<Succession>, request: MemberRef) -> Result<MemberRef, Status> {
    let member = member_of(&succession)?;
    let wanted = if request.address.is_empty() { None } else { Some(Address::of_gcs(&request.address)?) };
    if let Some(address) = wanted.as_ref().filter(|address| is_own(&succession, address)) {
        return Ok(MemberRef { address: address.to_string() });
    }
    let address = member.choose_successor(wanted.as_ref())?;
    tracing::info!(to = address, "handing over");
    succession.step_down.notify_one();
    Ok(MemberRef { address })
}

fn is_own(succession: &Succession, address: &Address) -> bool {
    succession.election.as_ref().is_some_and(|election| election.address().as_ref() == Some(address))
}
