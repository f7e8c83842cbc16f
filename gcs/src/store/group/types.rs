//! openraft's types as Muster fills them in, and their conversion to and from Muster's own records. Only those are
//! stored and sent, so a new release of openraft changes no format.

use anyhow::Context;
use muster_proto::store as record;
use muster_proto::store::log_entry::Payload;
use muster_proto::store::{EntryId, LogEntry, MemberRecord, MembersRecord, PositionRecord, Voters};
use openraft::type_config::alias::{EntryOf, LeaderIdOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf};
use openraft::{EntryPayload, RaftMetrics};

openraft::declare_raft_types!(pub Types: D = Piece, R = (), Node = MemberRecord);

pub type MemberId = u64;
pub type Metrics = RaftMetrics<Types>;
pub type Entry = EntryOf<Types>;
pub type LogId = LogIdOf<Types>;
pub type LeaderId = LeaderIdOf<Types>;
pub type Vote = VoteOf<Types>;
pub type GroupMembers = openraft::Membership<MemberId, MemberRecord>;
/// The last entry that some state reflects, and the members as of then.
pub type Position = SnapshotMetaOf<Types>;

/// Neither of its forms shows the data, which may be secret.
#[derive(Clone)]
pub struct Piece(pub record::Piece);

impl std::fmt::Display for Piece {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes at {} of {}", self.0.data.len(), self.0.offset, self.0.batch_bytes)
    }
}

impl std::fmt::Debug for Piece {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// What an entry takes of memory, roughly.
pub fn size_of_entry(entry: &Entry) -> usize {
    size_of::<Entry>() + if let EntryPayload::Normal(piece) = &entry.payload { piece.0.data.len() } else { 0 }
}

pub fn vote_record(vote: &Vote) -> record::Vote {
    record::Vote { term: vote.leader_id.term, member: vote.leader_id.node_id, won: vote.committed }
}

pub fn vote_of(record::Vote { term, member, won }: record::Vote) -> Vote {
    Vote { leader_id: LeaderId { term, node_id: member }, committed: won }
}

pub fn id_record(LogId { leader_id, index }: LogId) -> EntryId {
    EntryId { leader: Some(vote_record(&Vote { leader_id, committed: false })), index }
}

pub fn id_of(EntryId { leader, index }: EntryId) -> LogId {
    LogId { leader_id: vote_of(leader.unwrap_or_default()).leader_id, index }
}

fn members_record(members: &GroupMembers) -> MembersRecord {
    MembersRecord {
        members: members.nodes().map(|(id, member)| (*id, member.clone())).collect(),
        voters: members.get_joint_config().iter().map(|ids| Voters { ids: ids.iter().copied().collect() }).collect(),
    }
}

pub fn members_of(MembersRecord { members, voters }: MembersRecord) -> anyhow::Result<GroupMembers> {
    let voters = voters.into_iter().map(|voters| voters.ids.into_iter().collect()).collect();
    GroupMembers::new(voters, members).context("a voter is not among the members")
}

pub fn entry_record(entry: &Entry) -> LogEntry {
    let payload = match &entry.payload {
        EntryPayload::Blank => None,
        EntryPayload::Normal(piece) => Some(Payload::Piece(piece.0.clone())),
        EntryPayload::Membership(members) => Some(Payload::Members(members_record(members))),
    };
    LogEntry { id: Some(id_record(entry.log_id)), payload }
}

pub fn entry_of(LogEntry { id, payload }: LogEntry) -> anyhow::Result<Entry> {
    let payload = match payload {
        None => EntryPayload::Blank,
        Some(Payload::Piece(piece)) => EntryPayload::Normal(Piece(piece)),
        Some(Payload::Members(members)) => EntryPayload::Membership(members_of(members)?),
    };
    Ok(Entry { log_id: id_of(id.context("an entry has no id")?), payload })
}

pub fn position_record(position: &Position) -> PositionRecord {
    PositionRecord {
        applied: position.last_log_id.map(id_record),
        members_since: position.last_membership.log_id().map(id_record),
        members: Some(members_record(position.last_membership.membership())),
    }
}

pub fn position_of(PositionRecord { applied, members_since, members }: PositionRecord) -> anyhow::Result<Position> {
    let members = members_of(members.unwrap_or_default())?;
    let last_membership = StoredMembershipOf::<Types>::new(members_since.map(id_of), members);
    Ok(Position { last_log_id: applied.map(id_of), last_membership })
}
