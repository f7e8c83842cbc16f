//! The history behind `Watch`. A watcher is only a position in it, so one that stalls costs nothing.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::Stream;
use muster_common::Time;
use muster_proto::v1::Event;
use muster_proto::v1::event::Change;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use tonic::Status;

use crate::machine::{Budget, MIB};

pub struct Events {
    history: Mutex<History>,
    published: Notify,
}

struct History {
    /// Encoded, which takes a fraction of the memory.
    events: VecDeque<Box<[u8]>>,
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

    pub fn publish(&self, change: Change) {
        let mut history = self.history.lock();
        history.latest += 1;
        let event = Event { revision: history.latest, changed_at_ms: Time::now().unix_ms(), change: Some(change) };
        history.budget.add(event.encoded_len());
        history.events.push_back(event.encode_to_vec().into());
        while history.budget.is_exceeded() {
            let oldest = history.events.pop_front().map_or(0, |event| event.len());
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
        Ok(self
            .events
            .get((seen - oldest) as usize)
            .map(|event| Event::decode(&**event).expect("encoded by `publish`")))
    }
}
