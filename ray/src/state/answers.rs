//! What becomes of the machine's calls.
//!
//! A call that fails has an unknown outcome, and is made again for as long as it is wanted, which for cleaning up means
//! for as long as its node lives. Each call ends exactly once, in [`RayState::on_call_ended`].
//!
//! A call is *overdue* once a raylet has sat on it, or kept failing it, though it needs nothing but attention. From then
//! until the call ends, that node takes no new work.

use std::time::Duration;

use muster_common::time::backoff;

use super::RayState;
use super::calls::{Answer, Call, Rpc, WorkerAddress};
use super::groups::Prepared;
use super::step::{Effect, Step, Turn, is_alive};

const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// After this many failures something is amiss. Not at once: if a worker has died, its raylet's own report says more,
/// and is usually on its way.
const SUSPICIOUS_FAILURES: u32 = 4;

impl RayState {
    /// `None` if the call failed.
    pub fn on_answer(&mut self, call: Call, answer: Option<Answer>, turn: &mut Turn) {
        if answer.is_none() && self.still_wants(&call, turn) {
            return self.retry(call, turn);
        }
        if call.is_overdue {
            self.on_node_answered(call.node, turn);
        }
        if !matches!(answer, Some(Answer::Unimplemented)) {
            return self.on_call_ended(call, answer, turn);
        }
        // Work that is sent there would never start. This is never answered, so the work moves and no more comes.
        if matches!(call.rpc, Rpc::Lease(..) | Rpc::Prepare { .. }) {
            self.on_node_unanswered(call.node, "a request for a place, which its release of Ray lacks", turn);
            self.deliver_events(turn);
        }
        if let Rpc::Prepare { group, round, .. } = call.rpc {
            self.with_groups(turn, |groups, step| groups.on_prepare_overdue(group, round, call.node, step));
        }
        self.on_call_ended(call, None, turn);
    }

    /// The call has been open for its [`Call::overdue_after`]. It stays open, and must come back marked as overdue.
    pub fn on_overdue(&mut self, call: &Call, turn: &mut Turn) {
        let Some(request) = call.rpc.prompt_request() else { return };
        self.on_node_unanswered(call.node, request, turn);
        if let Rpc::Prepare { group, round, .. } = call.rpc {
            self.with_groups(turn, |groups, step| groups.on_prepare_overdue(group, round, call.node, step));
        }
    }

    /// `answer` is `None` if the call failed, and is no longer wanted.
    fn on_call_ended(&mut self, Call { node, rpc, .. }: Call, answer: Option<Answer>, turn: &mut Turn) {
        match rpc {
            Rpc::Lease(actor, lease, _) => self.with_actors(turn, |actors, step| match answer {
                Some(Answer::Lease(reply)) => actors.on_lease_reply(actor, lease, node, *reply, step),
                _ => actors.return_lease(lease, node, false, step),
            }),
            Rpc::CancelLease(lease) => {
                self.with_actors(turn, |actors, step| actors.on_lease_cancelled(lease, node, step));
            }
            Rpc::ReturnLease { lease, .. } => self.actors.forget_lease(lease),
            Rpc::Kill(_, Some(lease)) => match answer {
                Some(_) => self.actors.forget_lease(lease),
                None => self.with_actors(turn, |actors, step| actors.return_lease(lease, node, true, step)),
            },
            Rpc::Push(worker, actor, _) => {
                if let Some(Answer::Pushed(reply)) = answer {
                    self.with_actors(turn, |actors, step| actors.on_constructed(actor, worker.id, *reply, step));
                }
            }
            Rpc::AwaitRefDeleted(_, actor) => {
                if answer.is_some() {
                    self.with_actors(turn, |actors, step| actors.on_ref_deleted(actor, step));
                }
            }
            Rpc::IsWorkerDead(worker) => {
                self.workers.end_inquiry(&worker);
                match answer {
                    Some(Answer::Verdict(true)) => {
                        self.workers.on_vanished(worker, node, &mut Step::new(turn, &mut self.events));
                    }
                    Some(_) => self.actors.on_worker_confirmed(&worker),
                    None => {}
                }
            }
            Rpc::Prepare { group, round, bundles, .. } => {
                let outcome = match answer {
                    Some(Answer::Verdict(true)) => Prepared::Yes,
                    Some(_) => Prepared::No,
                    None => Prepared::Unknown,
                };
                self.with_groups(turn, |groups, step| groups.on_prepared(group, round, node, bundles, outcome, step));
            }
            Rpc::Commit { group, round, .. } => {
                self.with_groups(turn, |groups, step| groups.on_committed(group, round, node, step));
            }
            Rpc::RemoveBundles { group, bundles } => self.groups.on_bundles_removed(group, node, &bundles),
            Rpc::KeepOnlyWorkers(_) | Rpc::KeepOnlyBundles(_) => {
                self.nodes.on_recovery_call_ended(node, &mut Step::new(turn, &mut self.events));
            }
            Rpc::Kill(_, None) | Rpc::NotifyRestart | Rpc::Shutdown => {}
        }
    }

    fn still_wants(&self, call: &Call, turn: &Turn) -> bool {
        let node_lives = is_alive(turn.membership, &call.node);
        match &call.rpc {
            Rpc::Lease(actor, lease, _) => self.actors.is_leasing(actor, lease),
            Rpc::Push(worker, actor, _) => self.actors.is_constructing(actor, &worker.id),
            Rpc::AwaitRefDeleted(_, actor) => self.actors.is_registered(actor),
            // An overdue one outlives its round, since only its answer shows that the node has recovered.
            Rpc::Prepare { group, round, .. } => {
                self.groups.awaits(group, *round, &call.node) || (call.is_overdue && node_lives)
            }
            Rpc::Commit { group, round, .. } => self.groups.awaits(group, *round, &call.node),
            // A worker that its constructor never reached is no actor, and refuses to be killed as one.
            Rpc::Kill(_, Some(_)) => node_lives && call.failures < SUSPICIOUS_FAILURES,
            Rpc::IsWorkerDead(worker) => node_lives && self.actors.is_unconfirmed(worker),
            Rpc::Kill(_, None)
            | Rpc::CancelLease(_)
            | Rpc::ReturnLease { .. }
            | Rpc::RemoveBundles { .. }
            | Rpc::NotifyRestart
            | Rpc::KeepOnlyWorkers(_)
            | Rpc::KeepOnlyBundles(_)
            | Rpc::Shutdown => node_lives,
        }
    }

    fn retry(&mut self, mut call: Call, turn: &mut Turn) {
        if call.failures >= SUSPICIOUS_FAILURES {
            if let Some(WorkerAddress { id, node, .. }) = call.rpc.worker() {
                let step = &mut Step::new(turn, &mut self.events);
                if !step.is_alive(node) {
                    return self.workers.on_vanished(*id, *node, step);
                }
                self.workers.inquire(*id, *node, step);
            } else if call.overdue_after().is_some() {
                self.on_overdue(&call, turn);
                call.is_overdue = true;
            }
        }
        let first = if matches!(call.rpc, Rpc::Push(..)) { self.config.push_retry } else { self.config.lease_retry };
        let delay = backoff(first, call.failures, LONGEST_PAUSE.max(first));
        call.failures = call.failures.saturating_add(1);
        turn.emit(Effect::Call(call.after(delay)));
    }
}
