//! Keeping a `PACK` group that needs several nodes within one NVLink domain or rack, where it fits in one.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::Resources;
use muster_gcs::placement::{Assignment, Available, Basis, CapacityIndex, Request};

use super::topology::GPU_DOMAIN;
use crate::ids::NodeId;

/// The closest-knit first.
const LABELS: [&str; 4] = [GPU_DOMAIN, "nvidia.com/gpu.clique", "topology.kubernetes.io/rack", "rack"];
/// Of the domains with enough free in all. Each try may scan the fleet.
const MOST_TRIES: usize = 8;

/// `loose` is a placement that took no notice of domains, and stands unless a closer one is found.
pub(super) fn tighten(loose: Vec<Assignment>, request: &Request, nodes: &CapacityIndex) -> Vec<Assignment> {
    let used = BTreeSet::from_iter(loose.iter().map(|it| &it.node).chain(request.occupied).copied());
    if used.len() == 1 {
        return loose;
    }
    LABELS.into_iter().find_map(|label| place_within(label, request, nodes)).unwrap_or(loose)
}

/// The domain with the least to spare is tried first, which keeps whole ones for larger groups.
fn place_within(label: &str, request: &Request, nodes: &CapacityIndex) -> Option<Vec<Assignment>> {
    let domain_of = |node: &NodeId| nodes.get(node)?.labels.get(label);
    let mut whole = Resources::default();
    request.demands.iter().for_each(|demand| whole.add(&demand.resources));

    // In floats, since a domain's memory may be past the range of a quantity.
    let mut free = BTreeMap::<&String, Vec<f64>>::new();
    for (_, node) in nodes.iter().filter(|(_, node)| node.takes_work()) {
        let Some(domain) = node.labels.get(label) else { continue };
        let sums = free.entry(domain).or_insert_with(|| vec![0.0; whole.iter().count()]);
        sums.iter_mut().zip(whole.iter()).for_each(|(sum, (name, _))| *sum += node.free.resources.get(name).as_f64());
    }
    let times_over = |sums: &[f64]| {
        sums.iter().zip(whole.iter()).map(|(sum, (_, need))| sum / need.as_f64()).fold(f64::MAX, f64::min)
    };
    let mut roomy = Vec::from_iter(free.iter().map(|(domain, sums)| (times_over(sums), *domain)));
    roomy.retain(|(times, domain)| {
        *times > 1.0 - 1e-9 && request.occupied.iter().all(|node| domain_of(node) == Some(domain))
    });
    roomy.sort_by(|a, b| a.0.total_cmp(&b.0));
    // The roomiest are among those tried, since the tight ones may only have scraps.
    if roomy.len() > MOST_TRIES {
        roomy.drain(MOST_TRIES / 2..roomy.len() - MOST_TRIES / 2);
    }
    roomy.into_iter().find_map(|(_, domain)| {
        let veto = |node: &NodeId, left: &Available| domain_of(node) != Some(domain) || (request.veto)(node, left);
        nodes.place(&Request { veto: &veto, ..request.clone() }, Basis::Free)
    })
}
