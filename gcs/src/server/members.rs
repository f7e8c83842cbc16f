//! The members of a group, as users are shown them.

use std::collections::BTreeSet;

use muster_common::Address;
use muster_proto::store::Introduction;
use muster_proto::v1::{GcsMember, MemberRole};
use tonic::Status;

use super::role::{GcsRole, Succession};
use crate::store::Format;
use crate::store::group::{Introductions, Member};

/// As this GCS sees them. Without a group, those are itself and the leader.
pub async fn list(succession: &Succession) -> Vec<GcsMember> {
    if let Some(member) = succession.member() {
        return of_group(member).await;
    }
    let role = succession.role.borrow().clone();
    let version = env!("CARGO_PKG_VERSION");
    let member = |address: &Address, role: MemberRole, version: &str| GcsMember {
        address: address.to_string(),
        role: role.into(),
        version: version.into(),
        ..GcsMember::default()
    };
    let own = succession.election.as_ref().and_then(|election| election.address());
    let standby = own.map(|address| member(&address, MemberRole::Standby, version));
    match role {
        GcsRole::Leading(leader, _, journal) => {
            let format = Some(journal.format().number());
            vec![GcsMember { format, ..member(&leader.address, MemberRole::Leader, version) }]
        }
        GcsRole::Following(leader, _) => {
            [member(&leader.address, MemberRole::Leader, "")].into_iter().chain(standby).collect()
        }
        GcsRole::Waiting | GcsRole::Promoted => Vec::from_iter(standby),
    }
}

/// From what each says of itself, so it needs no leader.
pub async fn of_group(own: &Member) -> Vec<GcsMember> {
    let introductions = own.introduce_members().await;
    let group = GroupView::of(&introductions, own.group_id(), own.voters());
    introductions.0.iter().map(|(address, answer)| group.describe(address, answer)).collect()
}

/// What the answers say of the group as a whole.
struct GroupView<'a> {
    id: Option<String>,
    /// Empty until this GCS is in the group.
    voters: BTreeSet<u64>,
    leader: Option<&'a Introduction>,
    most_applied: u64,
}

impl<'a> GroupView<'a> {
    fn of(introductions: &'a Introductions, own_group: Option<String>, voters: BTreeSet<u64>) -> Self {
        let answers = introductions.answers().map(|(_, answer)| answer);
        let id = own_group.or_else(|| answers.clone().find_map(|it| it.group_id.clone()));
        let in_group = answers.filter(|it| it.group_id == id);
        let leader = in_group.clone().filter(|it| it.leads_term.is_some()).max_by_key(|it| it.leads_term);
        let most_applied = in_group.map(|it| it.applied).max().unwrap_or_default();
        Self { id, voters, leader, most_applied }
    }

    fn describe(&self, address: &Address, answer: &Result<Introduction, Status>) -> GcsMember {
        let row = |role: MemberRole, error: &str| GcsMember {
            address: address.to_string(),
            role: role.into(),
            error: error.into(),
            ..GcsMember::default()
        };
        let other = match answer {
            Ok(other) if other.group_id.is_none() || other.group_id == self.id => other,
            Ok(_) => return row(MemberRole::Unreachable, "it is a member of another cluster"),
            Err(status) => return row(MemberRole::Unreachable, status.message()),
        };
        let version = other.version.clone();
        if let Some(format) = self.leader.and_then(|leader| leader.format)
            && Format::newest_of_peer(other.newest_format) < format
        {
            let advice = format!("it cannot read the group's format {format}: upgrade it");
            return GcsMember { version, ..row(MemberRole::Learner, &advice) };
        }
        if !self.includes(other) {
            return GcsMember { version, ..row(MemberRole::Learner, "it is not in the group; its log says why") };
        }
        // 0.2.0 does not say, and has one format only.
        let format = if other.newest_format.is_some() { other.format } else { Some(Format::V2.number()) };
        GcsMember {
            lag: self.most_applied.checked_sub(other.applied),
            version,
            format,
            ..row(self.role_of(other), other.ailment())
        }
    }

    /// This GCS may not have been added yet, or may have been removed. The leader knows.
    fn includes(&self, other: &Introduction) -> bool {
        match (self.leader, &other.member) {
            (Some(leader), Some(member)) => leader.member_ids.contains(&member.id),
            _ => other.group_id.is_some(),
        }
    }

    fn role_of(&self, other: &Introduction) -> MemberRole {
        if self.leader == Some(other) {
            return MemberRole::Leader;
        }
        let votes = self.voters.is_empty() || other.member.as_ref().is_some_and(|it| self.voters.contains(&it.id));
        if votes { MemberRole::Follower } else { MemberRole::Learner }
    }
}
