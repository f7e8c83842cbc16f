//! Every run that a client can ask about, whether it is in memory or only in the store.

use std::borrow::Cow;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytes::Bytes;
use itertools::{Either, EitherOrBoth, Itertools};
use muster_common::rpc::Caller;
use muster_common::{RunId, rpc, text};
use muster_proto::store::RunRecord;
use prost::Message;
use tonic::Status;

use super::inputs::RecentInputs;
use crate::blocking::look_up;
use crate::machine::Found;
use crate::placement::Seq;
use crate::runs::history::{IDS, NAMES, RUNS, name_key, seq_key};
use crate::runs::lifecycle::RunList;
use crate::runs::run::{Run, Spec};
use crate::runs::snapshot::Snapshot;
use crate::store::cold::{Cold, Direction, in_direction};
use crate::store::{Format, Journal};

/// Its methods that are not `async` may wait for the disk.
#[derive(Clone)]
pub struct Catalog {
    pub(super) hot: Arc<Snapshot>,
    pub(super) cold: Cold,
    pub(super) format: Format,
    pub(super) inputs: Arc<RecentInputs>,
    caller: Caller,
}

impl Catalog {
    pub fn new(stored: Arc<Snapshot>, journal: &Journal) -> Self {
        Self {
            hot: stored,
            cold: journal.cold(),
            format: journal.format(),
            inputs: Arc::default(),
            caller: Caller::Anonymous,
        }
    }

    /// So that it need not read again what an earlier catalog has read.
    pub fn sharing(self, inputs: Arc<RecentInputs>) -> Self {
        Self { inputs, ..self }
    }

    /// A name then means the caller's own run, if they have a recent one of that name.
    pub fn for_caller(self, caller: &Caller) -> Self {
        Self { caller: caller.clone(), ..self }
    }

    pub fn in_memory(&self) -> &RunList {
        &self.hot.runs
    }

    /// Like [`Catalog::find`], and safe on a serving thread.
    pub async fn fetch(&self, reference: &str) -> Result<Run, Status> {
        if let Some(found) = self.find_exactly_in_memory(reference) {
            return found.cloned();
        }
        let reference = reference.to_owned();
        self.read(move |catalog| catalog.find(&reference)).await
    }

    /// Returns the run that has this id already, or else the spec with its dependencies found.
    pub async fn vet(&self, id: RunId, mut spec: Spec) -> Result<Either<Run, Spec>, Status> {
        self.read(move |catalog| {
            if let Some(known) = catalog.get(id)? {
                return Ok(Either::Left(known));
            }
            spec.find_dependencies(|reference| catalog.find(reference).map(|run| run.as_dependency()))?;
            Ok(Either::Right(spec))
        })
        .await
    }

    /// The run that a user means by an id, a name, or the start of an id, in that order.
    pub fn find(&self, reference: &str) -> Result<Run, Status> {
        if let Some(found) = self.find_exactly_in_memory(reference) {
            return found.cloned();
        }
        let named = self.finished(Some(reference), .., Direction::Descending)?.next().transpose()?;
        if let Some(run) = named {
            return Ok(run);
        }
        let found = match self.hot.runs.rows.find(reference) {
            Found::Nothing => self.find_stored_by_prefix(reference).map_err(unreadable)?,
            found => found,
        };
        self.get(the_one(found, reference)?)?.ok_or_else(|| no_such_run(reference))
    }

    pub fn get(&self, id: RunId) -> Result<Option<Run>, Status> {
        match self.hot.runs.rows.get_any(&id) {
            None if self.has_more_in_the_store() => {
                let seq = self.cold.get(IDS, id.bytes()).map_err(unreadable)?;
                Ok(seq.map(|seq| self.stored_run(seq)).transpose()?.flatten())
            }
            in_memory => Ok(in_memory.cloned()),
        }
    }

    /// Runs by their places in the queue, finished or not. With a `name`, it may leave out those of other names.
    pub fn in_order<'a>(
        &'a self,
        name: Option<&'a str>,
        seqs: (Bound<Seq>, Bound<Seq>),
        direction: Direction,
    ) -> Result<impl Iterator<Item = Result<Cow<'a, Run>, Status>>, Status> {
        let in_memory = in_direction(self.hot.runs.in_order(seqs, !self.has_more_in_the_store()), direction);
        let merged = in_memory.merge_join_by(self.finished(name, seqs, direction)?, move |run, stored| {
            stored.as_ref().map_or(std::cmp::Ordering::Greater, |stored| direction.order(run.seq.cmp(&stored.seq)))
        });
        Ok(merged.map(|run| match run {
            EitherOrBoth::Left(run) | EitherOrBoth::Both(run, _) => Ok(Cow::Borrowed(run)),
            EitherOrBoth::Right(stored) => stored.map(Cow::Owned),
        }))
    }

    fn has_more_in_the_store(&self) -> bool {
        self.hot.history.runs > self.hot.runs.rows.history.entries as u64
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Self) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        if !self.has_more_in_the_store() {
            return read(self);
        }
        let catalog = self.clone();
        look_up(move || read(&catalog)).await?
    }

    /// By a whole id or a name, which nothing in the store can outrank.
    fn find_exactly_in_memory(&self, reference: &str) -> Option<Result<&Run, Status>> {
        let rows = &self.hot.runs.rows;
        match self.find_callers_own(reference).unwrap_or_else(|| rows.find(reference)) {
            Found::One(id) => {
                let run = rows.get_any(&id)?;
                (run.spec.name == reference || RunId::from_hex(reference) == Ok(id)).then_some(Ok(run))
            }
            shared @ Found::SharedName(..) => the_one(shared, reference).err().map(Err),
            Found::SharedPrefix(..) | Found::Nothing => None,
        }
    }

    fn find_callers_own(&self, name: &str) -> Option<Found<RunId>> {
        let (rows, owner) = (&self.hot.runs.rows, &self.caller.token()?.info.user);
        if RunId::from_hex(name).is_ok() {
            return None;
        }
        let is_own = |id: &RunId| rows.get_any(id).is_some_and(|run| run.spec.owner == *owner);
        let mut unfinished = rows.named(name, true).filter(is_own);
        match (unfinished.next(), unfinished.next()) {
            (Some(one), Some(other)) => Some(Found::SharedName(one, other)),
            (one, _) => one.or_else(|| rows.named(name, false).find(is_own)).map(Found::One),
        }
    }

    fn find_stored_by_prefix(&self, prefix: &str) -> anyhow::Result<Found<RunId>> {
        let (Some(ids), true) = (RunId::starting_with(prefix), self.has_more_in_the_store()) else {
            return Ok(Found::Nothing);
        };
        let rows = self.cold.scan(IDS, ids.start().bytes()..=ids.end().bytes(), Direction::Ascending)?;
        let ids: Vec<_> = rows.take(2).map(|row| anyhow::Ok(RunId::parse(&row?.0)?)).try_collect()?;
        Ok(match ids[..] {
            [] => Found::Nothing,
            [only] => Found::One(only),
            [first, second, ..] => Found::SharedPrefix(first, second),
        })
    }

    /// From the store, and none if memory has them all.
    fn finished(
        &self,
        name: Option<&str>,
        seqs: impl RangeBounds<Seq>,
        direction: Direction,
    ) -> Result<Box<dyn Iterator<Item = Result<Run, Status>> + '_>, Status> {
        if !self.has_more_in_the_store() {
            return Ok(Box::new(std::iter::empty()));
        }
        let key = |seq: &Seq| name.map_or_else(|| seq_key(*seq), |name| name_key(name, *seq));
        let bound = |bound: Bound<&Seq>, furthest| match bound {
            Bound::Unbounded => Bound::Included(key(furthest)),
            bound => bound.map(key),
        };
        let keys = (bound(seqs.start_bound(), &0), bound(seqs.end_bound(), &Seq::MAX));
        let rows = self.cold.scan(if name.is_some() { NAMES } else { RUNS }, keys, direction).map_err(unreadable)?;
        let values = rows.map(|row| row.map(|(_, value)| value).map_err(unreadable));
        Ok(match name {
            Some(_) => Box::new(values.filter_map(|seq| seq.and_then(|seq| self.stored_run(seq)).transpose())),
            None => Box::new(values.map(|record| decode(record?))),
        })
    }

    pub(super) fn stored_run(&self, seq: Bytes) -> Result<Option<Run>, Status> {
        self.cold.get(RUNS, seq).map_err(unreadable)?.map(decode).transpose()
    }
}

fn decode(record: Bytes) -> Result<Run, Status> {
    let restore = || Run::restore(RunRecord::decode(record)?, Default::default(), muster_common::Time::NEVER);
    restore().map_err(unreadable)
}

fn the_one(found: Found<RunId>, reference: &str) -> Result<RunId, Status> {
    let ambiguous = |why| Err(Status::invalid_argument(format!("{} is ambiguous: {why}", text::excerpt(reference))));
    match found {
        Found::One(id) => Ok(id),
        Found::SharedName(a, b) => {
            ambiguous(format!("the unfinished runs {a} and {b} both have that name; give an id"))
        }
        Found::SharedPrefix(a, b) => ambiguous(format!("it starts both {a} and {b}; give more of the id")),
        Found::Nothing => Err(no_such_run(reference)),
    }
}

pub(super) fn no_such_run(reference: &str) -> Status {
    Status::not_found(format!("there is no run {}; `muster ps --all` lists them", text::excerpt(reference)))
}

pub(super) fn unreadable(error: anyhow::Error) -> Status {
    rpc::unavailable(format!("cannot read the history of runs: {error:#}"))
}
