//! Runtime environments' packages in the KV. Jobs, detached actors and pins hold them, and the last to let go
//! deletes them.

use std::collections::{BTreeMap, BTreeSet};

use muster_common::Time;
use muster_gcs::budget::{Budget, Full, MIB};
use muster_gcs::machine::{Alarms, Writes};
use muster_gcs::store::kv::Match;
use muster_gcs::store::{Contents, KV};
use muster_proto::ray::RuntimeEnvInfo;

use super::step::{Effect, ITEMS_PER_TURN, Turn};
use super::tables::PINS;

/// Packages under any other scheme are not the GCS's to delete.
const SCHEME: &str = "gcs://";

pub struct Packages {
    holders: BTreeMap<String, usize>,
    /// When each pinned package's last pin expires. It is no `Table`, whose keys are ids.
    pins: BTreeMap<String, Time>,
    pins_budget: Budget,
    expiries: Alarms<String>,
    /// Pins that have changed since the last flush.
    dirty: BTreeSet<String>,
}

pub fn uris_of(environment: Option<&RuntimeEnvInfo>) -> Vec<String> {
    let uris = environment.and_then(|environment| environment.uris.as_ref()).into_iter();
    let all = uris.flat_map(|uris| uris.py_modules_uris.iter().chain([&uris.working_dir_uri]));
    all.filter(|uri| uri.starts_with(SCHEME)).cloned().collect()
}

impl Packages {
    pub fn new() -> Self {
        Self {
            holders: BTreeMap::new(),
            pins: BTreeMap::new(),
            pins_budget: Budget::new("ray_pins", 100_000, 32 * MIB),
            expiries: Alarms::default(),
            dirty: BTreeSet::new(),
        }
    }

    pub fn pins_budget(&self) -> Budget {
        self.pins_budget
    }

    pub fn hold(&mut self, uris: impl IntoIterator<Item = String>) {
        for uri in uris {
            *self.holders.entry(uri).or_default() += 1;
        }
    }

    pub fn release(&mut self, uris: impl IntoIterator<Item = String>, turn: &mut Turn) {
        for uri in uris {
            let holders = self.holders.get_mut(&uri).expect("it was held");
            *holders -= 1;
            if *holders == 0 {
                self.holders.remove(&uri);
                // It leaves the store in one batch with its last holder, so no crash can leave it there unheld.
                turn.delete(KV, &uri);
                turn.emit(Effect::DeleteKeys { namespace: "", key: uri, matching: Match::Exact });
            }
        }
    }

    pub fn pin(&mut self, uri: String, until: Time) -> Result<(), Full> {
        let earlier = self.pins.get(&uri).copied();
        if !uri.starts_with(SCHEME) || earlier >= Some(until) {
            return Ok(());
        }
        if earlier.is_none() {
            self.pins_budget.check_fits(uri.len())?;
        }
        self.dirty.insert(uri.clone());
        self.set_pin(uri, until);
        Ok(())
    }

    pub fn load(&mut self, contents: &mut Contents) {
        for (uri, until_ms) in contents.take(PINS) {
            let until = Time::from_unix_ms(String::from_utf8_lossy(&until_ms).parse().unwrap_or_default());
            self.set_pin(String::from_utf8_lossy(&uri).into_owned(), until);
        }
    }

    pub fn next_time(&self) -> Time {
        self.expiries.next_time()
    }

    pub fn on_time(&mut self, turn: &mut Turn) {
        for _ in 0..ITEMS_PER_TURN {
            let Some(uri) = self.expiries.pop_due(turn.now) else { break };
            self.pins.remove(&uri);
            self.pins_budget.remove(uri.len());
            self.dirty.insert(uri.clone());
            self.release([uri], turn);
        }
    }

    pub fn on_clock_step(&mut self) {
        self.dirty.extend(self.pins.keys().cloned());
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        for uri in std::mem::take(&mut self.dirty) {
            match self.pins.get(&uri) {
                Some(until) => writes.put(PINS, &uri, || until.unix_ms().to_string()),
                None => writes.delete(PINS, &uri),
            }
        }
    }

    fn set_pin(&mut self, uri: String, until: Time) {
        match self.pins.insert(uri.clone(), until) {
            Some(earlier) => self.expiries.cancel(earlier, uri.clone()),
            None => {
                self.pins_budget.add(uri.len());
                self.hold([uri.clone()]);
            }
        }
        self.expiries.set(until, uri);
    }
}
