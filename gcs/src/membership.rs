//! The one table of nodes, of both kinds. Each kind's state machine changes it and stores its own nodes' records.

use std::collections::BTreeMap;

use muster_common::{Address, Labels, NodeId, Resources, Time, text, time};
use muster_proto::v1::{self, Death, DeathCause, NodeKind, NodeState};
use prost::Message;
use tonic::Status;

use crate::budget::{Archive, Budget, Full, MIB};
use crate::reports::Latest;

#[derive(Clone, Debug)]
pub struct Member {
    pub id: NodeId,
    pub name: String,
    pub kind: NodeKind,
    pub address: Address,
    pub tls: bool,
    /// As at joining; reports have the current figures.
    pub total: Resources,
    pub labels: Labels,
    pub joined_at: Time,
    /// The deadline of a drain, which may be [`Time::NEVER`].
    pub drain: Option<Time>,
    pub death: Option<Death>,
}

impl Member {
    pub fn state(&self) -> NodeState {
        match (&self.death, self.drain) {
            (Some(_), _) => NodeState::Dead,
            (None, Some(_)) => NodeState::Draining,
            (None, None) => NodeState::Alive,
        }
    }

    /// Without what comes from reports.
    pub fn describe(&self) -> v1::Node {
        v1::Node {
            id: self.id.to_string(),
            name: self.name.clone(),
            kind: self.kind.into(),
            state: self.state().into(),
            address: self.address.to_string(),
            total: self.total.to_map(),
            labels: self.labels.clone(),
            joined_at_ms: self.joined_at.unix_ms(),
            drain_deadline_at_ms: self.drain.filter(|deadline| *deadline != Time::NEVER).map_or(0, Time::unix_ms),
            death: self.death.clone(),
            ..v1::Node::default()
        }
    }

    pub fn describe_with(&self, latest: Option<Latest>) -> v1::Node {
        let Some(Latest { report, confirmed }) = latest.filter(|_| self.death.is_none()) else {
            return self.describe();
        };
        let held = report.leases.iter().filter(|lease| lease.state() != v1::held_lease::State::Ended);
        v1::Node {
            total: report.total.to_map(),
            available: report.available.to_map_over(&report.total),
            labels: report.labels.clone(),
            report_age_ms: Some(time::millis(Time::now() - confirmed)),
            usage: report.usage,
            leases: held.map(|lease| lease.run_id.clone()).collect(),
            ..self.describe()
        }
    }

    /// The inverse of [`Member::describe`].
    pub fn restore(node: v1::Node, tls: bool) -> anyhow::Result<Self> {
        let deadline =
            if node.drain_deadline_at_ms == 0 { Time::NEVER } else { Time::from_unix_ms(node.drain_deadline_at_ms) };
        Ok(Self {
            id: NodeId::from_hex(&node.id)?,
            kind: node.kind(),
            address: node.address.parse()?,
            tls,
            joined_at: Time::from_unix_ms(node.joined_at_ms),
            drain: (node.state() == NodeState::Draining).then_some(deadline),
            name: node.name,
            total: Resources::parse(node.total)?,
            labels: node.labels,
            death: node.death,
        })
    }

    fn bytes(&self) -> usize {
        let labels = self.labels.iter().map(|(key, value)| key.len() + value.len() + 48).sum::<usize>();
        let death = self.death.as_ref().map_or(0, Death::encoded_len);
        size_of::<Self>() + self.name.len() + self.total.heap_bytes() + labels + death
    }
}

/// A death that needs no evidence.
pub fn death(cause: DeathCause, message: &str, now: Time) -> Death {
    Death { cause: cause.into(), died_at_ms: now.unix_ms(), message: message.into(), evidence: Vec::new() }
}

pub struct Membership {
    live: BTreeMap<NodeId, Member>,
    budget: Budget,
    /// Apart, so that a death of one kind never evicts a record that the other kind stores.
    dead_muster: Archive<NodeId, Member>,
    dead_ray: Archive<NodeId, Member>,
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
        let (id, bytes) = (member.id, member.bytes());
        let Some(died_at) = member.death.as_ref().map(|death| death.died_at_ms) else {
            self.budget.add(bytes);
            assert!(self.live.insert(id, member).is_none(), "node {id} joined twice");
            return Vec::new();
        };
        let archive = if member.kind == NodeKind::Ray { &mut self.dead_ray } else { &mut self.dead_muster };
        archive.insert(id, member, died_at, bytes).into_iter().map(|(id, _)| id).collect()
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

    pub fn get(&self, id: &NodeId) -> Option<&Member> {
        self.live(id).or_else(|| self.dead_muster.get(id)).or_else(|| self.dead_ray.get(id))
    }

    pub fn all(&self) -> impl Iterator<Item = &Member> {
        self.live.values().chain(self.dead_muster.values()).chain(self.dead_ray.values())
    }

    /// The live node with this name, or else with an id that starts so.
    pub fn find(&self, reference: &str) -> Result<&Member, Status> {
        let (ids, shown) = (NodeId::starting_with(reference), text::excerpt(reference));
        let is_named = |member: &&Member| member.name == reference;
        let has_id = |member: &&Member| ids.as_ref().is_some_and(|ids| ids.contains(&member.id));
        let mut matches = Vec::from_iter(self.live.values().filter(is_named));
        if matches.is_empty() {
            matches.extend(self.live.values().filter(has_id));
        }
        match matches[..] {
            [member] => Ok(member),
            [] if self.all().any(|member| is_named(&member) || has_id(&member)) => {
                Err(Status::failed_precondition(format!("node {shown} is already dead")))
            }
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
