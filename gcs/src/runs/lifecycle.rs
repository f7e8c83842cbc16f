//! A run's transitions. Every way of ending goes through [`Runs::finish`], so none can leave an entry behind.

use std::time::Duration;

use muster_common::{RunId, text};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{self, RunState};
use tonic::Status;

use super::run::{Replica, Stage};
use super::{Alarm, Effect, Run, Runs, Spec, Turn};
use crate::nodes::Membership;
use crate::placement::Assignment;
use crate::store::RUNS;

/// Why a run must stop.
pub(super) struct Ending {
    pub state: RunState,
    pub exit_code: Option<i32>,
    pub message: String,
    /// When a node goes, the other replicas often fail before the GCS knows why. This reason then replaces theirs.
    pub is_root_cause: bool,
}

impl Ending {
    pub fn without_code(state: RunState, message: impl Into<String>) -> Self {
        Self { state, exit_code: None, message: message.into(), is_root_cause: false }
    }

    pub fn node_gone(message: String) -> Self {
        Self { is_root_cause: true, ..Self::without_code(RunState::Lost, message) }
    }
}

impl Runs {
    /// A repeat returns the run that the first call made.
    pub fn submit(&mut self, id: RunId, spec: Spec, turn: &mut Turn) -> Result<v1::Run, Status> {
        if let Some(known) = self.get(&id) {
            return Ok(known.describe());
        }
        let mut run = Run::new(id, self.last_ticket + 1, spec, turn.now);
        self.budget.check_fits(run.bytes())?;
        announce(&mut run, turn);
        let described = run.describe();
        self.adopt(run, turn);
        Ok(described)
    }

    pub fn cancel(&mut self, reference: &str, turn: &mut Turn) -> Result<v1::Run, Status> {
        let run = self.find(reference)?;
        let id = run.id;
        let before = run.describe();
        self.stop(id, Ending::without_code(RunState::Cancelled, ""), turn);
        Ok(self.get(&id).map_or(before, Run::describe))
    }

    /// Enters a new or restored run in the tables that its stage calls for.
    pub(super) fn adopt(&mut self, run: Run, turn: &mut Turn) {
        let id = run.id;
        self.last_ticket = self.last_ticket.max(run.ticket);
        if run.state().is_final() {
            return self.archive(run, turn);
        }
        self.budget.add(run.bytes());
        let is_queued = run.stage == Stage::Queued;
        self.live.insert(id, run);
        if is_queued { self.enqueue(id) } else { self.book_leases(id) }
    }

    pub(super) fn reserve(&mut self, id: RunId, spots: Vec<Assignment>, turn: &mut Turn) {
        let run = self.live.get_mut(&id).expect("a queued run is live");
        self.alarms.cancel(run.expiry(), Alarm::Expire(id));
        run.stage = Stage::Reserving;
        for Assignment { node, gpus } in spots {
            let node_name = turn.membership.get(&node).map(|member| member.name.clone()).unwrap_or_default();
            run.replicas.push(Replica {
                node,
                node_name,
                lease: self.rng.u64(..),
                gpus,
                seen: State::Unspecified,
                ended: false,
            });
        }
        self.book_leases(id);
    }

    pub(super) fn on_reserved(&mut self, id: RunId, rank: usize, port: u32, turn: &mut Turn) {
        let Some(run) = self.live.get_mut(&id).filter(|run| run.stage == Stage::Reserving) else { return };
        run.replicas[rank].seen = State::Reserved;
        if rank == 0 {
            run.leader_port = port;
        }
        if run.replicas.iter().all(|replica| replica.seen == State::Reserved) {
            run.stage = Stage::Running { ending: None };
            run.started_at = turn.now;
            run.leader_host = leader_host(&run.replicas, turn.membership);
            run.message.clear();
            announce(run, turn);
            self.book_leases(id);
        }
    }

    /// Puts a run that is still reserving back at its place in the queue.
    pub(super) fn abandon_reservation(&mut self, id: RunId) {
        if self.live.get(&id).is_some_and(|run| run.stage == Stage::Reserving) {
            self.enqueue(id);
        }
    }

    /// The replica's processes are gone, or beyond reach. `failure` is `None` if it succeeded.
    pub(super) fn on_replica_ended(&mut self, id: RunId, rank: usize, failure: Option<Ending>, turn: &mut Turn) {
        self.release_lease(id, rank);
        if let Some(failure) = failure {
            self.stop(id, failure, turn);
        }
        let Some(run) = self.live.get_mut(&id) else { return };
        let Stage::Running { ending } = run.stage else { return };
        match ending {
            _ if !run.replicas.iter().all(|replica| replica.ended) => turn.put(RUNS, id, || run.record()),
            Some(RunState::Lost) if run.attempt < run.spec.retries => {
                run.attempt += 1;
                run.queued_at = turn.now;
                self.enqueue(id);
                announce(self.live.get_mut(&id).expect("it was just queued"), turn);
            }
            Some(state) => self.finish(id, state, turn),
            None => {
                run.exit_code = Some(0);
                self.finish(id, RunState::Succeeded, turn);
            }
        }
    }

    pub(super) fn expire(&mut self, id: RunId, turn: &mut Turn) {
        let Some(deadline) = self.live.get(&id).and_then(|run| run.spec.deadline_ms) else { return };
        let message = format!("no place was found within {}", text::span(Duration::from_millis(deadline)));
        self.stop(id, Ending::without_code(RunState::Expired, message), turn);
    }

    /// The first reason stands, except before its root cause, and except that cancelling overrides a loss, which
    /// could lead to a retry.
    pub(super) fn stop(&mut self, id: RunId, ending: Ending, turn: &mut Turn) {
        let Ending { state, exit_code, message, is_root_cause } = ending;
        self.abandon_reservation(id);
        let Some(run) = self.live.get_mut(&id) else { return };
        if let Stage::Running { ending: Some(first) } = run.stage
            && (first, state) != (RunState::Lost, RunState::Cancelled)
            && !(first == RunState::Failed && is_root_cause)
        {
            return;
        }
        run.exit_code = exit_code;
        run.message = message;
        if run.stage == Stage::Queued {
            return self.finish(id, state, turn);
        }
        run.stage = Stage::Running { ending: Some(state) };
        turn.put(RUNS, id, || run.record());
        self.book_leases(id);
    }

    fn enqueue(&mut self, id: RunId) {
        for rank in 0..self.live[&id].replicas.len() {
            self.release_lease(id, rank);
        }
        let run = self.live.get_mut(&id).expect("only live runs are queued");
        run.stage = Stage::Queued;
        run.replicas = Vec::new();
        run.shape = self.queue.push(run.ticket, id, &run.shape, run.queued_at);
        self.alarms.set(run.expiry(), Alarm::Expire(id));
    }

    fn finish(&mut self, id: RunId, state: RunState, turn: &mut Turn) {
        let mut run = self.live.remove(&id).expect("only live runs finish");
        self.budget.remove(run.bytes());
        self.queue.remove(run.ticket, &run.shape, &mut self.pool);
        self.alarms.cancel(run.expiry(), Alarm::Expire(id));
        run.stage = Stage::Finished(state);
        run.ended_at = turn.now;
        run.spec.env.clear();
        announce(&mut run, turn);
        self.archive(run, turn);
    }

    fn archive(&mut self, run: Run, turn: &mut Turn) {
        let id = run.id;
        let ended_at = run.ended_at.unix_us();
        let bytes = run.bytes();
        for (forgotten, _) in self.finished.insert(id, run, ended_at, bytes) {
            turn.delete(RUNS, forgotten);
        }
    }
}

/// Stores a change of state, and tells whoever follows the run.
fn announce(run: &mut Run, turn: &mut Turn) {
    run.version += 1;
    turn.put(RUNS, run.id, || run.record());
    turn.emit(Effect::Changed(Box::new(run.describe())));
}

/// Where all replicas can reach rank 0. If the GCS knows its node by loopback, it is on the GCS's machine, and a node
/// elsewhere knows the way to that.
fn leader_host(replicas: &[Replica], membership: &Membership) -> String {
    let mut members = replicas.iter().filter_map(|replica| membership.live(&replica.node));
    let Some(leader) = members.next() else { return String::new() };
    match members.find_map(|member| member.gcs_ip) {
        Some(ip) if leader.address.is_plainly_loopback() => ip.to_string(),
        _ => leader.address.host().to_owned(),
    }
}
