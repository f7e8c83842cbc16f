//! The real driver and journal, on a clock that the test turns and a disk that commits only when told to.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_common::Time;
use muster_gcs::machine::{Driver, Host, Machine, Turn};
use muster_gcs::nodes::NodeList;
use muster_gcs::store::events::Events;
use muster_gcs::store::{Contents, Journal, Write};

const MAX_DEAD_NODES: usize = 1000;

pub struct Gcs<M: Machine> {
    pub driver: Arc<Driver<M>>,
    pub host: Arc<Host>,
    effects: Arc<Mutex<Vec<M::Effect>>>,
    clock: Arc<Mutex<Time>>,
    pub disk: Contents,
    /// How often it has started.
    pub life: u64,
    /// A planted bug: effects go out one batch ahead of the disk.
    pub tells_before_storing: bool,
    told_but_unstored: Vec<Write>,
    /// For its first turn.
    started: Option<Receipt>,
}

/// Whether the caller of one turn has had its reply.
pub struct Receipt(Arc<AtomicBool>);

impl Receipt {
    pub fn is_acknowledged(&self) -> bool {
        self.0.load(Relaxed)
    }
}

pub trait Restore<M: Machine>: FnOnce(&mut M, &mut Contents, &mut Turn<M::Effect>) -> anyhow::Result<()> {}

impl<M: Machine, F: FnOnce(&mut M, &mut Contents, &mut Turn<M::Effect>) -> anyhow::Result<()>> Restore<M> for F {}

impl<M: Machine> Gcs<M> {
    pub fn new(machine: M) -> Self {
        Self::on(Contents::default(), Time::from_unix_ms(1_000_000), machine)
    }

    fn on(disk: Contents, now: Time, machine: M) -> Self {
        let clock = Arc::new(Mutex::new(now));
        let read_clock = {
            let clock = clock.clone();
            move || *clock.lock().unwrap()
        };
        let host = Host::new(Journal::without_writer(), Arc::new(Events::new(0)), MAX_DEAD_NODES, read_clock);
        let effects = Arc::new(Mutex::new(Vec::new()));
        let performed = effects.clone();
        let driver = Driver::new(host.clone(), machine, move |effect| performed.lock().unwrap().push(effect));
        Self {
            driver,
            host,
            effects,
            clock,
            disk,
            life: 1,
            tells_before_storing: false,
            told_but_unstored: Vec::new(),
            started: None,
        }
    }

    pub fn now(&self) -> Time {
        *self.clock.lock().unwrap()
    }

    /// It may be ahead of the disk.
    pub fn machine(&self) -> impl Deref<Target = M> {
        self.driver.latest()
    }

    pub fn nodes(&self) -> NodeList {
        self.driver.latest_nodes()
    }

    pub fn turn<T>(&mut self, step: impl FnOnce(&mut M, &mut Turn<M::Effect>) -> T) -> T {
        self.driver.on_event(step)
    }

    /// For the latest turn.
    pub fn receipt(&self) -> Receipt {
        let is_stored = Arc::new(AtomicBool::new(false));
        let receipt = Receipt(is_stored.clone());
        self.host.journal.submit(Vec::new(), move || is_stored.store(true, Relaxed));
        receipt
    }

    pub fn pass(&mut self, time: Duration) {
        *self.clock.lock().unwrap() += time;
        if self.is_due() {
            self.turn(M::on_time);
        }
    }

    pub fn is_serving(&self) -> bool {
        self.started.as_ref().is_none_or(Receipt::is_acknowledged)
    }

    pub fn has_stored_everything(&self) -> bool {
        let [unstored, _] = self.host.journal.budgets();
        unstored.entries == 0
    }

    pub fn is_at_rest(&self) -> bool {
        self.has_stored_everything() && self.effects.lock().unwrap().is_empty() && !self.is_due()
    }

    fn is_due(&self) -> bool {
        self.machine().next_time() <= self.now()
    }

    /// Commits up to `turns` of the oldest turns, and returns the effects that have been let out since the last call.
    pub fn commit(&mut self, turns: usize) -> Vec<M::Effect> {
        let batch = self.host.journal.next_batch(turns);
        let mut writes = batch.writes.clone();
        if self.tells_before_storing {
            std::mem::swap(&mut writes, &mut self.told_but_unstored);
        }
        writes.into_iter().for_each(|write| self.disk.apply(write));
        batch.finish();
        std::mem::take(&mut self.effects.lock().unwrap())
    }

    /// A GCS as it would be if it were started on this one's disk now.
    pub fn successor(&self, machine: M, restore: impl Restore<M>) -> Self {
        let mut successor = Self::on(self.disk.clone(), self.now(), machine);
        let mut contents = self.disk.clone();
        successor.host.journal.load_cold(&mut contents);
        successor.driver.restore(|machine, turn| restore(machine, &mut contents, turn)).expect("the store opens");
        successor.started = Some(successor.receipt());
        successor.life = self.life + 1;
        successor.tells_before_storing = self.tells_before_storing;
        successor
    }

    /// `silently` turns reach the disk without their effects going out.
    pub fn crash(&mut self, silently: usize, machine: M, restore: impl Restore<M>) {
        self.host.journal.next_batch(silently).writes.into_iter().for_each(|write| self.disk.apply(write));
        *self = self.successor(machine, restore);
    }
}

impl<M: Machine> Drop for Gcs<M> {
    /// What waits in the journal refers to the journal.
    fn drop(&mut self) {
        self.host.journal.next_batch(usize::MAX);
    }
}
