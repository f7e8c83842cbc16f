//! `muster why`, for actors and placement groups.

use muster_common::labels::Term;
use muster_common::{Resources, Selector};
use muster_gcs::nodes::Members;
use muster_gcs::placement::{Demand, Request, Strategy};
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::placement_group_table_data::PlacementGroupState;
use muster_proto::ray::scheduling_strategy::SchedulingStrategy;
use muster_proto::ray::{ActorTableData, TaskSpec};
use muster_proto::v1::{Explanation, Verdict};

use super::State;
use super::actors::{Actor, terms};
use super::groups::{Group, as_ray_counts, standing};
use crate::ids::{ActorId, GroupId, NODE_ID_LABEL, NodeId};
use crate::wire::decoded;

/// Two matches are enough to call a reference ambiguous.
const MOST_MATCHES: usize = 2;

impl State {
    /// For what has `reference` as its name, or as the start of its id.
    pub fn explain(&self, reference: &str, membership: &Members) -> Vec<Explanation> {
        let actor_ids = ActorId::starting_with(reference);
        let group_ids = GroupId::starting_with(reference);
        let is_named = |name: &str| !name.is_empty() && name == reference;
        let actors = self.actors.registered(..).filter(|(id, actor)| {
            is_named(&actor.record.name) || actor_ids.as_ref().is_some_and(|ids| ids.contains(id))
        });
        let groups = self.groups.live().filter(|(id, group)| {
            is_named(&group.record.name) || group_ids.as_ref().is_some_and(|ids| ids.contains(id))
        });
        let dead = actor_ids.clone().into_iter().flat_map(|ids| self.actors.destroyed(ids));
        let removed = GroupId::from_hex(reference).ok().filter(|id| self.groups.is_removed(id));

        let actors = actors.map(|(id, actor)| about_actor(id, &actor.record, self.explain_actor(actor, membership)));
        let groups = groups
            .map(|(id, group)| self.explain_group(group, membership).about(id, "placement group", &group.record.name));
        let dead = dead.map(|(id, record)| about_actor(id, &decoded(record), settled("it is dead")));
        let removed = removed.map(|id| settled("it was removed").about(id, "placement group", ""));
        actors.chain(groups).chain(dead).chain(removed).take(MOST_MATCHES).collect()
    }

    pub fn waiting(&self, limit: usize) -> Vec<String> {
        let actors = self.actors.registered(..).filter(|(_, actor)| actor.is_waiting()).map(|(id, _)| id.to_string());
        self.groups.unsatisfied().map(|(id, _)| id.to_string()).take(limit).chain(actors.take(limit)).collect()
    }

    fn explain_actor(&self, actor: &Actor, membership: &Members) -> Explanation {
        match actor.record.state() {
            _ if actor.is_waiting() => {}
            ActorState::DependenciesUnready => return settled("its owner is waiting for the constructor's arguments"),
            ActorState::PendingCreation | ActorState::Restarting => {
                return settled("it has a worker, and is in its constructor");
            }
            ActorState::Alive => return settled("it is running"),
            ActorState::Dead => return settled("it is dead"),
        }
        let group = actor.group().and_then(|id| Some((id, self.groups.get(&id)?)));
        if let Some((id, group)) = group.filter(|(_, group)| group.record.state() != PlacementGroupState::Created) {
            let why = self.explain_group(group, membership);
            return Explanation { summary: format!("it waits for placement group {id:.8}: {}", why.summary), ..why };
        }

        let spec: TaskSpec = decoded(&actor.task);
        let needs = if spec.required_placement_resources.is_empty() {
            spec.required_resources
        } else {
            spec.required_placement_resources
        };
        let mut selector = Selector(terms(spec.label_selector.as_ref()).collect());
        if let Some(SchedulingStrategy::NodeAffinitySchedulingStrategy(affinity)) =
            spec.scheduling_strategy.and_then(|strategy| strategy.scheduling_strategy)
            && let (false, Ok(node)) = (affinity.soft, NodeId::parse(&affinity.node_id))
        {
            selector.0.push(Term::equal(NODE_ID_LABEL.into(), node.to_string()));
        }
        let demand = [Demand { resources: Resources::nearest(as_ray_counts(&needs)), selector }];
        let pool = self.groups.capacities.snapshot(standing(&self.nodes, membership), &demand);
        let why = pool.explain(&Request::new(vec![&demand[0]], Strategy::Pack), membership);
        match why.verdict() {
            Verdict::Fits => Explanation {
                summary: "there is room; a raylet is fetching its arguments, or starting its worker".into(),
                ..why
            },
            _ => why,
        }
    }

    fn explain_group(&self, group: &Group, membership: &Members) -> Explanation {
        if group.record.state() == PlacementGroupState::Created {
            return settled("it is ready");
        } else if group.is_reserving() {
            return Explanation::reserving();
        }
        let pool = self.groups.capacities.snapshot(standing(&self.nodes, membership), &[]);
        let ways =
            group.attempts(&pool).map(|attempt| pool.explain(&group.request(&attempt, &|_, _, _| false), membership));
        ways.min_by_key(Explanation::verdict).unwrap_or_default()
    }
}

fn settled(summary: &str) -> Explanation {
    Explanation::plain(Verdict::NotWaiting, summary)
}

fn about_actor(id: &ActorId, record: &ActorTableData, explanation: Explanation) -> Explanation {
    explanation.about(id, "actor", if record.name.is_empty() { &record.class_name } else { &record.name })
}
