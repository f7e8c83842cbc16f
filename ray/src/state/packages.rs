//! Runtime environments' packages in the KV. Jobs, detached actors and pins hold them, and the last to let go
//! deletes them.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::Time;
use muster_gcs::machine::{Budget, Full, MIB};
use muster_gcs::store::Contents;
use muster_gcs::store::kv::Match;
use muster_proto::ray::RuntimeEnvInfo;

use super::{Alarm, Effect, PINS, State, Turn};

/// Packages under any other scheme are not the GCS's to delete.
const SCHEME: &str = "gcs://";

pub(super) struct Packages {
    holders: BTreeMap<String, usize>,
    /// When each pinned package's last pin expires.
    pins: BTreeMap<String, Time>,
    pub pins_budget: Budget,
}

pub(super) fn uris_of(environment: Option<&RuntimeEnvInfo>) -> Vec<String> {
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
        }
    }

    pub fn hold(&mut self, uris: &[String]) {
        uris.iter().for_each(|uri| *self.holders.entry(uri.clone()).or_default() += 1);
    }

    pub fn release(&mut self, uris: &[String], turn: &mut Turn) {
        for uri in uris {
            let holders = self.holders.get_mut(uri).expect("it was held");
            *holders -= 1;
            if *holders == 0 {
                self.holders.remove(uri);
                turn.emit(Effect::DeleteKeys { namespace: "", key: uri.clone(), matching: Match::Exact });
            }
        }
    }
}

impl State {
    pub fn pin(&mut self, uri: String, duration: Duration, turn: &mut Turn) -> Result<(), Full> {
        let until = turn.now + duration;
        let earlier = self.packages.pins.get(&uri).copied();
        if !uri.starts_with(SCHEME) || earlier >= Some(until) {
            return Ok(());
        }
        match earlier {
            Some(earlier) => self.alarms.cancel(earlier, Alarm::Unpin(uri.clone())),
            None => {
                self.packages.pins_budget.check_fits(uri.len())?;
                self.packages.pins_budget.add(uri.len());
                self.packages.hold(std::slice::from_ref(&uri));
            }
        }
        turn.put(PINS, &uri, || until.unix_ms().to_string());
        self.alarms.set(until, Alarm::Unpin(uri.clone()));
        self.packages.pins.insert(uri, until);
        Ok(())
    }

    pub(super) fn unpin(&mut self, uri: &String, turn: &mut Turn) {
        self.packages.pins.remove(uri);
        self.packages.pins_budget.remove(uri.len());
        turn.delete(PINS, uri);
        self.packages.release(std::slice::from_ref(uri), turn);
    }

    pub(super) fn restore_pins(&mut self, contents: &mut Contents, turn: &mut Turn) {
        for (uri, until) in contents.take(PINS) {
            let until = Time::from_unix_ms(String::from_utf8_lossy(&until).parse().unwrap_or_default());
            // They all fitted before.
            let _ = self.pin(String::from_utf8_lossy(&uri).into_owned(), until - turn.now, turn);
        }
    }
}
