//! Draining nodes. The state is `NodeEntry::drain`; a [`DrainRecord`] is how it is stored, with the reason that was given.

use bytes::Bytes;
use muster_gcs::machine::Row;
use muster_gcs::nodes::{Drain, Membership};
use muster_gcs::store::Contents;
use muster_proto::ray::autoscaler::{DrainNodeReason, DrainNodeRequest};
use prost::Message;

use super::Nodes;
use crate::events::Record;
use crate::ids::NodeId;
use crate::state::step::{Event, ITEMS_PER_TURN, Step};
use crate::state::tables::{DRAINS, take_records};
use crate::wire::{deadline, encoded};

#[derive(Clone, Copy, PartialEq)]
pub enum Drainer {
    /// `muster drain`. The GCS shuts the node down at the deadline.
    Operator,
    /// An autoscaler, or `ray drain-node`. To Ray a deadline is only a forecast.
    Ray,
}

/// Ray's `DrainNodeRequest`, with one more field.
#[derive(Clone, Message)]
pub(super) struct DrainRecord {
    #[prost(bytes = "bytes", tag = "1")]
    node_id: Bytes,
    #[prost(enumeration = "DrainNodeReason", tag = "2")]
    reason: i32,
    #[prost(string, tag = "3")]
    reason_message: String,
    #[prost(int64, tag = "4")]
    pub deadline_timestamp_ms: i64,
    /// Absent in format 1.
    #[prost(bool, optional, tag = "1000")]
    is_enforced: Option<bool>,
}

impl DrainRecord {
    fn drain(&self) -> Drain {
        /// All that marked an operator's drain in format 1.
        const FORMAT_1_MARK: &str = "drained by an operator";
        let is_enforced = self.is_enforced.unwrap_or(self.reason_message == FORMAT_1_MARK);
        Drain { deadline: deadline(self.deadline_timestamp_ms), is_enforced }
    }
}

impl Row for DrainRecord {
    fn encode(&self) -> Bytes {
        encoded(self)
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.reason_message.len()
    }
}

impl Nodes {
    /// For a drain that the raylet has accepted. It replaces any earlier one.
    pub fn drain(&mut self, id: NodeId, request: DrainNodeRequest, by: Drainer, step: &mut Step) {
        if !step.is_alive(&id) {
            return;
        }
        let DrainNodeRequest { reason, reason_message, deadline_timestamp_ms, .. } = request;
        let is_enforced = Some(by == Drainer::Operator);
        let record = DrainRecord { node_id: id.bytes(), reason, reason_message, deadline_timestamp_ms, is_enforced };
        if !step.membership.is_draining(&id)
            && let Some(node) = self.records.get(&id)
        {
            step.record(Record::NodeDraining(node.info.clone().into()));
        }
        self.set_drain(id, record.drain(), step);
        self.drains.insert(id, record);
    }

    /// A view can begin a drain, such as one that stock's GCS asked for. It changes none: it may be older than the
    /// latest request, and does not say who made it.
    pub fn on_seen_draining(&mut self, id: NodeId, deadline_timestamp_ms: i64, step: &mut Step) {
        if !step.membership.is_draining(&id) {
            self.drain(id, DrainNodeRequest { deadline_timestamp_ms, ..Default::default() }, Drainer::Ray, step);
        }
    }

    pub fn on_clock_step(&mut self, membership: &Membership) {
        for id in Vec::from_iter(self.drains.live(..).map(|(id, _)| *id)) {
            let drain = membership.live(&id).and_then(|entry| entry.drain).expect("a record is of a drain");
            // Any other is a client's forecast, and reads back as it was given.
            if drain.is_enforced {
                let record = self.drains.get_mut(&id).expect("it was just listed");
                record.deadline_timestamp_ms = drain.deadline.deadline_ms() as i64;
            }
        }
    }

    /// The reason that was given, if the node is being preempted and its deadline has passed.
    pub(super) fn overdue_preemption(&self, id: &NodeId, step: &Step) -> Option<&str> {
        let record = self.drains.get(id)?;
        let drain = step.membership.live(id)?.drain?;
        let is_overdue = record.reason() == DrainNodeReason::Preemption && drain.deadline <= step.now;
        is_overdue.then_some(&record.reason_message)
    }

    pub(super) fn end_drains(&mut self, step: &mut Step) {
        for _ in 0..ITEMS_PER_TURN {
            let Some(id) = self.drain_ends.pop_due(step.now) else { break };
            self.shut_down(id, step);
        }
    }

    pub(super) fn load_drains(&mut self, contents: &mut Contents, step: &mut Step) -> anyhow::Result<()> {
        for row in take_records(contents, DRAINS) {
            let (id, record): (_, DrainRecord) = row?;
            let drain = record.drain();
            self.drains.load(id, record);
            if step.is_alive(&id) {
                self.set_drain(id, drain, step);
            } else {
                // Stock's GCS saw the node die, and does not know this table.
                self.drains.remove(&id);
            }
        }
        Ok(())
    }

    /// For a live node.
    fn set_drain(&mut self, id: NodeId, drain: Drain, step: &mut Step) {
        let end_of_drain = |step: &Step| step.membership.live(&id).expect("it is alive").end_of_drain();
        self.drain_ends.cancel(end_of_drain(step), id);
        step.membership.set_drain(&id, Some(drain));
        self.drain_ends.set(end_of_drain(step), id);
        step.raise(Event::NodeChanged(id));
    }
}
