//! Runs whose replicas start and end together: one command, or a gang.
//!
//! Such a run first has a tentative lease for each replica. Only when every node has confirmed is it stored as running,
//! and started. Until that moment nothing can have begun, so the leases are given up freely, and gangs cannot deadlock.

mod ranks;

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::{RunId, Time};
use muster_proto::store::RunRecord;
use muster_proto::v1::{Cause, Goal, HeldLease, Lack, Launch, RunState};
use tonic::Status;

use self::ranks::ENDED_RANKS;
pub use self::ranks::EndedRanks;
use super::leases::{Lease, LeaseRef, News};
use super::lifecycle::Lifecycle;
use super::run::{Ending, Place, Placement, Reason, Run, Stage};
use super::supervisor::{Step, Supervisor};
use crate::budget::Budget;
use crate::machine::{Rows, Table, Writes};
use crate::nodes::Membership;
use crate::store::Contents;

pub struct Replicas {
    starting: BTreeMap<RunId, Starting>,
    /// Only of gangs that have partly ended.
    ended: Table<RunId, EndedRanks>,
}

/// A run whose leases are tentative.
struct Starting {
    /// By rank.
    places: Vec<Place>,
    confirmed: usize,
    master_port: u32,
}

impl Supervisor for Replicas {
    fn on_ready(&mut self, id: RunId, step: &mut Step) {
        step.enqueue(id, step.runs.unfinished(&id).queued_at, 1);
    }

    fn leave_queue(&mut self, id: RunId, step: &mut Step) {
        self.withdraw(id, step);
        step.dequeue(id);
    }

    fn on_placed(&mut self, id: RunId, places: Vec<Place>, step: &mut Step) {
        step.runs.pause_deadline(id);
        self.starting.insert(id, Starting { places, confirmed: 0, master_port: 0 });
    }

    fn on_lease(&mut self, LeaseRef { run: id, rank, .. }: LeaseRef, news: News, step: &mut Step) {
        let run = step.runs.unfinished(&id);
        match news {
            News::Confirmed { port } => self.on_confirmed(id, rank, port, step),
            News::Withdrawn => {
                if self.withdraw(id, step) {
                    step.runs.resume_deadline(id);
                    self.on_ready(id, step);
                }
            }
            News::Progressed(_) => {}
            News::Ended(held) => {
                let failure = Ending::of_lease(&held, &run.replicas()[rank].node_name, run.spec.replicas.map(|_| rank));
                self.on_ended(id, rank, failure, &held, step);
            }
            News::Evicted(ending) if run.stage == Stage::Running => {
                let suspect = run.replicas()[rank].node_name.clone();
                if ending.reason.cause() == Cause::Preempted {
                    step.runs.count_preemption(id);
                }
                self.stop_blaming(&suspect, id, ending, step);
            }
            News::Evicted(_) => {}
            News::Stranded => {
                if run.stage == Stage::Stopping(RunState::Failed)
                    && let Some((node_name, loss)) = blame_a_dead_node(id, &run.message, step)
                {
                    self.stop_blaming(&node_name, id, loss, step);
                }
            }
            News::Lost { cause } => {
                self.on_ended(id, rank, Some(Ending::new(Reason::NodeGone, cause)), &HeldLease::default(), step);
            }
            News::Moved { node, node_name } => step.runs.move_replica(id, rank, node, node_name),
        }
    }

    fn stop(&mut self, id: RunId, ending: Ending, step: &mut Step) {
        self.stop_blaming("", id, ending, step);
    }

    fn interrupt(&mut self, id: RunId, cause: Cause, message: String, step: &mut Step) {
        self.stop(id, Ending::new(Reason::Interrupted(cause), message), step);
    }

    fn cancel_task(&mut self, id: RunId, _: u32, _: &mut Step) -> Result<(), Status> {
        Err(Status::invalid_argument(format!("run {id:.8} is not an array, so it has no tasks")))
    }

    fn leases_of<'a>(&'a self, run: &'a Run) -> Vec<(&'a Place, Lease)> {
        let (places, goal) = match self.starting.get(&run.id) {
            Some(starting) => (&starting.places[..], Goal::Reserve),
            None => (run.replicas(), run.goal()),
        };
        let (ended, began) = (self.ended.get(&run.id), Time::from_unix_ms(run.started_at_ms));
        let unended = places.iter().enumerate().filter(|(rank, _)| ended.is_none_or(|ended| !ended.contains(*rank)));
        unended.map(|(rank, place)| (place, Lease::new(run, rank, place, goal, began))).collect()
    }

    fn is_queued(&self, run: &Run) -> bool {
        run.stage == Stage::Waiting && run.is_due() && !self.starting.contains_key(&run.id)
    }

    fn launch(&self, run: &Run, lease: LeaseRef) -> Launch {
        run.launch(lease.rank, run.attempt)
    }
}

impl Replicas {
    pub fn new() -> Self {
        let bounded_by_runs = Budget::new("ended_ranks", usize::MAX, usize::MAX);
        Self { starting: BTreeMap::new(), ended: Table::new(Some(ENDED_RANKS), bounded_by_runs, bounded_by_runs) }
    }

    pub fn snapshot(&self) -> Rows<RunId, EndedRanks> {
        self.ended.snapshot()
    }

    pub fn load(&mut self, contents: &mut Contents, runs: &[RunRecord]) -> anyhow::Result<()> {
        for (id, record) in contents.take(ENDED_RANKS) {
            self.ended.load(RunId::parse(&id)?, EndedRanks::restore(record)?);
        }
        // Format 1 kept this in the run's own record.
        for record in runs {
            let Some(run) = record.run.as_ref().filter(|run| !run.state().is_final()) else { continue };
            for (rank, _) in record.replicas.iter().enumerate().filter(|(_, replica)| replica.ended) {
                let id = RunId::from_hex(&run.id)?;
                let mut ended = self.ended.remove(&id).unwrap_or_default();
                ended.insert(rank);
                self.ended.insert(id, ended);
            }
        }
        Ok(())
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        self.ended.flush(writes);
    }

    pub fn check_invariants(&self, runs: &Lifecycle) {
        self.ended.check_invariants();
        assert!(self.ended.live(..).all(|(id, _)| runs.unfinished(id).placement.is_some()));
        for (id, starting) in &self.starting {
            let run = runs.unfinished(id);
            assert_eq!((run.stage, starting.places.len()), (Stage::Waiting, run.shape.replicas));
        }
        for (id, run) in runs.live(..) {
            let is_started = run.array.is_none() && matches!(run.stage, Stage::Running | Stage::Stopping(_));
            assert_eq!(run.replicas().len(), if is_started { run.shape.replicas } else { 0 }, "run {id}");
        }
    }

    fn on_confirmed(&mut self, id: RunId, rank: usize, port: u32, step: &mut Step) {
        let Some(starting) = self.starting.get_mut(&id) else { return };
        starting.confirmed += 1;
        if rank == 0 {
            starting.master_port = port;
        }
        if starting.confirmed < starting.places.len() {
            return;
        }
        let Starting { places, master_port, .. } = self.starting.remove(&id).expect("it was just found");
        step.dequeue(id);
        step.leases.set_goal(&places, Goal::Run);
        let master_host = master_host(&places, step.turn.membership);
        step.runs.start(id, Some(Placement { replicas: places, master_host, master_port }), step.turn);
    }

    /// Gives up the run's tentative leases. Returns whether it had any.
    fn withdraw(&mut self, id: RunId, step: &mut Step) -> bool {
        let Some(starting) = self.starting.remove(&id) else { return false };
        starting.places.iter().for_each(|place| step.leases.withdraw(place));
        true
    }

    /// `suspect` is the name of a node, or is empty.
    fn stop_blaming(&mut self, suspect: &str, id: RunId, ending: Ending, step: &mut Step) {
        let run = step.runs.unfinished(&id);
        let (before, cause_before, state) = (run.stage, run.stop_cause, ending.reason.state());
        step.runs.stop(id, ending, suspect);
        let run = step.runs.unfinished(&id);
        match before {
            Stage::Waiting | Stage::Held => {
                self.leave_queue(id, step);
                return step.runs.finish(id, state, step.turn);
            }
            _ if (run.stage, run.stop_cause) == (before, cause_before) && !run.is_cancelled => return,
            _ if run.is_interrupted() => step.leases.interrupt(run.replicas()),
            _ => step.leases.set_goal(run.replicas(), Goal::Stop),
        }
        // The last of its replicas may be on a node that is waited for.
        keep_sound_nodes(run.lost_after + Duration::from_millis(run.spec.grace_ms()), id, step);
    }

    /// The replica's processes are gone, or beyond reach. `failure` is `None` if it succeeded.
    fn on_ended(&mut self, id: RunId, rank: usize, failure: Option<Ending>, held: &HeldLease, step: &mut Step) {
        let run = step.runs.unfinished(&id);
        let (replicas, node_name, stage) = (run.replicas().len(), run.replicas()[rank].node_name.clone(), run.stage);
        let run_time = Duration::from_millis(held.used.unwrap_or_default().run_time_ms);
        step.leases.on_command_ended(&run.shape.lane.owner, held.used, run_time);
        let is_lacking = held.lacks() != Lack::Unspecified;
        match is_lacking.then(|| step.pass_over(id, &node_name, held, false)).flatten().or(failure) {
            Some(Ending { reason: Reason::NeverStarted, message }) if replicas == 1 && stage == Stage::Running => {
                return step.runs.take_back(id, message, step.turn);
            }
            Some(exit @ Ending { reason: Reason::Exited(_), .. }) => {
                let (suspect, ending) = blame_a_dead_node(id, &exit.message, step).unwrap_or((node_name, exit));
                self.stop_blaming(&suspect, id, ending, step);
            }
            Some(limit @ Ending { reason: Reason::TimeLimit(_), .. }) => self.stop(id, limit, step),
            Some(loss) => self.stop_blaming(&node_name, id, loss, step),
            None => {}
        }
        let mut ended = self.ended.remove(&id).unwrap_or_default();
        ended.insert(rank);
        ended.used = ended.used.and(held.used);
        ended.printed.extend((held.printed > 0).then_some((rank as u32, held.printed)));
        if ended.len() < replicas {
            self.ended.insert(id, ended);
        } else {
            keep_sound_nodes(Duration::ZERO, id, step);
            step.runs.end_attempt(id, ended.used, &ended.printed, step.turn);
            // Nodes do not stand idle through a pause, or a hold.
            if let Some(run) = step.runs.get(&id).filter(|run| !self.is_queued(run)) {
                step.scheduler.release_nodes_of(run);
            }
        }
    }
}

/// A gang that has gone wrong restarts in place, so others must not take its nodes as its replicas end one by one. One
/// that has used up its time limit has had its turn.
fn keep_sound_nodes(restarts_within: Duration, id: RunId, step: &mut Step) {
    let run = step.runs.unfinished(&id);
    if run.replicas().len() > 1 && run.will_retry() && matches!(run.stop_cause, Cause::Lost | Cause::Failure) {
        // After a failure, the suspect is kept too, in case that there is no other.
        let is_kept = |place: &&Place| run.stop_cause == Cause::Failure || place.node_name != run.attempts.suspect;
        let nodes = run.replicas().iter().filter(is_kept).map(|place| place.node);
        step.scheduler.keep_nodes_of(run, nodes, restarts_within, step.turn.now);
    } else {
        step.scheduler.release_nodes_of(run);
    }
}

/// When a node goes, a gang's other replicas often fail for that reason alone. Returns its name, if one has gone.
fn blame_a_dead_node(id: RunId, failure: &str, step: &Step) -> Option<(String, Ending)> {
    let (node_name, death) = step.leases.awaited_death(id, step.turn.membership)?;
    Some((node_name, Ending::new(Reason::NodeGone, format!("{failure}, but {death}"))))
}

/// Where all replicas can reach rank 0. If the GCS knows its node by loopback, it is on the GCS's machine, and a node
/// elsewhere knows the way to that.
fn master_host(places: &[Place], membership: &Membership) -> String {
    let mut nodes = places.iter().filter_map(|place| membership.live(&place.node));
    let Some(master) = nodes.next() else { return String::new() };
    match nodes.find_map(|node| node.gcs_ip) {
        Some(ip) if master.address.is_plainly_loopback() => ip.to_string(),
        _ => master.address.host().to_owned(),
    }
}
