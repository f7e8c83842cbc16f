//! Store, then tell. Writes gather while the previous batch is being committed, and whatever must follow them runs,
//! in order, once they are durable.
//!
//! A store that another GCS could take over grants a leader lease with each commit. Nothing that follows a submission runs,
//! and [`Journal::confirm_leader_lease`] lets no reply out, unless that lease still holds.

mod leader_lease;
mod recorder;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use muster_common::metrics::{Histogram, Scrape, exponential_buckets};
use muster_common::{Time, rpc, text, wait};
use muster_proto::v1::StoreStatus;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub(super) use self::leader_lease::LONGEST_LEADER_LEASE;
use self::leader_lease::{LeaderLease, time_suspended};
pub use self::recorder::Announcement;
pub(super) use self::recorder::Recorder;
use super::cold::Cold;
use super::{Contents, EVENTS, Fenced, Format, Snapshot, Write};
use crate::budget::{Budget, MIB};

/// How long a write waits for the store before its caller is told to try again.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// For this long after the lease has ended, replies wait for its renewal instead of failing.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(3);
/// A commit that takes longer counts as a fault of the store.
const STALL: Duration = Duration::from_millis(1500);
const FULL: &str = "it is full: delete keys, or give it more disk, or on Redis raise maxmemory";

/// Writes that are stored all or none, and what must follow them.
struct Submission {
    writes: Vec<Write>,
    /// Empty unless events are stored.
    events: Vec<Announcement>,
    on_commit: Box<dyn FnOnce() + Send>,
}

/// Submissions that are being committed together.
pub struct Commit {
    pub writes: Vec<Write>,
    submitted_bytes: usize,
    on_commit: Vec<Box<dyn FnOnce() + Send>>,
    journal: Journal,
}

#[derive(Clone)]
pub struct Journal(Arc<Shared>);

struct Shared {
    location: Option<String>,
    may_fail_over: bool,
    state: Mutex<JournalState>,
    cold: Mutex<Cold>,
    /// As it is stored.
    format: Mutex<Format>,
    /// Wakes the writer.
    work: Condvar,
    /// Wakes callers, after each batch.
    progress: Notify,
    /// The writer has stopped: it was fenced, or closed.
    stopped: CancellationToken,
    commit_seconds: Histogram,
}

struct JournalState {
    submissions: VecDeque<Submission>,
    exports: Vec<oneshot::Sender<anyhow::Result<Snapshot>>>,
    /// Submissions that are not finished, those of the batch being committed included.
    pending: Budget,
    /// How many have ever been finished.
    finished: u64,
    /// Callers that wait for the store to work, or to catch up.
    waiting: Budget,
    recorder: Option<Recorder>,
    leader_lease: LeaderLease,
    /// As the last commit that succeeded said.
    is_full: bool,
    /// Of the last commit, if it failed.
    error: Option<String>,
    committing_since: Option<Time>,
    closed: bool,
}

impl Journal {
    pub fn in_memory() -> Self {
        Self::new(None, false)
    }

    /// A journal whose batches the caller commits, through [`Journal::next_batch`].
    pub fn without_writer() -> Self {
        Self::new(Some("a simulated disk".into()), false)
    }

    fn new(location: Option<String>, may_fail_over: bool) -> Self {
        let state = JournalState {
            submissions: VecDeque::new(),
            exports: Vec::new(),
            pending: Budget::new("store_queue", 16_384, 32 * MIB),
            finished: 0,
            waiting: Budget::new("store_waiters", 16_384, 64 * MIB),
            recorder: None,
            leader_lease: if may_fail_over {
                LeaderLease::not_yet_granted(time_suspended())
            } else {
                LeaderLease::Needless
            },
            is_full: false,
            error: None,
            committing_since: None,
            closed: false,
        };
        Self(Arc::new(Shared {
            location,
            may_fail_over,
            state: Mutex::new(state),
            cold: Mutex::default(),
            format: Mutex::new(Format::NEWEST),
            work: Condvar::new(),
            progress: Notify::new(),
            stopped: CancellationToken::new(),
            commit_seconds: Histogram::new(exponential_buckets(0.000_062_5, 4.0, 10)),
        }))
    }

    /// If not, only writes to the cold tables need even be encoded.
    pub fn is_durable(&self) -> bool {
        self.0.location.is_some()
    }

    /// The format that is in force. It only ever rises.
    pub fn format(&self) -> Format {
        *self.0.format.lock()
    }

    /// Fails only if this GCS has lost the store, and then does not say whether the format was set.
    pub(super) async fn set_format(&self, format: Format) -> Result<(), Fenced> {
        let (journal, (done, durable)) = (self.clone(), oneshot::channel());
        self.submit(vec![format.mark()], move || {
            *journal.0.format.lock() = format;
            let _ = done.send(());
        });
        self.0.stopped.run_until_cancelled(durable).await.and_then(Result::ok).ok_or(Fenced)
    }

    /// Whether another GCS could take over from this one.
    pub fn may_fail_over(&self) -> bool {
        self.0.may_fail_over
    }

    pub(super) fn record_events_with(&self, recorder: Recorder) {
        self.0.state.lock().recorder = Some(recorder);
    }

    /// If not, the cold tables are in memory too.
    pub fn keeps_cold_on_disk(&self) -> bool {
        self.0.cold.lock().has_base()
    }

    /// Takes any cold tables that were loaded with `contents`.
    pub fn load_cold(&self, contents: &mut Contents) {
        self.0.cold.lock().apply(&Vec::from_iter(contents.take_cold().into_writes()));
    }

    /// Whatever a snapshot that was read before this has lost to the cold tables is in them.
    pub fn cold(&self) -> Cold {
        self.0.cold.lock().clone()
    }

    /// Waits until the store works and is keeping up. A request that holds `bytes` calls this before it changes
    /// anything, so a refusal here means that nothing happened.
    pub async fn admit(&self, bytes: usize) -> Result<(), Status> {
        self.admit_when(bytes, |state| state.keeps_up() && !state.is_full).await
    }

    /// Like [`Journal::admit`], for a request that a full store takes too.
    pub async fn admit_deletion(&self) -> Result<(), Status> {
        self.admit_when(0, JournalState::keeps_up).await
    }

    async fn admit_when(&self, bytes: usize, is_open: fn(&JournalState) -> bool) -> Result<(), Status> {
        let is_admitted = !self.is_durable() || self.wait_until(WRITE_TIMEOUT, bytes, |state| is_open(state)).await;
        if is_admitted { Ok(()) } else { Err(self.unavailable("nothing was changed")) }
    }

    /// Whether no other GCS can have written to the store. If so, all that was read until now was current.
    pub fn holds_leader_lease(&self) -> bool {
        self.0.state.lock().holds_leader_lease()
    }

    /// For when no other GCS can serve before `until`.
    pub(super) fn extend_leader_lease(&self, until: Time) {
        let mut state = self.0.state.lock();
        let had_lapsed = !state.holds_leader_lease();
        state.leader_lease.extend(until);
        drop(state);
        if had_lapsed {
            self.0.progress.notify_waiters();
        }
    }

    /// Succeeds at a moment when [`Journal::holds_leader_lease`]. With `may_wait`, it rides out a short lapse.
    pub async fn confirm_leader_lease(&self, may_wait: bool) -> Result<(), Status> {
        let leader_lease_ends = self.0.state.lock().leader_lease.ends().unwrap_or_default();
        let timeout = if may_wait { leader_lease_ends + RENEWAL_TIMEOUT - Time::now() } else { Duration::ZERO };
        self.wait_until(timeout, 0, |state| state.holds_leader_lease() || state.leader_lease.ends().is_none()).await;
        if self.holds_leader_lease() {
            return Ok(());
        }
        if self.0.state.lock().leader_lease.ends().is_none() {
            return Err(rpc::leader_changed());
        }
        Err(self.unavailable("another GCS may have taken over, so this one serves nothing until the store is back"))
    }

    /// Runs `on_commit` once `writes` and everything submitted before are durable: right here, if nothing is outstanding.
    pub fn submit(&self, writes: Vec<Write>, on_commit: impl FnOnce() + Send + 'static) {
        self.submit_announcing(writes, Vec::new(), |_| on_commit());
    }

    /// Like [`Journal::submit`]. `on_commit` is given `events` back, and must publish them all.
    pub fn submit_announcing(
        &self,
        writes: Vec<Write>,
        events: Vec<Announcement>,
        on_commit: impl FnOnce(Vec<Announcement>) + Send + 'static,
    ) {
        let stored_events = if self.may_fail_over() { events.clone() } else { Vec::new() };
        let on_commit = move || on_commit(events);
        if self.is_durable() {
            let mut state = self.0.state.lock();
            let has_data = !writes.is_empty() || !stored_events.is_empty();
            let must_wait = has_data || state.pending.entries > 0 || !state.holds_leader_lease();
            if must_wait {
                state.pending.add(writes.iter().map(Write::bytes).sum());
                state.submissions.push_back(Submission {
                    writes,
                    events: stored_events,
                    on_commit: Box::new(on_commit),
                });
                self.0.work.notify_one();
                return;
            }
        } else if !writes.is_empty() {
            self.0.cold.lock().apply(&writes);
        }
        on_commit();
    }

    /// Takes up to `most` of the oldest submissions.
    pub fn next_batch(&self, most: usize) -> Commit {
        let (mut writes, mut events, mut on_commit) = (Vec::new(), Vec::new(), Vec::new());
        let JournalState { submissions, recorder, .. } = &mut *self.0.state.lock();
        for submission in submissions.drain(..most.min(submissions.len())) {
            writes.extend(submission.writes);
            events.extend(submission.events);
            on_commit.push(submission.on_commit);
        }
        let submitted_bytes = writes.iter().map(Write::bytes).sum();
        if let Some(recorder) = recorder {
            recorder.record(events, &mut writes);
        }
        Commit { writes, submitted_bytes, on_commit, journal: self.clone() }
    }

    /// Resolves once everything submitted so far is durable, and what follows it has run. It queues nothing.
    pub async fn flush(&self) -> Result<(), Status> {
        let submitted = {
            let state = self.0.state.lock();
            state.finished + state.pending.entries as u64
        };
        if self.wait_until(WRITE_TIMEOUT, 0, |state| state.finished >= submitted).await {
            return Ok(());
        }
        Err(self.unavailable("the change takes effect if it recovers"))
    }

    /// Like [`Journal::flush`]. Where the store can come back, or go to another GCS, it waits to see which.
    pub async fn flush_at_start(&self) -> anyhow::Result<()> {
        loop {
            tokio::select! {
                flushed = self.flush() => match flushed {
                    Err(_) if self.may_fail_over() => {}
                    flushed => return flushed.map_err(|status| anyhow::anyhow!("{}", status.message())),
                },
                fenced = self.fenced() => return Err(fenced.into()),
            }
        }
    }

    /// Waits for a signal sent by an `on_commit`, which is dropped unrun only when its batch is fenced.
    pub async fn wait(&self, durable: oneshot::Receiver<()>) -> Result<(), Status> {
        match tokio::time::timeout(WRITE_TIMEOUT, durable).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(_)) => Err(rpc::leader_changed()),
            Err(_) => Err(self.unavailable("the change takes effect if it recovers")),
        }
    }

    /// The store as it stands between two batches. Commits go on while it is read.
    pub async fn export(&self) -> Result<Snapshot, Status> {
        if !self.is_durable() {
            return Err(Status::failed_precondition("this GCS runs without a store, so there is nothing to export"));
        }
        self.admit_when(0, JournalState::keeps_up).await.map_err(|_| self.unavailable("nothing was exported"))?;
        let (sender, snapshot) = oneshot::channel();
        self.0.state.lock().exports.push(sender);
        self.0.work.notify_one();
        let snapshot = snapshot.await.map_err(|_| self.unavailable("nothing was exported"))?;
        let rows = snapshot.map_err(|error| rpc::unavailable(format!("cannot read the store: {error:#}")))?;
        // A cluster that is restored must not use revisions again.
        Ok(Box::new(rows.filter(|row| !row.as_ref().is_ok_and(|row| row.table == EVENTS))))
    }

    /// Gives the store up without waiting for what is being committed. `hand_over` runs once nothing more is served.
    pub(super) async fn abandon(&self, hand_over: impl Future) {
        self.end_leader_lease();
        hand_over.await;
        self.0.stopped.cancel();
    }

    fn end_leader_lease(&self) {
        self.0.state.lock().leader_lease = LeaderLease::Over;
        self.0.progress.notify_waiters();
    }

    pub async fn fenced(&self) -> Fenced {
        self.0.stopped.cancelled().await;
        Fenced
    }

    /// Commits what is queued and releases the store, unless the store is failing.
    pub async fn close(&self) {
        self.0.state.lock().closed = true;
        self.0.work.notify_one();
        if self.is_durable() {
            let _ = tokio::time::timeout(Duration::from_secs(2), self.0.stopped.cancelled()).await;
        }
    }

    pub fn status(&self) -> StoreStatus {
        let location = self.0.location.clone().unwrap_or_else(|| "memory".into());
        StoreStatus { location, format: self.format().number(), error: self.fault().unwrap_or_default() }
    }

    pub fn budgets(&self) -> [Budget; 2] {
        let state = self.0.state.lock();
        [state.pending, state.waiting]
    }

    pub fn scrape(&self, scrape: &mut Scrape) {
        scrape.gauge("muster_store_up", "0 while writes wait for the store", self.fault().is_none().into());
        scrape.gauge("muster_store_lease_held", "0 while reads are refused too", self.holds_leader_lease().into());
        let help = "How long the store took to make a batch durable";
        scrape.histogram("muster_commit_duration_seconds", help, &self.0.commit_seconds);
    }

    /// Why writes wait, if they do.
    fn fault(&self) -> Option<String> {
        let state = self.0.state.lock();
        let silence = state.committing_since.map(|since| Time::now() - since).unwrap_or_default();
        if silence >= STALL {
            Some(format!("it has not answered for {}", text::span(silence)))
        } else if state.error.is_some() {
            state.error.clone()
        } else {
            state.is_full.then(|| FULL.into())
        }
    }

    /// Returns false after `timeout`, or at once if too many callers wait already.
    async fn wait_until(&self, timeout: Duration, bytes: usize, condition: impl Fn(&mut JournalState) -> bool) -> bool {
        let is_met = || condition(&mut self.0.state.lock());
        if is_met() {
            return true;
        }
        let Some(_waiter) = Waiter::count(&self.0, bytes) else { return false };
        tokio::time::timeout(timeout, wait::until(&self.0.progress, is_met)).await.is_ok()
    }

    fn unavailable(&self, outcome: &str) -> Status {
        rpc::unavailable(match self.fault() {
            Some(fault) => format!("the store is failing ({fault}); {outcome}"),
            None => format!("the store is not keeping up; {outcome}"),
        })
    }
}

impl JournalState {
    fn keeps_up(&self) -> bool {
        self.error.is_none() && self.pending.check_fits(0).is_ok()
    }

    fn holds_leader_lease(&mut self) -> bool {
        self.leader_lease.holds(Time::now(), time_suspended())
    }
}

/// A caller's share of the budget for those that wait.
struct Waiter<'a> {
    shared: &'a Shared,
    bytes: usize,
}

impl<'a> Waiter<'a> {
    /// `None` if the budget is used up.
    fn count(shared: &'a Shared, bytes: usize) -> Option<Self> {
        let waiting = &mut shared.state.lock().waiting;
        if waiting.check_fits(0).is_err() {
            return None;
        }
        waiting.add(bytes);
        Some(Self { shared, bytes })
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.shared.state.lock().waiting.remove(self.bytes);
    }
}

impl Commit {
    /// For when the writes are durable.
    pub fn finish(self) {
        self.journal.0.cold.lock().apply(&self.writes);
        let submissions = self.on_commit.len();
        self.on_commit.into_iter().for_each(|on_commit| on_commit());
        // Only now, or a new submission could be told ahead of this batch.
        let mut state = self.journal.0.state.lock();
        state.finished += submissions as u64;
        state.pending.entries -= submissions;
        state.pending.bytes -= self.submitted_bytes;
        drop(state);
        self.journal.0.progress.notify_waiters();
    }
}
