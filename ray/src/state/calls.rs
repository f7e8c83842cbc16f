//! The calls that the machine makes. One that fails has an unknown outcome, and is made again for as long as it is
//! wanted, which for cleaning up means for as long as its node lives.

use std::time::Duration;

use muster_common::time::backoff;
use muster_common::{Address, Invalid};
use muster_proto::ray::{self, Bundle, KillLocalActorRequest, PushTaskReply, PushTaskRequest};
use muster_proto::ray::{RequestWorkerLeaseReply, RequestWorkerLeaseRequest};

use super::{Effect, LEASES, State, Turn};
use crate::ids::{ActorId, GroupId, LeaseId, NodeId, WorkerId};

const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// After this many failed calls to a worker, its raylet is asked about it. Not at once, since the raylet's own
/// report of the death says more, and is usually on its way.
const SUSPICIOUS_FAILURES: u32 = 4;

/// A worker.
#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub id: WorkerId,
    pub node: NodeId,
    pub address: Address,
}

impl Peer {
    pub fn parse(address: Option<&ray::Address>) -> Result<Self, Invalid> {
        let ray::Address { node_id, ip_address, port, worker_id } =
            address.ok_or_else(|| Invalid("the worker's address is missing".into()))?;
        let port = u16::try_from(*port).map_err(|_| Invalid(format!("{port} is not a port")))?;
        Ok(Self {
            id: WorkerId::parse(worker_id)?,
            node: NodeId::parse(node_id)?,
            address: Address::new(ip_address, port)?,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Call {
    /// The raylet to call, or the node of the worker to call.
    pub node: NodeId,
    pub ask: Ask,
    pub after: Duration,
    failures: u32,
}

#[derive(Clone, Debug)]
pub enum Ask {
    Lease(ActorId, LeaseId, Box<RequestWorkerLeaseRequest>),
    CancelLease(LeaseId),
    /// Cancels the lease, and gives back the worker that it may have been granted. A worker that is `spoiled` may have
    /// been sent a constructor, and must not be used again.
    ReturnLease {
        lease: LeaseId,
        spoiled: bool,
    },
    /// With the lease that the worker was granted under, if that is still on record.
    Kill(Box<KillLocalActorRequest>, Option<LeaseId>),
    IsWorkerDead(WorkerId),
    Prepare {
        group: GroupId,
        round: u64,
        bundles: Vec<Bundle>,
    },
    Commit {
        group: GroupId,
        round: u64,
        bundles: Vec<Bundle>,
    },
    RemoveBundles {
        group: GroupId,
        bundles: Vec<Bundle>,
    },
    NotifyRestart,
    KeepOnlyWorkers(Vec<WorkerId>),
    KeepOnlyBundles(Vec<Bundle>),
    Shutdown,
    /// To a worker: run the actor's constructor.
    Push(Peer, ActorId, Box<PushTaskRequest>),
    /// To an actor's owner, which answers when nothing refers to the actor any more.
    AwaitRefDeleted(Peer, ActorId),
}

#[derive(Clone, Debug)]
pub enum Answer {
    Done,
    Verdict(bool),
    Lease(Box<RequestWorkerLeaseReply>),
    Pushed(Box<PushTaskReply>),
}

impl Ask {
    pub fn worker(&self) -> Option<&Peer> {
        if let Self::Push(worker, ..) | Self::AwaitRefDeleted(worker, _) = self { Some(worker) } else { None }
    }
}

pub(super) fn call(node: NodeId, ask: Ask, turn: &mut Turn) {
    call_after(Duration::ZERO, node, ask, turn);
}

pub(super) fn call_after(after: Duration, node: NodeId, ask: Ask, turn: &mut Turn) {
    turn.emit(Effect::Call(Call { node, ask, after, failures: 0 }));
}

impl State {
    /// `None` if the call failed.
    pub fn on_answer(&mut self, made: Call, answer: Option<Answer>, turn: &mut Turn) {
        if answer.is_none() && self.still_wants(&made) {
            return self.retry(made, turn);
        }
        let node = made.node;
        match (made.ask, answer) {
            (Ask::Lease(actor, lease, _), Some(Answer::Lease(reply))) => {
                self.on_lease_reply(actor, lease, node, *reply, turn)
            }
            (Ask::Lease(_, lease, _), _) => self.on_lease_in_doubt(lease, node, turn),
            (Ask::CancelLease(lease), _) => self.on_lease_cancelled(lease, node, turn),
            (Ask::Kill(_, Some(lease)), None) if self.is_alive(&node) => {
                call(node, Ask::ReturnLease { lease, spoiled: true }, turn)
            }
            (Ask::ReturnLease { lease, .. } | Ask::Kill(_, Some(lease)), _) => turn.delete(LEASES, lease),
            (Ask::Push(worker, actor, _), Some(Answer::Pushed(reply))) => {
                self.on_constructed(actor, worker.id, *reply, turn)
            }
            (Ask::AwaitRefDeleted(_, actor), Some(_)) => self.on_ref_deleted(actor, turn),
            (Ask::IsWorkerDead(worker), answer) => {
                self.workers.suspects.remove(&worker);
                if matches!(answer, Some(Answer::Verdict(true))) {
                    self.on_worker_vanished(worker, node, turn);
                }
            }
            (Ask::Prepare { group, round, bundles }, answer) => {
                let verdict = answer.map(|answer| matches!(answer, Answer::Verdict(true)));
                self.on_prepared(group, round, node, bundles, verdict, turn);
            }
            (Ask::Commit { group, round, .. }, _) => self.on_committed(group, round, node, turn),
            (Ask::RemoveBundles { group, bundles }, _) => self.on_bundles_removed(group, node, &bundles),
            (Ask::KeepOnlyWorkers(_) | Ask::KeepOnlyBundles(_), _) => self.on_recovery_step(node, turn),
            (Ask::Kill(..) | Ask::NotifyRestart | Ask::Shutdown | Ask::Push(..) | Ask::AwaitRefDeleted(..), _) => {}
        }
    }

    fn still_wants(&self, Call { node, ask, failures, .. }: &Call) -> bool {
        match ask {
            Ask::Lease(actor, lease, _) => self.actors.is_leasing(actor, lease),
            Ask::Push(worker, actor, _) => self.actors.is_constructing(actor, &worker.id),
            Ask::AwaitRefDeleted(_, actor) => self.actors.is_registered(actor),
            Ask::Prepare { group, round, .. } | Ask::Commit { group, round, .. } => {
                self.groups.awaits(group, *round, node)
            }
            // A worker that its constructor never reached is no actor, and refuses to be killed as one.
            Ask::Kill(_, Some(_)) if *failures >= SUSPICIOUS_FAILURES => false,
            Ask::IsWorkerDead(_) => false,
            _ => self.is_alive(node),
        }
    }

    fn retry(&mut self, failed: Call, turn: &mut Turn) {
        let first = if matches!(failed.ask, Ask::Push(..)) { self.config.push_retry } else { self.config.lease_retry };
        if let Some(worker) = failed.ask.worker().filter(|_| failed.failures >= SUSPICIOUS_FAILURES) {
            if !self.is_alive(&worker.node) {
                return self.on_worker_vanished(worker.id, worker.node, turn);
            } else if self.workers.suspects.insert(worker.id) {
                call(worker.node, Ask::IsWorkerDead(worker.id), turn);
            }
        }
        let after = backoff(first, failed.failures, LONGEST_PAUSE.max(first));
        turn.emit(Effect::Call(Call { after, failures: failed.failures.saturating_add(1), ..failed }));
    }
}
