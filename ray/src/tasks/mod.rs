//! Task events, for the state API and the dashboard. They are kept in memory only, encoded, and the oldest of the
//! least interesting go first.
//!
//! All work on them is done off the serving threads: a batch has up to 10,000 events, and a query reads up to 100,000.

mod cache;
mod convert;
mod query;
mod store;

use std::sync::Arc;
use std::time::Duration;

use muster_common::Time;
use muster_gcs::blocking::BlockingQueue;
use muster_gcs::budget::{Budget, MIB};
use muster_proto::ray::{GetTaskEventsReply, GetTaskEventsRequest, TaskEventData};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::mpsc;
use tonic::Status;

pub use convert::from_ray_events;

use self::store::AttemptStore;
use crate::config::Config;
use crate::error::Error;
use crate::ids::{JobId, WorkerId};

/// Of workers, and of jobs. The tasks of any more stay in the state that they last reported.
const MOST_PENDING_ENDS: usize = 100_000;

pub struct TaskEvents {
    shared: Arc<Shared>,
    dead_workers: mpsc::Sender<(Time, End)>,
    ended_jobs: mpsc::Sender<(Time, End)>,
}

struct Shared {
    store: Mutex<AttemptStore>,
    /// As of the last change, so that a reader of these waits for no batch.
    budgets: Mutex<[Budget; 3]>,
    queue: BlockingQueue,
}

/// Something whose unfinished tasks have failed with it.
enum End {
    Worker { id: WorkerId, cause: String },
    Job(JobId),
}

impl TaskEvents {
    pub fn start(config: &Config) -> Self {
        let store = AttemptStore::new(config);
        let queue = BlockingQueue::new(1, Budget::new("ray_task_event_calls", 4096, 256 * MIB));
        let shared = Arc::new(Shared { budgets: Mutex::new(store.budgets()), store: Mutex::new(store), queue });
        let [dead_workers, ended_jobs] = [config.fail_tasks_after_worker, config.fail_tasks_after_job].map(|delay| {
            let (sender, ends) = mpsc::channel(MOST_PENDING_ENDS);
            tokio::spawn(shared.clone().keep_failing_tasks(ends, delay));
            sender
        });
        Self { shared, dead_workers, ended_jobs }
    }

    pub async fn add(&self, data: TaskEventData) -> Result<(), Status> {
        let shared = self.shared.clone();
        self.shared.queue.run(data.encoded_len(), move || shared.change(|store| store.add(data))).await
    }

    pub async fn query(&self, request: GetTaskEventsRequest) -> Result<GetTaskEventsReply, Error> {
        let shared = self.shared.clone();
        Ok(self.shared.queue.run(request.encoded_len(), move || query::answer(&shared.store.lock(), request)).await??)
    }

    pub fn on_worker_died(&self, id: WorkerId, cause: String) {
        let _ = self.dead_workers.try_send((Time::now(), End::Worker { id, cause }));
    }

    pub fn on_job_ended(&self, job: JobId) {
        let _ = self.ended_jobs.try_send((Time::now(), End::Job(job)));
    }

    pub fn queue_depth(&self) -> usize {
        self.shared.queue.depth()
    }

    pub fn budgets(&self) -> [Budget; 3] {
        *self.shared.budgets.lock()
    }
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut AttemptStore)) {
        let mut store = self.store.lock();
        change(&mut store);
        *self.budgets.lock() = store.budgets();
    }

    /// The delay lets the last events of the tasks that did finish arrive.
    async fn keep_failing_tasks(self: Arc<Self>, mut ends: mpsc::Receiver<(Time, End)>, delay: Duration) {
        while let Some((ended_at, end)) = ends.recv().await {
            if Time::now() < ended_at + delay {
                tokio::time::sleep(ended_at + delay - Time::now()).await;
            }
            let shared = self.clone();
            let fail = move |store: &mut AttemptStore| match end {
                End::Worker { id, cause } => store.fail_tasks_of_worker(id, &cause, ended_at),
                End::Job(job) => store.fail_tasks_of_job(job, ended_at),
            };
            if self.queue.run_unrefused(move || shared.change(fail)).await.is_err() {
                break;
            }
        }
    }
}
