//! The answer to "is anything wrong?", for `muster status` and the console alike.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use muster_common::rpc::Caller;
use muster_common::{NodeId, Time, text};
use muster_proto::v1::problem::Kind;
use muster_proto::v1::*;
use tonic::Status;

use super::{Gcs, members};
use crate::blocking::run_blocking;
use crate::nodes::NodeEntry;
use crate::nodes::reports::Report;
use crate::store::Election;

/// Of problems that are alike. The rest are counted.
const MOST_NAMED: usize = 3;
/// How long a death is news. Ray's nodes never come back, and its autoscaler replaces them.
const MISSED_FOR: Duration = Duration::from_hours(24);
const RAYS_MISSED_FOR: Duration = Duration::from_hours(1);

pub async fn list(gcs: Arc<Gcs>) -> Result<ListProblemsReply, Status> {
    let members = match gcs.election.as_ref().and_then(Election::member) {
        Some(member) => members::of_group(member).await,
        None => Vec::new(),
    };
    let find = move || {
        let of_members = members.iter().filter_map(of_member).collect();
        [Vec::from_iter(of_store(&gcs)), of_members, of_fleet(&gcs), of_runs(&gcs), of_ray(&gcs)].concat()
    };
    Ok(ListProblemsReply { problems: run_blocking(find).await? })
}

/// The failed polls of each node that has not answered since.
pub type Silences = HashMap<NodeId, Vec<FailedPoll>>;

/// What keeps a node from work, or did.
pub enum Trouble<'a> {
    Dead(&'a Death),
    Silent(&'a FailedPoll),
    Faulty(&'a str),
}

impl<'a> Trouble<'a> {
    pub fn of(entry: &'a NodeEntry, report: Option<&'a Report>, silences: &'a Silences) -> Option<Self> {
        let silence = || silences.get(&entry.id)?.last().map(Self::Silent);
        let fault = || report.filter(|report| !report.fault.is_empty()).map(|report| Self::Faulty(&report.fault));
        entry.death.as_ref().map(Self::Dead).or_else(silence).or_else(fault)
    }
}

fn of_store(gcs: &Gcs) -> Option<Problem> {
    let StoreStatus { location, error, .. } = gcs.core.journal.status();
    let summary = format!("the store at {location} is FAILING, so writes wait: {error}");
    (!error.is_empty()).then(|| problem(Kind::Store, "", summary))
}

fn of_member(member: &GcsMember) -> Option<Problem> {
    let state = match member.role() {
        _ if member.error.is_empty() => return None,
        MemberRole::Unreachable => "is unreachable",
        MemberRole::Learner => "has no vote",
        _ => "is sick",
    };
    Some(problem(Kind::Member, "", format!("member {} {state}: {}", member.address, member.error)))
}

fn of_fleet(gcs: &Gcs) -> Vec<Problem> {
    let (node_list, silences) = (gcs.core.host.nodes(), gcs.core.poller.silences());
    let mut entries = Vec::from_iter(node_list.all().filter(|entry| !node_list.is_superseded(entry)));
    entries.sort_unstable_by_key(|entry| &entry.name);

    let mut dead = Alike::new(Kind::Node, "nodes that have died");
    let mut silent = Alike::new(Kind::Node, "nodes that are silent");
    let mut faulty = Alike::new(Kind::Node, "nodes that take no work");
    let mut gpus = Alike::new(Kind::Gpu, "GPUs that take no work");
    for entry @ NodeEntry { id, name, .. } in entries {
        let report = gcs.core.reports.get(id).map(|latest| latest.report);
        match Trouble::of(entry, report.as_deref(), &silences) {
            Some(Trouble::Dead(death)) if is_missed(entry, death) => {
                dead.add(id, || format!("node {name} is dead: {}", death.message));
            }
            Some(Trouble::Silent(poll)) => silent.add(id, || format!("node {name} is silent: {}", poll.error)),
            Some(Trouble::Faulty(fault)) => faulty.add(id, || format!("node {name} takes no work, since {fault}")),
            Some(Trouble::Dead(_)) | None => {}
        }
        // An operator who has drained a device knows of it.
        let is_news = |gpu: &&Gpu| !gpu.fault.is_empty() && entry.maintenance.why_drained(gpu).is_none();
        for gpu in report.iter().flat_map(|report| &report.devices).filter(is_news) {
            gpus.add(id, || format!("GPU {} of node {name} takes no work: {}", gpu.index, gpu.fault));
        }
    }
    let slowed = "much of the fleet went silent; the network may be at fault, so deaths are slowed";
    let slowed = gcs.core.poller.status().deaths_slowed.then(|| problem(Kind::Node, "", slowed.into()));
    slowed.into_iter().chain([dead, silent, faulty, gpus].into_iter().flat_map(Alike::conclude)).collect()
}

fn is_missed(entry: &NodeEntry, death: &Death) -> bool {
    let period = if entry.kind == NodeKind::Ray { RAYS_MISSED_FOR } else { MISSED_FOR };
    death.was_unplanned() && Time::now() < Time::from_unix_ms(death.died_at_ms) + period
}

fn of_runs(gcs: &Gcs) -> Vec<Problem> {
    let heads = gcs.runs().latest().heads();
    let mut runs = Alike::new(Kind::Run, "kinds of run that cannot start");
    for id in heads.infeasible() {
        runs.add(id, || match gcs.explain(&Caller::Anonymous, &id.to_string()) {
            Ok(why) => cannot_start(&why),
            Err(_) => format!("run {id:.8} cannot start"),
        });
    }
    runs.conclude().collect()
}

fn of_ray(gcs: &Gcs) -> Vec<Problem> {
    let waiting = gcs.provider.iter().flat_map(|ray| ray.explain_waiting(MOST_NAMED));
    let infeasible = waiting.filter(|why| why.verdict() == Verdict::Never);
    infeasible.map(|why| problem(Kind::RayWork, &why.id, cannot_start(&why))).collect()
}

fn cannot_start(Explanation { id, subject, summary, .. }: &Explanation) -> String {
    let id = if id.is_empty() { String::new() } else { format!(" ({id:.8})") };
    format!("{}{id} cannot start: {summary}", text::clipped(subject, 120))
}

fn problem(kind: Kind, id: &str, summary: String) -> Problem {
    Problem { kind: kind.into(), summary, id: id.into() }
}

/// Names the first few of one sort of problem, and counts the rest.
struct Alike {
    kind: Kind,
    plural: &'static str,
    named: Vec<Problem>,
    count: usize,
}

impl Alike {
    fn new(kind: Kind, plural: &'static str) -> Self {
        Self { kind, plural, named: Vec::new(), count: 0 }
    }

    fn add(&mut self, id: impl ToString, summary: impl FnOnce() -> String) {
        self.count += 1;
        if self.named.len() < MOST_NAMED {
            self.named.push(problem(self.kind, &id.to_string(), summary()));
        }
    }

    fn conclude(self) -> impl Iterator<Item = Problem> {
        let in_all = || problem(self.kind, "", format!("in all there are {} {}", self.count, self.plural));
        let in_all = (self.count > MOST_NAMED).then(in_all);
        self.named.into_iter().chain(in_all)
    }
}
