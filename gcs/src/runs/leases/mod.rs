//! Muster's own nodes and their leases: what the nodes' joining, reports, drains and deaths do to each lease.
//!
//! It knows of a run only what a [`Lease`] says. What becomes of a lease leaves here as an [`Event`].

mod accounts;
mod amounts;
mod days;
mod drains;
mod fleet;
mod lease;
mod node;
mod stranded;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, RunId, Time};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{Death, DeathCause, Goal, HeldLease, Launch, NodeKind, ResourceUse};

use self::accounts::Accounts;
pub use self::accounts::{Usage, decay};
pub use self::amounts::Amounts;
pub use self::days::{DAYS, Day, Tally};
use self::drains::{Drains, Due};
use self::fleet::Fleet;
pub use self::lease::{Lease, LeaseRef, News, OVERRUN};
pub use self::node::NodeLeases;
use self::stranded::{Stranded, Wait};
use super::effect::{Effect, Turn};
use super::run::{Owner, Place, Run, RunShape};
use crate::budget::Full;
use crate::machine::{Alarms, Transition};
use crate::nodes::reports::Report;
use crate::nodes::{Drain, Maintenance, Membership, NodeEntry, death};
use crate::placement::{Assignment, Capacity};
use crate::store::{Contents, NODES};

/// A node that refuses what its report had available is left alone for this long.
const COOLDOWN: Duration = Duration::from_secs(1);
/// Keeps one turn short.
const ALARMS_PER_TURN: usize = 256;

pub enum Event {
    Lease(LeaseRef, News),
    /// One of the run's commands is running. `trouble` is empty, or says why its node cannot stop it.
    Running {
        run: RunId,
        trouble: String,
    },
    /// Comes before a lease is [`News::Stranded`].
    OutOfTouch {
        run: RunId,
        node_name: String,
    },
    /// Comes before a stranded lease is [`News::Lost`].
    GivenUp {
        run: RunId,
        node_name: String,
    },
    /// None of the run's leases is stranded any longer.
    BackInTouch(RunId),
    NodeLeft(NodeId),
}

/// The ids that a joining node's raylet, or one before it in its data directory, may have had.
#[derive(Default)]
pub struct Predecessors {
    pub ids: Vec<NodeId>,
    pub was_reloaded: bool,
    /// For how long no permit of their commands has been renewed.
    pub unreached_for: Duration,
}

pub struct Leases {
    fleet: Fleet,
    stranded: Stranded,
    drains: Drains,
    /// Their ends.
    cooldowns: Alarms<NodeId>,
    /// Of this start of the GCS.
    epoch: u64,
    rng: fastrand::Rng,
    events: VecDeque<Event>,
}

impl Leases {
    pub fn new(epoch: u64, half_life: Duration, seed: u64) -> Self {
        let (fleet, rng) = (Fleet::new(Accounts::new(half_life)), fastrand::Rng::with_seed(seed));
        let (stranded, drains, cooldowns, events) = Default::default();
        Self { fleet, stranded, drains, cooldowns, epoch, rng, events }
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The live ones, in order.
    pub fn nodes(&self) -> impl Iterator<Item = &NodeId> {
        self.fleet.iter().map(|(node, _)| node)
    }

    /// `None` unless the node is alive.
    pub fn on(&self, node: &NodeId) -> Option<&NodeLeases> {
        self.fleet.get(node)
    }

    /// Stranded ones too.
    pub fn all(&self) -> impl Iterator<Item = (NodeId, &Lease)> {
        let wanted = self.fleet.iter().flat_map(|(node, leases)| leases.wanted().values().map(|lease| (*node, lease)));
        wanted.chain(self.stranded.iter().map(|wait| (wait.node, &wait.lease)))
    }

    pub fn usage(&self) -> &Usage {
        self.fleet.accounts.usage()
    }

    pub fn lowest_preemptible_priority(&self) -> Option<i32> {
        self.fleet.accounts.lowest_preemptible_priority()
    }

    pub fn on_command_ended(&mut self, owner: &Owner, used: Option<ResourceUse>, run_time: Duration) {
        self.fleet.accounts.on_command_ended(owner, used.unwrap_or_default(), run_time);
    }

    /// The name of a dead node that the run waits for, if there is one, and what has happened to it.
    pub fn awaited_death(&self, run: RunId, membership: &Membership) -> Option<(String, String)> {
        self.stranded
            .first_of(run)
            .map(|wait| (wait.node_name.clone(), describe_death(wait.node, &wait.node_name, membership)))
    }

    pub fn load(&mut self, contents: &mut Contents, is_from_backup: bool, turn: &mut Turn) -> anyhow::Result<()> {
        for record in contents.take_records(NODES)? {
            let node = NodeEntry::restore(record)?;
            if node.death.is_none() {
                self.add_node(&node);
            }
            turn.membership.load(node);
        }
        self.fleet.accounts.load(contents, is_from_backup, turn.now)
    }

    /// Takes up a stored lease. The wait for a dead node begins again, since it could not have come back meanwhile.
    pub fn resume(&mut self, place: &Place, lease: Lease, now: Time) {
        match self.fleet.get(&place.node) {
            Some(_) => self.fleet.want(&place.node, lease),
            None => self.strand(lease, place.node, place.node_name.clone(), now),
        }
    }

    /// Follows the last [`Leases::resume`]. Until a node reports, readers are shown what its leases leave of it, and the
    /// scheduler is offered nothing.
    pub fn connect_nodes(&self, turn: &mut Turn) {
        for (id, leases) in self.fleet.iter() {
            let node = turn.membership.live(id).expect("a node in the fleet is alive").clone();
            let mut available = node.total.clone();
            leases.wanted().values().for_each(|lease| available.subtract(&lease.shape.demand.resources));
            let presumed = Report { available, ..node.unheard() };
            turn.emit(Effect::Joined(Box::new(node), presumed.into()));
        }
    }

    pub fn add_tentative(&mut self, run: &Run, rank: usize, Assignment { node, gpus }: Assignment, now: Time) -> Place {
        let leases = self.fleet.get(&node).expect("the scheduler knows only live nodes");
        let uuids = gpus.iter().filter_map(|index| leases.devices().get(*index as usize)).map(|gpu| gpu.uuid.clone());
        let gpu_uuids = uuids.take_while(|uuid| !uuid.is_empty()).collect();
        let place =
            Place { node, node_name: leases.name.clone(), lease: self.rng.u64(..), gpus, gpu_uuids, printed: 0 };
        self.fleet.want(&node, Lease::new(run, rank, &place, Goal::Reserve, now));
        place
    }

    /// For a tentative lease. Changes nothing if it has been released.
    pub fn withdraw(&mut self, place: &Place) {
        self.fleet.release(&place.node, place.lease);
    }

    /// Leases that have been released are passed over, here and below.
    pub fn set_goal<'a>(&mut self, places: impl IntoIterator<Item = &'a Place>, goal: Goal) {
        self.change(places, |lease| (lease.goal, lease.is_warned) = (goal, false));
    }

    /// Their commands are warned, and stopped once their notice has passed.
    pub fn interrupt<'a>(&mut self, places: impl IntoIterator<Item = &'a Place>) {
        self.change(places, |lease| (lease.goal, lease.is_warned) = (Goal::Stop, true));
    }

    /// For a new priority or time limit.
    pub fn reshape<'a>(&mut self, places: impl IntoIterator<Item = &'a Place>, shape: &Arc<RunShape>) {
        self.change(places, |lease| lease.shape = shape.clone());
    }

    /// The run's stranded leases are given up at the next chance.
    pub fn stop_waiting_for(&mut self, run: RunId, now: Time) {
        self.stranded.hasten(run, now);
    }

    /// A live node that joins again only changes its address, and a dead one stays dead. A drain passes to the next
    /// node of the same name, so that a machine under maintenance takes no work when it reboots.
    pub fn join(
        &mut self,
        mut node: NodeEntry,
        report: Arc<Report>,
        predecessors: Predecessors,
        turn: &mut Turn,
    ) -> Result<(), Full> {
        if let Some(known) = turn.membership.get(&node.id) {
            let has_moved = (&known.address, known.gcs_ip, known.tls) != (&node.address, node.gcs_ip, node.tls);
            if has_moved && self.fleet.get(&node.id).is_some() {
                turn.membership.move_to(&node);
                turn.emit(Effect::Moved(Box::new(node)));
            }
            return Ok(());
        }
        if let Some(namesake) = turn.membership.newest_named(&node.name) {
            let is_predecessor = predecessors.ids.contains(&namesake.id);
            node.drain =
                namesake.drain.map(|drain| if is_predecessor { drain } else { Drain::by_operator(Time::NEVER) });
            node.maintenance = namesake.maintenance.clone();
        }
        turn.membership.admit(node.clone())?;
        self.add_node(&node);
        turn.emit(Effect::Joined(Box::new(node.clone()), report.clone()));
        let restart = match predecessors.was_reloaded {
            true => death(DeathCause::Left, "its raylet was reloaded", turn.now),
            false => death(DeathCause::Crashed, "its raylet started again without having said goodbye", turn.now),
        };
        for predecessor in predecessors.ids.into_iter().filter(|id| *id != node.id) {
            if let Some(leases) = self.remove_node(predecessor, restart.clone(), turn) {
                leases.into_wanted().into_values().for_each(|lease| self.hand_over(lease, &node));
            }
            while let Some(wait) = self.stranded.take_one_on(predecessor) {
                // A node that can call, and cannot be called, would otherwise begin the wait again at each return.
                if wait.lease.is_inherited && predecessors.unreached_for >= wait.lease.lost_after {
                    self.give_up(wait, turn.membership);
                    continue;
                }
                let run = wait.lease.run;
                self.fleet.accounts.count_stranded(&wait.lease, -1);
                self.hand_over(wait.lease, &node);
                self.on_wait_ended(run);
            }
        }
        self.on_report(node.id, report, turn);
        Ok(())
    }

    /// A report that is not newer than the last changes nothing.
    pub fn on_report(&mut self, node: NodeId, report: Arc<Report>, turn: &mut Turn) {
        let Some(leases) = self.fleet.get_mut(&node) else { return };
        let has_other_fault = leases.fault() != report.fault;
        let was_faulty = |index: usize| leases.devices().get(index).is_some_and(|gpu| !gpu.fault.is_empty());
        let changed = report.devices.iter().filter(|gpu| was_faulty(gpu.index as usize) == gpu.fault.is_empty());
        let changed_gpus = Vec::from_iter(changed);
        if !leases.accept(&report) {
            return;
        }
        if has_other_fault {
            turn.log("node", || fault_transition(node, leases.name.clone(), leases.fault()));
        }
        for gpu in changed_gpus {
            turn.log("gpu", || fault_transition(node, format!("{} GPU {}", leases.name, gpu.index), &gpu.fault));
        }
        report.leases.iter().for_each(|held| self.on_lease_seen(node, held, turn.now));

        // A node that has had our list, and shows nothing of a tentative lease, is not going to grant it.
        let leases = self.fleet.get(&node).expect("it reported");
        if leases.is_up_to_date() {
            for ignored in leases.select(|lease| lease.is_tentative() && lease.seen == State::Unspecified) {
                self.on_refused(node, ignored, turn.now);
            }
        }
    }

    /// Whether the latest call to the node succeeded. While it has not, the node gets no work.
    pub fn on_contact(&mut self, node: NodeId, is_answering: bool) {
        let Some(leases) = self.fleet.get_mut(&node) else { return };
        leases.is_answering = is_answering;
        if !is_answering {
            self.withdraw_all_on(node);
        }
    }

    pub fn set_drain(&mut self, node: NodeId, drain: Option<Drain>, turn: &mut Turn) {
        let Some(leases) = self.fleet.get_mut(&node) else { return };
        // Another deadline calls for another warning.
        for lease in leases.select(|lease| lease.goal == Goal::Run && lease.is_warned) {
            self.fleet.change(&node, lease.id, |lease| lease.is_warned = false);
        }
        self.drains.set_deadline(node, drain.map_or(Time::NEVER, |drain| drain.deadline));
        turn.membership.set_drain(&node, drain);
        self.withdraw_all_on(node);
    }

    pub fn set_maintenance(&mut self, node: NodeId, maintenance: Maintenance, turn: &mut Turn) {
        let Some(leases) = self.fleet.get_mut(&node) else { return };
        leases.maintenance = maintenance.clone();
        turn.membership.set_maintenance(&node, maintenance);
        self.withdraw_all_on(node);
    }

    /// The work of a node that may only be cut off, or whose raylet may be restarting, is waited for.
    pub fn mark_dead(&mut self, node: NodeId, death: Death, turn: &mut Turn) {
        let may_return = death.was_unplanned();
        let Some(leases) = self.remove_node(node, death, turn) else { return };
        let node_name = leases.name.clone();
        for lease in leases.into_wanted().into_values() {
            if may_return {
                self.events.push_back(Event::OutOfTouch { run: lease.run, node_name: node_name.clone() });
                self.raise(lease.reference(), News::Stranded);
                self.strand(lease, node, node_name.clone(), turn.now);
            } else {
                self.raise(lease.reference(), News::Lost { cause: describe_death(node, &node_name, turn.membership) });
            }
        }
    }

    /// For an operator, who knows that the node is not coming back. Returns whether that is news.
    pub fn give_up_on(&mut self, node: NodeId, turn: &mut Turn) -> bool {
        let mut had_any = false;
        while let Some(wait) = self.stranded.take_one_on(node) {
            self.give_up(wait, turn.membership);
            had_any = true;
        }
        let death = turn.membership.get(&node).and_then(|entry| entry.death.as_ref());
        let is_news = had_any || death.is_some_and(Death::was_unplanned);
        if is_news {
            turn.membership.mark_removed(&node);
        }
        is_news
    }

    pub fn next_time(&self) -> Time {
        let Self { cooldowns, drains, stranded, fleet, .. } = self;
        cooldowns.next_time().min(drains.next_time()).min(stranded.next_time()).min(fleet.accounts.next_time())
    }

    pub fn on_time(&mut self, turn: &mut Turn) {
        for _ in 0..ALARMS_PER_TURN {
            if let Some(node) = self.cooldowns.pop_due(turn.now) {
                self.end_cooldown(node);
            } else if let Some(node) = self.drains.pop_due(turn.now) {
                self.advance_drain(node, turn);
            } else if let Some(wait) = self.stranded.take_due(turn.now) {
                self.give_up(wait, turn.membership);
            } else {
                return;
            }
        }
    }

    pub fn on_clock_step(&self, membership: &mut Membership) {
        self.drains.nodes().for_each(|node| membership.mark_dirty(node));
    }

    /// Of the nodes that have changed in this turn.
    pub fn changed_capacities(&self, membership: &Membership) -> impl Iterator<Item = (NodeId, Capacity)> {
        self.fleet.changed().map(|(node, leases)| (*node, leases.capacity(membership.is_draining(node))))
    }

    /// Those who have gained or lost a lease in this turn.
    pub fn changed_owners(&self) -> impl Iterator<Item = &Owner> {
        self.fleet.accounts.changed()
    }

    /// Ends the turn: each node whose leases have changed is sent its list.
    pub fn settle(&mut self, launch: impl Fn(LeaseRef) -> Launch, turn: &mut Turn) {
        self.fleet.accounts.settle(turn);
        self.fleet.for_each_changed(|node, leases| {
            leases.note_time(turn.now);
            if let Some(request) = leases.next_list(node, &launch) {
                turn.emit(Effect::SetLeases { node, request });
            }
        });
    }

    pub fn check_invariants(&self, membership: &Membership) {
        assert!(self.events.is_empty());
        self.stranded.check_invariants();
        let wanted = self.fleet.iter().flat_map(|(_, leases)| leases.wanted().values());
        self.fleet.accounts.check_invariants(wanted.map(|lease| &lease.shape.lane.owner));
        let alive = membership.all().filter(|node| node.kind == NodeKind::Muster && node.death.is_none());
        assert!(alive.map(|node| &node.id).eq(self.nodes()));
    }

    fn raise(&mut self, lease: LeaseRef, news: News) {
        self.events.push_back(Event::Lease(lease, news));
    }

    fn add_node(&mut self, node: &NodeEntry) {
        self.fleet.insert(node.id, NodeLeases::new(node, self.epoch));
        self.drains.set_deadline(node.id, node.end_of_drain());
    }

    /// The `change` must leave what a stranded lease holds as it is.
    fn change<'a>(&mut self, places: impl IntoIterator<Item = &'a Place>, change: impl Fn(&mut Lease)) {
        for place in places {
            match self.stranded.get_mut(place.node, place.lease) {
                Some(lease) => change(lease),
                None => self.fleet.change(&place.node, place.lease, &change),
            }
        }
    }

    fn strand(&mut self, lease: Lease, node: NodeId, node_name: String, now: Time) {
        self.fleet.accounts.count_stranded(&lease, 1);
        self.stranded.insert(lease, node, node_name, now);
    }

    /// Returns the leases that had been started there, for the caller to settle. `None` unless the node was alive.
    fn remove_node(&mut self, node: NodeId, death: Death, turn: &mut Turn) -> Option<NodeLeases> {
        self.withdraw_all_on(node);
        let leases = self.fleet.remove(&node)?;
        turn.emit(Effect::Gone { node, dismiss: death.cause() == DeathCause::Removed });
        turn.membership.mark_dead(&node, death);
        self.drains.set_deadline(node, Time::NEVER);
        self.events.push_back(Event::NodeLeft(node));
        Some(leases)
    }

    fn hand_over(&mut self, mut lease: Lease, successor: &NodeEntry) {
        self.raise(lease.reference(), News::Moved { node: successor.id, node_name: successor.name.clone() });
        (lease.seen, lease.is_inherited) = (State::Unspecified, true);
        self.fleet.want(&successor.id, lease);
    }

    fn on_lease_seen(&mut self, node: NodeId, held: &HeldLease, now: Time) {
        let leases = self.fleet.get_mut(&node).expect("it reported");
        let Some(wanted) = leases.wanted().get(&held.id) else { return };
        let (lease, is_tentative) = (wanted.reference(), wanted.is_tentative());
        let is_warned_of_drain = wanted.is_warned && wanted.goal == Goal::Run;
        let is_new_state = leases.see(held.id, held.state()) < held.state();
        match held.state() {
            State::Reserved if is_tentative && is_new_state => self.raise(lease, News::Confirmed { port: held.port }),
            State::Reserved | State::Unspecified => {}
            State::Running | State::Ended if is_tentative => self.on_refused(node, lease, now),
            State::Running => {
                if is_new_state || !held.message.is_empty() {
                    self.events.push_back(Event::Running { run: lease.run, trouble: held.message.clone() });
                }
                if held.declines_rest || !held.results.is_empty() {
                    self.raise(lease, News::Progressed(Box::new(held.clone())));
                }
            }
            State::Ended => {
                self.fleet.release(&node, lease.id);
                let mut held = Box::new(held.clone());
                if is_warned_of_drain {
                    drains::blame_the_drain(&mut held);
                }
                self.raise(lease, News::Ended(held));
            }
        }
    }

    fn on_refused(&mut self, node: NodeId, lease: LeaseRef, now: Time) {
        self.on_withdrawn(node, lease);
        let leases = self.fleet.get_mut(&node).expect("it reported");
        if !leases.is_cooling_down {
            leases.is_cooling_down = true;
            self.cooldowns.set(now + COOLDOWN, node);
        }
    }

    fn withdraw_all_on(&mut self, node: NodeId) {
        let Some(leases) = self.fleet.get(&node) else { return };
        for lease in leases.select(Lease::is_tentative) {
            self.on_withdrawn(node, lease);
        }
    }

    /// This goes before all other news, or a confirmation could start a gang that has lost one of its leases.
    fn on_withdrawn(&mut self, node: NodeId, lease: LeaseRef) {
        self.fleet.release(&node, lease.id);
        self.events.push_front(Event::Lease(lease, News::Withdrawn));
    }

    fn end_cooldown(&mut self, node: NodeId) {
        if let Some(leases) = self.fleet.get_mut(&node) {
            leases.is_cooling_down = false;
        }
    }

    fn advance_drain(&mut self, node: NodeId, turn: &Turn) {
        let (Some(leases), Some(entry)) = (self.fleet.get(&node), turn.membership.live(&node)) else { return };
        let (deadline, mut next_look) = (entry.end_of_drain(), Time::NEVER);
        let step = |lease: &Lease| Some((lease.reference(), drains::next_step(lease, deadline, &entry.name)?));
        for (lease, (time, due)) in Vec::from_iter(leases.wanted().values().filter_map(step)) {
            match due {
                _ if time > turn.now => next_look = next_look.min(time),
                Due::Eviction(ending) => self.raise(lease, News::Evicted(ending)),
                Due::Warning => {
                    self.fleet.change(&node, lease.id, |lease| lease.is_warned = true);
                    next_look = next_look.min(deadline);
                }
            }
        }
        self.drains.look_at(node, next_look);
    }

    fn give_up(&mut self, Wait { lease, node, node_name, .. }: Wait, membership: &Membership) {
        let cause = describe_death(node, &node_name, membership);
        self.fleet.accounts.count_stranded(&lease, -1);
        self.events.push_back(Event::GivenUp { run: lease.run, node_name });
        self.raise(lease.reference(), News::Lost { cause });
        self.on_wait_ended(lease.run);
    }

    fn on_wait_ended(&mut self, run: RunId) {
        if self.stranded.first_of(run).is_none() {
            self.events.push_back(Event::BackInTouch(run));
        }
    }
}

fn describe_death(node: NodeId, name: &str, membership: &Membership) -> String {
    match membership.get(&node).and_then(|node| node.death.as_ref()) {
        Some(death) => format!("node {name} is dead: {}", death.message),
        None => format!("node {name} is dead"),
    }
}

fn fault_transition(node: NodeId, name: String, fault: &str) -> Transition {
    let is_failure = !fault.is_empty();
    let (state, cause) = if is_failure { ("faulty", fault) } else { ("alive", "it takes work again") };
    Transition { id: node.to_string(), name, state: state.into(), cause: cause.into(), owner: None, is_failure }
}
