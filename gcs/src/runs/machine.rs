//! Where the parts meet: each input goes to the part that it concerns, and each part's events to the others.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, RunId, Time, rpc, text};
use muster_proto::v1::{self, Cause, Death, Goal, Limit, Submitter};
use tonic::Status;

use super::arrays::Arrays;
use super::controls::{Actor, Control, Controls, Patience, require_format_3};
use super::dependencies::{self, Dependencies};
use super::effect::{Effect, Turn};
use super::history::{Expired, History};
use super::leases::{self, Lease, LeaseRef, Leases, News, Predecessors};
use super::lifecycle::{self, Lifecycle};
use super::replicas::Replicas;
use super::run::{Dependency, Ending, Reason, Run, Spec, needs_format_3};
use super::scheduler::{Heads, Scheduler, Verdict, Wait};
use super::snapshot::Snapshot;
use super::supervisor::{Step, Supervisor};
use crate::budget::Full;
use crate::machine::{Machine, Row};
use crate::nodes::reports::Report;
use crate::nodes::{Drain, Membership, NodeEntry};
use crate::placement::Pass;
use crate::store::{Contents, META, RESTORED_KEY, RUNS};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Rises with every start of the GCS.
    pub epoch: u64,
    /// How long smaller work may pass a run before nodes are reserved for it.
    pub overtake_for: Duration,
    /// How long it takes for what an owner has had to count half as much.
    pub half_life: Duration,
    pub patience: Patience,
    pub max_unfinished: usize,
    /// In memory.
    pub max_finished: usize,
    pub seed: u64,
}

/// Every method that changes it delivers all events before it returns.
pub struct Runs {
    config: Config,
    runs: Lifecycle,
    leases: Leases,
    scheduler: Scheduler,
    dependencies: Dependencies,
    history: History,
    supervisors: Supervisors,
}

struct Supervisors {
    replicas: Replicas,
    arrays: Arrays,
}

impl Supervisors {
    fn of(&self, run: &Run) -> &dyn Supervisor {
        if run.array.is_some() { &self.arrays } else { &self.replicas }
    }

    fn of_mut(&mut self, run: &Run) -> &mut dyn Supervisor {
        if run.array.is_some() { &mut self.arrays } else { &mut self.replicas }
    }
}

impl Runs {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            runs: Lifecycle::new(config.max_unfinished, config.max_finished),
            leases: Leases::new(config.epoch, config.half_life, config.seed),
            scheduler: Scheduler::new(config.overtake_for),
            dependencies: Dependencies::new(),
            history: History::default(),
            supervisors: Supervisors { replicas: Replicas::new(), arrays: Arrays::new() },
        }
    }

    /// Takes nodes and runs back from the store. The nodes' next reports settle all that has happened since.
    pub fn restore(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        let is_from_backup = contents.get(META, RESTORED_KEY).is_some();
        if is_from_backup {
            turn.delete(META, RESTORED_KEY);
        }
        self.load(contents, is_from_backup, turn)?;
        for id in Vec::from_iter(self.runs.live(..).map(|(id, _)| *id)) {
            let run = self.runs.unfinished(&id);
            for (place, lease) in self.supervisors.of(run).leases_of(run) {
                self.leases.resume(place, lease, turn.now);
            }
            self.stop_waiting_if_ending(id, turn.now);
            self.runs.resume(id, is_from_backup, turn);
            self.deliver_events(turn);
        }
        self.cancel_those_without_variables(turn);
        self.leases.connect_nodes(turn);
        Ok(())
    }

    /// A repeat returns the run that the first call made, if that is still in memory.
    pub fn submit(&mut self, id: RunId, mut spec: Spec, turn: &mut Turn) -> Result<v1::Run, Status> {
        if let Some(known) = self.runs.get_any(&id) {
            return Ok(known.describe());
        }
        if needs_format_3(&spec.shown) {
            require_format_3(turn.format)?;
        }
        let limits = self.scheduler.limits();
        if !limits.is_empty() {
            limits.fill_in(Arc::make_mut(&mut spec.shown));
            limits.admit(&spec.shown, None, spec.shown.submitter() != Submitter::User)?;
        }
        let dependencies = spec.dependencies.iter().map(|seen| self.refresh(*seen)).collect::<Result<Vec<_>, _>>()?;
        let waiting_for = dependencies.iter().filter(|it| !it.state.is_final()).map(|it| it.id).collect();
        let mut run = Run { version: 1, waiting_for, ..Run::new(id, self.runs.next_seq(), spec, turn.now) };
        run.lost_after = self.config.patience.for_run(&run.spec);
        self.runs.budget.check_fits(run.bytes())?;
        self.scheduler.check_has_lane_for(&run.shape)?;

        let (admitted, failure) = (run.describe(), dependencies.into_iter().find_map(|ended| run.ending_after(ended)));
        self.index(&run);
        self.runs.admit(run, turn);
        self.deliver_events(turn);
        let Some(failure) = failure else { return Ok(admitted) };
        self.stop(id, failure, turn);
        self.deliver_events(turn);
        Ok(self.runs.get_any(&id).map_or(admitted, Run::describe))
    }

    /// Returns the run as it then is. `None` if it had ended.
    pub fn control(
        &mut self,
        id: RunId,
        actor: &Actor,
        control: Control,
        turn: &mut Turn,
    ) -> Result<Option<v1::Run>, Status> {
        let outcome = self.with_controls(id, actor, turn, |controls| controls.apply(control)).transpose()?;
        Ok(outcome.and_then(|()| self.runs.get_any(&id)).map(Run::describe))
    }

    /// For an owner who has no token left. Nothing more of theirs starts until an admin releases it.
    pub fn hold_all_of(&mut self, owner: &str, by: &str, turn: &mut Turn) {
        let actor = Actor { name: by.into(), is_admin: true };
        let theirs = self
            .runs
            .live(..)
            .filter(|(_, run)| run.spec.owner == owner || run.spec.submitted_by == owner)
            .map(|(id, _)| *id);
        for id in Vec::from_iter(theirs) {
            self.with_controls(id, &actor, turn, |controls| {
                controls.hold_for_good("its owner's last token was revoked")
            });
        }
    }

    /// Lets some of the held runs start. Returns how many: 0 once none is held.
    pub fn release_some(&mut self, by: &str, turn: &mut Turn) -> usize {
        self.deliver_after(turn, |this, turn| this.runs.release_some(by, turn))
    }

    pub fn set_limit(&mut self, limit: Limit, turn: &mut Turn) -> Result<Limit, Status> {
        require_format_3(turn.format)?;
        self.scheduler.change_limits(|limits| limits.set(limit, &mut turn.writes), &self.leases)
    }

    pub fn clear_limit(&mut self, owner: &str, turn: &mut Turn) -> Result<Limit, Status> {
        self.scheduler.change_limits(|limits| limits.clear(owner, &mut turn.writes), &self.leases)
    }

    pub fn forget(&mut self, expired: Expired, turn: &mut Turn) {
        expired.ids.iter().for_each(|id| self.runs.forget(id));
        self.history.forget(expired, &mut turn.writes);
    }

    pub fn join(
        &mut self,
        node: NodeEntry,
        report: Arc<Report>,
        predecessors: Predecessors,
        turn: &mut Turn,
    ) -> Result<(), Full> {
        self.deliver_after(turn, |this, turn| this.leases.join(node, report, predecessors, turn))
    }

    pub fn on_report(&mut self, node: NodeId, report: Arc<Report>, turn: &mut Turn) {
        self.deliver_after(turn, |this, turn| this.leases.on_report(node, report, turn));
    }

    pub fn on_contact(&mut self, node: NodeId, is_answering: bool, turn: &mut Turn) {
        self.deliver_after(turn, |this, _| this.leases.on_contact(node, is_answering));
    }

    /// The node takes no more work, and what it still has at the `deadline` is stopped.
    pub fn drain(&mut self, node: NodeId, deadline: Time, reason: &str, turn: &mut Turn) {
        self.set_drain(node, Some(Drain::by_operator(deadline)), reason, turn);
    }

    pub fn undrain(&mut self, node: NodeId, turn: &mut Turn) {
        self.set_drain(node, None, "", turn);
    }

    /// With no `reason`, the device takes work again.
    pub fn drain_gpu(
        &mut self,
        node: NodeId,
        index: u32,
        reason: Option<String>,
        turn: &mut Turn,
    ) -> Result<(), Status> {
        require_format_3(turn.format)?;
        let leases = self.leases.on(&node).ok_or_else(|| Status::not_found("the node is gone"))?;
        let (mut maintenance, gpus) = (leases.maintenance.clone(), leases.devices());
        let has = text::count(gpus.len(), "GPU");
        let lacks =
            || Status::invalid_argument(format!("node {} has {has}, counted from 0, so no GPU {index}", leases.name));
        maintenance.set_drained(gpus.get(index as usize).ok_or_else(lacks)?, reason);
        maintenance.keep_only(gpus);
        self.deliver_after(turn, |this, turn| this.leases.set_maintenance(node, maintenance, turn));
        Ok(())
    }

    pub fn mark_dead(&mut self, node: NodeId, death: Death, turn: &mut Turn) {
        self.deliver_after(turn, |this, turn| this.leases.mark_dead(node, death, turn));
    }

    /// For an operator, who knows that a dead node is not coming back. Returns whether that is news.
    pub fn give_up_on(&mut self, node: NodeId, turn: &mut Turn) -> bool {
        self.deliver_after(turn, |this, turn| this.leases.give_up_on(node, turn))
    }

    /// Places what fits now, so that one list can take a node's old leases away and bring it new ones.
    pub fn refill(&mut self, turn: &mut Turn) {
        self.update_scheduler(turn);
        self.place_waiting(turn);
    }

    /// Every run in the queue, in the order in which they are tried.
    pub fn queue(&self, now: Time) -> impl Iterator<Item = RunId> {
        self.scheduler.in_order(&self.leases, now)
    }

    pub fn heads(&self) -> Heads {
        self.scheduler.heads()
    }

    /// `None` unless the run is in the queue.
    pub(super) fn wait_of(&self, id: &RunId, now: Time) -> Option<Wait> {
        let run = self.runs.get(id).filter(|run| self.supervisors.of(run).is_queued(run))?;
        Some(self.scheduler.wait_of(run, &self.leases, now))
    }

    /// The leases that the stored state calls for, by node: all but the tentative ones.
    pub fn started_leases(&self) -> BTreeSet<(NodeId, u64, Goal)> {
        let started = self.leases.all().filter(|(_, lease)| !lease.is_tentative());
        started.map(|(node, lease)| (node, lease.id, lease.goal)).collect()
    }

    /// Gives each part what it has stored. Nothing is decided yet.
    fn load(&mut self, contents: &mut Contents, is_from_backup: bool, turn: &mut Turn) -> anyhow::Result<()> {
        let records = contents.take_records(RUNS)?;
        self.leases.load(contents, is_from_backup, turn)?;
        self.scheduler.change_limits(|limits| limits.load(contents), &self.leases)?;
        self.dependencies.load(contents)?;
        self.supervisors.replicas.load(contents, &records)?;
        self.supervisors.arrays.load(contents)?;
        let mut runs = lifecycle::restore(records, contents, turn.now, &mut turn.writes)?;
        self.dependencies.drop_those_met(&mut runs);
        self.history.load(contents, &runs, &mut turn.writes)?;
        runs.iter().filter(|run| !run.state().is_final()).for_each(|run| self.index(run));
        self.runs.load(runs, self.history.totals().last_seq);
        Ok(())
    }

    /// For an unfinished run, new or stored.
    fn index(&mut self, run: &Run) {
        self.dependencies.add(run);
        if run.array.is_some() {
            self.supervisors.arrays.add(run);
        }
    }

    /// It was looked up off the lock, and may have ended since.
    fn refresh(&self, seen: Dependency) -> Result<Dependency, Status> {
        match self.runs.get_any(&seen.id) {
            Some(run) => Ok(run.as_dependency()),
            None if seen.state.is_final() => Ok(seen),
            None => Err(rpc::unavailable(format!("run {:.8} has only just ended; try again", seen.id))),
        }
    }

    fn update_scheduler(&mut self, turn: &Turn) {
        for (node, capacity) in self.leases.changed_capacities(turn.membership) {
            self.scheduler.set_node(node, capacity);
        }
        self.leases.changed_owners().for_each(|owner| self.scheduler.on_share_changed(owner, &self.leases));
    }

    fn place_waiting(&mut self, turn: &mut Turn) {
        let mut pass = Pass::default();
        while let Some((id, assignments)) = self.scheduler.place_next(&mut pass, &self.leases, turn.now) {
            let (run, by_rank) = (self.runs.unfinished(&id), assignments.into_iter().enumerate());
            let places = by_rank.map(|(rank, at)| self.leases.add_tentative(run, rank, at, turn.now)).collect();
            self.scheduler.on_share_changed(&run.shape.lane.owner, &self.leases);
            self.supervise(id, turn, |supervisor, step| supervisor.on_placed(id, places, step));
        }
    }

    fn preempt(&mut self, turn: &mut Turn) {
        for Verdict { for_run, victims } in self.scheduler.preempt(&self.leases, turn.now) {
            let message = format!("it was preempted for {}", self.runs.unfinished(&for_run).mention());
            for victim in victims {
                let news = News::Evicted(Ending::new(Reason::Interrupted(Cause::Preempted), message.clone()));
                self.supervise(victim.run, turn, |supervisor, step| supervisor.on_lease(victim, news, step));
            }
        }
    }

    fn set_drain(&mut self, node: NodeId, drain: Option<Drain>, reason: &str, turn: &mut Turn) {
        let Some(mut maintenance) = self.leases.on(&node).map(|it| it.maintenance.clone()) else { return };
        maintenance.drain_reason = reason.into();
        self.leases.set_maintenance(node, maintenance, turn);
        self.deliver_after(turn, |this, turn| this.leases.set_drain(node, drain, turn));
    }

    /// `None` if the run has ended.
    fn with_controls<T>(
        &mut self,
        id: RunId,
        actor: &Actor,
        turn: &mut Turn,
        act: impl FnOnce(&mut Controls) -> T,
    ) -> Option<T> {
        let patience = self.config.patience;
        self.deliver_after(turn, |this, turn| {
            this.supervise(id, turn, |supervisor, step| act(&mut Controls { id, actor, patience, supervisor, step }))
        })
    }

    fn stop(&mut self, id: RunId, ending: Ending, turn: &mut Turn) {
        self.supervise(id, turn, |supervisor, step| supervisor.stop(id, ending, step));
    }

    /// Their token was lost, or the backup left them out. A command that started without them could do anything.
    fn cancel_those_without_variables(&mut self, turn: &mut Turn) {
        let bereft =
            self.runs.live(..).filter(|(_, run)| run.env.is_none() && !run.variables.is_empty() && !run.is_cancelled);
        for id in Vec::from_iter(bereft.map(|(id, _)| *id)) {
            // It may have ended with a run that it waited for.
            if self.runs.get(&id).is_some() {
                self.runs.mark_cancelled(id, "");
                self.stop(id, Ending::new(Reason::Cancelled, "the store has lost its variables"), turn);
                self.stop_waiting_if_ending(id, turn.now);
                self.deliver_events(turn);
            }
        }
    }

    fn stop_waiting_if_ending(&mut self, id: RunId, now: Time) {
        if self.runs.get(&id).is_some_and(Run::is_ending_for_good) {
            self.leases.stop_waiting_for(id, now);
        }
    }

    /// Does nothing if the run has ended, as it may have since an event was raised.
    fn supervise<T>(
        &mut self,
        id: RunId,
        turn: &mut Turn,
        act: impl FnOnce(&mut dyn Supervisor, &mut Step) -> T,
    ) -> Option<T> {
        let Self { runs, leases, scheduler, supervisors, .. } = self;
        let supervisor = supervisors.of_mut(runs.get(&id)?);
        Some(act(supervisor, &mut Step { runs, leases, scheduler, turn }))
    }

    fn deliver_after<T>(&mut self, turn: &mut Turn, act: impl FnOnce(&mut Self, &mut Turn) -> T) -> T {
        let outcome = act(self, turn);
        self.deliver_events(turn);
        outcome
    }

    /// The lifecycle's go first, so that all that follows from one piece of news is done before the next is heard.
    fn deliver_events(&mut self, turn: &mut Turn) {
        loop {
            if let Some(event) = self.runs.next_event() {
                self.on_run_event(event, turn);
            } else if let Some(event) = self.leases.next_event() {
                self.on_lease_event(event, turn);
            } else if let Some(event) = self.dependencies.next_event() {
                self.on_dependency_ended(event, turn);
            } else {
                return;
            }
        }
    }

    fn on_run_event(&mut self, event: lifecycle::Event, turn: &mut Turn) {
        use lifecycle::Event;
        match event {
            Event::Ready(id) => _ = self.supervise(id, turn, |supervisor, step| supervisor.on_ready(id, step)),
            Event::Expired(id, ending) => self.stop(id, ending, turn),
            Event::Stopping(id) => self.stop_waiting_if_ending(id, turn.now),
            Event::Finished(run) => {
                self.scheduler.release_nodes_of(&run);
                self.dependencies.on_finished(&run);
                self.history.add(&run, &mut turn.writes);
            }
        }
    }

    fn on_lease_event(&mut self, event: leases::Event, turn: &mut Turn) {
        use leases::Event;
        match event {
            Event::Lease(lease, news) => {
                self.supervise(lease.run, turn, |supervisor, step| supervisor.on_lease(lease, news, step));
            }
            Event::Running { run, trouble } => self.runs.on_seen_running(run, &trouble, turn),
            Event::OutOfTouch { run, node_name } => {
                self.runs.on_out_of_touch(run, &node_name, turn);
                self.stop_waiting_if_ending(run, turn.now);
            }
            Event::GivenUp { run, node_name } => self.runs.on_given_up(run, &node_name),
            Event::BackInTouch(run) => self.runs.on_back_in_touch(run, turn),
            Event::NodeLeft(node) => self.scheduler.remove_node(&node),
        }
    }

    fn on_dependency_ended(&mut self, dependencies::Event { dependent, ended }: dependencies::Event, turn: &mut Turn) {
        match self.runs.get(&dependent).and_then(|run| run.ending_after(ended)) {
            Some(failure) => self.stop(dependent, failure, turn),
            None => self.runs.on_dependency_met(dependent, ended.id, turn),
        }
    }
}

impl Machine for Runs {
    type Effect = Effect;
    type Snapshot = Snapshot;

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            runs: self.runs.snapshot(),
            history: self.history.totals(),
            open_tasks: self.supervisors.arrays.snapshot(),
            ended_ranks: self.supervisors.replicas.snapshot(),
            usage: self.leases.usage().clone(),
            limits: self.scheduler.limits().clone(),
        }
    }

    fn next_time(&self) -> Time {
        let Self { runs, leases, scheduler, dependencies, supervisors, .. } = self;
        let times = [runs.next_time(), leases.next_time(), scheduler.next_time(), dependencies.next_time()];
        times.into_iter().fold(supervisors.arrays.next_time(), Time::min)
    }

    fn on_time(&mut self, turn: &mut Turn) {
        self.deliver_after(turn, |this, _| this.dependencies.on_time());
        let Self { runs, leases, scheduler, supervisors, .. } = self;
        supervisors.arrays.on_time(&mut Step { runs, leases, scheduler, turn });
        self.scheduler.review(&self.leases, turn.now);
        // Placing comes first, so that a run that fits is not failed by a deadline that passed a moment ago.
        self.place_waiting(turn);
        self.deliver_after(turn, Self::preempt);
        self.deliver_after(turn, |this, turn| this.runs.on_time(turn.now));
        self.deliver_after(turn, |this, turn| this.leases.on_time(turn));
    }

    fn on_clock_step(&mut self, turn: &mut Turn) {
        self.runs.on_clock_step();
        self.leases.on_clock_step(turn.membership);
    }

    fn settle(&mut self, turn: &mut Turn) {
        self.runs.settle(turn);
        self.dependencies.flush(&mut turn.writes);
        self.history.flush(&mut turn.writes);
        self.supervisors.replicas.flush(&mut turn.writes);
        self.supervisors.arrays.flush(&mut turn.writes);
        self.update_scheduler(turn);
        let launch = |lease: LeaseRef| {
            let run = self.runs.unfinished(&lease.run);
            self.supervisors.of(run).launch(run, lease)
        };
        self.leases.settle(launch, turn);
    }

    fn check_invariants(&self, membership: &Membership) {
        let Self { runs, leases, supervisors, .. } = self;
        let unfinished = || runs.live(..).map(|(_, run)| run);
        let placed = leases.all().filter(|(_, lease)| lease.is_tentative()).map(|(_, lease)| lease.run).collect();
        runs.check_invariants(&placed);
        leases.check_invariants(membership);
        self.dependencies.check_invariants(runs);
        supervisors.replicas.check_invariants(runs);
        supervisors.arrays.check_invariants(runs);
        let queued = unfinished().filter(|run| supervisors.of(run).is_queued(run));
        self.scheduler.check_invariants(queued, &placed, leases);

        // Each lease that a run calls for is either asked of its node or stranded, and there is no other.
        let key = |node: NodeId, lease: &Lease| (node, lease.id, lease.run, lease.rank, lease.goal);
        let called_for = unfinished().flat_map(|run| supervisors.of(run).leases_of(run));
        assert_eq!(
            BTreeSet::from_iter(called_for.map(|(place, lease)| key(place.node, &lease))),
            leases.all().map(|(node, lease)| key(node, lease)).collect()
        );
        for run in unfinished() {
            assert_eq!(run.out_of_touch.is_some(), leases.awaited_death(run.id, membership).is_some());
        }
    }
}
