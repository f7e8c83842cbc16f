//! The thread that commits the journal's batches, and the task that logs when it cannot.

use std::time::{Duration, Instant};

use anyhow::Context;
use muster_common::Time;

use super::Journal;
use crate::store::cold::Cold;
use crate::store::{Backend, Contents, Fenced, Format, Write};

const RETRY: Duration = Duration::from_millis(250);
const RENEWAL_PAUSE: Duration = Duration::from_millis(10);
/// How often an idle GCS renews its lease, and so how soon it notices that its store is away, or taken over.
const HEARTBEAT: Duration = Duration::from_millis(500);

impl Journal {
    /// Starts on a store that holds `contents`, in the format that they name. Also returns the rest of them.
    pub(in crate::store) fn open(
        backend: Box<dyn Backend>,
        location: String,
        mut contents: Contents,
    ) -> anyhow::Result<(Self, Contents)> {
        let format = Format::take_from(&mut contents)?.context("it names no format")?;
        let journal = Self::start(backend, location)?;
        *journal.0.format.lock() = format;
        Ok((journal, contents))
    }

    pub fn start(backend: Box<dyn Backend>, location: String) -> std::io::Result<Self> {
        let journal = Self::new(Some(location), backend.may_fail_over());
        *journal.0.cold.lock() = Cold::on(backend.cold_base());
        let writer = Writer { journal: journal.clone(), backend, heartbeat_at: Instant::now() };
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new().name("store".into()).spawn(move || {
            let _effects_may_spawn = runtime.enter();
            writer.run();
        })?;
        tokio::spawn(journal.0.stopped.clone().run_until_cancelled_owned(journal.clone().log_faults()));
        Ok(journal)
    }

    /// Has the writer find out now, and not at its next heartbeat, whether the store is still this GCS's.
    pub(in crate::store) fn check_store_now(&self) {
        self.0.state.lock().leader_lease.cut_short(Time::now());
        self.submit(Vec::new(), || ());
    }

    /// Apart from the writer, which a frozen store holds inside a commit.
    async fn log_faults(self) {
        let mut was_failing = false;
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let fault = self.fault();
            match &fault {
                Some(fault) if !was_failing => tracing::error!("the store is failing, so writes wait: {fault}"),
                None if was_failing => tracing::info!("the store works again"),
                _ => {}
            }
            was_failing = fault.is_some();
        }
    }
}

struct Writer {
    journal: Journal,
    backend: Box<dyn Backend>,
    heartbeat_at: Instant,
}

impl Writer {
    fn run(mut self) {
        let outcome = self.write_until_closed();
        self.journal.end_leader_lease();
        if outcome.is_ok() {
            self.backend.release();
        }
        drop(self.backend);
        self.journal.0.stopped.cancel();
    }

    fn write_until_closed(&mut self) -> Result<(), Fenced> {
        loop {
            let mut state = self.journal.0.state.lock();
            if state.submissions.is_empty() && state.exports.is_empty() && !state.closed {
                self.journal.0.work.wait_until(&mut state, self.heartbeat_at);
            }
            let exports = std::mem::take(&mut state.exports);
            let is_last = state.closed;
            drop(state);

            let batch = self.journal.next_batch(usize::MAX);
            if !batch.writes.is_empty() || self.heartbeat_at <= Instant::now() {
                self.commit(&batch.writes)?;
            }
            // A lease counts from when its commit was sent, so a slow commit can outlast it.
            while !self.journal.holds_leader_lease() {
                self.commit(&[])?;
                if !self.journal.holds_leader_lease() {
                    std::thread::sleep(RENEWAL_PAUSE);
                }
            }
            batch.finish();

            for export in exports {
                let _ = export.send(self.backend.snapshot());
            }
            if is_last {
                return Ok(());
            }
        }
    }

    /// Tries until it succeeds, or another GCS has the store.
    fn commit(&mut self, writes: &[Write]) -> Result<(), Fenced> {
        let shared = &self.journal.0;
        loop {
            let began = Time::now();
            self.heartbeat_at = Instant::now() + HEARTBEAT;
            shared.state.lock().committing_since = Some(began);
            let outcome = self.backend.commit(writes);

            let mut state = shared.state.lock();
            state.committing_since = None;
            match outcome {
                Ok(receipt) => {
                    state.is_full = receipt.is_full;
                    state.error = None;
                    drop(state);
                    self.journal.extend_leader_lease(receipt.leader_lease_ends);
                    if receipt.has_caught_up {
                        shared.cold.lock().on_base_caught_up();
                    }
                    if !writes.is_empty() {
                        shared.commit_seconds.observe((Time::now() - began).as_secs_f64());
                    }
                    return Ok(());
                }
                Err(error) if error.is::<Fenced>() => return Err(Fenced),
                Err(error) => state.error = Some(format!("{error:#}")),
            }
            drop(state);
            std::thread::sleep(RETRY);
        }
    }
}
