//! What readers see of the machine.

use muster_common::RunId;
use muster_proto::store::HistoryRecord;
use muster_proto::v1::Limit;

use super::arrays::OpenTasks;
use super::leases::Usage;
use super::lifecycle::RunList;
use super::limits::Limits;
use super::replicas::EndedRanks;
use crate::machine::Rows;

pub struct Snapshot {
    pub runs: RunList,
    pub history: HistoryRecord,
    pub(super) open_tasks: OpenTasks,
    pub(super) ended_ranks: Rows<RunId, EndedRanks>,
    pub(super) usage: Usage,
    pub(super) limits: Limits,
}

impl Snapshot {
    pub fn limits(&self) -> Vec<Limit> {
        self.limits.list()
    }
}
