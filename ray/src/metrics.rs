//! The gauges behind the GCS's panels in Ray's own Grafana dashboards. They go to the agent on the head node, which
//! Prometheus already scrapes.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_common::Address;
use muster_common::rpc::Channel;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::otlp::*;
use muster_proto::ray::placement_group_table_data::PlacementGroupState;

use crate::RAY_VERSION;
use crate::server::Ray;
use crate::state::State;

/// Counts by state, zeros included, so that a state that empties is seen to.
pub struct Census {
    pub actors: BTreeMap<&'static str, f64>,
    pub groups: BTreeMap<&'static str, f64>,
}

impl Census {
    pub fn of(state: &State) -> Self {
        let actor_states = (0..).map_while(|number| ActorState::try_from(number).ok());
        let mut actors = BTreeMap::from_iter(actor_states.map(|state| (state.as_str_name(), 0.0)));
        for (state, count) in state.actors.tally() {
            *actors.entry(state.as_str_name()).or_default() += count as f64;
        }
        let group_states = (0..).map_while(|number| PlacementGroupState::try_from(number).ok());
        let mut groups = BTreeMap::from_iter(group_states.map(|state| (state.as_str_name(), 0.0)));
        for (state, count) in state.groups.tally() {
            *groups.entry(state.as_str_name()).or_default() += count as f64;
        }
        Self { actors, groups }
    }
}

pub async fn keep_exporting(ray: Arc<Ray>) {
    let Some(period) = ray.config.metrics_period else { return };
    let mut agent: Option<Channel> = None;
    loop {
        tokio::time::sleep(period).await;
        let Some((address, census)) = ray.owner.read(|state, _| Some((agent_address(state)?, Census::of(state))))
        else {
            continue;
        };
        let metrics = vec![
            gauge(&ray, &address, "actors", "Actors, by state.", census.actors),
            gauge(&ray, &address, "placement_groups", "Placement groups, by state.", census.groups),
        ];
        let request = ExportMetricsServiceRequest {
            resource_metrics: vec![ResourceMetrics { scope_metrics: vec![ScopeMetrics { metrics }] }],
        };
        let channel = agent
            .take()
            .filter(|channel| *channel.address() == address)
            .unwrap_or_else(|| ray.peers.dialer.channel(address));
        if let Err(status) = agent.insert(channel).call_within(period, metrics_service::EXPORT, &request).await {
            tracing::debug!(%status, "the metrics agent does not answer");
        }
    }
}

fn agent_address(state: &State) -> Option<Address> {
    let (_, head) = state.live_nodes().find(|(_, node)| node.info.is_head_node)?;
    let port = u16::try_from(head.info.metrics_agent_port).ok().filter(|port| *port > 0)?;
    Address::new(&head.info.node_manager_address, port).ok()
}

fn gauge(ray: &Ray, agent: &Address, name: &str, description: &str, counts: BTreeMap<&str, f64>) -> Metric {
    let point = |(state, count)| {
        let labels = [
            ("State", state),
            ("Source", "gcs"),
            ("Component", "gcs_server"),
            ("SessionName", &ray.session_name),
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
