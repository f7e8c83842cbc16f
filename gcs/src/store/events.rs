//! The history behind `Watch`. A watcher is only a position in it, so one that stalls costs nothing.
//!
//! Where another GCS can take over, each batch also stores its events, so that a watch goes on there with no gap. Events
//! are published in the order of their submissions, and so get the same revisions in both places.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Context;
use bytes::Buf;
use futures_util::Stream;
use muster_proto::store::EventsRecord;
use muster_proto::v1::Event;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use tonic::Status;

pub use super::journal::Announcement;
use super::journal::Recorder;
use super::{Contents, EVENTS, Journal, META, RESTORED_KEY, Write};
use crate::budget::{Budget, MIB};

pub struct Events {
    history: Mutex<History>,
    published: Notify,
}

struct History {
    events: VecDeque<Announcement>,
    latest: u64,
    budget: Budget,
}

impl Events {
    /// `first_revision` must be past every revision of an earlier start.
    pub fn new(first_revision: u64) -> Self {
        let budget = Budget::new("watch_history", 50_000, 16 * MIB);
        Self {
            history: Mutex::new(History { events: VecDeque::new(), latest: first_revision, budget }),
            published: Notify::new(),
        }
    }

    /// Goes on from the events that the last leader stored, if there are any, and has `journal` store the next.
    pub fn resume(first_revision: u64, contents: &mut Contents, journal: &Journal) -> anyhow::Result<Self> {
        let mut rows = contents.take(EVENTS);
        // A watcher may have seen events that a restored store lacks, and their revisions must not be used again.
        let is_restored = contents.get(META, RESTORED_KEY).is_some();
        if is_restored || !journal.may_fail_over() {
            journal
                .submit(std::mem::take(&mut rows).into_keys().map(|key| Write::delete(EVENTS, key)).collect(), || ());
        }
        if !journal.may_fail_over() {
            return Ok(Self::new(first_revision));
        }
        let first_stored = rows.keys().next().and_then(|key| key.clone().try_get_u64().ok());
        let events = Self::new(first_stored.map_or(first_revision, |first| first.saturating_sub(1)));
        let mut recorder = Recorder::after(events.revision());
        for row in rows.into_values() {
            let record = EventsRecord::decode(row).with_context(|| format!("the store's table {EVENTS} is damaged"))?;
            recorder.count(&record);
            events.publish(record.events.into_iter().map(Announcement));
        }
        journal.record_events_with(recorder);
        Ok(events)
    }

    pub fn publish(&self, events: impl IntoIterator<Item = Announcement>) {
        let mut events = events.into_iter().peekable();
        if events.peek().is_none() {
            return;
        }
        let mut history = self.history.lock();
        for event in events {
            history.latest += 1;
            history.budget.add(event.0.len());
            history.events.push_back(event);
        }
        while history.budget.is_exceeded() {
            let oldest = history.events.pop_front().map_or(0, |event| event.0.len());
            history.budget.remove(oldest);
        }
        drop(history);
        self.published.notify_waiters();
    }

    pub fn revision(&self) -> u64 {
        self.history.lock().latest
    }

    pub fn budget(&self) -> Budget {
        self.history.lock().budget
    }

    pub fn watch(self: Arc<Self>, after: u64) -> impl Stream<Item = Result<Event, Status>> {
        futures_util::stream::try_unfold((self, after), |(events, seen)| async move {
            let event = loop {
                let published = events.published.notified();
                let next = events.history.lock().after(seen)?;
                match next {
                    Some(event) => break event,
                    None => published.await,
                }
            };
            Ok(Some((event, (events, seen + 1))))
        })
    }
}

impl History {
    fn after(&self, seen: u64) -> Result<Option<Event>, Status> {
        let oldest = self.latest - self.events.len() as u64;
        if !(oldest..=self.latest).contains(&seen) {
            let fault = if seen < oldest { "is too old" } else { "has not happened" };
            return Err(Status::out_of_range(format!(
                "revision {seen} {fault}: a watch can resume from {oldest} to {}; list again, and watch from there",
                self.latest
            )));
        }
        let Some(Announcement(encoded)) = self.events.get((seen - oldest) as usize) else { return Ok(None) };
        let event = Event::decode(&**encoded).map_err(|_| Status::data_loss("a stored event is damaged"))?;
        Ok(Some(Event { revision: seen + 1, ..event }))
    }
}
