//! The one table of nodes, of both kinds. Each kind's state machine changes it and stores its own nodes' records.

mod member;

use std::collections::BTreeMap;

use muster_common::{NodeId, Time, text};
use muster_proto::v1::{self, Death, NodeKind};
use tonic::Status;

pub use member::{Member, death};

use crate::archive::Archive;
use crate::budget::{Budget, Full, MIB};

pub struct Membership {
    live: BTreeMap<NodeId, Member>,
    budget: Budget,
    /// Apart, so that a death of one kind never evicts a record that the other kind stores.
    dead_muster: Archive<NodeId, Member>,
    dead_ray: Archive<NodeId, Member>,
    /// Of Muster's own nodes, living or dead: the last to join under each name.
    newest: BTreeMap<String, NodeId>,
    /// Nodes whose change has not yet been announced.
    changed: Vec<v1::Node>,
}

impl Membership {
    pub fn new(max_dead: usize) -> Self {
        Self {
            live: BTreeMap::new(),
            budget: Budget::new("nodes", 100_000, 512 * MIB),
            dead_muster: Archive::new(Budget::new("dead_nodes", max_dead, 32 * MIB)),
            dead_ray: Archive::new(Budget::new("ray_dead_nodes", max_dead, 32 * MIB)),
            newest: BTreeMap::new(),
            changed: Vec::new(),
        }
    }

    pub fn admit(&mut self, member: Member) -> Result<(), Full> {
        self.budget.room_for(member.bytes())?;
        self.changed.push(member.describe());
        assert!(self.restore(member).is_empty(), "only the living are admitted");
        Ok(())
    }

    /// Takes back a stored node, living or dead. Returns the dead nodes that are now forgotten.
    #[must_use]
    pub fn restore(&mut self, member: Member) -> Vec<NodeId> {
        let id = member.id;
        let bytes = member.bytes();
        if member.kind == NodeKind::Muster
            && self.newest_named(&member.name).is_none_or(|other| other.joined_at <= member.joined_at)
        {
            self.newest.insert(member.name.clone(), id);
        }
        let Some(died_at) = member.death.as_ref().map(|death| death.died_at_ms) else {
            self.budget.add(bytes);
            assert!(self.live.insert(id, member).is_none(), "node {id} joined twice");
            return Vec::new();
        };
        let archive = if member.kind == NodeKind::Ray { &mut self.dead_ray } else { &mut self.dead_muster };
        let forgotten = archive.insert(id, member, died_at, bytes);
        for (id, member) in &forgotten {
            if self.newest.get(&member.name) == Some(id) {
                self.newest.remove(&member.name);
            }
        }
        forgotten.into_iter().map(|(id, _)| id).collect()
    }

    /// Returns the dead node, and the older ones that are now forgotten. `None` if it was not alive.
    pub fn bury(&mut self, id: &NodeId, death: Death) -> Option<(Member, Vec<NodeId>)> {
        let mut member = self.live.remove(id)?;
        self.budget.remove(member.bytes());
        member.death = Some(death);
        self.changed.push(member.describe());
        Some((member.clone(), self.restore(member)))
    }

    pub fn set_drain(&mut self, id: &NodeId, drain: Option<Time>) {
        if let Some(member) = self.live.get_mut(id).filter(|member| member.drain != drain) {
            member.drain = drain;
            self.changed.push(member.describe());
        }
    }

    pub fn live(&self, id: &NodeId) -> Option<&Member> {
        self.live.get(id)
    }

    pub fn is_draining(&self, id: &NodeId) -> bool {
        self.live(id).is_some_and(|member| member.drain.is_some())
    }

    pub fn get(&self, id: &NodeId) -> Option<&Member> {
        self.live(id).or_else(|| self.dead_muster.get(id)).or_else(|| self.dead_ray.get(id))
    }

    pub fn newest_named(&self, name: &str) -> Option<&Member> {
        self.get(self.newest.get(name)?)
    }

    pub fn all(&self) -> impl Iterator<Item = &Member> {
        self.live.values().chain(self.dead_muster.values()).chain(self.dead_ray.values())
    }

    /// The live node with this name, or else with an id that starts so.
    pub fn find(&self, reference: &str) -> Result<&Member, Status> {
        let ids = NodeId::starting_with(reference);
        let shown = text::excerpt(reference);
        let is_named = |member: &&Member| member.name == reference;
        let has_id = |member: &&Member| ids.as_ref().is_some_and(|ids| ids.contains(&member.id));
        let mut matches = Vec::from_iter(self.live.values().filter(is_named));
        if matches.is_empty() {
            matches.extend(self.live.values().filter(has_id));
        }
        match matches[..] {
            [member] => Ok(member),
            [] if self.all().any(|member| is_named(&member) || has_id(&member)) => Err(Status::failed_precondition(
                format!("node {shown} is already dead; try again if its raylet comes back"),
            )),
            [] => Err(Status::not_found(format!("there is no node {shown}; `muster nodes` lists them"))),
            [a, b, ..] => Err(Status::invalid_argument(format!(
                "{shown} is ambiguous: it matches {} nodes, such as {:.12} and {:.12}; give an id",
                matches.len(),
                a.id,
                b.id
            ))),
        }
    }

    pub fn take_changes(&mut self) -> Vec<v1::Node> {
        std::mem::take(&mut self.changed)
    }

    pub fn budgets(&self) -> [Budget; 3] {
        [self.budget, self.dead_muster.budget, self.dead_ray.budget]
    }
}
