//! Simulated owners create many actors, and others look them up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::ensure;
use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use muster_common::rpc::{Channel, Routes};
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{actor_info_gcs_service as actors, *};
use muster_ray::ids::{ActorId, JobId, TaskId};
use prost::{Message, encoding};
use tokio::task::JoinSet;

use super::raylet::{Fleet, Machine, keep_polling, listen, subscription};
use super::scheduling::Amounts;
use super::{Trial, accepted};
use crate::report::Target;
use crate::server::{Server, Stopwatch};
use crate::until;

const ACTORS: usize = 5000;
const NODES: usize = 50;
const AT_ONCE: usize = 64;
const NAMESPACE: &str = "bench";

/// Nodes, their workers, and a driver.
pub struct Workload {
    pub fleet: Fleet,
    workers: Workers,
    driver: Owner,
}

/// Whatever is granted by a fleet's raylets.
pub(super) struct Workers {
    pub constructed: Arc<AtomicUsize>,
    _tasks: JoinSet<anyhow::Result<()>>,
}

struct Owner {
    channel: Channel,
    job: JobId,
    address: Address,
    told_alive: Arc<AtomicUsize>,
    _polling: JoinSet<anyhow::Result<()>>,
}

pub(super) async fn run(mut trial: Trial<'_>) -> anyhow::Result<()> {
    let server = trial.start(false).await?;
    let mut workload = Workload::start(&server, ACTORS).await?;
    let stopwatch = Stopwatch::start(server.pid())?;
    let generator = Stopwatch::start(std::process::id())?;
    workload.create(ACTORS).await?;
    let load = format!("{ACTORS} actors on {NODES} nodes");
    trial.add(&load, "CPU an actor, µs", stopwatch.cpu_seconds()? * 1e6 / ACTORS as f64, Target::TimesLower(2.5));
    trial.add(&load, "memory, MiB", server.resident_mib()?, Target::TimesLower(3.0));
    trial.note_if_limited(&load, generator.cores()?);
    workload.fleet.until_in_step().await
}

/// Every second node has an owner, and all ask at once for actors of one CPU, which take three quarters of what is free.
pub(super) async fn crowded(mut trial: Trial<'_>, nodes: usize) -> anyhow::Result<()> {
    const EACH: usize = 20;
    let server = trial.start(false).await?;
    let fleet = Fleet::join(&server, nodes, Machine { cpus: 128.0, free_cpus: 13.0, ..Machine::PLAIN }).await?;
    let workers = Workers::start(&server, &fleet, 64).await?;
    let addresses = Vec::from_iter((0..nodes).step_by(2).map(|node| fleet.shared.schedulers.lock().new_worker(node)));
    let job = add_job(&server.connect(), addresses[0].clone()).await?;
    let owners = Vec::from_iter(addresses.into_iter().map(|address| Owner::new(&server, job, address)));

    let stopwatch = Stopwatch::start(server.pid())?;
    let generator = Stopwatch::start(std::process::id())?;
    let needs = Amounts::from([("CPU".into(), 1.0)]);
    try_join_all(owners.iter().map(|owner| owner.create_all(EACH, &needs))).await?;
    let actors = owners.len() * EACH;
    let load = format!("{actors} actors of {} owners, on {nodes} nodes that are 90% full", owners.len());
    let refusals = fleet.shared.schedulers.lock().refusals as f64 / actors as f64;
    trial.add(&load, "until all are alive, seconds", stopwatch.seconds(), Target::TimesLower(5.0));
    trial.add(&load, "refusals an actor", refusals, Target::AtMost(1.0));
    trial.add(&load, "CPU, seconds", stopwatch.cpu_seconds()?, Target::None);
    trial.note_if_limited(&load, generator.cores()?);
    workers.check_constructed(actors)?;
    fleet.check_alive().await
}

/// Each caller has a connection of its own, and asks by name and by id in turn.
pub(super) async fn lookups(mut trial: Trial<'_>) -> anyhow::Result<()> {
    const CALLERS: usize = 2000;
    let server = trial.start(false).await?;
    let workload = Workload::start(&server, 1).await?;
    let id = workload.driver.create("wanted", &Amounts::new()).await?;
    let by_id = &GetActorInfoRequest { actor_id: id.bytes(), name: String::new() };
    let by_name = &GetNamedActorInfoRequest { name: "wanted".into(), ray_namespace: NAMESPACE.into() };
    let look_up = async |caller: &Channel| {
        let named = caller.call(actors::GET_NAMED_ACTOR_INFO, by_name).await?.actor_table_data;
        for record in [named, caller.call(actors::GET_ACTOR_INFO, by_id).await?.actor_table_data] {
            ensure!(
                record.is_some_and(|it| it.windows(id.0.len()).any(|part| part == id.0)),
                "the actor was not found"
            );
        }
        Ok(())
    };
    let callers = Vec::from_iter((0..CALLERS).map(|_| server.connect()));
    stream::iter(&callers).map(look_up).buffer_unordered(AT_ONCE).try_collect::<()>().await?;

    let stopwatch = Stopwatch::start(server.pid())?;
    let mut calls = 0;
    while stopwatch.seconds() < trial.duration.as_secs_f64() {
        try_join_all(callers.iter().map(look_up)).await?;
        calls += 2 * CALLERS;
    }
    let load = format!("{CALLERS} callers look an actor up");
    trial.add(&load, "CPU a call, µs", stopwatch.cpu_seconds()? * 1e6 / calls as f64, Target::TimesLower(10.0));
    Ok(())
}

impl Workload {
    /// Workers share ports if there are more of them than `ports`.
    pub async fn start(server: &Server, ports: usize) -> anyhow::Result<Self> {
        let fleet = Fleet::join(server, NODES, Machine::PLAIN).await?;
        let workers = Workers::start(server, &fleet, ports + 1).await?;
        let address = fleet.shared.schedulers.lock().new_worker(0);
        let job = add_job(&server.connect(), address.clone()).await?;
        Ok(Self { fleet, workers, driver: Owner::new(server, job, address) })
    }

    pub async fn create(&self, actors: usize) -> anyhow::Result<()> {
        self.driver.create_all(actors, &Amounts::new()).await?;
        self.check_constructed(actors)
    }

    pub fn check_constructed(&self, actors: usize) -> anyhow::Result<()> {
        self.workers.check_constructed(actors)
    }
}

impl Workers {
    pub async fn start(server: &Server, fleet: &Fleet, ports: usize) -> anyhow::Result<Self> {
        let mut tasks = JoinSet::new();
        let constructed = Arc::new(AtomicUsize::new(0));
        let mut worker = Routes::default();
        worker
            .unary(core_worker_service::WAIT_FOR_ACTOR_REF_DELETED, &constructed, async |_, _| {
                std::future::pending().await
            })
            .unary(core_worker_service::PUSH_TASK, &constructed, async |constructed, _| {
                constructed.fetch_add(1, Relaxed);
                Ok(PushTaskReply::default())
            });
        for _ in 0..ports {
            let port = listen(worker.clone(), &server.token, &mut tasks).await?;
            fleet.shared.schedulers.lock().worker_ports.push_back(port);
        }
        Ok(Self { constructed, _tasks: tasks })
    }

    pub fn check_constructed(&self, actors: usize) -> anyhow::Result<()> {
        ensure!(self.constructed.load(Relaxed) == actors, "{} constructors ran", self.constructed.load(Relaxed));
        Ok(())
    }
}

pub(super) async fn add_job(channel: &Channel, driver: Address) -> anyhow::Result<JobId> {
    let next = channel.call(job_info_gcs_service::GET_NEXT_JOB_ID, &GetNextJobIdRequest {}).await?;
    let job = JobId::parse(&next.job_id.to_le_bytes())?;
    let config = Some(JobConfig { ray_namespace: NAMESPACE.into(), ..Default::default() });
    let data = Some(JobTableData { job_id: job.bytes(), config, driver_address: Some(driver), ..Default::default() });
    accepted(channel.call(job_info_gcs_service::ADD_JOB, &AddJobRequest { data }).await?.status)?;
    Ok(job)
}

impl Owner {
    fn new(server: &Server, job: JobId, address: Address) -> Self {
        let (channel, mut polling) = (server.connect(), JoinSet::new());
        let told_alive = Arc::new(AtomicUsize::new(0));
        let counter = told_alive.clone();
        polling.spawn(keep_polling(channel.clone(), address.worker_id.clone(), move |message| {
            if let InnerMessage::ActorMessage(record) = message {
                counter.fetch_add(usize::from(ActorTableData::decode(record)?.state() == ActorState::Alive), Relaxed);
            }
            Ok(())
        }));
        Self { channel, job, address, told_alive, _polling: polling }
    }

    async fn create_all(&self, actors: usize, needs: &Amounts) -> anyhow::Result<()> {
        let creations = stream::iter(0..actors).map(|_| self.create("", needs));
        creations.buffer_unordered(AT_ONCE).map_ok(drop).try_collect::<()>().await?;
        until("the owner has heard that every actor is alive", async || Ok(self.told_alive.load(Relaxed) == actors))
            .await
    }

    /// The calls that a worker makes for one actor.
    async fn create(&self, name: &str, needs: &Amounts) -> anyhow::Result<ActorId> {
        let Self { channel, job, address, .. } = self;
        let id = ActorId::parse(&[&ActorId::random().0[..12], &job.0].concat())?;
        let task_spec = Some(creation_task(id, *job, address, name, needs));
        let registration = RegisterActorRequest { task_spec: task_spec.clone() };
        accepted(channel.call(actors::REGISTER_ACTOR, &registration).await?.status)?;
        let subscribe = subscription(address.worker_id.clone(), ChannelType::GcsActorChannel, id.bytes());
        channel.call(control_plane_pub_sub_gcs_service::GCS_SUBSCRIBER_COMMAND_BATCH, &subscribe).await?;
        let by_id = GetActorInfoRequest { actor_id: id.bytes(), name: String::new() };
        accepted(channel.call(actors::GET_ACTOR_INFO, &by_id).await?.status)?;
        accepted(channel.call(actors::CREATE_ACTOR, &CreateActorRequest { task_spec }).await?.status)?;
        Ok(id)
    }
}

fn creation_task(id: ActorId, job: JobId, driver: &Address, name: &str, needs: &Amounts) -> Bytes {
    let function = PythonFunctionDescriptor {
        module_name: "bench".into(),
        class_name: "Worker".into(),
        function_name: "__init__".into(),
        function_hash: "0".repeat(32),
    };
    let strategy = scheduling_strategy::SchedulingStrategy::DefaultSchedulingStrategy(Bytes::new());
    let mut task = TaskSpec {
        r#type: TaskType::ActorCreationTask.into(),
        name: "Worker.__init__".into(),
        function_descriptor: Some(FunctionDescriptor {
            function_descriptor: Some(function_descriptor::FunctionDescriptor::PythonFunctionDescriptor(function)),
        }),
        job_id: job.bytes(),
        parent_task_id: [&TaskId::NIL.0[..20], &job.0].concat().into(),
        caller_address: Some(driver.clone()),
        actor_creation_task_spec: Some(ActorCreationTaskSpec {
            actor_id: id.bytes(),
            name: name.into(),
            ray_namespace: NAMESPACE.into(),
            ..Default::default()
        }),
        required_resources: needs.clone(),
        runtime_env_info: Some(RuntimeEnvInfo { serialized_runtime_env: "{}".into(), ..Default::default() }),
        scheduling_strategy: Some(SchedulingStrategy { scheduling_strategy: Some(strategy) }),
        ..Default::default()
    }
    .encode_to_vec();
    // Fields that only stock reads, by number: the task's id, and within the creation spec the serialized handle.
    encoding::bytes::encode(6, &[&[0xff; 8], &id.0[..]].concat(), &mut task);
    let mut handle = Vec::new();
    encoding::bytes::encode(11, &vec![b'h'; 500], &mut handle);
    encoding::bytes::encode(15, &handle, &mut task);
    task.into()
}
