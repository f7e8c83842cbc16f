//! Workers, drivers among them. Their records are kept encoded: there are many, and they are seldom read.

use std::collections::BTreeSet;

use bytes::Bytes;
use muster_common::{Invalid, Time};
use muster_gcs::budget::{Budget, MIB};
use muster_gcs::machine::{Row, Rows, Table, Writes};
use muster_gcs::store::Contents;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{self, ChannelType, WorkerDeltaData, WorkerExitType, WorkerTableData};
use prost::Message;

use super::calls::Rpc;
use super::step::{Effect, Event, Step};
use super::tables::{WORKERS, take_records};
use crate::error::{Code, Error};
use crate::events::Record;
use crate::ids::{NodeId, WorkerId, under};
use crate::wire::{decoded, encoded};

pub struct Workers {
    table: Table<WorkerId, LiveWorker, Bytes>,
    by_node: BTreeSet<(NodeId, WorkerId)>,
    /// Their raylets are being asked whether they are dead.
    inquiries: BTreeSet<WorkerId>,
}

#[derive(Clone)]
struct LiveWorker {
    node: NodeId,
    record: Bytes,
}

pub struct WorkerRows(Rows<WorkerId, LiveWorker, Bytes>);

impl WorkerRows {
    pub fn get(&self, id: &WorkerId) -> Option<WorkerTableData> {
        record_of(&self.0, id)
    }

    pub fn living(&self) -> impl Iterator<Item = &Bytes> {
        self.0.live(..).map(|(_, worker)| &worker.record)
    }

    pub fn dead(&self) -> impl Iterator<Item = &Bytes> {
        self.0.ended(..).map(|(_, record)| record)
    }

    pub fn remembered(&self) -> usize {
        self.0.remembered()
    }

    pub(super) fn budgets(&self) -> [Budget; 2] {
        self.0.budgets()
    }
}

impl Workers {
    pub fn new(max_dead: usize) -> Self {
        let budget = Budget::new("ray_workers", 2_000_000, 1024 * MIB);
        let history = Budget::new("ray_dead_workers", max_dead, 64 * MIB);
        Self { table: Table::new(Some(WORKERS), budget, history), by_node: BTreeSet::new(), inquiries: BTreeSet::new() }
    }

    pub fn snapshot(&self) -> WorkerRows {
        WorkerRows(self.table.snapshot())
    }

    pub fn get(&self, id: &WorkerId) -> Option<WorkerTableData> {
        record_of(&self.table, id)
    }

    /// Of a live worker.
    pub fn node_of(&self, id: &WorkerId) -> Option<NodeId> {
        self.table.get(id).map(|worker| worker.node)
    }

    pub fn is_dead(&self, id: &WorkerId) -> bool {
        self.table.get_ended(id).is_some()
    }

    /// News of a start that arrives after the news of the death adds its details, and brings nobody back.
    pub fn add(&mut self, worker: WorkerTableData, step: &mut Step) -> Result<(), Error> {
        let id = id_of(&worker)?;
        self.table.budget.check_fits(worker.encoded_len())?;
        let worker = match self.table.get_ended(&id) {
            Some(death) => after_death(worker, &decoded(death)),
            None => WorkerTableData { is_alive: worker.is_alive && !step.is_dead(&node_of(&worker)), ..worker },
        };
        let is_new = !self.table.knows(&id);
        self.put(id, &worker);
        if is_new {
            step.record(Record::Worker(worker.into()));
        }
        Ok(())
    }

    pub fn update(&mut self, id: &[u8], change: impl FnOnce(&mut WorkerTableData)) -> Result<(), Error> {
        let unknown = || Code::NotFound.error("there is no such worker");
        let id = WorkerId::parse(id).map_err(|_| unknown())?;
        let mut worker = self.get(&id).ok_or_else(unknown)?;
        change(&mut worker);
        self.put(id, &worker);
        Ok(())
    }

    /// Raylets report every exit, not only failures.
    pub fn on_reported_exit(&mut self, report: &WorkerTableData, step: &mut Step) -> Result<(), Invalid> {
        self.on_exit(id_of(report)?, report, step);
        Ok(())
    }

    /// Asks a worker's raylet whether it is dead, unless that question is already open.
    pub fn inquire(&mut self, id: WorkerId, node: NodeId, step: &mut Step) {
        if self.inquiries.insert(id) {
            step.call(node, Rpc::IsWorkerDead(id));
        }
    }

    pub fn end_inquiry(&mut self, id: &WorkerId) {
        self.inquiries.remove(id);
    }

    /// The worker is dead, and its raylet's report never came.
    pub fn on_vanished(&mut self, id: WorkerId, node: NodeId, step: &mut Step) {
        let address = ray::Address { node_id: node.bytes(), worker_id: id.bytes(), ..Default::default() };
        let report = WorkerTableData {
            worker_address: Some(address),
            ..unreported_death("The worker stopped answering, and is gone.", step.now)
        };
        self.on_exit(id, &report, step);
    }

    /// Nothing is published or raised: the node's own death tells everyone.
    pub fn on_node_died(&mut self, node: NodeId, step: &mut Step) {
        for id in under(&self.by_node, node) {
            self.mark_dead(id, &unreported_death("The worker's node died.", step.now), step);
        }
    }

    pub fn load(&mut self, contents: &mut Contents, step: &Step) -> anyhow::Result<()> {
        for row in take_records(contents, WORKERS) {
            let (id, worker): (_, WorkerTableData) = row?;
            let node = node_of(&worker);
            if !worker.is_alive {
                self.table.load_ended(id, encoded(&worker), rank(&worker));
            } else if step.is_alive(&node) {
                self.by_node.insert((node, id));
                self.table.load(id, LiveWorker { node, record: encoded(&worker) });
            } else {
                // Stock leaves the workers of a dead node marked alive.
                self.put(id, &WorkerTableData { is_alive: false, ..worker });
            }
        }
        Ok(())
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        self.table.flush(writes);
    }

    pub fn check_invariants(&self) {
        self.table.check_invariants();
        assert_eq!(self.by_node, self.table.live(..).map(|(id, worker)| (worker.node, *id)).collect());
    }

    fn on_exit(&mut self, id: WorkerId, report: &WorkerTableData, step: &mut Step) {
        let worker = self.mark_dead(id, report, step);
        let delta = encoded(&WorkerDeltaData { node_id: node_of(&worker).bytes(), worker_id: id.bytes() });
        step.publish(ChannelType::GcsWorkerDeltaChannel, id.bytes(), InnerMessage::WorkerDeltaMessage(delta));
        step.raise(Event::WorkerExited(id, Box::new(worker)));
    }

    fn mark_dead(&mut self, id: WorkerId, report: &WorkerTableData, step: &mut Step) -> WorkerTableData {
        let worker = after_death(self.get(&id).unwrap_or_default(), report);
        if !self.is_dead(&id) {
            step.record(Record::Worker(worker.clone().into()));
        }
        self.put(id, &worker);
        let cause = format!("{}: {}", worker.exit_type().as_str_name(), worker.exit_detail());
        step.emit(Effect::WorkerDown { worker: id, cause });
        worker
    }

    /// Among the living or in history, as the record says.
    fn put(&mut self, id: WorkerId, worker: &WorkerTableData) {
        if let Some(node) = self.node_of(&id) {
            self.by_node.remove(&(node, id));
        }
        if worker.is_alive {
            let node = node_of(worker);
            self.by_node.insert((node, id));
            self.table.insert(id, LiveWorker { node, record: encoded(worker) });
        } else {
            self.table.archive(id, encoded(worker), rank(worker));
        }
    }
}

impl Row for LiveWorker {
    fn encode(&self) -> Bytes {
        self.record.clone()
    }

    fn bytes(&self) -> usize {
        self.record.len()
    }
}

fn record_of(rows: &Rows<WorkerId, LiveWorker, Bytes>, id: &WorkerId) -> Option<WorkerTableData> {
    rows.get(id).map(|worker| &worker.record).or_else(|| rows.get_ended(id)).map(decoded)
}

/// History forgets those that exited on purpose first, and otherwise the oldest.
fn rank(worker: &WorkerTableData) -> u64 {
    const FAILED: u64 = 1 << 63;
    let ended_at = worker.end_time_ms.min(FAILED - 1);
    match worker.exit_type() {
        WorkerExitType::IntendedUserExit | WorkerExitType::IntendedSystemExit => ended_at,
        _ => FAILED + ended_at,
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

fn unreported_death(detail: &str, now: Time) -> WorkerTableData {
    WorkerTableData {
        exit_type: Some(WorkerExitType::SystemError.into()),
        exit_detail: Some(detail.into()),
        end_time_ms: now.unix_ms(),
        ..Default::default()
    }
}

fn id_of(worker: &WorkerTableData) -> Result<WorkerId, Invalid> {
    WorkerId::parse(worker.worker_address.as_ref().map_or(&[], |address| &address.worker_id))
}

fn node_of(worker: &WorkerTableData) -> NodeId {
    worker.worker_address.as_ref().and_then(|address| NodeId::parse(&address.node_id).ok()).unwrap_or(NodeId::NIL)
}
