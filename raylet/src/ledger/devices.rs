//! The health and use of each of a node's GPUs.

use std::time::Duration;

use muster_common::time;
use muster_proto::v1::{Gpu, ResourceUse};

/// What a look at one device has found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    /// Empty if it is sound.
    pub fault: String,
    pub utilization: Option<f64>,
    pub memory_used: u64,
}

#[derive(Default)]
pub(super) struct Devices {
    /// As they are reported. Small movements are left out, so that an idle node stays unchanged.
    pub shown: Vec<Gpu>,
    latest: Vec<Reading>,
}

impl Devices {
    /// Returns whether what is shown has changed.
    pub fn read(&mut self, readings: Vec<Reading>) -> bool {
        let mut has_changed = false;
        for (gpu, Reading { fault, utilization, memory_used }) in self.shown.iter_mut().zip(&readings) {
            let use_moved = match gpu.utilization.zip(*utilization) {
                Some((old, new)) => (old - new).abs() >= 0.05 || (new == 0.0 && old > 0.0),
                None => gpu.utilization != *utilization,
            };
            if gpu.fault != *fault || use_moved || gpu.memory_used.abs_diff(*memory_used) > gpu.memory_total / 200 {
                (gpu.fault, gpu.utilization, gpu.memory_used) = (fault.clone(), *utilization, *memory_used);
                has_changed = true;
            }
        }
        self.latest = readings;
        has_changed
    }

    pub fn faulty(&self) -> impl Iterator<Item = u32> {
        self.shown.iter().filter(|gpu| !gpu.fault.is_empty()).map(|gpu| gpu.index)
    }

    /// Names the first of these devices that has a fault.
    pub fn fault_among(&self, devices: &[u32]) -> Option<String> {
        let Gpu { index, uuid, fault, .. } = &self.shown[self.faulty().find(|it| devices.contains(it))? as usize];
        Some(format!("its GPU {index} ({uuid}) failed: {fault}"))
    }

    /// Of a lease that has held this `share` of each of these devices since the reading before the latest.
    pub fn use_of(&self, devices: &[u32], share: f64, since: Duration) -> ResourceUse {
        let held_ms = time::millis(since) as f64 * share;
        let use_of_one = |reading: &Reading| ResourceUse {
            gpu_measured_ms: reading.utilization.map_or(0, |_| held_ms as u64),
            gpu_busy_ms: (held_ms * reading.utilization.unwrap_or_default()) as u64,
            peak_gpu_memory: reading.memory_used,
            ..ResourceUse::default()
        };
        let each = devices.iter().map(|device| self.latest.get(*device as usize).map(use_of_one));
        each.fold(ResourceUse::default(), ResourceUse::and)
    }
}
