//! Where one run goes, among the nodes that it may have now.

use std::cell::RefCell;

use muster_common::labels::Term;
use muster_common::resources::GPU;
use muster_common::{NodeId, Quantity};

use super::reservation::{Contender, Ground, Reservations};
use crate::placement::{Assignment, Available, Basis, CapacityIndex, Request};
use crate::runs::leases::Leases;
use crate::runs::run::{NAME_LABEL, RunShape};

/// `grown` is the one node that can have come to help it. Also returns the nodes that it was denied, and why.
pub fn choose(
    it: &Contender,
    grown: Option<NodeId>,
    nodes: &CapacityIndex,
    reservations: &Reservations,
) -> (Option<Vec<Assignment>>, Vec<(Ground, NodeId)>) {
    let (shape, denied) = (it.shape, RefCell::new(Vec::new()));
    let veto = |node: &NodeId, available: &Available| {
        let claim = nodes.get(node).and_then(|capacity| reservations.claim(it, node, capacity, available));
        denied.borrow_mut().extend(claim.map(|claim| (claim.ground, *node)));
        claim.is_some()
    };
    let request = Request { preferred: grown, ..shape.request(&veto) };
    let place = |request: &Request| nodes.place(request, Basis::Free);
    let could_spare_gpus = !shape.needs_gpus() && nodes.most(GPU, Basis::Free) > Quantity::ZERO;
    let assignments = match (grown, &shape.restart) {
        (Some(node), _) if !nodes.admits(node, &shape.demand, &request) => None,
        (_, Some(restart)) => {
            let named = |name: &String| nodes.labelled(NAME_LABEL, name).next();
            let (homes, suspect) = (Vec::from_iter(restart.homes.iter().map(named)), named(&restart.suspect));
            let shuns_suspect = |node: &NodeId, available: &Available| suspect == Some(*node) || veto(node, available);
            let at_home = Request { homes: &homes, ..request.clone() };
            let on_suspect = Term::equal(NAME_LABEL.into(), restart.suspect.clone());
            let barred_gpus = [&shape.barred_gpus[..], &[(on_suspect, restart.suspect_gpus.clone())]].concat();
            let others = [
                Request { veto: &shuns_suspect, ..at_home.clone() },
                Request { barred_gpus: &barred_gpus, ..at_home.clone() },
            ];
            others.iter().chain([&at_home]).find_map(place)
        }
        _ if could_spare_gpus => place(&Request { spares_gpus: true, ..request.clone() }).or_else(|| place(&request)),
        _ => place(&request),
    };
    (assignments, denied.into_inner())
}

/// For an admin's test of the node of this name, which neither a drain nor a reservation keeps off it.
pub fn choose_on_drained(
    shape: &RunShape,
    name: &str,
    nodes: &CapacityIndex,
    leases: &Leases,
) -> Option<Vec<Assignment>> {
    nodes.labelled(NAME_LABEL, name).find_map(|node| {
        let (free, need) = (leases.on(&node)?.free_for_tests(), &shape.demand.resources);
        let fits = free.fits(need) && shape.demand.selector.matches(&nodes.get(&node)?.labels);
        fits.then(|| vec![Assignment { node, gpus: free.choose_devices(need, &[]) }])
    })
}
