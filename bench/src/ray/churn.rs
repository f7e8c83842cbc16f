//! Nodes come and go and logs pour in, while subscribers have stopped reading.

use anyhow::ensure;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use muster_common::NodeId;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{
    control_plane_pub_sub_gcs_service as control, node_info_gcs_service as nodes,
    observability_pub_sub_service as logs, *,
};
use prost::{Message, encoding};
use tokio::task::JoinSet;

use super::raylet::{Machine, healthy_routes, listen, node_info, register, subscription};
use super::{Trial, accepted};
use crate::report::Target;

const NODES: usize = 5000;
const SUBSCRIBERS: usize = 100;
const LOG_BYTES: usize = 256 << 20;
const BATCH_BYTES: usize = 16 << 10;

pub async fn run(mut trial: Trial<'_>) -> anyhow::Result<()> {
    let server = trial.start(false).await?;
    let mut tasks = JoinSet::new();
    let channel = server.connect();
    let subscribers = [(); SUBSCRIBERS].map(|()| NodeId::random().bytes());
    for id in &subscribers {
        let subscribe = |channel| subscription(id.clone(), channel, Bytes::new());
        channel
            .call(control::GCS_SUBSCRIBER_COMMAND_BATCH, &subscribe(ChannelType::GcsNodeAddressAndLivenessChannel))
            .await?;
        channel.call(logs::GCS_SUBSCRIBER_COMMAND_BATCH, &subscribe(ChannelType::RayLogChannel)).await?;
    }

    let port = listen(healthy_routes(), &server.token, &mut tasks).await?;
    let come_and_go = async |_| {
        let id = NodeId::random();
        let mut node = Machine::PLAIN.node(id);
        node.port = port;
        register(&channel, node_info(&node)).await?;
        let death = NodeDeathInfo {
            reason: node_death_info::Reason::ExpectedTermination.into(),
            reason_message: "received SIGTERM".into(),
        };
        accepted(
            channel
                .call(
                    nodes::UNREGISTER_NODE,
                    &UnregisterNodeRequest { node_id: id.bytes(), node_death_info: Some(death) },
                )
                .await?
                .status,
        )
    };
    stream::iter(0..NODES).map(come_and_go).buffer_unordered(32).try_collect::<()>().await?;

    let mut batch = Vec::new();
    // Field 5 of a `LogBatch` is its lines.
    encoding::string::encode_repeated(5, &vec!["x".repeat(125); BATCH_BYTES / 128], &mut batch);
    let log = PubMessage {
        channel_type: ChannelType::RayLogChannel.into(),
        inner_message: Some(InnerMessage::LogBatchMessage(batch.into())),
        ..Default::default()
    };
    let request = GcsPublishRequest { pub_messages: vec![log.encode_to_vec().into()] };
    let publish = async |_| accepted(channel.call(logs::GCS_PUBLISH, &request).await?.status);
    stream::iter(0..LOG_BYTES / BATCH_BYTES).map(publish).buffer_unordered(8).try_collect::<()>().await?;
    let load = format!("{NODES} nodes come and go, then 256 MiB of logs");
    trial.add(&load, "memory at the end, MiB", server.resident_mib()?, Target::TimesLower(4.0));

    // A subscriber that wakes up has missed no node's coming or going.
    let mut poll = GcsSubscriberPollRequest {
        subscriber_id: subscribers[0].clone(),
        publisher_id: NodeId::NIL.bytes(),
        ..Default::default()
    };
    let mut heard = 0;
    while heard < 2 * NODES {
        let reply =
            channel.call_within(std::time::Duration::from_secs(10), control::GCS_SUBSCRIBER_POLL, &poll).await?;
        heard += reply.pub_messages.len();
        let last = reply.pub_messages.last().cloned().map(PubMessage::decode).transpose()?;
        poll.publisher_id = reply.publisher_id;
        poll.max_processed_sequence_id = last.unwrap_or_default().sequence_id;
    }
    ensure!(heard == 2 * NODES, "a subscriber heard of {heard} changes");
    Ok(())
}
