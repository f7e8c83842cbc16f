//! One driver creates many actors, each on a worker with a port of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::ensure;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use muster_common::NodeId;
use muster_common::rpc::{Channel, Routes};
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::pub_message::InnerMessage;
use muster_proto::ray::{actor_info_gcs_service as actors, *};
use muster_ray::ids::{ActorId, JobId, TaskId, WorkerId};
use parking_lot::Mutex;
use prost::{Message, encoding};
use tokio::task::JoinSet;

use super::raylet::{Fleet, keep_polling, listen, subscription};
use super::{Trial, accepted};
use crate::report::Target;
use crate::server::{Server, Stopwatch};
use crate::until;

const ACTORS: usize = 5000;
const NODES: usize = 50;
const AT_ONCE: usize = 64;

/// Nodes, their workers, and a driver.
pub struct Workload {
    pub fleet: Fleet,
    channel: Channel,
    job: JobId,
    driver: Address,
    constructed: Arc<AtomicUsize>,
    told_alive: Arc<AtomicUsize>,
    _tasks: JoinSet<anyhow::Result<()>>,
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

impl Workload {
    /// Workers share ports if there are more of them than `ports`.
    pub async fn start(server: &Server, ports: usize) -> anyhow::Result<Self> {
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
        let mut listening = Vec::new();
        for _ in 0..=ports {
            listening.push(listen(worker.clone(), &server.token, &mut tasks).await?);
        }
        let ports = Arc::new(Mutex::new(listening.into_iter().cycle()));
        let next_worker = move |node: NodeId| {
            let port = ports.lock().next().unwrap_or_default().into();
            Address {
                node_id: node.bytes(),
                ip_address: "127.0.0.1".into(),
                port,
                worker_id: WorkerId::random().bytes(),
            }
        };
        let fleet = Fleet::join(server, NODES, |routes, node| {
            routes.unary(
                node_manager_service::REQUEST_WORKER_LEASE,
                &Arc::new(next_worker.clone()),
                move |next_worker, _| async move {
                    Ok(RequestWorkerLeaseReply {
                        worker_address: Some(next_worker(node)),
                        worker_pid: 1,
                        ..Default::default()
                    })
                },
            );
        });
        let fleet = fleet.await?;

        let channel = server.connect();
        let driver = next_worker(fleet.raylets[0].id);
        let job = JobId::parse(
            &channel.call(job_info_gcs_service::GET_NEXT_JOB_ID, &GetNextJobIdRequest {}).await?.job_id.to_le_bytes(),
        )?;
        let config = Some(JobConfig { ray_namespace: "bench".into(), ..Default::default() });
        let data = Some(JobTableData {
            job_id: job.bytes(),
            config,
            driver_address: Some(driver.clone()),
            ..Default::default()
        });
        accepted(channel.call(job_info_gcs_service::ADD_JOB, &AddJobRequest { data }).await?.status)?;
        let told_alive = Arc::new(AtomicUsize::new(0));
        let counter = told_alive.clone();
        tasks.spawn(keep_polling(channel.clone(), driver.worker_id.clone(), move |message| {
            if let InnerMessage::ActorMessage(record) = message {
                counter.fetch_add(usize::from(ActorTableData::decode(record)?.state() == ActorState::Alive), Relaxed);
            }
            Ok(())
        }));

        Ok(Self { fleet, channel, job, driver, constructed, told_alive, _tasks: tasks })
    }

    pub async fn create(&self, actors: usize) -> anyhow::Result<()> {
        let creations = stream::iter(0..actors).map(|_| create(&self.channel, self.job, &self.driver));
        creations.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        until("the driver has heard that every actor is alive", async || Ok(self.told_alive.load(Relaxed) == actors))
            .await?;
        self.check_constructed(actors)
    }

    pub fn check_constructed(&self, actors: usize) -> anyhow::Result<()> {
        ensure!(self.constructed.load(Relaxed) == actors, "{} constructors ran", self.constructed.load(Relaxed));
        Ok(())
    }
}

/// The calls that a driver makes for one actor.
async fn create(channel: &Channel, job: JobId, driver: &Address) -> anyhow::Result<()> {
    let id = ActorId::parse(&[&ActorId::random().0[..12], &job.0].concat())?;
    let task_spec = Some(creation_task(id, job, driver));
    accepted(
        channel.call(actors::REGISTER_ACTOR, &RegisterActorRequest { task_spec: task_spec.clone() }).await?.status,
    )?;
    let subscribe = subscription(driver.worker_id.clone(), ChannelType::GcsActorChannel, id.bytes());
    channel.call(control_plane_pub_sub_gcs_service::GCS_SUBSCRIBER_COMMAND_BATCH, &subscribe).await?;
    accepted(
        channel
            .call(actors::GET_ACTOR_INFO, &GetActorInfoRequest { actor_id: id.bytes(), name: String::new() })
            .await?
            .status,
    )?;
    accepted(channel.call(actors::CREATE_ACTOR, &CreateActorRequest { task_spec }).await?.status)
}

fn creation_task(id: ActorId, job: JobId, driver: &Address) -> Bytes {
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
            ray_namespace: "bench".into(),
            ..Default::default()
        }),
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
