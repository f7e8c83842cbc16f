//! The three resources by which owners are counted and limited.

use std::ops::{Add, AddAssign, Mul, Sub};

use muster_common::Resources;
use muster_common::resources::{CPU, GPU, MEMORY};

/// Of [`Amounts::NAMES`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Amounts(pub [f64; 3]);

impl Amounts {
    pub const NAMES: [&str; 3] = [CPU, MEMORY, GPU];
    /// Sums of fractions leave less than this.
    pub const CRUMB: f64 = 1e-6;

    pub fn of(resources: &Resources) -> Self {
        Self(Self::NAMES.map(|name| resources.get(name).as_f64()))
    }

    /// A list that is missing reads as nothing.
    pub fn restore(list: Vec<f64>) -> Self {
        Self(list.try_into().unwrap_or_default())
    }

    /// Of the resource of which it is the largest part.
    pub fn share_of(self, whole: Self) -> f64 {
        self.0
            .into_iter()
            .zip(whole.0)
            .filter(|(_, whole)| *whole > 0.0)
            .map(|(part, whole)| part / whole)
            .fold(0.0, f64::max)
    }
}

impl Add for Amounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|kind| self.0[kind] + other.0[kind]))
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Amounts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl Mul<f64> for Amounts {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0.map(|amount| amount * factor))
    }
}
