//! How a part of the state machine reaches beyond its own tables: by an [`Event`] within the turn, and by an
//! [`Effect`] once the turn is stored.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::Bytes;
use muster_common::{Address, text};
use muster_gcs::machine::Transition;
use muster_gcs::nodes::reports::Report;
use muster_gcs::nodes::{Membership, NodeEntry};
use muster_gcs::store::kv::Match;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{ChannelType, CreateActorReply, NodeDeathInfo, PubMessage, WorkerTableData};
use muster_proto::v1::event::Change;
use muster_proto::v1::{NodeKind, RayWork};

use super::calls::{Call, Rpc};
use crate::events::Record;
use crate::ids::{ActorId, GroupId, JobId, NodeId, WorkerId};
use crate::wire::publication;

/// How many items of a backlog one turn works off. The rest waits for the next, so that no turn is long.
pub const ITEMS_PER_TURN: usize = 256;

pub type Turn<'a> = muster_gcs::machine::Turn<'a, Effect>;

#[derive(Debug)]
pub enum Effect {
    Publish(PubMessage),
    Record(Record),
    /// The outcome must come back through `RayState::on_answer`.
    Call(Call),
    /// The answer to every open `CreateActor` of this actor.
    Created(ActorId, Box<CreateActorReply>),
    /// The answer to every wait for this group.
    GroupSettled {
        group: GroupId,
        /// If not, it was removed.
        is_ready: bool,
    },
    NodeUp(NodeId, Address, Arc<Report>),
    NodeDown(NodeId),
    WorkerDown {
        worker: WorkerId,
        cause: String,
    },
    /// Whether a running job has its driver on the node.
    HostsDrivers(NodeId, bool),
    JobEnded(JobId),
    DeleteKeys {
        namespace: &'static str,
        key: String,
        matching: Match,
    },
}

/// Something that has happened in one part, and concerns others. What it names may be gone by the time it arrives.
pub enum Event {
    NodeJoined(NodeId, Arc<Report>),
    /// It has begun or ceased to take work.
    NodeChanged(NodeId),
    NodeDied(NodeId, NodeDeathInfo),
    WorkerExited(WorkerId, Box<WorkerTableData>),
    JobEnded(JobId),
    GroupReady(GroupId),
    GroupRemoved(GroupId),
    ActorRegistered(ActorId),
    /// It has died or is restarting, so the process that made its groups is gone.
    ActorStopped(ActorId),
    /// It is no longer registered.
    ActorDestroyed(ActorId),
    PackagesHeld(Vec<String>),
    PackagesReleased(Vec<String>),
}

/// One part's share of a turn. It reads as the [`Turn`].
pub struct Step<'a, 't, Others = ()> {
    /// The other parts that this one may read.
    pub others: Others,
    turn: &'a mut Turn<'t>,
    events: &'a mut VecDeque<Event>,
}

impl<'a, 't> Step<'a, 't> {
    pub fn new(turn: &'a mut Turn<'t>, events: &'a mut VecDeque<Event>) -> Self {
        Self::reading((), turn, events)
    }
}

impl<'a, 't, Others> Step<'a, 't, Others> {
    pub fn reading(others: Others, turn: &'a mut Turn<'t>, events: &'a mut VecDeque<Event>) -> Self {
        Self { others, turn, events }
    }

    pub fn raise(&mut self, event: Event) {
        self.events.push_back(event);
    }

    pub fn call(&mut self, node: NodeId, rpc: Rpc) {
        self.emit(Effect::Call(Call::new(node, rpc)));
    }

    pub fn publish(&mut self, channel: ChannelType, key: Bytes, inner: InnerMessage) {
        self.emit(Effect::Publish(publication(channel, key, inner)));
    }

    /// Shows the change of a job, an actor or a group to `muster watch`, and logs it.
    pub fn tell(&mut self, kind: &'static str, transition: Transition) {
        const MAX_TEXT_BYTES: usize = 512;
        let Transition { id, name, state, cause, .. } = &transition;
        let [name, detail] = [name, cause].map(|it| text::clipped(it, MAX_TEXT_BYTES).to_owned());
        let work =
            RayWork { kind: kind.into(), id: id.clone(), name, state: state.clone(), detail, ..RayWork::default() };
        self.announce(Change::Ray(work));
        self.log(kind, || transition);
    }

    pub fn record(&mut self, record: Record) {
        self.emit(Effect::Record(record));
    }

    pub fn is_alive(&self, node: &NodeId) -> bool {
        is_alive(self.membership, node)
    }

    /// Whether it is known to have died. A node that has yet to register is neither alive nor dead.
    pub fn is_dead(&self, node: &NodeId) -> bool {
        self.membership.get(node).is_some_and(|entry| entry.death.is_some())
    }
}

impl<'t, Others> Deref for Step<'_, 't, Others> {
    type Target = Turn<'t>;

    fn deref(&self) -> &Turn<'t> {
        self.turn
    }
}

impl<'t, Others> DerefMut for Step<'_, 't, Others> {
    fn deref_mut(&mut self) -> &mut Turn<'t> {
        self.turn
    }
}

/// The membership table alone decides who is alive. It also has Muster's own nodes, which Ray does not see.
pub fn is_alive(membership: &Membership, node: &NodeId) -> bool {
    membership.live(node).is_some_and(is_rays)
}

pub fn is_rays(entry: &NodeEntry) -> bool {
    entry.kind == NodeKind::Ray
}
