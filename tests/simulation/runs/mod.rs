//! Muster's own nodes and runs: the GCS's machine against the raylets' real ledgers.

mod arrays;
mod checks;
mod faults;
mod gpus;
mod limits;
mod month;
mod node;
mod preemption;
mod retries;
mod returns;
mod scheduling;
mod sharing;
mod stories;
mod week;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_common::resources::{CPU, GPU};
use muster_common::{Labels, NodeId, Quantity, Resources, RunId, Time};
use muster_gcs::machine::Machine;
use muster_gcs::nodes::NodeEntry;
use muster_gcs::nodes::reports::Report;
use muster_gcs::runs::{self, Actor, Catalog, Config, Control, Effect, Patience, Predecessors, Runs, Spec};
use muster_gcs::store::Contents;
use muster_proto::v1::{self, RunSpec, RunState, SetLeasesRequest, Strategy};
use muster_raylet::ledger::{self, Action, Adjustment, Ledger, Reading};
use tonic::Status;

use self::node::{Node, Started};
use crate::gcs::{Gcs, Receipt};

const OVERTAKE_FOR: Duration = Duration::from_secs(30);
const MINUTE: Duration = Duration::from_mins(1);
const LOST_AFTER: Duration = Duration::from_secs(3);

/// `life` is the start of the GCS that waits for the reply, or 0 if none does.
enum Message {
    SetLeases {
        node: NodeId,
        request: SetLeasesRequest,
        life: u64,
    },
    Reply {
        node: NodeId,
        report: Option<Arc<Report>>,
        life: u64,
    },
    Report(NodeId, Arc<Report>),
    /// A poll, with the reading of the node's clock that it vouches for.
    Vouch(NodeId, Duration),
}

struct World {
    gcs: Gcs<Runs>,
    nodes: BTreeMap<NodeId, Node>,
    network: Vec<Message>,
    specs: BTreeMap<RunId, RunSpec>,
    /// What clients have been told.
    told: BTreeMap<RunId, v1::Run>,
    /// What readers have been shown.
    shown: BTreeMap<RunId, v1::Run>,
    shown_dead: BTreeSet<NodeId>,
    /// The last disk that was seen to restore.
    checked_disk: Contents,
    /// With the run as the reply had it.
    cancels: Vec<(Receipt, v1::Run)>,
    /// The list that the GCS is sending each node, as the dispatcher keeps it.
    outboxes: BTreeMap<NodeId, SetLeasesRequest>,
    /// The nodes that a call is under way to.
    calling: BTreeSet<NodeId>,
    ever_reserved: BTreeSet<u64>,
    /// By run, attempt, and rank or task.
    ever_started: BTreeSet<(RunId, u32, usize)>,
    /// How tasks really ended, by run, attempt and task.
    exit_codes: BTreeMap<(RunId, u32, u32), i32>,
    /// The results that readers have been shown, by run and task.
    shown_tasks: BTreeMap<(RunId, u32), v1::Task>,
    /// The runs that a client has asked to requeue.
    requeued: BTreeSet<RunId>,
    /// By owner, the most CPUs that a limit has ever allowed.
    most_cpus: BTreeMap<String, f64>,
    rng: fastrand::Rng,
}

fn machine(epoch: u64, seed: u64) -> Runs {
    Runs::new(config(epoch, seed))
}

fn config(epoch: u64, seed: u64) -> Config {
    Config {
        epoch,
        overtake_for: OVERTAKE_FOR,
        half_life: Duration::from_hours(24),
        patience: Patience { lost_after: LOST_AFTER, least: LOST_AFTER },
        max_unfinished: 10_000,
        max_finished: 10_000,
        seed,
    }
}

fn spec(cpus: f64, gpus: f64, replicas: u32, strategy: Strategy) -> RunSpec {
    let resources = [(CPU.into(), cpus), (GPU.into(), gpus)].into();
    RunSpec {
        command: vec!["work".into()],
        resources,
        replicas: Some(replicas),
        strategy: strategy.into(),
        ..RunSpec::default()
    }
}

fn of(owner: &str, spec: RunSpec) -> RunSpec {
    RunSpec { owner: owner.into(), ..spec }
}

fn preemptible(spec: RunSpec) -> RunSpec {
    RunSpec { preemptible: true, ..spec }
}

fn update(field: &str, values: RunSpec) -> Control {
    Control::Update(v1::SpecChange { values: Some(values), fields: vec![field.into()] }.into())
}

impl World {
    fn new(seed: u64) -> Self {
        Self {
            gcs: Gcs::new(machine(1, seed)),
            nodes: BTreeMap::new(),
            network: Vec::new(),
            specs: BTreeMap::new(),
            told: BTreeMap::new(),
            shown: BTreeMap::new(),
            shown_dead: BTreeSet::new(),
            checked_disk: Contents::default(),
            cancels: Vec::new(),
            outboxes: BTreeMap::new(),
            calling: BTreeSet::new(),
            ever_reserved: BTreeSet::new(),
            ever_started: BTreeSet::new(),
            exit_codes: BTreeMap::new(),
            shown_tasks: BTreeMap::new(),
            requeued: BTreeSet::new(),
            most_cpus: BTreeMap::new(),
            rng: fastrand::Rng::with_seed(!seed),
        }
    }

    fn add_node(&mut self, cpus: u64, gpus: u64, zone: &str) -> NodeId {
        let labels = Labels::from([("zone".into(), zone.into())]);
        let total = Resources::from_iter([(CPU, Quantity::whole(cpus)), (GPU, Quantity::whole(gpus))]);
        let devices = (0..gpus as u32).map(|index| v1::Gpu { index, ..Default::default() });
        let node = Node {
            ledger: Ledger::new(total.clone(), labels.clone()).with_gpus(devices.collect(), 0),
            total,
            labels,
            processes: BTreeMap::new(),
            ended: BTreeMap::new(),
            is_broken: false,
            is_wedged: false,
            started: Started::default(),
            clock_rate: 0.92 + self.rng.f64() / 5.0,
            vouched_at: Duration::ZERO,
            lineage: Vec::new(),
        };
        self.join(node)
    }

    /// Under a new id.
    fn join(&mut self, mut node: Node) -> NodeId {
        let id = NodeId::drawn_from(&mut self.rng);
        let predecessors = Predecessors { ids: node.lineage.clone(), ..Predecessors::default() };
        node.lineage.push(id);
        node.ledger.on_new_id();
        let name = format!("{:.8}", node.lineage[0]);
        self.nodes.insert(id, node);
        let report = self.report_of(id);
        let entry = NodeEntry::joining(id, name, "127.0.0.1:1".parse().unwrap(), &report, self.gcs.now());
        self.gcs.turn(|runs, turn| runs.join(entry, report, predecessors, turn)).unwrap();
        id
    }

    fn poll(&mut self, id: NodeId) {
        self.network.push(Message::Report(id, self.report_of(id)));
        self.network.extend(self.vouch_for(id));
    }

    /// The GCS reads the node's clock, and vouches for that reading unless it has found the node dead.
    fn vouch_for(&self, id: NodeId) -> Option<Message> {
        let is_alive = self.gcs.nodes().live(&id).is_some() && self.gcs.host.nodes().live(&id).is_some();
        is_alive.then_some(Message::Vouch(id, self.nodes.get(&id)?.clock(self.gcs.now())))
    }

    fn add_random_node(&mut self) -> NodeId {
        let cpus = self.rng.u64(1..=8);
        let gpus = self.rng.u64(..=3);
        let zone = ["a", "b"][self.rng.usize(..2)];
        self.add_node(cpus, gpus, zone)
    }

    fn random_spec(&mut self) -> RunSpec {
        let rng = &mut self.rng;
        let strategy =
            rng.choice([Strategy::Pack, Strategy::Spread, Strategy::StrictPack, Strategy::StrictSpread]).unwrap();
        let cpus = rng.choice([0.0, 0.5, 1.0, 1.0, 2.0, 5.0]).unwrap();
        let gpus = rng.choice([0.0, 0.0, 0.0, 0.3, 0.6, 1.0, 2.0]).unwrap();
        let labels = rng.choice([None, None, Some("a"), Some("!a")]).unwrap().map(|zone| ("zone".into(), zone.into()));
        RunSpec {
            labels: labels.into_iter().collect(),
            ..spec(cpus, gpus, rng.choice([1, 1, 1, 2, 3]).unwrap(), strategy)
        }
    }

    fn submit(&mut self, spec: RunSpec) -> RunId {
        self.try_submit(spec).unwrap()
    }

    fn try_submit(&mut self, asked: RunSpec) -> Result<RunId, Status> {
        let id = RunId::drawn_from(&mut self.rng);
        let mut spec = Spec::parse(asked.clone())?;
        spec.find_dependencies(|id| RunId::from_hex(id).map(|id| self.run(id).as_dependency()))?;
        self.gcs.turn(|runs, turn| runs.submit(id, spec, turn))?;
        self.specs.insert(id, asked);
        Ok(id)
    }

    /// As its owner.
    fn control(&mut self, run: RunId, control: Control) -> Result<Option<v1::Run>, Status> {
        self.requeued.extend(matches!(control, Control::Requeue { .. }).then_some(run));
        self.gcs.turn(|runs, turn| runs.control(run, &Actor::default(), control, turn))
    }

    fn cancel(&mut self, run: RunId) {
        if let Some(reply) = self.control(run, Control::Cancel).unwrap() {
            self.cancels.push((self.gcs.receipt(), reply));
        }
    }

    /// An empty `owner` stands for the default.
    fn limit(&mut self, owner: &str, resource: &str, most: f64) {
        let limit = v1::Limit { owner: owner.into(), held: [(resource.into(), most)].into(), ..Default::default() };
        self.gcs.turn(|runs, turn| runs.set_limit(limit, turn)).unwrap();
    }

    /// In memory.
    fn show(&self, run: RunId) -> v1::Run {
        self.run(run).describe()
    }

    /// As it is in memory.
    fn run(&self, run: RunId) -> runs::Run {
        self.gcs.machine().snapshot().runs.rows.get_any(&run).expect("an acknowledged run is known").clone()
    }

    /// What is stored.
    fn catalog(&self) -> Catalog {
        Catalog::new(self.gcs.driver.stored(), &self.gcs.host.journal)
    }

    fn state_of(&self, run: RunId) -> RunState {
        self.run(run).state()
    }

    fn why(&self, run: RunId) -> v1::Explanation {
        runs::explain(&self.run(run), &self.gcs.driver, &self.gcs.nodes(), self.gcs.now())
    }

    fn report_of(&self, node: NodeId) -> Arc<Report> {
        Arc::new(Report::parse(self.nodes[&node].ledger.report()).unwrap())
    }

    fn commit(&mut self, turns: usize) {
        for effect in self.gcs.commit(turns) {
            match effect {
                Effect::SetLeases { node, request } => _ = self.outboxes.insert(node, request),
                Effect::Changed(run) => {
                    let before = self.told.insert(RunId::from_hex(&run.id).unwrap(), (*run).clone());
                    assert!(before.is_none_or(|before| !before.state().is_final()), "a run that had ended changed");
                }
                Effect::Gone { node, .. } => _ = self.outboxes.remove(&node),
                Effect::Joined(..) | Effect::Moved(_) | Effect::Progressed(_) | Effect::Waited(_) => {}
            }
        }
        for (node, request) in &self.outboxes {
            if self.calling.insert(*node) {
                self.network.extend(self.vouch_for(*node));
                self.network.push(Message::SetLeases { node: *node, request: request.clone(), life: self.gcs.life });
            }
        }
    }

    fn deliver(&mut self, message: Message) {
        match message {
            Message::SetLeases { node, request, life } => {
                let report = self.nodes.contains_key(&node).then(|| self.set_leases(node, request));
                self.network.push(Message::Reply { node, report, life });
            }
            Message::Reply { node, report, life } if life == self.gcs.life => {
                self.calling.remove(&node);
                self.gcs.turn(|runs, turn| runs.on_contact(node, report.is_some(), turn));
                let Some(report) = report else { return };
                if self.outboxes.get(&node).is_some_and(|list| list.sequence == Some(report.applied)) {
                    self.outboxes.remove(&node);
                }
                self.gcs.turn(|runs, turn| {
                    runs.on_report(node, report, turn);
                    runs.refill(turn);
                });
            }
            Message::Reply { .. } => {}
            Message::Vouch(node, at) => self.nodes.get_mut(&node).into_iter().for_each(|node| node.vouch(at)),
            Message::Report(node, report) => self.gcs.turn(|runs, turn| runs.on_report(node, report, turn)),
        }
    }

    /// With a faultless network, until nothing more happens at this moment.
    fn settle(&mut self) {
        self.come_to_rest();
        self.check();
    }

    /// Those that are stopped meanwhile end too.
    fn settle_stops(&mut self) {
        self.come_to_rest();
        self.settle();
    }

    fn come_to_rest(&mut self) {
        self.end_processes(|process| process.is_stopping.then_some(143));
        Vec::from_iter(self.nodes.keys().copied()).into_iter().for_each(|node| self.poll(node));
        for _ in 0..1000 {
            if self.network.is_empty() && self.outboxes.is_empty() && self.gcs.is_at_rest() {
                return;
            }
            self.gcs.pass(Duration::ZERO);
            self.commit(usize::MAX);
            std::mem::take(&mut self.network).into_iter().for_each(|message| self.deliver(message));
        }
        panic!("the cluster does not come to rest");
    }
}
