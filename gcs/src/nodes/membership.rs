//! The one table of nodes, of both kinds. Each kind's state machine changes it.

use std::ops::Deref;

use muster_common::{NodeId, text};
use muster_proto::v1::{Death, DeathCause, NodeKind};
use tonic::Status;

use super::{Drain, Maintenance, NodeEntry};
use crate::budget::{Budget, Full, MIB};
use crate::machine::{Found, Row, Rows, Table, Writes};
use crate::store::NODES;

/// The nodes at one moment. The two kinds are apart, so that a death of one never evicts a record of the other.
#[derive(Clone)]
pub struct NodeList<T = Rows<NodeId, NodeEntry>> {
    muster: T,
    ray: T,
}

/// It reads as its [`NodeList`].
pub struct Membership {
    tables: NodeList<Table<NodeId, NodeEntry>>,
    /// Each node as it was after each change in this turn.
    changed: Vec<NodeEntry>,
}

impl Deref for Membership {
    type Target = NodeList<Table<NodeId, NodeEntry>>;

    fn deref(&self) -> &Self::Target {
        &self.tables
    }
}

impl Membership {
    pub fn new(max_dead: usize) -> Self {
        let live = Budget::new("nodes", 100_000, 512 * MIB);
        let tables = NodeList {
            muster: Table::new(Some(NODES), live, Budget::new("dead_nodes", max_dead, 32 * MIB)),
            // Ray's side stores these, in stock's own records.
            ray: Table::new(None, live, Budget::new("ray_dead_nodes", max_dead, 32 * MIB)),
        };
        Self { tables, changed: Vec::new() }
    }

    pub fn snapshot(&self) -> NodeList {
        NodeList { muster: self.muster.snapshot(), ray: self.ray.snapshot() }
    }

    pub fn admit(&mut self, entry: NodeEntry) -> Result<(), Full> {
        let [live, ..] = self.budgets();
        live.check_fits(entry.bytes())?;
        self.changed.push(entry.clone());
        self.table_of(entry.kind).insert(entry.id, entry);
        Ok(())
    }

    /// Takes back a stored node, living or dead. Returns the dead nodes that are now forgotten.
    pub fn load(&mut self, entry: NodeEntry) -> Vec<NodeId> {
        let (id, table) = (entry.id, self.table_of(entry.kind));
        let Some(died_at) = entry.death.as_ref().map(|death| death.died_at_ms) else {
            table.load(id, entry);
            return Vec::new();
        };
        table.load_ended(id, entry, died_at).into_iter().map(|(id, _)| id).collect()
    }

    /// Returns the dead node, and the older ones that are now forgotten. `None` if it was not alive.
    pub fn mark_dead(&mut self, id: &NodeId, death: Death) -> Option<(NodeEntry, Vec<NodeId>)> {
        let table = self.table_of(self.live(id)?.kind);
        let died_at = death.died_at_ms;
        let entry = NodeEntry { death: Some(death), ..table.remove(id)? };
        let forgotten = table.archive(*id, entry.clone(), died_at);
        self.changed.push(entry.clone());
        Some((entry, forgotten.into_iter().map(|(id, _)| id).collect()))
    }

    /// For one of Muster's own nodes that is dead already, so that its raylet exits if it comes back.
    pub fn mark_removed(&mut self, id: &NodeId) {
        let Some(mut entry) = self.muster.get_ended(id).cloned() else { return };
        let death = entry.death.get_or_insert_default();
        death.set_cause(DeathCause::Removed);
        death.message = format!("an operator removed it after {}", death.message);
        let died_at = death.died_at_ms;
        self.changed.push(entry.clone());
        self.tables.muster.archive(*id, entry, died_at);
    }

    pub fn set_drain(&mut self, id: &NodeId, drain: Option<Drain>) {
        if self.live(id).is_some_and(|entry| entry.drain != drain) {
            self.update(id, |entry| entry.drain = drain);
        }
    }

    pub fn set_maintenance(&mut self, id: &NodeId, maintenance: Maintenance) {
        if self.live(id).is_some_and(|entry| entry.maintenance != maintenance) {
            self.update(id, |entry| entry.maintenance = maintenance);
        }
    }

    /// Takes the way to a live node from its new registration.
    pub fn move_to(&mut self, new: &NodeEntry) {
        self.update(&new.id, |entry| {
            entry.address = new.address.clone();
            entry.gcs_ip = new.gcs_ip;
            entry.tls = new.tls;
            entry.certificate_names_the_node = new.certificate_names_the_node;
        });
    }

    /// Has one of Muster's own nodes stored again, unchanged.
    pub fn mark_dirty(&mut self, id: &NodeId) {
        self.tables.muster.get_mut(id);
    }

    /// Returns the changes to announce.
    pub(crate) fn flush(&mut self, writes: &mut Writes) -> Vec<NodeEntry> {
        self.tables.muster.flush(writes);
        self.tables.ray.flush(writes);
        std::mem::take(&mut self.changed)
    }

    fn update(&mut self, id: &NodeId, change: impl FnOnce(&mut NodeEntry)) {
        let NodeList { muster, ray } = &mut self.tables;
        if let Some(entry) = muster.get_mut(id).or_else(|| ray.get_mut(id)) {
            change(entry);
            self.changed.push(entry.clone());
        }
    }

    fn table_of(&mut self, kind: NodeKind) -> &mut Table<NodeId, NodeEntry> {
        if kind == NodeKind::Ray { &mut self.tables.ray } else { &mut self.tables.muster }
    }
}

impl<T: AsRef<Rows<NodeId, NodeEntry>>> NodeList<T> {
    pub fn live(&self, id: &NodeId) -> Option<&NodeEntry> {
        self.kinds().into_iter().find_map(|rows| rows.get(id))
    }

    /// Living or dead.
    pub fn get(&self, id: &NodeId) -> Option<&NodeEntry> {
        self.kinds().into_iter().find_map(|rows| rows.get_any(id))
    }

    pub fn is_draining(&self, id: &NodeId) -> bool {
        self.live(id).is_some_and(|entry| entry.drain.is_some())
    }

    pub fn all(&self) -> impl Iterator<Item = &NodeEntry> {
        self.kinds().into_iter().flat_map(Rows::all)
    }

    /// Of Muster's own nodes, living or dead: the last to join under this name.
    pub fn newest_named(&self, name: &str) -> Option<&NodeEntry> {
        let rows = self.muster.as_ref();
        let newest = [false, true].into_iter().filter_map(|is_live| rows.get_any(&rows.named(name, is_live).next()?));
        newest.max_by_key(|entry| entry.joined_at_ms)
    }

    /// Whether it is dead, and its machine has joined again since.
    pub fn is_superseded(&self, entry: &NodeEntry) -> bool {
        let is_own_and_dead = entry.kind == NodeKind::Muster && entry.death.is_some();
        is_own_and_dead && self.newest_named(&entry.name).is_some_and(|it| it.joined_at_ms > entry.joined_at_ms)
    }

    /// Muster's own live nodes of this name, newest first.
    pub fn live_named(&self, name: &str) -> impl Iterator<Item = &NodeEntry> {
        self.muster.as_ref().named(name, true).filter_map(|id| self.live(&id))
    }

    /// The dead nodes of Muster's own that a user may mean by a name or an id.
    pub fn find_dead(&self, reference: &str) -> Vec<NodeId> {
        let rows = self.muster.as_ref();
        match rows.find(reference) {
            Found::One(id) if rows.get_ended(&id).is_some() => rows.named(reference, false).chain([id]).collect(),
            _ => Vec::new(),
        }
    }

    /// The live node that a user means by a name or an id.
    pub fn find(&self, reference: &str) -> Result<&NodeEntry, Status> {
        let shown = text::excerpt(reference);
        let ambiguous = |a: NodeId, b: NodeId| {
            Status::invalid_argument(format!(
                "{shown} is ambiguous: it matches the nodes {a:.12} and {b:.12}; give an id"
            ))
        };
        let mut found = Vec::new();
        for rows in self.kinds() {
            match rows.find(reference) {
                Found::One(id) => found.push(id),
                Found::SharedName(a, b) | Found::SharedPrefix(a, b) => return Err(ambiguous(a, b)),
                Found::Nothing => {}
            }
        }
        match Vec::from_iter(found.iter().filter_map(|id| self.live(id)))[..] {
            [entry] => Ok(entry),
            [a, b, ..] => Err(ambiguous(a.id, b.id)),
            [] if found.is_empty() => {
                Err(Status::not_found(format!("there is no node {shown}; `muster nodes` lists them")))
            }
            [] => Err(Status::failed_precondition(format!(
                "node {shown} is already dead; try again if its raylet comes back"
            ))),
        }
    }

    /// The living of both kinds together, and then each kind's dead.
    pub fn budgets(&self) -> [Budget; 3] {
        let [muster, ray] = self.kinds();
        let (entries, bytes) = (muster.budget.entries + ray.budget.entries, muster.budget.bytes + ray.budget.bytes);
        [Budget { entries, bytes, ..muster.budget }, muster.history, ray.history]
    }

    fn kinds(&self) -> [&Rows<NodeId, NodeEntry>; 2] {
        [self.muster.as_ref(), self.ray.as_ref()]
    }
}
