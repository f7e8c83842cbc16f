//! Connections to raylets and workers, and the calls that the state machine makes over them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use muster_common::Address;
use muster_common::rpc::{Channel, Dialer};
use muster_proto::ray::{core_worker_service as worker, node_manager_service as raylet, *};
use parking_lot::Mutex;
use tonic::{Code, Status};

use crate::Release;
use crate::ids::{LeaseId, NodeId, WorkerId, under};
use crate::state::{Answer, Call, Rpc};

const BUNDLES_AT_ONCE: usize = 64;

pub struct Peers {
    pub dialer: Dialer,
    release: Release,
    raylets: Mutex<HashMap<NodeId, Channel>>,
    /// Only workers with a call open. So an actor, once it is constructed, costs no connection.
    workers: Arc<Mutex<WorkerConnections>>,
}

#[derive(Default)]
struct WorkerConnections {
    by_worker: HashMap<WorkerId, WorkerConnection>,
    by_node: BTreeSet<(NodeId, WorkerId)>,
}

struct WorkerConnection {
    node: NodeId,
    channel: Channel,
    calls: usize,
}

/// The use of a connection for one call.
pub struct CallHandle {
    /// `None` if the node is dead.
    channel: Option<Channel>,
    release: Release,
    worker: Option<(WorkerId, Arc<Mutex<WorkerConnections>>)>,
}

impl Peers {
    pub fn new(dialer: Dialer, release: Release) -> Self {
        Self { dialer, release, raylets: Mutex::default(), workers: Arc::default() }
    }

    pub fn add_raylet(&self, node: NodeId, address: Address) {
        self.raylets.lock().insert(node, self.dialer.channel(address));
    }

    pub fn raylet(&self, node: &NodeId) -> Option<Channel> {
        self.raylets.lock().get(node).cloned()
    }

    pub fn handle_for(&self, call: &Call) -> CallHandle {
        let Some(peer) = call.rpc.worker() else {
            return CallHandle { release: self.release, channel: self.raylet(&call.node), worker: None };
        };
        let WorkerConnections { by_worker, by_node } = &mut *self.workers.lock();
        let connection = by_worker.entry(peer.id).or_insert_with(|| {
            by_node.insert((peer.node, peer.id));
            WorkerConnection { node: peer.node, channel: self.dialer.channel(peer.address.clone()), calls: 0 }
        });
        connection.calls += 1;
        CallHandle {
            release: self.release,
            channel: Some(connection.channel.clone()),
            worker: Some((peer.id, self.workers.clone())),
        }
    }

    /// Calls have no deadline, since a lease may rightly wait for days. A death is what ends them.
    pub fn hang_up_on_node(&self, node: NodeId) {
        if let Some(raylet) = self.raylets.lock().remove(&node) {
            raylet.close();
        }
        let workers = self.workers.lock();
        under(&workers.by_node, node).iter().for_each(|worker| workers.by_worker[worker].channel.close());
    }

    pub fn hang_up_on_worker(&self, worker: &WorkerId) {
        if let Some(connection) = self.workers.lock().by_worker.get(worker) {
            connection.channel.close();
        }
    }
}

impl CallHandle {
    pub async fn make(self, call: &Call) -> Option<Answer> {
        if !call.delay.is_zero() {
            tokio::time::sleep(call.delay).await;
        }
        let channel = self.channel.as_ref()?;
        let answer = match &call.rpc {
            // Open for as long as its actor lives, so its future must not be as large as the other calls need.
            Rpc::AwaitRefDeleted(owner, actor) => {
                let request =
                    WaitForActorRefDeletedRequest { intended_worker_id: owner.id.bytes(), actor_id: actor.bytes() };
                channel.call(worker::WAIT_FOR_ACTOR_REF_DELETED, &request).await.map(done)
            }
            rpc => Box::pin(make_boxed(channel, rpc, self.release)).await,
        };
        match answer {
            Ok(answer) => Some(answer),
            // At a worker's port this is another process, and its raylet will say that the worker is dead.
            Err(status) if status.code() == Code::Unimplemented && self.worker.is_none() => {
                tracing::error!(node = %call.node, "a raylet lacks a call that Ray {} has", self.release);
                Some(Answer::Unimplemented)
            }
            Err(status) => {
                tracing::debug!(peer = %channel.address(), %status, "a call failed");
                None
            }
        }
    }
}

impl Drop for CallHandle {
    fn drop(&mut self) {
        let Some((worker, connections)) = &self.worker else { return };
        let WorkerConnections { by_worker, by_node } = &mut *connections.lock();
        let connection = by_worker.get_mut(worker).expect("an open call keeps its connection");
        connection.calls -= 1;
        if connection.calls == 0 {
            by_node.remove(&(connection.node, *worker));
            by_worker.remove(worker);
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

async fn make_boxed(channel: &Channel, rpc: &Rpc, release: Release) -> Result<Answer, Status> {
    match rpc {
        Rpc::Lease(_, _, request) => {
            Ok(Answer::Lease(Box::new(channel.call(raylet::REQUEST_WORKER_LEASE, request).await?)))
        }
        Rpc::CancelLease(lease) => cancel_lease(channel, lease).await,
        Rpc::ReturnLease { lease, spoiled } => {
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
        Rpc::Kill(request, _) => channel.call(raylet::KILL_LOCAL_ACTOR, request).await.map(done),
        Rpc::IsWorkerDead(worker) => {
            let request = IsLocalWorkerDeadRequest { worker_id: worker.bytes() };
            Ok(Answer::Verdict(channel.call(raylet::IS_LOCAL_WORKER_DEAD, &request).await?.is_dead))
        }
        Rpc::Prepare { bundles, .. } => {
            let request = PrepareBundleResourcesRequest { bundle_specs: bundles.clone() };
            Ok(Answer::Verdict(channel.call(raylet::PREPARE_BUNDLE_RESOURCES, &request).await?.success))
        }
        Rpc::Commit { bundles, .. } => {
            let request = CommitBundleResourcesRequest { bundle_specs: bundles.clone() };
            channel.call(raylet::COMMIT_BUNDLE_RESOURCES, &request).await.map(done)
        }
        Rpc::RemoveBundles { bundles, .. } if release.frees_bundles_singly() => {
            let free = async |bundle: Bundle| {
                let request = CancelResourceReserveRequest { bundle_spec: Some(bundle) };
                channel.call(raylet::CANCEL_RESOURCE_RESERVE, &request).await.map(drop)
            };
            stream::iter(bundles.clone()).map(Ok).try_for_each_concurrent(BUNDLES_AT_ONCE, free).await.map(done)
        }
        Rpc::RemoveBundles { group, bundles } => {
            let request =
                RemovePlacementGroupBundlesRequest { placement_group_id: group.bytes(), bundle_specs: bundles.clone() };
            channel.call(raylet::REMOVE_PLACEMENT_GROUP_BUNDLES, &request).await.map(done)
        }
        Rpc::NotifyRestart => channel.call(raylet::NOTIFY_GCS_RESTART, &NotifyGcsRestartRequest {}).await.map(done),
        Rpc::KeepOnlyWorkers(workers) => {
            let request =
                ReleaseUnusedActorWorkersRequest { worker_ids_in_use: workers.iter().map(WorkerId::bytes).collect() };
            channel.call(raylet::RELEASE_UNUSED_ACTOR_WORKERS, &request).await.map(done)
        }
        Rpc::KeepOnlyBundles(bundles) => {
            let request = ReleaseUnusedBundlesRequest { bundles_in_use: bundles.clone() };
            channel.call(raylet::RELEASE_UNUSED_BUNDLES, &request).await.map(done)
        }
        Rpc::Shutdown => {
            channel.call(raylet::SHUTDOWN_RAYLET, &ShutdownRayletRequest { graceful: true }).await.map(done)
        }
        Rpc::Push(_, _, request) => Ok(Answer::Pushed(Box::new(channel.call(worker::PUSH_TASK, request).await?))),
        Rpc::AwaitRefDeleted(..) => unreachable!("`CallHandle::make` makes this call itself"),
    }
}

async fn cancel_lease(raylet: &Channel, lease: &LeaseId) -> Result<Answer, Status> {
    raylet.call(raylet::CANCEL_WORKER_LEASE, &CancelWorkerLeaseRequest { lease_id: lease.bytes() }).await.map(done)
}
