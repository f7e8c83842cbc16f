//! Nodes, and their GPUs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::Response;
use itertools::Itertools;
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_common::{RunId, text};
use muster_proto::v1::{Gpu, Node};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tonic::Status;

use super::reply::read;
use super::search::{SHORTEST_ID, Traits, Words};
use crate::Gcs;
use crate::nodes::NodeEntry;
use crate::nodes::reports::{Report, is_held_idle};
use crate::runs::Snapshot;
use crate::server::problems::{Silences, Trouble};

const NODES_A_PAGE: usize = 50;
const GPU_NODES_A_PAGE: usize = 32;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    words: Words,
    sort: Column,
    descending: bool,
    skip: usize,
    /// Only the nodes that have a GPU in this state.
    gpu_state: Option<GpuState>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Column {
    #[default]
    Name,
    State,
    Cpus,
    Memory,
    Gpus,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum GpuState {
    Free,
    Taken,
    /// It is taken, and hardly used.
    Idle,
    Drained,
    Faulty,
}

/// Enough of a node to find it and to draw its square. Describing a whole fleet would take much longer.
struct Glance<'a> {
    entry: &'a NodeEntry,
    report: Option<Arc<Report>>,
    /// Its state, unless it is alive and in trouble.
    condition: &'static str,
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    node: Node,
    condition: &'static str,
    gpu_states: Vec<GpuState>,
    /// The runs that hold something there, by id.
    holders: BTreeMap<String, Holder>,
}

#[derive(Serialize)]
struct Holder {
    name: String,
    owner: String,
}

pub async fn nodes(State(gcs): State<Arc<Gcs>>, Query(search): Query<Search>) -> Response {
    survey(gcs, move |gcs, fleet| {
        let stored = gcs.runs().stored();
        let is_found = Vec::from_iter(fleet.iter().map(|node| search.words.are_in(|| node.traits(&stored))));
        let squares = fleet.iter().zip(&is_found).map(|(node, is_found)| {
            let fullness = [CPU, MEMORY, GPU].map(|name| node.share(name)).into_iter().fold(0.0, f64::max);
            (&node.entry.name, format!("{:.12}", node.entry.id), node.condition, (fullness * 100.0) as u8, is_found)
        });
        let mut found = Vec::from_iter(fleet.iter().zip(&is_found).filter(|(_, it)| **it).map(|(node, _)| node));
        search.sort.sort(&mut found);
        if search.descending {
            found.reverse();
        }
        let page = found.iter().skip(search.skip).take(NODES_A_PAGE).filter_map(|node| node.show(gcs).ok());
        Ok(json!({
            "squares": Vec::from_iter(squares),
            "nodes": Vec::from_iter(page),
            "found": found.len(),
            "page_size": NODES_A_PAGE,
        }))
    })
    .await
}

pub async fn gpus(State(gcs): State<Arc<Gcs>>, Query(search): Query<Search>) -> Response {
    survey(gcs, move |gcs, fleet| {
        let stored = gcs.runs().stored();
        let is_wanted = |node: &&Glance| {
            node.gpu_states().any(|state| search.gpu_state.is_none_or(|wanted| state == wanted))
                && search.words.are_in(|| node.traits(&stored))
        };
        let found = Vec::from_iter(fleet.iter().filter(is_wanted));
        let page = found.iter().skip(search.skip).take(GPU_NODES_A_PAGE).filter_map(|node| node.show(gcs).ok());
        let mut counts = BTreeMap::<_, u64>::new();
        fleet.iter().flat_map(Glance::gpu_states).for_each(|state| *counts.entry(state).or_default() += 1);
        Ok(json!({
            "counts": counts,
            "nodes": Vec::from_iter(page),
            "found": found.len(),
            "page_size": GPU_NODES_A_PAGE,
        }))
    })
    .await
}

#[derive(Deserialize)]
pub struct Reference {
    id: String,
}

/// A name means the latest node that had it. So does the id of one whose machine has joined again.
pub async fn node(State(gcs): State<Arc<Gcs>>, Query(Reference { id }): Query<Reference>) -> Response {
    read(move || {
        let node_list = gcs.core.host.nodes();
        let named = node_list.all().filter(|it| it.name == id).max_by_key(|it| (it.death.is_none(), it.joined_at_ms));
        let has_id = |entry: &&NodeEntry| id.len() >= SHORTEST_ID && entry.id.to_string().starts_with(&id);
        let entry = match named.or_else(|| node_list.all().find(has_id)) {
            Some(entry) if node_list.is_superseded(entry) => node_list.newest_named(&entry.name),
            found => found,
        };
        let missing = || Status::not_found(format!("there is no node {}", text::excerpt(&id)));
        Glance::of(entry.ok_or_else(missing)?, &gcs, &gcs.core.poller.silences()).show(&gcs)
    })
    .await
}

/// Each machine once, by name, so that it keeps its square when it dies.
async fn survey<T: Serialize>(
    gcs: Arc<Gcs>,
    look: impl FnOnce(&Gcs, &[Glance]) -> Result<T, Status> + Send + 'static,
) -> Response {
    read(move || {
        let (node_list, silences) = (gcs.core.host.nodes(), gcs.core.poller.silences());
        let machines = node_list.all().filter(|entry| !node_list.is_superseded(entry));
        let machines = machines.sorted_by_cached_key(|entry| (as_people_sort(&entry.name), entry.id));
        look(&gcs, &Vec::from_iter(machines.map(|entry| Glance::of(entry, &gcs, &silences))))
    })
    .await
}

/// `gpu-9` comes before `gpu-10`.
fn as_people_sort(name: &str) -> (&str, usize, &str) {
    (name.trim_end_matches(|letter: char| letter.is_ascii_digit()), name.len(), name)
}

impl Column {
    /// They are by name already.
    fn sort(self, nodes: &mut [&Glance]) {
        let resource = match self {
            Self::Name => return,
            Self::State => return nodes.sort_by_key(|node| node.condition),
            Self::Cpus => CPU,
            Self::Memory => MEMORY,
            Self::Gpus => GPU,
        };
        nodes.sort_by_cached_key(|node| (node.share(resource) * 1e6) as u64);
    }
}

impl<'a> Glance<'a> {
    fn of(entry: &'a NodeEntry, gcs: &Gcs, silences: &Silences) -> Self {
        let report = gcs.core.reports.get(&entry.id).map(|latest| latest.report);
        let condition = match Trouble::of(entry, report.as_deref(), silences) {
            Some(Trouble::Dead(_)) => "dead",
            Some(Trouble::Silent(_)) => "silent",
            Some(Trouble::Faulty(_)) => "takes no work",
            None if entry.drain.is_some() => "draining",
            None => "alive",
        };
        Self { entry, report, condition }
    }

    /// How much of the resource is taken, from 0 to 1.
    fn share(&self, name: &str) -> f64 {
        let share = |report: &Arc<Report>| report.taken(name).as_f64() / report.total.get(name).as_f64();
        self.report.as_ref().map(share).filter(|share| share.is_finite()).unwrap_or(0.0)
    }

    fn devices(&self) -> impl Iterator<Item = &Gpu> {
        self.report.iter().flat_map(|report| &report.devices)
    }

    fn gpu_states(&self) -> impl Iterator<Item = GpuState> {
        self.devices().map(|gpu| match gpu {
            _ if !gpu.fault.is_empty() => GpuState::Faulty,
            _ if self.entry.maintenance.why_drained(gpu).is_some() => GpuState::Drained,
            _ if is_held_idle(gpu) => GpuState::Idle,
            _ if gpu.holders.is_empty() => GpuState::Free,
            _ => GpuState::Taken,
        })
    }

    fn runs(&self) -> BTreeSet<RunId> {
        self.report.iter().flat_map(|report| report.runs()).collect()
    }

    fn traits<'b>(&'b self, stored: &'b Snapshot) -> Traits<'b> {
        let NodeEntry { id, name, address, labels, .. } = self.entry;
        let runs = self.runs().into_iter().filter_map(|run| stored.runs.rows.get(&run));
        let owners = runs.map(|run| ("owner", &*run.spec.owner));
        let models = self.devices().map(|gpu| &*gpu.model).dedup();
        Traits {
            id: id.to_string(),
            texts: [name, address.host(), self.condition].into_iter().chain(models).collect(),
            fields: labels.iter().map(|(key, value)| (&**key, &**value)).chain(owners).collect(),
        }
    }

    fn show(&self, gcs: &Gcs) -> Result<Shown, Status> {
        let stored = gcs.runs().stored();
        let holder = |id: RunId| {
            let spec = &stored.runs.rows.get_any(&id)?.spec;
            Some((id.to_string(), Holder { name: spec.name.clone(), owner: spec.owner.clone() }))
        };
        Ok(Shown {
            node: gcs.describe_node(&self.entry.id)?,
            condition: self.condition,
            gpu_states: self.gpu_states().collect(),
            holders: self.runs().into_iter().filter_map(holder).collect(),
        })
    }
}
