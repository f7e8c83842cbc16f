//! What decides where and when a run is placed.

use std::sync::Arc;
use std::time::Duration;

use muster_common::Quantity;
use muster_common::resources::GPU;

use crate::placement::{Demand, Request, Shape, Strategy, Veto};

/// To the scheduler, a node's name is one more label.
pub const NAME_LABEL: &str = "--node";

pub type Owner = Arc<str>;

/// The runs of one owner at one priority.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub priority: i32,
    pub owner: Owner,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunShape {
    pub demand: Demand,
    pub replicas: usize,
    pub strategy: Strategy,
    pub time_limit: Option<Duration>,
    pub lane: Lane,
}

impl Shape for RunShape {
    type Lane = Lane;

    fn lane(&self) -> &Lane {
        &self.lane
    }

    fn demands(&self) -> impl Iterator<Item = &Demand> {
        std::iter::once(&self.demand)
    }
}

impl RunShape {
    pub fn needs_gpus(&self) -> bool {
        self.demand.resources.get(GPU) > Quantity::ZERO
    }

    pub fn request<'a>(&'a self, veto: Veto<'a>) -> Request<'a> {
        Request { veto, ..Request::new(vec![&self.demand; self.replicas], self.strategy) }
    }
}
