//! GPU shares, kept per device: 0.4 free on each of two devices does not fit 0.8.

use itertools::Itertools;

use crate::{Invalid, Quantity, require};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpus {
    /// The free share of each device, by index.
    pub free: Vec<Quantity>,
    /// How many of the devices, at the end, are MIG slices. A process can use only one, so they are granted singly.
    pub slices: usize,
    /// By index, a number that the devices which NVLink joins share, or 0. It may be empty.
    pub islands: Vec<u32>,
}

impl Gpus {
    pub const MAX_DEVICES: usize = 1024;

    pub fn idle(devices: usize, slices: usize) -> Self {
        Self { free: vec![Quantity::ONE; devices], slices, islands: Vec::new() }
    }

    pub fn check_demand(demand: Quantity) -> Result<(), Invalid> {
        require!(
            demand < Quantity::ONE || demand.is_whole(),
            "{demand} GPUs cannot be granted: ask for a whole number, or for a share of one device"
        );
        Ok(())
    }

    /// The devices that `demand` would get. A share goes to the fullest device that fits it, to keep whole ones whole.
    /// Whole ones come from the fullest island that has enough, or else from the emptiest. Those in `shunned` come last.
    pub fn choose(&self, demand: Quantity, shunned: &[u32]) -> Option<Vec<u32>> {
        let (count, share) = split(demand);
        let mut devices: Vec<_> = self.eligible(count).iter().zip(0..).filter(|(free, _)| **free >= share).collect();
        let island = |index: u32| self.islands.get(index as usize).copied().filter(|island| *island > 0);
        let linked = devices.iter().filter_map(|(_, index)| island(*index)).counts();
        devices.sort_by_key(|(free, index)| {
            let size = island(*index).map_or(1, |island| linked[&island]);
            let fit = if size >= count { (false, size) } else { (true, count - size) };
            (shunned.contains(index), **free, fit, island(*index), *index)
        });
        Some(devices.get(..count)?.iter().map(|(_, index)| *index).collect())
    }

    /// How many times `demand` fits.
    pub fn copies_of(&self, demand: Quantity) -> u64 {
        let (count, share) = split(demand);
        if count == 0 {
            return u64::MAX;
        }
        self.eligible(count).iter().map(|free| free.copies_of(share)).sum::<u64>() / count as u64
    }

    /// The largest demand that fits.
    pub fn largest_grant(&self) -> Quantity {
        let whole = self.eligible(2).iter().filter(|free| **free == Quantity::ONE).count();
        self.free.iter().copied().fold(Quantity::whole(whole as u64), Quantity::max)
    }

    /// Whether `devices` are distinct, have enough free, and are as many as `demand` needs.
    pub fn can_give(&self, demand: Quantity, devices: &[u32]) -> bool {
        let (count, share) = split(demand);
        let has_enough = |device: &u32| self.eligible(count).get(*device as usize).is_some_and(|free| *free >= share);
        devices.len() == count && devices.is_sorted_by(|a, b| a < b) && devices.iter().all(has_enough)
    }

    pub fn take(&mut self, demand: Quantity, devices: &[u32]) {
        self.update(devices, |free| free - split(demand).1);
    }

    pub fn give_back(&mut self, demand: Quantity, devices: &[u32]) {
        self.update(devices, |free| free + split(demand).1);
    }

    /// Leaves nothing free of these devices. Returns how much that was.
    pub fn set_aside(&mut self, devices: impl IntoIterator<Item = u32>) -> Quantity {
        let taken = devices.into_iter().filter_map(|device| self.free.get_mut(device as usize).map(std::mem::take));
        taken.fold(Quantity::ZERO, |sum, free| sum + free)
    }

    /// The devices that may be among `count` that are granted together.
    fn eligible(&self, count: usize) -> &[Quantity] {
        if count > 1 { &self.free[..self.free.len().saturating_sub(self.slices)] } else { &self.free }
    }

    fn update(&mut self, devices: &[u32], change: impl Fn(Quantity) -> Quantity) {
        for device in devices {
            if let Some(free) = self.free.get_mut(*device as usize) {
                *free = change(*free);
            }
        }
    }
}

/// How many devices a demand needs, and how much of each.
fn split(demand: Quantity) -> (usize, Quantity) {
    (demand.as_f64().ceil() as usize, demand.min(Quantity::ONE))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpus(free: &[f64]) -> Gpus {
        Gpus { free: free.iter().copied().map(Quantity::nearest).collect(), ..Gpus::default() }
    }

    #[test]
    fn shares_of_two_devices_do_not_add_up() {
        assert_eq!(gpus(&[0.4, 0.4]).choose(Quantity::nearest(0.8), &[]), None);
        assert_eq!(gpus(&[0.4, 0.4]).copies_of(Quantity::nearest(0.2)), 4);
    }

    #[test]
    fn devices_that_are_linked_go_together_and_whole_islands_stay_whole() {
        let gpus = Gpus { islands: vec![1, 2, 1, 2, 1, 2, 0], ..gpus(&[1.0, 1.0, 1.0, 0.0, 1.0, 1.0, 1.0]) };
        let chosen = [1, 2, 3, 5].map(|count| gpus.choose(Quantity::whole(count), &[]).unwrap());
        assert_eq!(chosen, [&[6][..], &[1, 5], &[0, 2, 4], &[0, 2, 4, 1, 5]]);
    }

    #[test]
    fn slices_are_granted_singly() {
        let gpus = Gpus::idle(3, 2);
        assert_eq!([1, 2].map(|count| gpus.copies_of(Quantity::whole(count))), [3, 0]);
        assert!(!gpus.can_give(Quantity::whole(2), &[1, 2]) && gpus.can_give(Quantity::ONE, &[2]));
        assert_eq!(gpus.largest_grant(), Quantity::ONE);
    }

    #[test]
    fn a_share_spares_whole_devices_for_those_who_need_them() {
        let gpus = gpus(&[1.0, 0.5, 1.0]);
        assert_eq!(gpus.choose(Quantity::nearest(0.25), &[]), Some(vec![1]));
        assert_eq!(gpus.choose(Quantity::whole(2), &[]), Some(vec![0, 2]));
        assert_eq!(gpus.choose(Quantity::ZERO, &[]), Some(vec![]));
        assert!(!gpus.can_give(Quantity::whole(2), &[0, 0]));
    }
}
