//! Ray's side of the GCS, put together: the state machine, the parts that stand apart from it, and the carrying out
//! of its effects.

use std::sync::{Arc, Weak};

use muster_common::Address;
use muster_common::rpc::Dialer;
use muster_gcs::Core;
use muster_gcs::kv::Key;
use muster_gcs::owner::Owner;
use muster_gcs::reports::Report;
use muster_gcs::store::Contents;
use muster_proto::ray::{CreateActorReply, PubMessage};

use crate::autoscaler::Autoscaler;
use crate::config::Config;
use crate::ids::{ActorId, ClusterId, GroupId, NodeId, SubscriberId};
use crate::peers::Peers;
use crate::pubsub::{Plane, Publisher};
use crate::state::{Effect, State};
use crate::syncer::Syncer;
use crate::tasks::{TaskEvents, aside};
use crate::waiters::Waiters;
use crate::{metrics, probes};

pub struct Ray {
    pub core: Arc<Core>,
    pub config: Config,
    pub cluster_id: ClusterId,
    pub session_name: String,
    pub owner: Owner<State>,
    pub peers: Peers,
    pub control: Arc<Publisher>,
    pub observability: Arc<Publisher>,
    pub syncer: Arc<Syncer>,
    pub tasks: TaskEvents,
    pub autoscaler: Autoscaler,
    pub creations: Waiters<ActorId, CreateActorReply>,
    pub group_waits: Waiters<GroupId, bool>,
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
        let [control, observability] = [Plane::Control, Plane::Observability]
            .map(|plane| Publisher::start(plane, &config, core.journal.clone(), contents));
        let ray = Arc::new_cyclic(|this: &Weak<Self>| Self {
            owner: Owner::new(core.clone(), State::new(config.clone(), fastrand::u64(..)), this.clone(), Self::perform),
            peers: Peers::new(dialer),
            control,
            observability,
            syncer: Syncer::start(),
            tasks: TaskEvents::new(&config),
            autoscaler: Autoscaler::default(),
            creations: Waiters::new(),
            group_waits: Waiters::new(),
            core,
            config,
            cluster_id,
            session_name,
        });
        ray.owner.apply(|state, turn| state.restore(contents, turn))?;
        let timekeeper = ray.clone();
        tokio::spawn(async move { timekeeper.owner.keep_time().await });
        tokio::spawn(metrics::keep_exporting(ray.clone()));
        Ok(ray)
    }

    pub fn publish(&self, message: PubMessage) {
        let is_control = Plane::of(message.channel_type) == Some(Plane::Control);
        if is_control { &self.control } else { &self.observability }.publish(message);
    }

    fn perform(self: Arc<Self>, effect: Effect) {
        match effect {
            Effect::Publish(message) => self.publish(message),
            Effect::Call(call) => {
                let line = self.peers.line_for(&call);
                tokio::spawn(async move {
                    let answer = line.make(&call).await;
                    self.owner.apply(|state, turn| state.on_answer(call, answer, turn));
                });
            }
            Effect::Created(actor, reply) => self.creations.answer(actor, &reply),
            Effect::GroupSettled(group, is_ready) => self.group_waits.answer(group, &is_ready),
            Effect::NodeUp(node, address, report) => self.on_node_up(node, address, report),
            Effect::NodeDown(node) => {
                tracing::info!(%node, "node is gone");
                self.core.poller.remove(node);
                self.core.reports.close(&node);
                self.syncer.forget(node);
                self.autoscaler.forget(&node);
                self.peers.hang_up_on_node(node);
                self.forget_subscribers(node.0);
            }
            Effect::WorkerDown { worker, cause } => {
                self.peers.hang_up_on_worker(&worker);
                self.forget_subscribers(worker.0);
                // The delay lets the last events of the tasks that did finish arrive.
                tokio::spawn(async move {
                    tokio::time::sleep(self.config.fail_tasks_after_worker).await;
                    aside(move || self.tasks.on_worker_died(worker, &cause, self.config.fail_tasks_after_worker)).await
                });
            }
            Effect::JobEnded(job) => {
                tokio::spawn(async move {
                    tokio::time::sleep(self.config.fail_tasks_after_job).await;
                    aside(move || self.tasks.on_job_ended(job, self.config.fail_tasks_after_job)).await
                });
            }
            Effect::DeleteKeys { namespace, key, matching } => {
                // A name that is no valid key was never stored.
                Key::new(namespace.as_bytes(), key.as_bytes())
                    .iter()
                    .for_each(|key| self.core.kv.discard(key, matching));
            }
        }
    }

    fn on_node_up(self: Arc<Self>, node: NodeId, address: Address, report: Arc<Report>) {
        tracing::info!(%node, %address, "node joined");
        self.core.reports.open(node, report);
        self.peers.add_raylet(node, address.clone());
        probes::watch(&self, node, address);
    }

    fn forget_subscribers(&self, sender: [u8; 28]) {
        let sender: SubscriberId = muster_common::id::Id(sender);
        self.control.forget_sender(sender);
        self.observability.forget_sender(sender);
    }
}
