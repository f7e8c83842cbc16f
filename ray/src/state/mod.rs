//! The state machine for everything of Ray's that must change together: a node's death ends its workers, restarts
//! its actors, moves its bundles and finishes its jobs, all in one turn and one stored batch.

mod actors;
mod calls;
mod explain;
mod groups;
mod jobs;
mod nodes;
mod packages;
mod workers;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use muster_common::{Address, Time};
use muster_gcs::machine::Alarms;
use muster_gcs::machine::Budget;
use muster_gcs::machine::Machine;
use muster_gcs::nodes::Membership;
use muster_gcs::nodes::reports::Report;
use muster_gcs::store::kv::Match;
use muster_gcs::store::{Contents, Table};
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{ChannelType, CreateActorReply, PubMessage};

pub use actors::{Actors, Creation};
pub use calls::{Answer, Ask, Call, Peer};
pub use groups::{Group, Groups};
pub use jobs::Jobs;
pub use nodes::{OPERATORS_DRAIN, REGISTRATION_VERSION, RayNode};
pub use workers::Workers;

use crate::config::Config;
use crate::ids::{ActorId, GroupId, JobId, NodeId, WorkerId};
use crate::wire::publication;
use packages::Packages;

// Stock's tables, with stock's records, so that either GCS can take over from the other.
const NODES: Table = "NODE";
const JOBS: Table = "JOB";
const WORKERS: Table = "WORKERS";
const ACTORS: Table = "ACTOR";
const ACTOR_TASKS: Table = "ACTOR_TASK_SPEC";
const GROUPS: Table = "PLACEMENT_GROUP";
// What stock forgets at a restart.
const LEASES: Table = "MUSTER_RAY_LEASE";
const DRAINS: Table = "MUSTER_RAY_DRAIN";
const PINS: Table = "MUSTER_RAY_PIN";

pub type Turn<'a> = muster_gcs::machine::Turn<'a, Effect>;

#[derive(Debug)]
pub enum Effect {
    Publish(PubMessage),
    /// The outcome must come back through [`State::on_answer`].
    Call(Call),
    /// The answer to every open `CreateActor` of this actor.
    Created(ActorId, Box<CreateActorReply>),
    /// The answer to every wait for this group: true if it is ready, false if it was removed.
    GroupSettled(GroupId, bool),
    NodeUp(NodeId, Address, Arc<Report>),
    NodeDown(NodeId),
    WorkerDown {
        worker: WorkerId,
        cause: String,
    },
    JobEnded(JobId),
    DeleteKeys {
        namespace: &'static str,
        key: String,
        matching: Match,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    ForceKill(WorkerId),
    RetryGroup(GroupId),
    EndDrain(NodeId),
    ResubscribeAll,
    Unpin(String),
}

pub struct State {
    config: Config,
    /// Living and dead, exactly as the membership table has them.
    pub nodes: BTreeMap<NodeId, RayNode>,
    /// Live nodes that may be asked for a lease.
    ready_nodes: Vec<NodeId>,
    pub jobs: Jobs,
    pub workers: Workers,
    pub actors: Actors,
    pub groups: Groups,
    packages: Packages,
    alarms: Alarms<Alarm>,
    /// When every node was, or is to be, last told to subscribe again.
    resubscribed_at: Time,
    rng: fastrand::Rng,
}

impl State {
    pub fn new(config: Config, seed: u64) -> Self {
        Self {
            nodes: BTreeMap::new(),
            ready_nodes: Vec::new(),
            jobs: Jobs::new(),
            workers: Workers::new(config.max_dead_workers),
            actors: Actors::new(config.max_dead_actors),
            groups: Groups::new(),
            packages: Packages::new(),
            alarms: Alarms::default(),
            resubscribed_at: Time::default(),
            rng: fastrand::Rng::with_seed(seed),
            config,
        }
    }

    /// Takes back what this GCS or stock's stored, and has every live raylet drop what is no longer wanted.
    pub fn restore(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        self.restore_nodes(contents, turn)?;
        self.restore_workers(contents, turn)?;
        self.restore_pins(contents, turn);
        let leftovers = self.restore_jobs(contents)?;
        self.restore_groups(contents, turn)?;
        self.restore_actors(contents, turn)?;
        self.resume_groups(turn);
        self.resume_jobs(turn);
        self.packages.release(&leftovers, turn);
        self.recover_nodes(turn);
        Ok(())
    }

    pub fn budgets(&self) -> Vec<Budget> {
        let tables = [self.jobs.budgets(), self.workers.budgets(), self.actors.budgets(), self.groups.budgets()];
        tables.into_iter().flatten().chain([self.packages.pins_budget]).collect()
    }
}

impl Machine for State {
    type Effect = Effect;
    type Snapshot = ();

    fn snapshot(&self) {}

    fn on_clock_step(&mut self, _: &mut Turn) {}

    fn next_time(&self) -> Time {
        if self.groups.may_place() { Time::default() } else { self.alarms.next_time() }
    }

    fn on_time(&mut self, turn: &mut Turn) {
        while let Some(alarm) = self.alarms.pop_due(turn.now) {
            match alarm {
                Alarm::ForceKill(worker) => self.force_kill(worker, turn),
                Alarm::RetryGroup(group) => self.queue_group(group),
                Alarm::EndDrain(node) => self.shut_down(node, turn),
                Alarm::ResubscribeAll => {
                    self.ready_nodes.iter().for_each(|node| calls::call(*node, Ask::NotifyRestart, turn))
                }
                Alarm::Unpin(uri) => self.unpin(&uri, turn),
            }
        }
        self.place_groups(turn);
    }

    fn settle(&mut self, _: &mut Turn) {}

    fn check_invariants(&self, membership: &Membership) {
        let members = membership.all().filter(|member| member.kind == muster_proto::v1::NodeKind::Ray);
        let members = BTreeMap::from_iter(members.map(|member| (member.id, member.death.is_none())));
        assert_eq!(members, self.nodes.iter().map(|(id, node)| (*id, node.is_alive())).collect());
        assert!(self.ready_nodes.iter().all(|node| self.is_alive(node)));
        self.check_actors();
        self.check_groups();
        self.check_jobs();
        self.workers.check_invariants();
    }
}

fn publish(channel: ChannelType, key: Bytes, inner: InnerMessage, turn: &mut Turn) {
    turn.emit(Effect::Publish(publication(channel, key, inner)));
}
