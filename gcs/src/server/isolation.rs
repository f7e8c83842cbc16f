//! A leader that is cut off from nodes which another member reaches gives way to that member.
//!
//! Silence alone does not say whose fault it is, so both try the same sample of the fleet at the same moment.

use std::sync::Arc;
use std::time::Duration;

use muster_common::{Address, Time, time};
use muster_proto::v1::DeathCause;

use super::role::Succession;
use crate::Core;
use crate::blocking::run_blocking;
use crate::nodes::NodeEntry;
use crate::store::group::{Member, Misses, REACH_SAMPLE, compare_reach};

const PERIOD: Duration = Duration::from_millis(500);
/// Members are compared once one node in this many is silent.
const SILENT_ONE_IN: usize = 3;
/// For this long, a node that has died of silence still counts as silent.
const RECENT_DEATH: Duration = Duration::from_secs(60);

/// For the leader. Returns once it has been told to step down.
pub async fn give_way_if_isolated(core: Arc<Core>, succession: Arc<Succession>) {
    let Some(member) = succession.member() else { return };
    let (mut known_failures, mut is_suspect) = (0, false);
    loop {
        tokio::time::sleep(PERIOD).await;
        let failures = core.poller.status().failures;
        if failures == known_failures && !is_suspect {
            continue;
        }
        known_failures = failures;
        let core = core.clone();
        let sample = run_blocking(move || sample_if_many_are_silent(&core)).await.unwrap_or_default();
        is_suspect = sample.is_some();
        // Twice, so that a moment's outage moves no leader.
        if let Some(sample) = sample
            && better_placed(member, &sample).await.is_some()
            && let Some(successor) = better_placed(member, &sample).await
            && member.choose_successor(Some(&successor)).is_ok()
        {
            tracing::error!("this leader gives way to {successor}, which reaches nodes that it cannot");
            return succession.step_down.notify_one();
        }
    }
}

/// Of the nodes that answer too, since a successor may be cut off from those.
fn sample_if_many_are_silent(core: &Core) -> Option<Vec<Address>> {
    let (nodes, now_ms) = (core.host.nodes(), Time::now().unix_ms());
    let counts = |entry: &&NodeEntry| {
        entry.death.as_ref().is_none_or(|death| {
            let is_recent = now_ms.saturating_sub(death.died_at_ms) < time::millis(RECENT_DEATH);
            is_recent && death.cause() == DeathCause::Silent && !nodes.is_superseded(entry)
        })
    };
    // A loopback address means something else to each member.
    let fleet = Vec::from_iter(nodes.all().filter(counts).filter(|entry| !entry.address.is_plainly_loopback()));
    let silences = core.poller.silences();
    let silent = fleet.iter().filter(|entry| entry.death.is_some() || silences.contains_key(&entry.id)).count();
    if silent == 0 || silent * SILENT_ONE_IN < fleet.len() {
        return None;
    }
    Some(fastrand::choose_multiple(fleet, REACH_SAMPLE).into_iter().map(|entry| entry.address.clone()).collect())
}

/// It must miss fewer than half as many, so that two members that are each partly cut off do not take turns.
async fn better_placed(member: &Member, sample: &[Address]) -> Option<Address> {
    let Misses { own, best_other } = compare_reach(member, sample).await;
    best_other.filter(|(_, missed)| 2 * missed < own).map(|(address, _)| address)
}
