//! Ray's work as `muster status` counts it, and `muster ps` lists it.

use muster_common::{Time, resources};
use muster_proto::ray::ResourceDemand;
use muster_proto::v1::{RayHeads, RayStatus, RayWork};

use crate::server::Ray;
use crate::state::{display_name, submission_id};

impl Ray {
    pub fn count_work(&self) -> RayStatus {
        let (stored, seen) = (self.machine.stored(), self.observations());
        let pair = |state: &str, count: usize| (state.to_owned(), count as u64);
        RayStatus {
            version: self.config.release.to_string(),
            jobs: stored.jobs.counts().map(|(state, count)| pair(state, count)).into(),
            actors: stored.actors.counts().map(|(state, count)| pair(state.as_str_name(), count)).collect(),
            placement_groups: stored.groups.counts().map(|(state, count)| pair(state.as_str_name(), count)).collect(),
            waiting_actors: stored.actors.waiting().len() as u64,
            waiting_placement_groups: stored.unsatisfied_groups(&seen).count() as u64,
            queued_requests: self.autoscaler.demand().iter().map(queued).fold(0, u64::saturating_add),
            heads: self.config.leader_election.then(|| RayHeads {
                active: stored.nodes.head().map(|head| head.info.node_manager_address.clone()).unwrap_or_default(),
                standbys: self.succession.lock().standbys(Time::now()),
            }),
        }
    }

    /// At most `limit` of each kind.
    pub fn list_work(&self, limit: usize) -> Vec<RayWork> {
        let stored = self.machine.stored();
        let jobs = stored.jobs.running().take(limit).map(|(id, job)| RayWork {
            kind: "job".into(),
            id: id.to_string(),
            name: submission_id(job).cloned().unwrap_or_default(),
            state: "RUNNING".into(),
            detail: job.entrypoint.clone(),
            since_at_ms: job.start_time,
        });
        let actors = stored.actors.waiting().take(limit).filter_map(|id| {
            let actor = &stored.actors.get(id)?.record;
            Some(RayWork {
                kind: "actor".into(),
                id: id.to_string(),
                name: display_name(actor).into(),
                state: actor.state().as_str_name().into(),
                detail: resources::describe(&actor.required_resources),
                since_at_ms: actor.timestamp as u64,
            })
        });
        let groups = stored.groups.incomplete().take(limit).map(|(id, group)| RayWork {
            kind: "group".into(),
            id: id.to_string(),
            name: group.record.name.clone(),
            state: group.record.state().as_str_name().into(),
            detail: match &group.demands[..] {
                [first, rest @ ..] if rest.iter().all(|it| it == first) => {
                    format!("{} × {}", 1 + rest.len(), first.resources)
                }
                bundles => format!("{} bundles", bundles.len()),
            },
            since_at_ms: group.record.placement_group_creation_timestamp_ms as u64,
        });
        jobs.chain(actors).chain(groups).collect()
    }
}

/// At raylets, and at the drivers behind them.
pub fn queued(demand: &ResourceDemand) -> u64 {
    let at_raylets = demand.num_ready_requests_queued.saturating_add(demand.num_infeasible_requests_queued);
    at_raylets.saturating_add_signed(demand.backlog_size.max(0))
}
