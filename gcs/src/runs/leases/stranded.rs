//! Leases on a node that has been found dead, and may yet come back with them.
//!
//! A raylet that returns joins under a new id, names its old ones, and is handed their leases. Its report then says what
//! became of each. If it stays away for the run's `lost_after` they are given up, by which time the node has paused, by
//! its own clock, whatever may be retried.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::{NodeId, RunId, Time};

use super::lease::Lease;
use crate::machine::Alarms;

/// A node, and a lease's id.
type Key = (NodeId, u64);

#[derive(Default)]
pub struct Stranded {
    waits: BTreeMap<Key, Wait>,
    by_run: BTreeSet<(RunId, Key)>,
    ends: Alarms<Key>,
}

pub struct Wait {
    pub lease: Lease,
    pub node: NodeId,
    pub node_name: String,
    until: Time,
}

impl Stranded {
    pub fn insert(&mut self, lease: Lease, node: NodeId, node_name: String, now: Time) {
        let (key, until) = ((node, lease.id), now + lease.lost_after);
        self.by_run.insert((lease.run, key));
        self.ends.set(until, key);
        self.waits.insert(key, Wait { lease, node, node_name, until });
    }

    pub fn iter(&self) -> impl Iterator<Item = &Wait> {
        self.waits.values()
    }

    pub fn first_of(&self, run: RunId) -> Option<&Wait> {
        self.keys_of(run).next().map(|key| &self.waits[&key])
    }

    pub fn get_mut(&mut self, node: NodeId, lease: u64) -> Option<&mut Lease> {
        self.waits.get_mut(&(node, lease)).map(|wait| &mut wait.lease)
    }

    /// Makes the run's leases due now.
    pub fn hasten(&mut self, run: RunId, now: Time) {
        for key in Vec::from_iter(self.keys_of(run)) {
            let wait = self.waits.get_mut(&key).expect("it is indexed");
            self.ends.cancel(wait.until, key);
            wait.until = wait.until.min(now);
            self.ends.set(wait.until, key);
        }
    }

    pub fn next_time(&self) -> Time {
        self.ends.next_time()
    }

    pub fn take_due(&mut self, now: Time) -> Option<Wait> {
        self.ends.pop_due(now).map(|key| self.take(key))
    }

    pub fn take_one_on(&mut self, node: NodeId) -> Option<Wait> {
        let (&key, _) = self.waits.range((node, 0)..=(node, u64::MAX)).next()?;
        Some(self.take(key))
    }

    pub fn check_invariants(&self) {
        assert_eq!(self.by_run, self.waits.iter().map(|(key, wait)| (wait.lease.run, *key)).collect());
        assert!(self.ends.iter().copied().eq(BTreeSet::from_iter(self.waits.iter().map(|(key, it)| (it.until, *key)))));
    }

    fn keys_of(&self, run: RunId) -> impl Iterator<Item = Key> {
        self.by_run.range((run, (NodeId::MIN, 0))..=(run, (NodeId::NIL, u64::MAX))).map(|(_, key)| *key)
    }

    fn take(&mut self, key: Key) -> Wait {
        let wait = self.waits.remove(&key).expect("it is stranded");
        self.by_run.remove(&(wait.lease.run, key));
        self.ends.cancel(wait.until, key);
        wait
    }
}
