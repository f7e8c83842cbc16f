//! The leader's changes to the members.
//!
//! A new member is first a learner. The leader gives it a vote once it has caught up, and in the same step drops any
//! earlier member at its address. That is all that replacing a lost disk takes, so nobody has to ask for it.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_common::{Address, require};
use muster_proto::store::MemberRecord;
use openraft::{ChangeMembers, Instant, LogIdOptionExt};
use tonic::Status;

use super::member::{Member, Raft};
use super::types::*;
use crate::store::Format;

const MAX_MEMBERS: usize = 9;
/// A learner that is within this many entries can vote without holding up writes.
const CAUGHT_UP_WITHIN: u64 = 1000;
const CHANGE_DEADLINE: Duration = Duration::from_secs(5);

impl Member {
    pub async fn add(&self, address: &Address) -> Result<(), Status> {
        let (_, metrics) = self.leading()?;
        let is_new = !metrics.membership_config.nodes().any(|(_, member)| member.address == address.to_string());
        if is_new {
            require!(
                metrics.membership_config.nodes().count() < MAX_MEMBERS,
                "a group has at most {MAX_MEMBERS} members"
            );
            self.admit(address).await?;
        }
        Ok(())
    }

    /// The leader cannot remove itself, since its lease must end before its place is taken.
    pub async fn remove(&self, address: &Address) -> Result<(), Status> {
        let (raft, metrics) = self.leading()?;
        let leaving = ids_at(&metrics, address)?;
        let staying = BTreeSet::from_iter(metrics.membership_config.voter_ids().filter(|id| !leaving.contains(id)));
        let in_touch = staying.iter().filter(|id| self.is_in_touch(&metrics, **id)).count();
        if in_touch <= staying.len() / 2 {
            let left = format!("only {in_touch} of the {} members that would be left are in touch", staying.len());
            return Err(Status::failed_precondition(format!("{left}, which is no majority")));
        }
        let is_sound = |id: &MemberId| self.is_in_touch(&metrics, *id) && self.heard.lock().ailment_of(*id).is_none();
        let sick = staying.iter().filter(|id| !is_sound(id)).filter_map(|id| metrics.membership_config.get_node(id));
        let sick = Vec::from_iter(sick.map(|member| member.address.as_str()));
        if leaving.iter().any(is_sound) && staying.len() - sick.len() <= staying.len() / 2 {
            let left = format!("the members that would be left have no majority without {}", sick.join(" and "));
            return Err(Status::failed_precondition(format!("{left}, which `muster members` shows to be sick")));
        }
        let learners = BTreeSet::from_iter(metrics.membership_config.membership().non_write_voter_ids());
        let learners = ChangeMembers::RemoveNodes(&learners & &leaving);
        change(raft, ChangeMembers::Batch(vec![ChangeMembers::ReplaceAllVoters(staying), learners])).await?;
        tracing::info!(%address, "removed a member");
        Ok(())
    }

    /// Names the member that takes over when this one's journal is closed. With no `address`, it is the best there is.
    pub fn choose_successor(&self, address: Option<&Address>) -> Result<String, Status> {
        let (_, metrics) = self.leading()?;
        let wanted = address.map(|address| ids_at(&metrics, address)).transpose()?;
        let successor =
            self.successors(&metrics).into_iter().find(|it| wanted.as_ref().is_none_or(|ids| ids.contains(&it.id)));
        let successor = successor.ok_or_else(|| match address {
            Some(address) => Status::failed_precondition(format!("{address} is out of touch, or has not caught up")),
            None => Status::failed_precondition("no other member is in touch and has caught up"),
        })?;
        if let Some(ailment) = self.heard.lock().ailment_of(successor.id) {
            return Err(Status::failed_precondition(format!("{} cannot lead: {ailment}", successor.address)));
        }
        *self.successor.lock() = Some(successor.id);
        Ok(successor.address.clone())
    }

    fn leading(&self) -> Result<(&Raft, Metrics), Status> {
        let leading = self.raft.get().zip(self.metrics()).filter(|(_, metrics)| metrics.state.is_leader());
        leading.ok_or_else(muster_common::rpc::leader_changed)
    }

    /// Makes the GCS at `address` a learner, unless it is a member already.
    async fn admit(&self, address: &Address) -> Result<(), Status> {
        let refuse = |cause: &str| Status::failed_precondition(format!("cannot add {address}: {cause}"));
        let other = self.introduce(address).await.map_err(|status| match status.code() {
            tonic::Code::Unauthenticated => refuse("it holds another token, or was not started with --members"),
            _ => refuse(&format!("{}; start it first, with --members and an empty --data-dir", status.message())),
        })?;
        let member = other.member.ok_or_else(|| refuse("it has not found itself among its own --members"))?;
        if member.address != address.to_string() {
            return Err(refuse(&format!("its own --members call it {}, so name it so", member.address)));
        }
        if let Some(format) = self.store.format()
            && Format::newest_of_peer(other.newest_format) < format.number()
        {
            return Err(refuse(&format!("it runs {}, which cannot read format {format}; upgrade it", other.version)));
        }
        let is_in_another_group = other.group_id.is_some() && other.group_id != self.store.group_id();
        if other.has_own_data || is_in_another_group {
            return Err(refuse("it holds another cluster's data; give it an empty --data-dir"));
        }
        let (raft, metrics) = self.leading()?;
        if metrics.membership_config.get_node(&member.id).is_none() {
            change(raft, ChangeMembers::AddNodes([(member.id, member)].into())).await?;
            tracing::info!(%address, "a new member is catching up");
        }
        Ok(())
    }

    /// One round of the leader's care for the members. Whatever fails is tried again in the next.
    pub(super) async fn tend_members(&self) -> Result<(), Status> {
        let (raft, metrics) = self.leading()?;
        let members = metrics.membership_config.membership();
        if let [_, wanted] = &members.get_joint_config()[..] {
            // An earlier leader got half way.
            return change(raft, ChangeMembers::ReplaceAllVoters(wanted.clone())).await;
        }
        let is_ready = |id: &MemberId| self.is_in_touch(&metrics, *id) && has_caught_up(&metrics, *id);
        if let Some(MemberRecord { id, address, .. }) =
            members.non_write_voter_ids().find(is_ready).and_then(|id| members.get_node(&id))
        {
            let is_replaced =
                |other: &MemberId| other != id && members.get_node(other).is_some_and(|it| it.address == *address);
            let voters = members.voter_ids().filter(|voter| !is_replaced(voter)).chain([*id]).collect();
            let learners = ChangeMembers::RemoveNodes(members.non_write_voter_ids().filter(is_replaced).collect());
            change(raft, ChangeMembers::Batch(vec![ChangeMembers::ReplaceAllVoters(voters), learners])).await?;
            tracing::info!(address, "a new member has caught up, and votes");
            return Ok(());
        }
        let silent = members.nodes().filter(|(id, _)| !self.is_in_touch(&metrics, **id));
        for address in silent.filter_map(|(_, member)| member.address.parse().ok()) {
            let _ = self.admit(&address).await;
        }
        Ok(())
    }
}

async fn change(raft: &Raft, change: ChangeMembers<MemberId, MemberRecord>) -> Result<(), Status> {
    match tokio::time::timeout(CHANGE_DEADLINE, raft.change_membership(change, false)).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) => Err(Status::unavailable(format!("the members cannot be changed now: {error}"))),
        Err(_) => Err(Status::unavailable("no majority has confirmed the change yet; see `muster members`")),
    }
}

fn ids_at(metrics: &Metrics, address: &Address) -> Result<BTreeSet<MemberId>, Status> {
    let at_address = metrics.membership_config.nodes().filter(|(_, member)| member.address == address.to_string());
    let ids = BTreeSet::from_iter(at_address.map(|(id, _)| *id));
    if ids.is_empty() {
        return Err(Status::not_found(format!("{address} is not a member; name it as `muster members` does")));
    }
    Ok(ids)
}

/// How many of the leader's entries a member lacks. `None` if it has none.
pub fn lag(metrics: &Metrics, member: MemberId) -> Option<u64> {
    let matched = (*metrics.replication.as_ref()?.get(&member)?)?;
    Some(metrics.last_applied.index().unwrap_or_default().saturating_sub(matched.index))
}

fn has_caught_up(metrics: &Metrics, member: MemberId) -> bool {
    lag(metrics, member).is_some_and(|lag| lag <= CAUGHT_UP_WITHIN)
}

impl Member {
    /// As the leader sees it.
    pub(super) fn is_in_touch(&self, metrics: &Metrics, member: MemberId) -> bool {
        let answered_at = metrics.heartbeat.as_ref().and_then(|answers| *answers.get(&member)?);
        member == metrics.id || answered_at.is_some_and(|at| at.elapsed() < self.lease.length)
    }

    /// The voters that could take over at once, best first.
    pub(super) fn successors<'a>(&self, metrics: &'a Metrics) -> Vec<&'a MemberRecord> {
        let can_lead =
            |id: &MemberId| *id != metrics.id && self.is_in_touch(metrics, *id) && has_caught_up(metrics, *id);
        let voters = metrics.membership_config.voter_ids().filter(can_lead);
        let mut voters = Vec::from_iter(voters.filter_map(|id| metrics.membership_config.get_node(&id)));
        let heard = self.heard.lock();
        voters.sort_by_key(|it| (!it.is_preferred, heard.ailment_of(it.id).is_some(), lag(metrics, it.id)));
        voters
    }

    /// Those that are not sick, and would not hand the lead back.
    pub(super) fn healthy_successors(&self) -> Vec<MemberRecord> {
        let Some(metrics) = self.metrics() else { return Vec::new() };
        let has_preferred = metrics.membership_config.nodes().any(|(_, member)| member.is_preferred);
        let is_fit =
            |it: &&MemberRecord| it.is_preferred == has_preferred && self.heard.lock().ailment_of(it.id).is_none();
        self.successors(&metrics).into_iter().filter(is_fit).cloned().collect()
    }

    pub(super) fn healthy_successor(&self) -> Option<MemberId> {
        self.healthy_successors().first().map(|member| member.id)
    }
}
