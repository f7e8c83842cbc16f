//! Raft's periods, and the leader lease that follows from them.

use std::time::Duration;

use muster_common::{Time, time};
use openraft::{Instant, SnapshotPolicy};

use super::types::Metrics;

pub const HEARTBEAT: Duration = Duration::from_millis(60);
pub const LEADER_LEASE: Duration = Duration::from_millis(450);
/// The part of a lease that the leader leaves unused, since clocks run at slightly different rates.
const CLOCK_MARGIN: Duration = Duration::from_millis(30);
/// Once the lease has ended, a member waits from this long up to [`LEADER_LEASE`] before it stands.
const SHORTEST_ELECTION_WAIT: Duration = Duration::from_millis(350);

pub fn raft_config() -> anyhow::Result<openraft::Config> {
    let config = openraft::Config {
        heartbeat_interval: time::millis(HEARTBEAT),
        election_timeout_min: time::millis(SHORTEST_ELECTION_WAIT),
        // openraft takes this as the lease too.
        election_timeout_max: time::millis(LEADER_LEASE),
        // A member that was cut off must not depose the leader when it returns.
        enable_pre_vote: Some(true),
        // Nor must a leader that hears nobody keep the others from electing another.
        quorum_loss_probe_interval: Some(2 * time::millis(LEADER_LEASE) + 100),
        // Nor must one that led before it was restarted.
        enable_leader_restore: Some(false),
        // A member finds out at its start that it is an old copy, if another can tell it. If not, it is filled again.
        allow_log_reversion: Some(true),
        // `upkeep` purges, by age and size.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        backoff: Some("20ms 40ms 80ms ...100ms".into()),
        ..openraft::Config::default()
    };
    Ok(config.validate()?)
}

/// Until when this member is the only leader. In the past, if it is none.
pub fn leader_lease_end(metrics: &Metrics) -> Time {
    let now = Time::now();
    let is_alone = metrics.membership_config.voter_ids().eq([metrics.id]);
    let age =
        if is_alone { Some(Duration::ZERO) } else { metrics.last_quorum_acked.map(|asked_at| asked_at.elapsed()) };
    match age.and_then(|age| (LEADER_LEASE - CLOCK_MARGIN).checked_sub(age)) {
        Some(left) if metrics.state.is_leader() => now + left,
        _ => Time::default(),
    }
}
