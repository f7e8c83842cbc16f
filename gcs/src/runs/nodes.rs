//! Muster's own nodes joining, draining and dying, and what that does to their runs.

use std::sync::Arc;

use muster_common::{NodeId, Time};
use muster_proto::v1::{Death, DeathCause, Goal};

use super::ending::{Ending, Reason};
use super::leases::{Holder, NodeLeases, Part};
use super::run::Replica;
use super::{Alarm, Effect, Runs, Turn};
use crate::budget::Full;
use crate::nodes::reports::Report;
use crate::nodes::{Drain, Member, death};

/// The ids that a joining node's raylet, or one before it in its data directory, may have had.
#[derive(Default)]
pub struct Predecessors {
    pub ids: Vec<NodeId>,
    pub was_reloaded: bool,
}

impl Runs {
    /// A live node that joins again only changes its address, and a dead one stays dead. A drain passes to the next
    /// node of the same name, so that a machine under maintenance takes no work when it reboots.
    pub fn join(
        &mut self,
        mut member: Member,
        report: Arc<Report>,
        predecessors: Predecessors,
        turn: &mut Turn,
    ) -> Result<(), Full> {
        if let Some(known) = turn.membership.get(&member.id) {
            let has_moved = (&known.address, known.gcs_ip, known.tls) != (&member.address, member.gcs_ip, member.tls);
            if has_moved && self.fleet.get(&member.id).is_some() {
                turn.membership.move_to(&member);
                turn.emit(Effect::Moved(Box::new(member)));
            }
            return Ok(());
        }
        if let Some(namesake) = turn.membership.newest_named(&member.name) {
            let is_predecessor = predecessors.ids.contains(&namesake.id);
            member.drain =
                namesake.drain.map(|drain| if is_predecessor { drain } else { Drain::by_operator(Time::NEVER) });
        }
        turn.membership.admit(member.clone())?;
        self.add_node(&member);
        turn.emit(Effect::Joined(Box::new(member.clone()), report.clone()));
        let restart = match predecessors.was_reloaded {
            true => death(DeathCause::Left, "its raylet was reloaded", turn.now),
            false => death(DeathCause::Crashed, "its raylet started again without having said goodbye", turn.now),
        };
        for predecessor in predecessors.ids.into_iter().filter(|id| *id != member.id) {
            let mut leases = self.remove_node(predecessor, restart.clone(), turn);
            leases.extend(self.reclaim(predecessor, turn));
            leases.into_iter().for_each(|holder| self.hand_over(holder, &member));
        }
        self.on_report(member.id, report, turn);
        Ok(())
    }

    fn hand_over(&mut self, Holder { lease, run: id, part }: Holder, successor: &Member) {
        let relocate = |place: &mut Replica| {
            (place.node, place.node_name) = (successor.id, successor.name.clone());
            place.clone()
        };
        let place = match part {
            Part::Rank(rank) => {
                let placement = self.runs.stored(&id).placement.as_mut().expect("it has been started");
                relocate(&mut Arc::make_mut(placement).replicas[rank])
            }
            Part::Batch => relocate(self.arrays.place_mut(id, lease)),
        };
        self.want_started_lease(id, part, &place);
    }

    pub(super) fn add_node(&mut self, member: &Member) {
        self.fleet.insert(member.id, NodeLeases::new(member, self.config.epoch));
        self.alarms.set(member.end_of_drain(), Alarm::EndDrain(member.id));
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

    /// The work of a node that may only be cut off, or whose raylet may be restarting, is waited for.
    pub fn mark_dead(&mut self, node: NodeId, death: Death, turn: &mut Turn) {
        let may_return = matches!(death.cause(), DeathCause::Silent | DeathCause::Crashed);
        for holder in self.remove_node(node, death, turn) {
            if may_return { self.strand(node, holder, turn) } else { self.lose(node, holder, turn) }
        }
    }

    /// Returns the leases that had been started there, for the caller to settle. Changes nothing unless it is alive.
    fn remove_node(&mut self, node: NodeId, death: Death, turn: &mut Turn) -> Vec<Holder> {
        if self.fleet.get(&node).is_none() {
            return Vec::new();
        }
        let dismiss = death.cause() == DeathCause::Removed;
        let (member, _) = turn.membership.mark_dead(&node, death).expect("a node in the fleet is alive");
        self.abandon_reservations_on(node);
        let started = self.fleet.get(&node).expect("it is in the fleet").holders(|_| true);
        self.fleet.remove(&node);
        self.scheduler.nodes.remove(&node);
        self.alarms.cancel(member.end_of_drain(), Alarm::EndDrain(node));
        turn.emit(Effect::Gone { node, dismiss });
        started
    }

    pub(super) fn abandon_reservations_on(&mut self, node: NodeId) {
        let Some(leases) = self.fleet.get(&node) else { return };
        for holder in leases.holders(|lease| lease.goal == Goal::Reserve) {
            self.abandon_lease(holder);
        }
    }
}
