//! `muster why`, for jobs, actors and placement groups. It works on snapshots, and so holds up no turn.

use muster_common::labels::Term;
use muster_common::{Resources, Selector, text};
use muster_gcs::machine::Found;
use muster_gcs::nodes::NodeList;
use muster_gcs::placement::{CapacityIndex, Demand, Request, Strategy};
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;
use muster_proto::ray::scheduling_strategy::SchedulingStrategy;
use muster_proto::ray::{ActorTableData, JobTableData, ResourceDemand, TaskSpec};
use muster_proto::v1::{Explanation, Verdict};

use super::actors::{Actor, describe, display_name, terms};
use super::groups::{Group, NodeFlags, as_ray_counts};
use super::jobs::submission_id;
use super::snapshot::{Observations, Snapshot};
use crate::ids::{ActorId, GroupId, JobId, NODE_ID_LABEL, NodeId, job_of};
use crate::overview::queued;
use crate::wire::decoded;

/// How many of the groups in a deadlock are named.
const MOST_NAMED: usize = 5;
/// Of each kind, for a job.
const MOST_PARTS: usize = 10;

pub struct Explainer<'a> {
    pub stored: &'a Snapshot,
    pub seen: &'a Observations,
    pub node_list: &'a NodeList,
    /// What is queued at raylets.
    pub demand: &'a dyn Fn() -> Vec<ResourceDemand>,
}

impl Explainer<'_> {
    /// For what has `reference` as its name, or as the start of its id. More than one answer makes it ambiguous.
    pub fn explain(&self, reference: &str) -> Vec<Explanation> {
        let Snapshot { actors, groups, jobs, .. } = self.stored;
        let id = JobId::from_hex(reference).ok();
        let is_meant = |job: &JobTableData| {
            id.is_some_and(|id| job.job_id == id.as_ref()) || submission_id(job).is_some_and(|it| it == reference)
        };
        let about_job = || jobs.all().find(is_meant).map(|job| self.about_job(&job));
        if id.is_some()
            && let Some(job) = about_job()
        {
            return vec![job];
        }
        let (mut actor_ids, mut group_ids) = (matches(actors.find(reference)), matches(groups.find(reference)));
        // What has ended does not make a reference to something live ambiguous.
        let is_live_actor = |id: &ActorId| actors.get(id).is_some();
        let is_live_group = |id: &GroupId| groups.get(id).is_some();
        match (actor_ids.iter().any(is_live_actor), group_ids.iter().any(is_live_group)) {
            (true, false) => group_ids.clear(),
            (false, true) => actor_ids.clear(),
            _ => {}
        }
        let about_actors = actor_ids.iter().filter_map(|id| self.about_actor(id));
        let found = Vec::from_iter(about_actors.chain(group_ids.iter().filter_map(|id| self.about_group(id))));
        if found.is_empty() { Vec::from_iter(about_job()) } else { found }
    }

    /// For at most `limit` groups, and as many actors and shapes of task.
    pub fn waiting(&self, limit: usize) -> Vec<Explanation> {
        let groups = self.stored.unsatisfied_groups(self.seen).take(limit).filter_map(|(id, _)| self.about_group(id));
        let actors = self.stored.actors.waiting().take(limit).filter_map(|id| self.about_actor(id));
        groups.chain(actors).chain(self.queued_shapes().iter().take(limit).map(|it| self.about_shape(it))).collect()
    }

    /// The longest queue first.
    fn queued_shapes(&self) -> Vec<ResourceDemand> {
        let mut shapes = (self.demand)();
        shapes.retain(|shape| queued(shape) > 0);
        shapes.sort_by_key(|shape| std::cmp::Reverse(queued(shape)));
        shapes
    }

    fn about_job(&self, job: &JobTableData) -> Explanation {
        let id = JobId::parse(&job.job_id).unwrap_or(JobId::NIL);
        let groups = self.stored.unsatisfied_groups(self.seen).filter(|(_, it)| it.record.creator_job_id == job.job_id);
        let groups = Vec::from_iter(groups.map(|(id, _)| id));
        let actors = Vec::from_iter(self.stored.actors.waiting().filter(|actor| job_of(actor) == id));
        let shapes = if job.is_dead { Vec::new() } else { self.queued_shapes() };

        let mut parts = Vec::from_iter(groups.iter().take(MOST_PARTS).filter_map(|id| self.about_group(id)));
        parts.extend(actors.iter().take(MOST_PARTS).filter_map(|id| self.about_actor(id)));
        parts.extend(shapes.iter().take(MOST_PARTS).map(|shape| self.about_shape(shape)));
        let state = if job.is_dead { "it has finished" } else { "its driver is running" };
        let mut summary = state.to_owned();
        let own =
            [(groups.len(), "placement group"), (actors.len(), "actor")].into_iter().filter(|(count, _)| *count > 0);
        match &Vec::from_iter(own.map(|(count, kind)| text::count(count, kind)))[..] {
            [] if shapes.is_empty() => summary += ", and nothing of it waits for a node",
            [] => {}
            own => summary += &format!("; it waits for {}", own.join(" and ")),
        }
        if let requests @ 1.. = shapes.iter().map(queued).fold(0, u64::saturating_add) as usize {
            let requests = text::count(requests, "request");
            summary += &format!("; the cluster's raylets, which do not count by job, queue {requests}");
        }
        let verdict = parts.iter().map(Explanation::verdict).max().unwrap_or(Verdict::NotWaiting);
        let command = text::clipped(&job.entrypoint, 200).to_owned();
        let name = submission_id(job).map_or("", String::as_str);
        Explanation { parts, command, ..Explanation::plain(verdict, summary).about(id, "job", name) }
    }

    fn about_shape(&self, shape: &ResourceDemand) -> Explanation {
        let selector = Selector(terms(shape.label_selectors.first()).collect());
        let demand = [Demand { resources: Resources::nearest(as_ray_counts(&shape.shape)), selector }];
        let mut why = self.index(&demand).explain(&Request::new(vec![&demand[0]], Strategy::Pack), self.node_list);
        if why.verdict() == Verdict::Fits {
            why.summary = "one fits; raylets are fetching arguments, or starting workers".into();
        }
        why.about("", &text::count(queued(shape) as usize, "request"), &format!("for {}", demand[0].resources))
    }

    fn about_actor(&self, id: &ActorId) -> Option<Explanation> {
        let record = self.stored.actors.record(id)?;
        let explanation = match self.stored.actors.get(id) {
            Some(actor) if actor.is_waiting() => self.why_actor_waits(id, actor),
            _ => not_waiting(what_actor_does(&record)),
        };
        Some(explanation.about(id, "actor", display_name(&record)))
    }

    fn about_group(&self, id: &GroupId) -> Option<Explanation> {
        let (explanation, name) = match self.stored.groups.get(id) {
            Some(group) if group.record.state() == GroupState::Created => {
                (not_waiting("it is ready"), group.record.name.clone())
            }
            Some(group) => (self.why_group_waits(id, group), group.record.name.clone()),
            None => (not_waiting("it was removed"), self.stored.groups.record(id)?.name),
        };
        Some(explanation.about(id, "placement group", &name))
    }

    fn why_actor_waits(&self, id: &ActorId, actor: &Actor) -> Explanation {
        if let Some(group_id) = actor.group()
            && let Some(group) = self.stored.groups.get(&group_id)
            && group.record.state() != GroupState::Created
        {
            let why = self.why_group_waits(&group_id, group);
            return Explanation {
                summary: format!("it waits for placement group {group_id:.8}: {}", why.summary),
                ..why
            };
        }
        let demand = [demand_of(decoded(&self.stored.actors.task(id).unwrap_or_default()))];
        let mut why = self.index(&demand).explain(&Request::new(vec![&demand[0]], Strategy::Pack), self.node_list);
        if why.verdict() == Verdict::Fits {
            why.summary = "it fits; a raylet is fetching its arguments, or starting its worker".into();
        }
        self.with_unresponsive_nodes(why)
    }

    fn why_group_waits(&self, id: &GroupId, group: &Group) -> Explanation {
        if self.seen.groups.is_reserving(id) || group.unplaced().next().is_none() {
            return self.with_unresponsive_nodes(Explanation::reserving());
        }
        let nodes = self.index(&group.demands);
        let plans = group.plans(&nodes, None);
        let ways = plans.map(|plan| nodes.explain(&plan.request(&|_, _| false), self.node_list));
        let why = ways.min_by_key(Explanation::verdict).unwrap_or_default();
        if why.verdict() == Verdict::Busy
            && let holders @ [_, ..] = &self.stored.groups.deadlocked_with(id, &nodes)[..]
        {
            return Explanation { summary: describe_deadlock(holders), ..why };
        }
        self.with_unresponsive_nodes(why)
    }

    fn index(&self, demands: &[Demand]) -> CapacityIndex {
        let flags = |id| NodeFlags {
            is_ready: !self.seen.impaired.contains_key(id),
            is_draining: self.node_list.is_draining(id),
        };
        self.seen.groups.views.index(self.stored.nodes.live().map(|(id, _)| (*id, flags(id))), demands)
    }

    fn with_unresponsive_nodes(&self, mut why: Explanation) -> Explanation {
        let mut unresponsive = self
            .seen
            .impaired
            .iter()
            .filter_map(|(id, impairment)| Some((self.stored.nodes.get(id)?.name(), impairment.unanswered()?)));
        if why.verdict() != Verdict::Never
            && let Some((name, request)) = unresponsive.next()
        {
            why.summary += &format!("; node {name} has not answered {request}, and takes no work until it does");
            if let others @ 1.. = unresponsive.count() {
                why.summary += &format!(", nor do {} like it", text::count(others, "node"));
            }
        }
        why
    }
}

fn matches<K>(found: Found<K>) -> Vec<K> {
    match found {
        Found::One(id) => vec![id],
        Found::SharedName(first, second) | Found::SharedPrefix(first, second) => vec![first, second],
        Found::Nothing => Vec::new(),
    }
}

fn not_waiting(summary: impl Into<String>) -> Explanation {
    Explanation::plain(Verdict::NotWaiting, summary)
}

/// For one that does not wait for a worker.
fn what_actor_does(record: &ActorTableData) -> String {
    match record.state() {
        ActorState::DependenciesUnready => "its owner is waiting for the constructor's arguments".into(),
        ActorState::PendingCreation | ActorState::Restarting => "it has a worker, and is in its constructor".into(),
        ActorState::Alive => "it is running".into(),
        ActorState::Dead => match record.death_cause.as_ref().and_then(|cause| cause.context.as_ref()) {
            Some(cause) => format!("it is dead: {}", describe(cause)),
            None => "it is dead".into(),
        },
    }
}

fn demand_of(spec: TaskSpec) -> Demand {
    let has_own_placement = !spec.required_placement_resources.is_empty();
    let needs = if has_own_placement { spec.required_placement_resources } else { spec.required_resources };
    let mut selector = Selector(terms(spec.label_selector.as_ref()).collect());
    if let Some(SchedulingStrategy::NodeAffinitySchedulingStrategy(affinity)) =
        spec.scheduling_strategy.and_then(|strategy| strategy.scheduling_strategy)
        && !affinity.soft
        && let Ok(node) = NodeId::parse(&affinity.node_id)
    {
        selector.0.push(Term::equal(NODE_ID_LABEL.into(), node.to_string()));
    }
    Demand { resources: Resources::nearest(as_ray_counts(&needs)), selector }
}

fn describe_deadlock(holders: &[(GroupId, &Group)]) -> String {
    let name = |(id, group): &(GroupId, &Group)| match group.record.name.as_str() {
        "" => format!("{id:.8}"),
        name => format!("{name} ({id:.8})"),
    };
    format!(
        "it is in a deadlock: what it lacks is held by {} that cannot be completed either, {}; \
         remove one of the groups, or add a node",
        text::count(holders.len(), "placement group"),
        Vec::from_iter(holders.iter().take(MOST_NAMED).map(name)).join(", ")
    )
}
