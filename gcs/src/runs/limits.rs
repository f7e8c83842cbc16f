//! What each owner may ask for, and hold at once.
//!
//! Only work that is not preemptible must keep within the limit on what is held. An owner whose preemptible work takes
//! them past it is *borrowing*.

use std::time::Duration;

use anyhow::Context;
use imbl::OrdMap;
use muster_common::resources::{self, MEMORY};
use muster_common::{Invalid, Resources, require, text};
use muster_proto::v1::{Limit, RunSpec};
use prost::Message;
use tonic::Status;

use super::leases::{Amounts, Usage};
use super::run::{Lane, Owner, RunShape};
use crate::budget::Budget;
use crate::machine::Writes;
use crate::store::{self, Contents};

const LIMITS: store::Table = "MUSTER_LIMIT";
const MAX_LIMITS: usize = 10_000;
/// The owner that stands for all who have no limit of their own.
const DEFAULT: &str = "";

/// A copy takes constant time.
#[derive(Clone, Default)]
pub struct Limits(OrdMap<Owner, Limit>);

impl Limits {
    pub fn load(&mut self, contents: &mut Contents) -> anyhow::Result<()> {
        for row in contents.take(LIMITS).into_values() {
            let limit = Limit::decode(row).context("a stored limit is damaged")?;
            self.0.insert(limit.owner.as_str().into(), limit);
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The default comes first.
    pub fn list(&self) -> Vec<Limit> {
        self.0.values().cloned().collect()
    }

    /// Sets the fields that `change` has, and returns the result.
    pub fn set(&mut self, change: Limit, writes: &mut Writes) -> Result<Limit, Status> {
        if !self.0.contains_key(&*change.owner) {
            Budget { entries: self.0.len(), ..Budget::new("limits", MAX_LIMITS, usize::MAX) }.check_fits(0)?;
        }
        let old = self.0.get(&*change.owner);
        let limit = over(change, old);
        check(&limit)?;
        writes.put(LIMITS, key(&limit.owner), || limit.encode_to_vec());
        self.0.insert(limit.owner.as_str().into(), limit.clone());
        Ok(limit)
    }

    pub fn clear(&mut self, owner: &str, writes: &mut Writes) -> Result<Limit, Status> {
        let whose = if owner == DEFAULT { "the default".into() } else { text::excerpt(owner) };
        let none =
            || Status::not_found(format!("no limit is set for {whose}; `muster limit list` shows those that are"));
        self.0.remove(owner).inspect(|_| writes.delete(LIMITS, key(owner))).ok_or_else(none)
    }

    /// Gives a new run its owner's default time and memory, where it asks for none.
    pub fn fill_in(&self, spec: &mut RunSpec) {
        let limit = self.of(&spec.owner);
        let default_time_ms = limit.default_time_ms.into_iter().chain(limit.max_time_ms).min();
        spec.time_limit_ms = spec.time_limit_ms.or(default_time_ms);
        if let Some(bytes) = limit.default_memory.filter(|_| !asks_for_memory(spec)) {
            spec.resources.insert(MEMORY.into(), bytes as f64);
        }
    }

    /// Refuses what could never run within its owner's limit. What is as in the `old` spec is not judged again.
    pub fn admit(&self, spec: &RunSpec, old: Option<&RunSpec>, is_by_admin: bool) -> Result<(), Status> {
        let (limit, owner) = (self.of(&spec.owner), name_of(&spec.owner));
        let refuse = |what: String| Err(Status::failed_precondition(format!("{what}; see `muster limit list`")));
        if let Some(most) =
            limit.max_priority.filter(|most| spec.priority > (*most).max(old.map_or(0, |old| old.priority)))
            && !is_by_admin
        {
            return refuse(format!("the highest priority that {owner} may give is {most}"));
        }
        let is_new_time = old.is_none_or(|old| {
            !is_by_admin && spec.time_limit_ms.unwrap_or(u64::MAX) > old.time_limit_ms.unwrap_or(u64::MAX)
        });
        if let Some(most) =
            limit.max_time_ms.filter(|most| is_new_time && spec.time_limit_ms.is_none_or(|it| it > *most))
        {
            return refuse(format!(
                "the longest time limit that {owner} may give is {}",
                text::span(Duration::from_millis(most))
            ));
        }
        let size = |spec: &RunSpec| (!spec.preemptible).then(|| (spec.resources.clone(), spec.replicas));
        if size(spec).is_some() && old.is_none_or(|old| size(old) != size(spec)) {
            // A command that asks for none may use any amount.
            if limit.held.contains_key(MEMORY) && !asks_for_memory(spec) {
                return refuse(format!("the memory of {owner} is limited, so the run must ask for some with --memory"));
            }
            let need = Amounts::of(&Resources::nearest(spec.resources.clone())) * spec.replicas.unwrap_or(1).into();
            if let Some(most) = self.passed_by(&spec.owner, need, need) {
                return refuse(format!(
                    "it needs more than the {most} that {owner} may hold at once, unless it is --preemptible"
                ));
            }
        }
        Ok(())
    }

    /// How many more runs of this shape its owner can have without borrowing.
    pub fn room_for(&self, shape: &RunShape, usage: &Usage) -> u32 {
        let Some(most) = self.most_held(&shape.lane.owner) else { return u32::MAX };
        let (left, need) = (most - counted(&shape.lane, usage), need_of(shape));
        let copies = left.0.into_iter().zip(need.0).filter(|(_, need)| *need > 0.0);
        copies.map(|(left, need)| ((left + Amounts::CRUMB) / need) as u32).min().unwrap_or(u32::MAX)
    }

    /// Whether the shape must wait until its owner holds less.
    pub fn holds_back(&self, shape: &RunShape, usage: &Usage) -> bool {
        !shape.lane.is_preemptible && self.room_for(shape, usage) == 0
    }

    /// Says which limit [`Limits::holds_back`] the shape, if one does.
    pub fn explain(&self, shape: &RunShape, usage: &Usage) -> Option<String> {
        let (owner, need) = (&shape.lane.owner, need_of(shape));
        let most =
            self.passed_by(owner, counted(&shape.lane, usage) + need, need).filter(|_| !shape.lane.is_preemptible)?;
        Some(format!(
            "it would take {} past their limit of {most} at once; --preemptible work may pass that",
            name_of(owner)
        ))
    }

    /// Whether more work of the lane is likely to be borrowing.
    pub fn is_used_up(&self, lane: &Lane, usage: &Usage) -> bool {
        let Some(most) = self.most_held(&lane.owner).filter(|_| lane.is_preemptible) else { return false };
        let mut pairs = counted(lane, usage).0.into_iter().zip(most.0);
        pairs.any(|(held, most)| held > Amounts::CRUMB && held + Amounts::CRUMB >= most)
    }

    /// Whether a preemptible lease of this shape is borrowed, once its owner has `given_up` so much.
    pub fn is_borrowed(&self, shape: &RunShape, given_up: Amounts, usage: &Usage) -> bool {
        self.passed_by(&shape.lane.owner, counted(&shape.lane, usage) - given_up, need_of(shape)).is_some()
    }

    /// With the default's fields where the owner's has none.
    fn of(&self, owner: &str) -> Limit {
        over(self.0.get(owner).cloned().unwrap_or_default(), self.0.get(DEFAULT))
    }

    /// Infinite where there is no limit. `None` if neither the owner nor the default has any.
    fn most_held(&self, owner: &str) -> Option<Amounts> {
        let limits = [owner, DEFAULT].map(|owner| self.0.get(owner));
        let most = |name| limits.iter().flatten().find_map(|limit| limit.held.get(name).copied());
        limits
            .iter()
            .any(Option::is_some)
            .then(|| Amounts(Amounts::NAMES.map(|name| most(name).unwrap_or(f64::INFINITY))))
    }

    /// The first limit that `held` is past, in words, among the resources of which there is a `need`.
    fn passed_by(&self, owner: &str, held: Amounts, need: Amounts) -> Option<String> {
        let most = self.most_held(owner)?.0;
        let kind = (0..most.len()).find(|kind| need.0[*kind] > 0.0 && held.0[*kind] > most[*kind] + Amounts::CRUMB)?;
        Some(resources::describe(&[(Amounts::NAMES[kind].into(), most[kind])].into()))
    }
}

/// What more work of the lane would be added to.
fn counted(lane: &Lane, usage: &Usage) -> Amounts {
    let holding = usage.holding(&lane.owner);
    if lane.is_preemptible { holding.firm + holding.preemptible } else { holding.firm }
}

fn asks_for_memory(spec: &RunSpec) -> bool {
    spec.resources.get(MEMORY).is_some_and(|bytes| *bytes > 0.0)
}

fn need_of(shape: &RunShape) -> Amounts {
    Amounts::of(&shape.demand.resources) * shape.replicas as f64
}

fn name_of(owner: &str) -> &str {
    if owner.is_empty() { "its owner" } else { owner }
}

/// No key is empty, which a store could take for none.
fn key(owner: &str) -> String {
    format!("/{owner}")
}

/// `base` fills in what `top` lacks.
fn over(top: Limit, base: Option<&Limit>) -> Limit {
    let Some(base) = base else { return top };
    Limit {
        owner: top.owner,
        held: base.held.clone().into_iter().chain(top.held).collect(),
        max_priority: top.max_priority.or(base.max_priority),
        max_time_ms: top.max_time_ms.or(base.max_time_ms),
        default_time_ms: top.default_time_ms.or(base.default_time_ms),
        default_memory: top.default_memory.or(base.default_memory),
    }
}

fn check(limit: &Limit) -> Result<(), Invalid> {
    if limit.owner != DEFAULT {
        text::check_name("an owner's name", &limit.owner)?;
    }
    require!(
        *limit != Limit { owner: limit.owner.clone(), ..Limit::default() },
        "no limit is given: try --gpus or --max-time"
    );
    for (name, most) in &limit.held {
        require!(Amounts::NAMES.contains(&name.as_str()), "only CPUs, memory and GPUs can be limited");
        require!(most.is_finite() && *most >= 0.0, "a limit cannot be {most}");
    }
    require!(limit.max_priority.is_none_or(|most| most >= 0), "the highest priority cannot be below the default, 0");
    require!(![limit.max_time_ms, limit.default_time_ms].contains(&Some(0)), "a time limit cannot be 0");
    let is_too_long = limit.default_time_ms.zip(limit.max_time_ms).is_some_and(|(default, most)| default > most);
    require!(!is_too_long, "the default time cannot be longer than the longest");
    let is_too_much =
        limit.default_memory.zip(limit.held.get(MEMORY)).is_some_and(|(default, most)| default as f64 > *most);
    require!(!is_too_much, "the default memory cannot be more than may be held");
    let default_memory = limit.default_memory.map(|bytes| (MEMORY.to_owned(), bytes as f64));
    Resources::parse(default_memory.into_iter().collect()).map(drop)
}
