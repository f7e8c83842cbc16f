//! The attempts that are remembered, each merged from the parts that its owner and its executor report.

use std::collections::BTreeSet;

use bytes::Bytes;
use muster_common::Time;
use muster_common::id::Id;
use muster_gcs::budget::{Budget, MIB};
use muster_proto::ray::{
    self, ErrorType, RayErrorInfo, TaskEventData, TaskInfoEntry, TaskStateUpdate, TaskStatus, TaskType,
};
use prost::Message;

use super::cache::RankedCache;
use crate::config::Config;
use crate::ids::{JobId, TaskId, WorkerId};
use crate::wire::{decoded, encoded};

/// A task, and which attempt at it.
type AttemptId = (TaskId, i32);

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
    is_over: bool,
    pub arrival: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Dropped {
    pub attempts: i32,
    pub profile_events: i32,
}

pub struct AttemptStore {
    pub attempts: RankedCache<AttemptId, Attempt, (Interest, u64)>,
    running: BTreeSet<(WorkerId, AttemptId)>,
    /// Attempts that were evicted, or that a worker dropped. A later part alone would show a task in a false state.
    incomplete: RankedCache<AttemptId, ()>,
    pub dropped: RankedCache<JobId, Dropped>,
    arrivals: u64,
    max_profile_events: usize,
}

impl AttemptStore {
    pub fn new(config: &Config) -> Self {
        Self {
            attempts: RankedCache::new(Budget::new("ray_task_events", config.max_task_events, 512 * MIB)),
            running: BTreeSet::new(),
            incomplete: RankedCache::new(Budget::new("ray_dropped_tasks", 100_000, 16 * MIB)),
            dropped: RankedCache::new(Budget::new("ray_dropped_task_counts", 10_000, MIB)),
            arrivals: 0,
            max_profile_events: config.max_profile_events,
        }
    }

    pub fn budgets(&self) -> [Budget; 3] {
        [self.attempts.budget, self.incomplete.budget, self.dropped.budget]
    }

    pub fn add(&mut self, data: TaskEventData) {
        let job = JobId::parse(&data.job_id).unwrap_or(JobId::NIL);
        self.count_dropped(job, Dropped { attempts: 0, profile_events: data.num_profile_events_dropped });
        for attempt in data.dropped_task_attempts {
            if let Ok(task) = TaskId::parse(&attempt.task_id) {
                let key = (task, attempt.attempt_number);
                let removed = self.attempts.remove(&key);
                self.give_up(key, removed);
            }
        }
        for events in data.events_by_task {
            self.merge(events);
        }
    }

    pub fn fail_tasks_of_worker(&mut self, worker: WorkerId, cause: &str, at: Time) {
        let all = (worker, (TaskId::MIN, i32::MIN))..=(worker, (TaskId::NIL, i32::MAX));
        for (_, key) in Vec::from_iter(self.running.range(all).copied()) {
            self.fail(key, format!("Worker running the task ({worker}) died with {cause}"), at);
        }
    }

    pub fn fail_tasks_of_job(&mut self, job: JobId, at: Time) {
        let text = format!("Job finishes ({job}) as its driver exits, so its unfinished tasks are marked as failed.");
        let unfinished = self.attempts.range(..).filter(|(_, attempt)| attempt.job == job && !attempt.is_over);
        for key in Vec::from_iter(unfinished.map(|(key, _)| *key)) {
            self.fail(key, text.clone(), at);
        }
    }

    /// Events that name no task, or cannot be read, are skipped: their sender cannot mend them.
    fn merge(&mut self, news: ray::TaskEvents) {
        let Ok(task) = TaskId::parse(&news.task_id) else { return };
        let key = (task, news.attempt_number);
        if self.incomplete.contains(&key) {
            return;
        }
        let old = self.attempts.get(&key).cloned();
        let mut events: ray::TaskEvents = old.as_ref().map(|old| decoded(&old.events)).unwrap_or_default();
        let Ok(info) = merged::<TaskInfoEntry>(&events.task_info, &news.task_info) else { return };
        let Ok(update) = merged::<TaskStateUpdate>(&events.state_updates, &news.state_updates) else { return };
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
        let worker = update.and_then(|update| WorkerId::parse(&update.worker_id?).ok());
        let running_on = if is_over { None } else { worker };
        self.arrivals += 1;
        // A task that has just finished is the newest of the finished, however long it ran.
        let arrival = old.as_ref().filter(|old| old.is_over == is_over).map_or(self.arrivals, |old| old.arrival);
        self.unindex(key, old.as_ref());
        if let Some(worker) = running_on {
            self.running.insert((worker, key));
        }
        let events = encoded(&events);
        let bytes = events.len();
        let attempt = Attempt { events, job, running_on, is_over, arrival };
        for (evicted, attempt) in self.attempts.insert(key, attempt, (interest, arrival), bytes) {
            self.give_up(evicted, Some(attempt));
        }
    }

    fn fail(&mut self, (task, attempt_number): AttemptId, error_message: String, at: Time) {
        let update = TaskStateUpdate {
            state_ts_ns: [(TaskStatus::Failed.into(), at.unix_ns())].into(),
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

    fn give_up(&mut self, key: AttemptId, attempt: Option<Attempt>) {
        self.unindex(key, attempt.as_ref());
        if !self.incomplete.contains(&key) {
            self.arrivals += 1;
            self.incomplete.insert(key, (), self.arrivals, 0);
            let job = attempt.map_or(job_of(&key.0, &[]), |attempt| attempt.job);
            self.count_dropped(job, Dropped { attempts: 1, profile_events: 0 });
        }
    }

    fn unindex(&mut self, key: AttemptId, attempt: Option<&Attempt>) {
        if let Some(worker) = attempt.and_then(|attempt| attempt.running_on) {
            self.running.remove(&(worker, key));
        }
    }

    fn count_dropped(&mut self, job: JobId, more: Dropped) {
        if more.attempts > 0 || more.profile_events > 0 {
            let old = self.dropped.get(&job).copied().unwrap_or_default();
            self.dropped.insert(job, old.plus(more), self.arrivals, 0);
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

/// Protobuf's merge of two optional parts.
fn merged<M: Message + Default>(old: &Option<Bytes>, new: &Option<Bytes>) -> Result<Option<M>, prost::DecodeError> {
    let mut merged = None;
    for part in old.iter().chain(new) {
        merged.get_or_insert_with(M::default).merge(part.clone())?;
    }
    Ok(merged)
}

/// The job that the event names, or else the one in which its task's id ends.
fn job_of(task: &TaskId, named: &[u8]) -> JobId {
    let [.., a, b, c, d] = task.0;
    JobId::parse(named).unwrap_or(Id([a, b, c, d]))
}
