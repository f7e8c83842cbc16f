//! Raft's periods, which follow from the length of the leader lease.

use std::time::Duration;

use muster_common::time;
use openraft::SnapshotPolicy;

/// The same with any lease, since a follower's may be shorter than its leader's.
pub const HEARTBEAT: Duration = Duration::from_millis(60);

pub fn raft_config(lease: Duration) -> anyhow::Result<openraft::Config> {
    let config = openraft::Config {
        heartbeat_interval: time::millis(HEARTBEAT),
        // Once the lease has ended, a member waits for most of another before it stands.
        election_timeout_min: time::millis(lease * 7 / 9),
        // openraft takes this as the lease too.
        election_timeout_max: time::millis(lease),
        // A member that was cut off must not depose the leader when it returns.
        enable_pre_vote: Some(true),
        // Nor must a leader that hears nobody keep the others from electing another.
        quorum_loss_probe_interval: Some(2 * time::millis(lease) + 100),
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
