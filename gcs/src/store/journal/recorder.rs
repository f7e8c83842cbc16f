//! The events that are stored with each batch, for a watcher that comes to the next leader.

use std::collections::VecDeque;

use bytes::Bytes;
use muster_common::Time;
use muster_proto::store::EventsRecord;
use muster_proto::v1::Event;
use muster_proto::v1::event::Change;
use prost::Message;

use crate::budget::{Budget, MIB};
use crate::store::{EVENTS, Write};

/// An [`Event`] without its revision. Encoded, it takes a fraction of the memory.
#[derive(Clone)]
pub struct Announcement(pub(in crate::store) Bytes);

impl From<Change> for Announcement {
    fn from(change: Change) -> Self {
        Self(Event { revision: 0, changed_at_ms: Time::now().unix_ms(), change: Some(change) }.encode_to_vec().into())
    }
}

/// Keeps the table [`EVENTS`]: a row for each batch that has any, and only the latest rows.
pub(in crate::store) struct Recorder {
    latest: u64,
    /// The revision of each row's first event, and the row's size.
    rows: VecDeque<(u64, usize)>,
    budget: Budget,
}

impl Recorder {
    pub fn after(latest: u64) -> Self {
        Self { latest, rows: VecDeque::new(), budget: Budget::new("stored_events", 4096, 8 * MIB) }
    }

    pub(super) fn record(&mut self, events: Vec<Announcement>, batch: &mut Vec<Write>) {
        if events.is_empty() {
            return;
        }
        let record = EventsRecord { events: events.into_iter().map(|event| event.0).collect() };
        batch.push(Write::put(EVENTS, (self.latest + 1).to_be_bytes().to_vec(), record.encode_to_vec()));
        self.count(&record);
        // The newest row stays, since it says which revision is next.
        while self.budget.is_exceeded()
            && self.rows.len() > 1
            && let Some((first, bytes)) = self.rows.pop_front()
        {
            self.budget.remove(bytes);
            batch.push(Write::delete(EVENTS, first.to_be_bytes().to_vec()));
        }
    }

    pub fn count(&mut self, record: &EventsRecord) {
        self.rows.push_back((self.latest + 1, record.encoded_len()));
        self.budget.add(record.encoded_len());
        self.latest += record.events.len() as u64;
    }
}
