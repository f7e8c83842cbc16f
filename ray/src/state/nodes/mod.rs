//! Ray's nodes joining, draining and dying.

mod record;
mod recovery;

use std::sync::Arc;

use bytes::Bytes;
use muster_gcs::nodes::reports::Report;
use muster_gcs::nodes::{self, Drain, Member};
use muster_proto::ray::autoscaler::{DrainNodeReason, DrainNodeRequest};
use muster_proto::ray::gcs_node_info::GcsNodeState;
use muster_proto::ray::node_death_info::Reason;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{ChannelType, GcsNodeInfo, NodeDeathInfo};
use muster_proto::v1::{Death, DeathCause};

pub use record::{OPERATORS_DRAIN, RayNode};

use self::record::{brief_of, member_of};
use crate::ids::{JobId, NodeId};
use crate::refusal::Refusal;
use crate::state::calls::{Ask, call};
use crate::state::{Alarm, DRAINS, Effect, NODES, State, Turn, publish};
use crate::wire::{deadline, encoded, warning};

/// Of the report that is made from a node's registration. Its views, which Ray numbers from 0, come after.
pub const REGISTRATION_VERSION: u64 = 1;

impl State {
    pub fn is_alive(&self, node: &NodeId) -> bool {
        self.nodes.get(node).is_some_and(RayNode::is_alive)
    }

    /// Whether it is known to have died. A node that has yet to register is neither alive nor dead.
    pub(super) fn is_dead(&self, node: &NodeId) -> bool {
        self.nodes.get(node).is_some_and(|node| !node.is_alive())
    }

    pub(super) fn is_ready(&self, node: &NodeId) -> bool {
        self.nodes.get(node).is_some_and(RayNode::is_ready)
    }

    pub fn live_nodes(&self) -> impl Iterator<Item = (&NodeId, &RayNode)> {
        self.nodes.iter().filter(|(_, node)| node.is_alive())
    }

    /// A known node stays as it is. A dead one in particular is not revived: its work has been moved elsewhere.
    pub fn register_node(&mut self, mut info: GcsNodeInfo, turn: &mut Turn) -> Result<(), Refusal> {
        info.state = GcsNodeState::Alive.into();
        info.death_info = None;
        let member = member_of(&info)?;
        if turn.membership.get(&member.id).is_some() {
            return Ok(());
        }
        turn.membership.admit(member.clone())?;
        if info.is_head_node {
            for old in Vec::from_iter(self.live_nodes().filter(|(_, node)| node.info.is_head_node).map(|(id, _)| *id)) {
                let death = nodes::death(DeathCause::Removed, "a new head node replaced it", turn.now);
                self.bury_node(old, death_info(Reason::UnexpectedTermination, &death.message), death, turn);
            }
        }
        let node = RayNode::new(info);
        turn.put(NODES, member.id, || encoded(&node.info));
        self.open_node(&member, turn);
        announce(member.id, &node.info, node.brief.clone(), turn);
        self.nodes.insert(member.id, node);
        self.on_node_ready(member.id, turn);
        Ok(())
    }

    pub fn unregister_node(&mut self, node: NodeId, info: NodeDeathInfo, turn: &mut Turn) {
        let death = nodes::death(DeathCause::Left, &info.reason_message, turn.now);
        self.bury_node(node, info, death, turn);
    }

    pub fn remove_node(&mut self, node: NodeId, death: Death, turn: &mut Turn) {
        self.bury_node(node, death_info(Reason::ExpectedTermination, &death.message), death, turn);
    }

    /// The failure detector's verdict.
    pub fn on_node_failed(&mut self, id: NodeId, death: Death, turn: &mut Turn) {
        let Some(node) = self.nodes.get(&id).filter(|node| node.is_alive()) else { return };
        let is_overdue = |drain: &&DrainNodeRequest| {
            drain.reason() == DrainNodeReason::Preemption && deadline(drain.deadline_timestamp_ms) <= turn.now
        };
        let info = match node.drain.as_ref().filter(is_overdue) {
            Some(drain) => death_info(Reason::AutoscalerDrainPreempted, &drain.reason_message),
            // Ray's users, and its tests, search for the first words.
            None => death_info(
                Reason::UnexpectedTermination,
                &format!("health check failed due to missing too many heartbeats; {}", death.message),
            ),
        };
        self.bury_node(id, info, death, turn);
    }

    /// The raylet has accepted the drain.
    pub fn on_drain_accepted(&mut self, id: NodeId, drain: DrainNodeRequest, turn: &mut Turn) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| node.is_alive()) else { return };
        self.alarms.cancel(node.end_of_drain(), Alarm::EndDrain(id));
        turn.put(DRAINS, id, || encoded(&drain));
        turn.membership
            .set_drain(&id, Some(Drain { deadline: deadline(drain.deadline_timestamp_ms), is_enforced: false }));
        node.drain = Some(drain);
        self.alarms.set(node.end_of_drain(), Alarm::EndDrain(id));
        self.groups.capacities.touch(id);
    }

    /// `drain` is the deadline, or 0, of a node that says that it is draining.
    pub fn on_view(&mut self, node: NodeId, view: Arc<Report>, drain: Option<i64>, turn: &mut Turn) {
        if self.is_alive(&node) {
            if let Some(at) = drain {
                turn.membership.set_drain(&node, Some(Drain { deadline: deadline(at), is_enforced: false }));
            }
            self.groups.capacities.on_view(node, view);
        }
    }

    /// The raylet unregisters as it goes.
    pub fn shut_down(&mut self, node: NodeId, turn: &mut Turn) {
        if self.is_alive(&node) {
            call(node, Ask::Shutdown, turn);
        }
    }

    fn open_node(&mut self, member: &Member, turn: &mut Turn) {
        let idle =
            Arc::new(Report { version: REGISTRATION_VERSION, available: member.total.clone(), ..member.unheard() });
        self.groups.capacities.open(member.id, idle.clone());
        turn.emit(Effect::NodeUp(member.id, member.address.clone(), idle));
    }

    fn on_node_ready(&mut self, node: NodeId, turn: &mut Turn) {
        self.ready_nodes.push(node);
        self.groups.capacities.touch(node);
        self.lease_homeless_actors(turn);
    }

    fn bury_node(&mut self, id: NodeId, cause: NodeDeathInfo, death: Death, turn: &mut Turn) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| node.is_alive()) else { return };
        let (_, forgotten) = turn.membership.mark_dead(&id, death).expect("a live node is a member");
        self.alarms.cancel(node.end_of_drain(), Alarm::EndDrain(id));
        if node.drain.is_some() {
            turn.delete(DRAINS, id);
        }
        let news = GcsNodeInfo {
            node_id: id.bytes(),
            state: GcsNodeState::Dead.into(),
            end_time_ms: turn.now.unix_ms(),
            death_info: Some(cause.clone()),
            ..GcsNodeInfo::default()
        };
        let info = std::mem::take(&mut node.info);
        *node = RayNode::new(GcsNodeInfo {
            state: news.state,
            end_time_ms: news.end_time_ms,
            death_info: news.death_info.clone(),
            ..info
        });
        turn.put(NODES, id, || encoded(&node.info));

        if cause.reason() == Reason::UnexpectedTermination {
            let GcsNodeInfo { node_name, node_manager_address: host, .. } = &node.info;
            let text = format!("Node {id} ({node_name} at {host}) has been marked dead: {}", cause.reason_message);
            turn.emit(Effect::Publish(warning(id.to_string(), JobId::NIL, "node_removed", text, turn.now)));
        }
        announce(id, &news, brief_of(&news), turn);
        turn.emit(Effect::NodeDown(id));

        self.ready_nodes.retain(|ready| *ready != id);
        self.groups_lose_node(id, turn);
        self.actors_lose_node(id, &cause, turn);
        self.workers_lose_node(id, turn);
        self.jobs_lose_node(id, turn);
        self.forget_nodes(forgotten, turn);
    }

    fn forget_nodes(&mut self, forgotten: Vec<NodeId>, turn: &mut Turn) {
        for node in forgotten {
            self.nodes.remove(&node);
            turn.delete(NODES, node);
        }
    }
}

/// On both channels: the dashboard follows the whole record, and raylets and workers the brief one.
fn announce(node: NodeId, info: &GcsNodeInfo, brief: Bytes, turn: &mut Turn) {
    publish(ChannelType::GcsNodeInfoChannel, node.bytes(), InnerMessage::NodeInfoMessage(encoded(info)), turn);
    let brief = InnerMessage::NodeAddressAndLivenessMessage(brief);
    publish(ChannelType::GcsNodeAddressAndLivenessChannel, node.bytes(), brief, turn);
}

fn death_info(reason: Reason, message: &str) -> NodeDeathInfo {
    NodeDeathInfo { reason: reason.into(), reason_message: message.into() }
}
