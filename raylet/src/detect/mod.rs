//! What this process may use of its machine, and where each figure came from.

mod cgroup;
mod gpu;
mod meter;

use std::path::Path;

use muster_common::resources::{CPU, GPU, MEMORY};
use muster_common::{Quantity, Resources};
use sysinfo::System;

pub(crate) use cgroup::{CgroupDir, Cgroups};
pub use gpu::{CardFacts, Device, Devices, open_nvml};
pub use meter::Meter;

#[derive(Clone, Debug, PartialEq)]
pub struct Figure {
    pub value: f64,
    pub source: String,
    /// The cgroup that sets it, if one does.
    cgroup: Option<CgroupDir>,
}

pub struct Hardware {
    pub cpus: Figure,
    pub memory: Figure,
    pub gpus: Devices,
    pub meter: Meter,
}

impl Hardware {
    pub fn detect() -> Self {
        let mut system = System::new();
        system.refresh_memory();
        // The call fails where there are more CPUs than its mask holds.
        let affinity = rustix::thread::sched_getaffinity(None).map(|mask| mask.count() as usize);
        let cpus = affinity.unwrap_or_else(|_| std::thread::available_parallelism().map_or(1, usize::from));
        Self::within(Path::new("/"), cpus as f64, system.total_memory() as f64, Devices::detect())
    }

    fn within(root: &Path, affinity: f64, host_memory: f64, gpus: Devices) -> Self {
        let cgroups = Cgroups::of_this_process(root);
        let host = |value, source: &str| Figure { value, source: source.into(), cgroup: None };
        let cpus = tightest(host(affinity, "the affinity mask"), cgroups.cpu_limits());
        let memory = tightest(host(host_memory, "the host"), cgroups.memory_limits());
        Self { meter: Meter { cpu: cpus.cgroup.clone(), memory: memory.cgroup.clone() }, cpus, memory, gpus }
    }

    pub fn total(&self) -> Resources {
        let figures = [(CPU, self.cpus.value), (MEMORY, self.memory.value), (GPU, self.gpus.found.len() as f64)];
        figures.into_iter().map(|(name, value)| (name, Quantity::nearest(value))).collect()
    }

    pub fn sources(&self) -> [(&'static str, &str); 3] {
        [(CPU, &self.cpus.source), (MEMORY, &self.memory.source), (GPU, &self.gpus.source)]
    }
}

/// An unlimited cgroup reads as a huge limit, which the host's own figure beats.
fn tightest(host: Figure, limits: Vec<Figure>) -> Figure {
    limits.into_iter().fold(host, |tightest, limit| if limit.value < tightest.value { limit } else { tightest })
}

#[cfg(test)]
mod tests;
