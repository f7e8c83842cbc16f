//! Why a request is waiting. The verdict comes from the code that places, so the two cannot disagree.

use std::collections::BTreeMap;

use muster_common::{NodeId, resources, text};
use muster_proto::v1::{Explanation, NearestMiss, Verdict};

use super::strategy::hardest_first;
use super::{Basis, Capacity, CapacityIndex, Demand, Request, Strategy};
use crate::nodes::NodeList;

/// What stands between one node and one demand, the least in the way first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Obstacle {
    None,
    Reserved,
    Fragments,
    Busy,
    Unavailable,
    Draining,
    TooSmall,
    Label,
}

impl Obstacle {
    /// The key under which it is counted, and how it reads after a number of nodes.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::None => ("has_room", "able to take a part of it"),
            Self::Reserved => ("held", "reserved for other work"),
            Self::Fragments => ("gpu_fragments", "with only fragments of GPUs free"),
            Self::Busy => ("resource", "busy"),
            Self::Unavailable => ("unavailable", "not taking work"),
            Self::Draining => ("draining", "draining"),
            Self::TooSmall => ("resource", "too small"),
            Self::Label => ("label", "without the label"),
        }
    }

    fn between(node: &NodeId, capacity: &Capacity, demand: &Demand, request: &Request) -> Self {
        let free = &*request.share_of(capacity, Basis::Free);
        let need = &demand.resources;
        if !demand.selector.matches(&capacity.labels)
            || request.same.is_some_and(|key| !capacity.labels.contains_key(key))
        {
            Self::Label
        } else if !capacity.total.fits(need) {
            Self::TooSmall
        } else if capacity.draining {
            Self::Draining
        } else if free.slots == 0 {
            Self::Unavailable
        } else if !free.resources.covers(need) {
            Self::Busy
        } else if !free.has_devices_for(need) {
            Self::Fragments
        } else if (request.veto)(node, free) {
            Self::Reserved
        } else {
            Self::None
        }
    }
}

impl CapacityIndex {
    /// Leaves the id, the subject and the age of the reports to the caller.
    pub fn explain(&self, request: &Request, membership: &NodeList) -> Explanation {
        if self.place(request, Basis::Free).is_some() {
            return Explanation::plain(Verdict::Fits, "it fits, and is being placed");
        }
        let verdict = if self.place(request, Basis::Total).is_some() { Verdict::Busy } else { Verdict::Never };
        let basis = if verdict == Verdict::Busy { Basis::Free } else { Basis::Total };
        let mut demand = self.sticking_point(request, basis);
        // An exclusion that rules out no node explains nothing, and the scheduler adds some of its own.
        demand.selector.0.retain(|term| !term.negated || self.iter().any(|(_, node)| !term.matches(&node.labels)));

        let mut counts = BTreeMap::<Obstacle, usize>::new();
        let judged = Vec::from_iter(
            self.iter().map(|(node, capacity)| (Obstacle::between(node, capacity, &demand, request), node, capacity)),
        );
        for (obstacle, ..) in &judged {
            *counts.entry(*obstacle).or_default() += 1;
        }
        let nearest = judged.iter().min_by_key(|(obstacle, _, capacity)| {
            (*obstacle == Obstacle::None, *obstacle, capacity.free.shortfall(&demand))
        });
        let fault = nearest.map_or("", |(_, _, capacity)| &capacity.fault);
        let nearest = nearest.map(|(_, node, capacity)| NearestMiss {
            node_id: node.to_string(),
            node_name: membership.get(node).map(|entry| entry.name.clone()).unwrap_or_default(),
            free: demand
                .resources
                .iter()
                .map(|(name, _)| (name.into(), capacity.free.largest_grant(name).as_f64()))
                .collect(),
        });

        let mut nodes_by_reason = BTreeMap::new();
        for (obstacle, count) in &counts {
            *nodes_by_reason.entry(obstacle.words().0.to_owned()).or_default() += *count as u64;
        }
        let mut summary = summarize(verdict, request, &demand, &counts, nearest.as_ref());
        if !fault.is_empty() {
            summary += &format!(", but {fault}");
        }
        Explanation { nodes_by_reason, nearest_miss: nearest, ..Explanation::plain(verdict, summary) }
    }

    /// The demand to talk about: one that fits nowhere even alone, or else the hardest.
    fn sticking_point(&self, request: &Request, basis: Basis) -> Demand {
        if request.strategy == Strategy::StrictPack {
            return request.as_one_demand();
        }
        let mut distinct = request.demands.clone();
        distinct.sort_by_key(|demand| hardest_first(demand));
        distinct.dedup();
        let fits_nowhere = |demand: &&&Demand| {
            self.place(&Request { veto: request.veto, ..Request::new(vec![demand], Strategy::Pack) }, basis).is_none()
        };
        distinct.iter().find(fits_nowhere).or(distinct.first()).copied().cloned().unwrap_or_default()
    }
}

fn summarize(
    verdict: Verdict,
    request: &Request,
    demand: &Demand,
    counts: &BTreeMap<Obstacle, usize>,
    nearest: Option<&NearestMiss>,
) -> String {
    let mut need = demand.resources.to_string();
    if !demand.selector.0.is_empty() {
        need += &format!(" with {}", demand.selector);
    }
    let parts = request.demands.len();
    let need = match request.strategy {
        _ if parts == 1 => need,
        Strategy::StrictPack => format!("{need} on one node"),
        Strategy::StrictSpread => format!("{parts} separate nodes, one with {need}"),
        _ => format!("{parts} places at once, one of {need}"),
    };
    let need = request.same.map_or(need.clone(), |key| format!("{need}, all with the same {key}"));
    // Obstacles are in order, so the first is that of the nodes that are nearest to taking it.
    let finding = match (verdict, counts.keys().find(|obstacle| **obstacle != Obstacle::None)) {
        (Verdict::Never, _) => "no node could ever fit this",
        (_, Some(Obstacle::Draining)) => "the nodes that it needs are draining",
        (_, Some(Obstacle::Unavailable)) => "the nodes that it needs are not taking work",
        _ => "the cluster is busy now",
    };
    let Some(NearestMiss { node_name, free, .. }) = nearest else {
        return format!("{finding}: it needs {need}, and there are no nodes");
    };
    let nodes =
        counts.iter().map(|(obstacle, count)| format!("{} {}", text::count(*count, "node"), obstacle.words().1));
    let nodes = Vec::from_iter(nodes).join(", ");
    let free = resources::describe(free);
    format!("{finding}: it needs {need}; {nodes}; nearest is {node_name}, with {free} free")
}
