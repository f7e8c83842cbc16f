//! Use over time, for the charts. It is only in the leader's memory, so it starts again with each leader.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use muster_common::resources::{CPU, GPU, MEMORY};
use muster_common::rpc::Caller;
use muster_common::{RunId, Time};
use parking_lot::Mutex;
use serde::Serialize;

use crate::Gcs;
use crate::blocking::run_blocking;

const PERIOD: Duration = Duration::from_secs(5);
const CLUSTER_SAMPLES: usize = 720;
/// These two keep the runs' samples within 13 MiB.
const RUN_SAMPLES: usize = 64;
const MOST_RUNS: usize = 4096;

#[derive(Clone, Serialize)]
pub struct ClusterSample {
    at_ms: u64,
    /// Of CPUs, memory and GPUs: how much is taken, and how much there is.
    resources: [[f64; 2]; 3],
}

/// What a run has used so far. Any two samples give its rates between them, so others can be dropped.
#[derive(Clone, Default, Serialize)]
pub struct RunSample {
    at_ms: u64,
    /// How many are running.
    commands: usize,
    cpu_us: u64,
    peak_memory: u64,
    gpu_measured_ms: u64,
    gpu_busy_ms: u64,
}

#[derive(Default)]
pub struct Trends {
    cluster: Mutex<VecDeque<ClusterSample>>,
    runs: Mutex<HashMap<RunId, Series>>,
}

impl Trends {
    pub fn start(gcs: Arc<Gcs>) -> Arc<Self> {
        let trends = Arc::<Self>::default();
        let sampled = trends.clone();
        tokio::spawn(async move {
            loop {
                let (trends, gcs) = (sampled.clone(), gcs.clone());
                let sample = move || {
                    trends.sample_cluster(&gcs);
                    trends.sample_runs(&gcs);
                };
                // A GCS that is too busy skips one.
                let _ = run_blocking(sample).await;
                tokio::time::sleep(PERIOD).await;
            }
        });
        trends
    }

    pub fn of_cluster(&self) -> VecDeque<ClusterSample> {
        self.cluster.lock().clone()
    }

    pub fn of_run(&self, id: &RunId) -> Vec<RunSample> {
        self.runs.lock().get(id).map(|series| series.samples.clone()).unwrap_or_default()
    }

    fn sample_cluster(&self, gcs: &Gcs) {
        let resources = gcs.core.reports.taken([CPU, MEMORY, GPU]);
        let mut samples = self.cluster.lock();
        if samples.len() == CLUSTER_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(ClusterSample { at_ms: Time::now().unix_ms(), resources });
    }

    fn sample_runs(&self, gcs: &Gcs) {
        let (catalog, reports) = (gcs.catalog(&Caller::Anonymous), &gcs.core.reports);
        let (running, at_ms) = (reports.runs(), Time::now().unix_ms());
        let mut all = self.runs.lock();
        make_room(&mut all, &running);
        for run in running.iter().filter_map(|id| catalog.in_memory().rows.get(id)) {
            if all.len() < MOST_RUNS || all.contains_key(&run.id) {
                let used = catalog.used(run, reports);
                all.entry(run.id).or_default().push(RunSample {
                    at_ms,
                    commands: catalog.running_places(run).count(),
                    cpu_us: used.cpu_us,
                    peak_memory: used.peak_memory,
                    gpu_measured_ms: used.gpu_measured_ms,
                    gpu_busy_ms: used.gpu_busy_ms,
                });
            }
        }
    }
}

/// For those that are `running`, at the cost of the runs that stopped first.
fn make_room(all: &mut HashMap<RunId, Series>, running: &BTreeSet<RunId>) {
    let stopped = all.iter().filter(|(id, _)| !running.contains(id));
    let mut stopped = Vec::from_iter(stopped.map(|(id, series)| (series.samples.last().map(|it| it.at_ms), *id)));
    stopped.sort_unstable();
    for (_, id) in &stopped[..stopped.len().saturating_sub(MOST_RUNS.saturating_sub(running.len()))] {
        all.remove(id);
    }
}

/// It spans a whole run, however long: each time that it is full, it becomes half as dense.
#[derive(Default)]
struct Series {
    samples: Vec<RunSample>,
    halvings: u32,
    pushes: u64,
}

impl Series {
    fn push(&mut self, sample: RunSample) {
        // The latest is always shown, and stays only if it falls on the beat.
        if !self.pushes.wrapping_sub(1).is_multiple_of(1 << self.halvings) {
            self.samples.pop();
        }
        if self.samples.len() == RUN_SAMPLES {
            self.samples = self.samples.drain(..).step_by(2).collect();
            self.halvings += 1;
        }
        self.samples.push(sample);
        self.pushes += 1;
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn a_series_spans_the_whole_run_evenly_within_its_limit() {
        let mut series = Series::default();
        for at_ms in 0..10_000 {
            series.push(RunSample { at_ms, ..RunSample::default() });
            let times = Vec::from_iter(series.samples.iter().map(|sample| sample.at_ms));
            assert_eq!((times[0], times[times.len() - 1]), (0, at_ms));
            assert!(((at_ms as usize).min(RUN_SAMPLES / 2)..=RUN_SAMPLES).contains(&times.len()));
            assert!(times[..times.len() - 1].iter().tuple_windows().map(|(a, b)| b - a).all_equal());
        }
    }

    #[test]
    fn the_runs_that_stopped_first_make_room() {
        let ids = Vec::from_iter((0..MOST_RUNS).map(|_| RunId::random()));
        let mut all = HashMap::<_, Series>::new();
        for (id, at_ms) in ids.iter().zip(0..) {
            all.entry(*id).or_default().push(RunSample { at_ms, ..RunSample::default() });
        }
        make_room(&mut all, &[ids[0], RunId::random()].into());
        assert_eq!(Vec::from_iter(ids.iter().filter(|id| !all.contains_key(id))), [&ids[1]]);
    }
}
