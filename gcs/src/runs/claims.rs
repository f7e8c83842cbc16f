//! Room that is held for a run that has waited too long, so that a stream of small runs cannot starve a large one.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_common::resources::GPU;
use muster_common::{NodeId, Quantity, Resources, Time};

use super::queue::Shape;
use crate::placement::{Available, CapacityIndex, Strategy};

/// Room that later runs must leave free.
pub struct Claim {
    shape: Arc<Shape>,
    /// How many replicas each node is kept for.
    pub nodes: BTreeMap<NodeId, u32>,
    pub doublings: u32,
    pub widen_at: Time,
}

impl Claim {
    /// Takes the nodes nearest to fitting the shape: as many as it needs, doubled `doublings` times. `None` if no set
    /// of undrained nodes could hold it.
    pub fn stake(shape: &Arc<Shape>, pool: &CapacityIndex, doublings: u32, widen_at: Time) -> Option<Self> {
        let demand = &shape.demand;
        let replicas = shape.replicas as u64;
        let (fewest, most) = match shape.strategy {
            Strategy::StrictPack => (replicas, replicas),
            Strategy::StrictSpread => (1, 1),
            _ => (1, replicas),
        };
        let mut ranked = Vec::new();
        for (node, capacity) in pool.iter() {
            let copies = capacity.total.copies(&demand.resources).min(most);
            if copies >= fewest && !capacity.draining && demand.selector.matches(&capacity.labels) {
                ranked.push((capacity.free.shortfall(demand), *node, copies));
            }
        }
        ranked.sort_unstable();
        let mut covered = 0;
        let needed = 1 + ranked.iter().position(|(.., copies)| {
            covered += copies;
            covered >= replicas
        })?;
        let nodes = ranked.into_iter().take(needed << doublings.min(20)).map(|(_, node, copies)| (node, copies as u32));
        Some(Self { shape: shape.clone(), nodes: nodes.collect(), doublings, widen_at })
    }

    /// Whether giving `demand` out of a node's `room` would eat into what is held there.
    pub fn forbids(&self, node: &NodeId, room: &Available, demand: &Resources) -> bool {
        let Some(replicas) = self.nodes.get(node) else { return false };
        self.shape.demand.resources.iter().any(|(name, each)| {
            let taken = demand.get(name);
            // Free GPU shares may lie on the wrong devices, so their sum promises nothing.
            taken > Quantity::ZERO && (name == GPU || room.resources.get(name) - taken < each * *replicas)
        })
    }
}
