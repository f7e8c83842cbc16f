//! What readers see. Both kinds of picture take constant time to make, and never change.

use imbl::OrdMap;
use muster_gcs::budget::Budget;
use muster_gcs::nodes::reports::Reports;

use super::actors::ActorRows;
use super::groups::{Group, GroupObservations, GroupRows, NodeResources};
use super::jobs::JobRows;
use super::nodes::{Impairment, NodeRows};
use super::workers::WorkerRows;
use crate::ids::{GroupId, NodeId};

/// The tables. A client is shown the one that the driver has as stored.
pub struct Snapshot {
    pub nodes: NodeRows,
    pub workers: WorkerRows,
    pub jobs: JobRows,
    pub groups: GroupRows,
    pub actors: ActorRows,
    pub(super) pins: Budget,
}

/// What raylets have said or failed to say, and calls in flight. None of it is ever stored, so a reader takes the
/// latest, and uses it only to add detail to the rows of a [`Snapshot`].
pub struct Observations {
    pub(super) impaired: OrdMap<NodeId, Impairment>,
    pub(super) groups: GroupObservations,
}

impl Snapshot {
    pub fn budgets(&self) -> Vec<Budget> {
        let tables = [self.jobs.budgets(), self.workers.budgets(), self.actors.budgets(), self.groups.budgets()];
        tables.into_iter().flatten().chain([self.pins]).collect()
    }

    /// The groups that want more nodes than they have found.
    pub fn unsatisfied_groups<'a>(&'a self, seen: &'a Observations) -> impl Iterator<Item = (&'a GroupId, &'a Group)> {
        self.groups.incomplete().filter(|(id, _)| !seen.groups.is_reserving(id))
    }
}

impl Observations {
    /// A node whose death is decided, and not yet stored, has no view here but still has its last report.
    pub fn resources_of(&self, node: &NodeId, reports: &Reports) -> NodeResources {
        let reported = || reports.get(node).map(|latest| NodeResources::of(&latest.report));
        self.groups.views.resources_of(node).or_else(reported).unwrap_or_default()
    }

    /// How many bundles the nodes' views are being corrected for. None should be once the cluster is at rest.
    pub fn corrections(&self) -> usize {
        self.groups.views.corrections()
    }
}
