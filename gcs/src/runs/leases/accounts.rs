//! What each owner's leases hold and have held, which `muster usage` shows and by which owners take turns.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context;
use imbl::OrdMap;
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_common::{Resources, Time};
use muster_proto::store::AccountRecord;
use muster_proto::v1::OwnerUsage;
use prost::Message;

use crate::machine::Writes;
use crate::runs::run::Owner;
use crate::store::{self, Contents};

const ACCOUNTS: store::Table = "MUSTER_ACCOUNT";
/// Beyond this, the one that has been idle for longest is forgotten.
const MAX_ACCOUNTS: usize = 10_000;
const STORED_WITHIN: Duration = Duration::from_secs(1);

/// How long it takes for past use to count half as much.
pub const HALF_LIFE: Duration = Duration::from_mins(15);
/// What is held counts as if it had been for a minute already. Otherwise one owner would get all that is free at once.
const WEIGHT_OF_HELD: f64 = 0.05;

/// Of CPUs, memory and GPUs.
type Amounts = [f64; 3];

fn amounts(resources: &Resources) -> Amounts {
    [CPU, MEMORY, GPU].map(|name| resources.get(name).as_f64())
}

/// How much of what was so at `then` still counts.
pub fn decay(then: Time, now: Time) -> f64 {
    (-(now - then).div_duration_f64(HALF_LIFE)).exp2()
}

#[derive(Clone, Copy, Default)]
struct Account {
    leases: usize,
    held: Amounts,
    as_of: Time,
    /// What it has held since then. It differs from `held` only within a turn.
    rate: Amounts,
    /// Each amount times the seconds for which it was held, until then.
    total: Amounts,
    /// The moving average of what it held, until then.
    recent: Amounts,
}

impl Account {
    fn at(&self, now: Time) -> Self {
        let (seconds, left) = ((now - self.as_of).as_secs_f64(), decay(self.as_of, now));
        Self {
            as_of: now.max(self.as_of),
            total: std::array::from_fn(|kind| self.total[kind] + self.rate[kind] * seconds),
            recent: std::array::from_fn(|kind| self.rate[kind] + (self.recent[kind] - self.rate[kind]) * left),
            ..*self
        }
    }

    /// Of the resource that it has had the most of.
    fn share(&self, fleet: Amounts) -> f64 {
        let share = |kind: usize| (self.recent[kind] + self.held[kind] * WEIGHT_OF_HELD) / fleet[kind];
        (0..fleet.len()).filter(|kind| fleet[*kind] > 0.0).map(share).fold(0.0, f64::max)
    }
}

/// For readers. A copy takes constant time.
#[derive(Clone, Default)]
pub struct Usage {
    accounts: OrdMap<Owner, Account>,
    /// What the live nodes offered when they joined.
    fleet: Amounts,
}

impl Usage {
    /// The part of the fleet that the owner has lately had.
    pub fn share(&self, owner: &str, now: Time) -> f64 {
        self.accounts.get(owner).map_or(0.0, |account| account.at(now).share(self.fleet))
    }

    pub fn describe(&self, now: Time) -> Vec<OwnerUsage> {
        let describe = |(owner, account): (&Owner, &Account)| {
            let account @ Account { total: [cpu_seconds, memory_byte_seconds, gpu_seconds], held, .. } =
                account.at(now);
            OwnerUsage {
                owner: owner.to_string(),
                cpu_seconds,
                memory_byte_seconds,
                gpu_seconds,
                held: [CPU, MEMORY, GPU].map(String::from).into_iter().zip(held).filter(|(_, it)| *it > 0.0).collect(),
                recent_share: account.share(self.fleet).min(1.0),
            }
        };
        self.accounts.iter().map(describe).collect()
    }
}

#[derive(Default)]
pub struct Accounts {
    usage: Usage,
    /// In this turn.
    changed: BTreeSet<Owner>,
    unstored: BTreeSet<Owner>,
    /// When those are stored.
    due_at: Option<Time>,
}

impl Accounts {
    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// When a turn is next needed, for [`Accounts::settle`].
    pub fn next_time(&self) -> Time {
        self.due_at.unwrap_or(Time::NEVER)
    }

    /// Those whose leases have changed in this turn.
    pub fn changed(&self) -> impl Iterator<Item = &Owner> {
        self.changed.iter()
    }

    pub fn on_node_joined(&mut self, offered: &Resources) {
        self.usage.fleet.iter_mut().zip(amounts(offered)).for_each(|(total, more)| *total += more);
    }

    pub fn on_node_left(&mut self, offered: &Resources) {
        self.usage.fleet.iter_mut().zip(amounts(offered)).for_each(|(total, less)| *total -= less);
    }

    pub fn on_lease_wanted(&mut self, owner: &Owner, resources: &Resources) {
        let account = self.change(owner);
        account.leases += 1;
        account.held.iter_mut().zip(amounts(resources)).for_each(|(held, more)| *held += more);
    }

    pub fn on_lease_released(&mut self, owner: &Owner, resources: &Resources) {
        let account = self.change(owner);
        account.leases -= 1;
        account.held.iter_mut().zip(amounts(resources)).for_each(|(held, less)| *held = (*held - less).max(0.0));
        if account.leases == 0 {
            // Sums of fractions leave crumbs.
            account.held = Amounts::default();
        }
    }

    /// Commands went on while no GCS ran, so that time counts, unless the store is a backup of any age.
    pub fn load(&mut self, contents: &mut Contents, is_backup: bool, now: Time) -> anyhow::Result<()> {
        for (owner, row) in contents.take(ACCOUNTS) {
            let record = AccountRecord::decode(row).context("a stored account is damaged")?;
            let [rate, total, recent] =
                [record.held, record.total, record.recent].map(|it| it.try_into().unwrap_or_default());
            let as_of = if is_backup { now } else { Time::from_unix_ms(record.as_of_ms).min(now) };
            *self.change(&String::from_utf8_lossy(&owner).into()) =
                Account { as_of, rate, total, recent, ..Account::default() };
        }
        Ok(())
    }

    /// A busy owner's account changes with every lease, so it is stored a little later, or when the last lease ends.
    pub fn settle(&mut self, now: Time, writes: &mut Writes) {
        let mut has_fallen_idle = false;
        for owner in std::mem::take(&mut self.changed) {
            let account = self.usage.accounts.get_mut(&owner).expect("it was changed");
            let is_news = account.rate != account.held;
            *account = Account { rate: account.held, ..account.at(now) };
            if is_news {
                has_fallen_idle |= account.leases == 0;
                self.unstored.insert(owner);
                self.due_at.get_or_insert(now + STORED_WITHIN);
            }
        }
        if self.due_at.take_if(|due_at| *due_at <= now || (has_fallen_idle && !writes.is_empty())).is_none() {
            return;
        }
        for owner in std::mem::take(&mut self.unstored) {
            let Account { as_of, rate, total, recent, .. } = self.usage.accounts[&owner];
            let record = || AccountRecord {
                as_of_ms: as_of.unix_ms(),
                held: rate.into(),
                total: total.into(),
                recent: recent.into(),
            };
            writes.put(ACCOUNTS, owner.as_bytes(), || record().encode_to_vec());
        }
        while self.usage.accounts.len() > MAX_ACCOUNTS
            && let Some((owner, _)) =
                self.usage.accounts.iter().filter(|(_, it)| it.leases == 0).min_by_key(|(_, it)| it.as_of)
        {
            writes.delete(ACCOUNTS, owner.as_bytes());
            self.usage.accounts.remove(&owner.clone());
        }
    }

    /// `owners` has the owner of each lease.
    pub fn check_invariants<'a>(&self, owners: impl Iterator<Item = &'a Owner>) {
        let mut expected = Vec::from_iter(owners);
        expected.sort();
        let counted =
            self.usage.accounts.iter().flat_map(|(owner, account)| std::iter::repeat_n(owner, account.leases));
        assert!(counted.eq(expected));
    }

    fn change(&mut self, owner: &Owner) -> &mut Account {
        self.changed.insert(owner.clone());
        self.usage.accounts.entry(owner.clone()).or_default()
    }
}
