//! The cluster as the API, the console and `/metrics` show it, both kinds of node together.
//!
//! All of it is read from stored snapshots. What looks at every node belongs in [`crate::blocking::run_blocking`].

use std::collections::BTreeMap;

use muster_common::rpc::Caller;
use muster_common::{NodeId, Time, process, text, time};
use muster_proto::Word;
use muster_proto::v1::{self, Explanation, Node, NodeKind, NodeState, PollerStatus, Verdict};
use tonic::{Code, Status};

use crate::budget::Budget;
use crate::nodes::NodeEntry;
use crate::nodes::reports::MAX_REPORT_BYTES;
use crate::{Gcs, runs};

impl Gcs {
    pub(crate) fn describe_node(&self, node: &NodeId) -> Result<Node, Status> {
        let latest = self.core.reports.get(node);
        let failed_polls = self.core.poller.failed_polls(*node);
        let described = self.core.host.nodes().get(node).map(|entry| entry.describe_with(latest, failed_polls));
        described.ok_or_else(|| Status::not_found("the node is gone"))
    }

    pub(crate) fn explain(&self, caller: &Caller, reference: &str) -> Result<Explanation, Status> {
        let of_run = self
            .catalog(caller)
            .find(reference)
            .map(|run| runs::explain(&run, self.runs(), &self.core.host.nodes(), Time::now()));
        let mut found = self.provider.as_ref().map(|provider| provider.explain(reference)).unwrap_or_default();
        let shown = text::excerpt(reference);
        match of_run {
            Ok(explanation) if explanation.verdict() == Verdict::Never && self.has_only_rays_nodes() => {
                let summary = "this cluster has only Ray's nodes, which run no commands: start a `raylet`, or use `ray job submit`";
                found.push(Explanation { summary: summary.into(), ..explanation });
            }
            Ok(explanation) => found.push(explanation),
            Err(status) if status.code() != Code::NotFound || self.provider.is_none() => return Err(status),
            Err(_) => {}
        }
        match &found[..] {
            [] => Err(Status::not_found(format!("there is no run, job, actor or placement group {shown}"))),
            [only] => Ok(Explanation { report_age_ms: time::millis(self.core.reports.oldest()), ..only.clone() }),
            [a, b, ..] => {
                let [a, b] = [a, b].map(|it| format!("{} ({})", it.id, text::excerpt(&it.summary)));
                Err(Status::invalid_argument(format!("{shown} is ambiguous: it matches both {a} and {b}")))
            }
        }
    }

    fn has_only_rays_nodes(&self) -> bool {
        let is_musters = |entry: &NodeEntry| entry.kind == NodeKind::Muster && entry.death.is_none();
        self.provider.is_some() && !self.core.host.nodes().all().any(is_musters)
    }

    pub(crate) fn status(&self) -> v1::Status {
        let core = &self.core;
        let mut nodes =
            BTreeMap::from([NodeState::Alive, NodeState::Draining, NodeState::Dead].map(|state| (state, 0)));
        let node_list = core.host.nodes();
        let machines = node_list.all().filter(|entry| !node_list.is_superseded(entry));
        machines.for_each(|entry| *nodes.entry(entry.state()).or_default() += 1);
        let reports = core.reports.summary();
        let oldest_report_age_ms = time::millis(core.reports.oldest());
        v1::Status {
            version: env!("CARGO_PKG_VERSION").into(),
            started_at_ms: self.started_at.unix_ms(),
            reporting: self.dispatcher.reporting().mode,
            cluster_id: core.cluster_id.clone(),
            leader: self.leader.address.to_string(),
            ray: self.provider.as_ref().map(|provider| provider.status()),
            nodes: by_word(nodes),
            runs: by_word(self.runs().stored().runs.counts()),
            total: reports.total,
            available: reports.available,
            poller: Some(PollerStatus {
                oldest_report_age_ms,
                unheard_nodes: reports.unheard_nodes,
                ..core.poller.status()
            }),
            store: Some(core.journal.status()),
            tables: self.budgets(reports.bytes).iter().map(Budget::report).collect(),
            resident_bytes: process::Usage::of(std::process::id()).unwrap_or_default().resident_bytes,
            pin: self.authority.as_ref().map(|authority| authority.pin.to_string()).unwrap_or_default(),
        }
    }

    fn budgets(&self, report_bytes: usize) -> Vec<Budget> {
        let nodes @ [live, ..] = self.core.host.nodes().budgets();
        let stored = self.runs().stored();
        let [unfinished, finished] = stored.runs.rows.budgets();
        let runs = [unfinished, finished, self.dispatcher.retention.budget(stored.history)];
        // There is one report for each live node.
        let reports =
            Budget { name: "reports", bytes: report_bytes, max_bytes: live.max_entries * MAX_REPORT_BYTES, ..live };
        let mut budgets = [&nodes[..], &runs, &[reports, self.core.kv.budget(), self.core.events.budget()]].concat();
        budgets.extend(self.core.journal.budgets());
        budgets.extend(self.provider.iter().flat_map(|provider| provider.budgets()));
        budgets
    }
}

fn by_word(counts: BTreeMap<impl Word, u64>) -> BTreeMap<String, u64> {
    counts.into_iter().map(|(state, count)| (state.word(), count)).collect()
}
