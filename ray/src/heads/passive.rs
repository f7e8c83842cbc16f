//! What a GCS says to its own head, whose processes can be pointed at no other, while that head is passive.
//!
//! They must learn that it is passive, and wait. All other calls are answered as the leader would, wherever that is.

use std::sync::Arc;

use futures_util::FutureExt;
use muster_common::rpc::{self, Answer, OTHERWISE, Request, Routes};
use muster_gcs::Front;
use muster_proto::Method;
use muster_proto::heads::Verdict;
use muster_proto::ray::syncer::ray_syncer;
use muster_proto::ray::{
    control_plane_pub_sub_gcs_service as control, internal_kv_gcs_service as kv, node_info_gcs_service as nodes,
    observability_pub_sub_service as observability, *,
};
use tonic::Status;
use tonic::body::Body;

use super::own::OwnHead;
use crate::config::Config;
use crate::error::Code;
use crate::state::brief_of;
use crate::wire::encoded;

const REFUSAL: &str = "this head is passive: another is active";
const AUTOSCALER_SERVICE: &str = "/ray.rpc.autoscaler.";
const MAX_READ_BYTES: usize = 1 << 20;

struct Passive {
    front: Arc<Front>,
    config: Config,
    head: Arc<OwnHead>,
}

/// For callers on this machine.
pub fn routes(front: Arc<Front>, config: Config, head: Arc<OwnHead>) -> Routes {
    let ordinary = Arc::new(front.routes());
    let this = Arc::new(Passive { front, config, head: head.clone() });
    let passive = Arc::new(this.routes());
    let answer = Arc::new(move |verdict: Verdict, request: Request| match (verdict, request.uri().path()) {
        (_, path) if path == kv::INTERNAL_KV_GET.path => passive.answer(request),
        (Verdict::Found, path) if path == nodes::REGISTER_NODE.path => passive.answer(request),
        (Verdict::Found | Verdict::Registered, _) => this.front.answer(request),
        (Verdict::StandBy, path) if path.starts_with(AUTOSCALER_SERVICE) => {
            std::future::ready(Ok(Code::GcsPassive.error(REFUSAL).into_aborted().into_http())).boxed()
        }
        (Verdict::StandBy, _) => passive.answer(request),
    });
    let mut routes = Routes::default();
    routes.pass(OTHERWISE, move |request| match head.verdict() {
        _ if !request.uri().path().starts_with("/ray.") => ordinary.answer(request),
        Some(verdict) => answer(verdict, request),
        // After a restart of this GCS its head may well be the active one, which a passive answer would break.
        None => {
            let (head, answer) = (head.clone(), answer.clone());
            async move { answer(head.await_verdict(|_| true).await, request).await }.boxed()
        }
    });
    routes
}

impl Passive {
    fn routes(self: &Arc<Self>) -> Routes {
        let mut routes = Routes::default();
        // Outside pubsub every reply of Ray's starts with its status, so one type will do for all.
        let refuse = async |_, ()| Ok(RegisterNodeReply { status: Some(Code::GcsPassive.status(REFUSAL)) });
        let refuse_message = async |_, _| Ok(GcsPublishReply { status: Some(Code::GcsPassive.status(REFUSAL)) });
        routes
            .limit_requests(rpc::LARGEST_MESSAGE)
            .unary(Method::at(OTHERWISE), self, refuse)
            .unary(control::GCS_PUBLISH, self, refuse_message)
            .unary(observability::GCS_PUBLISH, self, refuse_message)
            .limit_requests(MAX_READ_BYTES)
            .unary(control::GCS_SUBSCRIBER_COMMAND_BATCH, self, subscribe)
            .unary(observability::GCS_SUBSCRIBER_COMMAND_BATCH, self, subscribe)
            .unary(nodes::REGISTER_NODE, self, register)
            .unary(nodes::CHECK_ALIVE, self, check_alive)
            .unary(nodes::GET_ALL_NODE_INFO, self, list)
            .unary(nodes::GET_ALL_NODE_ADDRESS_AND_LIVENESS, self, list_briefly)
            .unary(kv::GET_INTERNAL_CONFIG, self, async |this, _| {
                Ok(GetInternalConfigReply { status: None, config: this.config.json.clone() })
            });
        let mut pass = |path, handler: fn(Arc<Self>, Request) -> Answer| {
            let this = self.clone();
            routes.pass(path, move |request| handler(this.clone(), request));
        };
        pass(nodes::GET_CLUSTER_ID.path, |this, request| this.front.answer(request));
        pass(kv::INTERNAL_KV_GET.path, |this, request| get(this, request).boxed());
        for path in
            [control::GCS_SUBSCRIBER_POLL.path, observability::GCS_SUBSCRIBER_POLL.path, ray_syncer::START_SYNC.path]
        {
            pass(path, |this, request| hold_until_active(this, request).boxed());
        }
        routes
    }
}

async fn hold_until_active(this: Arc<Passive>, request: Request) -> <Answer as Future>::Output {
    this.head.await_verdict(|verdict| verdict != Verdict::StandBy).await;
    this.front.answer(request).await
}

/// The leader answers, except that the head's agent must be given the pid of the GCS on its own machine.
async fn get(this: Arc<Passive>, request: Request) -> <Answer as Future>::Output {
    let (head, body) = request.into_parts();
    let read = match rpc::requests::<InternalKvGetRequest>(body, MAX_READ_BYTES).next().await {
        Ok(read) => read.unwrap_or_default(),
        Err(status) => return Ok(status.into_http()),
    };
    let request = Request::from_parts(head, Body::new(axum::body::Body::from(rpc::frame(&read))));
    if !(read.namespace.is_empty() && read.key == "gcs_pid") {
        return this.front.answer(request).await;
    }
    let own_pid = async |_, _| Ok(InternalKvGetReply { status: None, value: std::process::id().to_string().into() });
    Routes::default().unary(kv::INTERNAL_KV_GET, &this, own_pid).answer(request).await
}

async fn register(this: Arc<Passive>, request: RegisterNodeRequest) -> Result<RegisterNodeReply, Status> {
    let info = request.node_info.unwrap_or_default();
    match this.head.verdict() {
        _ if info.is_head_node => this.head.register(&info).await.map(|()| RegisterNodeReply::default()),
        Some(Verdict::StandBy) => Ok(RegisterNodeReply { status: Some(Code::GcsPassive.status(REFUSAL)) }),
        _ => Err(rpc::unavailable("the head is still starting")),
    }
}

async fn subscribe(
    this: Arc<Passive>,
    request: GcsSubscriberCommandBatchRequest,
) -> Result<GcsSubscriberCommandBatchReply, Status> {
    this.head.subscribe(encoded(&request)).map(|()| GcsSubscriberCommandBatchReply::default())
}

/// A raylet that is told "no" aborts. This head's has never been registered, so it cannot have been found dead.
async fn check_alive(this: Arc<Passive>, request: CheckAliveRequest) -> Result<CheckAliveReply, Status> {
    let raylet_alive = vec![true; request.node_ids.len()];
    Ok(CheckAliveReply {
        status: None,
        ray_version: this.config.release.to_string(),
        raylet_alive,
        is_leader: Some(false),
    })
}

async fn list(this: Arc<Passive>, _: GetAllNodeInfoRequest) -> Result<GetAllNodeInfoReply, Status> {
    let node_info_list = Vec::from_iter(this.head.node_info());
    Ok(GetAllNodeInfoReply { status: None, total: node_info_list.len() as i64, node_info_list, num_filtered: 0 })
}

async fn list_briefly(
    this: Arc<Passive>,
    _: GetAllNodeAddressAndLivenessRequest,
) -> Result<GetAllNodeAddressAndLivenessReply, Status> {
    Ok(GetAllNodeAddressAndLivenessReply {
        status: None,
        node_info_list: this.head.node_info().iter().map(brief_of).collect(),
    })
}
