//! Muster's own nodes joining, draining and dying, and what that does to their runs.

use std::sync::Arc;

use muster_common::{NodeId, Time};
use muster_proto::v1::{Death, DeathCause, RunState};

use super::leases::Tenancy;
use super::lifecycle::Ending;
use super::{Alarm, Effect, Runs, Turn};
use crate::machine::Full;
use crate::nodes::reports::Report;
use crate::nodes::{Drain, Member};

impl Runs {
    /// A node that is known, living or dead, stays as it is. A drain passes to the next node of the same name, so that
    /// a machine under maintenance takes no work when it reboots.
    pub fn join(&mut self, mut member: Member, report: Arc<Report>, turn: &mut Turn) -> Result<(), Full> {
        if turn.membership.get(&member.id).is_none() {
            let predecessor = turn.membership.newest_named(&member.name);
            member.drain = predecessor.and_then(|old| old.drain).map(|_| Drain::by_operator(Time::NEVER));
            turn.membership.admit(member.clone())?;
            self.open_tenancy(&member, report, turn);
        }
        Ok(())
    }

    pub(super) fn open_tenancy(&mut self, member: &Member, report: Arc<Report>, turn: &mut Turn) {
        self.tenancies.insert(member.id, Tenancy::new(report.clone()));
        self.touched.insert(member.id);
        self.alarms.set(member.end_of_drain(), Alarm::EndDrain(member.id));
        turn.emit(Effect::Joined(Box::new(member.clone()), report));
    }

    /// `deadline` is `None` to end a drain.
    pub fn drain(&mut self, node: NodeId, deadline: Option<Time>, turn: &mut Turn) {
        let Some(before) = turn.membership.live(&node).filter(|_| self.tenancies.contains_key(&node)) else { return };
        self.alarms.cancel(before.end_of_drain(), Alarm::EndDrain(node));
        let member = Member { drain: deadline.map(Drain::by_operator), ..before.clone() };
        turn.membership.set_drain(&node, member.drain);
        self.alarms.set(member.end_of_drain(), Alarm::EndDrain(node));
        self.touched.insert(node);
        self.abandon_reservations_on(node);
    }

    pub(super) fn end_drain(&mut self, node: NodeId, turn: &mut Turn) {
        let Some(member) = turn.membership.live(&node) else { return };
        let message = format!("node {} reached the deadline of its drain", member.name);
        for run in self.tenancies[&node].runs() {
            self.stop(run, Ending::without_code(RunState::Lost, &message), turn);
        }
    }

    pub fn mark_dead(&mut self, node: NodeId, death: Death, turn: &mut Turn) {
        if !self.tenancies.contains_key(&node) {
            return;
        }
        let dismiss = death.cause() == DeathCause::Removed;
        let cause = death.message.clone();
        let (member, _) = turn.membership.mark_dead(&node, death).expect("a tenancy's node is alive");

        self.abandon_reservations_on(node);
        for (run, rank) in self.tenancies[&node].leases.clone().into_values() {
            let loss = Ending::node_gone(format!("node {} is dead: {cause}", member.name));
            self.on_replica_ended(run, rank, Some(loss), turn);
        }
        self.tenancies.remove(&node);
        self.pool.remove(&node);
        self.alarms.cancel(member.end_of_drain(), Alarm::EndDrain(node));
        turn.emit(Effect::Gone { node, dismiss });
    }
}
