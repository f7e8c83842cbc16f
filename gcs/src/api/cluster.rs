//! The `Cluster` service.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use muster_common::rpc::Routes;
use muster_common::{NodeId, Time, text, time};
use muster_proto::v1::*;
use tonic::{Code, Status};

use super::{Gcs, Guest};
use crate::budget::MIB;
use crate::store::backup;

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        .unary(cluster::GET_STATUS, gcs, async |gcs, _| Ok(gcs.status()))
        .unary(cluster::LIST_NODES, gcs, async |gcs, _| Ok(gcs.list_nodes()))
        .unary(cluster::DRAIN_NODE, gcs, drain)
        .unary(cluster::UNDRAIN_NODE, gcs, undrain)
        .unary(cluster::REMOVE_NODE, gcs, remove)
        .unary(cluster::SWITCH_REPORTING, gcs, switch_reporting)
        .unary(cluster::EXPLAIN, gcs, async |gcs, request| gcs.explain(&request.id))
        .stream(cluster::WATCH, gcs, watch)
        .stream(cluster::EXPORT_STORE, gcs, export_store);
}

impl Gcs {
    pub(crate) fn list_nodes(&self) -> ListNodesReply {
        // Read first: a change between the two is then replayed, not missed.
        let revision = self.core.events.revision();
        let membership = self.core.membership.lock();
        // A live node has a report from the moment that its joining is durable.
        let members = membership.all().map(|member| (member, self.core.reports.get(&member.id)));
        let known = members.filter(|(member, latest)| member.death.is_some() || latest.is_some());
        let mut nodes = Vec::from_iter(known.map(|(member, latest)| member.describe_with(latest)));
        drop(membership);
        nodes.sort_by(|a, b| {
            (a.death.is_some(), &a.name, a.joined_at_ms).cmp(&(b.death.is_some(), &b.name, b.joined_at_ms))
        });
        ListNodesReply { nodes, revision }
    }

    pub(crate) fn explain(&self, reference: &str) -> Result<Explanation, Status> {
        let of_run =
            self.raylets.owner.read(|runs, membership| runs.find(reference).map(|run| runs.explain(run, membership)));
        let mut found = self.guest.as_ref().map(|guest| guest.explain(reference)).unwrap_or_default();
        let shown = text::excerpt(reference);
        match of_run {
            Ok(explanation) => found.push(explanation),
            Err(status) if status.code() != Code::NotFound || self.guest.is_none() => return Err(status),
            Err(_) => {}
        }
        match &found[..] {
            [] => Err(Status::not_found(format!("there is no run, actor or placement group {shown}"))),
            [only] => Ok(Explanation { report_age_ms: time::millis(self.core.reports.oldest()), ..only.clone() }),
            [a, b, ..] => {
                Err(Status::invalid_argument(format!("{shown} is ambiguous: it matches both {} and {}", a.id, b.id)))
            }
        }
    }

    /// Why the first few things that wait do so.
    pub(crate) fn explain_waiting(&self, limit: usize) -> Vec<Explanation> {
        let mut ids =
            self.raylets.owner.read(|runs, _| Vec::from_iter(runs.waiting().take(limit).map(|id| id.to_string())));
        ids.extend(self.guest.iter().flat_map(|guest| guest.waiting(limit)));
        ids.iter().filter_map(|id| self.explain(id).ok()).collect()
    }

    /// The node, and its owner if it is not one of Muster's own.
    fn find_node(&self, reference: &str) -> Result<(NodeId, Option<Arc<dyn Guest>>), Status> {
        let (node, kind) = self.core.membership.lock().find(reference).map(|member| (member.id, member.kind))?;
        Ok((node, self.guest.clone().filter(|_| kind != NodeKind::Muster)))
    }

    fn describe_node(&self, node: &NodeId) -> Result<Node, Status> {
        let described =
            self.core.membership.lock().get(node).map(|member| member.describe_with(self.core.reports.get(node)));
        described.ok_or_else(|| Status::not_found("the node is gone"))
    }
}

async fn drain(gcs: Arc<Gcs>, request: DrainNodeRequest) -> Result<Node, Status> {
    let deadline = request.deadline_ms.map_or(Time::NEVER, |ms| Time::now() + Duration::from_millis(ms));
    let (node, guest) = gcs.find_node(&request.node)?;
    match guest {
        Some(guest) => guest.drain(node, deadline).await?,
        None => gcs.raylets.owner.commit(|runs, turn| runs.drain(node, Some(deadline), turn)).await?,
    }
    gcs.describe_node(&node)
}

async fn undrain(gcs: Arc<Gcs>, request: NodeRef) -> Result<Node, Status> {
    let (node, None) = gcs.find_node(&request.node)? else {
        return Err(Status::failed_precondition("Ray cannot undo a drain: start another node in its place"));
    };
    gcs.raylets.owner.commit(|runs, turn| runs.drain(node, None, turn)).await?;
    gcs.describe_node(&node)
}

async fn remove(gcs: Arc<Gcs>, request: NodeRef) -> Result<Node, Status> {
    let (node, guest) = gcs.find_node(&request.node)?;
    let death = crate::membership::death(DeathCause::Removed, "an operator removed it", Time::now());
    match guest {
        Some(guest) => guest.remove(node).await?,
        None => gcs.raylets.owner.commit(|runs, turn| runs.bury(node, death, turn)).await?,
    }
    gcs.describe_node(&node)
}

async fn switch_reporting(gcs: Arc<Gcs>, request: SwitchReportingRequest) -> Result<SwitchReportingReply, Status> {
    if request.mode() == ReportingMode::Unspecified {
        return Err(Status::invalid_argument("the mode must be pull or push"));
    }
    gcs.raylets.clone().switch_reporting(request.mode()).await.map(|()| SwitchReportingReply {})
}

async fn watch(gcs: Arc<Gcs>, request: WatchRequest) -> Result<impl Stream<Item = Result<Event, Status>>, Status> {
    let events = gcs.core.events.clone();
    let after = request.after_revision.unwrap_or_else(|| events.revision());
    Ok(events.watch(after))
}

async fn export_store(
    gcs: Arc<Gcs>,
    _: ExportStoreRequest,
) -> Result<impl Stream<Item = Result<ExportChunk, Status>>, Status> {
    // An export holds a copy of the whole store until it has been read.
    let busy = |_| Status::unavailable("another export is under way; try again when it has ended");
    let turn = gcs.exporting.clone().try_lock_owned().map_err(busy)?;
    let pieces = backup::encode(gcs.core.journal.export().await?);
    let chunks = pieces.flat_map(move |mut piece| {
        let _held_until_the_end = &turn;
        std::iter::from_fn(move || {
            (!piece.is_empty()).then(|| Ok(ExportChunk { data: piece.split_to(piece.len().min(MIB)) }))
        })
    });
    Ok(stream::iter(chunks))
}
