//! The two calls that the core's poller makes to each of Ray's raylets: a health check, and `GetResourceLoad`.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_common::rpc::Channel;
use muster_common::{Address, Time};
use muster_gcs::nodes::poller::{Failure, Outcome, Policy, Probe, Purpose};
use muster_proto::ray::{GetResourceLoadRequest, node_manager_service};
use muster_proto::v1::Death;
use parking_lot::Mutex;

use crate::health::raylet_is_serving;
use crate::ids::NodeId;
use crate::server::Ray;

/// One might be the GCS's own pause.
const TIMEOUTS_OF_A_STUCK_RAYLET: u32 = 2;
/// A raylet dials its sync stream again every 2 s, and sends its view as soon as it has one.
const LONGEST_WITHOUT_VIEWS: Duration = Duration::from_secs(10);

/// The two share a connection, apart from the one for leases: a missed deadline drops it.
struct Raylet {
    ray: Weak<Ray>,
    node: NodeId,
    channel: Channel,
}

struct Health(Arc<Raylet>);

/// A raylet answers health checks on a thread of their own, and this on the one that does its work. So this is what
/// finds one that is alive and stuck.
struct Load {
    raylet: Arc<Raylet>,
    /// Since the last answer.
    timeouts: AtomicU32,
    views: Mutex<Views>,
}

/// Whether a raylet that answers polls also streams its views. Without them, nobody knows what it has free.
#[derive(Clone, Copy, PartialEq)]
enum Views {
    Coming,
    MissingSince(Time),
    Overdue,
}

pub fn of(ray: &Arc<Ray>, node: NodeId, address: Address) -> [(Purpose, Policy, Arc<dyn Probe>); 2] {
    let raylet = Arc::new(Raylet { ray: Arc::downgrade(ray), node, channel: ray.peers.dialer.channel(address) });
    [
        (Purpose::Liveness, ray.config.health, Arc::new(Health(raylet.clone()))),
        (
            Purpose::Load,
            ray.config.load,
            Arc::new(Load { raylet, timeouts: AtomicU32::new(0), views: Mutex::new(Views::Coming) }),
        ),
    ]
}

impl Probe for Health {
    fn poll(self: Arc<Self>, deadline: Duration) -> BoxFuture<'static, Outcome> {
        let Raylet { ray, node, .. } = &*self.0;
        let recently =
            ray.upgrade().and_then(|ray| ray.syncer.silence_of(node).filter(|ago| *ago < ray.config.health.period));
        if let Some(ago) = recently {
            return std::future::ready(Outcome::Heard { ago }).boxed();
        }
        async move {
            match raylet_is_serving(&self.0.channel, self.0.node, deadline).await {
                Ok(true) => Outcome::Unchanged,
                Ok(false) => {
                    Outcome::Failed(Failure { is_gone: false, error: "it says that it is not serving".into() })
                }
                Err(status) => status.into(),
            }
        }
        .boxed()
    }

    fn on_death(&self, death: Death) {
        if let Some(ray) = self.0.ray.upgrade() {
            ray.machine.on_event(|state, turn| state.on_node_failed(self.0.node, death, turn));
        }
    }
}

impl Load {
    fn check_views(&self, ray: &Ray) {
        let (node, now, mut views) = (self.raylet.node, Time::now(), self.views.lock());
        *views = match (*views, ray.syncer.silence_of(&node).is_some()) {
            (Views::Overdue, true) => {
                ray.machine.on_event(|state, turn| state.on_node_answered(node, turn));
                Views::Coming
            }
            (_, true) => Views::Coming,
            (Views::Coming, false) => Views::MissingSince(now),
            (Views::MissingSince(since), false) if now - since >= LONGEST_WITHOUT_VIEWS => {
                ray.machine.on_event(|state, turn| state.on_node_unanswered(node, "with a stream of its views", turn));
                Views::Overdue
            }
            (unchanged, false) => unchanged,
        };
    }
}

impl Probe for Load {
    fn poll(self: Arc<Self>, deadline: Duration) -> BoxFuture<'static, Outcome> {
        async move {
            let Raylet { ray, node, channel } = &*self.raylet;
            let Some(ray) = ray.upgrade() else { return Outcome::NotSent };
            match channel
                .call_within(deadline, node_manager_service::GET_RESOURCE_LOAD, &GetResourceLoadRequest {})
                .await
            {
                Ok(reply) => {
                    ray.core.reports.confirm(node);
                    let load = reply.resources.unwrap_or_default();
                    ray.syncer.on_load(node, &load);
                    ray.autoscaler.on_load(*node, load, &ray.core.reports);
                    if self.timeouts.swap(0, Relaxed) >= TIMEOUTS_OF_A_STUCK_RAYLET {
                        ray.machine.on_event(|state, turn| state.on_node_answered(*node, turn));
                    }
                    self.check_views(&ray);
                    Outcome::Changed
                }
                Err(status) => {
                    if status.code() == tonic::Code::DeadlineExceeded {
                        let timeouts = self.timeouts.fetch_add(1, Relaxed) + 1;
                        if timeouts == TIMEOUTS_OF_A_STUCK_RAYLET {
                            let request = "a request for its load";
                            ray.machine.on_event(|state, turn| state.on_node_unanswered(*node, request, turn));
                        }
                    }
                    status.into()
                }
            }
        }
        .boxed()
    }

    fn on_death(&self, _: Death) {}
}
