//! Whether a command that may be retried elsewhere may run now.
//!
//! The GCS vouches for a node only with a reading of the node's own clock that it had before it found the node dead. It
//! then waits longer than `pause_after` before a retry. So however messages are delayed, two attempts never run at once.

use std::time::Duration;

use muster_common::process::time_since_boot;

use super::protocol::ExecSpec;

pub struct Permit {
    pause_after: Option<Duration>,
    vouched_at: Duration,
}

impl Permit {
    pub fn new(spec: &ExecSpec) -> Self {
        Self { pause_after: spec.memo.pause_after, vouched_at: spec.vouched_at }
    }

    pub fn renew(&mut self, vouched_at: Duration) {
        self.vouched_at = self.vouched_at.max(vouched_at);
    }

    pub fn time_left(&self) -> Duration {
        self.pause_after
            .map_or(Duration::MAX, |after| self.vouched_at.saturating_add(after).saturating_sub(time_since_boot()))
    }

    pub fn has_lapsed(&self) -> bool {
        self.time_left().is_zero()
    }
}
