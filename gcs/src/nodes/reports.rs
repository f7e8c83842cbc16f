//! The latest report of each node. Reports never queue and are never stored: a newer one replaces an older one,
//! whichever way and in whichever order they arrive.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use muster_common::{Gpus, Invalid, Labels, NodeId, Quantity, Resources, RunId, Time, labels, require, text};
use muster_proto::v1::{self, Gpu, HeldLease, NODE_PROTOCOL, ResourceUse, Sequence, Usage};

pub const MAX_REPORT_BYTES: usize = 1 << 20;
const IDLE_BELOW: f64 = 0.05;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// 0 stands for "none yet".
    pub version: u64,
    pub total: Resources,
    pub available: Resources,
    pub labels: Labels,
    pub gpus: Gpus,
    /// One for each of the `gpus`.
    pub devices: Vec<Gpu>,
    pub usage: Option<Usage>,
    pub leases: Vec<HeldLease>,
    pub applied: Sequence,
    /// Why the node takes no work. Empty if it does.
    pub fault: String,
    pub lease_use: BTreeMap<u64, ResourceUse>,
    pub why_no_cgroups: String,
    pub ignores_warnings: bool,
}

impl Report {
    pub fn parse(report: v1::ResourceReport) -> Result<Self, Invalid> {
        let total = Resources::parse(report.total)?;
        let available = Resources::parse(report.available)?;
        require!(report.version > 0, "a report's version starts at 1");
        require!(total.covers(&available), "more is available than there is in total");
        require!(report.gpus_free.len() <= Gpus::MAX_DEVICES, "a node can have at most {} GPUs", Gpus::MAX_DEVICES);
        labels::check(&report.labels)?;
        // A raylet of release 0.2.0 describes none.
        let described = report.gpus.into_iter().chain(std::iter::repeat_with(Gpu::default));
        let devices = Vec::from_iter((0..report.gpus_free.len() as u32).zip(described).map(|(index, gpu)| Gpu {
            index,
            utilization: gpu.utilization.filter(|share| (0.0..=1.0).contains(share)),
            ..gpu
        }));
        Ok(Self {
            version: report.version,
            total,
            available,
            labels: report.labels,
            gpus: Gpus {
                free: report.gpus_free.into_iter().map(|free| Quantity::nearest(free).min(Quantity::ONE)).collect(),
                slices: report.gpu_slices as usize,
                islands: devices.iter().map(|gpu| gpu.island).collect(),
            },
            devices,
            usage: report.usage.filter(|usage| usage.cpu.is_finite()),
            leases: report.leases,
            lease_use: report.lease_use,
            ignores_warnings: !report.gives_notice,
            why_no_cgroups: text::clipped(&report.why_no_cgroups, 512).into(),
            applied: report.applied.unwrap_or_default(),
            fault: match report.protocol {
                NODE_PROTOCOL => text::clipped(&report.fault, 512).into(),
                other => format!(
                    "its raylet speaks protocol {other}, and this GCS {NODE_PROTOCOL}: run the same release on both"
                ),
            },
        })
    }

    /// Whether the two differ in anything that a decision rests on, rather than in measured use alone.
    pub fn differs_from(&self, other: &Self) -> bool {
        let [own_faults, other_faults] = [self, other].map(|it| it.devices.iter().map(|gpu| &gpu.fault));
        own_faults.ne(other_faults)
            || (&self.available, &self.leases, &self.applied, &self.gpus, &self.total, &self.labels, &self.fault)
                != (
                    &other.available,
                    &other.leases,
                    &other.applied,
                    &other.gpus,
                    &other.total,
                    &other.labels,
                    &other.fault,
                )
    }

    /// What is not available: it is granted, or set aside.
    pub fn taken(&self, name: &str) -> Quantity {
        self.total.get(name) - self.available.get(name)
    }

    /// The run behind each lease that the node holds.
    pub fn runs(&self) -> impl Iterator<Item = RunId> {
        let held = self.leases.iter().filter(|lease| lease.state() != v1::held_lease::State::Ended);
        held.filter_map(|lease| RunId::from_hex(&lease.run_id).ok())
    }

    fn bytes(&self) -> usize {
        let labels = labels::heap_bytes(&self.labels);
        size_of::<Self>()
            + self.total.heap_bytes()
            + self.available.heap_bytes()
            + labels
            + size_of_val(&*self.leases)
            + size_of_val(&*self.devices)
    }
}

#[derive(Clone)]
pub struct Latest {
    pub report: Arc<Report>,
    /// When the node last said that this report is current.
    pub confirmed: Time,
}

/// Holds live nodes only, so a late reply from a removed node has nowhere to land.
#[derive(Default)]
pub struct Reports(DashMap<NodeId, Latest>);

#[derive(Default)]
pub struct Summary {
    pub total: BTreeMap<String, f64>,
    pub available: BTreeMap<String, f64>,
    pub bytes: usize,
    pub unheard_nodes: u64,
    pub unhealthy_gpus: u64,
    pub idle_gpus: u64,
}

impl Reports {
    pub fn open(&self, node: NodeId, report: Arc<Report>) {
        self.0.insert(node, Latest { report, confirmed: Time::now() });
    }

    pub fn close(&self, node: &NodeId) {
        self.0.remove(node);
    }

    /// Returns the report that this one replaced, if it did replace one.
    pub fn offer(&self, node: &NodeId, report: &Arc<Report>) -> Option<Arc<Report>> {
        let mut latest = self.0.get_mut(node)?;
        if report.version < latest.report.version {
            return None;
        }
        latest.confirmed = Time::now();
        (report.version > latest.report.version).then(|| std::mem::replace(&mut latest.report, report.clone()))
    }

    /// The node has said that the report held is still true.
    pub fn confirm(&self, node: &NodeId) {
        if let Some(mut latest) = self.0.get_mut(node) {
            latest.confirmed = Time::now();
        }
    }

    pub fn get(&self, node: &NodeId) -> Option<Latest> {
        self.0.get(node).map(|latest| latest.clone())
    }

    pub fn oldest(&self) -> Duration {
        self.0.iter().map(|latest| latest.confirmed).min().map_or(Duration::ZERO, |confirmed| Time::now() - confirmed)
    }

    /// Of each of these resources: how much is taken, and how much there is.
    pub fn taken<const N: usize>(&self, names: [&str; N]) -> [[f64; 2]; N] {
        let mut sums = [[0.0; 2]; N];
        for latest in &self.0 {
            for ([taken, total], name) in sums.iter_mut().zip(names) {
                *taken += latest.report.taken(name).as_f64();
                *total += latest.report.total.get(name).as_f64();
            }
        }
        sums
    }

    /// The id of the run behind each lease.
    pub fn runs(&self) -> BTreeSet<RunId> {
        self.0.iter().flat_map(|latest| Vec::from_iter(latest.report.runs())).collect()
    }

    pub fn summary(&self) -> Summary {
        let mut summary = Summary::default();
        for latest in &self.0 {
            add(&mut summary.total, &latest.report.total);
            add(&mut summary.available, &latest.report.available);
            summary.unheard_nodes += u64::from(latest.report.version == 0);
            for gpu in &latest.report.devices {
                summary.unhealthy_gpus += u64::from(!gpu.fault.is_empty());
                summary.idle_gpus += u64::from(is_held_idle(gpu));
            }
            summary.bytes += latest.report.bytes();
        }
        for (name, total) in &mut summary.total {
            let available = summary.available.entry(name.clone()).or_default();
            // Undoes the error that adding floats has gathered.
            *total = (*total * 1e4).round() / 1e4;
            *available = (*available * 1e4).round() / 1e4;
        }
        summary
    }
}

/// Whether it is granted, and was not busy when it was last measured.
pub fn is_held_idle(gpu: &Gpu) -> bool {
    !gpu.holders.is_empty() && gpu.utilization.is_some_and(|share| share < IDLE_BELOW)
}

/// In floats, since the memory of a large fleet is past the range of a [`Quantity`].
fn add(sums: &mut BTreeMap<String, f64>, resources: &Resources) {
    for (name, quantity) in resources.iter() {
        match sums.get_mut(name) {
            Some(sum) => *sum += quantity.as_f64(),
            None => drop(sums.insert(name.to_owned(), quantity.as_f64())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_report_never_replaces_a_newer_one_nor_revives_a_node() {
        let reports = Reports::default();
        let node = NodeId::random();
        let report = |version| Arc::new(Report { version, ..Report::default() });
        reports.open(node, report(1));
        assert_eq!(reports.offer(&node, &report(3)), Some(report(1)));
        assert_eq!(reports.offer(&node, &report(2)), None);
        assert_eq!(reports.get(&node).unwrap().report.version, 3);
        reports.close(&node);
        assert_eq!(reports.offer(&node, &report(4)), None);
        assert!(reports.get(&node).is_none());
    }
}
