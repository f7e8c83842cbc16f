//! The state machine for Muster's own nodes and the runs on them.
//!
//! A run waits in the [`queue`], is reserved on all of its nodes, and only then is stored as running and started.
//! Until that moment nothing can have begun, so a reservation is given up freely, and gangs cannot deadlock. What
//! each node should hold, and what it says it holds, meet in [`leases`].

mod claims;
pub(crate) mod dispatch;
mod leases;
mod lifecycle;
mod nodes;
mod queue;
mod run;
mod spec;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, RunId, Time, text};
use muster_proto::Word;
use muster_proto::store::RunRecord;
use muster_proto::v1::{self, Explanation, RunState, SetLeasesRequest, Verdict};
use tonic::Status;

use crate::machine::Alarms;
use crate::machine::Archive;
use crate::machine::Machine;
use crate::machine::{Budget, MIB};
use crate::nodes::reports::Report;
use crate::nodes::{Member, Members, Membership};
use crate::placement::CapacityIndex;
use crate::store::{Contents, NODES, RUNS};
use leases::Tenancy;
use queue::Queue;
pub use run::Run;
use run::Stage;
pub use spec::Spec;

type Turn<'a> = crate::machine::Turn<'a, Effect>;

#[derive(Debug)]
pub enum Effect {
    /// Start hearing from the node.
    Joined(Box<Member>, Arc<Report>),
    /// Stop hearing from it. `dismiss` tells its raylet to exit.
    Gone {
        node: NodeId,
        dismiss: bool,
    },
    /// The outcome must come back through [`Runs::on_leases_set`].
    SetLeases {
        node: NodeId,
        request: SetLeasesRequest,
        after: Duration,
    },
    Changed(Box<v1::Run>),
}

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Rises with every start of the GCS.
    pub epoch: u64,
    /// How long smaller work may pass a run before room is held for it.
    pub patience: Duration,
    pub max_unfinished: usize,
    pub max_finished: usize,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    Expire(RunId),
    EndDrain(NodeId),
    Reopen(NodeId),
}

pub struct Runs {
    epoch: u64,
    live: BTreeMap<RunId, Run>,
    budget: Budget,
    finished: Archive<RunId, Run>,
    queue: Queue,
    pool: CapacityIndex,
    tenancies: BTreeMap<NodeId, Tenancy>,
    /// Nodes whose leases or reports changed in this turn.
    touched: BTreeSet<NodeId>,
    alarms: Alarms<Alarm>,
    last_ticket: u64,
    rng: fastrand::Rng,
}

impl Runs {
    pub fn new(config: Config) -> Self {
        Self {
            epoch: config.epoch,
            live: BTreeMap::new(),
            budget: Budget::new("unfinished_runs", config.max_unfinished, 512 * MIB),
            finished: Archive::new(Budget::new("finished_runs", config.max_finished, 64 * MIB)),
            queue: Queue::new(config.patience),
            pool: CapacityIndex::default(),
            tenancies: BTreeMap::new(),
            touched: BTreeSet::new(),
            alarms: Alarms::default(),
            last_ticket: 0,
            rng: fastrand::Rng::with_seed(config.seed),
        }
    }

    /// Takes back what was stored. The nodes' next reports settle everything that happened since.
    pub fn restore(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        for record in contents.take_records(NODES)? {
            let member = Member::restore(record)?;
            if member.death.is_none() {
                self.open_tenancy(&member, member.unheard().into(), turn);
            }
            turn.membership.load(member);
        }
        for record in contents.take_records::<RunRecord>(RUNS)? {
            let run = Run::restore(record)?;
            let has_nodes =
                run.replicas.iter().all(|replica| replica.ended || self.tenancies.contains_key(&replica.node));
            anyhow::ensure!(has_nodes, "the store is damaged: run {} is on a node that it does not have", run.id);
            self.adopt(run, turn);
        }
        Ok(())
    }

    /// The run with this whole id, or else with this name, or else whose id starts so. A name means the one unfinished
    /// run that has it, and the newest once all have finished.
    pub fn find(&self, reference: &str) -> Result<&Run, Status> {
        if let Some(run) = RunId::from_hex(reference).ok().and_then(|id| self.get(&id)) {
            return Ok(run);
        }
        let shown = text::excerpt(reference);
        let is_named = |run: &&Run| !reference.is_empty() && run.spec.name == reference;
        let mut unfinished = self.live.values().filter(is_named);
        let first = unfinished.next();
        if let Some((a, b)) = first.zip(unfinished.next()) {
            return Err(Status::invalid_argument(format!(
                "{shown} is ambiguous: the unfinished runs {} and {} both have that name; give an id",
                a.id, b.id
            )));
        }
        if let Some(run) = first.or_else(|| self.finished.values().filter(is_named).max_by_key(|run| run.ticket)) {
            return Ok(run);
        }
        let ranges = RunId::starting_with(reference).into_iter();
        let mut starting = ranges.flat_map(|ids| self.live.range(ids.clone()).chain(self.finished.range(ids)));
        match (starting.next(), starting.next()) {
            (Some((_, run)), None) => Ok(run),
            (Some((a, _)), Some((b, _))) => Err(Status::invalid_argument(format!(
                "{shown} is ambiguous: it starts both {a} and {b}; give more of the id"
            ))),
            (None, _) => Err(Status::not_found(format!("there is no run {shown}; `muster ps --all` lists them"))),
        }
    }

    fn get(&self, id: &RunId) -> Option<&Run> {
        self.live.get(id).or_else(|| self.finished.get(id))
    }

    pub fn all(&self) -> impl Iterator<Item = &Run> {
        self.live.values().chain(self.finished.values())
    }

    /// The first of each kind of waiting run, oldest first.
    pub fn waiting(&self) -> impl Iterator<Item = RunId> {
        self.queue.heads()
    }

    pub fn explain(&self, run: &Run, membership: &Members) -> Explanation {
        let explanation = match run.stage {
            Stage::Queued => self.queue.explain(run.ticket, &run.shape, &self.pool, membership),
            Stage::Reserving => Explanation::reserving(),
            Stage::Running { ending: None } => Explanation::plain(Verdict::NotWaiting, "it is running"),
            Stage::Running { .. } => Explanation::plain(Verdict::NotWaiting, "it is being stopped"),
            Stage::Finished(state) => {
                Explanation::plain(Verdict::NotWaiting, format!("it has ended: {}", state.word()))
            }
        };
        let command = text::clipped(&run.spec.command.join(" "), 200).to_owned();
        Explanation { command, ..explanation.about(run.id, "run", &run.spec.name) }
    }

    pub fn budgets(&self) -> [Budget; 2] {
        [self.budget, self.finished.budget]
    }
}

impl Machine for Runs {
    type Effect = Effect;
    type Snapshot = ();

    fn snapshot(&self) {}

    fn on_clock_step(&mut self, _: &mut Turn) {}

    fn next_time(&self) -> Time {
        self.queue.next_time(&self.pool).min(self.alarms.next_time())
    }

    fn on_time(&mut self, turn: &mut Turn) {
        // Placing comes first, so that a run with room is not failed by a deadline that passed a moment ago.
        for (run, spots) in self.queue.pass(&mut self.pool, turn.now) {
            self.reserve(run, spots, turn);
        }
        while let Some(alarm) = self.alarms.pop_due(turn.now) {
            match alarm {
                Alarm::Expire(run) => self.expire(run, turn),
                Alarm::EndDrain(node) => self.end_drain(node, turn),
                Alarm::Reopen(node) => self.reopen(node),
            }
        }
    }

    fn settle(&mut self, turn: &mut Turn) {
        for node in std::mem::take(&mut self.touched) {
            self.reconcile(node, turn);
        }
    }

    fn check_invariants(&self, membership: &Membership) {
        self.pool.check_invariants();
        let queued = self.live.values().filter(|run| run.stage == Stage::Queued);
        self.queue.check_invariants(queued.clone().map(|run| (run.ticket, run.id)).collect());
        assert_eq!(
            (self.budget.entries, self.budget.bytes),
            (self.live.len(), self.live.values().map(Run::bytes).sum())
        );

        let holdings = self.live.values().flat_map(|run| run.replicas.iter().map(move |replica| (run, replica)));
        let wanted =
            holdings.filter(|(_, replica)| !replica.ended).map(|(run, replica)| (replica.node, replica.lease, run.id));
        let booked = self
            .tenancies
            .iter()
            .flat_map(|(node, tenancy)| tenancy.leases.iter().map(|(lease, (run, _))| (*node, *lease, *run)));
        assert_eq!(BTreeSet::from_iter(wanted), BTreeSet::from_iter(booked));
        for run in self.live.values() {
            let expected = if run.stage == Stage::Queued { 0 } else { run.shape.replicas };
            assert_eq!(run.replicas.len(), expected, "run {} is partly placed", run.id);
        }

        let members = membership.all().filter(|member| member.kind == v1::NodeKind::Muster && member.death.is_none());
        assert!(members.map(|member| &member.id).eq(self.tenancies.keys()));
        assert!(self.pool.iter().map(|(node, _)| node).eq(self.tenancies.keys()));
        let expiries = self.alarms.iter().filter(|(_, alarm)| matches!(alarm, Alarm::Expire(_)));
        let deadlines = queued.map(|run| (run.expiry(), Alarm::Expire(run.id))).filter(|(at, _)| *at != Time::NEVER);
        assert!(expiries.copied().eq(BTreeSet::from_iter(deadlines)));
        assert!(self.finished.values().all(|run| run.state().is_final() && !self.live.contains_key(&run.id)));
        assert!(self.live.values().all(|run| matches!(run.state(), RunState::Pending | RunState::Running)));
    }
}
