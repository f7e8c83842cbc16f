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
use crate::syncer::{Change, Framing};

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
    if ray.syncer.change(|relay, _| relay.close(node, stream)) && !ray.config.health.rule.is_exact() {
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
    match MessageType::try_from(message.message_type) {
        Ok(MessageType::Commands) => ray.syncer.change(|relay, now| relay.on_message(origin, message, None, now)),
        Ok(MessageType::ResourceView) => receive_view(ray, origin, message),
        Err(_) => {}
    }
}

fn receive_view(ray: &Ray, node: NodeId, message: RaySyncMessage) {
    let Ok(view) = ResourceViewSyncMessage::decode(message.sync_message.clone()) else { return };
    let report = Arc::new(Report {
        version: REGISTRATION_VERSION + 1 + message.version as u64,
        total: Resources::nearest(view.resources_total),
        available: Resources::nearest(view.resources_available),
        labels: view.labels,
        ..Report::default()
    });
    let previous = ray.core.reports.offer(&node, &report);
    let began_draining = view.is_draining && !ray.syncer.view_of(node).is_some_and(|old| old.is_draining);
    if previous.is_some() {
        let drain = view.is_draining.then_some(view.draining_deadline_timestamp_ms);
        ray.machine.on_event(|state, turn| state.on_view(node, report.clone(), drain, turn));
    }
    let change = previous.as_deref().map(|before| Change { before, after: &report, began_draining });
    ray.syncer.change(|relay, now| relay.on_message(node, message, change, now));
}
