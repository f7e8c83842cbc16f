//! Runs whose replicas start and end together: one command, or a gang.
//!
//! Such a run first has a tentative lease for each replica. Only when every node has confirmed is it stored as running,
//! and started. Until that moment nothing can have begun, so the leases are given up freely, and gangs cannot deadlock.

mod ranks;

use std::collections::BTreeMap;

use muster_common::{RunId, Time};
use muster_proto::store::RunRecord;
use muster_proto::v1::{Goal, Launch, ResourceUse, RunState};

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
        step.enqueue(id, step.runs.unfinished(&id).queued_at);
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
                self.on_ended(id, rank, failure, held.used, step);
            }
            News::Evicted { cause } => self.stop(id, Ending::new(Reason::Lost, cause), step),
            News::Stranded => {
                if run.stage == Stage::Stopping(RunState::Failed)
                    && let Some(loss) = blame_a_dead_node(id, &run.message, step)
                {
                    self.stop(id, loss, step);
                }
            }
            News::Lost { cause } => self.on_ended(id, rank, Some(Ending::new(Reason::NodeGone, cause)), None, step),
            News::Moved { node, node_name } => step.runs.move_replica(id, rank, node, node_name),
        }
    }

    fn stop(&mut self, id: RunId, ending: Ending, step: &mut Step) {
        let (before, state) = (step.runs.unfinished(&id).stage, ending.reason.state());
        step.runs.stop(id, ending);
        match before {
            Stage::Waiting | Stage::Held => {
                self.withdraw(id, step);
                step.dequeue(id);
                step.runs.finish(id, state, step.turn);
            }
            Stage::Running => step.leases.set_goal(step.runs.unfinished(&id).replicas(), Goal::Stop),
            Stage::Stopping(_) | Stage::Finished(_) => {}
        }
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
        run.stage == Stage::Waiting && run.waiting_for.is_empty() && !self.starting.contains_key(&run.id)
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

    /// The replica's processes are gone, or beyond reach. `failure` is `None` if it succeeded.
    fn on_ended(
        &mut self,
        id: RunId,
        rank: usize,
        failure: Option<Ending>,
        used: Option<ResourceUse>,
        step: &mut Step,
    ) {
        let run = step.runs.unfinished(&id);
        let replicas = run.replicas().len();
        match failure {
            Some(Ending { reason: Reason::NeverStarted, message }) if replicas == 1 && run.stage == Stage::Running => {
                return step.runs.take_back(id, message, step.turn);
            }
            Some(exit @ Ending { reason: Reason::Exited(_), .. }) => {
                self.stop(id, blame_a_dead_node(id, &exit.message, step).unwrap_or(exit), step);
            }
            Some(loss) => self.stop(id, loss, step),
            None => {}
        }
        let mut ended = self.ended.remove(&id).unwrap_or_default();
        ended.insert(rank);
        ended.used = ended.used.and(used);
        if ended.len() < replicas {
            self.ended.insert(id, ended);
        } else {
            step.runs.end_attempt(id, ended.used, step.turn);
        }
    }
}

/// When a node goes, a gang's other replicas often fail for that reason alone. `None` if no node has gone.
fn blame_a_dead_node(id: RunId, failure: &str, step: &Step) -> Option<Ending> {
    let death = step.leases.awaited_death(id, step.turn.membership)?;
    Some(Ending::new(Reason::NodeGone, format!("{failure}, but {death}")))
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
