//! What a GCS that does not lead says to its own head, whose processes can be pointed at no other.
//!
//! They must learn that it is passive, and wait. The head's raylet registers once and never again, so its registration
//! is kept for the day that this GCS leads. Callers on other machines are simply relayed to the leader.

use std::sync::Arc;

use futures_util::FutureExt;
use muster_common::rpc::{self, Answer, OTHERWISE, Request, Routes};
use muster_gcs::Front;
use muster_gcs::store::kv::Key;
use muster_proto::Method;
use muster_proto::ray::syncer::ray_syncer;
use muster_proto::ray::{
    control_plane_pub_sub_gcs_service as control, internal_kv_gcs_service as kv, node_info_gcs_service as nodes,
    observability_pub_sub_service as observability, *,
};
use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Status;
use tonic::body::Body;

use crate::config::Config;
use crate::error::Code;
use crate::ids::NodeId;
use crate::server::Ray;
use crate::state::brief_of;

const REFUSAL: &str = "this GCS is passive: another head's leads";
const AUTOSCALER_SERVICE: &str = "/ray.rpc.autoscaler.";
const MAX_READ_BYTES: usize = 1 << 20;
const MAX_SUBSCRIPTIONS: usize = 1024;

#[derive(Clone)]
enum Head {
    Starting,
    Kept(Box<GcsNodeInfo>),
    /// Its GCS is registering it, if it was kept, and will then serve it.
    Promoted,
    Active,
}

pub struct Passive {
    front: Arc<Front>,
    config: Config,
    head: watch::Sender<Head>,
    /// Ray's Python clients subscribe only once.
    subscriptions: Mutex<Vec<GcsSubscriberCommandBatchRequest>>,
}

impl Passive {
    pub fn new(front: Arc<Front>, config: Config) -> Arc<Self> {
        Arc::new(Self { front, config, head: watch::Sender::new(Head::Starting), subscriptions: Mutex::default() })
    }

    /// For callers on this machine.
    pub fn routes(self: &Arc<Self>) -> Routes {
        let (this, ordinary, passive) = (self.clone(), self.front.routes(), self.passive_routes());
        let mut routes = Routes::default();
        routes.pass(OTHERWISE, move |request| {
            let path = request.uri().path();
            if !path.starts_with("/ray.") || matches!(*this.head.borrow(), Head::Active) {
                ordinary.answer(request)
            } else if path.starts_with(AUTOSCALER_SERVICE) {
                std::future::ready(Ok(Code::GcsPassive.error(REFUSAL).into_aborted().into_http())).boxed()
            } else {
                passive.answer(request)
            }
        });
        routes
    }

    /// Makes the head active. `ray start` fails if its first write succeeds in a cluster that has another session's
    /// name, so there a head that is still starting stays passive until its raylet has registered.
    pub async fn promote(&self, ray: &Ray, is_starting: bool) -> Result<(), Status> {
        let session = ray.core.kv.get(&Key::fixed("session", "session_name"));
        if is_starting && session.is_some_and(|stored| stored != ray.session_name) {
            let _ = self.head.subscribe().wait_for(|head| matches!(head, Head::Kept(_))).await;
        }
        let head = self.head.send_replace(Head::Promoted);
        for request in std::mem::take(&mut *self.subscriptions.lock()) {
            // What is refused now would have been then.
            let _ = ray.publishers.subscribe(request);
        }
        if let Head::Kept(info) = head {
            let registered = ray.machine.on_event(|state, turn| state.register_node(*info.clone(), turn));
            registered.map_err(crate::error::Error::into_aborted)?;
            while ray.core.journal.flush().await.is_err() {}
            self.head.send_replace(Head::Active);
            // Its one fetch of the jobs was refused.
            let node = NodeId::parse(&info.node_id)?;
            ray.machine.on_event(|state, turn| state.resubscribe_node(node, turn));
            tracing::info!(%node, "this head is now the active one");
        }
        self.head.send_replace(Head::Active);
        Ok(())
    }

    fn passive_routes(self: &Arc<Self>) -> Routes {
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

    fn kept(&self) -> Option<GcsNodeInfo> {
        if let Head::Kept(info) = &*self.head.borrow() { Some(*info.clone()) } else { None }
    }
}

async fn hold_until_active(this: Arc<Passive>, request: Request) -> <Answer as Future>::Output {
    let _ = this.head.subscribe().wait_for(|head| matches!(head, Head::Active)).await;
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
    if !info.is_head_node {
        return Ok(RegisterNodeReply { status: Some(Code::GcsPassive.status(REFUSAL)) });
    }
    let was_kept = this.head.send_if_modified(|head| {
        let is_passive = matches!(head, Head::Starting | Head::Kept(_));
        if is_passive {
            *head = Head::Kept(info.into());
        }
        is_passive
    });
    if was_kept { Ok(RegisterNodeReply::default()) } else { Err(rpc::leader_changed()) }
}

async fn subscribe(
    this: Arc<Passive>,
    request: GcsSubscriberCommandBatchRequest,
) -> Result<GcsSubscriberCommandBatchReply, Status> {
    let mut subscriptions = this.subscriptions.lock();
    if subscriptions.len() == MAX_SUBSCRIPTIONS || matches!(*this.head.borrow(), Head::Promoted | Head::Active) {
        return Err(rpc::unavailable("the GCS cannot take a subscription just now"));
    }
    subscriptions.push(request);
    Ok(GcsSubscriberCommandBatchReply::default())
}

/// A raylet that is told "no" aborts, and only the leader could know.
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
    let node_info_list = Vec::from_iter(this.kept());
    Ok(GetAllNodeInfoReply { status: None, total: node_info_list.len() as i64, node_info_list, num_filtered: 0 })
}

async fn list_briefly(
    this: Arc<Passive>,
    _: GetAllNodeAddressAndLivenessRequest,
) -> Result<GetAllNodeAddressAndLivenessReply, Status> {
    Ok(GetAllNodeAddressAndLivenessReply { status: None, node_info_list: this.kept().iter().map(brief_of).collect() })
}
