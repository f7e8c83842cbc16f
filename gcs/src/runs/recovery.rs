//! Taking nodes and runs back from the store. The nodes' next reports settle all that has happened since.
//!
//! A backup is different: the cluster went on after it was made, so any run in it may have run since. Those that wait
//! are held until an operator releases them, and so is any retry of one that its node no longer knows, and whatever
//! an array has not handed out.

use anyhow::Context;
use muster_common::{RunId, Time};
use muster_proto::store::{RunEnvironment, RunRecord};
use muster_proto::v1::{Goal, RunState};
use prost::Message;
use tonic::Status;

use super::history::History;
use super::leases::{Holder, Part};
use super::ranks::{ENDED_RANKS, EndedRanks};
use super::run::{Replica, Stage};
use super::{Alarm, Effect, Run, Runs, Turn};
use crate::nodes::Member;
use crate::nodes::reports::Report;
use crate::store::{Contents, META, NODES, RESTORED_KEY, RUN_ENV, RUNS};

const HELD: &str = "it may have run since the backup that it was restored from; `muster release` lets it start";
const RELEASES_PER_TURN: usize = 256;

impl Runs {
    pub fn restore(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        for record in contents.take_records(NODES)? {
            let member = Member::restore(record)?;
            if member.death.is_none() {
                self.add_node(&member);
            }
            turn.membership.load(member);
        }
        let is_backup = contents.get(META, RESTORED_KEY).is_some();
        if is_backup {
            turn.delete(META, RESTORED_KEY);
        }
        let history = History::load(contents)?;
        let has_history = history.is_some();
        self.history = history.unwrap_or_default();
        self.last_seq = self.history.totals.last_seq;
        self.fleet.accounts.load(contents, is_backup, turn.now)?;
        self.arrays.load(contents)?;
        self.dependencies.load(contents)?;
        let mut environments = contents.take(RUN_ENV);
        let mut ended_ranks = contents.take(ENDED_RANKS);
        for record in contents.take_records::<RunRecord>(RUNS)? {
            let shown = record.run.as_ref().context("a stored run is empty")?;
            let id = RunId::from_hex(&shown.id)?;
            let env = if shown.state().is_final() { None } else { environments.remove(id.as_ref()) };
            let env = RunEnvironment::decode(env.unwrap_or_default()).context("a stored environment is damaged")?.env;
            let mut ended = EndedRanks::restore(ended_ranks.remove(id.as_ref()).unwrap_or_default())?;
            // Format 1 kept this in the run's own record.
            let ended_in_record = record.replicas.iter().enumerate().filter(|(_, replica)| replica.ended);
            ended_in_record.for_each(|(rank, _)| ended.insert(rank));

            let mut run = Run::restore(record, env, turn.now)?;
            self.last_seq = self.last_seq.max(run.seq);
            if run.state().is_final() {
                if !has_history {
                    self.history.add(&run, None, &mut turn.writes);
                }
                self.runs.load(run);
                continue;
            }
            self.arrays.complete(&mut run, contents)?;
            self.dependencies.add(&run);
            let (stage, is_array) = (run.stage, run.array.is_some());
            self.runs.load(run);
            self.resume(id, ended, turn.now);
            match stage {
                Stage::Waiting if is_backup => self.hold(id, turn),
                Stage::Running if is_backup && is_array => self.hold(id, turn),
                Stage::Running | Stage::Stopping(_) if is_backup => {
                    self.runs.update(&id, |run| run.is_unconfirmed = true);
                }
                Stage::Waiting => self.enqueue(id),
                Stage::Running if is_array => self.enqueue(id),
                Stage::Held => self.keep_held(id),
                _ => {}
            }
        }
        environments.keys().for_each(|orphan| turn.delete(RUN_ENV, orphan));
        self.connect_restored_nodes(turn);
        Ok(())
    }

    /// Until a node reports, readers are shown what its leases leave of it. The scheduler is offered nothing.
    fn connect_restored_nodes(&self, turn: &mut Turn) {
        let with_leases =
            turn.membership.all().filter_map(|member| Some((member.clone(), self.fleet.get(&member.id)?)));
        for (member, leases) in Vec::from_iter(with_leases) {
            let mut available = member.total.clone();
            leases.wanted().values().for_each(|lease| available.subtract(&lease.shape.demand.resources));
            let presumed = Report { available, ..member.unheard() };
            turn.emit(Effect::Joined(Box::new(member), presumed.into()));
        }
    }

    /// Lets one held run start, or with no `id`, some of them all. Returns how many.
    pub fn release(&mut self, id: Option<RunId>, turn: &mut Turn) -> Result<usize, Status> {
        let released = match id {
            Some(id) => vec![id],
            None => self.held.iter().take(RELEASES_PER_TURN).copied().collect(),
        };
        for id in &released {
            if !self.held.remove(id) {
                return Err(Status::failed_precondition(format!(
                    "run {id:.8} is not held; `muster why` says what it does"
                )));
            }
            self.change(*id, turn, |run, _| {
                run.stage = if run.state() == RunState::Running { Stage::Running } else { Stage::Waiting };
                run.is_unconfirmed = false;
                run.message.clear();
            });
            self.enqueue(*id);
        }
        Ok(released.len())
    }

    pub(super) fn hold(&mut self, id: RunId, turn: &mut Turn) {
        self.change(id, turn, |run, _| (run.stage, run.message) = (Stage::Held, HELD.into()));
        self.keep_held(id);
    }

    pub(super) fn keep_held(&mut self, id: RunId) {
        self.held.insert(id);
        self.alarms.set(self.runs.unfinished(&id).expiry(), Alarm::Expire(id));
    }

    /// Wants the leases that the run had.
    fn resume(&mut self, id: RunId, ended: EndedRanks, now: Time) {
        for (part, place, _) in self.stored_leases(self.runs.unfinished(&id), &ended) {
            if self.fleet.get(&place.node).is_some() {
                self.want_started_lease(id, part, &place);
            } else {
                self.await_return(place.node, Holder { lease: place.lease, run: id, part }, now);
            }
        }
        self.hasten(id, now);
        if ended.len() > 0 {
            self.ended_ranks.insert(id, ended);
        }
    }

    pub(super) fn stored_leases(&self, run: &Run, ended: &EndedRanks) -> Vec<(Part, Replica, Goal)> {
        let ranks = run.replicas().iter().enumerate().filter(|(rank, _)| !ended.contains(*rank));
        let ranks = ranks.map(|(rank, replica)| (Part::Rank(rank), replica));
        let batches = self.arrays.batches_of(run.id).map(|batch| (Part::Batch, &batch.place));
        ranks.chain(batches).map(|(part, place)| (part, place.clone(), self.goal_of(run, place.lease))).collect()
    }

    /// For a lease that has been started.
    pub(super) fn goal_of(&self, run: &Run, lease: u64) -> Goal {
        let is_stopped_alone = self.arrays.batch(run.id, lease).is_some_and(|batch| !batch.stop_cause.is_empty());
        if is_stopped_alone || matches!(run.stage, Stage::Stopping(_)) { Goal::Stop } else { Goal::Run }
    }
}
