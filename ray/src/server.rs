//! Ray's side of the GCS, put together: the state machine, and the parts that stand apart from it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use muster_common::rpc::Dialer;
use muster_gcs::Core;
use muster_gcs::blocking::BlockingQueue;
use muster_gcs::budget::Budget;
use muster_gcs::machine::{Driver, while_alive};
use muster_gcs::store::Contents;
use muster_proto::ray::CreateActorReply;
use parking_lot::Mutex;

use crate::autoscaler::Autoscaler;
use crate::config::Config;
use crate::events::Recorder;
use crate::heads::Succession;
use crate::ids::{ActorId, ClusterId, GroupId, NodeId};
use crate::peers::Peers;
use crate::pubsub::Publishers;
use crate::state::{Observations, RayState};
use crate::syncer::{Framing, Syncer};
use crate::tasks::TaskEvents;
use crate::waiters::Waiters;

pub struct Ray {
    pub core: Arc<Core>,
    pub config: Config,
    pub cluster_id: ClusterId,
    pub session_name: String,
    pub machine: Arc<Driver<RayState>>,
    pub peers: Peers,
    /// The serving one. An effect may be carried out on the poller's, where its calls would hold up health checks.
    pub runtime: tokio::runtime::Handle,
    pub publishers: Publishers,
    pub recorder: Recorder,
    pub syncer: Arc<Syncer>,
    pub tasks: TaskEvents,
    pub autoscaler: Autoscaler,
    pub succession: Mutex<Succession>,
    pub listings: BlockingQueue,
    pub creations: Waiters<ActorId, CreateActorReply>,
    pub group_waits: Waiters<GroupId, bool>,
    pub node_waits: Waiters<NodeId, ()>,
    /// How many leases for actors raylets have refused.
    pub refusals: AtomicU64,
}

impl Ray {
    pub fn start(
        core: Arc<Core>,
        config: Config,
        cluster_id: ClusterId,
        session_name: String,
        dialer: Dialer,
        contents: &mut Contents,
    ) -> anyhow::Result<Arc<Self>> {
        let ray = Arc::new_cyclic(|this| Self {
            machine: Driver::new(
                core.host.clone(),
                RayState::new(config.clone(), fastrand::u64(..)),
                while_alive(this, Self::perform),
            ),
            peers: Peers::new(dialer, config.release),
            runtime: tokio::runtime::Handle::current(),
            publishers: Publishers::start(&config, &core.journal, contents),
            recorder: Recorder::new(&config),
            syncer: Syncer::start(Framing::of(config.release), config.thinning),
            tasks: TaskEvents::start(&config),
            autoscaler: Autoscaler::default(),
            succession: Mutex::default(),
            listings: BlockingQueue::new(1, Budget::new("ray_listing_calls", 16_384, usize::MAX)),
            creations: Waiters::new(),
            group_waits: Waiters::new(),
            node_waits: Waiters::new(),
            refusals: AtomicU64::new(0),
            core,
            config,
            cluster_id,
            session_name,
        });
        ray.machine.restore(|state, turn| state.restore(contents, turn))?;
        tokio::spawn(ray.machine.clone().keep_time());
        Ok(ray)
    }

    /// It holds the machine's lock for a constant time.
    pub fn observations(&self) -> Observations {
        self.machine.latest().observations()
    }
}
