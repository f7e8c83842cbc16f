//! Ray's nodes joining and dying. [`drains`] empties them, [`readiness`] says which may be given work, and
//! [`recovery`] sets their raylets straight after a restart.
//!
//! Who is alive, and who is draining, is kept in the membership table alone. The records here are what Ray's clients
//! and stock's GCS read, and no decision rests on their `state`.

mod drains;
mod readiness;
mod record;
mod recovery;

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use imbl::{OrdMap, OrdSet};
use muster_common::Time;
use muster_gcs::machine::{Alarms, Rows, Table, Writes};
use muster_gcs::nodes::reports::Report;
use muster_gcs::nodes::{self, Membership, NodeEntry};
use muster_gcs::store::Format;
use muster_proto::ray::gcs_node_info::GcsNodeState;
use muster_proto::ray::node_death_info::Reason;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{ChannelType, GcsNodeInfo, NodeDeathInfo};
use muster_proto::v1::{Death, DeathCause};

pub use drains::Drainer;
pub use readiness::{Impairment, Readiness};
pub use record::{RayNode, brief_of};

use self::drains::DrainRecord;
use self::readiness::RandomSet;
use self::record::{DeathRecord, check_address, entry_of};
use self::recovery::Resubscription;
use super::calls::Rpc;
use super::step::{Effect, Event, Step, is_rays};
use super::tables::{DEATHS, DRAINS, NODES, dependent_table};
use crate::error::Error;
use crate::events::Record;
use crate::ids::{JobId, NodeId};
use crate::wire::{encoded, missed_heartbeats, warning};

/// Of the report that is made from a node's registration. Its views, which Ray numbers from 0, come after.
pub const REGISTRATION_VERSION: u64 = 1;

pub struct Nodes {
    /// One for each of Ray's nodes that the membership table remembers, living or dead.
    records: Table<NodeId, RayNode>,
    /// Of the dead among them, unless stock's GCS or an older format recorded the death.
    deaths: Table<NodeId, DeathRecord>,
    /// The live head. A store of stock's may have several.
    heads: OrdSet<NodeId>,
    drains: Table<NodeId, DrainRecord>,
    drain_ends: Alarms<NodeId>,
    /// The live nodes that have no overdue call.
    responsive: RandomSet,
    /// The live nodes that take no work for now.
    impaired: OrdMap<NodeId, Impairment>,
    resubscription: Resubscription,
}

pub struct NodeRows {
    records: Rows<NodeId, RayNode>,
    drains: Rows<NodeId, DrainRecord>,
    head: Option<NodeId>,
}

impl NodeRows {
    pub fn get(&self, id: &NodeId) -> Option<&RayNode> {
        self.records.get(id)
    }

    pub fn head_id(&self) -> Option<NodeId> {
        self.head
    }

    pub fn head(&self) -> Option<&RayNode> {
        self.get(self.head.as_ref()?)
    }

    /// A driver of Ray 2.52 joins the first node that is listed at its address, and dies with that node.
    pub fn head_first(&self) -> impl Iterator<Item = (&NodeId, &RayNode)> {
        let others = self.all().filter(|(id, _)| Some(**id) != self.head);
        self.head.as_ref().zip(self.head()).into_iter().chain(others)
    }

    pub fn live(&self) -> impl Iterator<Item = (&NodeId, &RayNode)> {
        self.records.live(..).filter(|(_, node)| node.is_alive())
    }

    /// Live nodes first, so that a limit does not hide them.
    pub fn all(&self) -> impl Iterator<Item = (&NodeId, &RayNode)> {
        self.live().chain(self.records.live(..).filter(|(_, node)| !node.is_alive()))
    }

    /// In Unix ms, as each was given.
    pub fn drain_deadlines(&self) -> impl Iterator<Item = (&NodeId, i64)> {
        self.drains.live(..).map(|(id, drain)| (id, drain.deadline_timestamp_ms))
    }

    pub fn remembered(&self) -> usize {
        self.records.remembered()
    }
}

impl Nodes {
    pub fn new() -> Self {
        Self {
            records: dependent_table(NODES),
            deaths: dependent_table(DEATHS),
            heads: OrdSet::new(),
            drains: dependent_table(DRAINS),
            drain_ends: Alarms::default(),
            responsive: RandomSet::default(),
            impaired: OrdMap::new(),
            resubscription: Resubscription::default(),
        }
    }

    pub fn snapshot(&self) -> NodeRows {
        NodeRows { records: self.records.snapshot(), drains: self.drains.snapshot(), head: self.head() }
    }

    pub fn head(&self) -> Option<NodeId> {
        self.heads.get_min().copied()
    }

    /// Empty if the node is alive, or forgotten.
    pub fn cause_of_death(&self, id: &NodeId) -> NodeDeathInfo {
        self.records.get(id).and_then(|node| node.info.death_info.clone()).unwrap_or_default()
    }

    /// A known node stays as it is. A dead one in particular stays dead: its work has been moved elsewhere.
    pub fn register(&mut self, info: GcsNodeInfo, step: &mut Step) -> Result<(), Error> {
        let id = NodeId::parse(&info.node_id)?;
        check_address(&info)?;
        if step.membership.get(&id).is_some() {
            return Ok(());
        }
        let info = GcsNodeInfo { state: GcsNodeState::Alive.into(), death_info: None, ..info };
        let entry = entry_of(id, &info);
        step.membership.admit(entry.clone())?;
        if info.is_head_node {
            for old in self.heads.clone() {
                let death = nodes::death(DeathCause::Removed, "a new head node replaced it", step.now);
                self.mark_dead(old, death_info(Reason::UnexpectedTermination, &death.message), death, step);
            }
        }
        self.open(&entry, info.is_head_node, step);
        step.record(Record::Node(info.clone().into()));
        let node = RayNode::new(info);
        publish(id, &node.info, node.brief.clone(), step);
        self.records.insert(id, node);
        step.raise(Event::NodeChanged(id));
        Ok(())
    }

    pub fn unregister(&mut self, id: NodeId, cause: NodeDeathInfo, step: &mut Step) {
        let death = nodes::death(DeathCause::Left, &cause.reason_message, step.now);
        self.mark_dead(id, cause, death, step);
    }

    pub fn remove(&mut self, id: NodeId, death: Death, step: &mut Step) {
        self.mark_dead(id, death_info(Reason::ExpectedTermination, &death.message), death, step);
    }

    pub fn on_failed(&mut self, id: NodeId, death: Death, step: &mut Step) {
        let cause = match self.overdue_preemption(&id, step) {
            Some(message) => death_info(Reason::AutoscalerDrainPreempted, message),
            // Programs compare this with stock's. The evidence is in the membership table.
            None => death_info(Reason::UnexpectedTermination, "health check failed due to missing too many heartbeats"),
        };
        self.mark_dead(id, cause, death, step);
    }

    /// The raylet unregisters as it goes.
    pub fn shut_down(&self, id: NodeId, step: &mut Step) {
        if step.is_alive(&id) {
            step.call(id, Rpc::Shutdown);
        }
    }

    pub fn next_time(&self) -> Time {
        self.drain_ends.next_time().min(self.resubscription.next_time())
    }

    pub fn on_time(&mut self, step: &mut Step) {
        self.end_drains(step);
        self.continue_resubscribing(step);
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        self.records.flush(writes);
        self.deaths.flush(writes);
        self.drains.flush(writes);
    }

    pub fn check_invariants(&self, membership: &Membership) {
        self.records.check_invariants();
        self.drains.check_invariants();
        let node_list = || membership.all().filter(|entry| is_rays(entry));
        let ids_of =
            |keep: &dyn Fn(&NodeEntry) -> bool| BTreeSet::from_iter(node_list().filter(|it| keep(it)).map(|it| it.id));
        assert_eq!(ids_of(&|_| true), self.records.live(..).map(|(id, _)| *id).collect());
        let live = ids_of(&|entry| entry.death.is_none());
        assert!(self.deaths.live(..).all(|(id, _)| self.records.get(id).is_some_and(|node| !node.is_alive())));
        assert_eq!(live, self.snapshot().live().map(|(id, _)| *id).collect());
        assert_eq!(ids_of(&|it| membership.is_draining(&it.id)), self.drains.live(..).map(|(id, _)| *id).collect());
        assert!(self.heads.iter().chain(self.impaired.keys()).all(|id| live.contains(id)));
        let is_responsive = |id: &NodeId| self.impaired.get(id).is_none_or(|it| it.unanswered().is_none());
        assert!(self.responsive.iter().eq(live.iter().filter(|id| is_responsive(id))));
    }

    /// For a live node, new or stored.
    fn open(&mut self, entry: &NodeEntry, is_head: bool, step: &mut Step) {
        if is_head {
            self.heads.insert(entry.id);
        }
        self.responsive.insert(entry.id);
        let idle =
            Arc::new(Report { version: REGISTRATION_VERSION, available: entry.total.clone(), ..entry.unheard() });
        step.raise(Event::NodeJoined(entry.id, idle.clone()));
        step.emit(Effect::NodeUp(entry.id, entry.address.clone(), idle));
    }

    fn mark_dead(&mut self, id: NodeId, cause: NodeDeathInfo, death: Death, step: &mut Step) {
        if !step.is_alive(&id) {
            return;
        }
        let evidence = death.message.clone();
        if step.format >= Format::V3 {
            self.deaths.insert(id, DeathRecord(death.clone()));
        }
        let (entry, forgotten) = step.membership.mark_dead(&id, death).expect("it is alive");
        self.heads.remove(&id);
        self.responsive.remove(&id);
        self.impaired.remove(&id);
        self.drains.remove(&id);
        self.drain_ends.cancel(entry.end_of_drain(), id);

        let news = GcsNodeInfo {
            node_id: id.bytes(),
            state: GcsNodeState::Dead.into(),
            end_time_ms: step.now.unix_ms(),
            death_info: Some(cause.clone()),
            ..GcsNodeInfo::default()
        };
        let RayNode { info, .. } = self.records.remove(&id).expect("an entry has a record");
        if cause.reason() == Reason::UnexpectedTermination {
            let text = format!("{} What the GCS saw: {evidence}.", missed_heartbeats(id, &info));
            let warning = warning(id.to_string(), JobId::NIL, "node_removed", text, step.now);
            step.emit(Effect::Publish(warning));
        }
        let info =
            GcsNodeInfo { state: news.state, end_time_ms: news.end_time_ms, death_info: Some(cause.clone()), ..info };
        step.record(Record::Node(info.clone().into()));
        self.records.insert(id, RayNode::new(info));
        self.forget(forgotten);

        publish(id, &news, brief_of(&news), step);
        step.emit(Effect::NodeDown(id));
        step.raise(Event::NodeDied(id, cause));
    }

    fn forget(&mut self, dead: Vec<NodeId>) {
        for id in dead {
            self.records.remove(&id);
            self.deaths.remove(&id);
        }
    }
}

/// On both channels: the dashboard follows the whole record, and raylets and workers the brief one.
fn publish(node: NodeId, info: &GcsNodeInfo, brief: Bytes, step: &mut Step) {
    step.publish(ChannelType::GcsNodeInfoChannel, node.bytes(), InnerMessage::NodeInfoMessage(encoded(info)));
    let brief = InnerMessage::NodeAddressAndLivenessMessage(brief);
    step.publish(ChannelType::GcsNodeAddressAndLivenessChannel, node.bytes(), brief);
}

fn death_info(reason: Reason, message: &str) -> NodeDeathInfo {
    NodeDeathInfo { reason: reason.into(), reason_message: message.into() }
}
