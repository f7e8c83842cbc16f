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
        Self {
            actors: by_name(state.actors.tally(), ActorState::as_str_name),
            groups: by_name(state.groups.tally(), PlacementGroupState::as_str_name),
        }
    }
}

/// `S` is a protobuf enum that counts up from 0.
fn by_name<S: TryFrom<i32>>(
    tally: impl Iterator<Item = (S, usize)>,
    name: fn(&S) -> &'static str,
) -> BTreeMap<&'static str, f64> {
    let zeros = (0..).map_while(|number| S::try_from(number).ok()).map(|state| (state, 0));
    let mut counts = BTreeMap::new();
    for (state, count) in zeros.chain(tally) {
        *counts.entry(name(&state)).or_default() += count as f64;
    }
    counts
}

pub async fn keep_exporting(ray: Arc<Ray>) {
    let Some(period) = ray.config.metrics_period else { return };
    let mut agent: Option<Channel> = None;
    loop {
        tokio::time::sleep(period).await;
        let Some((address, census)) = ray.machine.read(|state, _| Some((agent_address(state)?, Census::of(state))))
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
