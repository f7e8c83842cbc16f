//! The attempts that are remembered, each merged from the parts that its owner and its executor report.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use muster_common::Time;
use muster_common::id::Id;
use muster_gcs::machine::Archive;
use muster_gcs::machine::{Budget, MIB};
use muster_proto::ray::{self, ErrorType, RayErrorInfo, TaskInfoEntry, TaskStateUpdate, TaskStatus, TaskType};
use prost::Message;

use crate::config::Config;
use crate::ids::{JobId, TaskId, WorkerId};
use crate::wire::{decoded, encoded};

/// A task, and which attempt at it.
type Key = (TaskId, i32);

/// The order of eviction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interest {
    Finished,
    ActorTask,
    Other,
}

#[derive(Clone)]
pub struct Attempt {
    pub events: Bytes,
    pub job: JobId,
    /// Set while the attempt has neither finished nor failed.
    running_on: Option<WorkerId>,
    pub is_over: bool,
    pub arrival: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Dropped {
    pub attempts: i32,
    pub profile_events: i32,
}

pub struct Store {
    pub attempts: Archive<Key, Attempt, (Interest, u64)>,
    pub running: BTreeSet<(WorkerId, Key)>,
    /// Attempts that were evicted, or that a worker dropped. A later part alone would show a task in a false state.
    pub incomplete: Archive<Key, ()>,
    pub dropped: Archive<JobId, Dropped>,
    arrivals: u64,
    max_profile_events: usize,
}

impl Store {
    pub fn new(config: &Config) -> Self {
        Self {
            attempts: Archive::new(Budget::new("ray_task_events", config.max_task_events, 512 * MIB)),
            running: BTreeSet::new(),
            incomplete: Archive::new(Budget::new("ray_dropped_tasks", 100_000, 16 * MIB)),
            dropped: Archive::new(Budget::new("ray_dropped_task_counts", 10_000, MIB)),
            arrivals: 0,
            max_profile_events: config.max_profile_events,
        }
    }

    /// `None` if the news was skipped.
    pub fn merge(&mut self, news: ray::TaskEvents) -> Option<()> {
        let key = (TaskId::parse(&news.task_id).ok()?, news.attempt_number);
        if self.incomplete.contains(&key) {
            return None;
        }
        let old = self.attempts.get(&key).cloned();
        let mut events: ray::TaskEvents = old.as_ref().map(|old| decoded(&old.events)).unwrap_or_default();
        let info = merged::<TaskInfoEntry>(&events.task_info, &news.task_info)?;
        let update = merged::<TaskStateUpdate>(&events.state_updates, &news.state_updates)?;
        if news.task_info.is_some() {
            events.task_info = info.as_ref().map(encoded);
        }
        if news.state_updates.is_some() {
            events.state_updates = update.as_ref().map(encoded);
        }
        let job = job_of(&key.0, &news.job_id);
        if let Some(mut profile) = news.profile_events {
            profile.events.splice(..0, events.profile_events.take().unwrap_or_default().events);
            let surplus = profile.events.drain(..profile.events.len().saturating_sub(self.max_profile_events)).count();
            self.count_dropped(job, Dropped { attempts: 0, profile_events: surplus as i32 });
            events.profile_events = Some(profile);
        }
        events.task_id = news.task_id;
        events.attempt_number = news.attempt_number;
        events.job_id = job.bytes();

        let reached =
            |state: TaskStatus| update.as_ref().is_some_and(|update| update.state_ts_ns.contains_key(&state.into()));
        let is_over = reached(TaskStatus::Finished) || reached(TaskStatus::Failed);
        let interest = match info.map(|info| info.r#type()) {
            _ if reached(TaskStatus::Finished) => Interest::Finished,
            Some(TaskType::ActorTask) => Interest::ActorTask,
            _ => Interest::Other,
        };
        let running_on = update.and_then(|update| WorkerId::parse(&update.worker_id?).ok()).filter(|_| !is_over);
        self.arrivals += 1;
        // A task that has just finished is the newest of the finished, however long it ran.
        let arrival = old.as_ref().filter(|old| old.is_over == is_over).map_or(self.arrivals, |old| old.arrival);
        self.unindex(key, old.as_ref());
        self.running.extend(running_on.map(|worker| (worker, key)));
        let events = encoded(&events);
        let bytes = events.len();
        let attempt = Attempt { events, job, running_on, is_over, arrival };
        for (evicted, attempt) in self.attempts.insert(key, attempt, (interest, arrival), bytes) {
            self.give_up(evicted, Some(attempt));
        }
        Some(())
    }

    /// `delay` is how long ago the failure really was.
    pub fn fail(&mut self, (task, attempt_number): Key, error_message: String, delay: Duration) {
        let failed_at_ns = Time::now().unix_ns().saturating_sub(delay.as_nanos() as i64);
        let update = TaskStateUpdate {
            state_ts_ns: [(TaskStatus::Failed.into(), failed_at_ns)].into(),
            error_info: Some(encoded(&RayErrorInfo { error_message, error_type: ErrorType::WorkerDied.into() })),
            ..Default::default()
        };
        let job_id = self.attempts.get(&(task, attempt_number)).map(|attempt| attempt.job.bytes()).unwrap_or_default();
        self.merge(ray::TaskEvents {
            task_id: task.bytes(),
            attempt_number,
            job_id,
            state_updates: Some(encoded(&update)),
            ..Default::default()
        });
    }

    pub fn give_up(&mut self, key: Key, attempt: Option<Attempt>) {
        self.unindex(key, attempt.as_ref());
        if !self.incomplete.contains(&key) {
            self.arrivals += 1;
            let _ = self.incomplete.insert(key, (), self.arrivals, 0);
            let job = attempt.map_or(job_of(&key.0, &[]), |attempt| attempt.job);
            self.count_dropped(job, Dropped { attempts: 1, profile_events: 0 });
        }
    }

    fn unindex(&mut self, key: Key, attempt: Option<&Attempt>) {
        if let Some(worker) = attempt.and_then(|attempt| attempt.running_on) {
            self.running.remove(&(worker, key));
        }
    }

    pub fn count_dropped(&mut self, job: JobId, more: Dropped) {
        if more.attempts > 0 || more.profile_events > 0 {
            let old = self.dropped.get(&job).copied().unwrap_or_default();
            let _ = self.dropped.insert(job, old.plus(more), self.arrivals, 0);
        }
    }
}

impl Dropped {
    pub fn plus(self, more: Self) -> Self {
        Self {
            attempts: self.attempts.saturating_add(more.attempts),
            profile_events: self.profile_events.saturating_add(more.profile_events),
        }
    }
}

/// Protobuf's merge of two optional parts. `None` if the new one cannot be read.
fn merged<M: Message + Default>(old: &Option<Bytes>, new: &Option<Bytes>) -> Option<Option<M>> {
    let mut merged = None;
    for part in old.iter().chain(new) {
        merged.get_or_insert_with(M::default).merge(part.clone()).ok()?;
    }
    Some(merged)
}

/// The job that the event names, or else the one in which its task's id ends.
fn job_of(task: &TaskId, named: &[u8]) -> JobId {
    let [.., a, b, c, d] = task.0;
    JobId::parse(named).unwrap_or(Id([a, b, c, d]))
}
