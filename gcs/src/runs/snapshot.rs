//! What readers see of the machine.

use muster_common::{RunId, Time};
use muster_proto::store::HistoryRecord;
use muster_proto::v1::OwnerUsage;

use super::arrays::OpenTasks;
use super::leases::Usage;
use super::lifecycle::RunList;
use super::replicas::EndedRanks;
use crate::machine::Rows;

pub struct Snapshot {
    pub runs: RunList,
    pub history: HistoryRecord,
    pub(super) open_tasks: OpenTasks,
    pub(super) ended_ranks: Rows<RunId, EndedRanks>,
    pub(super) usage: Usage,
}

impl Snapshot {
    pub fn usage(&self, now: Time) -> Vec<OwnerUsage> {
        self.usage.describe(now)
    }
}
