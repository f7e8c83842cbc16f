//! Nodes and devices on which an array's tasks fail at once, while they do well elsewhere.
//!
//! Such a site would eat the whole array, since it is always free. So it is barred after a few failures, on the evidence
//! that other tasks still run or have succeeded, and until a task succeeds there it gets one at a time.
//!
//! An array that runs one task at a time has no such evidence, so until a task succeeds it tries a few other sites.
//!
//! The fault may be the tasks', though. If the evidence goes, because the other sites fail too, every site is let off. And
//! once later tasks have succeeded elsewhere, a barred site is probed with another. A bar holds for one array alone.

use std::collections::BTreeMap;

use muster_proto::v1::Avoided;

use crate::runs::run::Place;

const FEWEST_STRIKES: u32 = 3;
/// In an array of which some tasks fail anyway, it takes a streak that is this unlikely.
const CHANCE: f64 = 1e-4;
/// For each probe, how many batches that began after the bar must have succeeded.
const PROBE_AFTER: [u32; 2] = [1, 8];
/// A site that has gone on failing without being barred is like the others, and gets whole batches again.
const STRIKES_TO_GIVE_UP: u32 = 32;
const MAX_EXPLORED: usize = 8;
/// Sites beyond this many are trusted.
const MAX_SITES: usize = 16_384;
/// Leaves room for nodes that are avoided for what they lack.
const MAX_BARRED: usize = 128;

/// A node's name, and the devices if the tasks have any.
type Site = (String, Vec<u32>);

#[derive(Default)]
pub struct BlackHoles {
    /// Of each site that has had a result: how many batches in a row have done nothing but fail at once.
    strikes: BTreeMap<Site, u32>,
    barred: BTreeMap<Site, Bar>,
    /// Of the sites that have been probed, how often.
    probes: BTreeMap<Site, usize>,
    /// Batches with a success, and those without on sites that have had one since.
    successes: u32,
    excused: u32,
    /// Every site has been let off, and no task has succeeded since.
    fails_everywhere: bool,
}

/// What a result does to the bars.
#[derive(PartialEq)]
pub enum Outcome {
    Unchanged,
    Changed,
    /// A site is barred on no evidence. That must be given up unless another has room.
    Exploring,
}

struct Bar {
    since_ms: u64,
    later_successes: u32,
}

impl BlackHoles {
    pub fn restore(avoided: &[Avoided]) -> Self {
        let sites = || avoided.iter().filter(|it| it.is_black_hole).map(|it| (it.node_name.clone(), it.gpus.clone()));
        let barred = sites().map(|site| (site, Bar { since_ms: 0, later_successes: 0 })).collect();
        Self { barred, strikes: sites().map(|site| (site, FEWEST_STRIKES)).collect(), ..Self::default() }
    }

    /// Whether it gets more than one task at a time.
    pub fn trusts(&self, place: &Place) -> bool {
        self.strikes
            .get(&site_of(place))
            .map_or(self.strikes.len() >= MAX_SITES, |it| !(1..STRIKES_TO_GIVE_UP).contains(it))
    }

    /// Whether its latest tasks have failed at once, so that a retry is better made elsewhere.
    pub fn suspects(&self, place: &Place) -> bool {
        self.strikes.get(&site_of(place)).is_some_and(|strikes| *strikes > 0)
    }

    /// For a batch in which a task has succeeded.
    pub fn on_success(&mut self, place: &Place, began_ms: u64) -> Outcome {
        let (site, barred_before) = (site_of(place), self.barred.len());
        self.barred.remove(&site);
        self.probes.remove(&site);
        self.excused = self.excused.saturating_add(self.set_strikes(site, |_| 0));
        (self.successes, self.fails_everywhere) = (self.successes.saturating_add(1), false);
        self.barred.retain(|site, bar| {
            bar.later_successes += u32::from(began_ms > bar.since_ms);
            let probes = self.probes.entry(site.clone()).or_default();
            let is_probed = PROBE_AFTER.get(*probes).is_some_and(|enough| bar.later_successes >= *enough);
            *probes += usize::from(is_probed);
            !is_probed
        });
        if self.barred.len() == barred_before { Outcome::Unchanged } else { Outcome::Changed }
    }

    /// For a batch whose tasks have all failed at once. `others` are the array's other batches.
    pub fn on_failure<'a>(&mut self, place: &Place, others: impl Iterator<Item = &'a Place>, now_ms: u64) -> Outcome {
        let (site, mut others) = (site_of(place), others.peekable());
        let strikes = 1 + self.set_strikes(site.clone(), |strikes| strikes.saturating_add(1));
        let rate = f64::from(self.excused) / f64::from(self.excused.saturating_add(self.successes).max(1));
        let is_alone = others.peek().is_none() && !self.has_sound_site();
        let is_telling = strikes >= FEWEST_STRIKES && rate.powf(strikes.into()) <= CHANCE;
        if !(is_telling || is_alone) || self.fails_everywhere || self.barred.contains_key(&site) {
            return Outcome::Unchanged;
        }
        let outcome = match is_alone {
            true if self.barred.len() < MAX_EXPLORED => Outcome::Exploring,
            _ if !self.has_sound_site() && others.all(|other| self.suspects(other)) => return self.give_up(),
            _ if self.barred.len() < MAX_BARRED => Outcome::Changed,
            _ => return Outcome::Unchanged,
        };
        self.barred.insert(site, Bar { since_ms: now_ms, later_successes: 0 });
        outcome
    }

    /// Takes the fault to be the tasks' own.
    pub fn give_up(&mut self) -> Outcome {
        self.fails_everywhere = true;
        if self.let_all_off() { Outcome::Changed } else { Outcome::Unchanged }
    }

    /// Returns whether any was barred.
    pub fn let_all_off(&mut self) -> bool {
        !std::mem::take(&mut self.barred).is_empty()
    }

    /// Whether some site is known to be good.
    pub fn has_sound_site(&self) -> bool {
        self.strikes.values().any(|strikes| *strikes == 0)
    }

    pub fn describe(&self) -> impl Iterator<Item = Avoided> {
        self.barred.keys().cloned().map(|(node_name, gpus)| Avoided {
            node_name,
            gpus,
            cause: "its tasks failed at once there".into(),
            is_black_hole: true,
        })
    }

    /// Returns those that it had.
    fn set_strikes(&mut self, site: Site, change: impl FnOnce(u32) -> u32) -> u32 {
        let before = self.strikes.get(&site).copied();
        if before.is_some() || self.strikes.len() < MAX_SITES {
            self.strikes.insert(site, change(before.unwrap_or(0)));
        }
        before.unwrap_or(0)
    }
}

fn site_of(place: &Place) -> Site {
    (place.node_name.clone(), place.gpus.clone())
}
