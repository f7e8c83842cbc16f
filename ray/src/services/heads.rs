//! `muster.heads.Heads`, which the GCS of each head calls.

use std::sync::Arc;

use muster_common::Time;
use muster_common::rpc::Routes;
use muster_gcs::store::kv::Key;
use muster_proto::heads::{ActivateReply, ActivateRequest, OfferReply, OfferRequest, Verdict, heads};
use muster_proto::ray::{GcsNodeInfo, GcsSubscriberCommandBatchRequest};
use prost::Message;
use tonic::Status;

use crate::error::Error;
use crate::heads::{ActiveHead, Decision};
use crate::ids::NodeId;
use crate::server::Ray;

pub fn route(routes: &mut Routes, ray: &Arc<Ray>) {
    if ray.config.leader_election {
        routes.unary(heads::OFFER, ray, offer).unary(heads::ACTIVATE, ray, activate);
    }
}

async fn offer(ray: Arc<Ray>, offer: OfferRequest) -> Result<OfferReply, Status> {
    let node = NodeId::parse(&offer.node_id)?;
    let info = GcsNodeInfo::decode(offer.node_info.clone()).map_err(|_| Status::invalid_argument("not a node"))?;
    let session = ray.core.kv.get(&Key::fixed("session", "session_name"));
    let is_given_up = |head: NodeId| {
        let silence = ray.core.poller.unexcused_silence(head);
        ray.config.head_timeout.is_some_and(|timeout| silence > timeout + ray.config.health.period)
    };
    let given_up = ray.machine.stored().nodes.head_id().filter(|head| is_given_up(*head));
    let deciding = ray.machine.request(|state, turn| {
        if turn.membership.get(&node).is_some() {
            return Ok(Verdict::Registered);
        }
        let active = match state.head() {
            None => ActiveHead::None,
            head if head == given_up => ActiveHead::Silent,
            Some(_) => ActiveHead::Answering,
        };
        match ray.succession.lock().decide(&offer, active, session.as_deref(), Time::now()) {
            Decision::StandBy => Ok(Verdict::StandBy),
            Decision::Found => Ok(Verdict::Found),
            Decision::Register => state.register_node(info, turn).map(|()| Verdict::Registered),
        }
    });
    Ok(OfferReply { verdict: deciding.await?.map_err(Error::into_aborted)?.into() })
}

async fn activate(ray: Arc<Ray>, request: ActivateRequest) -> Result<ActivateReply, Status> {
    let node = NodeId::parse(&request.node_id)?;
    for subscription in request.subscriptions.into_iter().flat_map(GcsSubscriberCommandBatchRequest::decode) {
        // What is refused now would have been then.
        let _ = ray.publishers.subscribe(subscription);
    }
    // Its raylet's one fetch of the jobs may have been refused.
    ray.machine.request(|state, turn| state.resubscribe_node(node, turn)).await?;
    Ok(ActivateReply {})
}
