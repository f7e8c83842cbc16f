//! One placement group, and where its bundles are.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use muster_common::id::Id;
use muster_common::labels::Term;
use muster_common::{Invalid, Resources, Selector, require};
use muster_gcs::machine::Row;
use muster_gcs::placement::Demand;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;
use muster_proto::ray::{Bundle, PlacementGroupStats, PlacementGroupTableData, PlacementStrategy};
use prost::Message;

use super::topology;
use crate::ids::{ActorId, JobId, NodeId};
use crate::state::tables::{Ended, QualifiedName};
use crate::wire::encoded;

const MAX_BUNDLES: usize = 100_000;
/// An estimate of what a bundle's maps and its demand hold beyond its encoding.
const BUNDLE_OVERHEAD: usize = 640;

/// The indexes of the bundles on each node.
pub type BundlesByNode = BTreeMap<NodeId, Vec<usize>>;

#[derive(Clone)]
pub struct Group {
    pub record: PlacementGroupTableData,
    /// By bundle.
    pub demands: Arc<[Demand]>,
    topology_label: Option<String>,
}

impl Group {
    /// For a new group, which may be refused.
    pub(super) fn admit(record: PlacementGroupTableData) -> Result<Self, Invalid> {
        require!(PlacementStrategy::try_from(record.strategy).is_ok(), "there is no strategy {}", record.strategy);
        require!((1..=MAX_BUNDLES).contains(&record.bundles.len()), "a group has from 1 to {MAX_BUNDLES} bundles");
        topology::check(&record.topology_strategy)?;
        let demand = |bundle: &Bundle| {
            Ok(Demand {
                resources: Resources::parse(as_ray_counts(&bundle.unit_resources))?,
                selector: Selector::parse(&bundle.label_selector)?,
            })
        };
        let demands = record.bundles.iter().map(demand).collect::<Result<_, Invalid>>()?;
        Ok(Self { topology_label: topology::label(&record.topology_strategy), record, demands })
    }

    /// For a stored group, which is never refused. An expression that cannot be read is taken as a plain value.
    pub(super) fn stored(record: PlacementGroupTableData) -> Self {
        let term = |(key, expression): (&String, &String)| {
            Term::parse(key, expression).unwrap_or_else(|_| Term::equal(key.clone(), expression.clone()))
        };
        let demand = |bundle: &Bundle| Demand {
            resources: Resources::nearest(as_ray_counts(&bundle.unit_resources)),
            selector: Selector(bundle.label_selector.iter().map(term).collect()),
        };
        let topology_label = topology::label(&record.topology_strategy);
        Self { demands: record.bundles.iter().map(demand).collect(), topology_label, record }
    }

    /// The label whose value all bundles share.
    pub fn topology_label(&self) -> Option<&String> {
        self.topology_label.as_ref()
    }

    pub fn placed(&self) -> BundlesByNode {
        let mut placed = BundlesByNode::new();
        for (index, bundle) in self.record.bundles.iter().enumerate() {
            if let Some(node) = node_of(bundle) {
                placed.entry(node).or_default().push(index);
            }
        }
        placed
    }

    /// The node of a bundle or, if none is named, the one node that has them all.
    pub(super) fn host_of(&self, bundle: Option<usize>) -> Option<NodeId> {
        let bundles = &self.record.bundles;
        let host = node_of(bundles.get(bundle.unwrap_or(0))?)?;
        (bundle.is_some() || bundles.iter().all(|other| node_of(other) == Some(host))).then_some(host)
    }

    pub fn unplaced(&self) -> impl Iterator<Item = usize> {
        (0..self.demands.len()).filter(|index| node_of(&self.record.bundles[*index]).is_none())
    }

    pub(super) fn is_whole(&self) -> bool {
        self.unplaced().next().is_none()
    }

    pub(super) fn is_incomplete(&self) -> bool {
        matches!(self.record.state(), GroupState::Pending | GroupState::Rescheduling)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        !self.record.is_detached && self.record.creator_job_dead && self.record.creator_actor_dead
    }

    pub(super) fn qualified_name(&self) -> Option<QualifiedName> {
        QualifiedName::new(&self.record.ray_namespace, &self.record.name)
    }

    pub(super) fn job(&self) -> Option<JobId> {
        JobId::parse(&self.record.creator_job_id).ok()
    }

    pub(super) fn creator(&self) -> Option<ActorId> {
        ActorId::parse(&self.record.creator_actor_id).ok()
    }

    pub(super) fn stats(&self) -> PlacementGroupStats {
        self.record.stats.unwrap_or_default()
    }

    pub(super) fn stats_mut(&mut self) -> &mut PlacementGroupStats {
        self.record.stats.get_or_insert_default()
    }

    /// These bundles, as the raylet of `node` is told of them.
    pub(super) fn bundles(&self, indexes: &[usize], node: NodeId) -> Vec<Bundle> {
        indexes.iter().map(|index| Bundle { node_id: node.bytes(), ..self.record.bundles[*index].clone() }).collect()
    }

    pub(super) fn unplace(&mut self, is_lost: impl Fn(NodeId) -> bool) {
        for bundle in &mut self.record.bundles {
            if node_of(bundle).is_some_and(&is_lost) {
                bundle.node_id.clear();
            }
        }
    }
}

impl Row for Group {
    fn encode(&self) -> Bytes {
        encoded(&self.record)
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.record.encoded_len() + self.demands.len() * BUNDLE_OVERHEAD
    }

    fn name(&self) -> (&str, u64) {
        (&self.record.name, self.record.placement_group_creation_timestamp_ms as u64)
    }
}

pub(super) fn ended(record: &PlacementGroupTableData, at_ms: u64) -> Ended {
    Ended { record: encoded(record), name: record.name.as_str().into(), at_ms }
}

/// Ray cuts a demand down to its unit, where Muster would round it. So six bundles of a sixth fit in one.
pub fn as_ray_counts(demand: &BTreeMap<String, f64>) -> BTreeMap<String, f64> {
    let cut = |amount: f64| if amount.fract() == 0.0 { amount } else { (amount * 1e4).floor() / 1e4 };
    demand.iter().map(|(name, amount)| (name.clone(), cut(*amount))).collect()
}

/// Not by `NodeId::parse`, which would word an error for every unplaced bundle.
fn node_of(bundle: &Bundle) -> Option<NodeId> {
    bundle.node_id[..].try_into().ok().map(Id).filter(|node| *node != NodeId::NIL)
}
