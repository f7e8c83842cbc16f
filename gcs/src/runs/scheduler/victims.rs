//! Which leases on one node would have to stop for a waiting run: the fewest, and of those the ones that have done least.
//!
//! Only preemptible work is stopped, and only for a run that is within its owner's limit. That run needs a higher
//! priority, unless the victim is borrowed. So two runs never take turns: a victim could stop its successor only by being
//! of a higher priority and no longer borrowing, and then nothing entitles the other to stop it again.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use muster_common::{NodeId, RunId};
use muster_proto::v1::Goal;

use super::reservation::{Contender, Reservations};
use crate::placement::{Available, CapacityIndex};
use crate::runs::leases::{Amounts, Lease, LeaseRef, Leases};
use crate::runs::run::Owner;

/// Less is better.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    /// Work that needs no GPU would take the CPUs beside free ones, which it does only where it fits nowhere else.
    pub strands_gpus: bool,
    pub commands: usize,
    /// In microseconds of the whole fleet.
    pub work: u64,
    /// It keeps the nodes of one gang together in an order.
    pub run: Option<RunId>,
}

/// The victims that have been chosen, on this node and on others.
#[derive(Clone, Default)]
pub struct Chosen {
    pub victims: Vec<LeaseRef>,
    gangs: BTreeSet<RunId>,
    given_up: BTreeMap<Owner, Amounts>,
}

/// A batch of tasks, or all that a run has on the node.
struct Victim<'a> {
    leases: Vec<&'a Lease>,
    cost: Cost,
}

/// A node, as it would be once its leaving leases and the victims so far have gone.
pub struct Room<'a> {
    it: &'a Contender<'a>,
    free: Available,
    unusable_gpus: Vec<u32>,
    /// The cheapest first.
    candidates: Vec<Victim<'a>>,
    /// How many replicas it has been made for.
    pub replicas: u32,
}

impl<'a> Room<'a> {
    /// `None` if the run could not have the node, even with every victim gone.
    pub fn new(
        it: &'a Contender<'a>,
        node: &NodeId,
        (nodes, leases, reservations): (&CapacityIndex, &'a Leases, &Reservations),
        chosen: &Chosen,
    ) -> Option<Self> {
        let (capacity, on_node, now) = (nodes.get(node)?, leases.on(node)?, it.order.now);
        it.shape.group_of(capacity).filter(|_| on_node.takes_work())?;
        let unusable_gpus = it.shape.gpus_barred_on(capacity).chain(on_node.gpus_set_aside()).collect();
        let mut room = Self { it, free: capacity.free.clone(), unusable_gpus, candidates: Vec::new(), replicas: 0 };
        let (leaving, staying): (Vec<_>, Vec<_>) =
            on_node.wanted().values().partition(|lease| lease.is_leaving(now) || chosen.gangs.contains(&lease.run));
        room.free = room.without(&leaving);

        let stoppable = staying.into_iter().filter(|lease| lease.goal == Goal::Run && room.may_stop(lease, chosen));
        let (gangs, singles): (Vec<_>, Vec<_>) = stoppable.partition(|lease| lease.shape.replicas > 1);
        let emptied = room.without(&[&gangs[..], &singles].concat());
        // What another has had cleared would be counted twice.
        let is_anothers = reservations.clearings.on(node).any(|(beneficiary, _)| !beneficiary.is(it.seq, it.shape));
        if !emptied.fits(&it.shape.demand.resources)
            || is_anothers
            || reservations.claim(it, node, capacity, &emptied).is_some()
        {
            return None;
        }
        let gangs = gangs.into_iter().into_group_map_by(|lease| lease.run).into_values();
        let victims = gangs.chain(singles.into_iter().map(|lease| vec![lease])).map(|leases| Victim::new(leases, it));
        room.candidates = victims.sorted_by_key(|victim| victim.cost).collect();
        Some(room)
    }

    /// Makes room for `replicas` more, and adds the victims to the `chosen`. If it cannot, the room is of no further use.
    pub fn extend(&mut self, replicas: u32, chosen: &mut Chosen) -> Option<Cost> {
        let (demand, mut taken) = (&self.it.shape.demand, Vec::<Victim>::new());
        let fits = |free: &Available| free.copies(&demand.resources) >= replicas.into();
        let mut whole = demand.clone();
        (1..replicas).for_each(|_| whole.resources.add(&demand.resources));
        let (mut free, mut trial) =
            (self.free.clone(), Chosen { given_up: chosen.given_up.clone(), ..Chosen::default() });
        while !fits(&free) {
            // Of equals, only the cheapest is worth a look.
            let distinct = self.candidates.iter().enumerate().unique_by(|(_, victim)| victim.kind());
            let allowed = distinct.filter(|(_, victim)| self.may_stop(victim.leases[0], &trial));
            let outcomes =
                allowed.map(|(index, victim)| (self.freed(free.clone(), &victim.leases), victim.cost, index));
            let (after, _, index) =
                outcomes.min_by_key(|(after, cost, _)| (!fits(after), after.shortfall(&whole), *cost))?;
            trial.add(taken.push_mut(self.candidates.remove(index)));
            free = after;
        }
        // A later victim may have made an earlier one needless.
        for index in (0..taken.len().saturating_sub(1)).rev() {
            let mut with_it = free.clone();
            taken[index].leases.iter().for_each(|lease| with_it.take(&lease.shape.demand.resources, &lease.gpus));
            if fits(&with_it) {
                free = with_it;
                let spared = taken.remove(index);
                self.candidates.insert(self.candidates.partition_point(|other| other.cost < spared.cost), spared);
            }
        }
        for _ in 0..replicas {
            free.take(&demand.resources, &free.choose_devices(&demand.resources, &[]));
        }
        (self.free, self.replicas) = (free, self.replicas + replicas);
        taken.iter().for_each(|victim| chosen.add(victim));
        Some(taken.iter().fold(Cost::default(), |sum, victim| sum.and(victim.cost)))
    }

    fn may_stop(&self, lease: &Lease, chosen: &Chosen) -> bool {
        let (lane, order) = (&lease.shape.lane, self.it.order);
        let given_up = || chosen.given_up.get(&lane.owner).copied().unwrap_or_default();
        lane.is_preemptible
            && (lane.priority < self.it.shape.lane.priority
                || order.limits.is_borrowed(&lease.shape, given_up(), order.usage))
    }

    fn without(&self, leases: &[&Lease]) -> Available {
        self.freed(self.free.clone(), leases)
    }

    fn freed(&self, mut free: Available, leases: &[&Lease]) -> Available {
        leases.iter().for_each(|lease| free.give_back(&lease.shape.demand.resources, &lease.gpus));
        free.set_aside(&self.unusable_gpus);
        free
    }
}

impl<'a> Victim<'a> {
    fn new(leases: Vec<&'a Lease>, it: &Contender) -> Self {
        let Lease { shape, began, run, .. } = leases[0];
        let size = it.order.usage.size_of(&shape.demand.resources) * shape.replicas as f64;
        let work = ((it.order.now - *began).as_micros() as f64 * size) as u64;
        Self { cost: Cost { strands_gpus: false, commands: shape.replicas, work, run: Some(*run) }, leases }
    }

    /// Victims for which it is equal free the same.
    fn kind(&self) -> impl Eq + std::hash::Hash + use<'a> {
        (std::sync::Arc::as_ptr(&self.leases[0].shape), &self.leases[0].gpus, self.leases.len())
    }
}

impl Cost {
    pub fn and(self, other: Self) -> Self {
        Self {
            strands_gpus: self.strands_gpus || other.strands_gpus,
            commands: self.commands + other.commands,
            work: self.work.saturating_add(other.work),
            run: self.run.or(other.run),
        }
    }
}

impl Chosen {
    fn add(&mut self, victim: &Victim) {
        let lease @ Lease { shape, run, .. } = victim.leases[0];
        self.victims.push(lease.reference());
        self.gangs.extend((shape.replicas > 1).then_some(*run));
        *self.given_up.entry(shape.lane.owner.clone()).or_default() +=
            Amounts::of(&shape.demand.resources) * shape.replicas as f64;
    }
}
