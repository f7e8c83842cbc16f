//! The form in which a run is stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use muster_common::{RunId, Time, time};
use muster_proto::store::{AttemptRecord, ReplicaRecord, RunRecord};
use muster_proto::v1::{self, ResourceUse, RunSpec, RunState};
use prost::Message;

use super::attempts::LONGEST_PAUSE;
use super::{Array, Attempt, Attempts, DEFAULT_LOST_AFTER, Place, Placement, Run, Spec, Stage};
use crate::machine::Row;

impl Run {
    /// The inverse of [`Row::encode`]. `env` is its row of the table of environments.
    pub(crate) fn restore(record: RunRecord, env: BTreeMap<String, String>, now: Time) -> anyhow::Result<Self> {
        let (ending, stop_cause) = (record.ending(), record.cause());
        let run = record.run.unwrap_or_default();
        let stage = match run.state() {
            _ if record.held => Stage::Held,
            RunState::Unspecified | RunState::Pending => Stage::Waiting,
            RunState::Running if ending.is_final() => Stage::Stopping(ending),
            RunState::Running => Stage::Running,
            state => Stage::Finished(state),
        };
        let replicas = |records: Vec<ReplicaRecord>, names: Vec<String>| {
            records.into_iter().zip(names).map(|(record, name)| Place::restore(record, name)).collect::<Result<_, _>>()
        };
        let placement = Placement {
            replicas: replicas(record.replicas, run.node_names)?,
            master_host: record.master_host,
            master_port: record.master_port,
        };
        let earlier_attempts = record.earlier_attempts.into_iter().map(|earlier| {
            let placement =
                Placement { replicas: replicas(earlier.replicas, earlier.node_names)?, ..Default::default() };
            let details = v1::Attempt { number: earlier.attempt, ..earlier.details.unwrap_or_default() };
            anyhow::Ok(Arc::new(Attempt { details, placement: Arc::new(placement) }))
        });
        let mut spec = Spec::admitted(run.spec.unwrap_or_default());
        spec.env.extend(env);
        spec.tools = record.tools;
        // Format 1 had no list of names.
        let variables = if run.variables.is_empty() { spec.env.keys().cloned().collect() } else { run.variables };
        let mut restored = Self {
            stage,
            stop_cause,
            avoided: run.avoided.into(),
            cancelled_by: run.cancelled_by,
            changed_by: run.changed_by,
            is_held_by_admin: record.held_by_admin,
            variables: variables.into(),
            array: record.progress.map(|progress| Box::new(Array { input: None, progress })),
            waiting_for: record.waiting_for.iter().map(|id| RunId::parse(id)).collect::<Result<_, _>>()?,
            placement: (!placement.replicas.is_empty()).then(|| Arc::new(placement)),
            attempts: Attempts {
                earlier: earlier_attempts.collect::<Result<_, _>>()?,
                free: record.free_retries,
                quick_failures: record.quick_failures,
                resumes_at: record.resumes_at_ms.map(|at| Time::from_unix_ms(at).min(now + LONGEST_PAUSE)),
                suspect: record.suspect,
                preemptions: run.preemptions,
            },
            lost_after: record.lost_after_ms.map_or(DEFAULT_LOST_AFTER, Duration::from_millis),
            out_of_touch: (!run.out_of_touch.is_empty()).then_some(run.out_of_touch),
            used: ResourceUse {
                peak_memory: run.peak_memory,
                cpu_us: (run.cpu_seconds * 1e6).round() as u64,
                run_time_ms: run.run_time_ms,
                ..record.used.unwrap_or_default()
            },
            exit_code: run.exit_code,
            message: run.message,
            attempt: run.attempt,
            is_cancelled: record.cancelled || ending == RunState::Cancelled,
            is_unconfirmed: record.unconfirmed,
            is_stuck: run.stuck,
            version: run.version,
            // If this clock is behind the one that stored it, the wait starts again rather than in the future.
            queued_at: Time::from_unix_ms(record.queued_at_ms).min(now),
            submitted_at_ms: run.submitted_at_ms,
            started_at_ms: run.started_at_ms,
            ended_at_ms: run.ended_at_ms,
            ..Self::new(RunId::from_hex(&run.id)?, record.seq, spec, now)
        };
        if !restored.avoided.is_empty() || !restored.attempts.earlier.is_empty() {
            restored.reshape();
        }
        Ok(restored)
    }
}

impl Row for Run {
    fn encode(&self) -> Bytes {
        let ending = if let Stage::Stopping(ending) = self.stage { ending } else { RunState::Unspecified };
        let master = self.placement.as_ref().map(|placement| (placement.master_host.clone(), placement.master_port));
        let (master_host, master_port) = master.unwrap_or_default();
        let earlier_attempts = self.attempts.earlier.iter().map(|earlier| AttemptRecord {
            attempt: earlier.details.number,
            replicas: earlier.placement.replicas.iter().map(Place::record).collect(),
            node_names: earlier.placement.node_names(),
            details: Some(v1::Attempt { number: 0, ..earlier.details.clone() }),
        });
        let record = RunRecord {
            run: Some(v1::Run {
                exit_code: self.exit_code,
                nodes: Vec::new(),
                tasks: BTreeMap::new(),
                owner: String::new(),
                earlier_attempts: Vec::new(),
                gpu_devices: Vec::new(),
                ..self.describe()
            }),
            seq: self.seq,
            replicas: self.replicas().iter().map(Place::record).collect(),
            ending: ending.into(),
            queued_at_ms: self.queued_at.unix_ms(),
            master_host,
            master_port,
            cancelled: self.is_cancelled,
            held: self.stage == Stage::Held,
            unconfirmed: self.is_unconfirmed,
            free_retries: self.attempts.free,
            quick_failures: self.attempts.quick_failures,
            resumes_at_ms: self.attempts.resumes_at.map(Time::unix_ms),
            suspect: self.attempts.suspect.clone(),
            tools: self.tools.as_deref().cloned(),
            cause: self.stop_cause.into(),
            held_by_admin: self.is_held_by_admin,
            used: (self.used.gpu_measured_ms > 0).then_some(self.used),
            lost_after_ms: Some(time::millis(self.lost_after)),
            earlier_attempts: earlier_attempts.collect(),
            waiting_for: self.waiting_for.iter().map(RunId::bytes).collect(),
            progress: self.array.as_ref().map(|array| array.progress),
        };
        record.encode_to_vec().into()
    }

    fn bytes(&self) -> usize {
        const MAPS_AND_INDEXES: usize = 600;
        let env = self.env.iter().flat_map(|env| env.iter());
        let env = env.map(|(name, value)| name.len() + value.len() + 2 * size_of::<String>()).sum::<usize>();
        let tools = self.tools.as_deref().map_or(0, Message::encoded_len);
        let selected = self.shape.demand.selector.0.iter().map(|term| term.values.len()).sum::<usize>();
        let texts = (self.spec.command.len()
            + self.variables.len()
            + 3 * (selected + self.spec.after.len() + self.spec.after_any.len()))
            * size_of::<String>();
        let replicas = (1 + self.attempts.earlier.len()) * self.shape.replicas * size_of::<Place>();
        let input = self.array.iter().flat_map(|array| &array.input).map(|input| input.bytes()).sum::<usize>();
        size_of::<(Self, RunSpec)>()
            + MAPS_AND_INDEXES
            + self.spec.encoded_len()
            + tools
            + env
            + texts
            + replicas
            + input
    }

    fn name(&self) -> (&str, u64) {
        (&self.spec.name, self.seq)
    }
}
