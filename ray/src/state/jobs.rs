//! Jobs. A finished job stays live for as long as one of its actors does, since raylets need its config to restart them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use bytes::Bytes;
use muster_gcs::budget::{Budget, MIB};
use muster_gcs::machine::{Row, Rows, Table, Transition, Writes};
use muster_gcs::store::kv::Match;
use muster_gcs::store::{Contents, JOB_COUNTER};
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{ChannelType, JobTableData};
use prost::Message;

use super::packages::uris_of;
use super::step::{Effect, Event, Step, Turn};
use super::tables::{JOBS, take_records};
use crate::error::{Code, Error};
use crate::events::Record;
use crate::ids::{JobId, NodeId, under};
use crate::wire::{decoded, encoded};

const RUNNING: &str = "RUNNING";
const FINISHED: &str = "FINISHED";

pub struct Jobs {
    table: Table<JobId, Job, Bytes>,
    /// The running jobs, by their driver's node, which is nil if they name none.
    running: BTreeSet<(NodeId, JobId)>,
    /// How many registered actors each job has.
    actors: BTreeMap<JobId, usize>,
    last_id: i32,
}

#[derive(Clone)]
struct Job(JobTableData);

pub struct JobRows {
    rows: Rows<JobId, Job, Bytes>,
    running: usize,
}

impl JobRows {
    /// Live jobs first, so that a limit does not hide them.
    pub fn all(&self) -> impl Iterator<Item = JobTableData> {
        let live = self.rows.live(..).map(|(_, Job(record))| record.clone());
        live.chain(self.rows.ended(..).map(|(_, record)| decoded(record)))
    }

    /// Those of users.
    pub fn running(&self) -> impl Iterator<Item = (&JobId, &JobTableData)> {
        let live = self.rows.live(..).map(|(id, Job(record))| (id, record));
        live.filter(|(_, record)| !record.is_dead && !is_rays_own(record))
    }

    pub fn remembered(&self) -> usize {
        self.rows.remembered()
    }

    pub fn counts(&self) -> [(&'static str, usize); 2] {
        [(RUNNING, self.running().count()), (FINISHED, self.remembered() - self.running)]
    }

    pub(super) fn budgets(&self) -> [Budget; 2] {
        self.rows.budgets()
    }
}

impl Jobs {
    pub fn new() -> Self {
        let budget = Budget::new("ray_jobs", 100_000, 1024 * MIB);
        let history = Budget::new("ray_finished_jobs", 10_000, 64 * MIB);
        let table = Table::new(Some(JOBS), budget, history);
        Self { table, running: BTreeSet::new(), actors: BTreeMap::new(), last_id: 0 }
    }

    pub fn snapshot(&self) -> JobRows {
        JobRows { rows: self.table.snapshot(), running: self.running.len() }
    }

    pub fn is_running(&self, id: &JobId) -> bool {
        self.table.get(id).is_some_and(|Job(record)| !record.is_dead)
    }

    /// An unknown job has neither ended nor is running.
    pub fn has_ended(&self, id: &JobId) -> bool {
        self.table.knows(id) && !self.is_running(id)
    }

    pub fn namespace(&self, id: &JobId) -> String {
        let config = self.table.get(id).and_then(|Job(record)| record.config.as_ref());
        config.map(|config| config.ray_namespace.clone()).unwrap_or_default()
    }

    pub fn next_id(&mut self, turn: &mut Turn) -> Result<i32, Error> {
        let next = self.last_id.checked_add(1).ok_or_else(|| Code::Invalid.error("the job ids are used up"))?;
        self.set_last_id(next, turn);
        Ok(next)
    }

    /// A backup does not know which ids were given out after it, and their drivers may still be running.
    pub fn skip_ids_used_since_backup(&mut self, turn: &mut Turn) {
        const MORE_THAN_WERE_USED: i32 = 1_000_000;
        self.set_last_id(self.last_id.saturating_add(MORE_THAN_WERE_USED), turn);
    }

    /// A repeat changes nothing, so it cannot bring a finished job back.
    pub fn add(&mut self, record: JobTableData, step: &mut Step) -> Result<(), Error> {
        let id = JobId::parse(&record.job_id)?;
        if self.table.knows(&id) {
            return Ok(());
        }
        let now_ms = step.now.unix_ms();
        let job = Job(JobTableData { is_dead: false, start_time: now_ms, timestamp: now_ms as i64, ..record });
        self.table.budget.check_fits(job.bytes())?;
        let driver_node = job.driver_node();
        job.announce(id, "its driver has connected", step);
        step.raise(Event::PackagesHeld(job.packages()));
        self.running.insert((driver_node, id));
        step.emit(Effect::HostsDrivers(driver_node, true));
        self.table.insert(id, job);
        if step.is_dead(&driver_node) {
            self.finish(id, "its driver's node was already dead", step);
        }
        Ok(())
    }

    pub fn finish(&mut self, id: JobId, cause: &str, step: &mut Step) {
        if !self.is_running(&id) {
            return;
        }
        let job = self.table.get_mut(&id).expect("it is running");
        job.0.is_dead = true;
        job.0.end_time = step.now.unix_ms();
        job.0.timestamp = step.now.unix_ms() as i64;
        job.announce(id, cause, step);
        let node = job.driver_node();
        self.running.remove(&(node, id));
        if self.running.range((node, JobId::MIN)..=(node, JobId::NIL)).next().is_none() {
            step.emit(Effect::HostsDrivers(node, false));
        }
        step.raise(Event::PackagesReleased(job.packages()));
        step.raise(Event::JobEnded(id));
        step.emit(Effect::JobEnded(id));
        self.archive_if_unused(id, step);
    }

    pub fn on_node_died(&mut self, node: NodeId, step: &mut Step) {
        for id in under(&self.running, node) {
            self.finish(id, "its driver's node has died", step);
        }
    }

    pub fn on_actor_registered(&mut self, id: JobId) {
        *self.actors.entry(id).or_default() += 1;
    }

    pub fn on_actor_destroyed(&mut self, id: JobId, step: &mut Step) {
        let count = self.actors.get_mut(&id).expect("the actor was counted");
        *count -= 1;
        if *count == 0 {
            self.actors.remove(&id);
            self.archive_if_unused(id, step);
        }
    }

    /// Finished jobs are loaded as live too, and hold their packages, until [`Jobs::resume`].
    pub fn load(&mut self, contents: &mut Contents, step: &mut Step) -> anyhow::Result<()> {
        if let Some(counter) = contents.text(JOB_COUNTER, "") {
            self.last_id = counter.parse().context("the stored job counter is damaged")?;
        }
        for row in take_records(contents, JOBS) {
            let (id, record) = row?;
            let job = Job(record);
            step.raise(Event::PackagesHeld(job.packages()));
            if !job.0.is_dead {
                self.running.insert((job.driver_node(), id));
            }
            self.table.load(id, job);
        }
        Ok(())
    }

    /// Cleans up again after every finished job, since a crash may have come between its end and its cleaning up.
    pub fn resume(&mut self, step: &mut Step) {
        let finished = self.table.live(..).filter(|(_, job)| job.0.is_dead);
        for (id, job) in Vec::from_iter(finished.map(|(id, job)| (*id, job.clone()))) {
            step.raise(Event::PackagesReleased(job.packages()));
            if !self.actors.contains_key(&id) {
                delete_functions(id, step);
                self.table.load_ended(id, job.encode(), job.0.end_time);
            }
        }
        for (node, id) in self.running.clone() {
            step.emit(Effect::HostsDrivers(node, true));
            if node != NodeId::NIL && !step.is_alive(&node) {
                self.finish(id, "its driver's node was gone when the GCS restarted", step);
            }
        }
    }

    pub fn flush(&mut self, writes: &mut Writes) {
        self.table.flush(writes);
    }

    pub fn check_invariants(&self, jobs_of_actors: impl Iterator<Item = JobId>) {
        self.table.check_invariants();
        let running = self.table.live(..).filter(|(_, job)| !job.0.is_dead);
        assert_eq!(self.running, running.map(|(id, job)| (job.driver_node(), *id)).collect());
        let mut actors = BTreeMap::new();
        jobs_of_actors.for_each(|job| *actors.entry(job).or_default() += 1);
        assert_eq!(self.actors, actors);
        assert!(self.table.live(..).all(|(id, job)| !job.0.is_dead || actors.contains_key(id)));
    }

    fn set_last_id(&mut self, id: i32, turn: &mut Turn) {
        self.last_id = id;
        turn.put(JOB_COUNTER, "", || id.to_string());
    }

    /// Once a job has ended and its last actor has gone, nothing can call its functions again.
    fn archive_if_unused(&mut self, id: JobId, step: &mut Step) {
        if self.is_running(&id) || self.actors.contains_key(&id) {
            return;
        }
        if let Some(job) = self.table.remove(&id) {
            delete_functions(id, step);
            self.table.archive(id, job.encode(), job.0.end_time);
        }
    }
}

/// Of a job that was submitted through the dashboard.
pub fn submission_id(job: &JobTableData) -> Option<&String> {
    job.config.as_ref()?.metadata.get("job_submission_id")
}

/// Ray's dashboard and agents connect as drivers, and Ray's own listings leave them out by this.
fn is_rays_own(job: &JobTableData) -> bool {
    job.config.as_ref().is_some_and(|config| config.ray_namespace.starts_with("_ray_internal_"))
}

fn delete_functions(job: JobId, turn: &mut Turn) {
    for kind in ["RemoteFunction", "ActorClass", "FunctionsToRun"] {
        turn.emit(Effect::DeleteKeys { namespace: "fun", key: format!("{kind}:{job}:"), matching: Match::Prefix });
    }
}

impl Job {
    fn announce(&self, id: JobId, cause: &str, step: &mut Step) {
        step.publish(ChannelType::GcsJobChannel, id.bytes(), InnerMessage::JobMessage(self.encode()));
        let state = if self.0.is_dead { FINISHED } else { RUNNING };
        let (id, name) = (id.to_string(), submission_id(&self.0).cloned().unwrap_or_default());
        step.tell(
            "job",
            Transition { id, name, state: state.into(), cause: cause.into(), owner: None, is_failure: false },
        );
        step.record(Record::Job(self.0.clone().into()));
    }

    fn packages(&self) -> Vec<String> {
        uris_of(self.0.config.as_ref().and_then(|config| config.runtime_env_info.as_ref()))
    }

    fn driver_node(&self) -> NodeId {
        let named = self.0.driver_address.as_ref().and_then(|address| NodeId::parse(&address.node_id).ok());
        named.unwrap_or(NodeId::NIL)
    }
}

impl Row for Job {
    fn encode(&self) -> Bytes {
        encoded(&self.0)
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + 2 * self.0.encoded_len()
    }
}
