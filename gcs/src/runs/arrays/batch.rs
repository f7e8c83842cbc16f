//! The tasks that are neither untouched nor done: those on a node, and those that have come back to wait again.

use std::ops::RangeInclusive;

use anyhow::Context;
use bytes::Bytes;
use muster_common::RunId;
use muster_common::id::Id;
use muster_proto::store::{BatchRecord, StretchRecord};
use muster_proto::v1::{Cause, TaskResult};
use prost::Message;

use crate::machine::Row;
use crate::runs::run::{Ending, Place, Reason};

pub type BatchKey = Id<16, 'b'>;
pub type StretchKey = Id<12, 's'>;

pub fn batch_key(run: RunId, lease: u64) -> BatchKey {
    key(run, &lease.to_be_bytes())
}

pub fn stretch_key(run: RunId, stretch: Stretch) -> StretchKey {
    key(run, &stretch.start.to_be_bytes())
}

pub fn keys_of<const LEN: usize, const KIND: char>(run: RunId) -> RangeInclusive<Id<LEN, KIND>> {
    key(run, &[0; LEN])..=key(run, &[0xff; LEN])
}

pub fn run_of<const LEN: usize, const KIND: char>(key: &Id<LEN, KIND>) -> RunId {
    Id(std::array::from_fn(|at| key.0[at]))
}

fn key<const LEN: usize, const KIND: char>(run: RunId, rest: &[u8]) -> Id<LEN, KIND> {
    Id(std::array::from_fn(|at| run.0.get(at).copied().unwrap_or_else(|| rest[at - run.0.len()])))
}

/// The tasks at the positions `start..end`, which are all at the same attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub start: u32,
    pub end: u32,
    pub attempt: u32,
    /// How many of their earlier attempts used up no retry.
    pub free_retries: u32,
}

impl Stretch {
    pub fn len(self) -> u32 {
        self.end - self.start
    }

    /// How many retries each has used.
    pub fn paid(self) -> u32 {
        self.attempt.saturating_sub(self.free_retries)
    }

    pub fn contains(self, position: u32) -> bool {
        (self.start..self.end).contains(&position)
    }

    /// Takes off up to `count` of its first tasks.
    pub fn take(&mut self, count: u32) -> Self {
        let start = self.start;
        self.start += count.min(self.len());
        Self { start, end: self.start, ..*self }
    }

    pub fn restore(StretchRecord { start, end, attempt, free_retries }: StretchRecord) -> Self {
        Self { start, end: end.max(start), attempt, free_retries }
    }

    fn record(self) -> StretchRecord {
        StretchRecord { start: self.start, end: self.end, attempt: self.attempt, free_retries: self.free_retries }
    }
}

impl Row for Stretch {
    fn encode(&self) -> Bytes {
        self.record().encode_to_vec().into()
    }

    fn bytes(&self) -> usize {
        size_of::<Self>()
    }
}

/// Tasks that one lease runs, one after another.
#[derive(Clone)]
pub struct Batch {
    /// What the node was sent. It reports results in this order.
    pub launched: Stretch,
    /// Those of them that have no result, and that the node has not given back.
    pub open: Stretch,
    pub place: Place,
    /// Why it is being stopped while the rest of its array goes on.
    pub stop: Option<Ending>,
    pub started_at_ms: u64,
}

impl Batch {
    pub fn restore(record: Bytes) -> anyhow::Result<Self> {
        let record = BatchRecord::decode(record).context("a stored batch is damaged")?;
        let reason = match record.cause() {
            _ if record.cancelled => Reason::Cancelled,
            cause @ (Cause::Preempted | Cause::Requeued) => Reason::Interrupted(cause),
            _ => Reason::Lost,
        };
        Ok(Self {
            launched: Stretch::restore(record.launched.unwrap_or_default()),
            open: Stretch::restore(record.open.unwrap_or_default()),
            place: Place::restore(record.place.unwrap_or_default(), record.node_name)?,
            stop: (!record.stop_cause.is_empty()).then(|| Ending::new(reason, record.stop_cause)),
            started_at_ms: record.started_at_ms,
        })
    }

    pub fn stop_reason(&self) -> Option<Reason> {
        self.stop.as_ref().map(|stop| stop.reason)
    }

    /// Of all the `results` that its node has, those of its open tasks.
    pub fn unrecorded<'a>(&self, results: &'a [TaskResult]) -> &'a [TaskResult] {
        let new = results.get((self.open.start - self.launched.start) as usize..).unwrap_or_default();
        &new[..new.len().min(self.open.len() as usize)]
    }
}

impl Row for Batch {
    fn encode(&self) -> Bytes {
        let record = BatchRecord {
            launched: Some(self.launched.record()),
            open: Some(self.open.record()),
            place: Some(self.place.record()),
            node_name: self.place.node_name.clone(),
            stop_cause: self.stop.as_ref().map(|stop| stop.message.clone()).unwrap_or_default(),
            cause: self.stop_reason().map_or(Cause::Unspecified, Reason::cause).into(),
            cancelled: self.stop_reason() == Some(Reason::Cancelled),
            started_at_ms: self.started_at_ms,
        };
        record.encode_to_vec().into()
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.place.node_name.len()
    }
}
