//! The gauges behind the GCS's panels in Ray's own Grafana dashboards. They go to the agent on the head node, which
//! Prometheus already scrapes.

use std::sync::Arc;
use std::time::Duration;

use muster_common::Address;
use muster_common::rpc::{Channel, Dialer};
use muster_gcs::machine::Driver;
use muster_proto::ray::otlp::*;

use crate::RAY_VERSION;
use crate::state::{RayState, Snapshot};

/// Counts by state, zeros included, so that a state that empties is seen to.
pub struct Census {
    pub actors: Vec<(&'static str, f64)>,
    pub groups: Vec<(&'static str, f64)>,
    pub jobs: Vec<(&'static str, f64)>,
}

impl Census {
    pub fn of(stored: &Snapshot) -> Self {
        Self {
            actors: stored.actors.counts().map(|(state, count)| (state.as_str_name(), count as f64)).collect(),
            groups: stored.groups.counts().map(|(state, count)| (state.as_str_name(), count as f64)).collect(),
            jobs: stored.jobs.counts().map(|(state, count)| (state, count as f64)).into(),
        }
    }
}

pub struct Exporter {
    pub machine: Arc<Driver<RayState>>,
    pub dialer: Dialer,
    pub session_name: String,
    pub period: Duration,
}

impl Exporter {
    pub async fn run(self) {
        let mut connection: Option<Channel> = None;
        loop {
            tokio::time::sleep(self.period).await;
            let Some((address, request)) = self.next_export() else { continue };
            let agent = match connection.take() {
                Some(open) if open.address() == address => open,
                _ => self.dialer.channel(address),
            };
            if let Err(status) = agent.call_within(self.period, metrics_service::EXPORT, &request).await {
                tracing::debug!(%status, "the metrics agent does not answer");
            }
            connection = Some(agent);
        }
    }

    /// `None` while there is no agent to send it to.
    fn next_export(&self) -> Option<(Address, ExportMetricsServiceRequest)> {
        let stored = self.machine.stored();
        let head = &stored.nodes.head()?.info;
        let port = u16::try_from(head.metrics_agent_port).ok().filter(|port| *port > 0)?;
        let agent = Address::new(&head.node_manager_address, port).ok()?;
        let Census { actors, groups, .. } = Census::of(&stored);
        let metrics = vec![
            self.gauge(&agent, "actors", "Actors, by state.", actors),
            self.gauge(&agent, "placement_groups", "Placement groups, by state.", groups),
        ];
        let resource_metrics = vec![ResourceMetrics { scope_metrics: vec![ScopeMetrics { metrics }] }];
        Some((agent, ExportMetricsServiceRequest { resource_metrics }))
    }

    fn gauge(&self, agent: &Address, name: &str, description: &str, counts: Vec<(&str, f64)>) -> Metric {
        let point = |(state, count)| {
            let labels = [
                ("State", state),
                ("Source", "gcs"),
                ("Component", "gcs_server"),
                ("SessionName", &self.session_name),
                ("Version", RAY_VERSION),
                ("NodeAddress", agent.host()),
            ];
            let attribute = |(key, value): (&str, &str)| KeyValue {
                key: key.into(),
                value: Some(AnyValue { string_value: Some(value.into()) }),
            };
            NumberDataPoint { as_double: Some(count), attributes: labels.map(attribute).into() }
        };
        Metric {
            name: name.into(),
            description: description.into(),
            gauge: Some(Gauge { data_points: counts.into_iter().map(point).collect() }),
        }
    }
}
