//! Ray's work as `muster status` counts it, and as `muster ps` and the console list it.

use itertools::Either;
use muster_common::{Time, resources};
use muster_gcs::Scope;
use muster_proto::ray::{Address, JobTableData, ResourceDemand};
use muster_proto::v1::{RayHeads, RayStatus, RayWork};

use crate::ids::{ActorId, GroupId, JobId, NodeId};
use crate::server::Ray;
use crate::state::{Actor, Group, display_name, submission_id};

/// Of a group's, in a listing.
const MOST_NODES: usize = 1024;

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

    /// At most `limit` of each kind, of those that are `wanted`.
    pub fn list_work(&self, scope: Scope, wanted: &dyn Fn(&RayWork) -> bool, limit: usize) -> Vec<RayWork> {
        let stored = self.machine.stored();
        let (actors, groups) = match scope {
            Scope::Waiting => (
                Either::Left(stored.actors.waiting().filter_map(|id| Some((id, stored.actors.get(id)?)))),
                Either::Left(stored.groups.incomplete()),
            ),
            Scope::Live => (Either::Right(stored.actors.registered()), Either::Right(stored.groups.live())),
        };
        let jobs = stored.jobs.running().map(describe_job).filter(wanted).take(limit);
        let actors = actors.map(describe_actor).filter(wanted).take(limit);
        jobs.chain(actors).chain(groups.map(describe_group).filter(wanted).take(limit)).collect()
    }
}

fn describe_job((id, job): (&JobId, &JobTableData)) -> RayWork {
    RayWork {
        kind: "job".into(),
        id: id.to_string(),
        name: submission_id(job).cloned().unwrap_or_default(),
        state: "RUNNING".into(),
        detail: job.entrypoint.clone(),
        since_at_ms: job.start_time,
        nodes: node_at(job.driver_address.as_ref()),
        group: String::new(),
    }
}

fn describe_actor((id, actor @ Actor { record, .. }): (&ActorId, &Actor)) -> RayWork {
    RayWork {
        kind: "actor".into(),
        id: id.to_string(),
        name: display_name(record).into(),
        state: record.state().as_str_name().into(),
        detail: resources::describe(&record.required_resources),
        since_at_ms: record.timestamp as u64,
        nodes: node_at(record.address.as_ref().filter(|_| !actor.is_waiting())),
        group: actor.group().map(|group| group.to_string()).unwrap_or_default(),
    }
}

fn describe_group((id, group): (&GroupId, &Group)) -> RayWork {
    RayWork {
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
        nodes: group.placed().keys().take(MOST_NODES).map(ToString::to_string).collect(),
        group: String::new(),
    }
}

fn node_at(address: Option<&Address>) -> Vec<String> {
    let node = address.and_then(|address| NodeId::parse(&address.node_id).ok()).filter(|node| *node != NodeId::NIL);
    node.iter().map(ToString::to_string).collect()
}

/// At raylets, and at the drivers behind them.
pub fn queued(demand: &ResourceDemand) -> u64 {
    let at_raylets = demand.num_ready_requests_queued.saturating_add(demand.num_infeasible_requests_queued);
    at_raylets.saturating_add_signed(demand.backlog_size.max(0))
}
