//! Placement against a search of every way to assign the demands.

use std::collections::BTreeSet;

use fastrand::Rng;
use muster_common::id::Id;
use muster_common::labels::Term;
use muster_common::resources::{CPU, GPU};
use muster_common::{Gpus, Quantity};

use super::*;

const NODES: u8 = 4;

pub fn node_id(number: u8) -> NodeId {
    Id([number; 28])
}

pub fn random_node(rng: &mut Rng) -> Capacity {
    let devices = rng.usize(..3);
    let gpus = Gpus { free: vec![Quantity::ONE; devices], slices: rng.usize(..=devices), ..Gpus::default() };
    let resources =
        Resources::from_iter([(CPU, Quantity::whole(rng.u64(1..6))), (GPU, Quantity::whole(devices as u64))]);
    let total = Available { resources, gpus: Some(gpus), slots: rng.usize(1..9) };
    let mut free = total.clone();
    let taken = random_demand(rng).resources;
    if free.fits(&taken) {
        free.take(&taken, &free.choose_devices(&taken, &[]));
    }
    let labels = [("zone".into(), rng.choice(["a", "b"]).unwrap().into())].into();
    Capacity { total, free, labels, draining: rng.u8(..6) == 0, ..Capacity::default() }
}

pub fn random_demand(rng: &mut Rng) -> Demand {
    let cpus = rng.choice([0.0, 0.5, 1.0, 2.0]).unwrap();
    let gpus = rng.choice([0.0, 0.0, 0.0, 0.3, 0.6, 1.0, 2.0]).unwrap();
    let zone = rng.choice([None, None, Some("a"), Some("!a"), Some("in(b,c)")]).unwrap();
    Demand {
        resources: Resources::from_iter([(CPU, Quantity::nearest(cpus)), (GPU, Quantity::nearest(gpus))]),
        selector: Selector(Vec::from_iter(zone.map(|zone| Term::parse("zone", zone).unwrap()))),
    }
}

fn is_valid(fleet: &CapacityIndex, request: &Request, basis: Basis, nodes: &[NodeId]) -> bool {
    let distinct = BTreeSet::from_iter(nodes);
    let keeps_to_the_strategy = match request.strategy {
        Strategy::StrictPack => distinct.len() == 1,
        Strategy::StrictSpread => distinct.len() == nodes.len(),
        _ => true,
    };
    let holds_its_share = |node: &NodeId| {
        let capacity = fleet.get(node).unwrap();
        let mut left = capacity.available(basis).clone();
        let mut share = Vec::from_iter(request.demands.iter().zip(nodes).filter(|(_, to)| *to == node));
        share.sort_by_key(|(demand, _)| strategy::hardest_first(demand));
        (basis == Basis::Total || !capacity.draining)
            && share.into_iter().all(|(demand, _)| {
                let fits = left.fits(&demand.resources) && demand.selector.matches(&capacity.labels);
                left.take(&demand.resources, &left.choose_devices(&demand.resources, &[]));
                fits
            })
    };
    keeps_to_the_strategy && distinct.into_iter().all(holds_its_share)
}

fn every_assignment(demands: usize) -> impl Iterator<Item = Vec<NodeId>> {
    let digit = |number: u32, place: usize| (number / u32::from(NODES).pow(place as u32) % u32::from(NODES)) as u8;
    (0..u32::from(NODES).pow(demands as u32))
        .map(move |number| (0..demands).map(|at| node_id(digit(number, at))).collect())
}

fn for_each_case(check: impl Fn(&mut Rng, &CapacityIndex, Strategy, Basis)) {
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let mut fleet = CapacityIndex::default();
        (0..2 * NODES).for_each(|number| fleet.set(node_id(number % NODES), random_node(rng)));
        fleet.check_invariants();
        for strategy in [Strategy::Pack, Strategy::Spread, Strategy::StrictPack, Strategy::StrictSpread] {
            check(rng, &fleet, strategy, Basis::Free);
            check(rng, &fleet, strategy, Basis::Total);
        }
    }
}

fn placed_on(fleet: &CapacityIndex, request: &Request, basis: Basis) -> Option<Vec<NodeId>> {
    let nodes = Vec::from_iter(fleet.place(request, basis)?.into_iter().map(|assignment| assignment.node));
    assert!(is_valid(fleet, request, basis, &nodes), "{:?} on {nodes:?}", request.demands);
    Some(nodes)
}

#[test]
fn equal_demands_are_placed_whenever_there_is_a_way_and_spread_as_far_as_can_be() {
    for_each_case(|rng, fleet, strategy, basis| {
        let demand = random_demand(rng);
        let request = Request::new(vec![&demand; rng.usize(1..=4)], strategy);
        let ways = every_assignment(request.demands.len()).filter(|nodes| is_valid(fleet, &request, basis, nodes));
        let widths = BTreeSet::from_iter(ways.map(|nodes| BTreeSet::from_iter(nodes).len()));
        let width = placed_on(fleet, &request, basis).map(|nodes| BTreeSet::from_iter(nodes).len());
        assert_eq!(width.is_some(), !widths.is_empty(), "{strategy:?} of {:?}", request.demands);
        match strategy {
            Strategy::Spread => assert_eq!(width, widths.last().copied()),
            Strategy::Pack if widths.contains(&1) => assert_eq!(width, Some(1)),
            _ => {}
        }
    });
}

/// That is bin packing, so a way may be missed.
#[test]
fn mixed_demands_are_never_placed_wrongly_and_seldom_missed() {
    let (possible, missed) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    for_each_case(|rng, fleet, strategy, basis| {
        let demands = [(); 3].map(|()| random_demand(rng));
        let request = Request::new(demands.iter().collect(), strategy);
        let is_placed = placed_on(fleet, &request, basis).is_some();
        if every_assignment(3).any(|nodes| is_valid(fleet, &request, basis, &nodes)) {
            possible.update(|count| count + 1);
            missed.update(|count| count + u32::from(!is_placed));
        }
    });
    assert!(possible.get() > 500 && missed.get() * 10 < possible.get(), "{missed:?} of {possible:?}");
}

#[test]
fn of_the_nodes_that_fit_the_one_with_the_most_free_is_chosen() {
    for_each_case(|rng, fleet, strategy, _| {
        let demand = Demand { resources: Resources::from_iter([(CPU, Quantity::ONE)]), ..random_demand(rng) };
        let free = |node: &Capacity| node.free.resources.get(CPU);
        let most = fleet.iter().filter(|(_, node)| node.fits_now(&demand)).map(|(_, node)| free(node)).max();
        let chosen = placed_on(fleet, &Request::new(vec![&demand], strategy), Basis::Free);
        assert_eq!(chosen.map(|nodes| free(fleet.get(&nodes[0]).unwrap())), most);
    });
}
