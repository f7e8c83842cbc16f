//! The gauges behind the GCS's panels in Ray's own Grafana dashboards. They go to the agent on the head node, which
//! Prometheus already scrapes.

use std::sync::Arc;
use std::time::Duration;

use muster_proto::ray::otlp::*;

use crate::agent::Agent;
use crate::server::Ray;

impl Ray {
    pub async fn keep_sending_metrics(self: Arc<Self>, agent: Arc<Agent>, period: Duration) {
        loop {
            tokio::time::sleep(period).await;
            let Some(address) = agent.address(&self) else { continue };
            let metrics = self.gauges(address.host());
            let resource_metrics = vec![ResourceMetrics { scope_metrics: vec![ScopeMetrics { metrics }] }];
            let request = ExportMetricsServiceRequest { resource_metrics };
            if let Err(status) = agent.call(&self, period, metrics_service::EXPORT, &request).await {
                tracing::debug!(%status, "the metrics agent does not answer");
            }
        }
    }

    /// Zeros are included, so that a state that empties is seen to.
    fn gauges(&self, host: &str) -> Vec<Metric> {
        let (stored, version) = (self.machine.stored(), self.config.release.to_string());
        let point = |state: &str, name: Option<&str>, count: usize| {
            let labels = [
                ("State", state),
                ("Source", "gcs"),
                ("Component", "gcs_server"),
                ("SessionName", &self.session_name),
                ("Version", &version),
                ("NodeAddress", host),
            ];
            let attribute = |(key, value): (&str, &str)| KeyValue {
                key: key.into(),
                value: Some(AnyValue { string_value: Some(value.into()) }),
            };
            // Stock declares `JobId` for actors, and leaves it empty.
            let of_actors = name.into_iter().flat_map(|name| [("Name", name), ("JobId", "")]);
            let attributes = labels.into_iter().chain(of_actors).map(attribute).collect();
            NumberDataPoint { as_double: Some(count as f64), attributes }
        };
        let gauge = |name: &str, description: &str, data_points| Metric {
            name: name.into(),
            description: description.into(),
            gauge: Some(Gauge { data_points }),
        };
        let actors =
            stored.actors.by_class().map(|(class, state, count)| point(state.as_str_name(), Some(class), count));
        let groups = stored.groups.counts().map(|(state, count)| point(state.as_str_name(), None, count));
        let mut gauges = vec![
            gauge("actors", "Actors, by state and class.", actors.collect()),
            gauge("placement_groups", "Placement groups, by state.", groups.collect()),
        ];
        gauges.retain(|metric| metric.gauge.as_ref().is_some_and(|gauge| !gauge.data_points.is_empty()));
        gauges
    }
}
