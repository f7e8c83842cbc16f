//! Jobs. A finished job is kept for as long as one of its actors is, since raylets need its config to restart them.

use std::collections::BTreeMap;

use anyhow::Context;
use bytes::Bytes;
use muster_gcs::machine::Archive;
use muster_gcs::machine::{Budget, MIB};
use muster_gcs::store::kv::Match;
use muster_gcs::store::{Contents, JOB_COUNTER};
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{ChannelType, JobTableData};
use prost::Message;

use super::packages::uris_of;
use super::{Effect, JOBS, State, Turn, publish};
use crate::ids::{JobId, NodeId};
use crate::refusal::{Code, Refusal};
use crate::wire::{decoded, encoded};

pub struct Jobs {
    /// With the bytes that each was admitted with.
    in_use: BTreeMap<JobId, (JobTableData, usize)>,
    budget: Budget,
    finished: Archive<JobId, Bytes>,
    /// How many registered actors each job has.
    actors: BTreeMap<JobId, usize>,
    counter: i32,
}

impl Jobs {
    pub(super) fn new() -> Self {
        Self {
            in_use: BTreeMap::new(),
            budget: Budget::new("ray_jobs", 100_000, 1024 * MIB),
            finished: Archive::new(Budget::new("ray_finished_jobs", 10_000, 64 * MIB)),
            actors: BTreeMap::new(),
            counter: 0,
        }
    }

    /// Running jobs first, so that a limit does not hide them.
    pub fn all(&self) -> impl Iterator<Item = JobTableData> {
        self.in_use.values().map(|(job, _)| job.clone()).chain(self.finished.values().map(decoded))
    }

    pub fn has_ended(&self, id: &JobId) -> bool {
        self.in_use.get(id).map_or_else(|| self.finished.contains(id), |(job, _)| job.is_dead)
    }

    pub(super) fn is_running(&self, id: &JobId) -> bool {
        self.in_use.get(id).is_some_and(|(job, _)| !job.is_dead)
    }

    pub(super) fn namespace(&self, id: &JobId) -> String {
        let config = self.in_use.get(id).and_then(|(job, _)| job.config.as_ref());
        config.map(|config| config.ray_namespace.clone()).unwrap_or_default()
    }

    pub(super) fn on_actor_registered(&mut self, job: JobId) {
        *self.actors.entry(job).or_default() += 1;
    }

    pub(super) fn budgets(&self) -> [Budget; 2] {
        [self.budget, self.finished.budget]
    }

    fn insert(&mut self, id: JobId, job: JobTableData) {
        let bytes = footprint(&job);
        self.budget.add(bytes);
        self.in_use.insert(id, (job, bytes));
    }
}

impl State {
    pub fn next_job_id(&mut self, turn: &mut Turn) -> Result<i32, Refusal> {
        let next = self.jobs.counter.checked_add(1).ok_or_else(|| Code::Invalid.refuse("the job ids are used up"))?;
        self.jobs.counter = next;
        turn.put(JOB_COUNTER, "", || next.to_string());
        Ok(next)
    }

    /// A repeat changes nothing, so it cannot bring a finished job back.
    pub fn add_job(&mut self, mut job: JobTableData, turn: &mut Turn) -> Result<(), Refusal> {
        let id = JobId::parse(&job.job_id)?;
        if self.jobs.in_use.contains_key(&id) || self.jobs.has_ended(&id) {
            return Ok(());
        }
        job.is_dead = false;
        job.start_time = turn.now.unix_ms();
        job.timestamp = turn.now.unix_ms() as i64;
        self.jobs.budget.check_fits(footprint(&job))?;
        announce(id, &job, turn);
        self.packages.hold(&packages_of(&job));
        let is_driver_gone = driver_node(&job).is_some_and(|node| self.is_dead(&node));
        self.jobs.insert(id, job);
        if is_driver_gone {
            self.finish_job(id, turn);
        }
        Ok(())
    }

    pub fn finish_job(&mut self, id: JobId, turn: &mut Turn) {
        let Some((job, _)) = self.jobs.in_use.get_mut(&id).filter(|(job, _)| !job.is_dead) else { return };
        job.is_dead = true;
        job.end_time = turn.now.unix_ms();
        job.timestamp = turn.now.unix_ms() as i64;
        announce(id, job, turn);
        self.packages.release(&packages_of(job), turn);
        turn.emit(Effect::JobEnded(id));
        self.groups_lose_job(id, turn);
        self.retire_job(id, turn);
    }

    pub(super) fn jobs_lose_node(&mut self, node: NodeId, turn: &mut Turn) {
        let driven_there = self.jobs.in_use.iter().filter(|(_, (job, _))| driver_node(job) == Some(node));
        for job in Vec::from_iter(driven_there.map(|(id, _)| *id)) {
            self.finish_job(job, turn);
        }
    }

    pub(super) fn on_actor_unregistered(&mut self, job: JobId, turn: &mut Turn) {
        let count = self.jobs.actors.get_mut(&job).expect("the actor was counted");
        *count -= 1;
        if *count == 0 {
            self.jobs.actors.remove(&job);
            self.retire_job(job, turn);
        }
    }

    /// Once a job has ended and its last actor has gone, nothing can call its functions again.
    fn retire_job(&mut self, id: JobId, turn: &mut Turn) {
        if self.jobs.is_running(&id) || self.jobs.actors.contains_key(&id) {
            return;
        }
        let Some((job, bytes)) = self.jobs.in_use.remove(&id) else { return };
        self.jobs.budget.remove(bytes);
        for kind in ["RemoteFunction", "ActorClass", "FunctionsToRun"] {
            turn.emit(Effect::DeleteKeys { namespace: "fun", key: format!("{kind}:{id}:"), matching: Match::Prefix });
        }
        for (forgotten, _) in self.jobs.finished.insert(id, encoded(&job), job.end_time, job.encoded_len()) {
            turn.delete(JOBS, forgotten);
        }
    }

    /// Returns the packages of finished jobs, held, for release once everyone who still needs one holds it too.
    pub(super) fn restore_jobs(&mut self, contents: &mut Contents) -> anyhow::Result<Vec<String>> {
        let mut leftovers = Vec::new();
        if let Some(counter) = contents.text(JOB_COUNTER, "") {
            self.jobs.counter = counter.parse().context("the stored job counter is damaged")?;
        }
        for job in contents.take_records::<JobTableData>(JOBS)? {
            self.packages.hold(&packages_of(&job));
            leftovers.extend(packages_of(&job).into_iter().filter(|_| job.is_dead));
            self.jobs.insert(JobId::parse(&job.job_id)?, job);
        }
        Ok(leftovers)
    }

    /// Cleans up again after every finished job, since a crash may have come between its end and its cleaning up.
    pub(super) fn resume_jobs(&mut self, turn: &mut Turn) {
        for id in Vec::from_iter(self.jobs.in_use.keys().copied()) {
            let Some((job, _)) = self.jobs.in_use.get(&id) else { continue };
            if job.is_dead {
                self.retire_job(id, turn);
            } else if driver_node(job).is_some_and(|node| !self.is_alive(&node)) {
                self.finish_job(id, turn);
            }
        }
    }

    pub(super) fn check_jobs(&self) {
        let Jobs { in_use, budget, actors, .. } = &self.jobs;
        assert_eq!((budget.entries, budget.bytes), (in_use.len(), in_use.values().map(|(_, bytes)| bytes).sum()));
        assert!(in_use.iter().all(|(id, (job, _))| !job.is_dead || actors.contains_key(id)));
        assert_eq!(actors.values().sum::<usize>(), self.actors.registered(..).count());
    }
}

fn announce(id: JobId, job: &JobTableData, turn: &mut Turn) {
    let record = encoded(job);
    turn.put(JOBS, id, || record.clone());
    publish(ChannelType::GcsJobChannel, id.bytes(), InnerMessage::JobMessage(record), turn);
}

fn packages_of(job: &JobTableData) -> Vec<String> {
    uris_of(job.config.as_ref().and_then(|config| config.runtime_env_info.as_ref()))
}

fn driver_node(job: &JobTableData) -> Option<NodeId> {
    NodeId::parse(&job.driver_address.as_ref()?.node_id).ok()
}

fn footprint(job: &JobTableData) -> usize {
    size_of::<JobTableData>() + 2 * job.encoded_len()
}
