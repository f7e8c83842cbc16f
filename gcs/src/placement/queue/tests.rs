use muster_common::resources::{CPU, MEMORY};
use muster_common::{Quantity, Resources};

use super::*;
use crate::placement::tests::{node_id, random_demand, random_node};
use crate::placement::{Available, Basis, Capacity, Request, Strategy};

impl Shape for Demand {
    type Lane = ();
    type Precedence = ();

    fn lane(&self) -> &() {
        &()
    }

    fn demands(&self) -> impl Iterator<Item = &Demand> {
        std::iter::once(self)
    }
}

#[derive(Default)]
struct Rig {
    queue: Queue<Seq, Demand>,
    nodes: CapacityIndex,
    waiting: BTreeMap<Seq, Arc<Demand>>,
    attempts: usize,
}

impl Rig {
    fn push(&mut self, seq: Seq, demand: Demand) {
        self.waiting.insert(seq, self.queue.push(seq, seq, &Arc::new(demand)));
    }

    /// Returns what was placed, in order.
    fn settle(&mut self) -> Vec<Seq> {
        let mut placed = Vec::new();
        while self.queue.has_work(&self.nodes) {
            let mut pass = Pass::default();
            while let Some(candidate) = self.queue.next_candidate(&mut self.nodes, &mut pass, |()| ()) {
                let request = Request::new(vec![&*candidate.shape], Strategy::Pack);
                let Some(places) = self.nodes.place(&Request { preferred: candidate.grown, ..request }, Basis::Free)
                else {
                    continue;
                };
                self.nodes.take(places[0].node, &candidate.shape.resources, &places[0].gpus);
                self.queue.take(&candidate);
                self.waiting.remove(&candidate.seq);
                placed.push(candidate.id);
            }
            assert!(pass.attempts <= ATTEMPTS_PER_PASS);
            self.attempts += pass.attempts;
        }
        placed
    }

    fn set_node(&mut self, cpus: u64, memory: u64) {
        let free = Available { resources: needing(cpus, memory).resources, gpus: None, slots: 100 };
        self.nodes.set(node_id(0), Capacity { total: free.clone(), free, ..Capacity::default() });
    }
}

fn needing(cpus: u64, memory: u64) -> Demand {
    let resources = Resources::from_iter([(CPU, Quantity::whole(cpus)), (MEMORY, Quantity::whole(memory))]);
    Demand { resources, ..Demand::default() }
}

#[test]
fn nothing_that_fits_is_left_waiting_whatever_comes_goes_or_grows() {
    for seed in 0..100 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut rig = Rig::default();
        for _ in 0..200 {
            let seq = rng.u64(..60);
            match (rng.u8(..6), rig.waiting.get(&seq).cloned()) {
                (..3, None) => rig.push(seq, random_demand(rng)),
                (..2, Some(shape)) => {
                    rig.queue.remove(seq, &shape);
                    rig.waiting.remove(&seq);
                }
                (3, _) => rig.nodes.set(node_id(rng.u8(..4)), random_node(rng)),
                (4, _) => {
                    rig.settle();
                    let fits = |demand: &Demand| rig.nodes.iter().any(|(_, node)| node.fits_now(demand));
                    assert!(!rig.waiting.values().any(|demand| fits(demand)), "seed {seed}");
                }
                _ => {}
            }
            rig.queue.check_invariants(rig.waiting.keys().map(|seq| (*seq, *seq)).collect());
        }
    }
}

#[test]
fn a_node_goes_to_the_oldest_work_that_fits_it_across_shapes() {
    let mut rig = Rig::default();
    for (seq, cpus, memory) in [(1, 9, 1), (2, 1, 2), (3, 1, 1), (4, 1, 2), (5, 1, 1)] {
        rig.push(seq, needing(cpus, memory));
    }
    assert_eq!(rig.settle(), [0; 0]);
    rig.push(6, needing(1, 0));
    rig.push(0, needing(1, 3));
    rig.set_node(4, 100);
    assert_eq!(rig.settle(), [0, 2, 3, 4]);
}

#[test]
fn the_cost_of_a_freed_slot_does_not_grow_with_the_variety_that_waits() {
    // Too large for the node by as little as a byte; and fitting it, but all wanting its one CPU.
    for first_size in [1001, 1] {
        let mut rig = Rig::default();
        rig.set_node(1, 1000);
        (0..900).for_each(|seq| rig.push(seq, needing(1, first_size + seq)));
        rig.settle();
        rig.attempts = 0;
        for seq in 1000..1010 {
            rig.push(seq, needing(1, 0));
            rig.set_node(1, 1000);
            assert_eq!(rig.settle().len(), 1);
        }
        assert!(rig.attempts < 50, "{} attempts for 10 slots", rig.attempts);
    }
}
