//! The `Failover` service.

use std::sync::Arc;
use std::time::Duration;

use muster_common::Address;
use muster_common::rpc::leader::{ELECTION_PATIENCE, SUCCESSION_PATIENCE};
use muster_common::rpc::{self, Routes};
use muster_proto::v1::*;
use tonic::Status;

use crate::server::front::{Front, Role};
use crate::store::Leader;
use crate::store::group::Group;

/// Longer than the leader takes to answer, so that a client that can reach it does not settle for a follower.
const LEADERS_HEAD_START: Duration = Duration::from_millis(400);

pub fn route_for_any_member(routes: &mut Routes, front: &Arc<Front>) {
    routes.unary(failover::LIST_MEMBERS, front, list).unary(failover::AWAIT_LEADER, front, await_leader);
}

pub fn route_for_leader(routes: &mut Routes, front: &Arc<Front>) {
    routes.unary(failover::ADD_MEMBER, front, add).unary(failover::REMOVE_MEMBER, front, remove).unary(
        failover::HAND_OVER,
        front,
        hand_over,
    );
}

async fn await_leader(front: Arc<Front>, request: AwaitLeaderRequest) -> Result<Leadership, Status> {
    let patience = if request.other_than_term == 0 { ELECTION_PATIENCE } else { SUCCESSION_PATIENCE };
    let is_news = |role: &Role| leader_of(role).is_some_and(|leader| leader.term != request.other_than_term);
    loop {
        let role = front.await_role(patience, is_news).await?;
        match &role {
            Role::Leading(.., journal) => journal.confirm_leader_lease(true).await?,
            _ => tokio::time::sleep(LEADERS_HEAD_START).await,
        }
        if let Some(leader @ Leader { address, term }) = leader_of(&role)
            && leader_of(&front.role.borrow()) == Some(leader)
        {
            return Ok(Leadership { address: address.to_string(), term: *term });
        }
    }
}

fn leader_of(role: &Role) -> Option<&Leader> {
    match role {
        Role::Following(leader, _) | Role::Leading(leader, ..) => Some(leader),
        Role::Waiting | Role::Promoted => None,
    }
}

async fn list(front: Arc<Front>, _: ListMembersRequest) -> Result<ListMembersReply, Status> {
    if let Some(group) = front.group() {
        return Ok(ListMembersReply { members: group.list().await });
    }
    let role = front.role.borrow().clone();
    let version = env!("CARGO_PKG_VERSION");
    let member = |address: &Address, role: MemberRole, version: &str| GcsMember {
        address: address.to_string(),
        role: role.into(),
        version: version.into(),
        ..GcsMember::default()
    };
    let own = front.election.as_ref().and_then(|election| election.address());
    let standby = own.map(|address| member(&address, MemberRole::Standby, version));
    let members = match role {
        Role::Leading(leader, ..) => vec![member(&leader.address, MemberRole::Leader, version)],
        Role::Following(leader, _) => {
            [member(&leader.address, MemberRole::Leader, "")].into_iter().chain(standby).collect()
        }
        Role::Waiting | Role::Promoted => Vec::from_iter(standby),
    };
    Ok(ListMembersReply { members })
}

fn group_of(front: &Front) -> Result<&Group, Status> {
    front.group().ok_or_else(|| {
        Status::failed_precondition(match front.election {
            Some(_) => "on Redis a standby needs no adding: start it. To hand over to it, stop the leader",
            None => "this GCS is alone: to make it one of three, start it and two new ones with --members",
        })
    })
}

async fn add(front: Arc<Front>, request: MemberRef) -> Result<MemberRef, Status> {
    let address = Address::of_gcs(&request.address)?;
    group_of(&front)?.add(&address).await?;
    Ok(MemberRef { address: address.to_string() })
}

async fn remove(front: Arc<Front>, request: MemberRef) -> Result<MemberRef, Status> {
    let address = Address::of_gcs(&request.address)?;
    if is_own(&front, &address) {
        hand_over(front, MemberRef::default()).await?;
        return Err(rpc::leader_changed());
    }
    group_of(&front)?.remove(&address).await?;
    Ok(MemberRef { address: address.to_string() })
}

async fn hand_over(front: Arc<Front>, request: MemberRef) -> Result<MemberRef, Status> {
    let group = group_of(&front)?;
    let wanted = if request.address.is_empty() { None } else { Some(Address::of_gcs(&request.address)?) };
    if let Some(address) = wanted.as_ref().filter(|address| is_own(&front, address)) {
        return Ok(MemberRef { address: address.to_string() });
    }
    let address = group.choose_successor(wanted.as_ref())?;
    tracing::info!(to = address, "handing over");
    front.step_down.notify_one();
    Ok(MemberRef { address })
}

fn is_own(front: &Front, address: &Address) -> bool {
    front.election.as_ref().is_some_and(|election| election.address().as_ref() == Some(address))
}
