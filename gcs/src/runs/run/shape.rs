//! What decides where and when a run is placed.

use std::cmp::Reverse;
use std::ops::RangeInclusive;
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
    pub owner: Owner,
    pub priority: i32,
}

impl Lane {
    pub fn all_of(owner: &Owner) -> RangeInclusive<Self> {
        Self { owner: owner.clone(), priority: i32::MIN }..=Self { owner: owner.clone(), priority: i32::MAX }
    }
}

/// A lane's place in the order. Lower goes first, and equals go by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Precedence {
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
    pub fn needs_gpus(&self) -> bool {
        self.demand.resources.get(GPU) > Quantity::ZERO
    }

    pub fn request<'a>(&'a self, veto: Veto<'a>) -> Request<'a> {
        Request { veto, ..Request::new(vec![&self.demand; self.replicas], self.strategy) }
    }
}
