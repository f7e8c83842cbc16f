//! One node, as a scheduler sees it.

use muster_common::resources::GPU;
use muster_common::{Gpus, Labels, Quantity, Resources};

use super::{Basis, Demand};

/// What a node can take.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Available {
    pub resources: Resources,
    /// `None` where the node picks devices itself.
    pub gpus: Option<Gpus>,
    /// How many more leases it accepts: none, while it is not answering.
    pub slots: usize,
}

impl Available {
    pub fn fits(&self, demand: &Resources) -> bool {
        self.slots > 0 && self.resources.covers(demand) && self.has_devices_for(demand)
    }

    pub fn has_devices_for(&self, demand: &Resources) -> bool {
        self.gpus.as_ref().is_none_or(|gpus| gpus.copies_of(demand.get(GPU)) > 0)
    }

    /// How many times `demand` fits.
    pub fn copies(&self, demand: &Resources) -> u64 {
        let devices = self.gpus.iter().map(|gpus| gpus.copies_of(demand.get(GPU)));
        let amounts = demand.iter().map(|(name, quantity)| self.resources.get(name).copies_of(quantity));
        amounts.chain(devices).fold(self.slots as u64, u64::min)
    }

    /// The most of a resource that one lease could get. Shares of different GPUs do not add up.
    pub fn largest_grant(&self, name: &str) -> Quantity {
        match &self.gpus {
            Some(gpus) if name == GPU => gpus.largest_grant().min(self.resources.get(GPU)),
            _ => self.resources.get(name),
        }
    }

    /// How far it is from fitting `demand`: the missing share of each resource, summed, in millionths.
    pub fn shortfall(&self, demand: &Demand) -> u64 {
        let missing = |(name, need): (&str, Quantity)| (need - self.largest_grant(name)).as_f64() / need.as_f64();
        (demand.resources.iter().map(missing).sum::<f64>() * 1e6) as u64
    }

    pub fn choose_devices(&self, demand: &Resources, shunned: &[u32]) -> Vec<u32> {
        let mut devices = self.gpus.as_ref().and_then(|gpus| gpus.choose(demand.get(GPU), shunned)).unwrap_or_default();
        devices.sort_unstable();
        devices
    }

    pub fn take(&mut self, demand: &Resources, devices: &[u32]) {
        self.resources.subtract(demand);
        self.slots = self.slots.saturating_sub(1);
        if let Some(gpus) = &mut self.gpus {
            gpus.take(demand.get(GPU), devices);
        }
    }

    /// The inverse of [`Available::take`].
    pub fn give_back(&mut self, demand: &Resources, devices: &[u32]) {
        self.resources.add(demand);
        self.slots += 1;
        if let Some(gpus) = &mut self.gpus {
            gpus.give_back(demand.get(GPU), devices);
        }
    }

    /// Leaves nothing free of these devices.
    pub fn set_aside(&mut self, devices: &[u32]) {
        if let Some(gpus) = self.gpus.as_mut().filter(|_| !devices.is_empty()) {
            self.resources.set(GPU, self.resources.get(GPU) - gpus.set_aside(devices.iter().copied()));
        }
    }

    /// Whether `demand` would leave GPUs free without the CPUs or memory that more such work needs beside them.
    pub(super) fn would_strand_gpus(&self, demand: &Resources) -> bool {
        let copies = |name: &str| self.resources.get(name).copies_of(demand.get(name));
        demand.get(GPU) > Quantity::ZERO && demand.iter().any(|(name, _)| copies(name) < copies(GPU))
    }

    /// Whether it has more of anything than `old`.
    pub(super) fn exceeds(&self, old: &Self) -> bool {
        let free_before = |device: usize| old.devices().get(device).copied().unwrap_or_default();
        !old.resources.covers(&self.resources)
            || self.slots > old.slots
            || self.devices().iter().enumerate().any(|(device, free)| *free > free_before(device))
    }

    fn devices(&self) -> &[Quantity] {
        self.gpus.as_ref().map_or(&[], |gpus| &gpus.free)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Capacity {
    pub total: Available,
    pub free: Available,
    pub labels: Labels,
    pub draining: bool,
    /// Why it takes no work, if it has said.
    pub fault: String,
}

impl Capacity {
    pub fn available(&self, basis: Basis) -> &Available {
        if basis == Basis::Free { &self.free } else { &self.total }
    }

    /// Whether it takes no work until somebody acts, so that nothing can be planned on it.
    pub fn is_set_aside(&self) -> bool {
        self.draining || !self.fault.is_empty()
    }

    pub fn takes_work(&self) -> bool {
        !self.draining && self.free.slots > 0
    }

    pub fn has_free_gpu(&self) -> bool {
        self.free.resources.get(GPU) > Quantity::ZERO
    }

    pub fn fits_now(&self, demand: &Demand) -> bool {
        !self.draining && self.free.fits(&demand.resources) && demand.selector.matches(&self.labels)
    }
}
