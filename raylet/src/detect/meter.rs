//! How much of the machine is in use.

use std::time::{Duration, Instant};

use muster_proto::v1::Usage;
use sysinfo::System;

use super::cgroup::CgroupDir;

const PERIOD: Duration = Duration::from_secs(1);

/// Use is measured where the limit is: in the cgroup that sets it, or else on the whole host.
#[derive(Clone, Default)]
pub struct Meter {
    pub(super) cpu: Option<CgroupDir>,
    pub(super) memory: Option<CgroupDir>,
}

impl Meter {
    pub(crate) async fn keep_measuring(self, on_measured: impl Fn(Usage)) {
        let mut host = System::new();
        let mut previous = None;
        loop {
            host.refresh_cpu_usage();
            host.refresh_memory();
            let reading = self.cpu.as_ref().and_then(CgroupDir::cpu_time).map(|used| (used, Instant::now()));
            let cores = match (previous, reading) {
                (Some((earlier, then)), Some((used, now))) => used.saturating_sub(earlier).div_duration_f64(now - then),
                (None, Some(_)) => 0.0,
                (_, None) => f64::from(host.global_cpu_usage()) / 100.0 * host.cpus().len() as f64,
            };
            previous = reading;
            let memory_bytes =
                self.memory.as_ref().and_then(CgroupDir::memory_in_use).unwrap_or_else(|| host.used_memory());
            on_measured(Usage { cpu: (cores * 100.0).round() / 100.0, memory_bytes });
            tokio::time::sleep(PERIOD).await;
        }
    }
}
