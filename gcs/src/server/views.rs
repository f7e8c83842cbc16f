//! The cluster as the API, the page and `/metrics` show it, both kinds of node together. Nothing here changes state.

use std::collections::BTreeMap;

use muster_common::{NodeId, process, text, time};
use muster_proto::Word;
use muster_proto::v1::{self, Explanation, ListNodesReply, Node, NodeState, PollerStatus, RunState};
use tonic::{Code, Status};

use crate::Gcs;
use crate::machine::Budget;
use crate::nodes::reports::MAX_REPORT_BYTES;

impl Gcs {
    pub(crate) fn list_nodes(&self) -> ListNodesReply {
        // Read first: a change between the two is then replayed, not missed.
        let revision = self.core.events.revision();
        let mut silences = self.core.poller.silences();
        let membership = self.core.host.members();
        // A live node has a report from the moment that its joining is durable.
        let members = membership.all().map(|member| (member, self.core.reports.get(&member.id)));
        let known = members.filter(|(member, latest)| member.death.is_some() || latest.is_some());
        let mut failed_polls = |id| silences.remove(&id).unwrap_or_default();
        let mut nodes =
            Vec::from_iter(known.map(|(member, latest)| member.describe_with(latest, failed_polls(member.id))));
        nodes.sort_by(|a, b| {
            (a.death.is_some(), &a.name, a.joined_at_ms).cmp(&(b.death.is_some(), &b.name, b.joined_at_ms))
        });
        ListNodesReply { nodes, revision }
    }

    pub(crate) fn describe_node(&self, node: &NodeId) -> Result<Node, Status> {
        let latest = self.core.reports.get(node);
        let failed_polls = self.core.poller.failed_polls(*node);
        let described = self.core.host.members().get(node).map(|member| member.describe_with(latest, failed_polls));
        described.ok_or_else(|| Status::not_found("the node is gone"))
    }

    pub(crate) fn explain(&self, reference: &str) -> Result<Explanation, Status> {
        let of_run = self.runs().read(|runs, membership| runs.find(reference).map(|run| runs.explain(run, membership)));
        let mut found = self.provider.as_ref().map(|provider| provider.explain(reference)).unwrap_or_default();
        let shown = text::excerpt(reference);
        match of_run {
            Ok(explanation) => found.push(explanation),
            Err(status) if status.code() != Code::NotFound || self.provider.is_none() => return Err(status),
            Err(_) => {}
        }
        match &found[..] {
            [] => Err(Status::not_found(format!("there is no run, actor or placement group {shown}"))),
            [only] => Ok(Explanation { report_age_ms: time::millis(self.core.reports.oldest()), ..only.clone() }),
            [a, b, ..] => {
                Err(Status::invalid_argument(format!("{shown} is ambiguous: it matches both {} and {}", a.id, b.id)))
            }
        }
    }

    /// Why the first few things that wait do so.
    pub(crate) fn explain_waiting(&self, limit: usize) -> Vec<Explanation> {
        let mut ids = self.runs().read(|runs, _| Vec::from_iter(runs.waiting().take(limit).map(|id| id.to_string())));
        ids.extend(self.provider.iter().flat_map(|provider| provider.waiting(limit)));
        ids.iter().filter_map(|id| self.explain(id).ok()).collect()
    }

    pub(crate) fn status(&self) -> v1::Status {
        use {NodeState::*, RunState::*};
        let core = &self.core;
        let (nodes, runs) = self.runs().read(|runs, membership| {
            let nodes = tally([Alive, Draining, Dead], membership.all().map(|member| member.state()));
            let states = [Pending, Running, Succeeded, Failed, Cancelled, Expired, Lost];
            (nodes, tally(states, runs.all().map(|run| run.state())))
        });
        let reports = core.reports.summary();
        let oldest_report_age_ms = time::millis(core.reports.oldest());
        v1::Status {
            version: env!("CARGO_PKG_VERSION").into(),
            started_at_ms: self.started_at.unix_ms(),
            reporting: self.dispatcher.reporting().mode,
            nodes,
            runs,
            total: reports.total,
            available: reports.available,
            poller: Some(PollerStatus { oldest_report_age_ms, ..core.poller.status() }),
            store: Some(core.journal.status()),
            tables: self.budgets(reports.bytes).iter().map(Budget::report).collect(),
            resident_bytes: process::Usage::of(std::process::id()).unwrap_or_default().resident_bytes,
            pin: self.authority.as_ref().map(|authority| authority.pin.to_string()).unwrap_or_default(),
        }
    }

    fn budgets(&self, report_bytes: usize) -> Vec<Budget> {
        let (nodes @ [live, ..], runs) = self.runs().read(|runs, membership| (membership.budgets(), runs.budgets()));
        // There is one report for each live node.
        let reports =
            Budget { name: "reports", bytes: report_bytes, max_bytes: live.max_entries * MAX_REPORT_BYTES, ..live };
        let mut budgets = [&nodes[..], &runs, &[reports, self.core.kv.budget(), self.core.events.budget()]].concat();
        budgets.extend(self.core.journal.budgets());
        budgets.extend(self.provider.iter().flat_map(|provider| provider.budgets()));
        budgets
    }
}

fn tally<S: Word + Ord, const N: usize>(all: [S; N], states: impl Iterator<Item = S>) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::from(all.map(|state| (state, 0)));
    states.for_each(|state| *counts.entry(state).or_default() += 1);
    counts.into_iter().map(|(state, count)| (state.word(), count)).collect()
}
