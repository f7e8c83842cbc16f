//! Ray's actors and placement groups: the GCS's machine against a model of Ray's raylets.

mod checks;
mod crowd;
mod faults;
mod raylet;
mod shown;
mod stories;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use muster_gcs::machine::Machine;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::placement_group_table_data::PlacementGroupState;
use muster_proto::ray::scheduling_strategy::SchedulingStrategy as Scheduling;
use muster_proto::ray::*;
use muster_ray::config::Config;
use muster_ray::ids::{ActorId, GroupId, JobId, NodeId, WorkerId};
use muster_ray::state::{Answer, Call, Creation, Effect, RayState, Rpc, Snapshot};
use prost::Message;

use crate::gcs::Gcs;
use raylet::{Raylet, Response, address};
use shown::Reader;

const JOB: JobId = muster_common::id::Id([1, 0, 0, 0]);

struct World {
    gcs: Gcs<RayState>,
    raylets: BTreeMap<NodeId, Raylet>,
    /// Workers that own actors, and their nodes. The first node is the driver's, and never dies.
    owners: BTreeMap<WorkerId, NodeId>,
    driver: WorkerId,
    /// Made, and not yet answered by their raylet or worker.
    calls: Vec<Call>,
    answers: Vec<(Call, Option<Answer>)>,
    /// Effects other than calls.
    told: Vec<Effect>,
    tasks: BTreeMap<ActorId, Bytes>,
    /// The one worker that each attempt at each actor was constructed on.
    constructed: BTreeMap<(ActorId, i32), WorkerId>,
    reader: Reader,
    rng: fastrand::Rng,
}

fn machine(seed: u64) -> RayState {
    RayState::new(Config::default(), seed)
}

fn cpus(count: u64) -> BTreeMap<String, f64> {
    [("CPU".into(), count as f64)].into()
}

impl World {
    fn new(seed: u64, nodes: usize) -> Self {
        let mut world = Self {
            gcs: Gcs::new(machine(seed)),
            raylets: BTreeMap::new(),
            owners: BTreeMap::new(),
            driver: WorkerId::NIL,
            calls: Vec::new(),
            answers: Vec::new(),
            told: Vec::new(),
            tasks: BTreeMap::new(),
            constructed: BTreeMap::new(),
            reader: Reader::default(),
            rng: fastrand::Rng::with_seed(!seed),
        };
        let head = world.add_node();
        world.driver = world.add_owner(head);
        for _ in 1..nodes {
            world.add_node();
        }
        let job = JobTableData {
            job_id: JOB.bytes(),
            driver_address: Some(address(head, world.driver)),
            ..Default::default()
        };
        world.gcs.turn(|state, turn| state.add_job(job, turn)).unwrap();
        world.commit(usize::MAX);
        world
    }

    fn add_node(&mut self) -> NodeId {
        let id = NodeId::drawn_from(&mut self.rng);
        self.raylets.insert(id, Raylet::default());
        let info = GcsNodeInfo {
            node_id: id.bytes(),
            node_manager_address: "127.0.0.1".into(),
            resources_total: cpus(raylet::CPUS),
            ..Default::default()
        };
        self.gcs.turn(|state, turn| state.register_node(info, turn)).unwrap();
        id
    }

    fn add_owner(&mut self, node: NodeId) -> WorkerId {
        let id = WorkerId::drawn_from(&mut self.rng);
        self.owners.insert(id, node);
        id
    }

    /// Registers an actor that needs one CPU.
    fn register(&mut self, owner: WorkerId, creation: ActorCreationTaskSpec, group: Option<GroupId>) -> ActorId {
        let inside = |group: GroupId| PlacementGroupSchedulingStrategy {
            placement_group_id: group.bytes(),
            ..Default::default()
        };
        let scheduling_strategy = group.map(inside).map(Scheduling::PlacementGroupSchedulingStrategy);
        self.register_with(owner, creation, |task| {
            task.scheduling_strategy = Some(SchedulingStrategy { scheduling_strategy });
        })
    }

    fn register_with(
        &mut self,
        owner: WorkerId,
        creation: ActorCreationTaskSpec,
        change: impl FnOnce(&mut TaskSpec),
    ) -> ActorId {
        let mut id = ActorId::drawn_from(&mut self.rng);
        id.0[12..].copy_from_slice(&JOB.0);
        let mut task = TaskSpec {
            r#type: TaskType::ActorCreationTask.into(),
            caller_address: Some(address(self.owners[&owner], owner)),
            required_resources: cpus(1),
            actor_creation_task_spec: Some(ActorCreationTaskSpec { actor_id: id.bytes(), ..creation }),
            ..Default::default()
        };
        change(&mut task);
        self.tasks.insert(id, task.encode_to_vec().into());
        let creation = self.creation(id);
        let _ = self.gcs.turn(|state, turn| state.register_actor(creation, turn));
        id
    }

    fn creation(&self, id: ActorId) -> Creation {
        Creation::parse(self.tasks[&id].clone()).unwrap()
    }

    fn create(&mut self, id: ActorId) {
        let creation = self.creation(id);
        let _ = self.gcs.turn(|state, turn| state.create_actor(creation, turn));
    }

    fn create_group(&mut self, sizes: &[u64], strategy: PlacementStrategy) -> GroupId {
        let id = GroupId::drawn_from(&mut self.rng);
        let bundles = sizes.iter().map(|size| Bundle { unit_resources: cpus(*size), ..Default::default() });
        let spec = PlacementGroupSpec {
            placement_group_id: id.bytes(),
            bundles: bundles.collect(),
            strategy: strategy.into(),
            creator_job_id: JOB.bytes(),
            ..Default::default()
        };
        self.gcs.turn(|state, turn| state.create_group(spec, turn)).unwrap();
        id
    }

    fn report_exit(&mut self, node: NodeId, worker: WorkerId) {
        let report = WorkerTableData { worker_address: Some(address(node, worker)), ..Default::default() };
        self.gcs.turn(|state, turn| state.on_worker_exit(report, turn)).unwrap();
    }

    fn kill_node(&mut self, node: NodeId) {
        self.raylets.remove(&node);
        self.owners.retain(|_, home| *home != node);
        self.gcs.turn(|state, turn| state.on_node_failed(node, Default::default(), turn));
    }

    fn commit(&mut self, turns: usize) {
        for effect in self.gcs.commit(turns) {
            match effect {
                Effect::Call(call) => self.calls.push(call),
                other => self.told.push(other),
            }
        }
    }

    fn send_view(&mut self, node: NodeId) {
        let view = self.raylets.get_mut(&node).unwrap().view();
        self.gcs.turn(|state, turn| state.on_view(node, view, None, turn));
    }

    /// The call arrives. Returns false if it stays open.
    fn arrive(&mut self, call: Call) -> bool {
        let elsewhere = self
            .raylets
            .iter()
            .find(|(node, raylet)| **node != call.node && raylet.free() > 0 && self.gcs.nodes().live(node).is_some());
        let elsewhere = elsewhere.map(|(node, _)| *node);
        let response = match (&call.rpc, self.raylets.get_mut(&call.node)) {
            (Rpc::AwaitRefDeleted(owner, _), _) if !self.owners.contains_key(&owner.id) => Response::Error,
            (Rpc::IsWorkerDead(worker), Some(_)) if self.owners.contains_key(worker) => {
                Response::Answer(Answer::Verdict(false))
            }
            (rpc, Some(raylet)) => {
                if let Rpc::RemoveBundles { group, .. } = rpc {
                    // A real raylet would kill the group's actors there.
                    let is_live = self.gcs.machine().snapshot().groups.get(group).is_some();
                    let has_survivors =
                        raylet.bundles.iter().any(|((held, _), (_, is_committed))| held == group && *is_committed);
                    assert!(!(is_live && has_survivors), "a live group lost its workers on a healthy node");
                }
                raylet.handle(call.node, rpc, elsewhere, &mut self.rng)
            }
            (_, None) => Response::Error,
        };
        match response {
            Response::Answer(answer) => self.answers.push((call, Some(answer))),
            Response::Error => self.answers.push((call, None)),
            Response::Later => {
                self.calls.push(call);
                return false;
            }
        }
        true
    }

    fn answer(&mut self, (call, answer): (Call, Option<Answer>)) {
        self.gcs.turn(|state, turn| state.on_answer(call, answer, turn));
    }

    /// The time for an answer runs out, on the first such call that has one.
    fn find_overdue(&mut self, is_it: impl Fn(&Call) -> bool) {
        if let Some(call) = self.calls.iter_mut().find(|call| is_it(call) && call.overdue_after().is_some()) {
            self.gcs.turn(|state, turn| state.on_overdue(call, turn));
            call.is_overdue = true;
        }
    }

    /// With a faultless network, until nothing more happens. Calls for which `is_held` stay on their way.
    fn settle_except(&mut self, is_held: impl Fn(&Call) -> bool) {
        for _ in 0..1000 {
            for node in Vec::from_iter(self.raylets.keys().copied()) {
                std::mem::take(&mut self.raylets.get_mut(&node).unwrap().exited)
                    .into_iter()
                    .for_each(|worker| self.report_exit(node, worker));
                self.send_view(node);
            }
            self.gcs.pass(Duration::ZERO);
            self.commit(usize::MAX);
            let arrived = Vec::from_iter(self.calls.extract_if(.., |call| !is_held(call)))
                .into_iter()
                .filter(|call| self.arrive(call.clone()))
                .count();
            let is_quiet = arrived == 0 && self.answers.is_empty();
            std::mem::take(&mut self.answers).into_iter().for_each(|answer| self.answer(answer));
            self.check();
            if is_quiet && self.gcs.is_at_rest() {
                return;
            }
        }
        panic!("the cluster does not come to rest: {:?}", self.calls);
    }

    fn settle(&mut self) {
        self.settle_except(|_| false);
    }

    /// It may be ahead of the disk.
    fn latest(&self) -> Snapshot {
        self.gcs.machine().snapshot()
    }

    fn actor(&self, id: ActorId) -> ActorTableData {
        self.latest().actors.record(&id).unwrap()
    }

    fn group(&self, id: GroupId) -> PlacementGroupTableData {
        self.latest().groups.record(&id).unwrap()
    }

    /// Calls die with their connections.
    fn crash(&mut self, silently: usize) {
        self.calls.clear();
        self.answers.clear();
        self.gcs.crash(silently, machine(self.rng.u64(..)), RayState::restore);
    }
}
