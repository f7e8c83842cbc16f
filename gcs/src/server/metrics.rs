//! `/metrics`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use http::StatusCode;
use muster_common::metrics::Scrape;
use muster_common::resources::{CPU, GPU, MEMORY};
use muster_proto::v1::{ReportingMode, TableUse};

use crate::Gcs;
use crate::blocking::run_blocking;
use crate::nodes::reports::Summary;
use crate::store::Election;

pub fn router(gcs: &Arc<Gcs>) -> Router {
    let gcs = gcs.clone();
    Router::new().route(
        "/metrics",
        get(async move || run_blocking(move || scrape(&gcs)).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)),
    )
}

fn scrape(gcs: &Gcs) -> Scrape {
    let status = gcs.status();
    let mut scrape = Scrape::of_this_process();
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

    let Summary { unhealthy_gpus, idle_gpus, .. } = gcs.core.reports.summary();
    scrape.gauge("muster_gpus_unhealthy", "Devices that take no work because of a fault", unhealthy_gpus as f64);
    scrape.gauge("muster_gpus_granted_idle", "Devices that a run holds, and that are under 5% busy", idle_gpus as f64);

    let tables =
        |figure: fn(&TableUse) -> u64| status.tables.iter().map(move |table| (&table.name, figure(table) as f64));
    scrape.gauges("muster_table_entries", "Entries held", "table", tables(|table| table.entries));
    scrape.gauges("muster_table_bytes", "Estimated data held", "table", tables(|table| table.bytes));
    scrape.gauges("muster_table_limit_entries", "The limit on entries", "table", tables(|table| table.max_entries));
    scrape.gauges("muster_table_limit_bytes", "The limit on data", "table", tables(|table| table.max_bytes));

    let oldest = status.poller.unwrap_or_default().oldest_report_age_ms;
    scrape.gauge("muster_report_age_seconds", "The age of the oldest live node's report", oldest as f64 / 1e3);
    scrape.gauge("muster_reporting_push", "1 in push mode, 0 in pull mode", is_pushing.into());
    of_role(&mut scrape, true, gcs.election.as_ref());
    gcs.core.poller.scrape(&mut scrape);
    gcs.core.journal.scrape(&mut scrape);
    gcs.dispatcher.scrape(&mut scrape);
    gcs.core.host.scrape(&mut scrape);
    if let Some(provider) = &gcs.provider {
        provider.scrape(&mut scrape);
    }
    scrape
}

/// All that a GCS that does not lead has to say.
pub fn of_role(scrape: &mut Scrape, leads: bool, election: Option<&Election>) {
    scrape.gauge("muster_is_leader", "0 on a follower or a standby", leads.into());
    match election.and_then(Election::member) {
        Some(member) => member.scrape(scrape),
        None => {
            let has_leader = leads || election.is_some_and(|election| election.leader().borrow().is_some());
            scrape.gauge("muster_has_leader", "0 while this GCS knows of no leader", has_leader.into());
        }
    }
}
