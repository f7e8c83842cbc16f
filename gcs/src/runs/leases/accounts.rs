//! What each owner's leases hold and have held, which `muster usage` shows, and by which owners take turns and are limited.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Context;
use imbl::OrdMap;
use muster_common::{Resources, Time};
use muster_proto::store::AccountRecord;
use muster_proto::v1::{Goal, OwnerUsage, ResourceUse};
use prost::Message;

use super::amounts::Amounts;
use super::days::{DAYS, Day, Tally};
use super::lease::Lease;
use crate::machine::Writes;
use crate::runs::effect::Turn;
use crate::runs::run::Owner;
use crate::store::{self, Contents, Format};

const ACCOUNTS: store::Table = "MUSTER_ACCOUNT";
/// Beyond this, the one that has been idle for longest is forgotten.
const MAX_ACCOUNTS: usize = 10_000;
const STORED_WITHIN: Duration = Duration::from_secs(1);
/// What is held counts as if it had been for this long already. Otherwise one owner would get all that is free at once.
const HEAD_START: Duration = Duration::from_mins(1);

/// How much of what was so this long `ago` still counts.
pub fn decay(ago: Duration, half_life: Duration) -> f64 {
    (-ago.div_duration_f64(half_life)).exp2()
}

/// What counts against an owner's limit.
#[derive(Clone, Copy, Default)]
pub struct Holding {
    /// By leases that are not preemptible, stranded ones included.
    pub firm: Amounts,
    /// By preemptible leases that are not being stopped.
    pub preemptible: Amounts,
}

#[derive(Clone, Copy, Default)]
struct Account {
    /// On live nodes, as `held` is.
    leases: usize,
    stranded: usize,
    held: Amounts,
    holding: Holding,
    as_of: Time,
    /// What it has held since then. It differs from `held` only within a turn.
    rate: Amounts,
    /// Until then.
    total: Tally,
    /// Likewise, of that day alone.
    day: Tally,
    /// The moving average of what it held, until then.
    recent: Amounts,
}

impl Account {
    fn at(&self, now: Time, half_life: Duration) -> Self {
        let mut total = self.total;
        total.granted += self.rate * (now - self.as_of).as_secs_f64();
        let day = self.days_until(now).next_back().map_or(self.day, |(_, tally)| tally);
        Self { as_of: now.max(self.as_of), total, day, recent: self.recent_at(now, half_life), ..*self }
    }

    fn recent_at(&self, now: Time, half_life: Duration) -> Amounts {
        self.rate + (self.recent - self.rate) * decay(now - self.as_of, half_life)
    }

    /// Those that are not in the cold table yet.
    fn days_until(&self, now: Time) -> impl DoubleEndedIterator<Item = (Day, Tally)> + use<> {
        let (account, first) = (*self, Day::of(self.as_of));
        (first.max(Day::oldest_kept(now)).0..=Day::of(now).0).map(Day).map(move |day| {
            let mut tally = if day == first { account.day } else { Tally::default() };
            tally.granted += account.rate * day.overlap(account.as_of, now).as_secs_f64();
            (day, tally)
        })
    }
}

/// For readers. A copy takes constant time.
#[derive(Clone)]
pub struct Usage {
    accounts: OrdMap<Owner, Account>,
    /// What the live nodes offered when they joined.
    fleet: Amounts,
    /// How long it takes for past use to count half as much.
    half_life: Duration,
}

impl Usage {
    /// The part of the fleet that the owner has lately had.
    pub fn share(&self, owner: &str, now: Time) -> f64 {
        let Some(account) = self.accounts.get(owner) else { return 0.0 };
        let weight_of_held = 1.0 - decay(HEAD_START, self.half_life);
        (account.recent_at(now, self.half_life) + account.held * weight_of_held).share_of(self.fleet)
    }

    pub fn holding(&self, owner: &str) -> Holding {
        self.accounts.get(owner).map(|account| account.holding).unwrap_or_default()
    }

    /// As a part of the fleet.
    pub fn size_of(&self, resources: &Resources) -> f64 {
        Amounts::of(resources).share_of(self.fleet)
    }

    /// Of all time.
    pub fn describe(&self, now: Time) -> Vec<OwnerUsage> {
        let describe =
            |(owner, account): (&Owner, &Account)| self.row(owner, account.at(now, self.half_life).total, now);
        self.accounts.iter().map(describe).collect()
    }

    /// `stored` has the rows of the cold table for these `days`. It may be newer than this.
    pub fn describe_days(
        &self,
        days: RangeInclusive<Day>,
        stored: impl Iterator<Item = (Day, Owner, Tally)>,
        now: Time,
    ) -> Vec<OwnerUsage> {
        let is_over =
            |(day, owner, _): &(Day, Owner, _)| self.accounts.get(owner).is_none_or(|it| *day < Day::of(it.as_of));
        let open = self.accounts.iter().flat_map(|(owner, account)| {
            let until = if account.rate == Amounts::default() { account.as_of } else { now };
            account.days_until(until).map(|(day, tally)| (day, owner.clone(), tally))
        });
        let mut sums = BTreeMap::<Owner, Tally>::new();
        for (_, owner, tally) in stored.filter(is_over).chain(open).filter(|(day, ..)| days.contains(day)) {
            sums.entry(owner).or_default().add(tally);
        }
        sums.iter()
            .filter(|(_, sum)| **sum != Tally::default())
            .map(|(owner, sum)| self.row(owner, *sum, now))
            .collect()
    }

    fn row(&self, owner: &str, tally: Tally, now: Time) -> OwnerUsage {
        let held = self.accounts.get(owner).map(|account| account.held).unwrap_or_default();
        OwnerUsage {
            held: Amounts::NAMES
                .map(String::from)
                .into_iter()
                .zip(held.0)
                .filter(|(_, it)| *it > Amounts::CRUMB)
                .collect(),
            recent_share: self.share(owner, now).min(1.0),
            ..tally.describe(owner)
        }
    }
}

pub struct Accounts {
    usage: Usage,
    /// How many preemptible leases there are at each priority.
    preemptible: BTreeMap<i32, isize>,
    /// In this turn, each with what its commands that have ended in it have used.
    changed: BTreeMap<Owner, Amounts>,
    unstored: BTreeSet<Owner>,
    /// When those are stored.
    due_at: Option<Time>,
}

impl Accounts {
    pub fn new(half_life: Duration) -> Self {
        let (accounts, fleet, preemptible, changed, unstored) = Default::default();
        Self { usage: Usage { accounts, fleet, half_life }, preemptible, changed, unstored, due_at: None }
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    pub fn lowest_preemptible_priority(&self) -> Option<i32> {
        self.preemptible.keys().next().copied()
    }

    /// When a turn is next needed, for [`Accounts::settle`].
    pub fn next_time(&self) -> Time {
        self.due_at.unwrap_or(Time::NEVER)
    }

    /// Those whose leases have changed in this turn.
    pub fn changed(&self) -> impl Iterator<Item = &Owner> {
        self.changed.keys()
    }

    pub fn on_node_joined(&mut self, offered: &Resources) {
        self.usage.fleet += Amounts::of(offered);
    }

    pub fn on_node_left(&mut self, offered: &Resources) {
        self.usage.fleet += Amounts::of(offered) * -1.0;
    }

    /// Counts a lease on a live node in, with 1, or out, with -1.
    pub fn count(&mut self, lease: &Lease, sign: isize) {
        let (lane, amounts) = (&lease.shape.lane, Amounts::of(&lease.shape.demand.resources) * sign as f64);
        if lane.is_preemptible {
            let count = self.preemptible.remove(&lane.priority).unwrap_or(0) + sign;
            self.preemptible.extend((count > 0).then_some((lane.priority, count)));
        }
        let account = self.change(&lane.owner);
        account.leases = account.leases.strict_add_signed(sign);
        account.held = if account.leases == 0 { Amounts::default() } else { account.held + amounts };
        if !lane.is_preemptible {
            account.holding.firm += amounts;
        } else if lease.goal != Goal::Stop {
            account.holding.preemptible += amounts;
        }
    }

    /// Likewise for a stranded one. It may come back, so its owner cannot have its like a second time.
    pub fn count_stranded(&mut self, lease: &Lease, sign: isize) {
        if !lease.shape.lane.is_preemptible {
            let account = self.change(&lease.shape.lane.owner);
            account.stranded = account.stranded.strict_add_signed(sign);
            account.holding.firm += Amounts::of(&lease.shape.demand.resources) * sign as f64;
        }
    }

    pub fn on_command_ended(&mut self, owner: &Owner, used: ResourceUse, run_time: Duration) {
        let memory = used.peak_memory as f64 * run_time.as_secs_f64();
        self.change(owner);
        *self.changed.entry(owner.clone()).or_default() +=
            Amounts([used.cpu_seconds(), memory, used.gpu_busy_ms as f64 / 1e3]);
    }

    /// Commands went on while no GCS ran, so that time counts, unless the store is a backup of any age.
    pub fn load(&mut self, contents: &mut Contents, is_backup: bool, now: Time) -> anyhow::Result<()> {
        for (owner, row) in contents.take(ACCOUNTS) {
            let record = AccountRecord::decode(row).context("a stored account is damaged")?;
            let [rate, granted, recent, used] =
                [record.held, record.total, record.recent, record.used].map(Amounts::restore);
            *self.change(&String::from_utf8_lossy(&owner).into()) = Account {
                as_of: Time::from_unix_ms(record.as_of_ms).min(now),
                rate: if is_backup { Amounts::default() } else { rate },
                total: Tally { granted, used },
                day: Tally::restore(record.day.unwrap_or_default()),
                recent,
                ..Account::default()
            };
        }
        Ok(())
    }

    /// A busy owner's account changes with every lease, so it is stored a little later, or when the last lease ends.
    pub fn settle(&mut self, turn: &mut Turn) {
        let (now, mut has_fallen_idle) = (turn.now, false);
        for (owner, used) in std::mem::take(&mut self.changed) {
            let account = self.usage.accounts.get_mut(&owner).expect("it was changed");
            let is_news = account.rate != account.held || used != Amounts::default();
            if Day::of(account.as_of) < Day::of(now) {
                store_days(&owner, account.days_until(now).rev().skip(1), turn);
            }
            *account = Account { rate: account.held, ..account.at(now, self.usage.half_life) };
            account.total.used += used;
            account.day.used += used;
            if is_news {
                has_fallen_idle |= account.leases == 0;
                self.unstored.insert(owner);
                self.due_at.get_or_insert(now + STORED_WITHIN);
            }
        }
        if self.due_at.take_if(|due_at| *due_at <= now || (has_fallen_idle && !turn.writes.is_empty())).is_some() {
            self.store(&mut turn.writes);
            self.forget_the_idlest(turn);
        }
    }

    /// `owners` has the owner of each lease on a live node.
    pub fn check_invariants<'a>(&self, owners: impl Iterator<Item = &'a Owner>) {
        let mut expected = Vec::from_iter(owners);
        expected.sort();
        let counted =
            self.usage.accounts.iter().flat_map(|(owner, account)| std::iter::repeat_n(owner, account.leases));
        assert!(counted.eq(expected));
        for Account { holding, .. } in self.usage.accounts.values().filter(|it| it.leases + it.stranded == 0) {
            assert!((holding.firm + holding.preemptible).0.iter().all(|left| left.abs() < Amounts::CRUMB));
        }
    }

    fn store(&mut self, writes: &mut Writes) {
        for owner in std::mem::take(&mut self.unstored) {
            let Account { as_of, rate, total, day, recent, .. } = self.usage.accounts[&owner];
            let record = || AccountRecord {
                as_of_ms: as_of.unix_ms(),
                held: rate.0.into(),
                total: total.granted.0.into(),
                used: total.used.0.into(),
                recent: recent.0.into(),
                day: Some(day.record()),
            };
            writes.put(ACCOUNTS, owner.as_bytes(), || record().encode_to_vec());
        }
    }

    fn forget_the_idlest(&mut self, turn: &mut Turn) {
        let accounts = &mut self.usage.accounts;
        while accounts.len() > MAX_ACCOUNTS
            && let Some((owner, account)) =
                accounts.iter().filter(|(_, it)| it.leases + it.stranded == 0).min_by_key(|(_, it)| it.as_of)
        {
            store_days(owner, account.days_until(account.as_of), turn);
            turn.delete(ACCOUNTS, owner.as_bytes());
            accounts.remove(&owner.clone());
        }
    }

    fn change(&mut self, owner: &Owner) -> &mut Account {
        self.changed.entry(owner.clone()).or_default();
        self.usage.accounts.entry(owner.clone()).or_default()
    }
}

fn store_days(owner: &str, days: impl Iterator<Item = (Day, Tally)>, turn: &mut Turn) {
    if turn.format >= Format::V3 {
        for (day, tally) in days.filter(|(_, tally)| *tally != Tally::default()) {
            turn.put(DAYS, day.key(owner), || tally.record().encode_to_vec());
        }
    }
}
