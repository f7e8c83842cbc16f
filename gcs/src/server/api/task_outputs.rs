//! `Runs.ReadTaskOutputs`: one call to each node for a whole page of tasks, merged in the order of the tasks.
//!
//! It has one answer to every difficulty, which is to leave the task off. `Runs.ReadOutput` knows the finer ones.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use futures_util::future::join_all;
use futures_util::{Stream, stream};
use muster_common::rpc::{Caller, Channel, Replies};
use muster_common::task_outputs::in_messages;
use muster_common::{NodeId, require};
use muster_proto::v1::task_output::Piece;
use muster_proto::v1::*;
use tonic::Status;

use super::output::while_alive;
use crate::blocking::look_up;
use crate::server::access::require_owner;
use crate::server::gcs::Gcs;

/// The page ends before the task that would need another.
const MAX_NODES: usize = 64;

struct Merge {
    gcs: Arc<Gcs>,
    /// The tasks that are still to come, each with its node.
    tasks: VecDeque<(u32, NodeId)>,
    /// Of the nodes that have not failed.
    sources: BTreeMap<NodeId, Source>,
}

struct Source {
    channel: Channel,
    replies: Replies<TaskOutputs>,
    unread: VecDeque<TaskOutput>,
}

pub async fn read(
    gcs: Arc<Gcs>,
    caller: Caller,
    ReadTaskOutputsRequest { id, tasks }: ReadTaskOutputsRequest,
) -> Result<impl Stream<Item = Result<TaskOutputs, Status>>, Status> {
    require!(tasks.len() <= MAX_TASKS_READ, "one call reads at most {MAX_TASKS_READ} tasks");
    require!(tasks.is_sorted_by(|a, b| a < b), "the tasks must be in rising order");
    let catalog = gcs.catalog(&caller);
    let run = catalog.fetch(&id).await?;
    require_owner(&caller, &run)?;
    let locations = look_up(move || catalog.locate_results(&run, &tasks)).await??;

    let node_list = gcs.core.host.nodes();
    let (mut tasks, mut by_node) = (VecDeque::new(), BTreeMap::<_, (_, Vec<_>)>::new());
    for (task, location) in locations {
        let node = node_list.live(&location.node).or_else(|| node_list.live_named(&location.node_name).next());
        let Some(node) = node else { continue };
        if by_node.len() == MAX_NODES && !by_node.contains_key(&node.id) {
            break;
        }
        tasks.push_back((task, node.id));
        by_node.entry(node.id).or_insert((node, Vec::new())).1.push(LeaseTask {
            lease_id: location.lease,
            task,
            printed: location.printed,
        });
    }
    let sources = join_all(by_node.into_iter().map(|(id, (node, tasks))| {
        let (gcs, channel) = (&gcs, gcs.dispatcher.borrow_channel(node));
        async move {
            let request = ReadLeaseOutputsRequest { node_id: id.bytes(), tasks };
            let replies = while_alive(gcs, id, channel.stream(raylet::READ_LEASE_OUTPUTS, &request)).await.ok()?;
            Some((id, Source { channel, replies, unread: VecDeque::new() }))
        }
    }));
    let sources = sources.await.into_iter().flatten().collect();
    let pieces =
        stream::unfold(Merge { gcs, tasks, sources }, |mut merge| async { Some((merge.next().await?, merge)) });
    Ok(in_messages(pieces))
}

impl Merge {
    async fn next(&mut self) -> Option<TaskOutput> {
        let Some(&(task, node)) = self.tasks.front() else {
            for (node, source) in std::mem::take(&mut self.sources) {
                self.gcs.dispatcher.return_channel(node, source.channel);
            }
            return None;
        };
        let piece = self.next_of(node).await.filter(|piece| piece.task == task).and_then(|piece| piece.piece);
        if piece.is_none() {
            self.sources.remove(&node);
        }
        let piece = piece.unwrap_or(Piece::IsWhole(false));
        if matches!(piece, Piece::IsWhole(_)) {
            self.tasks.pop_front();
        }
        Some(TaskOutput { task, piece: Some(piece) })
    }

    async fn next_of(&mut self, node: NodeId) -> Option<TaskOutput> {
        let source = self.sources.get_mut(&node)?;
        if source.unread.is_empty() {
            source.unread = while_alive(&self.gcs, node, source.replies.next()).await.ok()??.pieces.into();
        }
        source.unread.pop_front()
    }
}
