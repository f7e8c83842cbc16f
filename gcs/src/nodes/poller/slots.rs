//! Which due poll gets a slot of the window.
//!
//! Nodes that hang must not keep the others waiting. So a poll is *slow* if its node is not answering, or once it has
//! been in flight for [`SLOW`], and slow polls are entitled to only a share of the slots. Those beyond it are dropped
//! when a node that answers needs one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_common::Time;

use super::{Attempt, Target};

const SLOW: Duration = Duration::from_millis(250);
/// Slow polls get one slot in this many.
const SLOW_SHARE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    /// Its last poll was answered, however slowly.
    Answering,
    /// It has failed once, or there is a reason to try it again. It goes before the failing.
    Doubtful,
    Failing,
}

pub struct Poll {
    pub target: Target,
    pub health: Health,
    pub started_at: Time,
    /// By the stall clock.
    pub active_at_start: Duration,
    pub deadline: Duration,
}

pub enum Next {
    Start(Target),
    Abandon(Attempt),
}

#[derive(Default)]
pub struct Slots {
    /// By [`Health`], and in order of when each is due.
    waiting: [BTreeSet<(Time, Target)>; 3],
    prompt: BTreeMap<Attempt, Poll>,
    slow: BTreeMap<Attempt, Poll>,
}

impl Slots {
    pub fn waiting(&mut self, health: Health) -> &mut BTreeSet<(Time, Target)> {
        &mut self.waiting[health as usize]
    }

    pub fn is_waiting(&self, health: Health, due: Time, target: Target) -> bool {
        self.waiting[health as usize].contains(&(due, target))
    }

    pub fn count_waiting(&self) -> usize {
        self.waiting.iter().map(BTreeSet::len).sum()
    }

    pub fn next_due(&self) -> Option<Time> {
        self.waiting.iter().filter_map(|queue| queue.first()).map(|(due, _)| *due).min()
    }

    pub fn in_flight(&self) -> usize {
        self.prompt.len() + self.slow.len()
    }

    pub fn begin(&mut self, attempt: Attempt, poll: Poll) {
        let polls = if poll.health == Health::Answering { &mut self.prompt } else { &mut self.slow };
        polls.insert(attempt, poll);
    }

    pub fn end(&mut self, attempt: Attempt) -> Option<Poll> {
        self.prompt.remove(&attempt).or_else(|| self.slow.remove(&attempt))
    }

    pub fn next(&mut self, window: usize, now: Time) -> Option<Next> {
        self.demote_slow_polls(now);
        let slow_share = (window / SLOW_SHARE).max(1);
        let answering = self.first_due(Health::Answering, now);
        if self.in_flight() < window {
            if self.slow.len() < slow_share
                && let Some(target) =
                    self.first_due(Health::Doubtful, now).or_else(|| self.first_due(Health::Failing, now))
            {
                return Some(Next::Start(target));
            }
            return answering.map(Next::Start);
        }
        let slow_polls_are_over_their_share = self.slow.len() > slow_share;
        if answering.is_none() || !slow_polls_are_over_their_share {
            return None;
        }
        // The newest has the least to lose.
        self.slow.keys().next_back().copied().map(Next::Abandon)
    }

    fn first_due(&self, health: Health, now: Time) -> Option<Target> {
        let (due, target) = self.waiting[health as usize].first()?;
        (*due <= now).then_some(*target)
    }

    fn demote_slow_polls(&mut self, now: Time) {
        while let Some(oldest) = self.prompt.first_entry()
            && now - oldest.get().started_at >= SLOW
        {
            let (attempt, poll) = oldest.remove_entry();
            self.slow.insert(attempt, poll);
        }
    }
}
