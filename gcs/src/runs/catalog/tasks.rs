//! An array's tasks, one by one. Each is pieced together from the results, the batches and the input.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use muster_common::{NodeId, Time};
use muster_proto::store::{ResultsRecord, TaskRecord};
use muster_proto::v1::{self, ListTasksReply, ListTasksRequest, ResourceUse, RunState, Task};
use prost::Message;
use tonic::Status;

use super::lookup::{Catalog, no_such_run, unreadable};
use crate::budget::MIB;
use crate::nodes::reports::Reports;
use crate::runs::arrays::{Batch, Stretch};
use crate::runs::history::{INPUTS, RESULTS, results_key, seq_key};
use crate::runs::run::{Input, OutputLocation, Place, Run};
use crate::store::cold::Direction;

const DEFAULT_PAGE: usize = 1000;
const PAGE_BYTES: usize = 2 * MIB;
/// A page ends after this many tasks have been looked at, even if none matched.
const LOOKS_PER_PAGE: usize = 200_000;

/// A task's result, with what it shares with the others of its row.
type Outcome = (Arc<ResultsRecord>, TaskRecord);

impl Catalog {
    pub fn list_tasks(&self, request: &ListTasksRequest) -> Result<ListTasksReply, Status> {
        let run = self.find(&request.id)?;
        let input = self.input(&run)?;
        let size = if request.page_size == 0 { DEFAULT_PAGE } else { request.page_size as usize };
        let open = self.open_stretches(&run);
        let mut results = self.results_from(&run, None, request.first)?.peekable();
        let (mut reply, mut bytes) = (ListTasksReply::default(), 0);
        let first = input.position_of(request.first);
        let untouched = if run.state().is_final() { run.state() } else { RunState::Pending };
        let wants = |state: RunState| request.states.is_empty() || request.states.contains(&state.into());
        let end = if wants(untouched) && !request.placed_only { input.len() } else { run.array().progress.next };
        for (looks, (position, index)) in (first..end).zip(input.indexes_from(first)).enumerate() {
            if looks == LOOKS_PER_PAGE || reply.tasks.len() == size || bytes >= PAGE_BYTES {
                reply.next = Some(index);
                break;
            }
            let result = results.next_if(|result| !matches!(result, Ok((_, task)) if task.index > index));
            let task = match result.transpose()? {
                Some(result) => describe_result(result),
                None => describe_open(&run, &open, position),
            };
            if wants(task.state()) {
                let line = input.line(index).unwrap_or_default().into();
                bytes += reply.tasks.push_mut(Task { index, line, ..task }).encoded_len();
            }
        }
        Ok(reply)
    }

    /// The tasks that have failed or been lost, from the index `first` on. Unlike a listing, it reads only results.
    pub fn failed_tasks(&self, run: &Run, first: u32) -> Result<impl Iterator<Item = Result<Task, Status>>, Status> {
        let input = self.input(run)?;
        let has_failed = |(_, task): &Outcome| matches!(task.state(), RunState::Failed | RunState::Lost);
        Ok(self.results_from(run, None, first)?.filter_ok(has_failed).map_ok(move |result| {
            let index = result.1.index;
            Task { index, line: input.line(index).unwrap_or_default().into(), ..describe_result(result) }
        }))
    }

    /// `None` if the task has ended without printing anything. Without an `attempt`, the latest is meant.
    pub fn locate_task(&self, run: &Run, index: u32, attempt: Option<u32>) -> Result<Option<OutputLocation>, Status> {
        let is_meant = |found: u32| attempt.is_none_or(|attempt| attempt == found);
        for retried in [None, attempt].into_iter().dedup() {
            let result = self.results_from(run, retried, index)?.next().transpose()?;
            if let Some((row, task)) = result.filter(|(row, task)| task.index == index && is_meant(row.attempt)) {
                return task.has_output.then(|| output_of(&row, &task)).transpose();
            }
        }
        let input = self.input(run)?;
        if !input.indexes().contains(index) {
            return Err(Status::invalid_argument(format!(
                "run {:.8} has no task {index}, only {}; `muster ps --all --name` lists others of its name",
                run.id,
                input.summary()
            )));
        }
        let position = input.position_of(index);
        match (
            self.batches_of(run).find(|batch| batch.open.contains(position) && is_meant(batch.open.attempt)),
            attempt,
        ) {
            (Some(batch), _) => Ok(Some(batch.place.output())),
            (None, None) => Err(Status::failed_precondition(format!("task {index} has not started"))),
            (None, Some(attempt)) => {
                Err(Status::invalid_argument(format!("task {index} has made no attempt {attempt}")))
            }
        }
    }

    /// As the API shows it, with what its commands have used up to now.
    pub fn describe(&self, run: &Run, reports: &Reports) -> v1::Run {
        if run.state() != RunState::Running {
            return run.describe();
        }
        let used = self.used(run, reports);
        v1::Run {
            peak_memory: used.peak_memory,
            cpu_seconds: used.cpu_seconds(),
            gpu_use: used.gpu_use(),
            peak_gpu_memory: used.peak_gpu_memory,
            gpu_devices: self.places_of(run).flat_map(Place::granted_gpus).collect(),
            ..run.describe()
        }
    }

    /// By the commands that have ended, and by those that are running.
    pub fn used(&self, run: &Run, reports: &Reports) -> ResourceUse {
        let using = |place: &Place| reports.get(&place.node)?.report.lease_use.get(&place.lease).copied();
        self.places_of(run).map(using).fold(run.used(), ResourceUse::and)
    }

    /// Whether the run has a lease on a node of this name.
    pub fn is_now_on(&self, run: &Run, node_name: &str) -> bool {
        self.running_places(run).any(|place| place.node_name == node_name)
    }

    /// The ids of its leases that have a command, by node.
    pub fn running_leases(&self, run: &Run) -> BTreeMap<NodeId, Vec<u64>> {
        self.running_places(run).map(|place| (place.node, place.lease)).into_group_map().into_iter().collect()
    }

    /// Of those `tasks`, which are in order, that have a final result and have printed something.
    pub fn locate_results(&self, run: &Run, tasks: &[u32]) -> Result<BTreeMap<u32, OutputLocation>, Status> {
        let (Some(first), Some(last)) = (tasks.first(), tasks.last()) else { return Ok(BTreeMap::new()) };
        let mut found = BTreeMap::new();
        for result in self.results_from(run, None, *first)?.take(LOOKS_PER_PAGE) {
            let (row, task) = result?;
            if task.index > *last {
                break;
            }
            if task.has_output && tasks.binary_search(&task.index).is_ok() {
                found.insert(task.index, output_of(&row, &task)?);
            }
        }
        Ok(found)
    }

    /// Whether the run is, or was, on a node of this name. For an array, it may read all of its results.
    pub fn is_on(&self, run: &Run, node_name: &str) -> bool {
        let has_results_from_there = || {
            let rows = self.cold.scan(RESULTS, seq_key(run.seq)..seq_key(run.seq + 1), Direction::Ascending);
            let mut rows = rows.into_iter().flatten().flatten();
            rows.any(|(_, row)| ResultsRecord::decode(row).is_ok_and(|row| row.node_name == node_name))
        };
        self.places_of(run).any(|place| place.node_name == node_name)
            || (run.array.is_some() && has_results_from_there())
    }

    /// One for each of its commands that is running.
    pub fn running_places<'a>(&'a self, run: &'a Run) -> impl Iterator<Item = &'a Place> {
        let ended = self.hot.ended_ranks.get(&run.id);
        let is_running = move |rank| !run.state().is_final() && ended.is_none_or(|it| !it.contains(rank));
        self.places_of(run).enumerate().filter(move |(rank, _)| is_running(*rank)).map(|(_, place)| place)
    }

    fn places_of<'a>(&'a self, run: &'a Run) -> impl Iterator<Item = &'a Place> {
        run.replicas().iter().chain(self.batches_of(run).map(|batch| &batch.place))
    }

    pub(super) fn input(&self, run: &Run) -> Result<Arc<Input>, Status> {
        let not_an_array =
            || Status::invalid_argument(format!("run {:.8} is not an array, so it has no tasks", run.id));
        if let Some(input) = &run.array.as_ref().ok_or_else(not_an_array)?.input {
            return Ok(input.clone());
        }
        self.inputs.get_or_read(run.id, || {
            let encoded = self.cold.get(INPUTS, seq_key(run.seq)).map_err(unreadable)?;
            Input::decode(encoded.ok_or_else(|| no_such_run(&run.id.to_string()))?).map_err(unreadable)
        })
    }

    /// In order, of the tasks with this index or a higher one.
    pub(super) fn results_from(
        &self,
        run: &Run,
        retried: Option<u32>,
        index: u32,
    ) -> Result<impl Iterator<Item = Result<Outcome, Status>>, Status> {
        let key = |index| results_key(run.seq, retried, index);
        let mut earlier = self.cold.scan(RESULTS, key(0)..=key(index), Direction::Descending).map_err(unreadable)?;
        let first = earlier.next().transpose().map_err(unreadable)?.map_or_else(|| key(index), |(key, _)| key);
        let rows = self.cold.scan(RESULTS, first..=key(u32::MAX), Direction::Ascending).map_err(unreadable)?;
        let results = rows.map(move |row| {
            let mut row = row.and_then(|(_, row)| Ok(ResultsRecord::decode(row)?)).map_err(unreadable)?;
            let tasks = std::mem::take(&mut row.tasks).into_iter().filter(move |task| task.index >= index);
            Ok(std::iter::repeat(Arc::new(row)).zip(tasks))
        });
        Ok(results.flatten_ok())
    }

    fn batches_of(&self, run: &Run) -> impl Iterator<Item = &Batch> {
        self.hot.open_tasks.batches_of(run.id)
    }

    fn open_stretches(&self, run: &Run) -> OpenStretches<'_> {
        let returned = self.hot.open_tasks.returned_of(run.id).map(|stretch| (stretch, None));
        let on_nodes = self.batches_of(run).map(|batch| (batch.open, Some(batch)));
        returned.chain(on_nodes).map(|(stretch, batch)| (stretch.start, (stretch, batch))).collect()
    }
}

/// By where each starts, with its batch if it is on a node.
type OpenStretches<'a> = BTreeMap<u32, (Stretch, Option<&'a Batch>)>;

fn output_of(row: &ResultsRecord, task: &TaskRecord) -> Result<OutputLocation, Status> {
    Ok(OutputLocation {
        node: NodeId::parse(&row.node_id)?,
        node_name: row.node_name.clone(),
        lease: row.lease_id,
        printed: task.printed,
    })
}

fn describe_result((row, task): Outcome) -> Task {
    Task {
        state: task.state,
        exit_code: matches!(task.state(), RunState::Succeeded | RunState::Failed).then_some(task.exit_code),
        message: task.message,
        attempt: row.attempt,
        node_name: row.node_name.clone(),
        run_time_ms: task.run_time_ms,
        has_output: task.has_output,
        peak_memory: task.used.unwrap_or_default().peak_memory,
        cpu_seconds: task.used.unwrap_or_default().cpu_seconds(),
        ..Task::default()
    }
}

/// For a task that has no result. Of a batch, only the first is known to have started.
fn describe_open(run: &Run, open: &OpenStretches, position: u32) -> Task {
    let found = open.range(..=position).next_back().map(|(_, found)| *found);
    let in_state = |state: RunState| Task { state: state.into(), ..Task::default() };
    match found.filter(|(stretch, _)| stretch.contains(position)) {
        Some((Stretch { start, attempt, .. }, Some(batch))) if start == position => {
            let run_time_ms = Time::now().unix_ms().saturating_sub(batch.started_at_ms);
            Task {
                attempt,
                node_name: batch.place.node_name.clone(),
                run_time_ms,
                has_output: true,
                ..in_state(RunState::Running)
            }
        }
        Some((Stretch { attempt, .. }, _)) => Task { attempt, ..in_state(RunState::Pending) },
        None if run.state().is_final() => in_state(run.state()),
        None => in_state(RunState::Pending),
    }
}
