//! The state machine for Muster's own nodes and the runs on them.
//!
//! A run is submitted and ends in `lifecycle`. In between it waits in the `scheduler`, and is reserved on its nodes in
//! `starting`. What each node should hold meets what it says it holds in `leases`, and `reports` draws the consequences.
//! `arrays` and `dependencies` add their own steps to that path, and what has ended goes to the `history`.
//! `dispatch` carries the machine's effects out, and brings the nodes' answers in.

mod accounts;
mod arrays;
mod dependencies;
pub(crate) mod dispatch;
mod ending;
mod explain;
mod fleet;
mod history;
mod invariants;
mod launch;
mod leases;
mod lifecycle;
mod nodes;
mod ranks;
mod record;
mod recovery;
mod reports;
mod run;
mod scheduler;
mod spec;
mod starting;
mod stranded;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, RunId, Time};
use muster_proto::store::HistoryRecord;
use muster_proto::v1::{self, Goal, SetLeasesRequest};

pub use explain::explain;
pub use history::{Catalog, Retention, Whereabouts};
pub use nodes::Predecessors;
pub use run::Run;
pub use spec::Spec;
pub use table::RunList;

use crate::budget::Budget;
use crate::machine::{Alarms, Machine, Table};
use crate::nodes::reports::Report;
use crate::nodes::{Member, Membership};
use crate::placement::{Pass, Seq};
use accounts::{Amounts, Usage};
use arrays::{Arrays, OpenTasks};
use dependencies::Dependencies;
use fleet::Fleet;
use history::History;
use leases::Part;
use ranks::{ENDED_RANKS, EndedRanks};
use run::Stage;
use scheduler::Scheduler;
use starting::Reserving;
use stranded::Stranded;
use table::RunTable;

type Turn<'a> = crate::machine::Turn<'a, Effect>;

/// Keeps one turn short.
const ALARMS_PER_TURN: usize = 256;

pub enum Effect {
    /// Start hearing from the node.
    Joined(Box<Member>, Arc<Report>),
    /// Call it at its new address.
    Moved(Box<Member>),
    /// Stop hearing from it. `dismiss` tells its raylet to exit.
    Gone {
        node: NodeId,
        dismiss: bool,
    },
    /// Send this, in place of any earlier list, until a report shows that the node has it.
    SetLeases {
        node: NodeId,
        request: SetLeasesRequest,
    },
    Changed(Box<v1::Run>),
    /// Some of an array's tasks have started or ended. Only its followers are told.
    Progressed(Box<Run>),
    /// A run has started, after this long in the queue.
    Waited(Duration),
}

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Rises with every start of the GCS.
    pub epoch: u64,
    /// How long smaller work may pass a run before it gets a reservation.
    pub overtake_for: Duration,
    /// How long a dead node is waited for, unless a run says otherwise.
    pub lost_after: Duration,
    /// The least such wait for a run that may be retried. With less, a healthy node would pause it between two polls.
    pub shortest_pause: Duration,
    pub max_unfinished: usize,
    /// In memory.
    pub max_finished: usize,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    Expire(RunId),
    /// With the lease.
    GiveUp(RunId, u64),
    EndDrain(NodeId),
    EndCooldown(NodeId),
}

pub struct Snapshot {
    pub runs: RunList,
    pub history: HistoryRecord,
    open_tasks: OpenTasks,
    usage: (Usage, Amounts),
}

impl Snapshot {
    pub fn usage(&self, now: Time) -> Vec<v1::OwnerUsage> {
        self.usage.0.describe(self.usage.1, now)
    }
}

pub struct Runs {
    config: Config,
    runs: RunTable,
    /// Only of gangs that have partly ended.
    ended_ranks: Table<RunId, EndedRanks>,
    reserving: BTreeMap<RunId, Reserving>,
    held: BTreeSet<RunId>,
    arrays: Arrays,
    dependencies: Dependencies,
    history: History,
    scheduler: Scheduler,
    fleet: Fleet,
    stranded: Stranded,
    alarms: Alarms<Alarm>,
    last_seq: Seq,
    rng: fastrand::Rng,
}

impl Runs {
    pub fn new(config: Config) -> Self {
        let one_for_each_run = Budget::new("ended_ranks", config.max_unfinished, usize::MAX);
        Self {
            config,
            runs: RunTable::new(config.max_unfinished, config.max_finished),
            ended_ranks: Table::new(Some(ENDED_RANKS), one_for_each_run, one_for_each_run),
            reserving: BTreeMap::new(),
            held: BTreeSet::new(),
            arrays: Arrays::new(),
            dependencies: Dependencies::new(),
            history: History::default(),
            scheduler: Scheduler::new(config.overtake_for),
            fleet: Fleet::default(),
            stranded: Stranded::default(),
            alarms: Alarms::default(),
            last_seq: 0,
            rng: fastrand::Rng::with_seed(config.seed),
        }
    }

    /// The first of each shape of waiting run.
    pub fn waiting(&self) -> impl Iterator<Item = RunId> {
        self.scheduler.heads()
    }

    /// The leases that the stored state calls for, by node: all but those that are only being reserved.
    pub fn started_leases(&self) -> BTreeSet<(NodeId, u64, Goal)> {
        let all =
            self.fleet.iter().flat_map(|(node, leases)| leases.wanted().iter().map(|(id, it)| (*node, *id, it.goal)));
        all.filter(|(.., goal)| *goal != Goal::Reserve).collect()
    }

    /// Places what fits now, so that one list can take a node's old leases away and bring it new ones.
    pub fn refill(&mut self, turn: &mut Turn) {
        for (node, leases) in self.fleet.changed() {
            self.scheduler.nodes.set(*node, leases.capacity(turn.membership.is_draining(node)));
        }
        self.place_waiting(turn);
    }

    fn place_waiting(&mut self, turn: &mut Turn) {
        let mut pass = Pass::default();
        while let Some((run, assignments)) = self.scheduler.place_next(&mut pass, &self.fleet, turn.now) {
            self.reserve(run, assignments, turn);
        }
    }

    fn is_queued(&self, run: &Run) -> bool {
        if run.array.is_some() {
            return self.arrays.is_queued(&run.id);
        }
        run.stage == Stage::Waiting && run.waiting_for.is_empty() && !self.reserving.contains_key(&run.id)
    }
}

impl Machine for Runs {
    type Effect = Effect;
    type Snapshot = Snapshot;

    fn snapshot(&self) -> Snapshot {
        let usage = (self.fleet.accounts.usage.clone(), self.fleet.total);
        Snapshot { runs: self.runs.snapshot(), history: self.history.totals, open_tasks: self.arrays.snapshot(), usage }
    }

    fn next_time(&self) -> Time {
        if self.dependencies.has_untold() {
            return Time::default();
        }
        self.scheduler.next_time().min(self.fleet.accounts.due_at.unwrap_or(Time::NEVER)).min(self.alarms.next_time())
    }

    fn on_time(&mut self, turn: &mut Turn) {
        self.tell_dependents(turn);
        let waiting_since = |run: &RunId| self.runs.unfinished(run).queued_at.max(self.arrays.last_placed(run));
        self.scheduler.review_reservations(&self.fleet, waiting_since, turn.now);
        // Placing comes first, so that a run that fits is not failed by a deadline that passed a moment ago.
        self.place_waiting(turn);
        for _ in 0..ALARMS_PER_TURN {
            match self.alarms.pop_due(turn.now) {
                Some(Alarm::Expire(run)) => self.expire(run, turn),
                Some(Alarm::GiveUp(run, lease)) => self.give_up(run, lease, turn),
                Some(Alarm::EndDrain(node)) => self.end_drain(node, turn),
                Some(Alarm::EndCooldown(node)) => self.end_cooldown(node),
                None => break,
            }
        }
    }

    fn on_clock_step(&mut self, turn: &mut Turn) {
        for (_, alarm) in self.alarms.iter() {
            match alarm {
                Alarm::Expire(run) => _ = self.runs.update(run, |_| ()),
                Alarm::EndDrain(node) => turn.membership.mark_dirty(node),
                Alarm::GiveUp(..) | Alarm::EndCooldown(_) => {}
            }
        }
    }

    fn settle(&mut self, turn: &mut Turn) {
        self.flush_arrays(turn);
        self.runs.flush(&mut turn.writes);
        self.ended_ranks.flush(&mut turn.writes);
        self.dependencies.flush(&mut turn.writes);
        self.history.flush(&mut turn.writes);
        self.fleet.accounts.settle(turn.now, &mut turn.writes);
        let launch = |id, lease: &leases::Lease| {
            let run = self.runs.unfinished(&lease.run);
            match lease.part {
                Part::Rank(rank) => run.launch(rank, run.attempt),
                Part::Batch => run.launch_batch(self.arrays.batch(run.id, id).expect("it has been started").launched),
            }
        };
        self.fleet.for_each_changed(|node, leases| {
            if let Some(request) = leases.next_list(node, launch) {
                turn.emit(Effect::SetLeases { node, request });
            }
            self.scheduler.nodes.set(node, leases.capacity(turn.membership.is_draining(&node)));
        });
    }

    fn check_invariants(&self, membership: &Membership) {
        self.check_indexes(membership);
        self.check_leases();
        self.check_stranded();
        self.check_arrays();
        self.check_dependencies();
    }
}
