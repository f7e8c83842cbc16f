//! Sealing secrets on their way to Redis.

use std::borrow::Cow;

use super::mirror::Mirror;
use crate::store::{Format, META, RUN_ENV, Seal, Write};

pub struct Sealing {
    seal: Option<Seal>,
    /// Redis holds no secret in clear, as it did in format 2, or may after an import.
    is_complete: bool,
}

impl Sealing {
    pub fn new(seal: Option<Seal>) -> Self {
        Self { seal, is_complete: false }
    }

    /// What to commit in place of `writes`. The first batch in format 3 also seals what is stored already.
    pub fn batch_for<'a>(&self, writes: &'a [Write], stored: &Mirror) -> Cow<'a, [Write]> {
        let Some(seal) = &self.seal else { return writes.into() };
        let earlier = match self.is_complete {
            true if writes.iter().any(Seal::is_needed_by) => Vec::new(),
            false if allows_seals(stored.rows(META).chain(writes.iter().cloned())) => {
                stored.rows(META).chain(stored.rows(RUN_ENV)).filter(Seal::is_needed_by).collect()
            }
            _ => return writes.into(),
        };
        earlier.into_iter().chain(writes.iter().cloned()).map(|write| seal.apply(write)).collect()
    }

    pub fn on_committed(&mut self, stored: &Mirror) {
        self.is_complete = self.is_complete || allows_seals(stored.rows(META));
    }
}

fn allows_seals(mut rows: impl Iterator<Item = Write>) -> bool {
    rows.any(|row| Format::set_by(&row).is_ok_and(|format| format >= Some(Format::V3)))
}
