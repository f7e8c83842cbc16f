//! The GCS asks, at its own pace, and concludes from the answers who is alive.
//!
//! [`Schedule`] makes every decision. This file drives it, on a runtime of its own, so that no number of polls
//! can crowd out a client's call. Polls run on any of its threads, and share nothing but the list of their outcomes.
//! One task takes that list a batch at a time, so verdicts on death stay in one place.

mod detector;
mod mass_failure;
mod schedule;
mod slots;
mod stalls;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use muster_common::metrics::{Histogram, Scrape, exponential_buckets};
use muster_common::{NodeId, Time};
use muster_proto::v1::{Death, FailedPoll, PollerStatus};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use detector::{Failure, Rule};
pub use schedule::{Action, Attempt, Limits, Outcome, Policy, Purpose, Schedule, Target};

/// How often both runtimes show that they are running.
const BEAT: Duration = Duration::from_millis(100);

/// One call that is made to one node, over and over.
pub trait Probe: Send + Sync {
    /// Must end within `deadline`. It runs on the poller's runtime, and may be dropped.
    fn poll(self: Arc<Self>, deadline: Duration) -> BoxFuture<'static, Outcome>;

    /// The node has been found dead. It is polled no more.
    fn on_death(&self, death: Death);
}

pub struct Poller {
    shared: Arc<Shared>,
    _stop: DropGuard,
}

struct Shared {
    state: Mutex<State>,
    /// At most one for each poll in flight.
    answers: Mutex<Vec<Answer>>,
    runtime: Handle,
    wake: Notify,
    latency: Histogram,
}

/// How one poll ended.
struct Answer {
    attempt: Attempt,
    target: Target,
    took: Duration,
    outcome: Outcome,
}

struct State {
    schedule: Schedule,
    probes: HashMap<Target, Arc<dyn Probe>>,
    running: HashMap<Attempt, AbortHandle>,
    polls: u64,
    failures: u64,
    mean_latency: Duration,
}

impl State {
    fn cancel(&mut self, attempt: Attempt) {
        if let Some(poll) = self.running.remove(&attempt) {
            poll.abort();
        }
    }
}

impl Poller {
    /// The runtime that calls this is the one whose latency the window protects.
    pub fn start(limits: Limits, tick: Duration, threads: usize) -> std::io::Result<Self> {
        let mut runtime = if threads > 1 { Builder::new_multi_thread() } else { Builder::new_current_thread() };
        let runtime = runtime.worker_threads(threads).thread_name("poller-worker").enable_all().build()?;
        let state = State {
            schedule: Schedule::new(limits, Time::now(), fastrand::u64(..)),
            probes: HashMap::new(),
            running: HashMap::new(),
            polls: 0,
            failures: 0,
            mean_latency: Duration::ZERO,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            answers: Mutex::default(),
            runtime: runtime.handle().clone(),
            wake: Notify::new(),
            latency: Histogram::new(exponential_buckets(0.000_25, 2.0, 15)),
        });
        let stop = CancellationToken::new();
        tokio::spawn(stop.clone().run_until_cancelled_owned(shared.clone().measure_lag()));
        let ticking = stop.clone().run_until_cancelled_owned(shared.clone().tick(tick));
        std::thread::Builder::new().name("poller".into()).spawn(move || runtime.block_on(ticking))?;
        Ok(Self { shared, _stop: stop.drop_guard() })
    }

    /// Adding a target that is already there changes nothing.
    pub fn add(&self, target: Target, policy: Policy, probe: Arc<dyn Probe>) {
        let mut state = self.shared.state.lock();
        if state.schedule.add(target, policy, Time::now()) {
            state.probes.insert(target, probe);
            self.shared.wake.notify_one();
        }
    }

    /// Stops every poll of the node, those in flight included.
    pub fn remove(&self, node: NodeId) {
        let state = &mut *self.shared.state.lock();
        for target in state.schedule.targets_of(node) {
            state.probes.remove(&target);
            for attempt in state.schedule.remove(target) {
                state.cancel(attempt);
            }
        }
    }

    /// Makes the node's [`Purpose::Liveness`] poll due now.
    pub fn poke(&self, node: NodeId) {
        self.shared.state.lock().schedule.poke((node, Purpose::Liveness), Time::now());
        self.shared.wake.notify_one();
    }

    /// The node has shown a sign of life, which makes it the first of the failing to be tried again.
    pub fn favour(&self, node: NodeId) {
        self.shared.state.lock().schedule.favour((node, Purpose::Liveness));
    }

    /// For other calls that share a connection with polls.
    pub fn runtime(&self) -> &Handle {
        &self.shared.runtime
    }

    pub fn status(&self) -> PollerStatus {
        let state = self.shared.state.lock();
        PollerStatus {
            window: state.schedule.window() as u32,
            in_flight: state.schedule.in_flight() as u32,
            polls: state.polls,
            failures: state.failures,
            silent_nodes: state.schedule.silent() as u32,
            deaths_slowed: state.schedule.deaths_are_slowed(),
            latency_ms: state.mean_latency.as_secs_f64() * 1e3,
            ..PollerStatus::default()
        }
    }

    /// The failed polls of each node that has not answered since.
    pub fn silences(&self) -> HashMap<NodeId, Vec<FailedPoll>> {
        self.shared.state.lock().schedule.silences().map(|(node, polls)| (node, polls.to_vec())).collect()
    }

    pub fn failed_polls(&self, node: NodeId) -> Vec<FailedPoll> {
        self.shared.state.lock().schedule.failed_polls(node).to_vec()
    }

    /// For how long the node has not answered, less any time that the GCS itself or the network may be to blame for.
    pub fn unexcused_silence(&self, node: NodeId) -> Duration {
        self.shared.state.lock().schedule.unexcused_silence(node, Time::now())
    }

    pub fn scrape(&self, scrape: &mut Scrape) {
        let status = self.status();
        scrape.histogram("muster_poll_duration_seconds", "How long polls took", &self.shared.latency);
        scrape.counter("muster_polls", "Polls that ended", status.polls);
        scrape.counter("muster_poll_failures", "Polls that failed", status.failures);
        scrape.gauge("muster_polls_in_flight", "Polls awaiting an answer", status.in_flight.into());
        scrape.gauge("muster_poll_window", "How many polls may be in flight", status.window.into());
        scrape.gauge("muster_silent_nodes", "Nodes whose latest poll failed", status.silent_nodes.into());
        scrape.gauge("muster_deaths_slowed", "1 while much of the fleet is silent", status.deaths_slowed.into());
    }
}

impl Shared {
    /// Sleeps through the ticks on which nothing is due.
    async fn tick(self: Arc<Self>, tick: Duration) {
        loop {
            let answers = std::mem::take(&mut *self.answers.lock());
            let (deaths, idle) = {
                let state = &mut *self.state.lock();
                let deaths = Vec::from_iter(answers.into_iter().filter_map(|answer| self.take(answer, state)));
                self.start_due(state);
                (deaths, state.schedule.idle_for(Time::now()))
            };
            deaths.into_iter().for_each(|(probe, death)| probe.on_death(death));
            let pause = idle.min(BEAT).max(tick.min(2 * BEAT));
            let _ = tokio::time::timeout(pause, self.wake.notified()).await;
        }
    }

    /// A timer on a busy runtime fires as late as a call to it would be answered.
    async fn measure_lag(self: Arc<Self>) {
        loop {
            let due = Time::now() + BEAT;
            tokio::time::sleep(BEAT).await;
            let now = Time::now();
            self.state.lock().schedule.on_service_lag(now - due, now);
        }
    }

    fn start_due(self: &Arc<Self>, state: &mut State) {
        let now = Time::now();
        while let Some(action) = state.schedule.next_action(now) {
            match action {
                Action::Abandon(attempt) => state.cancel(attempt),
                Action::Start { attempt, target, deadline } => {
                    let shared = self.clone();
                    let probe = state.probes[&target].clone();
                    let poll = async move {
                        let outcome = probe.poll(deadline).await;
                        shared.answers.lock().push(Answer { attempt, target, took: Time::now() - now, outcome });
                        shared.wake.notify_one();
                    };
                    state.running.insert(attempt, self.runtime.spawn(poll).abort_handle());
                }
            }
        }
    }

    /// Returns the node's death, if this settles it, with whom to tell.
    fn take(&self, answer: Answer, state: &mut State) -> Option<(Arc<dyn Probe>, Death)> {
        let Answer { attempt, target, took, outcome } = answer;
        state.running.remove(&attempt);
        if !matches!(outcome, Outcome::Heard { .. }) {
            state.polls += 1;
            state.failures += u64::from(matches!(outcome, Outcome::Failed(_)));
            state.mean_latency = (state.mean_latency * 31 + took) / 32;
            self.latency.observe(took.as_secs_f64());
        }
        let death = state.schedule.on_outcome(attempt, outcome, Time::now())?;
        Some((state.probes.remove(&target)?, death))
    }
}
