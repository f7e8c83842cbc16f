//! What the GCS says of itself, to `muster status` and to Prometheus.

use std::collections::BTreeMap;

use muster_common::metrics::Scrape;
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_common::{process, time};
use muster_proto::Word;
use muster_proto::v1::{NodeState, PollerStatus, ReportingMode, RunState, Status, TableUse};

use super::Gcs;
use crate::budget::Budget;
use crate::reports::MAX_REPORT_BYTES;

impl Gcs {
    pub(crate) fn status(&self) -> Status {
        let (core, reports) = (&self.core, self.core.reports.summary());
        let (nodes, runs, mut budgets) = self.raylets.owner.read(|runs, membership| {
            use {NodeState::*, RunState::*};
            (
                tally([Alive, Draining, Dead], membership.all().map(|member| member.state())),
                tally(
                    [Pending, Running, Succeeded, Failed, Cancelled, Expired, Lost],
                    runs.all().map(|run| run.state()),
                ),
                [&membership.budgets()[..], &runs.budgets()].concat(),
            )
        });
        let live = budgets[0];
        budgets.push(Budget {
            name: "reports",
            bytes: reports.bytes,
            max_bytes: live.max_entries * MAX_REPORT_BYTES,
            ..live
        });
        budgets.extend([core.kv.budget(), core.events.budget()].into_iter().chain(core.journal.budgets()));
        budgets.extend(self.guest.iter().flat_map(|guest| guest.budgets()));
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            started_at_ms: self.started_at.unix_ms(),
            reporting: self.raylets.reporting().mode,
            nodes,
            runs,
            total: reports.total,
            available: reports.available,
            poller: Some(PollerStatus {
                oldest_report_age_ms: time::millis(core.reports.oldest()),
                ..core.poller.status()
            }),
            store: Some(core.journal.status()),
            tables: budgets.iter().map(Budget::report).collect(),
            resident_bytes: process::Usage::of(std::process::id()).unwrap_or_default().resident_bytes,
            pin: self.authority.as_ref().map(|authority| authority.pin.to_string()).unwrap_or_default(),
        }
    }

    pub(super) fn scrape(&self) -> Scrape {
        let (status, mut scrape) = (self.status(), Scrape::of_this_process());
        let counts =
            |counts: &BTreeMap<String, u64>| counts.clone().into_iter().map(|(state, count)| (state, count as f64));
        scrape.gauges("muster_nodes", "Nodes, by state", "state", counts(&status.nodes));
        scrape.gauges("muster_runs", "Runs that are remembered, by state", "state", counts(&status.runs));

        // Custom resources are left out: Ray makes one for each node, and several for each placement group.
        let built_in = |sums: BTreeMap<String, f64>| {
            [CPU, GPU, MEMORY].map(|name| (name, sums.get(name).copied().unwrap_or(0.0))).into_iter()
        };
        let is_pushing = status.reporting() == ReportingMode::Push;
        scrape.gauges("muster_resources_capacity", "Summed over live nodes", "resource", built_in(status.total));
        scrape.gauges("muster_resources_available", "Summed over live nodes", "resource", built_in(status.available));

        let tables =
            |figure: fn(&TableUse) -> u64| status.tables.iter().map(move |table| (&table.name, figure(table) as f64));
        scrape.gauges("muster_table_entries", "Entries held", "table", tables(|table| table.entries));
        scrape.gauges("muster_table_bytes", "Estimated data held", "table", tables(|table| table.bytes));
        scrape.gauges("muster_table_limit_entries", "The limit on entries", "table", tables(|table| table.max_entries));
        scrape.gauges("muster_table_limit_bytes", "The limit on data", "table", tables(|table| table.max_bytes));

        let oldest = status.poller.unwrap_or_default().oldest_report_age_ms;
        scrape.gauge("muster_report_age_seconds", "The age of the oldest live node's report", oldest as f64 / 1e3);
        scrape.gauge("muster_reporting_push", "1 in push mode, 0 in pull mode", is_pushing.into());
        scrape.gauge(
            "muster_store_up",
            "0 while writes wait for the store",
            status.store.unwrap_or_default().error.is_empty().into(),
        );
        self.core.poller.scrape(&mut scrape);
        self.guest.iter().for_each(|guest| guest.scrape(&mut scrape));
        scrape
    }
}

fn tally<S: Word + Ord, const N: usize>(all: [S; N], states: impl Iterator<Item = S>) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::from(all.map(|state| (state, 0)));
    states.for_each(|state| *counts.entry(state).or_default() += 1);
    counts.into_iter().map(|(state, count)| (state.word(), count)).collect()
}
