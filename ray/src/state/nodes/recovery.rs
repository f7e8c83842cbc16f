//! Setting raylets straight after a restart of the GCS, or a gap in what they were told.

use std::time::Duration;

use muster_common::id::Id;
use muster_gcs::store::Contents;
use muster_proto::ray::GcsNodeInfo;
use muster_proto::ray::autoscaler::DrainNodeRequest;

use super::record::{RayNode, member_of};
use crate::ids::{NodeId, SubscriberId};
use crate::state::calls::{Ask, call};
use crate::state::{Alarm, DRAINS, NODES, State, Turn};

/// One call for a node's workers, and one for its bundles.
const RECOVERY_STEPS: u8 = 2;

impl State {
    pub(in crate::state) fn restore_nodes(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        for info in contents.take_records::<GcsNodeInfo>(NODES)? {
            let member = member_of(&info)?;
            if member.death.is_none() {
                self.open_node(&member, turn);
            }
            self.nodes.insert(member.id, RayNode { recovery_steps: RECOVERY_STEPS, ..RayNode::new(info) });
            let forgotten = turn.membership.load(member);
            self.forget_nodes(forgotten, turn);
        }
        for drain in contents.take_records::<DrainNodeRequest>(DRAINS)? {
            turn.delete(DRAINS, &drain.node_id);
            self.on_drain_accepted(NodeId::parse(&drain.node_id)?, drain, turn);
        }
        Ok(())
    }

    /// The lists name what to keep, so they stay true only because nothing is put on the node until they return.
    pub(in crate::state) fn recover_nodes(&mut self, turn: &mut Turn) {
        for (node, _) in self.live_nodes() {
            call(*node, Ask::NotifyRestart, turn);
            call(*node, Ask::KeepOnlyWorkers(self.actors.workers_on(*node)), turn);
            call(*node, Ask::KeepOnlyBundles(self.groups.bundles_on(*node)), turn);
        }
    }

    pub(in crate::state) fn on_recovery_step(&mut self, id: NodeId, turn: &mut Turn) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| node.recovery_steps > 0) else { return };
        node.recovery_steps -= 1;
        if node.is_ready() {
            self.on_node_ready(id, turn);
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
            self.alarms.set(self.resubscribed_at, Alarm::ResubscribeAll);
        }
    }
}
