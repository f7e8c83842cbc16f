//! The answer to one request for `/metrics`. Levels are read when asked for, so no hot path keeps a gauge current.

use std::sync::atomic::AtomicU64;

use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
pub use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::{MetricType, TypedMetric};
use prometheus_client::registry::Registry;

use crate::{logging, process, rpc};

type Labels<const N: usize> = [(&'static str, String); N];

/// Names are given whole, except that a counter's gains `_total`. Label values must never be users' text.
#[derive(Default)]
pub struct Scrape(Registry);

impl Scrape {
    pub fn of_this_process() -> Self {
        let mut scrape = Self::default();
        let usage = process::Usage::of(std::process::id()).unwrap_or_default();
        scrape.gauge("process_resident_memory_bytes", "Resident memory", usage.resident_bytes as f64);
        scrape.0.register("process_cpu_seconds", "CPU time used", ConstCounter::new(usage.cpu.as_secs_f64()));
        scrape.gauges("muster_build_info", "Always 1", "version", [(env!("CARGO_PKG_VERSION"), 1.0)].into_iter());
        scrape.counter("muster_log_lines_dropped", "Lines that the log's reader was too slow for", logging::dropped());
        rpc::metrics::scrape(&mut scrape);
        scrape
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    pub fn gauges<V: ToString>(&mut self, name: &str, help: &str, label: &str, values: impl Iterator<Item = (V, f64)>) {
        let family = Family::<[(String, String); 1], Gauge<f64, AtomicU64>>::default();
        for (label_value, value) in values {
            family.get_or_create(&[(label.to_owned(), label_value.to_string())]).set(value);
        }
        self.0.register(name, help, family);
    }

    pub fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.0.register(name, help, histogram.clone());
    }

    pub fn counters<const N: usize>(&mut self, name: &str, help: &str, values: Vec<(Labels<N>, u64)>) {
        let counters = values.into_iter().map(|(labels, value)| (labels, ConstCounter::new(value)));
        self.0.register(name, help, Labelled(counters.collect()));
    }

    pub fn histograms<const N: usize>(&mut self, name: &str, help: &str, histograms: Vec<(Labels<N>, Histogram)>) {
        self.0.register(name, help, Labelled(histograms));
    }
}

/// Metrics of one name, which are kept elsewhere.
#[derive(Debug)]
struct Labelled<const N: usize, M>(Vec<(Labels<N>, M)>);

impl<const N: usize, M: EncodeMetric + TypedMetric> EncodeMetric for Labelled<N, M> {
    fn encode(&self, mut encoder: MetricEncoder) -> std::fmt::Result {
        self.0.iter().try_for_each(|(labels, metric)| metric.encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }
}

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.0).expect("writing to a string cannot fail");
        ([("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response()
    }
}
