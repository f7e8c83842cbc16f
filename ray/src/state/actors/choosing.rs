//! Choosing another node for an actor, when the one that a raylet named is full.
//!
//! Raylets that choose from old views all name the same few nodes. Only the GCS sees all that has been sent to each,
//! so it keeps a *ceiling* on what a node can still have free, until the node's own view has had time to say.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::resources::GPU;
use muster_common::{Quantity, Resources, Selector, Time};
use muster_gcs::placement::Demand;
use muster_proto::ray::TaskSpec;
use muster_proto::ray::scheduling_strategy::SchedulingStrategy as Scheduling;

use super::Step;
use super::record::terms;
use super::routing::strategy;
use crate::ids::NodeId;
use crate::state::groups::{View, as_ray_counts};
use crate::state::nodes::Readiness;

/// Ten times the period of a raylet's views.
const CEILING_LASTS: Duration = Duration::from_secs(1);
/// How many nodes that fit are compared.
const SAMPLE: usize = 8;

/// What an actor needs of a node.
pub(super) struct Needs {
    to_start: Demand,
    /// By default an actor needs a CPU to start, and holds none.
    held: Resources,
}

/// At most one for each live node.
#[derive(Default)]
pub(super) struct Ceilings(BTreeMap<NodeId, Ceiling>);

#[derive(Default)]
struct Ceiling {
    most: BTreeMap<String, Quantity>,
    until: Time,
}

impl Needs {
    /// `None` if its strategy is one that only raylets apply.
    pub fn of(spec: &TaskSpec) -> Option<Self> {
        if let Some(Scheduling::NodeAffinitySchedulingStrategy(_) | Scheduling::NodeLabelSchedulingStrategy(_)) =
            strategy(spec)
        {
            return None;
        }
        let [held, placed] = [&spec.required_resources, &spec.required_placement_resources]
            .map(|amounts| Resources::nearest(as_ray_counts(amounts)));
        let resources = if placed.is_empty() { held.clone() } else { placed };
        let selector = Selector(terms(spec.label_selector.as_ref()).collect());
        Some(Self { to_start: Demand { resources, selector }, held })
    }
}

impl Ceilings {
    /// Whether it has the resources. Labels are left to the raylet that named it, which may have taken a fallback.
    pub fn has_room(&self, node: &NodeId, needs: &Needs, step: &Step) -> bool {
        step.others.groups.views().get(node).is_some_and(|view| self.covers(node, view, needs, step.now))
    }

    /// As Ray's own policy does, it spares nodes with GPUs if it can, and prefers the emptier.
    pub fn choose(&self, needs: &Needs, rng: &mut fastrand::Rng, step: &Step) -> Option<NodeId> {
        let Demand { resources, selector } = &needs.to_start;
        let fits = |(node, view): &(&NodeId, &View)| {
            self.covers(node, view, needs, step.now)
                && selector.matches(view.labels())
                && step.others.nodes.readiness(node) == Readiness::Ready
                && !step.membership.is_draining(node)
        };
        let wastes_gpus = |view: &View| resources.get(GPU) == Quantity::ZERO && view.total(GPU) > Quantity::ZERO;
        let copies = |(node, view): &(&NodeId, &View)| {
            resources.iter().map(|(name, need)| self.free(node, view, name, step.now).copies_of(need)).min()
        };
        let start = NodeId::drawn_from(rng);
        let fitting = || step.others.groups.views().around(start).filter(fits);
        let best = fitting().filter(|(_, view)| !wastes_gpus(view)).take(SAMPLE).max_by_key(copies);
        best.or_else(|| fitting().take(SAMPLE).max_by_key(copies)).map(|(node, _)| *node)
    }

    /// The actor is about to be sent there, where it has room.
    pub fn lower(&mut self, node: NodeId, needs: &Needs, step: &Step) {
        let Some(view) = step.others.groups.views().get(&node) else { return };
        for (name, amount) in needs.held.iter() {
            let left = self.free(&node, view, name, step.now) - amount;
            self.set(node, name, left, step.now);
        }
    }

    /// Whatever its view says: that may be old, and does not show how a GPU is shared.
    pub fn on_refused(&mut self, node: NodeId, needs: &Needs, now: Time) {
        needs.to_start.resources.iter().for_each(|(name, _)| self.set(node, name, Quantity::ZERO, now));
    }

    pub fn forget(&mut self, node: &NodeId) {
        self.0.remove(node);
    }

    fn covers(&self, node: &NodeId, view: &View, needs: &Needs, now: Time) -> bool {
        let amounts = || needs.to_start.resources.iter();
        // The first test is the cheap one, and turns away most of a full fleet.
        amounts().all(|(name, need)| view.free(name) >= need)
            && amounts().all(|(name, need)| self.free(node, view, name, now) >= need)
    }

    fn free(&self, node: &NodeId, view: &View, name: &str, now: Time) -> Quantity {
        let most = self.0.get(node).filter(|ceiling| now < ceiling.until).and_then(|ceiling| ceiling.most.get(name));
        most.map_or(view.free(name), |most| view.free(name).min(*most))
    }

    fn set(&mut self, node: NodeId, name: &str, most: Quantity, now: Time) {
        let ceiling = self.0.entry(node).or_default();
        if ceiling.until <= now {
            ceiling.most.clear();
        }
        ceiling.most.insert(name.to_owned(), most);
        ceiling.until = now + CEILING_LASTS;
    }
}
