//! Simulated Ray raylets, which do on the wire what stock ones do: each has its own port, registers, subscribes to
//! nodes, jobs and workers, answers the GCS's calls, and keeps a sync stream. [`super::scheduling`] has their decisions.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use muster_common::id::Id;
use muster_common::rpc::{self, Channel, Listener, Routes, TokenAuthenticator};
use muster_common::{NodeId, Token};
use muster_proto::Method;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::syncer::{RaySyncMessageBatch, ray_syncer};
use muster_proto::ray::{
    control_plane_pub_sub_gcs_service as pubsub, node_info_gcs_service as nodes, node_manager_service as raylet, *,
};
use muster_ray::Release;
use muster_ray::syncer::Framing;
use parking_lot::Mutex;
use prost::Message;
use tokio::task::JoinSet;
use tonic::Status;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::accepted;
use super::scheduling::{Amounts, Node, Schedulers};
use super::view_checker::{ViewChecker, id_for, index_of};
use crate::server::Server;

const JOINING_AT_ONCE: usize = 32;
/// The node that starts the GCS. Where it registers, it is no part of the fleet, and sends no views.
pub const HEAD: NodeId = Id([0xee; 28]);
/// A raylet sends its view this often, if it has changed.
pub const REPORT_PERIOD: Duration = Duration::from_millis(100);

/// What each node of a fleet is like.
#[derive(Clone, Copy)]
pub struct Machine {
    pub cpus: f64,
    pub free_cpus: f64,
    pub gpus: f64,
    pub release: Release,
}

pub struct Fleet {
    pub shared: Arc<Shared>,
    tasks: Vec<JoinSet<anyhow::Result<()>>>,
    channel: Channel,
}

pub struct Shared {
    pub schedulers: Mutex<Schedulers>,
    streams: Mutex<Vec<Option<h2::SendStream<Bytes>>>>,
    release: Release,
}

impl Machine {
    pub const PLAIN: Self = Self { cpus: 32.0, free_cpus: 32.0, gpus: 0.0, release: Release::NEWEST };

    pub fn node(&self, id: NodeId) -> Node {
        let amounts = |cpus| {
            let others = [("memory", 9e10), ("object_store_memory", 3e10), ("node:10.128.100.100", 1.0)];
            let all = [("CPU", cpus), ("GPU", self.gpus)].into_iter().chain(others);
            Amounts::from_iter(all.filter(|(_, amount)| *amount > 0.0).map(|(name, amount)| (name.to_owned(), amount)))
        };
        Node::new(id, amounts(self.cpus), amounts(self.free_cpus))
    }
}

impl Fleet {
    pub async fn join(gcs: &Server, size: usize, machine: Machine) -> anyhow::Result<Self> {
        let schedulers = Schedulers {
            checker: ViewChecker::new(size),
            nodes: (0..size).map(|index| machine.node(id_for(index))).collect(),
            worker_ports: Default::default(),
            refusals: 0,
        };
        let streams = Mutex::new(Vec::from_iter((0..size).map(|_| None)));
        let shared = Arc::new(Shared { schedulers: Mutex::new(schedulers), streams, release: machine.release });
        let joins = stream::iter(0..size).map(|index| join(gcs, index, &shared));
        let mut tasks: Vec<_> = joins.buffer_unordered(JOINING_AT_ONCE).try_collect().await?;
        tasks[0].spawn(shared.clone().keep_reporting(size));
        let mut fleet = Self { shared, tasks, channel: gcs.connect() };
        fleet.until_in_step().await?;
        Ok(fleet)
    }

    /// Until every node has known of every other, and held its last view. Fails if any node has died.
    pub async fn until_in_step(&mut self) -> anyhow::Result<()> {
        let mut behind = Vec::from_iter(0..self.tasks.len());
        crate::until("every node holds every other's last view", async || {
            if let Some(ended) = self.tasks.iter_mut().find_map(JoinSet::try_join_next) {
                ended??;
            }
            let schedulers = self.shared.schedulers.lock();
            while behind.pop_if(|node| schedulers.checker.is_in_step(*node)).is_some() {}
            Ok(behind.is_empty())
        })
        .await?;
        self.check_alive().await
    }

    pub async fn check_alive(&self) -> anyhow::Result<()> {
        let node_ids = self.shared.schedulers.lock().nodes.iter().map(|node| node.id.bytes()).collect();
        let alive = self.channel.call(nodes::CHECK_ALIVE, &CheckAliveRequest { node_ids }).await?.raylet_alive;
        ensure!(alive == vec![true; self.tasks.len()], "a node was declared dead");
        Ok(())
    }
}

impl Shared {
    pub fn report(&self, index: usize) -> anyhow::Result<()> {
        let message = self.schedulers.lock().next_view(index);
        let framed = match Framing::of(self.release) {
            Framing::Batches => rpc::frame(&RaySyncMessageBatch { messages: vec![message] }),
            Framing::Singles => rpc::frame(&message),
        };
        Ok(self.streams.lock()[index].as_mut().context("the node has not joined")?.send_data(framed, false)?)
    }

    /// A tenth of the nodes at a time.
    async fn keep_reporting(self: Arc<Self>, size: usize) -> anyhow::Result<()> {
        let mut ticks = tokio::time::interval(REPORT_PERIOD / 10);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        for first in (0..10).cycle() {
            ticks.tick().await;
            for index in (first..size).step_by(10) {
                if self.schedulers.lock().nodes[index].has_changed {
                    self.report(index)?;
                }
            }
        }
        Ok(())
    }

    fn routes(self: &Arc<Self>, index: usize) -> Routes {
        let mut routes = healthy_routes();
        routes
            .unary(raylet::GET_RESOURCE_LOAD, self, move |shared, _| async move {
                let schedulers = &mut *shared.schedulers.lock();
                // This stands in for the timer that undoes edits.
                schedulers.reconsider(index);
                Ok(GetResourceLoadReply { resources: Some(schedulers.nodes[index].load()) })
            })
            .unary(raylet::REQUEST_WORKER_LEASE, self, move |shared, request| async move {
                let answer = shared.schedulers.lock().request(index, request);
                answer.await.map_err(|_| Status::unavailable("the fleet has stopped"))
            })
            .unary(raylet::PREPARE_BUNDLE_RESOURCES, self, move |shared, request| async move {
                let success = shared.schedulers.lock().nodes[index].prepare(&request.bundle_specs);
                Ok(PrepareBundleResourcesReply { success })
            })
            .unary(raylet::COMMIT_BUNDLE_RESOURCES, self, move |shared, request| async move {
                let schedulers = &mut *shared.schedulers.lock();
                schedulers.nodes[index].commit(&request.bundle_specs);
                schedulers.reconsider(index);
                Ok(CommitBundleResourcesReply {})
            });
        routes
    }
}

/// Returns the raylet's tasks.
async fn join(gcs: &Server, index: usize, shared: &Arc<Shared>) -> anyhow::Result<JoinSet<anyhow::Result<()>>> {
    let channel = gcs.connect();
    let mut tasks = JoinSet::new();
    let port = listen(shared.routes(index), &gcs.token, &mut tasks).await?;
    let (id, info) = {
        let node = &mut shared.schedulers.lock().nodes[index];
        node.port = port;
        (node.id, node_info(node))
    };
    channel.call(nodes::GET_CLUSTER_ID, &GetClusterIdRequest {}).await?;
    channel.call(internal_kv_gcs_service::GET_INTERNAL_CONFIG, &GetInternalConfigRequest {}).await?;
    register(&channel, info).await?;

    let learn = {
        let shared = shared.clone();
        move |brief: &Bytes| {
            if let Some(other) = index_of(&GcsNodeAddressAndLiveness::decode(brief.clone())?.node_id) {
                shared.schedulers.lock().checker.known[index][other] = true;
            }
            Ok(())
        }
    };
    if shared.release.has_old_pubsub_numbers() {
        // The simulation does not speak those, and so spares either GCS its subscriptions.
        shared.schedulers.lock().checker.known[index].fill(true);
    } else {
        use ChannelType::{GcsJobChannel, GcsNodeAddressAndLivenessChannel, GcsWorkerDeltaChannel};
        for kind in [GcsNodeAddressAndLivenessChannel, GcsJobChannel, GcsWorkerDeltaChannel] {
            channel.call(pubsub::GCS_SUBSCRIBER_COMMAND_BATCH, &subscription(id.bytes(), kind, Bytes::new())).await?;
        }
        let everyone =
            channel.call(nodes::GET_ALL_NODE_ADDRESS_AND_LIVENESS, &Default::default()).await?.node_info_list;
        everyone.iter().try_for_each(&learn)?;
        tasks.spawn(keep_polling(channel.clone(), id.bytes(), move |message| match message {
            InnerMessage::NodeAddressAndLivenessMessage(brief) => learn(&brief),
            _ => Ok(()),
        }));
    }
    let jobs = GetAllJobInfoRequest {
        skip_submission_job_info_field: Some(true),
        skip_is_running_tasks_field: Some(true),
        ..Default::default()
    };
    channel.call(job_info_gcs_service::GET_ALL_JOB_INFO, &jobs).await?;

    let headers = http::HeaderMap::from_iter([(http::HeaderName::from_static("node_id"), id.to_string().parse()?)]);
    let (sync, mut batches) = channel.bidi_stream(ray_syncer::START_SYNC, headers).await?;
    shared.streams.lock()[index] = Some(sync);
    shared.report(index)?;
    let shared = shared.clone();
    tasks.spawn(async move {
        // It keeps the connection.
        let _channel = channel;
        loop {
            let batch = batches.next_encoded().await?.context("the GCS closed a sync stream")?;
            let schedulers = &mut *shared.schedulers.lock();
            schedulers.checker.receive(index, &batch, Framing::of(shared.release))?;
            schedulers.reconsider(index);
        }
    });
    Ok(tasks)
}

pub async fn register(gcs: &Channel, node: GcsNodeInfo) -> anyhow::Result<()> {
    accepted(gcs.call(nodes::REGISTER_NODE, &RegisterNodeRequest { node_info: Some(node) }).await?.status)
}

pub fn node_info(node: &Node) -> GcsNodeInfo {
    let (session, port) = ("/tmp/ray/session_2026-01-01_00-00-00_000000_1", node.port);
    GcsNodeInfo {
        node_id: node.id.bytes(),
        node_manager_address: "127.0.0.1".into(),
        node_manager_port: port.into(),
        node_manager_hostname: format!("worker-{port}"),
        node_name: format!("worker-{port}"),
        raylet_socket_name: format!("{session}/sockets/raylet"),
        object_store_socket_name: format!("{session}/sockets/plasma_store"),
        session_dir: session.into(),
        resources_total: node.total.clone(),
        labels: node.labels(),
        ..GcsNodeInfo::default()
    }
}

pub fn healthy_routes() -> Routes {
    const CHECK: Method<HealthCheckRequest, HealthCheckResponse> = Method::at("/grpc.health.v1.Health/Check");
    let mut routes = Routes::default();
    routes.unary(CHECK, &Arc::new(()), async |_, _| {
        Ok(HealthCheckResponse { status: tonic_health::pb::health_check_response::ServingStatus::Serving.into() })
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
