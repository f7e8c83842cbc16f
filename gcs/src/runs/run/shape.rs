//! What decides where and when a run is placed.

use std::cmp::Reverse;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use muster_common::labels::Term;
use muster_common::resources::GPU;
use muster_common::{Quantity, Resources, Selector};
use muster_proto::v1::{Avoided, RunSpec};

use crate::placement::{Capacity, Demand, Request, Shape, Strategy, Veto};

/// To the scheduler, a node's name is one more label.
pub const NAME_LABEL: &str = "--node";
/// Likewise, a label and its value on the nodes that know nothing of warnings or of a run's own grace.
pub const OLD_RAYLET: (&str, &str) = ("raylet-release", "0.2.0");

pub type Owner = Arc<str>;

/// The runs of one owner at one priority, either those that are preemptible or those that are not.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub owner: Owner,
    pub priority: i32,
    pub is_preemptible: bool,
}

impl Lane {
    pub fn all_of(owner: &Owner) -> RangeInclusive<Self> {
        let lane = |priority, is_preemptible| Self { owner: owner.clone(), priority, is_preemptible };
        lane(i32::MIN, false)..=lane(i32::MAX, true)
    }
}

/// A lane's place in the order. Lower goes first, and equals go by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Precedence {
    /// It is preemptible, and its owner has reached their limit.
    pub is_borrowing: bool,
    pub priority: Reverse<i32>,
    /// In billionths of the fleet, from 1. Old use rounds down to none, so nobody stays behind newcomers for ever.
    pub share: u64,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunShape {
    pub demand: Demand,
    pub replicas: usize,
    pub strategy: Strategy,
    pub time_limit: Option<Duration>,
    pub lane: Lane,
    /// The key of a label, of which all of its nodes have one value.
    pub same: Option<String>,
    pub barred_gpus: Vec<(Term, Vec<u32>)>,
    /// The name of the drained node that it may use.
    pub on_drained: Option<String>,
    pub restart: Option<Restart>,
}

/// Where the next attempt goes, after one that has gone wrong. Nodes are known by name.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Restart {
    /// By rank. Only a gang has any.
    pub homes: Vec<String>,
    /// It is used again only if no other node has room, and the GPUs that it had there only if no others have.
    pub suspect: String,
    pub suspect_gpus: Vec<u32>,
}

impl Shape for RunShape {
    type Lane = Lane;
    type Precedence = Precedence;

    fn lane(&self) -> &Lane {
        &self.lane
    }

    fn demands(&self) -> impl Iterator<Item = &Demand> {
        std::iter::once(&self.demand)
    }
}

impl RunShape {
    /// Cannot fail: what some release admitted is not judged again.
    pub fn new(spec: &RunSpec, avoided: &[Avoided], restart: Option<Restart>) -> Self {
        let named = |name: &String| Term::equal(NAME_LABEL.into(), name.clone());
        let (nodes, devices): (Vec<_>, Vec<_>) = avoided.iter().partition(|it| it.gpus.is_empty());
        let mut selector = Selector::read(&spec.labels);
        selector.0.extend((!spec.node.is_empty()).then(|| named(&spec.node)));
        if spec.warning.is_some() || spec.grace_ms.is_some() {
            selector.0.push(Term { negated: true, ..Term::equal(OLD_RAYLET.0.into(), OLD_RAYLET.1.into()) });
        }
        if !nodes.is_empty() {
            let values = nodes.iter().map(|it| it.node_name.clone()).collect();
            selector.0.push(Term { key: NAME_LABEL.into(), negated: true, values });
        }
        Self {
            demand: Demand { resources: Resources::nearest(spec.resources.clone()), selector },
            replicas: spec.replicas.unwrap_or(1) as usize,
            strategy: spec.strategy(),
            time_limit: spec.time_limit_ms.map(Duration::from_millis),
            lane: Lane { priority: spec.priority, owner: spec.owner.as_str().into(), is_preemptible: spec.preemptible },
            same: (!spec.same.is_empty()).then(|| spec.same.clone()),
            barred_gpus: devices.iter().map(|it| (named(&it.node_name), it.gpus.clone())).collect(),
            on_drained: spec.on_drained.then(|| spec.node.clone()),
            restart,
        }
    }

    /// The fewest and the most of its replicas that one node takes, if it takes any.
    pub fn replicas_per_node(&self) -> (u32, u32) {
        let all = self.replicas as u32;
        match self.strategy {
            Strategy::StrictPack => (all, all),
            Strategy::StrictSpread => (1, 1),
            _ => (1, all),
        }
    }

    /// Nodes for which it is equal can share the run. `None` if the node cannot have any of it.
    pub fn group_of<'a>(&self, node: &'a Capacity) -> Option<&'a str> {
        if node.is_set_aside()
            || !node.total.fits(&self.demand.resources)
            || !self.demand.selector.matches(&node.labels)
        {
            return None;
        }
        self.same.as_ref().map_or(Some(""), |key| node.labels.get(key).map(String::as_str))
    }

    pub fn gpus_barred_on(&self, node: &Capacity) -> impl Iterator<Item = u32> {
        self.barred_gpus.iter().filter(|(term, _)| term.matches(&node.labels)).flat_map(|(_, gpus)| gpus).copied()
    }

    pub fn needs_gpus(&self) -> bool {
        self.demand.resources.get(GPU) > Quantity::ZERO
    }

    pub fn request<'a>(&'a self, veto: Veto<'a>) -> Request<'a> {
        let plain = Request::new(vec![&self.demand; self.replicas], self.strategy);
        Request { veto, packs: true, same: self.same.as_deref(), barred_gpus: &self.barred_gpus, ..plain }
    }
}
