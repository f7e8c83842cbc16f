//! What a stock raylet and its workers do with each of the GCS's calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_common::{Quantity, Resources};
use muster_gcs::nodes::reports::Report;
use muster_proto::ray::request_worker_lease_reply::SchedulingFailureType;
use muster_proto::ray::*;
use muster_ray::ids::{ActorId, GroupId, LeaseId, NodeId, WorkerId};
use muster_ray::state::{Answer, Rpc};
use prost::Message;

pub const CPUS: u64 = 4;

pub struct Worker {
    pub lease: LeaseId,
    cpus: u64,
    /// The actor and its attempt, once its constructor has arrived.
    pub actor: Option<(ActorId, i32)>,
}

#[derive(Default)]
pub struct Raylet {
    pub workers: BTreeMap<WorkerId, Worker>,
    /// By group and index: the CPUs, and whether they are committed.
    pub bundles: BTreeMap<(GroupId, i32), (u64, bool)>,
    /// Leases that wait for resources, and whether each has been cancelled.
    pub queued: BTreeMap<LeaseId, bool>,
    /// Workers that have exited, for the GCS to be told.
    pub exited: Vec<WorkerId>,
    version: u64,
}

pub enum Response {
    Answer(Answer),
    Error,
    /// The call stays open.
    Later,
}

pub fn address(node: NodeId, worker: WorkerId) -> Address {
    Address { node_id: node.bytes(), ip_address: "127.0.0.1".into(), port: 1, worker_id: worker.bytes() }
}

fn cpus(resources: &BTreeMap<String, f64>) -> u64 {
    resources.get("CPU").map_or(0, |cpus| *cpus as u64)
}

pub fn key(bundle: &Bundle) -> (GroupId, i32) {
    let id = bundle.bundle_id.as_ref().unwrap();
    (GroupId::parse(&id.placement_group_id).unwrap(), id.bundle_index)
}

impl Raylet {
    pub fn free(&self) -> u64 {
        CPUS - self
            .workers
            .values()
            .map(|worker| worker.cpus)
            .chain(self.bundles.values().map(|(cpus, _)| *cpus))
            .sum::<u64>()
    }

    pub fn view(&mut self) -> Arc<Report> {
        self.version += 1;
        let committed = self.bundles.iter().filter(|(_, (_, is_committed))| *is_committed);
        let markers = committed.map(|((group, index), _)| (format!("bundle_group_{index}_{group}"), Quantity::ONE));
        let total = markers.chain([("CPU".into(), Quantity::whole(CPUS))]).collect();
        Arc::new(Report {
            version: 1 + self.version,
            total,
            available: Resources::from_iter([("CPU", Quantity::whole(self.free()))]),
            ..Report::default()
        })
    }

    pub fn exit(&mut self, worker: WorkerId) {
        self.exited.extend(self.workers.remove(&worker).map(|_| worker));
    }

    /// `elsewhere` is a node that it may refer a lease to.
    pub fn handle(&mut self, node: NodeId, rpc: &Rpc, elsewhere: Option<NodeId>, rng: &mut fastrand::Rng) -> Response {
        match rpc {
            Rpc::Lease(_, lease, request) => return self.lease(node, *lease, request, elsewhere, rng),
            Rpc::CancelLease(lease) => _ = self.queued.get_mut(lease).map(|is_cancelled| *is_cancelled = true),
            Rpc::ReturnLease { lease, spoiled } => {
                self.queued.remove(lease);
                for worker in
                    Vec::from_iter(self.workers.iter().filter(|(_, worker)| worker.lease == *lease).map(|(id, _)| *id))
                {
                    assert!(
                        *spoiled || self.workers[&worker].actor.is_none(),
                        "an actor was put back among the idle workers"
                    );
                    if *spoiled { self.exit(worker) } else { _ = self.workers.remove(&worker) }
                }
            }
            Rpc::Kill(request, _) => match WorkerId::parse(&request.worker_id).unwrap() {
                worker if self.workers.get(&worker).is_some_and(|worker| worker.actor.is_none()) => {
                    return Response::Error;
                }
                worker => self.exit(worker),
            },
            Rpc::IsWorkerDead(worker) => return Response::Answer(Answer::Verdict(!self.workers.contains_key(worker))),
            Rpc::Push(peer, actor, request) => {
                let Some(worker) = self.workers.get_mut(&peer.id) else { return Response::Error };
                let task = TaskSpec::decode(request.task_spec.clone().unwrap()).unwrap();
                assert_eq!(*worker.actor.get_or_insert((*actor, task.attempt_number)), (*actor, task.attempt_number));
                return Response::Answer(Answer::Pushed(Box::default()));
            }
            Rpc::Prepare { bundles, .. } => {
                let new = Vec::from_iter(bundles.iter().filter(|bundle| !self.bundles.contains_key(&key(bundle))));
                let fits = new.iter().map(|bundle| cpus(&bundle.unit_resources)).sum::<u64>() <= self.free();
                if fits {
                    self.bundles.extend(new.iter().map(|bundle| (key(bundle), (cpus(&bundle.unit_resources), false))));
                }
                return Response::Answer(Answer::Verdict(fits));
            }
            Rpc::Commit { bundles, .. } => {
                bundles.iter().for_each(|bundle| _ = self.bundles.entry(key(bundle)).and_modify(|held| held.1 = true))
            }
            Rpc::RemoveBundles { bundles, .. } => {
                bundles.iter().for_each(|bundle| _ = self.bundles.remove(&key(bundle)))
            }
            Rpc::KeepOnlyBundles(bundles) => {
                self.bundles.retain(|held, _| bundles.iter().any(|bundle| key(bundle) == *held))
            }
            Rpc::KeepOnlyWorkers(kept) => {
                let unused = self.workers.iter().filter(|(id, worker)| worker.actor.is_some() && !kept.contains(id));
                Vec::from_iter(unused.map(|(id, _)| *id)).into_iter().for_each(|worker| self.exit(worker));
            }
            Rpc::NotifyRestart | Rpc::Shutdown => {}
            Rpc::AwaitRefDeleted(..) => return Response::Later,
        }
        Response::Answer(Answer::Done)
    }

    fn lease(
        &mut self,
        node: NodeId,
        lease: LeaseId,
        request: &RequestWorkerLeaseRequest,
        elsewhere: Option<NodeId>,
        rng: &mut fastrand::Rng,
    ) -> Response {
        let cpus = cpus(&request.lease_spec.as_ref().unwrap().required_resources);
        let mut reply = RequestWorkerLeaseReply::default();
        let granted = self.workers.iter().find(|(_, worker)| worker.lease == lease).map(|(id, _)| *id);
        match (granted, self.queued.remove(&lease), elsewhere) {
            (Some(worker), ..) => reply.worker_address = Some(address(node, worker)),
            (_, Some(true), _) => {
                (reply.canceled, reply.failure_type) = (true, SchedulingFailureType::SchedulingCancelledIntended.into())
            }
            _ if cpus <= self.free() => {
                let worker = WorkerId::drawn_from(rng);
                self.workers.insert(worker, Worker { lease, cpus, actor: None });
                reply.worker_address = Some(address(node, worker));
            }
            _ if request.grant_or_reject => reply.rejected = true,
            (_, _, Some(other)) => reply.retry_at_raylet_address = Some(address(other, WorkerId::NIL)),
            _ => {
                self.queued.insert(lease, false);
                return Response::Later;
            }
        }
        Response::Answer(Answer::Lease(Box::new(reply)))
    }
}
