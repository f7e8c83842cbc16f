//! Connections to raylets and workers, and the calls that the state machine makes over them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use muster_common::Address;
use muster_common::rpc::{Channel, Dialer};
use muster_proto::ray::{core_worker_service as worker, node_manager_service as raylet, *};
use parking_lot::Mutex;
use tonic::Status;

use crate::ids::{LeaseId, NodeId, WorkerId};
use crate::state::{Answer, Ask, Call};

type WorkerLinks = Mutex<HashMap<WorkerId, WorkerLink>>;

pub struct Peers {
    pub dialer: Dialer,
    raylets: Mutex<HashMap<NodeId, Channel>>,
    /// Only workers with a call open. So an actor, once it is constructed, costs no connection.
    workers: Arc<WorkerLinks>,
}

struct WorkerLink {
    node: NodeId,
    channel: Channel,
    calls: usize,
}

/// The use of a connection for one call.
pub struct Line {
    /// `None` if the node is dead.
    channel: Option<Channel>,
    worker: Option<(WorkerId, Arc<WorkerLinks>)>,
}

impl Peers {
    pub fn new(dialer: Dialer) -> Self {
        Self { dialer, raylets: Mutex::default(), workers: Arc::default() }
    }

    pub fn add_raylet(&self, node: NodeId, address: Address) {
        self.raylets.lock().insert(node, self.dialer.channel(address));
    }

    pub fn raylet(&self, node: &NodeId) -> Option<Channel> {
        self.raylets.lock().get(node).cloned()
    }

    pub fn line_for(&self, call: &Call) -> Line {
        let Some(peer) = call.ask.worker() else { return Line { channel: self.raylet(&call.node), worker: None } };
        let mut workers = self.workers.lock();
        let link = workers.entry(peer.id).or_insert_with(|| WorkerLink {
            node: peer.node,
            channel: self.dialer.channel(peer.address.clone()),
            calls: 0,
        });
        link.calls += 1;
        Line { channel: Some(link.channel.clone()), worker: Some((peer.id, self.workers.clone())) }
    }

    /// Calls have no deadline, since a lease may rightly wait for days. A death is what ends them.
    pub fn hang_up_on_node(&self, node: NodeId) {
        if let Some(raylet) = self.raylets.lock().remove(&node) {
            raylet.close();
        }
        self.workers.lock().values().filter(|link| link.node == node).for_each(|link| link.channel.close());
    }

    pub fn hang_up_on_worker(&self, worker: &WorkerId) {
        if let Some(link) = self.workers.lock().get(worker) {
            link.channel.close();
        }
    }
}

impl Line {
    pub async fn make(self, call: &Call) -> Option<Answer> {
        if !call.after.is_zero() {
            tokio::time::sleep(call.after).await;
        }
        let channel = self.channel.as_ref()?;
        let answer = match &call.ask {
            // Open for as long as its actor lives, so it must not carry the room that the other calls need.
            Ask::AwaitRefDeleted(owner, actor) => {
                let request =
                    WaitForActorRefDeletedRequest { intended_worker_id: owner.id.bytes(), actor_id: actor.bytes() };
                channel.call(worker::WAIT_FOR_ACTOR_REF_DELETED, &request).await.map(done)
            }
            ask => Box::pin(make_brief(channel, ask)).await,
        };
        answer.inspect_err(|status| tracing::debug!(peer = %channel.address(), %status, "a call failed")).ok()
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let Some((worker, links)) = &self.worker else { return };
        let mut links = links.lock();
        let link = links.get_mut(worker).expect("an open call keeps its link");
        link.calls -= 1;
        if link.calls == 0 {
            links.remove(worker);
        }
    }
}

/// For a call to a raylet that a client is waiting on. A time-out leaves the connection open, since leases share it.
pub async fn in_time<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let answer = tokio::time::timeout(Duration::from_secs(30), call).await;
    answer.unwrap_or_else(|_| Err(Status::unavailable("the raylet does not answer")))
}

fn done<Reply>(_: Reply) -> Answer {
    Answer::Done
}

async fn make_brief(channel: &Channel, ask: &Ask) -> Result<Answer, Status> {
    match ask {
        Ask::Lease(_, _, request) => {
            Ok(Answer::Lease(Box::new(channel.call(raylet::REQUEST_WORKER_LEASE, request).await?)))
        }
        Ask::CancelLease(lease) => cancel_lease(channel, lease).await,
        Ask::ReturnLease { lease, spoiled } => {
            cancel_lease(channel, lease).await?;
            let request = ReturnWorkerLeaseRequest {
                lease_id: lease.bytes(),
                disconnect_worker: *spoiled,
                disconnect_worker_error_detail: "The GCS no longer wants the actor that this worker was leased for."
                    .into(),
                ..Default::default()
            };
            channel.call(raylet::RETURN_WORKER_LEASE, &request).await.map(done)
        }
        Ask::Kill(request, _) => channel.call(raylet::KILL_LOCAL_ACTOR, request).await.map(done),
        Ask::IsWorkerDead(worker) => {
            let request = IsLocalWorkerDeadRequest { worker_id: worker.bytes() };
            Ok(Answer::Verdict(channel.call(raylet::IS_LOCAL_WORKER_DEAD, &request).await?.is_dead))
        }
        Ask::Prepare { bundles, .. } => {
            let request = PrepareBundleResourcesRequest { bundle_specs: bundles.clone() };
            Ok(Answer::Verdict(channel.call(raylet::PREPARE_BUNDLE_RESOURCES, &request).await?.success))
        }
        Ask::Commit { bundles, .. } => {
            let request = CommitBundleResourcesRequest { bundle_specs: bundles.clone() };
            channel.call(raylet::COMMIT_BUNDLE_RESOURCES, &request).await.map(done)
        }
        Ask::RemoveBundles { group, bundles } => {
            let request =
                RemovePlacementGroupBundlesRequest { placement_group_id: group.bytes(), bundle_specs: bundles.clone() };
            channel.call(raylet::REMOVE_PLACEMENT_GROUP_BUNDLES, &request).await.map(done)
        }
        Ask::NotifyRestart => channel.call(raylet::NOTIFY_GCS_RESTART, &NotifyGcsRestartRequest {}).await.map(done),
        Ask::KeepOnlyWorkers(workers) => {
            let request =
                ReleaseUnusedActorWorkersRequest { worker_ids_in_use: workers.iter().map(WorkerId::bytes).collect() };
            channel.call(raylet::RELEASE_UNUSED_ACTOR_WORKERS, &request).await.map(done)
        }
        Ask::KeepOnlyBundles(bundles) => {
            let request = ReleaseUnusedBundlesRequest { bundles_in_use: bundles.clone() };
            channel.call(raylet::RELEASE_UNUSED_BUNDLES, &request).await.map(done)
        }
        Ask::Shutdown => {
            channel.call(raylet::SHUTDOWN_RAYLET, &ShutdownRayletRequest { graceful: true }).await.map(done)
        }
        Ask::Push(_, _, request) => Ok(Answer::Pushed(Box::new(channel.call(worker::PUSH_TASK, request).await?))),
        Ask::AwaitRefDeleted(..) => unreachable!("`Line::make` makes this call itself"),
    }
}

async fn cancel_lease(raylet: &Channel, lease: &LeaseId) -> Result<Answer, Status> {
    raylet.call(raylet::CANCEL_WORKER_LEASE, &CancelWorkerLeaseRequest { lease_id: lease.bytes() }).await.map(done)
}
