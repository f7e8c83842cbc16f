//! Whether a command that may be retried elsewhere may run now.
//!
//! The GCS renews a node's permit only with a reading of the node's own clock that it had before it found the node dead. It
//! then waits longer than `pause_after` before a retry. So however messages are delayed, two attempts never run at once.

use std::time::Duration;

use muster_common::process::time_since_boot;

use super::protocol::ExecSpec;

pub struct Permit {
    pause_after: Option<Duration>,
    renewed_at_ms: u64,
}

impl Permit {
    pub fn new(spec: &ExecSpec) -> Self {
        Self { pause_after: spec.info.pause_after_ms.map(Duration::from_millis), renewed_at_ms: spec.renewed_at_ms }
    }

    pub fn renew(&mut self, renewed_at_ms: u64) {
        self.renewed_at_ms = self.renewed_at_ms.max(renewed_at_ms);
    }

    pub fn time_left(&self) -> Duration {
        let Some(pause_after) = self.pause_after else { return Duration::MAX };
        (Duration::from_millis(self.renewed_at_ms) + pause_after).saturating_sub(time_since_boot())
    }

    pub fn has_lapsed(&self) -> bool {
        self.time_left().is_zero()
    }
}
