//! Setting raylets straight after a restart of the GCS, or a gap in what they were told.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::Time;
use muster_gcs::store::Contents;
use muster_proto::ray::{Bundle, GcsNodeInfo};

use super::Nodes;
use super::record::{DeathRecord, RayNode, entry_of};
use crate::ids::{NodeId, WorkerId};
use crate::state::calls::Rpc;
use crate::state::step::{ITEMS_PER_TURN, Step};
use crate::state::tables::{DEATHS, NODES, take_records};

/// One for a node's workers, and one for its bundles.
const RECOVERY_CALLS: u8 = 2;
const RESUBSCRIBE_AT_MOST_EVERY: Duration = Duration::from_secs(30);

/// Telling every raylet to subscribe again, a batch of them in each turn.
#[derive(Default)]
pub(super) struct Resubscription {
    /// When the latest sweep began or, if another is wanted, when that one is to begin.
    latest_start: Time,
    is_wanted: bool,
    /// Where the sweep that is under way goes on.
    cursor: Option<NodeId>,
}

impl Resubscription {
    pub fn next_time(&self) -> Time {
        match self {
            Self { cursor: Some(_), .. } => Time::AT_ONCE,
            Self { is_wanted: true, latest_start, .. } => *latest_start,
            _ => Time::NEVER,
        }
    }
}

impl Nodes {
    pub fn load(&mut self, contents: &mut Contents, step: &mut Step) -> anyhow::Result<()> {
        for row in take_records(contents, DEATHS) {
            let (id, death) = row?;
            self.deaths.load(id, DeathRecord(death));
        }
        for row in take_records(contents, NODES) {
            let (id, info): (_, GcsNodeInfo) = row?;
            let mut entry = entry_of(id, &info);
            entry.death = entry.death.map(|guessed| self.deaths.get(&id).map_or(guessed, |seen| seen.0.clone()));
            if entry.death.is_none() {
                self.open(&entry, info.is_head_node, step);
                self.impaired.entry(id).or_default().recovery_calls = RECOVERY_CALLS;
            }
            self.records.load(id, RayNode::new(info));
            self.forget(step.membership.load(entry));
        }
        // Stock's GCS forgets and revives nodes, and does not know this table.
        for id in Vec::from_iter(self.deaths.live(..).map(|(id, _)| *id).filter(|id| !step.is_dead(id))) {
            self.deaths.remove(&id);
        }
        self.load_drains(contents, step)
    }

    /// Tells each raylet which workers and bundles to keep, and it drops the rest. The lists stay true only because
    /// nothing new is put on the node until both calls have returned.
    pub fn resume(
        &self,
        mut workers: BTreeMap<NodeId, Vec<WorkerId>>,
        mut bundles: BTreeMap<NodeId, Vec<Bundle>>,
        step: &mut Step,
    ) {
        for id in self.impaired.keys() {
            step.call(*id, Rpc::NotifyRestart);
            step.call(*id, Rpc::KeepOnlyWorkers(workers.remove(id).unwrap_or_default()));
            step.call(*id, Rpc::KeepOnlyBundles(bundles.remove(id).unwrap_or_default()));
        }
    }

    pub fn resubscribe(&self, id: NodeId, step: &mut Step) {
        if step.is_alive(&id) {
            step.call(id, Rpc::NotifyRestart);
        }
    }

    pub fn resubscribe_all(&mut self, now: Time) {
        let Resubscription { latest_start, is_wanted, .. } = &mut self.resubscription;
        if !*is_wanted {
            *is_wanted = true;
            *latest_start = now.max(*latest_start + RESUBSCRIBE_AT_MOST_EVERY);
        }
    }

    pub(super) fn continue_resubscribing(&mut self, step: &mut Step) {
        let Resubscription { latest_start, is_wanted, cursor } = &mut self.resubscription;
        if *is_wanted && *latest_start <= step.now {
            *is_wanted = false;
            *cursor = Some(NodeId::MIN);
        }
        let Some(first) = *cursor else { return };
        let mut remaining = self.records.live(first..).map(|(id, _)| *id);
        for id in remaining.by_ref().take(ITEMS_PER_TURN) {
            self.resubscribe(id, step);
        }
        self.resubscription.cursor = remaining.next();
    }
}
