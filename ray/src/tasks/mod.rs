//! Task events, for the state API and the dashboard. They are kept in memory only, encoded, and the oldest of the
//! least interesting go first.

mod convert;
mod query;
mod store;

use std::time::Duration;

use muster_gcs::machine::Budget;
use muster_proto::ray::TaskEventData;
use parking_lot::Mutex;

pub use convert::from_ray_events;

use self::store::{Dropped, Store};
use crate::config::Config;
use crate::ids::{JobId, TaskId, WorkerId};

pub struct TaskEvents(Mutex<Store>);

/// Runs work on the store off the serving threads: a batch has up to 10,000 events and a query reads up to 100,000,
/// which no other call should wait for. One at a time, since more would only queue for the store's lock.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, tonic::Status> {
    static TURN: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(1);
    let turn = TURN.acquire().await;
    tokio::task::spawn_blocking(move || (work(), turn).0)
        .await
        .map_err(|_| tonic::Status::unavailable("the GCS is stopping"))
}

impl TaskEvents {
    pub fn new(config: &Config) -> Self {
        Self(Mutex::new(Store::new(config)))
    }

    /// Events that name no task, or cannot be read, are skipped: their sender cannot mend them.
    pub fn add(&self, data: TaskEventData) {
        let mut store = self.0.lock();
        let job = JobId::parse(&data.job_id).unwrap_or(JobId::NIL);
        store.count_dropped(job, Dropped { attempts: 0, profile_events: data.num_profile_events_dropped });
        for attempt in data.dropped_task_attempts {
            if let Ok(task) = TaskId::parse(&attempt.task_id) {
                let key = (task, attempt.attempt_number);
                let removed = store.attempts.remove(&key);
                store.give_up(key, removed);
            }
        }
        for events in data.events_by_task {
            store.merge(events);
        }
    }

    pub fn on_worker_died(&self, worker: WorkerId, cause: &str, delay: Duration) {
        let mut store = self.0.lock();
        let all = (worker, (TaskId::MIN, i32::MIN))..=(worker, (TaskId::NIL, i32::MAX));
        for (_, key) in Vec::from_iter(store.running.range(all).copied()) {
            store.fail(key, format!("Worker running the task ({worker}) died with {cause}"), delay);
        }
    }

    pub fn on_job_ended(&self, job: JobId, delay: Duration) {
        let mut store = self.0.lock();
        let unfinished = store.attempts.range(..).filter(|(_, attempt)| attempt.job == job && !attempt.is_over);
        for key in Vec::from_iter(unfinished.map(|(key, _)| *key)) {
            let text =
                format!("Job finishes ({job}) as its driver exits, so its unfinished tasks are marked as failed.");
            store.fail(key, text, delay);
        }
    }

    pub fn budgets(&self) -> [Budget; 3] {
        let store = self.0.lock();
        [store.attempts.budget, store.incomplete.budget, store.dropped.budget]
    }
}
