//! What simulated raylets do with resources: they report views, hold bundles, and grant, queue, refer and refuse
//! leases, each by its own copy of the others' views. tests/ray/test_views.py shows the same of real ones.
//!
//! A raylet's copy is the version that it holds of each node, less what it has sent there since.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use muster_common::NodeId;
use muster_proto::ray::syncer::{RaySyncMessage, ResourceViewSyncMessage};
use muster_proto::ray::*;
use muster_ray::ids::{GroupId, WorkerId};
use prost::Message;
use tokio::sync::oneshot;

use super::view_checker::ViewChecker;

pub type Amounts = BTreeMap<String, f64>;

/// After this a raylet goes back to the last view that it received.
const EDITS_LAST: Duration = Duration::from_secs(3);
/// Ray's default policy takes a node that is less than half full for empty, and draws among the best fifth.
const COUNTS_AS_EMPTY: f64 = 0.5;
const DRAWN_AMONG: f64 = 0.2;

pub struct Schedulers {
    pub checker: ViewChecker,
    pub nodes: Vec<Node>,
    /// Workers share these.
    pub worker_ports: VecDeque<u16>,
    pub refusals: usize,
}

pub struct Node {
    pub id: NodeId,
    pub port: u16,
    pub total: Amounts,
    pub available: Amounts,
    /// Since its last view.
    pub has_changed: bool,
    /// By version.
    reported_cpus: Vec<f64>,
    edits: HashMap<usize, Edit>,
    queue: VecDeque<Lease>,
}

/// CPUs that a raylet has subtracted from one version of another's view.
struct Edit {
    version: i32,
    cpus: f64,
    made_at: Instant,
}

struct Lease {
    needs: Amounts,
    grant_or_reject: bool,
    prefers_this_node: bool,
    reply: oneshot::Sender<RequestWorkerLeaseReply>,
}

impl Node {
    pub fn new(id: NodeId, total: Amounts, available: Amounts) -> Self {
        let (reported_cpus, edits, queue) = Default::default();
        Self { id, port: 0, total, available, has_changed: false, reported_cpus, edits, queue }
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        [("ray.io/node-id".into(), self.id.to_string()), ("ray.io/node-group".into(), "workers".into())].into()
    }

    pub fn load(&self) -> ResourcesData {
        let mut demands = Vec::<ResourceDemand>::new();
        for Lease { needs, .. } in &self.queue {
            match demands.iter_mut().find(|demand| demand.shape == *needs) {
                Some(demand) => demand.num_ready_requests_queued += 1,
                None => demands.push(ResourceDemand {
                    shape: needs.clone(),
                    num_ready_requests_queued: 1,
                    ..<_>::default()
                }),
            }
        }
        ResourcesData {
            node_id: self.id.bytes(),
            resources_available: self.available.clone(),
            resources_total: self.total.clone(),
            resource_load_by_shape: Some(ResourceLoad { resource_demands: demands }),
            labels: self.labels(),
            ..Default::default()
        }
    }

    pub fn prepare(&mut self, bundles: &[Bundle]) -> bool {
        let mut whole = Amounts::new();
        for (name, amount) in bundles.iter().flat_map(|bundle| &bundle.unit_resources) {
            *whole.entry(name.clone()).or_default() += amount;
        }
        let fits = self.fits(&whole);
        if fits {
            self.take(&whole);
        }
        fits
    }

    /// Each resource of a bundle becomes two: one for work in that bundle, and one for work anywhere in the group.
    pub fn commit(&mut self, bundles: &[Bundle]) {
        for Bundle { bundle_id, unit_resources, .. } in bundles {
            let id = bundle_id.clone().unwrap_or_default();
            let (group, index) = (GroupId::parse(&id.placement_group_id).unwrap_or(GroupId::NIL), id.bundle_index);
            let marker = ("bundle", &1000.0);
            for (name, amount) in unit_resources.iter().map(|(name, amount)| (&name[..], amount)).chain([marker]) {
                for name in [format!("{name}_group_{group}"), format!("{name}_group_{index}_{group}")] {
                    *self.total.entry(name.clone()).or_default() += amount;
                    *self.available.entry(name).or_default() += amount;
                }
            }
        }
        self.has_changed = true;
    }

    pub fn address(&self, port: u16, worker: WorkerId) -> Address {
        Address {
            node_id: self.id.bytes(),
            ip_address: "127.0.0.1".into(),
            port: port.into(),
            worker_id: worker.bytes(),
        }
    }

    fn fits(&self, needs: &Amounts) -> bool {
        needs.iter().all(|(name, need)| self.available.get(name).is_some_and(|free| free >= need))
    }

    fn take(&mut self, needs: &Amounts) {
        for (name, need) in needs {
            self.available.entry(name.clone()).and_modify(|free| *free -= need);
            self.has_changed = true;
        }
    }
}

impl Schedulers {
    pub fn next_view(&mut self, index: usize) -> RaySyncMessage {
        let node = &mut self.nodes[index];
        let view = ResourceViewSyncMessage {
            resources_available: node.available.clone(),
            resources_total: node.total.clone(),
            labels: node.labels(),
            ..Default::default()
        };
        let version = node.reported_cpus.len() as i64;
        node.has_changed = false;
        node.reported_cpus.push(node.available["CPU"]);
        self.checker.sent_at[index].push(Instant::now());
        RaySyncMessage {
            version,
            message_type: 0,
            sync_message: Bytes::from(view.encode_to_vec()),
            node_id: node.id.bytes(),
        }
    }

    pub fn new_worker(&mut self, index: usize) -> Address {
        self.worker_ports.rotate_left(1.min(self.worker_ports.len()));
        self.nodes[index].address(self.worker_ports.front().copied().unwrap_or_default(), WorkerId::random())
    }

    pub fn request(
        &mut self,
        index: usize,
        request: RequestWorkerLeaseRequest,
    ) -> oneshot::Receiver<RequestWorkerLeaseReply> {
        let (reply, answer) = oneshot::channel();
        self.nodes[index].queue.push_back(Lease {
            needs: request.lease_spec.unwrap_or_default().required_resources,
            grant_or_reject: request.grant_or_reject,
            prefers_this_node: request.grant_or_reject || request.is_selected_based_on_locality,
            reply,
        });
        self.reconsider(index);
        answer
    }

    /// As a raylet does whenever a lease or a view arrives. No load has two shapes waiting at one node.
    pub fn reconsider(&mut self, index: usize) {
        while let Some(lease) = self.nodes[index].queue.pop_front() {
            let mut reply = RequestWorkerLeaseReply::default();
            match self.choose(index, &lease) {
                None => return self.nodes[index].queue.push_front(lease),
                Some(chosen) if chosen == index => {
                    self.nodes[index].take(&lease.needs);
                    (reply.worker_address, reply.worker_pid) = (Some(self.new_worker(index)), 1);
                }
                Some(_) if lease.grant_or_reject => {
                    self.refusals += 1;
                    reply.rejected = true;
                }
                Some(other) => {
                    let cpus = self.subtracted(index, other) + lease.needs["CPU"];
                    let edit = Edit { version: self.checker.held[index][other], cpus, made_at: Instant::now() };
                    self.nodes[index].edits.insert(other, edit);
                    reply.retry_at_raylet_address =
                        Some(self.nodes[other].address(self.nodes[other].port, WorkerId::NIL));
                }
            }
            let _ = lease.reply.send(reply);
        }
    }

    /// Work that needs anything but plain CPUs is in a bundle, and comes only to the node that has it.
    fn choose(&self, index: usize, lease: &Lease) -> Option<usize> {
        let node = &self.nodes[index];
        let here = node.fits(&lease.needs).then_some(index);
        let Some(need) = lease.needs.get("CPU").filter(|_| here.is_none() || !lease.prefers_this_node) else {
            return here;
        };
        let capacity = node.total["CPU"];
        let score = |free: f64| Some(1.0 - free / capacity).filter(|used| *used >= COUNTS_AS_EMPTY).unwrap_or(0.0);
        let believed = self.checker.held[index].iter().enumerate().filter_map(|(other, version)| {
            let reported = self.nodes[other].reported_cpus.get(usize::try_from(*version).ok()?)?;
            Some((other, reported - self.subtracted(index, other)))
        });
        let mut roomy = Vec::from_iter(believed.filter(|(_, free)| free >= need).map(|(at, free)| (score(free), at)));
        if roomy.is_empty() || (here.is_some() && roomy.iter().all(|(it, _)| score(node.available["CPU"]) <= *it)) {
            return here;
        }
        let among = ((self.nodes.len() as f64 * DRAWN_AMONG) as usize).clamp(1, roomy.len());
        let order = |a: &(f64, usize), b: &(f64, usize)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
        Some(roomy.select_nth_unstable_by(fastrand::usize(..among), order).1.1)
    }

    fn subtracted(&self, index: usize, other: usize) -> f64 {
        let stands =
            |edit: &&Edit| edit.version == self.checker.held[index][other] && edit.made_at.elapsed() < EDITS_LAST;
        self.nodes[index].edits.get(&other).filter(stands).map_or(0.0, |edit| edit.cpus)
    }
}
