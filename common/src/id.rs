//! Fixed-length ids, which read as hex.

use std::ops::RangeInclusive;

use bytes::Bytes;
use ring::rand::{SecureRandom, SystemRandom};

use crate::{Invalid, require};

/// `KIND` keeps ids of the same length from being mixed up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id<const LEN: usize, const KIND: char>(pub [u8; LEN]);

pub type NodeId = Id<28, 'n'>;
pub type NodeSecret = Id<16, 's'>;
pub type RunId = Id<8, 'r'>;

impl<const LEN: usize, const KIND: char> Id<LEN, KIND> {
    /// Ray's way of saying "none".
    pub const NIL: Self = Self([0xff; LEN]);

    /// The first in order, as [`Id::NIL`] is the last.
    pub const MIN: Self = Self([0; LEN]);

    pub fn random() -> Self {
        let mut bytes = [0; LEN];
        SystemRandom::new().fill(&mut bytes).expect("the kernel supplies randomness");
        Self(bytes)
    }

    /// A repeatable id, for state machines and tests.
    pub fn drawn_from(rng: &mut fastrand::Rng) -> Self {
        let mut bytes = [0; LEN];
        rng.fill(&mut bytes);
        Self(bytes)
    }

    /// Refuses the wrong length, and nil.
    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        let wrong_length = |_| Invalid(format!("expected an id of {LEN} bytes, not {}", bytes.len()));
        let id = Self(bytes.try_into().map_err(wrong_length)?);
        require!(id != Self::NIL, "expected an id, not nil");
        Ok(id)
    }

    pub fn from_hex(text: &str) -> Result<Self, Invalid> {
        Self::parse(&hex::decode(text).map_err(|_| Invalid(format!("expected an id of {} hex digits", 2 * LEN)))?)
    }

    /// Every id whose hex starts with `prefix`; `None` if none can.
    pub fn starting_with(prefix: &str) -> Option<RangeInclusive<Self>> {
        let padded = |digit: &str| {
            let digits = prefix.to_owned() + &digit.repeat((2 * LEN).checked_sub(prefix.len())?);
            Some(Self(hex::decode(digits).ok()?.try_into().ok()?))
        };
        (!prefix.is_empty()).then_some(padded("0")?..=padded("f")?)
    }

    pub fn bytes(&self) -> Bytes {
        Bytes::copy_from_slice(&self.0)
    }
}

impl NodeId {
    /// Only whoever has the secret can speak for the node.
    pub fn of_secret(secret: &[u8]) -> Self {
        Self(*ring::digest::digest(&ring::digest::SHA256, secret).as_ref().first_chunk().expect("it has 32 bytes"))
    }
}

impl<const LEN: usize, const KIND: char> AsRef<[u8]> for Id<LEN, KIND> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Honours a precision: `{id:.8}` is the short form.
impl<const LEN: usize, const KIND: char> std::fmt::Display for Id<LEN, KIND> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut digits = [[0; 2]; LEN];
        hex::encode_to_slice(self.0, digits.as_flattened_mut()).expect("there are two digits for each byte");
        f.pad(str::from_utf8(digits.as_flattened()).expect("digits are ASCII"))
    }
}

impl<const LEN: usize, const KIND: char> std::fmt::Debug for Id<LEN, KIND> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:.8}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_of_any_length_or_case_covers_its_ids() {
        let id = RunId::from_hex("abc4000000000001").unwrap();
        for prefix in ["a", "ABC", "abc4000000000001"] {
            assert!(RunId::starting_with(prefix).unwrap().contains(&id));
        }
        assert!(!RunId::starting_with("abd").unwrap().contains(&id));
        for impossible in ["", "xyz", "é", "abc40000000000010"] {
            assert_eq!(RunId::starting_with(impossible), None);
        }
    }
}
