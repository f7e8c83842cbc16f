//! From the queue to running.
//!
//! A run is reserved on all of its nodes, and only then is stored as running and started. Until that moment nothing can
//! have begun, so a reservation is not stored and is given up freely, and gangs cannot deadlock.

use std::sync::Arc;

use muster_common::{RunId, Time};
use muster_proto::v1::Goal;
use muster_proto::v1::held_lease::State;

use super::leases::{Holder, Lease, Part};
use super::run::{Placement, Replica, Stage};
use super::{Alarm, Effect, Runs, Turn};
use crate::nodes::Membership;
use crate::placement::Assignment;

/// A run whose nodes have been asked to reserve it.
pub(super) struct Reserving {
    pub replicas: Vec<Replica>,
    confirmed: usize,
    master_port: u32,
}

impl Runs {
    /// Changes nothing for a run that waits for others.
    pub(super) fn enqueue(&mut self, id: RunId) {
        let run = self.runs.unfinished(&id);
        if run.array.is_some() {
            return self.update_feed(id);
        }
        if !run.waiting_for.is_empty() {
            return;
        }
        let shape = self.scheduler.enqueue(run.seq, id, &run.shape);
        self.alarms.set(run.expiry(), Alarm::Expire(id));
        self.runs.share_shape(&id, shape);
    }

    pub(super) fn reserve(&mut self, id: RunId, assignments: Vec<Assignment>, turn: &Turn) {
        let mut replicas = Vec::from_iter(assignments.into_iter().map(|Assignment { node, gpus }| {
            let node_name = turn.membership.get(&node).map(|member| member.name.clone()).unwrap_or_default();
            Replica { node, node_name, lease: self.rng.u64(..), gpus }
        }));
        let run = self.runs.unfinished(&id);
        if run.array.is_some() {
            return self.reserve_batch(id, replicas.remove(0), turn.now);
        }
        self.alarms.cancel(run.expiry(), Alarm::Expire(id));
        for (rank, replica) in replicas.iter().enumerate() {
            self.want_lease(id, Part::Rank(rank), replica, Goal::Reserve, turn.now);
        }
        self.reserving.insert(id, Reserving { replicas, confirmed: 0, master_port: 0 });
    }

    /// For one that the store has, or that a node brings back.
    pub(super) fn want_started_lease(&mut self, id: RunId, part: Part, place: &Replica) {
        let run = self.runs.unfinished(&id);
        let began_ms = self.arrays.batch(id, place.lease).map_or(run.started_at_ms, |batch| batch.started_at_ms);
        self.want_lease(id, part, place, self.goal_of(run, place.lease), Time::from_unix_ms(began_ms));
    }

    pub(super) fn want_lease(&mut self, id: RunId, part: Part, replica: &Replica, goal: Goal, began: Time) {
        let run = self.runs.unfinished(&id);
        let lease = Lease {
            run: id,
            part,
            shape: run.shape.clone(),
            gpus: replica.gpus.clone(),
            needs_port: part == Part::Rank(0) && run.spec.replicas.is_some(),
            began,
            goal,
            seen: State::Unspecified,
        };
        self.fleet.want(replica, lease);
    }

    /// Once for each replica.
    pub(super) fn on_reserved(&mut self, id: RunId, rank: usize, port: u32, turn: &mut Turn) {
        let Some(reserving) = self.reserving.get_mut(&id) else { return };
        reserving.confirmed += 1;
        if rank == 0 {
            reserving.master_port = port;
        }
        if reserving.confirmed == reserving.replicas.len() {
            self.start(id, turn);
        }
    }

    /// Changes nothing for a lease that is no longer being reserved.
    pub(super) fn abandon_lease(&mut self, Holder { lease, run, part }: Holder) {
        match part {
            Part::Rank(_) => self.abandon_reservation(run),
            Part::Batch => self.abandon_batch_reservation(run, lease),
        }
    }

    /// Puts a run back at its place in the queue, if it is still being reserved.
    pub(super) fn abandon_reservation(&mut self, id: RunId) {
        if let Some(reserving) = self.reserving.remove(&id) {
            reserving.replicas.iter().for_each(|replica| self.fleet.release(replica));
            self.enqueue(id);
        }
    }

    fn start(&mut self, id: RunId, turn: &mut Turn) {
        let Reserving { replicas, master_port, .. } = self.reserving.remove(&id).expect("it was being reserved");
        self.fleet.set_goal(&replicas, Goal::Run);
        let master_host = master_host(&replicas, turn.membership);
        turn.emit(Effect::Waited(turn.now - self.runs.unfinished(&id).queued_at));
        self.change(id, turn, |run, now| {
            run.stage = Stage::Running;
            run.placement = Some(Arc::new(Placement { replicas, master_host, master_port }));
            run.started_at_ms = now.unix_ms();
            run.message.clear();
        });
    }
}

/// Where all replicas can reach rank 0. If the GCS knows its node by loopback, it is on the GCS's machine, and a node
/// elsewhere knows the way to that.
fn master_host(replicas: &[Replica], membership: &Membership) -> String {
    let mut members = replicas.iter().filter_map(|replica| membership.live(&replica.node));
    let Some(master) = members.next() else { return String::new() };
    match members.find_map(|member| member.gcs_ip) {
        Some(ip) if master.address.is_plainly_loopback() => ip.to_string(),
        _ => master.address.host().to_owned(),
    }
}
