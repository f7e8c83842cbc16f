//! `RaySyncer`: the inbound half of each raylet's stream.

use std::sync::Arc;

use http::HeaderValue;
use http::header::CONTENT_TYPE;
use muster_common::Resources;
use muster_common::rpc::{self, Requests, Routes};
use muster_gcs::nodes::reports::Report;
use muster_proto::ray::syncer::{
    MessageType, RaySyncMessage, RaySyncMessageBatch, ResourceViewSyncMessage, ray_syncer,
};
use prost::Message;
use tonic::Status;
use tonic::body::Body;

use crate::ids::NodeId;
use crate::server::Ray;
use crate::state::REGISTRATION_VERSION;
use crate::syncer::Framing;

/// The id under which raylets know the GCS.
const GCS_ID: &str = "00000000000000000000000000000000000000000000000000000000";

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    let ray = ray.clone();
    routes.raw(ray_syncer::START_SYNC.path, move |request| {
        let node = request.headers().get("node_id").and_then(|id| NodeId::from_hex(id.to_str().ok()?).ok());
        let Some(node) = node else {
            return Status::invalid_argument("the header node_id must hold a node's id in hex").into_http();
        };
        let outbound = ray.syncer.open(node);
        let inbound = rpc::requests(request.into_body(), ray.config.largest_message);
        tokio::spawn(listen(ray.clone(), node, outbound.number, inbound));
        let mut response = http::Response::new(Body::new(outbound));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        response.headers_mut().insert("node_id", HeaderValue::from_static(GCS_ID));
        response
    });
}

async fn listen(ray: Arc<Ray>, node: NodeId, stream: u64, mut batches: Requests<RaySyncMessageBatch>) {
    let framing = Framing::of(ray.config.release);
    while let Ok(Some(received)) = batches.next_encoded().await
        && let Ok(messages) = framing.read(received)
        && ray.syncer.on_heard(&node, stream)
    {
        for message in messages {
            receive(&ray, node, message);
        }
    }
    if ray.syncer.close(node, stream) && !ray.config.health.rule.is_exact() {
        // This alone kills nothing, but it is the first sign of a crash.
        ray.core.poller.poke(node);
    }
}

/// A raylet that reconnects also sends what it knows of the others, some of whom may be dead. Those messages are
/// dropped, as are any that cannot be read.
fn receive(ray: &Ray, sender: NodeId, message: RaySyncMessage) {
    let Ok(origin) = NodeId::parse(&message.node_id) else { return };
    let is_alive = || ray.core.host.nodes().get(&origin).map_or(origin == sender, |entry| entry.death.is_none());
    if !ray.syncer.is_news(origin, &message) || !is_alive() {
        return;
    }
    let is_urgent = match MessageType::try_from(message.message_type) {
        Ok(MessageType::Commands) => false,
        Ok(MessageType::ResourceView) => {
            let Ok(view) = ResourceViewSyncMessage::decode(message.sync_message.clone()) else { return };
            record(ray, origin, message.version, view)
        }
        Err(_) => return,
    };
    ray.syncer.relay(origin, message, is_urgent);
}

/// Returns whether other nodes are waiting on the change: tasks for a bundle wait until it is in its node's totals.
fn record(ray: &Ray, node: NodeId, version: i64, view: ResourceViewSyncMessage) -> bool {
    let report = Arc::new(Report {
        version: REGISTRATION_VERSION + 1 + version as u64,
        total: Resources::nearest(view.resources_total),
        available: Resources::nearest(view.resources_available),
        labels: view.labels,
        ..Report::default()
    });
    let Some(previous) = ray.core.reports.offer(&node, &report) else { return false };
    let is_reshaped =
        previous.version > REGISTRATION_VERSION && (previous.total != report.total || previous.labels != report.labels);
    let drain = view.is_draining.then_some(view.draining_deadline_timestamp_ms);
    let began_draining = view.is_draining && !ray.syncer.view_of(node).is_some_and(|old| old.is_draining);
    ray.machine.on_event(|state, turn| state.on_view(node, report, drain, turn));
    is_reshaped || began_draining
}
