//! A full fleet whose views are thinned: the GCS's machine and relay, against raylets that subtract and refuse.

mod raylet;

use std::sync::Arc;
use std::task::Waker;

use muster_common::{Resources, Time};
use muster_gcs::nodes::reports::Report;
use muster_proto::ray::syncer::RaySyncMessage;
use muster_ray::syncer::{Change, Framing, Relay, Thinning, shape_to_place};

use self::raylet::{Raylet, Request, Verdict};
use super::raylet::CPUS;
use super::*;
use crate::for_each_seed;

/// Each message takes one of these, and a raylet reports at most once in one.
const TICK: Duration = Duration::from_millis(100);
const TICKS_BETWEEN_POLLS: usize = 10;
const GRPC_HEADER: usize = 5;
const OLDEST_COPY: Duration = Duration::from_secs(10);
/// For which one node can have room for work that waits: a poll of the load, the timer that undoes a raylet's edit, and
/// the longest back-off.
const LONGEST_NEEDLESS_WAIT: Duration = Duration::from_secs(8);

/// An actor's is asked for by the GCS, and a task's by a worker, which starts again at its own raylet if refused.
enum Lease {
    Actor(Call),
    Task { number: usize, home: NodeId },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    Actor(ActorId),
    Task(usize),
}

struct Crowd {
    /// For its GCS and its clients. Its own raylets are left idle.
    world: World,
    relay: Relay,
    raylets: BTreeMap<NodeId, Raylet<Lease>>,
    views: BTreeMap<NodeId, Arc<Report>>,
    ticks: usize,
    on_their_way: Vec<(Time, NodeId, Request<Lease>)>,
    /// What each needs, and since when.
    waiting: BTreeMap<Work, (u64, Time)>,
    /// When each gives its CPUs back.
    running: Vec<(Time, NodeId, u64)>,
    /// By node and CPUs: since when it has had that many free.
    roomy_since: BTreeMap<(NodeId, u64), Time>,
    /// How long what is granted now will run.
    run_times: &'static [u64],
    actors_refused: usize,
    tasks_refused: usize,
    views_received: usize,
}

impl Crowd {
    fn new(seed: u64, nodes: usize) -> Self {
        let world = World::new(seed, nodes);
        let mut relay = Relay::new(Framing::Batches, Thinning::Always);
        let raylets = world.raylets.keys().map(|node| (*node, Raylet::new(*node, relay.open(*node)))).collect();
        let (views, on_their_way, waiting, running, roomy_since) = Default::default();
        let mut crowd = Self {
            world,
            relay,
            raylets,
            views,
            ticks: 0,
            on_their_way,
            waiting,
            running,
            roomy_since,
            run_times: &[3_600_000],
            actors_refused: 0,
            tasks_refused: 0,
            views_received: 0,
        };
        crowd.pass(Duration::from_secs(1));
        crowd
    }

    fn now(&self) -> Time {
        self.world.gcs.now()
    }

    fn start_actor(&mut self, home: NodeId, cpus: u64) {
        let owner = self.world.add_owner(home);
        let detached = ActorCreationTaskSpec { is_detached: true, ..Default::default() };
        let actor = self.world.register_with(owner, detached, |task| task.required_resources = super::cpus(cpus));
        self.world.create(actor);
        self.waiting.insert(Work::Actor(actor), (cpus, self.now()));
    }

    fn start_task(&mut self, home: NodeId, cpus: u64) {
        let number = self.world.rng.usize(..);
        self.send(home, Request { lease: Lease::Task { number, home }, cpus, grant_or_reject: false });
        self.waiting.insert(Work::Task(number), (cpus, self.now()));
    }

    fn send(&mut self, to: NodeId, request: Request<Lease>) {
        self.on_their_way.push((self.now(), to, request));
    }

    fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / TICK.as_millis() {
            self.ticks += 1;
            self.world.gcs.pass(TICK);
            self.make_calls();
            self.run_raylets();
            self.exchange_views();
            self.check();
        }
    }

    fn make_calls(&mut self) {
        let now = self.now();
        self.world.commit(usize::MAX);
        for call in std::mem::take(&mut self.world.calls) {
            match &call.rpc {
                Rpc::Lease(_, _, request) => {
                    if let Some(shape) = shape_to_place(request) {
                        self.relay.on_asked(&call.node, shape, now);
                    }
                    let cpus = request.lease_spec.as_ref().unwrap().required_resources["CPU"] as u64;
                    let (arrival, node, grant_or_reject) = (now + call.delay, call.node, request.grant_or_reject);
                    self.on_their_way.push((
                        arrival,
                        node,
                        Request { lease: Lease::Actor(call), cpus, grant_or_reject },
                    ));
                }
                Rpc::Push(..) => self.world.answer((call, Some(Answer::Pushed(Box::default())))),
                other => panic!("nothing here calls for {other:?}"),
            }
        }
    }

    fn run_raylets(&mut self) {
        let now = self.now();
        for (_, node, cpus) in self.running.extract_if(.., |(until, ..)| *until <= now) {
            let raylet = self.raylets.get_mut(&node).unwrap();
            raylet.set_free(raylet.free + cpus);
        }
        for (_, node, request) in self.on_their_way.extract_if(.., |(arrival, ..)| *arrival <= now) {
            let raylet = self.raylets.get_mut(&node).unwrap();
            raylet.queue.push(request);
            raylet.has_news = true;
        }
        let is_polled = self.ticks.is_multiple_of(TICKS_BETWEEN_POLLS);
        for node in Vec::from_iter(self.raylets.keys().copied()) {
            let raylet = self.raylets.get_mut(&node).unwrap();
            if is_polled {
                raylet.undo_old_edits(now);
                let shapes = raylet.waiting_shapes().into_iter().map(|count| Resources::nearest(cpus(count)));
                self.relay.on_load(&node, shapes.collect(), now);
            }
            for (request, verdict) in raylet.decide(now) {
                self.on_verdict(node, request, verdict);
            }
        }
    }

    fn on_verdict(&mut self, node: NodeId, Request { lease, cpus, .. }: Request<Lease>, verdict: Verdict) {
        let mut reply = RequestWorkerLeaseReply::default();
        match (&verdict, &lease) {
            (Verdict::Granted, _) => {
                let work = match lease {
                    Lease::Actor(Call { rpc: Rpc::Lease(actor, ..), .. }) => Work::Actor(actor),
                    Lease::Actor(_) => unreachable!(),
                    Lease::Task { number, .. } => Work::Task(number),
                };
                assert!(self.waiting.remove(&work).is_some(), "{work:?} was granted twice");
                let run_time = Duration::from_millis(*self.world.rng.choice(self.run_times).unwrap());
                self.running.push((self.now() + run_time, node, cpus));
                reply.worker_address = Some(address(node, WorkerId::drawn_from(&mut self.world.rng)));
            }
            (Verdict::Referred(other), Lease::Task { .. }) => {
                return self.send(*other, Request { lease, cpus, grant_or_reject: true });
            }
            (Verdict::Refused, Lease::Task { home, .. }) => {
                self.tasks_refused += 1;
                return self.send(*home, Request { lease, cpus, grant_or_reject: false });
            }
            (Verdict::Referred(other), _) => reply.retry_at_raylet_address = Some(address(*other, WorkerId::NIL)),
            (Verdict::Refused, _) => {
                self.actors_refused += 1;
                self.relay.refresh(&node);
                reply.rejected = true;
            }
        }
        if let Lease::Actor(call) = lease {
            self.world.answer((call, Some(Answer::Lease(Box::new(reply)))));
        }
    }

    /// A view's payload is one byte: the CPUs that are free.
    fn exchange_views(&mut self) {
        let now = self.now();
        for raylet in self.raylets.values_mut().filter(|raylet| raylet.has_changed) {
            let (node, version) = (raylet.id, raylet.reported_at.len() as i64);
            raylet.reported_at.push(now);
            raylet.has_changed = false;
            let [total, available] = [CPUS, raylet.free].map(|count| Resources::nearest(cpus(count)));
            let after = Arc::new(Report { version: 2 + version as u64, total, available, ..Report::default() });
            self.world.gcs.turn(|state, turn| state.on_view(node, after.clone(), None, turn));
            let before = self.views.insert(node, after.clone());
            let change = before.as_deref().map(|before| Change { before, after: &after, began_draining: false });
            let sync_message = vec![raylet.free as u8].into();
            let message = RaySyncMessage { version, message_type: 0, sync_message, node_id: node.bytes() };
            self.relay.on_message(node, message, change, now);
        }
        self.relay.on_time(now);
        for raylet in self.raylets.values_mut() {
            let framed = Vec::from(self.relay.unsent(raylet.id, raylet.stream, Waker::noop()).unwrap()).concat();
            for message in Framing::Batches.read(Bytes::from_iter(framed.into_iter().skip(GRPC_HEADER))).unwrap() {
                self.views_received += 1;
                let origin = NodeId::parse(&message.node_id).unwrap();
                raylet.on_view(origin, message.version, message.sync_message[0].into());
            }
        }
    }

    fn check(&mut self) {
        let now = self.now();
        for (node, raylet) in &self.raylets {
            for cpus in 1..=CPUS {
                if raylet.free < cpus {
                    self.roomy_since.remove(&(*node, cpus));
                } else {
                    self.roomy_since.entry((*node, cpus)).or_insert(now);
                }
            }
        }
        if !self.ticks.is_multiple_of(TICKS_BETWEEN_POLLS / 2) {
            return;
        }
        for (work, (cpus, since)) in &self.waiting {
            let rooms = self.roomy_since.iter().filter(|((_, room), _)| room == cpus);
            let needless = rooms.map(|(_, roomy)| now - *roomy.max(since)).max().unwrap_or_default();
            assert!(needless <= LONGEST_NEEDLESS_WAIT, "{work:?} has waited beside a free node for {needless:?}");
        }
        for receiver in self.raylets.values() {
            for origin in self.raylets.values().filter(|origin| origin.id != receiver.id) {
                let lacked = receiver.copies.get(&origin.id).map_or(0, |copy| copy.version + 1);
                let age = origin.reported_at.get(lacked as usize).map_or(Duration::ZERO, |sent| now - *sent);
                assert!(age < OLDEST_COPY, "a copy is {age:?} out of date");
            }
        }
    }

    fn nodes(&self) -> Vec<NodeId> {
        self.raylets.keys().copied().collect()
    }

    fn set_free(&mut self, nodes: &[NodeId], free: u64) {
        nodes.iter().for_each(|node| self.raylets.get_mut(node).unwrap().set_free(free));
    }

    /// How many hold the node's last view.
    fn up_to_date_on(&self, origin: NodeId) -> usize {
        let last = self.raylets[&origin].reported_at.len() as i64 - 1;
        self.raylets.values().filter(|raylet| raylet.copies.get(&origin).is_some_and(|it| it.version == last)).count()
    }
}

#[test]
fn work_that_fits_somewhere_starts_within_eight_seconds_and_no_copy_is_ten_seconds_old() {
    for_each_seed(|seed| {
        let mut crowd = Crowd::new(seed, 12);
        crowd.run_times = &[0, 0, 300, 2000, 12_000];
        let (nodes, mut rng) = (crowd.nodes(), crowd.world.rng.fork());
        // The other raylets decide only when work is left waiting with them.
        let homes = &nodes[rng.usize(..nodes.len())..];
        for _ in 0..4 {
            for _ in 0..rng.usize(..30) {
                let start = if rng.bool() { Crowd::start_actor } else { Crowd::start_task };
                start(&mut crowd, *rng.choice(homes).unwrap(), rng.u64(1..=CPUS));
            }
            crowd.pass(Duration::from_millis(rng.u64(..6000)));
        }
        for _ in 0..120 {
            if crowd.waiting.is_empty() {
                return crowd.world.gcs.driver.check_invariants();
            }
            crowd.pass(Duration::from_secs(1));
        }
        panic!("some work never starts: {:?}", crowd.waiting);
    });
}

#[test]
fn actors_that_many_raylets_send_to_one_node_are_spread_without_a_refusal() {
    let mut crowd = Crowd::new(0, 40);
    let nodes = crowd.nodes();
    crowd.set_free(&nodes[..20], 0);
    crowd.pass(OLDEST_COPY);
    nodes[..20].iter().cycle().take(20 * CPUS as usize).for_each(|home| crowd.start_actor(*home, 1));
    crowd.pass(3 * TICK);
    assert_eq!((crowd.waiting.len(), crowd.actors_refused), (0, 0));
}

#[test]
fn only_a_raylet_with_a_driver_or_with_waiting_work_is_sent_every_view() {
    let mut crowd = Crowd::new(0, 40);
    let nodes = crowd.nodes();
    crowd.relay.set_hosts_drivers(nodes[0], true);
    crowd.start_task(nodes[1], CPUS + 1);
    crowd.pass(OLDEST_COPY);
    crowd.views_received = 0;
    // The same view each time, as after a short task.
    for _ in 0..90 {
        crowd.set_free(&nodes[2..3], CPUS);
        crowd.pass(TICK);
        let last = crowd.raylets[&nodes[2]].reported_at.len() as i64 - 1;
        assert!(nodes[..2].iter().all(|node| crowd.raylets[node].copies[&nodes[2]].version == last));
    }
    assert!(crowd.views_received < 2 * 90 + 2 * nodes.len(), "{} views were sent", crowd.views_received);
}

#[test]
fn bad_news_of_a_shape_in_demand_reaches_everyone_at_once_and_ends_the_loop_of_refusals() {
    let mut crowd = Crowd::new(0, 40);
    let nodes = crowd.nodes();
    crowd.start_actor(nodes[0], 2);
    crowd.pass(OLDEST_COPY);
    crowd.set_free(&nodes, 1);
    crowd.start_task(nodes[1], 2);
    crowd.pass(TICK);
    assert_eq!(crowd.up_to_date_on(nodes[5]), nodes.len() - 1);
    crowd.pass(OLDEST_COPY);
    assert_eq!((crowd.waiting.len(), crowd.tasks_refused), (1, 0));

    crowd.set_free(&nodes[6..7], 0);
    crowd.pass(TICK);
    assert!(crowd.up_to_date_on(nodes[6]) < nodes.len() / 2, "news of no shape in demand did not wait");
}
