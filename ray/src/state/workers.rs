//! Workers, drivers among them. Their records are kept encoded: there are many, and they are seldom read.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use muster_common::Invalid;
use muster_gcs::machine::Archive;
use muster_gcs::machine::{Budget, MIB};
use muster_gcs::store::Contents;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{self, ChannelType, WorkerDeltaData, WorkerExitType, WorkerTableData};
use prost::Message;

use super::{Effect, State, Turn, WORKERS, publish};
use crate::ids::{NodeId, WorkerId, under};
use crate::refusal::{Code, Refusal};
use crate::wire::{decoded, encoded};

pub struct Workers {
    live: BTreeMap<WorkerId, (NodeId, Bytes)>,
    by_node: BTreeSet<(NodeId, WorkerId)>,
    budget: Budget,
    /// Those that exited on purpose are forgotten first.
    dead: Archive<WorkerId, Bytes, (bool, u64)>,
    /// Their raylets are being asked whether they are dead.
    pub(super) suspects: BTreeSet<WorkerId>,
}

impl Workers {
    pub(super) fn new(max_dead: usize) -> Self {
        Self {
            live: BTreeMap::new(),
            by_node: BTreeSet::new(),
            budget: Budget::new("ray_workers", 2_000_000, 1024 * MIB),
            dead: Archive::new(Budget::new("ray_dead_workers", max_dead, 64 * MIB)),
            suspects: BTreeSet::new(),
        }
    }

    pub fn get(&self, id: &WorkerId) -> Option<WorkerTableData> {
        self.live.get(id).map(|(_, record)| record).or(self.dead.get(id)).map(decoded)
    }

    pub fn living(&self) -> impl Iterator<Item = &Bytes> {
        self.live.values().map(|(_, record)| record)
    }

    pub fn dead(&self) -> impl Iterator<Item = &Bytes> {
        self.dead.values()
    }

    pub fn node_of(&self, id: &WorkerId) -> Option<NodeId> {
        self.live.get(id).map(|(node, _)| *node)
    }

    pub(super) fn is_dead(&self, id: &WorkerId) -> bool {
        self.dead.contains(id)
    }

    pub(super) fn budgets(&self) -> [Budget; 2] {
        [self.budget, self.dead.budget]
    }

    /// Puts the record in the table that it belongs in, and takes it out of the other.
    fn file(&mut self, id: WorkerId, worker: &WorkerTableData, turn: &mut Turn) -> Bytes {
        if let Some((node, old)) = self.live.remove(&id) {
            self.by_node.remove(&(node, id));
            self.budget.remove(old.len());
        }
        let record = encoded(worker);
        if worker.is_alive {
            self.by_node.insert((node_of(worker), id));
            self.budget.add(record.len());
            self.live.insert(id, (node_of(worker), record.clone()));
        } else {
            let was_intended =
                matches!(worker.exit_type(), WorkerExitType::IntendedUserExit | WorkerExitType::IntendedSystemExit);
            let forgotten = self.dead.insert(id, record.clone(), (!was_intended, worker.end_time_ms), record.len());
            forgotten.iter().for_each(|(forgotten, _)| turn.delete(WORKERS, forgotten));
        }
        record
    }

    fn save(&mut self, id: WorkerId, worker: &WorkerTableData, turn: &mut Turn) {
        let record = self.file(id, worker, turn);
        // Unless it was the very one to be forgotten.
        if worker.is_alive || self.is_dead(&id) {
            turn.put(WORKERS, id, || record);
        }
    }

    pub(super) fn check_invariants(&self) {
        assert_eq!(self.by_node, self.live.iter().map(|(id, (node, _))| (*node, *id)).collect());
        assert_eq!((self.budget.entries, self.budget.bytes), (self.live.len(), self.living().map(Bytes::len).sum()));
        assert!(self.live.keys().all(|id| !self.is_dead(id)));
    }
}

impl State {
    /// News of a start that arrives after the news of the death adds its details, and revives nobody.
    pub fn add_worker(&mut self, worker: WorkerTableData, turn: &mut Turn) -> Result<(), Refusal> {
        let id = id_of(&worker)?;
        self.workers.budget.check_fits(worker.encoded_len())?;
        let is_on_dead_node = self.is_dead(&node_of(&worker));
        let worker = match self.workers.dead.get(&id) {
            Some(death) => after_death(worker, &decoded(death)),
            None => WorkerTableData { is_alive: worker.is_alive && !is_on_dead_node, ..worker },
        };
        self.workers.save(id, &worker, turn);
        Ok(())
    }

    pub fn update_worker(
        &mut self,
        id: &[u8],
        change: impl FnOnce(&mut WorkerTableData),
        turn: &mut Turn,
    ) -> Result<(), Refusal> {
        let known = WorkerId::parse(id).ok().and_then(|id| Some((id, self.workers.get(&id)?)));
        let (id, mut worker) = known.ok_or_else(|| Code::NotFound.refuse("there is no such worker"))?;
        change(&mut worker);
        self.workers.save(id, &worker, turn);
        Ok(())
    }

    /// Raylets report every exit, not only failures.
    pub fn on_worker_exit(&mut self, report: WorkerTableData, turn: &mut Turn) -> Result<(), Invalid> {
        let id = id_of(&report)?;
        let worker = self.record_death(id, &report, turn);
        let delta = WorkerDeltaData { node_id: node_of(&worker).bytes(), worker_id: id.bytes() };
        publish(
            ChannelType::GcsWorkerDeltaChannel,
            id.bytes(),
            InnerMessage::WorkerDeltaMessage(encoded(&delta)),
            turn,
        );
        self.actors_lose_worker(id, &worker, turn);
        Ok(())
    }

    /// The worker is dead, and its raylet's report never came.
    pub(super) fn on_worker_vanished(&mut self, worker: WorkerId, node: NodeId, turn: &mut Turn) {
        let address = ray::Address { node_id: node.bytes(), worker_id: worker.bytes(), ..Default::default() };
        let report = WorkerTableData {
            worker_address: Some(address),
            ..unreported_death("The worker stopped answering, and is gone.", turn)
        };
        self.on_worker_exit(report, turn).expect("the report names its worker");
    }

    /// Nothing is published: the node's own death tells everyone.
    pub(super) fn workers_lose_node(&mut self, node: NodeId, turn: &mut Turn) {
        for worker in under(&self.workers.by_node, node) {
            self.record_death(worker, &unreported_death("The worker's node died.", turn), turn);
        }
    }

    fn record_death(&mut self, id: WorkerId, report: &WorkerTableData, turn: &mut Turn) -> WorkerTableData {
        let worker = after_death(self.workers.get(&id).unwrap_or_default(), report);
        self.workers.save(id, &worker, turn);
        let cause = format!("{}: {}", worker.exit_type().as_str_name(), worker.exit_detail());
        turn.emit(Effect::WorkerDown { worker: id, cause });
        worker
    }

    pub(super) fn restore_workers(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        for mut worker in contents.take_records::<WorkerTableData>(WORKERS)? {
            // Stock leaves the workers of a dead node marked alive.
            worker.is_alive &= self.is_alive(&node_of(&worker));
            self.workers.file(id_of(&worker)?, &worker, turn);
        }
        Ok(())
    }
}

fn after_death(mut worker: WorkerTableData, report: &WorkerTableData) -> WorkerTableData {
    let details = std::mem::take(&mut worker.worker_info);
    worker.merge(encoded(report)).expect("it was just encoded");
    WorkerTableData {
        is_alive: false,
        worker_info: if details.is_empty() { worker.worker_info } else { details },
        ..worker
    }
}

fn unreported_death(detail: &str, turn: &Turn) -> WorkerTableData {
    let exit_type = Some(WorkerExitType::SystemError.into());
    WorkerTableData {
        exit_type,
        exit_detail: Some(detail.into()),
        end_time_ms: turn.now.unix_ms(),
        ..Default::default()
    }
}

fn id_of(worker: &WorkerTableData) -> Result<WorkerId, Invalid> {
    WorkerId::parse(worker.worker_address.as_ref().map_or(&[], |address| &address.worker_id))
}

fn node_of(worker: &WorkerTableData) -> NodeId {
    worker.worker_address.as_ref().and_then(|address| NodeId::parse(&address.node_id).ok()).unwrap_or(NodeId::NIL)
}
