//! Runs a state machine. The order of what follows a decision is written here, once.

use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use muster_common::{Time, time};
use muster_proto::v1::event::Change;
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use tokio::sync::{Notify, oneshot};
use tonic::Status;

use super::transitions::TransitionLog;
use super::{Host, Machine, Turn, Writes};
use crate::nodes::NodeList;

/// For tests of the real binary. It makes every turn cost as much as the whole state.
static CHECKS_EVERY_TURN: LazyLock<bool> = LazyLock::new(|| std::env::var_os("MUSTER_CHECK_INVARIANTS").is_some());

const HOUSEKEEPING_PERIOD: Duration = Duration::from_secs(1);

/// A turn is a plain function call under a lock. It never awaits, so a dropped handler cannot leave one half done.
pub struct Driver<M: Machine> {
    host: Arc<Host>,
    locked: RwLock<Locked<M>>,
    output: Arc<Output<M>>,
    wake: Notify,
}

struct Locked<M> {
    machine: M,
    /// Until when [`Driver::keep_time`] sleeps.
    wake_at: Time,
    log: TransitionLog,
}

/// Where a turn's outcome goes once it is durable.
struct Output<M: Machine> {
    stored: ArcSwap<M::Snapshot>,
    perform: Box<dyn Fn(M::Effect) + Send + Sync>,
}

impl<M: Machine> Driver<M> {
    /// `perform` runs on the store's thread, or inside a turn's lock, so it must neither block nor take a turn.
    pub fn new(host: Arc<Host>, machine: M, perform: impl Fn(M::Effect) + Send + Sync + 'static) -> Arc<Self> {
        let output = Output { stored: ArcSwap::from_pointee(machine.snapshot()), perform: Box::new(perform) };
        let locked = Locked { machine, wake_at: Time::NEVER, log: TransitionLog::default() };
        Arc::new(Self { host, locked: RwLock::new(locked), output: Arc::new(output), wake: Notify::new() })
    }

    /// The first turn. If it fails, nothing that it began is stored or done.
    pub fn restore(
        &self,
        restore: impl FnOnce(&mut M, &mut Turn<M::Effect>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.turn(restore, Occasion::Start, Result::is_ok)
    }

    /// A turn for something that has happened, and cannot be refused.
    pub fn on_event<T>(&self, step: impl FnOnce(&mut M, &mut Turn<M::Effect>) -> T) -> T {
        self.turn(step, Occasion::Event, |_| true)
    }

    /// A turn for a request. It waits while the store is behind, and returns once its outcome is durable.
    pub async fn request<T>(&self, step: impl FnOnce(&mut M, &mut Turn<M::Effect>) -> T) -> Result<T, Status> {
        self.host.journal.admit(0).await?;
        let (done, durable) = oneshot::channel();
        let result = self.turn(step, Occasion::Request(done), |_| true);
        self.host.journal.wait(durable).await.map(|()| result)
    }

    /// The state as it is stored, which is all that a client may be shown. Reading it holds up no turn.
    pub fn stored(&self) -> Arc<M::Snapshot> {
        if self.host.journal.is_durable() {
            self.output.stored.load_full()
        } else {
            // Taken on demand, so that turns do not pay to copy what nobody reads.
            Arc::new(self.latest().snapshot())
        }
    }

    /// The machine itself, which may be ahead of the store. Turns wait while this is held, so copy and let go.
    pub fn latest(&self) -> MappedRwLockReadGuard<'_, M> {
        RwLockReadGuard::map(self.locked.read(), |locked| &locked.machine)
    }

    /// The nodes as [`Driver::latest`] knows them.
    pub fn latest_nodes(&self) -> NodeList {
        self.host.membership.lock().snapshot()
    }

    pub fn check_invariants(&self) {
        self.latest().check_invariants(&self.host.membership.lock());
    }

    /// Gives the machine the time whenever it has asked for it.
    pub async fn keep_time(self: Arc<Self>) {
        let mut clock_step = self.host.first_clock_step;
        let mut housekeeping_at = Time::default();
        loop {
            if housekeeping_at <= Time::now() {
                housekeeping_at = Time::now() + HOUSEKEEPING_PERIOD;
                self.locked.write().log.report_dropped();
                let step = time::follow_wall_clock();
                if std::mem::replace(&mut clock_step, step) != step {
                    self.on_event(M::on_clock_step);
                    tracing::warn!("the clock was set; deadlines keep their length");
                }
            }
            let due = {
                let Locked { machine, wake_at, .. } = &mut *self.locked.write();
                *wake_at = machine.next_time();
                *wake_at
            };
            if due <= Time::now() {
                self.on_event(M::on_time);
                tokio::task::yield_now().await;
            } else {
                let _ = tokio::time::timeout(due.min(housekeeping_at) - Time::now(), self.wake.notified()).await;
            }
        }
    }

    fn turn<T>(
        &self,
        step: impl FnOnce(&mut M, &mut Turn<M::Effect>) -> T,
        occasion: Occasion,
        is_sound: fn(&T) -> bool,
    ) -> T {
        // Both are held until the batch is submitted.
        let Locked { machine, wake_at, log } = &mut *self.locked.write();
        let membership = &mut *self.host.membership.lock();
        let began = Instant::now();

        let writes = Writes { batch: Vec::new(), is_durable: self.host.journal.is_durable() };
        let mut turn = Turn {
            now: (self.host.clock)(),
            membership,
            writes,
            format: self.host.journal.format(),
            on_stored: Vec::new(),
            effects: Vec::new(),
            events: Vec::new(),
            log,
        };
        let result = step(machine, &mut turn);
        if is_sound(&result) {
            machine.settle(&mut turn);
            if *CHECKS_EVERY_TURN {
                machine.check_invariants(turn.membership);
            }
            self.store_then_tell(machine, turn, occasion);
        }
        if machine.next_time() < *wake_at {
            *wake_at = machine.next_time();
            self.wake.notify_one();
        }
        self.host.turn_seconds.observe(began.elapsed().as_secs_f64());
        result
    }

    fn store_then_tell(&self, machine: &M, mut turn: Turn<M::Effect>, occasion: Occasion) {
        let is_start = matches!(occasion, Occasion::Start);
        let changed_nodes = turn.membership.flush(&mut turn.writes);
        // Nodes first, since what happened to their work follows from that.
        let mut events = Vec::new();
        for node in &changed_nodes {
            turn.log("node", || node.transition());
            events.push(Change::Node(node.describe()).into());
        }
        events.append(&mut turn.events);
        let writes = turn.writes.batch;
        let snapshot = (is_start || !writes.is_empty()).then(|| Arc::new(machine.snapshot()));
        let node_list = (is_start || !changed_nodes.is_empty()).then(|| Arc::new(turn.membership.snapshot()));
        let (on_stored, effects, log_lines) = (turn.on_stored, turn.effects, turn.log.take_lines());
        let is_silent = snapshot.is_none()
            && on_stored.is_empty()
            && events.is_empty()
            && effects.is_empty()
            && log_lines.is_empty();
        if is_silent && matches!(occasion, Occasion::Event) {
            return;
        }

        let (host, output, span) = (self.host.clone(), self.output.clone(), tracing::Span::current());
        self.host.journal.submit_announcing(writes, events, move |events| {
            // Snapshots first: whoever hears of a change must then be able to read it.
            if let Some(node_list) = node_list {
                host.stored_nodes.store(node_list);
            }
            if let Some(snapshot) = snapshot {
                output.stored.store(snapshot);
            }
            on_stored.into_iter().for_each(|reveal| reveal());
            span.in_scope(|| log_lines.iter().for_each(|(kind, transition)| transition.write(kind)));
            host.events.publish(events);
            effects.into_iter().for_each(&*output.perform);
            if let Occasion::Request(done) = occasion {
                let _ = done.send(());
            }
        });
    }
}

/// The `perform` of a driver whose effects are carried out by the very value that holds it.
pub fn while_alive<T, Effect>(holder: &Weak<T>, perform: fn(Arc<T>, Effect)) -> impl Fn(Effect) + use<T, Effect> {
    let holder = holder.clone();
    move |effect| {
        if let Some(holder) = holder.upgrade() {
            perform(holder, effect);
        }
    }
}

enum Occasion {
    Start,
    Event,
    /// With the caller that waits for the outcome to be durable.
    Request(oneshot::Sender<()>),
}
