//! How a state machine runs. It decides without I/O, one turn at a time, and the order of what follows is written
//! here once: the turn's writes are stored as one batch, and only then do its events, effects and reply go out.

use std::sync::{Arc, LazyLock, Weak};

use bytes::Bytes;
use muster_common::Time;
use muster_proto::v1::event::Change;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tonic::Status;

use crate::Core;
use crate::membership::Membership;
use crate::store::{Table, Write};

/// For tests of the real binary. It makes every turn cost as much as the whole state.
static CHECKS_EVERY_TURN: LazyLock<bool> = LazyLock::new(|| std::env::var_os("MUSTER_CHECK_INVARIANTS").is_some());

pub trait Machine: Send + 'static {
    type Effect: Send + 'static;

    /// When [`Machine::on_time`] is next wanted. Work that many events can share is put off to there.
    fn next_time(&self) -> Time;

    fn on_time(&mut self, turn: &mut Turn<Self::Effect>);

    /// Ends every turn, so that what changed several times in it is sent once.
    fn settle(&mut self, turn: &mut Turn<Self::Effect>);

    /// Recomputes every index from the records themselves, and panics on a mismatch.
    fn check_invariants(&self, membership: &Membership);
}

/// What a machine may see and do in one step.
pub struct Turn<'a, Effect> {
    pub now: Time,
    pub membership: &'a mut Membership,
    pub writes: Vec<Write>,
    pub effects: Vec<Effect>,
    is_durable: bool,
}

impl<'a, Effect> Turn<'a, Effect> {
    pub fn new(now: Time, membership: &'a mut Membership, is_durable: bool) -> Self {
        Self { now, membership, writes: Vec::new(), effects: Vec::new(), is_durable }
    }

    /// `value` is called only if there is a store to write to.
    pub fn put<V: Into<Bytes>>(&mut self, table: Table, key: impl AsRef<[u8]>, value: impl FnOnce() -> V) {
        if self.is_durable {
            self.writes.push(Write::put(table, key.as_ref().to_vec(), value()));
        }
    }

    pub fn delete(&mut self, table: Table, key: impl AsRef<[u8]>) {
        if self.is_durable {
            self.writes.push(Write::delete(table, key.as_ref().to_vec()));
        }
    }

    pub fn then(&mut self, effect: Effect) {
        self.effects.push(effect);
    }
}

/// A turn is a plain function call under a lock. It never awaits, so a dropped handler cannot leave one half done,
/// and a reader waits for one turn at most, never for a queue of them or for the disk.
pub struct Owner<M: Machine> {
    core: Arc<Core>,
    timed: Mutex<Timed<M>>,
    wake: Notify,
    perform: Arc<dyn Fn(M::Effect) + Send + Sync>,
}

struct Timed<M> {
    machine: M,
    /// Until when [`Owner::keep_time`] sleeps.
    wake_at: Time,
}

impl<M: Machine> Owner<M> {
    /// `perform` may run inside a turn's lock, so it must neither block nor take a turn itself.
    pub fn new<D: Send + Sync + 'static>(
        core: Arc<Core>,
        machine: M,
        driver: Weak<D>,
        perform: fn(Arc<D>, M::Effect),
    ) -> Arc<Self> {
        let perform = move |effect| {
            if let Some(driver) = driver.upgrade() {
                perform(driver, effect);
            }
        };
        Arc::new(Self {
            core,
            timed: Mutex::new(Timed { machine, wake_at: Time::NEVER }),
            wake: Notify::new(),
            perform: Arc::new(perform),
        })
    }

    /// The first turn. If it fails, nothing that it began is stored or done, and the machine is never given the time.
    pub fn start(
        self: &Arc<Self>,
        restore: impl FnOnce(&mut M, &mut Turn<M::Effect>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.apply(|machine, turn| {
            restore(machine, turn).inspect_err(|_| {
                turn.writes.clear();
                turn.effects.clear();
            })
        })?;
        tokio::spawn(self.clone().keep_time());
        Ok(())
    }

    pub fn read<T>(&self, look: impl FnOnce(&M, &Membership) -> T) -> T {
        let timed = self.timed.lock();
        look(&timed.machine, &self.core.membership.lock())
    }

    /// A turn for something that has happened, and cannot be refused.
    pub fn apply<T>(&self, step: impl FnOnce(&mut M, &mut Turn<M::Effect>) -> T) -> T {
        self.turn(step, None)
    }

    /// A turn for a request. It waits while the store is behind, and returns once its outcome is durable.
    pub async fn commit<T>(&self, step: impl FnOnce(&mut M, &mut Turn<M::Effect>) -> T) -> Result<T, Status> {
        self.core.journal.admit(0).await?;
        let (done, durable) = oneshot::channel();
        let result = self.turn(step, Some(done));
        self.core.journal.wait(durable).await.map(|()| result)
    }

    /// Gives the machine the time whenever it has asked for it.
    async fn keep_time(self: Arc<Self>) {
        loop {
            let due = {
                let Timed { machine, wake_at } = &mut *self.timed.lock();
                *wake_at = machine.next_time();
                *wake_at
            };
            if due <= Time::now() {
                self.apply(M::on_time);
                tokio::task::yield_now().await;
            } else {
                let _ = tokio::time::timeout(due - Time::now(), self.wake.notified()).await;
            }
        }
    }

    fn turn<T>(&self, step: impl FnOnce(&mut M, &mut Turn<M::Effect>) -> T, done: Option<oneshot::Sender<()>>) -> T {
        // Held until the batch is submitted, so that batches are stored in the order in which they were decided.
        let Timed { machine, wake_at } = &mut *self.timed.lock();
        let mut membership = self.core.membership.lock();
        let mut turn = Turn::new(Time::now(), &mut membership, self.core.journal.is_durable());
        let result = step(machine, &mut turn);
        machine.settle(&mut turn);
        let Turn { writes, effects, .. } = turn;
        if *CHECKS_EVERY_TURN {
            machine.check_invariants(&membership);
        }
        let nodes = membership.take_changes();
        drop(membership);

        if !(writes.is_empty() && effects.is_empty() && nodes.is_empty() && done.is_none()) {
            let events = self.core.events.clone();
            let perform = self.perform.clone();
            self.core.journal.submit(writes, move || {
                nodes.into_iter().for_each(|node| events.publish(Change::Node(node)));
                effects.into_iter().for_each(&*perform);
                if let Some(done) = done {
                    let _ = done.send(());
                }
            });
        }
        if machine.next_time() < *wake_at {
            *wake_at = machine.next_time();
            self.wake.notify_one();
        }
        result
    }
}
