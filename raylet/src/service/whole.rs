//! All that a raylet's port serves: the leases, commands' input and output, and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use muster_common::metrics::Scrape;
use muster_common::rpc::Routes;
use muster_common::task_outputs::in_messages;
use muster_proto::v1::held_lease::State;
use muster_proto::v1::task_output::Piece;
use muster_proto::v1::*;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::Service;
use crate::commands::Commands;

/// Each takes a trip to the disk, and a few descriptors.
const OPENED_AHEAD: usize = 32;

pub struct WholeService {
    pub leases: Arc<Service>,
    commands: Arc<Commands>,
}

impl WholeService {
    pub fn new(leases: Arc<Service>, commands: Arc<Commands>) -> Arc<Self> {
        Arc::new(Self { leases, commands })
    }

    pub fn routes(self: &Arc<Self>) -> Routes {
        let mut routes = Routes::default();
        routes.stream(raylet::READ_LEASE_OUTPUT, self, read_output).unary(raylet::WRITE_LEASE_INPUT, self, write_input);
        routes.stream(raylet::READ_LEASE_OUTPUTS, self, read_outputs).unary(raylet::SIGNAL_LEASES, self, signal);
        self.leases.add_routes(&mut routes);
        let service = self.clone();
        routes
            .http(axum::Router::new().route("/metrics", axum::routing::get(async move || service.scrape())))
            .standard_services();
        routes
    }

    fn scrape(&self) -> Scrape {
        let Service { node, report_requests, .. } = &*self.leases;
        let mut scrape = Scrape::of_this_process();
        scrape.counter("muster_raylet_report_requests", "Polls answered", report_requests.load(Relaxed));
        scrape.counter("muster_raylet_tasks", "Tasks of arrays that have ended", node.tasks_ended.load(Relaxed));
        let leases = [("reserved", State::Reserved), ("running", State::Running), ("ended", State::Ended)];
        let leases = leases.into_iter().map(|(word, state)| (word, node.ledger().count(state) as f64));
        scrape.gauges("muster_raylet_leases", "Leases, by state", "state", leases);
        let (logs, bytes) = self.commands.launcher.outputs.size();
        scrape.gauge("muster_raylet_outputs", "Leases whose output is kept", logs as f64);
        scrape.gauge("muster_raylet_output_bytes", "Output kept on disk", bytes as f64);
        scrape
    }
}

async fn write_input(service: Arc<WholeService>, request: WriteLeaseInputRequest) -> Result<WriteInputReply, Status> {
    let node = service.leases.addressed(&request.node_id)?;
    let input = request.input.unwrap_or_default();
    match crate::shim::input::write(request.lease_id, &input).await {
        Ok(reply) => Ok(reply),
        Err(_) if node.ledger().state_of(request.lease_id) == Some(State::Ended) => {
            Ok(WriteInputReply { taken: input.offset, closed: true })
        }
        Err(_) => Err(Status::failed_precondition("the command is not running")),
    }
}

async fn signal(service: Arc<WholeService>, request: SignalLeasesRequest) -> Result<SignalRunReply, Status> {
    let ledger = service.leases.addressed(&request.node_id)?.ledger();
    let running = request.lease_ids.into_iter().filter(|lease| ledger.state_of(*lease) == Some(State::Running));
    Ok(SignalRunReply { commands: running.map(|lease| service.commands.signal(lease, request.signal)).count() as u64 })
}

async fn read_output(
    service: Arc<WholeService>,
    request: ReadLeaseOutputRequest,
) -> Result<impl Stream<Item = Result<OutputChunk, Status>>, Status> {
    let node = service.leases.addressed(&request.node_id)?;
    let lease = request.lease_id;
    let cursor = request.cursor.unwrap_or_default();
    // A client can hear of the start a moment before this node does.
    node.until(|ledger| !cursor.follow || ledger.state_of(lease) != Some(State::Reserved)).await;
    let missing =
        || Status::data_loss("the node does not have the output: newer output took its place, or it was deleted");
    let outputs = &service.commands.launcher.outputs;
    let (open, is_held) = {
        let ledger = node.ledger();
        if let Some(task) = request.task.filter(|task| ledger.has_not_started(lease, *task)) {
            return Err(Status::failed_precondition(format!("task {task} has not started")));
        }
        (outputs.get(lease, request.task), ledger.state_of(lease).is_some())
    };
    let was_cut_short = open.is_none() && !is_held && outputs.was_cut_short(lease);
    let log = match open {
        Some(log) => Some(log),
        None => outputs.load(lease, request.task).await.ok(),
    };
    let warning = match log.as_ref().map_or(0, |log| log.printed()) {
        _ if was_cut_short => Some("its raylet was away when it ended, and missed its last output"),
        kept if kept < request.printed => {
            Some("the node has lost some of it, as by a power cut or a cleaner of old files")
        }
        _ => None,
    };
    let warning = warning.map(|warning| Err(Status::data_loss(warning)));
    match log {
        Some(log) => Ok(outputs.read(log, cursor).chain(stream::iter(warning)).left_stream()),
        // It was never started.
        None if is_held && request.printed == 0 => Ok(stream::empty().right_stream()),
        None => Err(missing()),
    }
}

async fn read_outputs(
    service: Arc<WholeService>,
    ReadLeaseOutputsRequest { node_id, tasks }: ReadLeaseOutputsRequest,
) -> Result<impl Stream<Item = Result<TaskOutputs, Status>>, Status> {
    service.leases.addressed(&node_id)?;
    let open = move |LeaseTask { lease_id, task, printed }| {
        // The last bytes of a task that has just ended may still be on their way to the disk.
        let cursor = Some(OutputCursor { follow: true, ..OutputCursor::default() });
        let request = ReadLeaseOutputRequest { node_id: node_id.clone(), lease_id, cursor, task: Some(task), printed };
        // In a task of its own, since one that is not polled could keep the disk from the one that is being read.
        let opened = AbortOnDropHandle::new(tokio::spawn(read_output(service.clone(), request)));
        let opened = opened.map(|opened| opened.unwrap_or_else(|_| Err(Status::cancelled("the raylet is stopping"))));
        opened.map(move |opened| pieces_of(task, stream::once(async { opened }).try_flatten()))
    };
    let pieces = stream::iter(tasks).map(open).buffered(OPENED_AHEAD).flatten();
    Ok(in_messages(pieces))
}

/// The chunks up to the first failure, and a last piece that says whether there was one.
fn pieces_of(
    task: u32,
    chunks: impl Stream<Item = Result<OutputChunk, Status>> + Send + 'static,
) -> impl Stream<Item = TaskOutput> {
    let pieces = stream::unfold(Some(chunks.boxed()), async |chunks| {
        let mut chunks = chunks?;
        Some(match chunks.next().await {
            Some(Ok(chunk)) => (Piece::Chunk(chunk), Some(chunks)),
            end => (Piece::IsWhole(end.is_none()), None),
        })
    });
    pieces.map(move |piece| TaskOutput { task, piece: Some(piece) })
}
