//! The `Peer` service: the other end of [`super::network`].

use std::sync::Arc;
use std::time::Duration;

use muster_common::rpc::Routes;
use muster_common::{require, text, time};
use muster_proto::store::{self as record, Addressee, AppendReply, AppendRequest, SnapshotPiece, SnapshotReply, peer};
use openraft::LogIdOptionExt;
use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest};
use openraft::type_config::alias::SnapshotOf;
use parking_lot::Mutex;
use tonic::Status;

use super::member::{Member, Raft};
use super::reach;
use super::timing::HEARTBEAT;
use super::types::*;
use crate::budget::MIB;
use crate::store::space::Space;
use crate::store::{Format, Snapshot, backup};

/// Above the limits of all tables together.
const MAX_SNAPSHOT_BYTES: usize = 64 << 30;

pub const PEER_SERVICE: &str = "/muster.store.Peer/";

/// A snapshot that is arriving.
#[derive(Default)]
struct Transfer {
    id: u64,
    backup: Vec<u8>,
}

pub fn route(routes: &mut Routes, member: &Arc<Member>) {
    let transfer = Arc::<Mutex<Transfer>>::default();
    routes
        .limit_requests(8 * MIB)
        .unary(peer::INTRODUCE, member, async |member, _| Ok(member.introduction()))
        .unary(peer::APPEND, member, append)
        .unary(peer::REQUEST_VOTE, member, vote)
        .unary(peer::SEND_SNAPSHOT, member, move |member, piece| receive_snapshot(member, transfer.clone(), piece))
        .unary(peer::TAKE_OVER, member, take_over)
        .unary(peer::REACH, member, async |_, request| reach::answer(request).await);
}

impl Member {
    /// A member that has lost its disk has another id, so it can never vote twice or acknowledge entries that it lacks.
    fn addressed(&self, to: Option<Addressee>) -> Result<&Raft, Status> {
        let Addressee { group_id, member, senders_newest_format } = to.unwrap_or_default();
        let raft = self.raft.get().ok_or_else(|| Status::unavailable("it is starting"))?;
        let own_group = self.store.group_id();
        if own_group.is_some() && own_group != group_id {
            return Err(Status::failed_precondition("it is a member of another cluster"));
        }
        if *raft.node_id() != member {
            return Err(Status::not_found("another member, or one with a new disk, has this address"));
        }
        if let Some(format) = self.store.format()
            && Format::newest_of_peer(senders_newest_format) < format.number()
        {
            return Err(Status::failed_precondition(format!("the group has format {format}: use a newer Muster")));
        }
        Ok(raft)
    }
}

fn stopped(error: impl std::fmt::Display) -> Status {
    Status::unavailable(error.to_string())
}

fn invalid(error: anyhow::Error) -> Status {
    Status::invalid_argument(format!("{error:#}"))
}

async fn append(member: Arc<Member>, request: AppendRequest) -> Result<AppendReply, Status> {
    let raft = member.addressed(request.to)?;
    let request = AppendEntriesRequest::<Types> {
        vote: vote_of(request.vote.unwrap_or_default()),
        prev_log_id: request.previous.map(id_of),
        entries: request.entries.into_iter().map(entry_of).collect::<Result<_, _>>().map_err(invalid)?,
        leader_commit: request.committed.map(id_of),
    };
    let mut last = request.prev_log_id;
    require!(request.vote.committed && last.is_none_or(|id| id.index < u64::MAX / 2), "it is not from a leader");
    for Entry { log_id, .. } in &request.entries {
        let follows = Some(*log_id) > last && log_id.index == last.next_index();
        require!(follows && log_id.leader_id <= request.vote.leader_id, "the entries are out of order");
        last = Some(*log_id);
    }
    let reply = AppendReply { lease_ms: Some(time::millis(member.lease.length)), ..AppendReply::default() };
    Ok(match raft.append_entries(request).await.map_err(stopped)? {
        Ok(matched) => AppendReply { matched: matched.map(id_record), ..reply },
        Err(AppendError::Conflict { log_id, .. }) => AppendReply { conflict: Some(id_record(log_id)), ..reply },
        Err(AppendError::HigherVote(vote)) => AppendReply { higher_vote: Some(vote_record(&vote)), ..reply },
    })
}

async fn vote(member: Arc<Member>, request: record::VoteRequest) -> Result<record::VoteReply, Status> {
    let raft = member.addressed(request.to)?;
    let candidacy = VoteRequest {
        vote: vote_of(request.vote.unwrap_or_default()),
        last_log_id: request.last.map(id_of),
        leadership_transfer_from: request.handed_over_by.map(vote_of),
    };
    let answer = if request.is_trial { raft.pre_vote(candidacy).await } else { raft.vote(candidacy).await };
    let answer = answer.map_err(stopped)?;
    Ok(record::VoteReply {
        vote: Some(vote_record(&answer.vote)),
        granted: answer.vote_granted,
        last: answer.last_log_id.map(id_record),
    })
}

async fn receive_snapshot(
    member: Arc<Member>,
    transfer: Arc<Mutex<Transfer>>,
    piece: SnapshotPiece,
) -> Result<SnapshotReply, Status> {
    let raft = member.addressed(piece.to)?;
    check_room(&member, MAX_SNAPSHOT_BYTES.min(piece.offset as usize) + piece.data.len()).await?;
    let (backup, position) = {
        let transfer = &mut *transfer.lock();
        if piece.offset == 0 {
            *transfer = Transfer { id: piece.transfer, backup: Vec::new() };
        }
        let follows = (transfer.id, transfer.backup.len() as u64) == (piece.transfer, piece.offset);
        require!(follows, "another snapshot has taken this one's place");
        require!(transfer.backup.len() < MAX_SNAPSHOT_BYTES, "the snapshot is too large");
        transfer.backup.extend_from_slice(&piece.data);
        let Some(position) = piece.position else { return Ok(SnapshotReply::default()) };
        (std::mem::take(&mut transfer.backup), position_of(position).map_err(invalid)?)
    };
    let vote = vote_of(piece.vote.unwrap_or_default());
    let is_leaders = vote.committed && position.last_log_id.is_some_and(|id| id.leader_id <= vote.leader_id);
    require!(is_leaders, "it is not from a leader");
    let decoding = tokio::task::spawn_blocking(|| backup::decode(backup.into()));
    let contents = decoding.await.map_err(stopped)?.map_err(invalid)?;
    let snapshot = SnapshotOf::<Types, Snapshot> { meta: position, snapshot: Box::new(contents.into_writes().map(Ok)) };
    let answer = raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?;
    tokio::spawn(announce_vote(member.clone(), *raft.node_id()));
    Ok(SnapshotReply { vote: Some(vote_record(&answer.vote)), lease_ms: Some(time::millis(member.lease.length)) })
}

/// Once Raft has a snapshot it waits for room, and would take no smaller one that deletions had made possible.
async fn check_room(member: &Member, bytes: usize) -> Result<(), Status> {
    let directory = member.directory.clone();
    let space = tokio::task::spawn_blocking(move || Space::of(&directory)).await.map_err(stopped)?;
    // The database's pages are at least half full.
    if let Some(Space { free, .. }) = space.ok().filter(|space| !space.has_room(2 * bytes, 0, 1)) {
        let (bytes, free) = (text::size(bytes as u64), text::size(free));
        tracing::error!(
            "this member cannot catch up: a snapshot of {bytes} or more needs twice that, and its disk has {free} free"
        );
        return Err(Status::resource_exhausted("its disk has no room for a snapshot"));
    }
    Ok(())
}

/// Whoever reads that this member has caught up may empty the next, which is safe only once this one votes.
async fn announce_vote(member: Arc<Member>, id: MemberId) {
    const PATIENCE: Duration = Duration::from_secs(600);
    let until_voter = async {
        while !member.voters().contains(&id) {
            tokio::time::sleep(HEARTBEAT).await;
        }
    };
    if tokio::time::timeout(PATIENCE, until_voter).await.is_ok() {
        tracing::info!("caught up from a snapshot, and votes");
    }
}

async fn take_over(member: Arc<Member>, request: record::TakeOverRequest) -> Result<record::TakeOverReply, Status> {
    let raft = member.addressed(request.to)?;
    let leader = vote_of(request.leader.unwrap_or_default());
    let request = TransferLeaderRequest::new(leader, request.successor, request.last.map(id_of));
    raft.handle_transfer_leader(request).await.map_err(stopped)?.map_err(stopped)?;
    Ok(record::TakeOverReply {})
}
