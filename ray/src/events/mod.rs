//! The history that Ray's tools are built from. Each change of a node, job, actor or worker becomes a [`Record`], which
//! goes on as Ray's settings ask: to the aggregator in the head's agent, and to files.

mod aggregated;
mod files;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use muster_common::Time;
use muster_gcs::budget::{Budget, MIB};
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::events::{AddEventsRequest, RayEventsData, event_aggregator_service};
use muster_proto::ray::{ActorTableData, GcsNodeInfo, JobTableData, WorkerTableData};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;

use self::files::EventFiles;
use crate::agent::Agent;
use crate::config::Config;
use crate::server::Ray;

/// Under the 4 MiB that a gRPC server takes by default.
const BYTES_PER_CALL: usize = MIB;
const DEADLINE: Duration = Duration::from_secs(10);
/// An agent opens its port before it has added its services, and meanwhile answers that it lacks the call.
const TRIES_WHILE_STARTING: u32 = 30;

/// An entity as it is after a change.
#[derive(Clone, Debug)]
pub enum Record {
    Node(Box<GcsNodeInfo>),
    NodeDraining(Box<GcsNodeInfo>),
    Job(Box<JobTableData>),
    Actor { record: Box<ActorTableData>, was: Option<ActorState> },
    Worker(Box<WorkerTableData>),
}

pub struct Recorder {
    config: Config,
    for_aggregator: Backlog,
    for_files: Backlog,
}

/// When it is full, the oldest go.
struct Backlog {
    records: Mutex<(VecDeque<(Record, Time)>, Budget)>,
    has_grown: Notify,
}

impl Recorder {
    pub fn new(config: &Config) -> Self {
        let backlog = |name, most| Backlog {
            records: Mutex::new((VecDeque::new(), Budget::new(name, most, 64 * MIB))),
            has_grown: Notify::new(),
        };
        Self {
            for_aggregator: backlog("ray_events", config.events.max_queued),
            for_files: backlog("ray_export_events", 100_000),
            config: config.clone(),
        }
    }

    pub fn add(&self, record: Record) {
        if files::is_written(&record, &self.config.events) {
            self.for_files.push(record.clone());
        }
        let is_known = self.config.release.has_worker_events() || !matches!(record, Record::Worker(_));
        if self.config.events.aggregate_every.is_some() && is_known {
            self.for_aggregator.push(record);
        }
    }

    pub fn budgets(&self) -> [Budget; 2] {
        [&self.for_aggregator, &self.for_files].map(|backlog| backlog.records.lock().1)
    }
}

impl Record {
    fn bytes(&self) -> usize {
        match self {
            Self::Node(node) | Self::NodeDraining(node) => node.encoded_len(),
            Self::Job(job) => job.encoded_len(),
            Self::Actor { record, .. } => record.encoded_len(),
            Self::Worker(worker) => worker.encoded_len(),
        }
    }
}

impl Backlog {
    fn push(&self, record: Record) {
        let (records, budget) = &mut *self.records.lock();
        budget.add(record.bytes());
        records.push_back((record, Time::now()));
        while budget.is_exceeded()
            && let Some((oldest, _)) = records.pop_front()
        {
            budget.remove(oldest.bytes());
        }
        self.has_grown.notify_one();
    }

    /// The oldest, up to about [`BYTES_PER_CALL`].
    fn take(&self) -> Vec<(Record, Time)> {
        let (records, budget) = &mut *self.records.lock();
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while bytes < BYTES_PER_CALL
            && let Some((record, time)) = records.pop_front()
        {
            bytes += record.bytes();
            budget.remove(record.bytes());
            taken.push((record, time));
        }
        taken
    }

    async fn take_some(&self) -> Vec<(Record, Time)> {
        loop {
            match self.take() {
                none if none.is_empty() => self.has_grown.notified().await,
                some => return some,
            }
        }
    }
}

impl Ray {
    pub async fn keep_writing_events(self: Arc<Self>, log_directory: PathBuf) {
        let files = Arc::new(Mutex::new(EventFiles::new(log_directory, self.config.events.clone())));
        loop {
            let (records, files) = (self.recorder.for_files.take_some().await, files.clone());
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || files.lock().write(&records)).await {
                tracing::warn!(%error, "cannot write Ray's events to its log directory");
            }
        }
    }

    /// Events wait for the agent, which starts after the GCS.
    pub async fn keep_sending_events(self: Arc<Self>, agent: Arc<Agent>, period: Duration) {
        loop {
            let records = self.recorder.for_aggregator.take_some().await;
            let head = self.machine.stored().nodes.head().map(|head| head.info.node_id.clone()).unwrap_or_default();
            let origin = aggregated::Origin { session_name: self.session_name.clone(), node: head };
            let events = records.into_iter().flat_map(|(record, time)| origin.events_of(record, time)).collect();
            let request = AddEventsRequest { events_data: Some(RayEventsData { events, task_events_metadata: None }) };
            let mut unimplemented = 0;
            while let Err(status) = agent.call(&self, DEADLINE, event_aggregator_service::ADD_EVENTS, &request).await {
                tracing::debug!(%status, "the head's agent has not taken Ray's events");
                let may_pass = match status.code() {
                    tonic::Code::Unavailable | tonic::Code::DeadlineExceeded => true,
                    tonic::Code::Unimplemented => {
                        unimplemented += 1;
                        unimplemented < TRIES_WHILE_STARTING
                    }
                    _ => false,
                };
                if !may_pass {
                    tracing::warn!(cause = status.message(), "the head's agent refused some of Ray's events");
                    break;
                }
                tokio::time::sleep(period).await;
            }
        }
    }
}
