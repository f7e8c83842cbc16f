//! Costs that are measured on the GCS's schedule and state machine alone, without sockets or a disk.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Parser;
use muster_common::resources::{CPU, MEMORY};
use muster_common::{Labels, NodeId, Quantity, Resources, RunId, Time};
use muster_gcs::Settings;
use muster_gcs::machine::{Driver, Host, Machine, Turn};
use muster_gcs::nodes::NodeEntry;
use muster_gcs::nodes::poller::{self, Outcome, Policy, Purpose, Schedule};
use muster_gcs::nodes::reports::{Report, Reports};
use muster_gcs::runs::{Config, Effect, Patience, Runs, Spec};
use muster_gcs::store::Journal;
use muster_gcs::store::events::Events;
use muster_proto::v1::{Array, RunSpec};
use muster_raylet::ledger::{Action, Adjustment, Ledger};

const CPUS_PER_NODE: usize = 4;
const ZONES: usize = 4;
const MEASURED: usize = 20_000;

struct Cluster {
    driver: Arc<Driver<Runs>>,
    journal: Journal,
    effects: mpsc::Receiver<Effect>,
    ledgers: BTreeMap<NodeId, Ledger>,
    running: VecDeque<(NodeId, u64)>,
    started: usize,
    /// Spent in the GCS's own turns.
    spent: Duration,
    longest_turn: Duration,
    rng: fastrand::Rng,
}

/// Of placing one run: the cluster is full, the queue long, and one run after another ends.
pub fn cost(nodes: usize, waiting: usize) -> anyhow::Result<Duration> {
    let mut cluster = Cluster::of(nodes)?;
    (0..nodes * CPUS_PER_NODE + waiting).try_for_each(|_| cluster.submit())?;

    cluster.started = 0;
    cluster.spent = Duration::ZERO;
    for _ in 0..MEASURED {
        cluster.submit()?;
        cluster.end_oldest()?;
    }
    ensure!(
        cluster.started >= MEASURED * 9 / 10,
        "only {} runs were placed for {MEASURED} that ended",
        cluster.started
    );
    cluster.driver.check_invariants();
    Ok(cluster.spent / cluster.started as u32)
}

pub struct Turns {
    pub spent: Duration,
    pub longest_turn: Duration,
}

/// Of finding victims for urgent work and starting it, in a fleet that is full of preemptible runs.
pub fn preemptions(nodes: usize) -> anyhow::Result<Vec<(&'static str, Turns)>> {
    let mut cluster = Cluster::of(nodes)?;
    let plain = RunSpec { command: vec!["work".into()], ..RunSpec::default() };
    (0..nodes * CPUS_PER_NODE).try_for_each(|_| cluster.submit_as(RunSpec { preemptible: true, ..plain.clone() }))?;
    let urgent = RunSpec { priority: 1, resources: [(CPU.into(), CPUS_PER_NODE as f64)].into(), ..plain };
    let tasks = Some(Array { indexes: "1-1000".into(), ..Array::default() });
    let loads = [
        ("victims for a whole node, among 10,000", 1, urgent.clone()),
        ("victims for a gang of 64 nodes, among 10,000", 64, RunSpec { replicas: Some(64), ..urgent.clone() }),
        ("victims for 1,000 tasks of a node each, among 10,000", 1000, RunSpec { array: tasks, ..urgent }),
    ];
    let measure = |(load, starts, spec)| {
        (cluster.started, cluster.spent, cluster.longest_turn) = Default::default();
        cluster.submit_as(spec)?;
        let began = Instant::now();
        while cluster.started < starts {
            ensure!(began.elapsed() < Duration::from_mins(5), "only {} of {starts} started", cluster.started);
            std::thread::sleep(Duration::from_millis(1));
            cluster.catch_up()?;
        }
        Ok((load, Turns { spent: cluster.spent, longest_turn: cluster.longest_turn }))
    };
    loads.into_iter().map(measure).collect()
}

pub struct Upkeep {
    pub cores: f64,
    pub longest_turn: Duration,
}

/// Of a fleet with a run for each node, of which 1% end and are replaced each second, polled as by default.
pub fn upkeep(nodes: usize) -> anyhow::Result<Upkeep> {
    const TICK: Duration = Duration::from_millis(10);
    const SECONDS: u32 = 10;
    let mut cluster = Cluster::of(nodes)?;
    (0..nodes).try_for_each(|_| cluster.submit())?;
    let settings = Flags::parse_from(["gcs"]).settings;
    let mut now = Time::now();
    let mut schedule = Schedule::new(settings.poll_limits(), now, 1);
    let reports = Reports::default();
    for (node, ledger) in &cluster.ledgers {
        let first_delay = Duration::from_millis(cluster.rng.u64(..1000));
        schedule.add((*node, Purpose::Liveness), Policy { first_delay, ..settings.raylet_policy()? }, now);
        reports.open(*node, Arc::new(Report::parse(ledger.report())?));
    }

    let mut polls = 0;
    for tick in 0..100 * 2 * SECONDS {
        if tick == 100 * SECONDS {
            // By now the polls have slowed to their idle pace.
            (cluster.spent, cluster.longest_turn, polls) = Default::default();
        }
        now += TICK;
        for _ in 0..nodes.div_ceil(100 * 100) {
            schedule.poke((cluster.end_oldest()?, Purpose::Liveness), now);
            cluster.submit()?;
        }
        let start = Instant::now();
        schedule.on_service_lag(Duration::ZERO, now);
        while let Some(poller::Action::Start { attempt, target: (node, _), .. }) = schedule.next_action(now) {
            reports.confirm(&node);
            ensure!(schedule.on_outcome(attempt, Outcome::Unchanged, now).is_none(), "a node was declared dead");
            polls += 1;
        }
        cluster.spent += start.elapsed();
    }
    ensure!(polls >= nodes * SECONDS as usize * 9 / 10, "there were only {polls} polls");
    Ok(Upkeep { cores: cluster.spent.as_secs_f64() / f64::from(SECONDS), longest_turn: cluster.longest_turn })
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    settings: Settings,
}

impl Cluster {
    fn of(nodes: usize) -> anyhow::Result<Self> {
        let config = Config {
            epoch: 1,
            overtake_for: Duration::from_secs(30),
            half_life: Duration::from_hours(24),
            patience: Patience { lost_after: Duration::ZERO, least: Duration::ZERO },
            max_unfinished: usize::MAX,
            max_finished: 10_000,
            seed: 1,
        };
        let journal = Journal::without_writer();
        let host = Host::new(journal.clone(), Arc::new(Events::new(0)), 1, Time::now);
        let (performed, effects) = mpsc::channel();
        let mut cluster = Self {
            driver: Driver::new(host, Runs::new(config), move |effect| _ = performed.send(effect)),
            journal,
            effects,
            ledgers: BTreeMap::new(),
            running: VecDeque::new(),
            started: 0,
            spent: Duration::ZERO,
            longest_turn: Duration::ZERO,
            rng: fastrand::Rng::with_seed(1),
        };
        (0..nodes).try_for_each(|index| cluster.join(index))?;
        Ok(cluster)
    }

    fn join(&mut self, index: usize) -> anyhow::Result<()> {
        let total =
            Resources::from_iter([(CPU, Quantity::whole(CPUS_PER_NODE as u64)), (MEMORY, Quantity::whole(64 << 30))]);
        let id = NodeId::drawn_from(&mut self.rng);
        let labels = Labels::from([("zone".into(), (index % ZONES).to_string())]);
        let ledger = self.ledgers.entry(id).or_insert(Ledger::new(total, labels));
        let report = Arc::new(Report::parse(ledger.report())?);
        let entry = NodeEntry::joining(id, index.to_string(), "127.0.0.1:1".parse()?, &report, Time::now());
        Ok(self.step(|runs, turn| runs.join(entry, report, Default::default(), turn).map_err(tonic::Status::from))??)
    }

    /// There are 50 shapes: ten sizes of memory, each for any zone or for one of the four.
    fn submit(&mut self) -> anyhow::Result<()> {
        let zone = Some(self.rng.usize(..=ZONES)).filter(|zone| *zone < ZONES);
        let spec = RunSpec {
            command: vec!["work".into()],
            resources: [(MEMORY.into(), (self.rng.u64(1..=10) << 30) as f64)].into(),
            labels: zone.map(|zone| ("zone".into(), zone.to_string())).into_iter().collect(),
            ..RunSpec::default()
        };
        self.submit_as(spec)
    }

    fn submit_as(&mut self, spec: RunSpec) -> anyhow::Result<()> {
        let (id, spec) = (RunId::drawn_from(&mut self.rng), Spec::parse(spec)?);
        Ok(self.step(|runs, turn| runs.submit(id, spec, turn).map(drop))??)
    }

    /// Returns its node.
    fn end_oldest(&mut self) -> anyhow::Result<NodeId> {
        let (node, lease) = self.running.pop_front().context("nothing is running")?;
        let ledger = self.ledgers.get_mut(&node).context("an unknown node")?;
        ledger.on_exit(lease, 0, "");
        let report = Arc::new(Report::parse(ledger.report())?);
        self.step(|runs, turn| runs.on_report(node, report, turn))?;
        Ok(node)
    }

    /// Takes a turn, and every turn that follows from it.
    fn step<T>(&mut self, first: impl FnOnce(&mut Runs, &mut Turn<Effect>) -> T) -> anyhow::Result<T> {
        let result = self.turn(first);
        self.catch_up().map(|()| result)
    }

    /// Takes every turn that is due. A command that is stopped ends at once.
    fn catch_up(&mut self) -> anyhow::Result<()> {
        loop {
            match self.effects.try_recv().ok() {
                Some(Effect::SetLeases { node, request }) => {
                    let ledger = self.ledgers.get_mut(&node).context("an unknown node")?;
                    for action in ledger.set_leases(request.sequence.unwrap_or_default(), request.leases, &mut ()) {
                        match action {
                            Action::Start { lease, .. } => {
                                self.running.push_back((node, lease));
                                self.started += 1;
                            }
                            Action::Adjust(lease, Adjustment::WarnAndStop) => ledger.on_exit(lease, 143, ""),
                            Action::Adjust(..) | Action::Stop(_) => {}
                        }
                    }
                    let report = Arc::new(Report::parse(ledger.report())?);
                    self.turn(|runs, turn| runs.on_report(node, report, turn));
                }
                Some(_) => {}
                None if self.driver.latest().next_time() <= Time::now() => self.turn(Runs::on_time),
                None => return Ok(()),
            }
        }
    }

    fn turn<T>(&mut self, step: impl FnOnce(&mut Runs, &mut Turn<Effect>) -> T) -> T {
        let start = Instant::now();
        let result = self.driver.on_event(step);
        self.longest_turn = self.longest_turn.max(start.elapsed());
        self.journal.next_batch(usize::MAX).finish();
        self.spent += start.elapsed();
        result
    }
}
