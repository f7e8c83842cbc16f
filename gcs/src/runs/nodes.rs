//! Muster's own nodes joining, draining and dying, and what that does to their runs.

use std::sync::Arc;

use muster_common::{NodeId, Time};
use muster_proto::v1::{Death, DeathCause, Goal};

use super::ending::{Ending, Reason};
use super::leases::{Holder, NodeLeases, Part};
use super::{Alarm, Effect, Runs, Turn};
use crate::machine::Full;
use crate::nodes::reports::Report;
use crate::nodes::{Drain, Member};

impl Runs {
    /// A live node that joins again only changes its address, and a dead one stays dead. A drain passes to the next
    /// node of the same name, so that a machine under maintenance takes no work when it reboots.
    pub fn join(&mut self, mut member: Member, report: Arc<Report>, turn: &mut Turn) -> Result<(), Full> {
        if let Some(known) = turn.membership.get(&member.id) {
            let has_moved = (&known.address, known.gcs_ip, known.tls) != (&member.address, member.gcs_ip, member.tls);
            if has_moved && self.fleet.get(&member.id).is_some() {
                turn.membership.move_to(&member);
                turn.emit(Effect::Moved(Box::new(member)));
            }
            return Ok(());
        }
        let predecessor = turn.membership.newest_named(&member.name);
        if predecessor.is_some_and(|old| old.drain.is_some()) {
            member.drain = Some(Drain::by_operator(Time::NEVER));
        }
        turn.membership.admit(member.clone())?;
        self.add_node(&member, report, turn);
        Ok(())
    }

    pub(super) fn add_node(&mut self, member: &Member, report: Arc<Report>, turn: &mut Turn) {
        self.fleet.insert(member.id, NodeLeases::new(report.clone(), self.epoch));
        self.alarms.set(member.end_of_drain(), Alarm::EndDrain(member.id));
        turn.emit(Effect::Joined(Box::new(member.clone()), report));
    }

    /// `deadline` is `None` to end a drain.
    pub fn drain(&mut self, node: NodeId, deadline: Option<Time>, turn: &mut Turn) {
        let (Some(_), Some(before)) = (self.fleet.get_mut(&node), turn.membership.live(&node)) else { return };
        self.alarms.cancel(before.end_of_drain(), Alarm::EndDrain(node));
        self.alarms.set(deadline.unwrap_or(Time::NEVER), Alarm::EndDrain(node));
        turn.membership.set_drain(&node, deadline.map(Drain::by_operator));
        self.abandon_reservations_on(node);
    }

    pub(super) fn end_drain(&mut self, node: NodeId, turn: &mut Turn) {
        let (Some(leases), Some(member)) = (self.fleet.get(&node), turn.membership.live(&node)) else { return };
        let message = format!("node {} reached the deadline of its drain", member.name);
        for Holder { lease, run, part } in leases.holders(|_| true) {
            match part {
                Part::Rank(_) => self.stop(run, Ending::new(Reason::Lost, &message), turn),
                Part::Batch => self.stop_batch(run, lease, &message),
            }
        }
    }

    pub fn mark_dead(&mut self, node: NodeId, death: Death, turn: &mut Turn) {
        if self.fleet.get(&node).is_none() {
            return;
        }
        let dismiss = death.cause() == DeathCause::Removed;
        let cause = death.message.clone();
        let (member, _) = turn.membership.mark_dead(&node, death).expect("a node in the fleet is alive");

        self.abandon_reservations_on(node);
        let message = format!("node {} is dead: {cause}", member.name);
        for Holder { lease, run, part } in self.fleet.get(&node).expect("it is in the fleet").holders(|_| true) {
            match part {
                Part::Rank(rank) => {
                    self.on_replica_ended(run, rank, Some(Ending::new(Reason::NodeGone, &message)), turn)
                }
                Part::Batch => self.on_batch_lost(run, lease, &message, turn),
            }
        }
        self.fleet.remove(&node);
        self.scheduler.nodes.remove(&node);
        self.alarms.cancel(member.end_of_drain(), Alarm::EndDrain(node));
        turn.emit(Effect::Gone { node, dismiss });
    }

    pub(super) fn abandon_reservations_on(&mut self, node: NodeId) {
        let Some(leases) = self.fleet.get(&node) else { return };
        for holder in leases.holders(|lease| lease.goal == Goal::Reserve) {
            self.abandon_lease(holder);
        }
    }
}
