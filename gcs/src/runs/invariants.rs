//! What must hold between turns, recomputed from the records themselves.

use std::collections::BTreeSet;

use muster_common::Time;
use muster_proto::v1::{Goal, NodeKind};

use super::leases::{Holder, Part};
use super::run::Stage;
use super::{Alarm, Run, Runs};
use crate::nodes::Membership;

impl Runs {
    pub(super) fn check_indexes(&self, membership: &Membership) {
        self.runs.check_invariants();
        self.ended_ranks.check_invariants();
        let unfinished = || self.runs.live(..).map(|(_, run)| run);
        let queued = unfinished().filter(|run| self.is_queued(run));
        self.scheduler.check_invariants(queued.map(|run| (run.seq, (run.id, &run.shape))).collect());
        let leases = self.fleet.iter().flat_map(|(_, leases)| leases.wanted().values());
        self.fleet.accounts.check_invariants(leases.map(|lease| &lease.shape.lane.owner));
        assert_eq!(self.held, unfinished().filter(|run| run.stage == Stage::Held).map(|run| run.id).collect());
        assert!(self.ended_ranks.live(..).all(|(run, _)| self.runs.unfinished(run).placement.is_some()));

        let nodes = || self.fleet.iter().map(|(node, _)| node);
        let members = membership.all().filter(|member| member.kind == NodeKind::Muster && member.death.is_none());
        assert!(members.map(|member| &member.id).eq(nodes()));
        assert!(self.scheduler.nodes.iter().map(|(node, _)| node).eq(nodes()));

        let expiries = self.alarms.iter().filter(|(_, alarm)| matches!(alarm, Alarm::Expire(_)));
        let is_unplaced = |run: &&Run| {
            matches!(run.stage, Stage::Waiting | Stage::Held)
                && !self.reserving.contains_key(&run.id)
                && self.arrays.reserving(&run.id).next().is_none()
        };
        let deadlines = unfinished().filter(is_unplaced).map(|run| (run.expiry(), Alarm::Expire(run.id)));
        assert!(expiries.copied().eq(BTreeSet::from_iter(deadlines.filter(|(at, _)| *at != Time::NEVER))));
    }

    /// Each lease that the runs call for is either asked of its node or stranded, and there is no other.
    pub(super) fn check_leases(&self) {
        let mut expected = BTreeSet::new();
        for (id, run) in self.runs.live(..) {
            let reserving = self.reserving.get(id).map_or(&[][..], |reserving| &reserving.replicas);
            let is_started = run.array.is_none() && matches!(run.stage, Stage::Running | Stage::Stopping(_));
            assert_eq!(run.replicas().len(), if is_started { run.shape.replicas } else { 0 }, "run {id}");
            assert!(reserving.is_empty() || (run.stage == Stage::Waiting && reserving.len() == run.shape.replicas));

            let mut leases = self.stored_leases(run, &self.ended_ranks.get(id).cloned().unwrap_or_default());
            leases.extend(reserving.iter().enumerate().map(|(rank, it)| (Part::Rank(rank), it.clone(), Goal::Reserve)));
            leases.extend(self.arrays.reserving(id).map(|place| (Part::Batch, place.clone(), Goal::Reserve)));
            expected.extend(leases.into_iter().map(|(part, place, goal)| (place.node, place.lease, *id, part, goal)));
        }
        let wanted = self.fleet.iter().flat_map(|(node, leases)| {
            leases.wanted().iter().map(|(id, lease)| (*node, *id, lease.run, lease.part, lease.goal))
        });
        for (node, Holder { lease, run, part }) in self.stranded.iter() {
            assert!(expected.remove(&(node, lease, run, part, self.goal_of(self.runs.unfinished(&run), lease))));
        }
        assert_eq!(expected, wanted.collect());
    }
}
