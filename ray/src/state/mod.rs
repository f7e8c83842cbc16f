//! The state machine for everything of Ray's that must change together.
//!
//! Nodes, workers, jobs, groups and actors each own their tables. One may read those before it in that list, and
//! changes only its own. What a change means for the others it raises as an [`Event`], and every event is delivered
//! before the turn ends. So a node's death ends its workers, restarts its actors, moves its bundles and finishes its
//! jobs, all in one stored batch.
//!
//! Requests and news enter in [`inputs`], and the outcomes of calls in [`answers`]. Readers get a [`Snapshot`].

mod actors;
mod answers;
mod calls;
mod explain;
mod groups;
mod inputs;
mod jobs;
mod nodes;
mod packages;
mod recovery;
mod snapshot;
mod step;
mod tables;
mod workers;

use std::collections::VecDeque;

use muster_common::Time;
use muster_gcs::machine::Machine;
use muster_gcs::nodes::Membership;

pub use actors::{Actor, Creation, display_name};
pub use calls::{Answer, Call, Rpc, WorkerAddress};
pub use explain::Explainer;
pub use groups::{Group, Level, NodeResources, infer_gpu_domain};
pub use jobs::submission_id;
pub use nodes::{Drainer, REGISTRATION_VERSION, RayNode, brief_of};
pub use snapshot::{Observations, Snapshot};
pub use step::{Effect, Turn};

use self::actors::Actors;
use self::groups::Groups;
use self::jobs::Jobs;
use self::nodes::Nodes;
use self::packages::Packages;
use self::step::{Event, Step};
use self::workers::Workers;
use crate::config::Config;
use crate::ids::{NodeId, job_of};

pub struct RayState {
    nodes: Nodes,
    workers: Workers,
    jobs: Jobs,
    groups: Groups,
    actors: Actors,
    packages: Packages,
    /// Raised in this turn, and not yet delivered.
    events: VecDeque<Event>,
    config: Config,
}

impl RayState {
    pub fn new(config: Config, seed: u64) -> Self {
        Self {
            nodes: Nodes::new(),
            workers: Workers::new(config.max_dead_workers),
            jobs: Jobs::new(),
            groups: Groups::new(),
            actors: Actors::new(&config, seed),
            packages: Packages::new(),
            events: VecDeque::new(),
            config,
        }
    }

    pub fn head(&self) -> Option<NodeId> {
        self.nodes.head()
    }

    /// It takes constant time.
    pub fn observations(&self) -> Observations {
        Observations { impaired: self.nodes.impaired(), groups: self.groups.observations() }
    }

    /// Oldest first, and then whatever those raise.
    fn deliver_events(&mut self, turn: &mut Turn) {
        while let Some(event) = self.events.pop_front() {
            self.deliver(event, turn);
        }
    }

    fn deliver(&mut self, event: Event, turn: &mut Turn) {
        match event {
            Event::NodeJoined(node, report) => self.groups.on_node_joined(node, report),
            Event::NodeChanged(node) => {
                self.groups.on_node_changed(node);
                self.with_actors(turn, |actors, step| actors.on_node_changed(node, step));
            }
            Event::NodeDied(node, cause) => {
                self.with_groups(turn, |groups, step| groups.on_node_died(node, step));
                self.with_actors(turn, |actors, step| actors.on_node_died(node, &cause, step));
                let step = &mut Step::new(turn, &mut self.events);
                self.workers.on_node_died(node, step);
                self.jobs.on_node_died(node, step);
            }
            Event::WorkerExited(worker, record) => {
                self.with_actors(turn, |actors, step| actors.on_worker_exited(worker, &record, step));
            }
            Event::JobEnded(job) => self.with_groups(turn, |groups, step| groups.on_job_ended(job, step)),
            Event::GroupReady(group) => self.with_actors(turn, |actors, step| actors.on_group_ready(group, step)),
            Event::GroupRemoved(group) => self.with_actors(turn, |actors, step| actors.on_group_removed(group, step)),
            Event::ActorRegistered(actor) => self.jobs.on_actor_registered(job_of(&actor)),
            Event::ActorStopped(actor) => self.with_groups(turn, |groups, step| groups.on_actor_stopped(actor, step)),
            Event::ActorDestroyed(actor) => {
                self.jobs.on_actor_destroyed(job_of(&actor), &mut Step::new(turn, &mut self.events));
            }
            Event::PackagesHeld(uris) => self.packages.hold(uris),
            Event::PackagesReleased(uris) => self.packages.release(uris, turn),
        }
    }

    fn with_groups<T>(&mut self, turn: &mut Turn, act: impl FnOnce(&mut Groups, &mut groups::Step) -> T) -> T {
        let others = groups::Others { nodes: &self.nodes, jobs: &self.jobs };
        act(&mut self.groups, &mut Step::reading(others, turn, &mut self.events))
    }

    fn with_actors<T>(&mut self, turn: &mut Turn, act: impl FnOnce(&mut Actors, &mut actors::Step) -> T) -> T {
        let Self { nodes, workers, jobs, groups, actors, events, .. } = self;
        act(actors, &mut Step::reading(actors::Others { nodes, workers, jobs, groups }, turn, events))
    }
}

impl Machine for RayState {
    type Effect = Effect;
    type Snapshot = Snapshot;

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            nodes: self.nodes.snapshot(),
            workers: self.workers.snapshot(),
            jobs: self.jobs.snapshot(),
            groups: self.groups.snapshot(),
            actors: self.actors.snapshot(),
            pins: self.packages.pins_budget(),
        }
    }

    fn next_time(&self) -> Time {
        self.nodes.next_time().min(self.groups.next_time()).min(self.actors.next_time()).min(self.packages.next_time())
    }

    fn on_time(&mut self, turn: &mut Turn) {
        self.nodes.on_time(&mut Step::new(turn, &mut self.events));
        self.with_groups(turn, Groups::on_time);
        self.with_actors(turn, Actors::on_time);
        self.packages.on_time(turn);
    }

    fn on_clock_step(&mut self, turn: &mut Turn) {
        self.nodes.on_clock_step(turn.membership);
        self.packages.on_clock_step();
    }

    fn settle(&mut self, turn: &mut Turn) {
        self.deliver_events(turn);
        self.nodes.flush(&mut turn.writes);
        self.workers.flush(&mut turn.writes);
        self.jobs.flush(&mut turn.writes);
        self.groups.flush(&mut turn.writes);
        self.actors.flush(&mut turn.writes);
        self.packages.flush(&mut turn.writes);
    }

    fn check_invariants(&self, membership: &Membership) {
        assert!(self.events.is_empty());
        self.nodes.check_invariants(membership);
        self.workers.check_invariants();
        self.jobs.check_invariants(self.actors.snapshot().registered().map(|(id, _)| job_of(id)));
        self.groups.check_invariants(membership);
        self.actors.check_invariants(&self.nodes, membership);
    }
}
