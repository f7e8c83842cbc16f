//! Raft's calls to another member. Heartbeats, entries and snapshots each get a connection of their own, so none waits
//! behind another.

use std::future::Future;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, Stream, StreamExt, TryStreamExt};
use muster_common::rpc::Channel;
use muster_common::{Address, Invalid, Time};
use muster_proto::Method;
use muster_proto::store::{self as record, Addressee, AppendReply, AppendRequest, MemberRecord, SnapshotPiece, peer};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, stream_append_sequential};
use openraft::raft::*;
use openraft::type_config::alias::SnapshotOf;
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use prost::Message;
use tonic::Code;

use super::log::MAX_ENTRY_BYTES;
use super::member::Member;
use super::types::*;
use crate::budget::MIB;
use crate::store::{Format, Snapshot, backup};

/// Missing it drops the connection, which after a partition is quicker than waiting for TCP.
const DEADLINE: Duration = Duration::from_secs(1);
/// Each deadline also allows for this many: to connect, for TLS, for the call, and one to spare.
const ROUND_TRIPS: u32 = 4;
/// For a call that waits for the other's disk.
const DISK_DEADLINE: Duration = Duration::from_secs(5);
/// What a call is expected to carry in a second, at most and at least. Its deadline grows by the time that this takes.
const FASTEST_PACE: f64 = MIB as f64;
const SLOWEST_PACE: f64 = 4096.0;
/// Raft gives the call up sooner, when it begins the next election.
const VOTE_DEADLINE: Duration = Duration::from_secs(30);
const INSTALL_DEADLINE: Duration = Duration::from_secs(600);
/// Or a member without room would be sent one snapshot after another.
const NO_ROOM_PAUSE: Duration = Duration::from_secs(3);
const COMMIT_NOTICE_DELAY: Duration = Duration::from_millis(2);

pub struct Network(pub Arc<Member>);

pub struct Link {
    own: Arc<Member>,
    channel: Result<Channel, Invalid>,
    member: MemberId,
    /// In bytes a second.
    pace: f64,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, member: MemberId, record: &MemberRecord) -> Link {
        let channel = record.address.parse::<Address>().map(|address| self.0.dialer.channel(address));
        Link { own: self.0.clone(), channel, member, pace: FASTEST_PACE }
    }
}

impl Link {
    fn addressee(&self) -> Option<Addressee> {
        let senders_newest_format = Some(Format::NEWEST.number());
        Some(Addressee { group_id: self.own.group_id(), member: self.member, senders_newest_format })
    }

    /// Raft purges no entry that is on its way to a member, and lets go only when the call fails.
    fn check_log_moves(&self) -> Result<(), Unreachable<Types>> {
        if self.own.heard.lock().is_log_stuck(self.member, Time::now()) {
            return Err(Unreachable::from_string("its disk hangs or fails"));
        }
        Ok(())
    }

    /// Likewise, for a member that takes entries more slowly than they are made.
    fn check_keeps_up(&self, next_index: u64) -> Result<(), Unreachable<Types>> {
        if self.own.log.excess(Duration::MAX, MAX_ENTRY_BYTES).is_some_and(|last| next_index <= last) {
            return Err(Unreachable::from_string("it is too far behind"));
        }
        Ok(())
    }

    async fn call<In: Message, Out: Message + Default>(
        &mut self,
        deadline: Duration,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Out, Unreachable<Types>> {
        let channel = self.channel.as_ref().map_err(Unreachable::from_string)?;
        let (bytes, began) = (request.encoded_len() as f64, Instant::now());
        let round_trip = self.own.heard.lock().round_trip(self.member);
        let deadline = deadline + ROUND_TRIPS * round_trip + Duration::from_secs_f64(bytes / self.pace);
        let reply = channel.call_within(deadline, method, request).await;
        // Only a large call tells of the link. Whether it made its deadline or not, the next such gets twice its time.
        if bytes >= 8.0 * SLOWEST_PACE && (reply.is_ok() || began.elapsed() >= deadline) {
            self.pace = (bytes / began.elapsed().as_secs_f64() / 2.0).clamp(SLOWEST_PACE, FASTEST_PACE);
        }
        if reply.as_ref().is_err_and(|status| status.code() == Code::ResourceExhausted) {
            tokio::time::sleep(NO_ROOM_PAUSE).await;
        }
        reply.map_err(|status| {
            if matches!(status.code(), Code::NotFound | Code::FailedPrecondition) {
                // Its name may be about to lead to the right member.
                channel.disconnect();
            }
            Unreachable::from_string(status.message())
        })
    }

    async fn ask_for_vote(
        &mut self,
        request: VoteRequest<Types>,
        is_trial: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let request = record::VoteRequest {
            to: self.addressee(),
            vote: Some(vote_record(&request.vote)),
            last: request.last_log_id.map(id_record),
            handed_over_by: request.leadership_transfer_from.as_ref().map(vote_record),
            is_trial,
        };
        let reply = self.call(VOTE_DEADLINE, peer::REQUEST_VOTE, &request).await?;
        Ok(VoteResponse::new(vote_of(reply.vote.unwrap_or_default()), reply.last.map(id_of), reply.granted))
    }

    async fn send_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, Snapshot>,
    ) -> Result<Vote, Unreachable<Types>> {
        self.check_log_moves()?;
        let _entries_are_kept = self.own.sending_snapshot.clone().read_owned().await;
        let (to, transfer) = (self.addressee(), fastrand::u64(..));
        let mut piece = SnapshotPiece { to, vote: Some(vote_record(&vote)), transfer, ..SnapshotPiece::default() };
        // An empty piece first, so that the store is not read for a member that is away.
        self.call(DEADLINE, peer::SEND_SNAPSHOT, &piece).await?;

        let mut pieces = pin!(backup::stream(snapshot.snapshot));
        while let Some(data) = pieces.try_next().await.map_err(Unreachable::from_string)? {
            self.check_log_moves()?;
            piece.data = data;
            self.call(DISK_DEADLINE, peer::SEND_SNAPSHOT, &piece).await?;
            piece.offset += piece.data.len() as u64;
        }
        piece.data = Bytes::new();
        piece.position = Some(position_record(&snapshot.meta));
        let reply = self.call(INSTALL_DEADLINE, peer::SEND_SNAPSHOT, &piece).await?;
        let its_vote = vote_of(reply.vote.unwrap_or_default());
        if its_vote == vote {
            self.own.lease.note_promise(self.member, reply.lease_ms);
        }
        Ok(its_vote)
    }
}

/// Raft follows each commit with a request that only tells of it. Under load the next entries are a moment behind and
/// tell of it too, so leaving that request out halves the calls.
fn without_superseded(
    requests: impl Stream<Item = AppendEntriesRequest<Types>> + Unpin,
) -> impl Stream<Item = AppendEntriesRequest<Types>> {
    stream::unfold(requests.fuse(), async |mut requests| {
        let mut request = requests.next().await?;
        if request.entries.is_empty()
            && let Ok(Some(next)) = tokio::time::timeout(COMMIT_NOTICE_DELAY, requests.next()).await
        {
            request = next;
        }
        Some((request, requests))
    })
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Snapshot;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        if let Some(first) = request.entries.first() {
            self.check_log_moves()?;
            self.check_keeps_up(first.log_id.index)?;
        }
        let deadline = if request.entries.is_empty() { DEADLINE } else { DISK_DEADLINE };
        let request = AppendRequest {
            to: self.addressee(),
            vote: Some(vote_record(&request.vote)),
            previous: request.prev_log_id.map(id_record),
            entries: request.entries.iter().map(entry_record).collect(),
            committed: request.leader_commit.map(id_record),
        };
        let reply = self.call(deadline, peer::APPEND, &request).await?;
        if reply.higher_vote.is_none() {
            self.own.lease.note_promise(self.member, reply.lease_ms);
        }
        Ok(match reply {
            AppendReply { higher_vote: Some(vote), .. } => Err(AppendError::HigherVote(vote_of(vote))),
            AppendReply { conflict: Some(id), .. } => Err(AppendError::Conflict { log_id: id_of(id), hint: None }),
            AppendReply { matched, .. } => Ok(matched.map(id_of)),
        })
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        option: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Result<AppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        stream_append_sequential(self, without_superseded(requests).boxed(), option)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(request, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, Snapshot>,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            sent = self.send_snapshot(vote, snapshot) => Ok(SnapshotResponse::new(sent?)),
            closed = cancelled => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = record::TakeOverRequest {
            to: self.addressee(),
            leader: Some(vote_record(request.from_leader())),
            successor: *request.to_node_id(),
            last: request.last_log_id().copied().map(id_record),
        };
        self.call(DEADLINE, peer::TAKE_OVER, &request).await?;
        Ok(Ok(()))
    }
}
