//! Simulated Ray raylets, which do on the wire what stock ones do: each has its own port, registers, subscribes to
//! nodes, jobs and workers, answers health checks and `GetResourceLoad`, and keeps a sync stream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use muster_common::id::Id;
use muster_common::rpc::{self, Channel, Listener, Routes, TokenAuthenticator};
use muster_common::{NodeId, Token};
use muster_proto::Method;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::syncer::{RaySyncMessage, RaySyncMessageBatch, ResourceViewSyncMessage, ray_syncer};
use muster_proto::ray::{control_plane_pub_sub_gcs_service as pubsub, node_info_gcs_service as nodes, *};
use parking_lot::Mutex;
use prost::Message;
use tokio::task::JoinSet;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::accepted;
use super::view_checker::{ViewChecker, index_of};
use crate::server::Server;

const JOINING_AT_ONCE: usize = 32;
/// The node that starts the GCS. Where it registers, it is no part of the fleet, and sends no views.
pub const HEAD: NodeId = Id([0xee; 28]);

pub struct Raylet {
    index: usize,
    pub id: NodeId,
    sync: h2::SendStream<Bytes>,
    tasks: JoinSet<anyhow::Result<()>>,
}

pub struct Fleet {
    pub raylets: Vec<Raylet>,
    pub checker: Arc<Mutex<ViewChecker>>,
    channel: Channel,
}

impl Fleet {
    /// `serve` may give each raylet more methods.
    pub async fn join(gcs: &Server, size: usize, serve: impl Fn(&mut Routes, NodeId)) -> anyhow::Result<Self> {
        let checker = Arc::new(Mutex::new(ViewChecker::new(size)));
        let joins = stream::iter(0..size).map(|index| Raylet::join(gcs, index, &checker, &serve));
        let mut fleet = Self {
            raylets: joins.buffer_unordered(JOINING_AT_ONCE).try_collect().await?,
            checker: checker.clone(),
            channel: gcs.connect(),
        };
        fleet.until_in_step().await?;
        Ok(fleet)
    }

    /// Until every node knows of every other, and holds its last view. Fails if any node has died.
    pub async fn until_in_step(&mut self) -> anyhow::Result<()> {
        crate::until("every node holds every other's last view", async || {
            if let Some(ended) = self.raylets.iter_mut().find_map(|raylet| raylet.tasks.try_join_next()) {
                ended??;
            }
            Ok(self.checker.lock().are_in_step())
        })
        .await?;
        let request = CheckAliveRequest { node_ids: self.raylets.iter().map(|raylet| raylet.id.bytes()).collect() };
        ensure!(
            self.channel.call(nodes::CHECK_ALIVE, &request).await?.raylet_alive == vec![true; self.raylets.len()],
            "a node was declared dead"
        );
        Ok(())
    }
}

impl Raylet {
    async fn join(
        gcs: &Server,
        index: usize,
        checker: &Arc<Mutex<ViewChecker>>,
        serve: impl Fn(&mut Routes, NodeId),
    ) -> anyhow::Result<Self> {
        let mut id = NodeId::random();
        let channel = gcs.connect();
        let mut tasks = JoinSet::new();
        id.0[..4].copy_from_slice(&(index as u32).to_le_bytes());
        let mut routes = raylet_routes(id);
        serve(&mut routes, id);
        let port = listen(routes, &gcs.token, &mut tasks).await?;

        channel.call(nodes::GET_CLUSTER_ID, &GetClusterIdRequest {}).await?;
        channel.call(internal_kv_gcs_service::GET_INTERNAL_CONFIG, &GetInternalConfigRequest {}).await?;
        register(&channel, id, port).await?;

        let learn = {
            let checker = checker.clone();
            move |brief: &Bytes| {
                let other = GcsNodeAddressAndLiveness::decode(brief.clone())?.node_id;
                if other != HEAD.bytes() {
                    checker.lock().known[index][index_of(&other)?] = true;
                }
                Ok(())
            }
        };
        for channel_type in [
            ChannelType::GcsNodeAddressAndLivenessChannel,
            ChannelType::GcsJobChannel,
            ChannelType::GcsWorkerDeltaChannel,
        ] {
            channel
                .call(pubsub::GCS_SUBSCRIBER_COMMAND_BATCH, &subscription(id.bytes(), channel_type, Bytes::new()))
                .await?;
        }
        let everyone =
            channel.call(nodes::GET_ALL_NODE_ADDRESS_AND_LIVENESS, &Default::default()).await?.node_info_list;
        everyone.iter().try_for_each(&learn)?;
        tasks.spawn(keep_polling(channel.clone(), id.bytes(), move |message| match message {
            InnerMessage::NodeAddressAndLivenessMessage(brief) => learn(&brief),
            _ => Ok(()),
        }));
        let jobs = GetAllJobInfoRequest {
            skip_submission_job_info_field: Some(true),
            skip_is_running_tasks_field: Some(true),
            ..Default::default()
        };
        channel.call(job_info_gcs_service::GET_ALL_JOB_INFO, &jobs).await?;

        let headers = http::HeaderMap::from_iter([(http::HeaderName::from_static("node_id"), id.to_string().parse()?)]);
        let (sync, mut batches) = channel.bidi_stream(ray_syncer::START_SYNC, headers).await?;
        let receiver = checker.clone();
        tasks.spawn(async move {
            loop {
                let batch = batches.next_encoded().await?.context("the GCS closed a sync stream")?;
                receiver.lock().receive(index, &batch)?;
            }
        });
        let mut raylet = Self { index, id, sync, tasks };
        raylet.change(checker)?;
        Ok(raylet)
    }

    pub fn change(&mut self, checker: &Mutex<ViewChecker>) -> anyhow::Result<()> {
        let sent_at = &mut checker.lock().sent_at[self.index];
        let version = sent_at.len() as i64;
        let mut resources_available = resources();
        resources_available.insert("CPU".into(), (1 + version % 31) as f64);
        let view = ResourceViewSyncMessage {
            resources_available,
            resources_total: resources(),
            labels: labels(self.id),
            ..Default::default()
        };
        let message = RaySyncMessage {
            version,
            message_type: 0,
            sync_message: view.encode_to_vec().into(),
            node_id: self.id.bytes(),
        };
        sent_at.push(Instant::now());
        Ok(self.sync.send_data(rpc::frame(&RaySyncMessageBatch { messages: vec![message] }), false)?)
    }
}

fn resources() -> BTreeMap<String, f64> {
    let resources = [("CPU", 32.0), ("memory", 9e10), ("object_store_memory", 3e10), ("node:10.128.100.100", 1.0)];
    resources.map(|(name, amount)| (name.to_owned(), amount)).into()
}

fn labels(id: NodeId) -> BTreeMap<String, String> {
    [("ray.io/node-id".into(), id.to_string()), ("ray.io/node-group".into(), "workers".into())].into()
}

pub async fn register(gcs: &Channel, id: NodeId, port: u16) -> anyhow::Result<()> {
    let request = RegisterNodeRequest { node_info: Some(node_info(id, port)) };
    accepted(gcs.call(nodes::REGISTER_NODE, &request).await?.status)
}

pub fn node_info(id: NodeId, port: u16) -> GcsNodeInfo {
    let session = "/tmp/ray/session_2026-01-01_00-00-00_000000_1";
    GcsNodeInfo {
        node_id: id.bytes(),
        node_manager_address: "127.0.0.1".into(),
        node_manager_port: port.into(),
        node_manager_hostname: format!("worker-{port}"),
        node_name: format!("worker-{port}"),
        raylet_socket_name: format!("{session}/sockets/raylet"),
        object_store_socket_name: format!("{session}/sockets/plasma_store"),
        session_dir: session.into(),
        resources_total: resources(),
        labels: labels(id),
        ..GcsNodeInfo::default()
    }
}

pub fn raylet_routes(id: NodeId) -> Routes {
    const CHECK: Method<HealthCheckRequest, HealthCheckResponse> = Method::at("/grpc.health.v1.Health/Check");
    let load = ResourcesData {
        node_id: id.bytes(),
        resources_available: resources(),
        resources_total: resources(),
        labels: labels(id),
        ..Default::default()
    };
    let mut routes = Routes::default();
    let load = Arc::new(load);
    routes
        .unary(CHECK, &load, async |_, _| {
            Ok(HealthCheckResponse { status: tonic_health::pb::health_check_response::ServingStatus::Serving.into() })
        })
        .unary(node_manager_service::GET_RESOURCE_LOAD, &load, async |load, _| {
            Ok(GetResourceLoadReply { resources: Some((*load).clone()) })
        });
    routes
}

/// Returns the port.
pub async fn listen(routes: Routes, token: &Token, tasks: &mut JoinSet<anyhow::Result<()>>) -> anyhow::Result<u16> {
    let listener = Listener::bind(&"127.0.0.1:0".parse()?).await?;
    let guard = Arc::new(TokenAuthenticator(token.clone()));
    let port = listener.address.port();
    tasks.spawn(listener.serve(routes, guard).map(Ok));
    Ok(port)
}

pub fn subscription(subscriber_id: Bytes, channel: ChannelType, key_id: Bytes) -> GcsSubscriberCommandBatchRequest {
    let subscribe = Some(command::CommandMessageOneOf::SubscribeMessage(Bytes::new()));
    let commands = vec![Command { channel_type: channel.into(), key_id, command_message_one_of: subscribe }];
    GcsSubscriberCommandBatchRequest { subscriber_id, commands, sender_id: Bytes::new() }
}

pub async fn keep_polling(
    channel: Channel,
    subscriber_id: Bytes,
    mut receive: impl FnMut(InnerMessage) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut request = GcsSubscriberPollRequest {
        subscriber_id,
        max_processed_sequence_id: 0,
        publisher_id: Id::<28, 'p'>::NIL.bytes(),
    };
    loop {
        let reply = channel.call(pubsub::GCS_SUBSCRIBER_POLL, &request).await?;
        request.publisher_id = reply.publisher_id;
        for message in reply.pub_messages {
            let message = PubMessage::decode(message)?;
            request.max_processed_sequence_id = message.sequence_id;
            message.inner_message.map(&mut receive).transpose()?;
        }
    }
}
