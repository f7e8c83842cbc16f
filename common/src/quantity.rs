//! Amounts of a resource, in fixed point so that sums are exact.

use std::ops::{Add, Mul, Sub};
use std::str::FromStr;

use crate::{Invalid, require};

/// Ray's unit too, so both sides of a Ray cluster round alike.
const SCALE: i64 = 10_000;

/// 256 TiB when counting bytes.
const LARGEST: f64 = (1u64 << 48) as f64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(i64);

impl Quantity {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(SCALE);

    pub fn whole(count: u64) -> Self {
        Self::nearest(count as f64)
    }

    pub fn new(value: f64) -> Result<Self, Invalid> {
        require!(!value.is_nan(), "a quantity must be a number, not NaN");
        require!(value >= 0.0, "a quantity cannot be negative");
        require!(value <= LARGEST, "a quantity cannot exceed {LARGEST}");
        let quantity = Self::nearest(value);
        require!(value == 0.0 || quantity > Self::ZERO, "the smallest quantity is 0.0001");
        Ok(quantity)
    }

    /// For figures that must be taken as they come. Negatives and NaN become zero.
    pub fn nearest(value: f64) -> Self {
        let value = value.clamp(0.0, LARGEST);
        // Scaled in one piece, terabytes would pass the range in which a float is exact.
        Self(value as i64 * SCALE + (value.fract() * SCALE as f64).round() as i64)
    }

    pub fn as_f64(self) -> f64 {
        if self.is_whole() { (self.0 / SCALE) as f64 } else { self.0 as f64 / SCALE as f64 }
    }

    pub fn is_whole(self) -> bool {
        self.0 % SCALE == 0
    }

    /// How many whole times `part` fits.
    pub fn copies_of(self, part: Self) -> u64 {
        self.0.checked_div(part.0).map_or(u64::MAX, |times| times as u64)
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

/// Stops at zero.
impl Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self((self.0 - other.0).max(0))
    }
}

impl Mul<u32> for Quantity {
    type Output = Self;

    fn mul(self, count: u32) -> Self {
        Self(self.0.saturating_mul(count.into()))
    }
}

impl FromStr for Quantity {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::new(text.trim().parse().map_err(|_| Invalid("expected a number, such as 2 or 0.5".into()))?)
    }
}

impl std::fmt::Display for Quantity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.as_f64().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_tenths_taken_and_returned_leave_the_total() {
        let total = Quantity::whole(100_000);
        let tenth = Quantity::new(0.1).unwrap();
        let emptied = (0..999_999).fold(total, |left, _| left - tenth);
        assert_eq!(emptied, tenth);
        assert_eq!((0..999_999).fold(emptied, |left, _| left + tenth), total);
    }

    #[test]
    fn terabytes_and_fractions_survive_the_wire() {
        for value in [0.0001, 0.3, 2.5, 26_388_279_066_623.0] {
            assert_eq!(Quantity::new(value).unwrap().as_f64(), value);
        }
    }

    #[test]
    fn what_cannot_be_counted_is_refused() {
        for text in ["-1", "NaN", "inf", "1e30", "0.00001", "two", ""] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }
}
