//! A state machine with a disk that commits only when told to, and loses the rest in a crash.

use std::collections::VecDeque;
use std::time::Duration;

use muster_common::Time;
use muster_gcs::membership::Membership;
use muster_gcs::owner::{Machine, Turn};
use muster_gcs::store::{Contents, Write};

const MAX_DEAD_NODES: usize = 1000;

pub struct Gcs<M: Machine> {
    pub machine: M,
    pub membership: Membership,
    pub now: Time,
    pub disk: Contents,
    /// How often it has started.
    pub life: u64,
    unstored: VecDeque<(Vec<Write>, Vec<M::Effect>)>,
    turns: u64,
    /// A planted bug: effects go out one batch ahead of the disk.
    pub tells_before_storing: bool,
}

impl<M: Machine> Gcs<M> {
    pub fn new(machine: M) -> Self {
        let membership = Membership::new(MAX_DEAD_NODES);
        let now = Time::from_unix_ms(1_000_000);
        Self {
            machine,
            membership,
            now,
            disk: Contents::default(),
            life: 1,
            unstored: VecDeque::new(),
            turns: 0,
            tells_before_storing: false,
        }
    }

    pub fn turn<T>(&mut self, step: impl FnOnce(&mut M, &mut Turn<M::Effect>) -> T) -> T {
        let mut turn = Turn::new(self.now, &mut self.membership, true);
        let result = step(&mut self.machine, &mut turn);
        self.machine.settle(&mut turn);
        self.unstored.push_back((turn.writes, turn.effects));
        self.turns += 1;
        self.membership.take_changes();
        result
    }

    /// Names the latest turn, for [`Gcs::has_stored`].
    pub fn receipt(&self) -> (u64, u64) {
        (self.life, self.turns)
    }

    /// Whether the caller of that turn has had its reply.
    pub fn has_stored(&self, (life, turn): (u64, u64)) -> bool {
        life == self.life && turn + self.unstored.len() as u64 <= self.turns
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        if self.machine.next_time() <= self.now {
            self.turn(M::on_time);
        }
    }

    pub fn is_at_rest(&self) -> bool {
        self.unstored.is_empty() && self.machine.next_time() > self.now
    }

    /// Commits up to `turns` of the oldest turns, and returns their effects.
    pub fn commit(&mut self, turns: usize) -> Vec<M::Effect> {
        let mut released = Vec::new();
        for (writes, effects) in self.unstored.drain(..turns.min(self.unstored.len())) {
            writes.into_iter().for_each(|write| self.disk.apply(write));
            released.extend(effects);
        }
        if let Some((_, early)) = self.unstored.front_mut().filter(|_| self.tells_before_storing) {
            released.append(early);
        }
        released
    }

    /// `silently` turns reach the disk without their effects going out.
    pub fn crash(
        &mut self,
        silently: usize,
        machine: M,
        restore: impl FnOnce(&mut M, &mut Contents, &mut Turn<M::Effect>) -> anyhow::Result<()>,
    ) {
        self.commit(silently);
        self.unstored.clear();
        self.machine = machine;
        self.membership = Membership::new(MAX_DEAD_NODES);
        self.life += 1;
        let mut contents = self.disk.clone();
        self.turn(|machine, turn| restore(machine, &mut contents, turn)).expect("the store opens");
    }
}
