//! What the GCS tells a node of itself, and where the node's reports go, whichever of the two has called.

use std::sync::Arc;

use muster_common::NodeId;
use muster_proto::v1::standing::State;
use muster_proto::v1::{NODE_PROTOCOL, ResourceReport, Standing};
use tonic::Status;

use super::inbox::Inbox;
use super::reporting::ReportingSwitch;
use crate::Core;
use crate::machine::Driver;
use crate::nodes::poller::Policy;
use crate::nodes::reports::Report;
use crate::runs::machine::Runs;

pub struct Exchange {
    pub core: Arc<Core>,
    pub machine: Arc<Driver<Runs>>,
    pub inbox: Arc<Inbox>,
    pub reporting: Arc<ReportingSwitch>,
    pub policy: Policy,
}

impl Exchange {
    pub fn standing(&self, node: &NodeId) -> Standing {
        self.standing_as(match self.core.host.nodes().get(node) {
            Some(entry) if entry.death.is_none() => State::Member,
            Some(entry) if entry.was_removed() => State::Removed,
            _ => State::Dead,
        })
    }

    pub fn check_in_after_ms(&self) -> u32 {
        const MS_FOR_EACH_NODE: usize = 2;
        const LONGEST_MS: usize = 20_000;
        let [nodes, ..] = self.core.host.nodes().budgets();
        (nodes.entries * MS_FOR_EACH_NODE).min(LONGEST_MS) as u32
    }

    pub fn standing_as(&self, state: State) -> Standing {
        Standing {
            state: state.into(),
            reporting: Some(self.reporting.current()),
            cluster_id: self.core.cluster_id.clone(),
            protocol: NODE_PROTOCOL,
            check_in_after_ms: self.check_in_after_ms(),
            is_copy: false,
        }
    }

    /// Takes a pulled or pushed report; `None` confirms the one held. Returns whether it was news.
    pub fn receive(&self, node: NodeId, report: Option<ResourceReport>) -> Result<bool, Status> {
        let Some(report) = report else {
            self.core.reports.confirm(&node);
            return Ok(false);
        };
        let report = Arc::new(Report::parse(report)?);
        let Some(previous) = self.core.reports.offer(&node, &report) else { return Ok(false) };
        if previous.version == 0 || report.differs_from(&previous) {
            self.inbox.add_report(node, report);
            return Ok(true);
        }
        // What its commands use changes all the time, and is no reason to poll it more often.
        Ok(report.usage != previous.usage)
    }
}
