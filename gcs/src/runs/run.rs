//! One run, and the forms in which it is shown, stored and sent to its nodes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_common::{NodeId, RunId, Time};
use muster_proto::store::{ReplicaRecord, RunRecord};
use muster_proto::v1::held_lease::State;
use muster_proto::v1::{self, Goal, Grant, Launch, RunSpec, RunState, WantedLease};
use prost::Message;

use super::Spec;
use super::queue::{Shape, Ticket};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    Queued,
    /// Its nodes are asked to hold room. Stored, and shown, as if it were still queued.
    Reserving,
    /// `ending` is what the run becomes once the processes, which are then being stopped, are gone.
    Running {
        ending: Option<RunState>,
    },
    Finished(RunState),
}

pub(super) struct Replica {
    pub node: NodeId,
    pub node_name: String,
    pub lease: u64,
    pub gpus: Vec<u32>,
    /// The furthest state that its node has reported to this start of the GCS.
    pub seen: State,
    pub ended: bool,
}

pub struct Run {
    pub id: RunId,
    pub ticket: Ticket,
    pub(super) spec: RunSpec,
    pub(super) shape: Arc<Shape>,
    pub(super) stage: Stage,
    /// By rank.
    pub(super) replicas: Vec<Replica>,
    /// Where rank 0 is reached.
    pub(super) leader_host: String,
    pub(super) leader_port: u32,
    pub(super) exit_code: Option<i32>,
    pub(super) message: String,
    pub(super) attempt: u32,
    pub(super) version: u64,
    pub(super) submitted_at: Time,
    pub(super) queued_at: Time,
    pub(super) started_at: Time,
    pub(super) ended_at: Time,
}

impl Run {
    pub(super) fn new(id: RunId, ticket: Ticket, Spec { spec, shape }: Spec, now: Time) -> Self {
        Self {
            id,
            ticket,
            spec,
            shape: Arc::new(shape),
            stage: Stage::Queued,
            replicas: Vec::new(),
            leader_host: String::new(),
            leader_port: 0,
            exit_code: None,
            message: String::new(),
            attempt: 0,
            version: 0,
            submitted_at: now,
            queued_at: now,
            started_at: Time::default(),
            ended_at: Time::default(),
        }
    }

    pub fn state(&self) -> RunState {
        match self.stage {
            Stage::Queued | Stage::Reserving => RunState::Pending,
            Stage::Running { .. } => RunState::Running,
            Stage::Finished(state) => state,
        }
    }

    /// The node and lease under which a replica's output is kept.
    pub fn output_of(&self, rank: usize) -> Option<(NodeId, u64)> {
        self.started_replicas().get(rank).map(|replica| (replica.node, replica.lease))
    }

    /// Without the environment, which may hold secrets.
    pub fn describe(&self) -> v1::Run {
        v1::Run {
            id: self.id.to_string(),
            spec: Some(RunSpec { env: BTreeMap::new(), ..self.spec.clone() }),
            state: self.state().into(),
            nodes: self.started_replicas().iter().map(|replica| replica.node.to_string()).collect(),
            node_names: self.started_replicas().iter().map(|replica| replica.node_name.clone()).collect(),
            exit_code: self.exit_code.filter(|_| self.state().is_final()),
            message: self.message.clone(),
            submitted_at_ms: self.submitted_at.unix_ms(),
            started_at_ms: self.started_at.unix_ms(),
            ended_at_ms: self.ended_at.unix_ms(),
            attempt: self.attempt,
            version: self.version,
        }
    }

    pub(super) fn record(&self) -> Vec<u8> {
        let ending = if let Stage::Running { ending } = self.stage { ending } else { None };
        let replica = |replica: &Replica| ReplicaRecord {
            node_id: replica.node.bytes(),
            lease_id: replica.lease,
            gpus: replica.gpus.clone(),
            ended: replica.ended,
        };
        let run =
            v1::Run { spec: Some(self.spec.clone()), exit_code: self.exit_code, nodes: Vec::new(), ..self.describe() };
        let record = RunRecord {
            run: Some(run),
            ticket: self.ticket,
            replicas: self.started_replicas().iter().map(replica).collect(),
            ending: ending.unwrap_or_default().into(),
            queued_at_ms: self.queued_at.unix_ms(),
            leader_host: self.leader_host.clone(),
            leader_port: self.leader_port,
        };
        record.encode_to_vec()
    }

    pub(super) fn restore(record: RunRecord) -> anyhow::Result<Self> {
        let ending = Some(record.ending()).filter(|ending| ending.is_final());
        let run = record.run.unwrap_or_default();
        let stage = match run.state() {
            RunState::Unspecified | RunState::Pending => Stage::Queued,
            RunState::Running => Stage::Running { ending },
            state => Stage::Finished(state),
        };
        let replicas = record.replicas.into_iter().zip(run.node_names).map(|(replica, node_name)| {
            let ReplicaRecord { node_id, lease_id: lease, gpus, ended } = replica;
            anyhow::Ok(Replica { node: NodeId::parse(&node_id)?, node_name, lease, gpus, seen: State::Reserved, ended })
        });
        let spec = Spec::parse(run.spec.unwrap_or_default())?;
        Ok(Self {
            stage,
            replicas: replicas.collect::<Result<_, _>>()?,
            leader_host: record.leader_host,
            leader_port: record.leader_port,
            exit_code: run.exit_code,
            message: run.message,
            attempt: run.attempt,
            version: run.version,
            queued_at: Time::from_unix_ms(record.queued_at_ms),
            started_at: Time::from_unix_ms(run.started_at_ms),
            ended_at: Time::from_unix_ms(run.ended_at_ms),
            ..Self::new(RunId::from_hex(&run.id)?, record.ticket, spec, Time::from_unix_ms(run.submitted_at_ms))
        })
    }

    pub(super) fn wanted_lease(&self, rank: usize) -> WantedLease {
        let replica = &self.replicas[rank];
        let goal = match self.stage {
            Stage::Running { ending: None } => Goal::Run,
            Stage::Running { .. } | Stage::Finished(_) => Goal::Stop,
            Stage::Queued | Stage::Reserving => Goal::Reserve,
        };
        let grant = (goal == Goal::Reserve).then(|| Grant {
            run_id: self.id.to_string(),
            resources: self.shape.demand.resources.to_map(),
            gpus: replica.gpus.clone(),
            needs_port: rank == 0 && self.spec.replicas.is_some(),
        });
        let launch = (goal == Goal::Run && replica.seen < State::Running).then(|| Launch {
            command: self.spec.command.clone(),
            env: self.environment(rank).chain(self.spec.env.clone()).collect(),
            cwd: self.spec.cwd.clone(),
            time_limit_ms: self.spec.time_limit_ms,
            attached: self.spec.attached,
        });
        WantedLease { id: replica.lease, goal: goal.into(), grant, launch }
    }

    /// A gang gets the variables that `torch.distributed` reads. Each replica sees only its own GPUs, so locally
    /// it is always the first.
    fn environment(&self, rank: usize) -> impl Iterator<Item = (String, String)> {
        let gang = self.spec.replicas.map(|replicas| {
            [
                ("RANK", rank.to_string()),
                ("WORLD_SIZE", replicas.to_string()),
                ("LOCAL_RANK", "0".into()),
                ("MASTER_ADDR", self.leader_host.clone()),
                ("MASTER_PORT", self.leader_port.to_string()),
            ]
        });
        let always = [("MUSTER_RUN_ID", self.id.to_string()), ("MUSTER_ATTEMPT", self.attempt.to_string())];
        always.into_iter().chain(gang.into_iter().flatten()).map(|(name, value)| (name.to_owned(), value))
    }

    /// When its wait for a place ends, which may be [`Time::NEVER`].
    pub(super) fn expiry(&self) -> Time {
        self.spec.deadline_ms.map_or(Time::NEVER, |ms| self.queued_at + Duration::from_millis(ms))
    }

    /// Constant for as long as the run is unfinished.
    pub(super) fn bytes(&self) -> usize {
        const MAPS_AND_INDEXES: usize = 600;
        let selected = self.shape.demand.selector.0.iter().map(|term| term.values.len()).sum::<usize>();
        let texts = self.spec.command.len() + 2 * self.spec.env.len() + 3 * selected;
        let replicas = self.shape.replicas * size_of::<Replica>();
        size_of::<Self>() + MAPS_AND_INDEXES + self.spec.encoded_len() + texts * size_of::<String>() + replicas
    }

    fn started_replicas(&self) -> &[Replica] {
        if self.stage == Stage::Reserving { &[] } else { &self.replicas }
    }
}
