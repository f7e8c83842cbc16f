//! The `Cluster` service.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use muster_common::rpc::{self, Caller, Routes};
use muster_common::{NodeId, Time, require};
use muster_proto::Encoded;
use muster_proto::v1::*;
use tonic::Status;

use crate::blocking::run_blocking;
use crate::nodes::death;
use crate::server::problems;
use crate::store::backup;
use crate::{Gcs, NodeProvider, Scope};

const MAX_REASON_BYTES: usize = 256;

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        .unary(cluster::GET_STATUS, gcs, async |gcs, _| run_blocking(move || gcs.status()).await)
        .unary(cluster::LIST_PROBLEMS, gcs, async |gcs, _| problems::list(gcs).await)
        .unary(cluster::LIST_NODES.pre_encoded(), gcs, list_nodes)
        .unary(cluster::DRAIN_NODE, gcs, drain)
        .unary(cluster::UNDRAIN_NODE, gcs, undrain)
        .unary(cluster::REMOVE_NODE, gcs, remove)
        .unary(cluster::SWITCH_REPORTING, gcs, switch_reporting)
        .unary(cluster::LIST_RAY_WORK, gcs, list_ray_work)
        .unary_by(cluster::EXPLAIN, gcs, explain)
        .stream(cluster::WATCH, gcs, watch)
        .stream(cluster::EXPORT_STORE, gcs, export_store);
}

async fn list_nodes(gcs: Arc<Gcs>, request: ListNodesRequest) -> Result<Encoded<ListNodesReply>, Status> {
    run_blocking(move || gcs.list_nodes(&request).map(|reply| Encoded::new(&reply))).await?
}

async fn explain(gcs: Arc<Gcs>, caller: Caller, request: ExplainRequest) -> Result<Explanation, Status> {
    run_blocking(move || gcs.explain(&caller, &request.id)).await?
}

async fn list_ray_work(gcs: Arc<Gcs>, request: ListRayWorkRequest) -> Result<ListRayWorkReply, Status> {
    const MOST: usize = 10_000;
    let limit = if request.limit == 0 { MOST } else { MOST.min(request.limit as usize) };
    let list = move || gcs.provider.iter().flat_map(|it| it.work(Scope::Waiting, &|_| true, limit)).collect();
    Ok(ListRayWorkReply { work: run_blocking(list).await? })
}

/// The node, and its provider if it is not one of Muster's own.
fn find_node(gcs: &Gcs, reference: &str) -> Result<(NodeId, Option<Arc<dyn NodeProvider>>), Status> {
    let (node, kind) = gcs.core.host.nodes().find(reference).map(|entry| (entry.id, entry.kind))?;
    Ok((node, if kind == NodeKind::Muster { None } else { gcs.provider.clone() }))
}

async fn drain(gcs: Arc<Gcs>, request: DrainNodeRequest) -> Result<Node, Status> {
    let deadline = request.deadline_ms.map_or(Time::NEVER, |ms| Time::now() + Duration::from_millis(ms));
    let (node, provider) = find_node(&gcs, &request.node)?;
    require!(request.reason.len() <= MAX_REASON_BYTES, "a reason can have at most {MAX_REASON_BYTES} bytes");
    match (provider, request.gpu) {
        (Some(_), Some(_)) => return Err(Status::failed_precondition("Ray drains only whole nodes")),
        (Some(provider), None) => provider.drain(node, deadline).await?,
        (None, Some(gpu)) => {
            require!(deadline == Time::NEVER, "a GPU's drain takes no deadline: `muster requeue` what holds it");
            gcs.runs().request(|runs, turn| runs.drain_gpu(node, gpu, Some(request.reason), turn)).await??;
        }
        (None, None) => gcs.runs().request(|runs, turn| runs.drain(node, deadline, &request.reason, turn)).await?,
    }
    gcs.describe_node(&node)
}

async fn undrain(gcs: Arc<Gcs>, request: NodeRef) -> Result<Node, Status> {
    let (node, None) = find_node(&gcs, &request.node)? else {
        return Err(Status::failed_precondition("Ray cannot undo a drain: start another node in its place"));
    };
    match request.gpu {
        Some(gpu) => gcs.runs().request(|runs, turn| runs.drain_gpu(node, gpu, None, turn)).await??,
        None => gcs.runs().request(|runs, turn| runs.undrain(node, turn)).await?,
    }
    gcs.describe_node(&node)
}

async fn remove(gcs: Arc<Gcs>, request: NodeRef) -> Result<Node, Status> {
    let mut dead = gcs.core.host.nodes().find_dead(&request.node);
    gcs.runs().request(|runs, turn| dead.retain(|node| runs.give_up_on(*node, turn))).await?;
    if let Some(node) = dead.first() {
        return gcs.describe_node(node);
    }
    let (node, provider) = find_node(&gcs, &request.node)?;
    let death = death(DeathCause::Removed, "an operator removed it", Time::now());
    match provider {
        Some(provider) => provider.remove(node, death).await?,
        None => gcs.runs().request(|runs, turn| runs.mark_dead(node, death, turn)).await?,
    }
    gcs.describe_node(&node)
}

async fn switch_reporting(gcs: Arc<Gcs>, request: SwitchReportingRequest) -> Result<SwitchReportingReply, Status> {
    if request.mode() == ReportingMode::Unspecified {
        return Err(Status::invalid_argument("the mode must be pull or push"));
    }
    gcs.dispatcher.clone().switch_reporting(request.mode()).await.map(|()| SwitchReportingReply {})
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
    let busy = |_| Status::unavailable("another export is under way; try again when it has ended");
    let turn = gcs.exporting.clone().try_lock_owned().map_err(busy)?;
    Ok(backup::stream(gcs.export().await?).map(move |piece| {
        let _held_until_the_end = &turn;
        let data = piece.map_err(|error| rpc::unavailable(format!("the export is cut short: {error:#}")))?;
        Ok(ExportChunk { data })
    }))
}
