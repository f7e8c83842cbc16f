//! Ray's nodes: joining, draining, dying, and being set straight after a restart.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use muster_common::id::Id;
use muster_common::{Address, Invalid, Resources, Time};
use muster_gcs::membership::{self, Member};
use muster_gcs::reports::Report;
use muster_gcs::store::Contents;
use muster_proto::ray::autoscaler::{DrainNodeReason, DrainNodeRequest};
use muster_proto::ray::gcs_node_info::GcsNodeState;
use muster_proto::ray::node_death_info::Reason;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{ChannelType, GcsNodeAddressAndLiveness, GcsNodeInfo, NodeDeathInfo};
use muster_proto::v1::{Death, DeathCause, NodeKind};

use super::calls::{Ask, call};
use super::{Alarm, DRAINS, Effect, NODES, State, Turn, encoded, publish, warning};
use crate::ids::{JobId, NodeId, SubscriberId};
use crate::refusal::Refusal;

/// The reason given for `muster drain`. To Ray a deadline is only a forecast; for these drains the GCS enforces it.
pub const OPERATORS_DRAIN: &str = "drained by an operator";

pub struct RayNode {
    pub info: GcsNodeInfo,
    /// Its `GcsNodeAddressAndLiveness`, encoded once, since every new raylet asks for every node's.
    pub brief: Bytes,
    /// The drain that its raylet accepted.
    pub drain: Option<DrainNodeRequest>,
    /// How many calls must return, after a restart of the GCS, before the node gets new work.
    recovery_steps: u8,
}

impl RayNode {
    fn new(info: GcsNodeInfo) -> Self {
        let brief = GcsNodeAddressAndLiveness {
            node_id: info.node_id.clone(),
            node_manager_address: info.node_manager_address.clone(),
            node_manager_port: info.node_manager_port,
            object_manager_port: info.object_manager_port,
            state: info.state,
            death_info: info.death_info.clone(),
        };
        Self { brief: encoded(&brief), info, drain: None, recovery_steps: 0 }
    }

    pub fn is_alive(&self) -> bool {
        self.info.state() == GcsNodeState::Alive
    }

    pub(super) fn is_ready(&self) -> bool {
        self.is_alive() && self.recovery_steps == 0
    }

    fn drain_alarm(&self, id: NodeId) -> Option<(Time, Alarm)> {
        let drain = self.drain.as_ref().filter(|drain| drain.reason_message == OPERATORS_DRAIN)?;
        Some((deadline(drain.deadline_timestamp_ms), Alarm::EndDrain(id))).filter(|(at, _)| *at != Time::NEVER)
    }
}

impl State {
    pub fn is_alive(&self, node: &NodeId) -> bool {
        self.nodes.get(node).is_some_and(RayNode::is_alive)
    }

    pub fn live_nodes(&self) -> impl Iterator<Item = (&NodeId, &RayNode)> {
        self.nodes.iter().filter(|(_, node)| node.is_alive())
    }

    /// A known node stays as it is. A dead one in particular is not revived: its work has been moved elsewhere.
    pub fn register_node(&mut self, mut info: GcsNodeInfo, turn: &mut Turn) -> Result<(), Refusal> {
        (info.state, info.death_info) = (GcsNodeState::Alive.into(), None);
        let member = member_of(&info)?;
        if turn.membership.get(&member.id).is_some() {
            return Ok(());
        }
        turn.membership.admit(member.clone())?;
        if info.is_head_node {
            for old in Vec::from_iter(self.live_nodes().filter(|(_, node)| node.info.is_head_node).map(|(id, _)| *id)) {
                let death = membership::death(DeathCause::Removed, "a new head node replaced it", turn.now);
                self.bury_node(old, death_info(Reason::UnexpectedTermination, &death.message), death, turn);
            }
        }
        let node = RayNode::new(info);
        turn.put(NODES, member.id, || encoded(&node.info));
        self.open_node(&member, turn);
        publish(
            ChannelType::GcsNodeInfoChannel,
            member.id.bytes(),
            InnerMessage::NodeInfoMessage(encoded(&node.info)),
            turn,
        );
        publish_liveness(member.id, node.brief.clone(), turn);
        self.nodes.insert(member.id, node);
        self.on_node_ready(member.id, turn);
        Ok(())
    }

    pub fn unregister_node(&mut self, node: NodeId, info: NodeDeathInfo, turn: &mut Turn) {
        let death = membership::death(DeathCause::Left, &info.reason_message, turn.now);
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
        node.drain_alarm(id).map(|old| self.alarms.remove(&old));
        turn.put(DRAINS, id, || encoded(&drain));
        turn.membership.set_drain(&id, Some(deadline(drain.deadline_timestamp_ms)));
        node.drain = Some(drain);
        self.alarms.extend(node.drain_alarm(id));
        self.groups.capacities.touch(id);
    }

    /// `drain` is the deadline, or 0, of a node that says that it is draining.
    pub fn on_view(&mut self, node: NodeId, view: Arc<Report>, drain: Option<i64>, turn: &mut Turn) {
        if self.is_alive(&node) {
            drain.inspect(|at| turn.membership.set_drain(&node, Some(deadline(*at))));
            self.groups.capacities.on_view(node, view);
        }
    }

    /// The raylet unregisters as it goes.
    pub fn shut_down(&mut self, node: NodeId, turn: &mut Turn) {
        if self.is_alive(&node) {
            call(node, Ask::Shutdown, turn);
        }
    }

    /// A subscriber has missed messages. Only the news of a restart makes it subscribe and fetch again, and that goes
    /// through its raylet. A raylet's own subscriber has a random id, so for an unknown one every raylet is told.
    pub fn resubscribe(&mut self, Id(subscriber): SubscriberId, turn: &mut Turn) {
        const AT_MOST_EVERY: Duration = Duration::from_secs(30);
        if let Some(node) = self.workers.node_of(&Id(subscriber)) {
            call(node, Ask::NotifyRestart, turn);
        } else if !self.workers.is_dead(&Id(subscriber)) && self.resubscribed_at < turn.now {
            self.resubscribed_at = turn.now.max(self.resubscribed_at + AT_MOST_EVERY);
            self.alarms.insert((self.resubscribed_at, Alarm::ResubscribeAll));
        }
    }

    fn open_node(&mut self, member: &Member, turn: &mut Turn) {
        let (total, labels) = (member.total.clone(), member.labels.clone());
        let idle = Arc::new(Report { version: 1, available: total.clone(), total, labels, ..Report::default() });
        self.groups.capacities.open(member.id, idle.clone());
        turn.then(Effect::NodeUp(member.id, member.address.clone(), idle));
    }

    fn on_node_ready(&mut self, node: NodeId, turn: &mut Turn) {
        self.ready_nodes.push(node);
        self.groups.capacities.touch(node);
        self.lease_homeless_actors(turn);
    }

    fn bury_node(&mut self, id: NodeId, cause: NodeDeathInfo, death: Death, turn: &mut Turn) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| node.is_alive()) else { return };
        let (_, forgotten) = turn.membership.bury(&id, death).expect("a live node is a member");
        node.drain_alarm(id).map(|alarm| self.alarms.remove(&alarm));
        if node.drain.is_some() {
            turn.delete(DRAINS, id);
        }
        let (state, end_time_ms, death_info) = (GcsNodeState::Dead.into(), turn.now.unix_ms(), Some(cause.clone()));
        *node = RayNode::new(GcsNodeInfo {
            state,
            end_time_ms,
            death_info: death_info.clone(),
            ..std::mem::take(&mut node.info)
        });
        turn.put(NODES, id, || encoded(&node.info));

        if cause.reason() == Reason::UnexpectedTermination {
            let GcsNodeInfo { node_name, node_manager_address, .. } = &node.info;
            let text = format!(
                "Node {id} ({node_name} at {node_manager_address}) has been marked dead: {}",
                cause.reason_message
            );
            turn.then(Effect::Publish(warning(id.to_string(), JobId::NIL, "node_removed", text, turn.now)));
        }
        let delta = GcsNodeInfo {
            node_id: id.bytes(),
            state,
            end_time_ms,
            death_info: death_info.clone(),
            ..GcsNodeInfo::default()
        };
        publish(ChannelType::GcsNodeInfoChannel, id.bytes(), InnerMessage::NodeInfoMessage(encoded(&delta)), turn);
        publish_liveness(
            id,
            encoded(&GcsNodeAddressAndLiveness { node_id: id.bytes(), state, death_info, ..Default::default() }),
            turn,
        );
        turn.then(Effect::NodeDown(id));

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

    pub(super) fn restore_nodes(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        for info in contents.take_records::<GcsNodeInfo>(NODES)? {
            let member = member_of(&info)?;
            if member.death.is_none() {
                self.open_node(&member, turn);
            }
            self.nodes.insert(member.id, RayNode { recovery_steps: 2, ..RayNode::new(info) });
            let forgotten = turn.membership.restore(member);
            self.forget_nodes(forgotten, turn);
        }
        for drain in contents.take_records::<DrainNodeRequest>(DRAINS)? {
            turn.delete(DRAINS, &drain.node_id);
            self.on_drain_accepted(NodeId::parse(&drain.node_id)?, drain, turn);
        }
        Ok(())
    }

    /// The lists name what to keep, so they stay true only because nothing is put on the node until they return.
    pub(super) fn recover_nodes(&mut self, turn: &mut Turn) {
        for (node, _) in self.live_nodes() {
            call(*node, Ask::NotifyRestart, turn);
            call(*node, Ask::KeepOnlyWorkers(self.actors.workers_on(*node)), turn);
            call(*node, Ask::KeepOnlyBundles(self.groups.bundles_on(*node)), turn);
        }
    }

    pub(super) fn on_recovery_step(&mut self, id: NodeId, turn: &mut Turn) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| node.recovery_steps > 0) else { return };
        node.recovery_steps -= 1;
        if node.is_ready() {
            self.on_node_ready(id, turn);
        }
    }
}

fn member_of(info: &GcsNodeInfo) -> Result<Member, Invalid> {
    let port =
        u16::try_from(info.node_manager_port).map_err(|_| Invalid("the node manager's port is not a port".into()))?;
    let death = (info.state() == GcsNodeState::Dead).then(|| {
        let cause = info.death_info.clone().unwrap_or_default();
        let kind =
            if cause.reason() == Reason::UnexpectedTermination { DeathCause::Unspecified } else { DeathCause::Left };
        membership::death(kind, &cause.reason_message, Time::from_unix_ms(info.end_time_ms))
    });
    Ok(Member {
        id: NodeId::parse(&info.node_id)?,
        name: if info.node_name.is_empty() { &info.node_manager_address } else { &info.node_name }.clone(),
        kind: NodeKind::Ray,
        address: Address::new(&info.node_manager_address, port)?,
        tls: false,
        total: Resources::nearest(info.resources_total.clone()),
        labels: info.labels.clone(),
        joined_at: Time::from_unix_ms(info.start_time_ms),
        drain: None,
        death,
    })
}

fn publish_liveness(node: NodeId, brief: Bytes, turn: &mut Turn) {
    publish(
        ChannelType::GcsNodeAddressAndLivenessChannel,
        node.bytes(),
        InnerMessage::NodeAddressAndLivenessMessage(brief),
        turn,
    );
}

fn death_info(reason: Reason, message: &str) -> NodeDeathInfo {
    NodeDeathInfo { reason: reason.into(), reason_message: message.into() }
}

fn deadline(unix_ms: i64) -> Time {
    if unix_ms > 0 { Time::from_unix_ms(unix_ms as u64) } else { Time::NEVER }
}
